"""An upstream behind the connector interface, which notes each execution."""

from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

from msgspec.structs import replace

from oncegate.connectors.interface import Listing, Outcome
from oncegate.wire.json import Raw, dumps, loads

WINDOW_MS = 600_000
KEY_HOLDS_MS = 3_600_000
_SAME = {"same_action": {"arguments": ["tag"]}}
_KEY = {"header": "Idempotency-Key"}
_RESEND = {"idempotency_key": _KEY | {"resend_within_s": KEY_HOLDS_MS // 1000}}
_VERIFY = {
    "tool": "find",
    "arguments": {"key": "call.idempotency_key"},
    "ran": "result.found",
    "not_run": "!result.found",
    "settle_s": 120,
}
POLICIES = {
    "write": {},
    "confirm": {},  # It has two rounds.
    "find": {},
    "approved": {"approval": "required"},
    "windowed": {"repeat_window_s": WINDOW_MS // 1000},
    "named": _SAME,
    "verified": _SAME | {"verify": _VERIFY, "idempotency_key": _KEY},
    "resent": _SAME | _RESEND,
    "verified_and_resent": _SAME | _RESEND | {"verify": _VERIFY},
    "approved_and_resent": _SAME | _RESEND | {"approval": "required"},
}
SELF_SETTLING = ("verified", "resent", "verified_and_resent")
NAMED = ("named", "approved_and_resent", *SELF_SETTLING)
DEDUPLICATING = ("approved_and_resent", "resent", "verified_and_resent")
# Results that stay in the record, that go to the bucket, and that come back as a receipt.
SIZES = {"answer": 30, "medium": 9000, "large": 13_000}
PROXY_ERRORS = (-32001, -32000, -32603)
_ASKS = {
    "resultType": "input_required",
    "inputRequests": {"sure": {"method": "elicitation/create", "params": {"message": "Sure?"}}},
}


@dataclass(frozen=True)
class Will:
    """What becomes of one send."""

    reply: object = "answer"  # A size, a proxy's error code, `error` (the tool's), `reset` or `busy` (429).
    takes_ms: int = 0
    commits_ms: int | None = 0  # After the send, whoever still listens. None: the tool never runs.


@dataclass(eq=False)
class Execution:
    request: object
    call_id: str
    sent_ms: int
    commits_ms: int
    tool: str
    arguments: dict
    round: int
    result: dict = field(repr=False)
    heard_until_ms: int = 0  # When the gateway was last seen to listen for its answer.
    answers_in_time: bool = False  # It will answer before the gateway stops listening.


class Connector:
    def __init__(self, world, app, _name, _upstream):
        self._world, self._app = world, app

    def list(self, timeout_ms):
        tools = [{"name": name, "annotations": {"readOnlyHint": name == "find"}} for name in POLICIES]
        tools = [Raw(dumps(each | {"inputSchema": {"type": "object"}})) for each in tools]
        return Listing(revision="2025-11-25", capabilities={"tools": {}}, tools=tools)

    def send(self, request, channel):
        return SimpleNamespace(result=partial(self._outcome, request, channel))

    def _outcome(self, request, channel):
        world, operation = self._world, "get" if request.read else "send"
        world.pause("before", "upstream", operation)
        now_ms = self._app.clock.now_ms()
        left_ms = request.started_ms + request.timeout_ms - now_ms
        if left_ms <= 0:
            return Outcome.failed("tool_timeout", "The deadline passed before the send.", "not_executed")
        if request.read:
            return self._find(loads(request.arguments)["key"])
        call, sent_ms, key = world.running.claimed, world.now_ms, request.headers.get("Idempotency-Key")
        will, earlier = world.next_will(call), world.by_key.get(key)
        world.sends[call].append((key, bytes(request.arguments)))
        execution = Execution(
            world.origins.get(call),
            call,
            sent_ms,
            sent_ms + (will.commits_ms or 0),
            request.name,
            loads(request.arguments),
            int(bool(request.round)),
            _result(will, request, sent_ms),
            answers_in_time=will.reply in SIZES and will.takes_ms < left_ms + request.late_ms,
        )
        if earlier and request.name in DEDUPLICATING and sent_ms < earlier.sent_ms + KEY_HOLDS_MS:
            execution.result = earlier.result
            will = Will("conflict") if sent_ms < earlier.commits_ms else will
        elif will.commits_ms is not None and will.reply != "busy":
            world.executed(execution, key)
        world.pause("after", "upstream", "send")
        stopped = self._listen(
            execution, channel, sent_ms + will.takes_ms, sent_ms + left_ms, request.late_ms
        )
        return replace(stopped or _outcome(will, execution.result), timeline={"sent": now_ms})

    def _find(self, key):
        world = self._world
        world.sought[world.running.cause] = key
        found = key in world.by_key and world.by_key[key].commits_ms <= world.now_ms
        if world.pause("after", "upstream", "get"):
            return Outcome.failed("connection_lost", "The connection broke.")
        return Outcome("succeeded", "executed", result=Raw(dumps({"structuredContent": {"found": found}})))

    def _listen(self, execution, channel, answer_ms, deadline_ms, late_ms):
        """None, once the answer has come."""
        world, process, told = self._world, self._world.running, False
        overdue = Outcome.failed("tool_timeout", "The upstream did not answer in time.", "unknown")
        while world.now_ms < answer_ms:
            execution.heard_until_ms = min(world.now_ms, deadline_ms + late_ms)
            if world.now_ms >= deadline_ms + late_ms:
                return overdue
            if world.now_ms >= deadline_ms and not told:
                # In a thread of its own, so it can cross the answer.
                told, work = True, partial(world.guarded, channel.overdue, overdue)
                process.threads.append(world.spawn(process.role, work, process.cause))
            next_ms = min(world.now_ms + 1000, answer_ms, deadline_ms + (late_ms if told else 0))
            world.sleep(next_ms - world.now_ms)
            if world.now_ms < answer_ms and channel.cancelled(True):
                return Outcome.failed("cancelled", "The call was cancelled.", "unknown")
        return None


def _result(will, request, sent_ms):
    text = f"executed at {sent_ms} ".ljust(SIZES.get(will.reply, 0), "é" if will.reply == "answer" else ".")
    if request.name == "confirm" and not request.round:
        return _ASKS | {"requestState": text}
    return {"content": [{"type": "text", "text": text}], "isError": will.reply == "error"}


def _outcome(will, result):
    if will.reply == "reset":
        return Outcome.failed("connection_lost", "The connection broke.")
    if will.reply in ("busy", "conflict"):
        status, effect = (429, "not_executed") if will.reply == "busy" else (409, "unknown")
        detail, evidence = f"The upstream answered HTTP {status}.", {"response": {"status": status}}
        return Outcome.failed("upstream_status", detail, effect, evidence=evidence)
    if will.reply in PROXY_ERRORS:
        error = Raw(dumps({"code": will.reply, "message": "The request failed."}))
        detail = f"The upstream answered with error {will.reply}: The request failed."
        return Outcome.failed("upstream_error", detail, "unknown", rpc_error=error)
    raw = Raw(dumps(result))
    if "requestState" in result:
        return Outcome("input_required", "unknown", result=raw)
    if result["isError"]:
        return Outcome.failed("tool_error", "The tool reported an error.", "executed", result=raw)
    return Outcome("succeeded", "executed", result=raw)
