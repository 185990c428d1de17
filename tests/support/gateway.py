"""Clients of a running stack, as plain as a user's own."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

MODERN = "2026-07-28"
_ids = itertools.count(1)


class Client(httpx.Client):
    def __init__(self, url, key, timeout=60):
        headers = {"Authorization": f"Bearer {key}"}
        limits = httpx.Limits(max_connections=None)
        # `verify` only spares loading the certificates: everything here is plain HTTP on loopback.
        super().__init__(
            base_url=url, headers=headers, timeout=timeout, limits=limits, trust_env=False, verify=False
        )

    def call(self, tool, arguments=None, key=None, **options):
        """POST /v1/calls."""
        body = json.dumps({"tool": tool, "arguments": arguments or {}, **options})
        return self.post("/v1/calls", content=body, headers={"Idempotency-Key": key} if key else {})

    def follow(self, tool, arguments=None, key=None):
        """The call document, once it no longer runs. On a busy machine a cold start outlasts any wait."""
        document = self.call(tool, arguments, key).json()
        assert "call_id" in document, document
        if document["status"] != "running":
            return document
        return self.outcome(document["call_id"], past=("running",))

    def await_listing(self, *tools):
        """A new stack lists its upstreams on first need, and a call waits only so long for that."""

        def listed():
            return {each["name"] for each in self.get("/v1/tools").json().get("tools", [])}

        eventually(lambda: listed() >= set(tools), patience_s=240)

    def outcome(self, call_id, past=("running", "awaiting_approval")):
        """The call document, once the call is past those states."""

        def ended():
            document = self.get(f"/v1/calls/{call_id}", params={"wait_ms": 5000}).json()
            return document["status"] not in past and document

        return eventually(ended)

    def initialize(self, revision="2025-11-25", name="test"):
        """Returns the session's id."""
        hello = {
            "protocolVersion": revision,
            "capabilities": {},
            "clientInfo": {"name": name, "version": "1"},
        }
        return self.rpc("initialize", hello, revision=revision).headers["mcp-session-id"]

    def rpc(self, method, params=None, *, id=None, meta=None, session=None, revision=None, headers=None):
        """POST /mcp, in 2026-07-28 unless a session or a revision is given."""
        revision = revision or ("2025-11-25" if session else MODERN)
        params, meta = dict(params or {}), dict(meta or {})
        sent = {"MCP-Protocol-Version": revision, "Accept": "application/json, text/event-stream"}
        if session:
            sent["Mcp-Session-Id"] = session
        if revision == MODERN:
            meta["io.modelcontextprotocol/protocolVersion"] = MODERN
            meta.setdefault("io.modelcontextprotocol/clientCapabilities", {})
            name = params.get("name") or params.get("uri")
            sent |= {"Mcp-Method": method} | ({"Mcp-Name": name} if name else {})
        message = {"jsonrpc": "2.0", "method": method, "params": params | ({"_meta": meta} if meta else {})}
        if not method.startswith("notifications/"):
            message["id"] = next(_ids) if id is None else id
        return self.post("/mcp", content=json.dumps(message), headers=sent | (headers or {}))

    def tool(self, name, arguments=None, **options):
        """The result of a `tools/call`."""
        reply = messages(self.rpc("tools/call", {"name": name, "arguments": arguments or {}}, **options))[-1]
        assert "result" in reply, reply
        return reply["result"]


def agent(stack, name=None):
    return Client(stack.url, stack.agent_keys[name] if name else next(iter(stack.agent_keys.values())))


def operator(stack):
    return Client(stack.url, stack.operator_key)


def messages(response):
    """The JSON-RPC messages of a JSON or SSE reply."""
    if not response.headers["content-type"].startswith("text/event-stream"):
        return [response.json()]
    return [json.loads(line[5:]) for line in response.content.split(b"\n") if line.startswith(b"data:")]


def texts(result):
    return [block["text"] for block in result["content"]]


def spoken(result):
    """What the gateway said itself, as one text block of JSON."""
    [text] = texts(result)
    assert "structuredContent" not in result
    return json.loads(text)


def row(document):
    """A call document, as the failure table writes it."""
    error = document.get("error", {})
    return document["status"], error.get("code"), error.get("failure_kind"), document.get("effect")


def together(count, action):
    """Run `action(0)` to `action(count - 1)` at once."""
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(action, range(count)))


def eventually(check, patience_s=90):
    deadline = time.monotonic() + patience_s
    while not (found := check()):
        assert time.monotonic() < deadline, "it never came to pass"
        time.sleep(0.05)
    return found
