"""The host of `oncegate serve`, in this process: what it adds to the engine, and what it keeps from it."""

import json
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from oncegate.calls import execute
from oncegate.errors import Unavailable
from oncegate.host import Clock
from oncegate.hosts.server import http, services
from oncegate.store.backends import sqlite
from oncegate.web.http import Response, json_response
from tests.support.gateway import agent, eventually, operator, row
from tests.support.upstream import said

pytestmark = pytest.mark.server
EVENTS = {"Content-Type": "text/event-stream"}


@pytest.fixture(scope="module")
def config(upstream):
    upstream.add("large", lambda turn: turn.answer(said("x" * 3_000_000)))
    upstream.add("ruled", lambda turn: turn.answer(said("done")))
    rules = [{"name": "never", "tools": ["up__ruled"], "when": "false", "then": "deny"}]
    return {"upstreams": {"up": {"url": upstream.url}}, "agents": {"a": {"allow": ["*"]}}, "rules": rules}


@pytest.fixture(scope="module")
def gateway(start, config):
    return start(config)


def connect(gateway, data=b""):
    connection = socket.create_connection(("127.0.0.1", urlsplit(gateway.url).port), timeout=60)
    connection.sendall(data)
    return connection


def until_closed(connection):
    data = b""
    with closing(connection), suppress(ConnectionResetError):
        while chunk := connection.recv(65536):
            data += chunk
    return data


def test_a_client_that_hung_up_gets_the_outcome_of_even_a_quick_write(gateway, upstream, tag, monkeypatch):
    seen, serve = [], http.serve_agent
    monkeypatch.setattr(http, "serve_agent", lambda app, request: seen.append(request) or serve(app, request))
    arguments = {"tag": tag, "then": "hold"}
    body = json.dumps({"tool": "up__write", "arguments": arguments})
    head = (
        f"Host: localhost\r\nAuthorization: Bearer {gateway.agent_keys['a']}\r\nContent-Length: {len(body)}"
    )
    with connect(gateway, f"POST /v1/calls HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()):
        eventually(lambda: upstream.executions(tag))
        assert not seen[0].gone()
    eventually(seen[0].gone)
    upstream.release(tag)
    eventually(lambda: not gateway._unanswered)
    assert agent(gateway).call("up__write", arguments).json()["replayed"]
    assert upstream.executions(tag) == 1


def test_a_handler_sends_events_before_its_response(gateway, monkeypatch):
    heard = threading.Event()

    def handler(app, request):
        request.begin_stream({"Mcp-Session-Id": "s"})(b"data: 1\n\n")
        assert heard.wait(60)
        return (
            Response(body=b"data: 2\n\n", headers=EVENTS)
            if request.path == "/well"
            else json_response({}, 500)
        )

    monkeypatch.setattr(http, "serve_agent", handler)
    with agent(gateway).stream("GET", "/well") as reply:
        chunks = reply.iter_raw()
        assert (reply.headers["content-type"], reply.headers["mcp-session-id"]) == ("text/event-stream", "s")
        assert next(chunks) == b"data: 1\n\n"
        heard.set()
        assert b"".join(chunks) == b"data: 2\n\n"
    with pytest.raises(httpx.TransportError):
        agent(gateway).get("/fails-later")


def test_a_client_that_reads_nothing_is_dropped_and_never_blocks_its_handler(gateway, monkeypatch):
    ended = threading.Event()

    def handler(app, request):
        send = request.begin_stream({})
        while not request.gone():
            send(bytes(1_000_000))
            time.sleep(0.001)
        ended.set()
        return Response()

    monkeypatch.setattr(http, "serve_agent", handler)
    with connect(gateway, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"):
        assert ended.wait(30)


def test_a_write_wakes_whoever_waits_for_its_partition(gateway):
    waiter, table = gateway.app.waiter, gateway.app.store.table
    with closing(waiter.changes("p", gateway.app.clock.now_ms() + 60_000)) as changes:
        next(changes)
        [woken] = waiter._waiting["p"]
        table.put({"pk": "other", "sk": "-"})
        assert not woken.is_set()
        table.put({"pk": "p", "sk": "-"})
        assert woken.is_set()
    assert "p" not in waiter._waiting


def test_past_the_limit_of_calls_the_answer_is_503_and_nothing_is_sent(gateway, upstream, tag, monkeypatch):
    monkeypatch.setattr(services, "MAX_CALLS", 2)
    client, arguments = agent(gateway), {"tag": tag, "then": "hold"}
    held = [client.call("up__write", arguments, key=f"{tag}{n}", wait_ms=0).json() for n in range(2)]
    refused = client.call("up__write", arguments, key=tag)
    assert refused.status_code == 503 and "2 calls are in flight" in refused.json()["message"]
    assert operator(gateway).get("/v1/admin/calls").is_success
    upstream.release(tag)
    assert [client.outcome(call["call_id"])["status"] for call in held] == ["succeeded"] * 2
    assert upstream.executions(tag) == 2
    assert eventually(lambda: client.call("up__write", arguments, key=tag).is_success)


@pytest.fixture
def handed_over(gateway, monkeypatch):
    """The work that a request's thread gave to another. With `refuse`, the system has no thread for it."""
    start, seen = services.Threads.start, SimpleNamespace(count=0, refuse=False)

    def watched(threads, work):
        if threading.current_thread().name != "http":
            seen.count += 1
            if seen.refuse:
                raise Unavailable("another thread", "the system allows no more")
        start(threads, work)

    assert agent(gateway).call("up__read").is_success  # Its tools are listed by now.
    monkeypatch.setattr(services.Threads, "start", watched)
    yield seen
    eventually(lambda: not gateway.app.jobs.running)


@pytest.mark.parametrize(
    ("tool", "then", "wait_ms", "threads"),
    [
        ("write", "", 25_000, 0),
        ("write", "", 9000, 1),
        ("write", "reset", 25_000, 1),
        ("large", "", 25_000, 1),
        ("ruled", "", 25_000, 1),
    ],
)
def test_a_call_leaves_its_requests_thread_if_it_may_outlast_the_wait(
    gateway, handed_over, tag, tool, then, wait_ms, threads
):
    call = agent(gateway).call(f"up__{tool}", {"tag": tag, "then": then}, key=tag, wait_ms=wait_ms).json()
    assert (call["status"], handed_over.count) == ("failed" if then else "succeeded", threads)


def test_a_call_that_began_on_its_requests_thread_outlives_the_wait(gateway, upstream, tag, monkeypatch):
    begun, begin = [], execute.begin
    monkeypatch.setattr(execute, "_BRIEF_MS", 0)
    monkeypatch.setattr(execute, "begin", lambda *given: begun.append(given) or begin(*given))
    client = agent(gateway)
    call = client.call("up__write", {"tag": tag, "then": "hold"}, key=tag, wait_ms=2000).json()
    assert (call["status"], len(begun)) == ("running", 1)
    upstream.release(tag)
    assert client.outcome(call["call_id"])["status"] == "succeeded"
    assert upstream.executions(tag) == 1


def test_for_lack_of_a_thread_a_call_is_refused_only_before_it_is_sent(gateway, upstream, handed_over, tag):
    handed_over.refuse, arguments = True, {"tag": tag, "then": "reset"}
    refused = agent(gateway).call("up__write", arguments, key=tag, wait_ms=0)
    assert (refused.status_code, upstream.executions(tag)) == (503, 0)
    call = agent(gateway).call("up__write", arguments, key=tag).json()
    assert (call["error"]["code"], call["effect"], upstream.executions(tag)) == (
        "connection_lost",
        "unknown",
        1,
    )


def test_a_fault_after_the_send_on_a_requests_thread_is_no_refusal(
    gateway, upstream, handed_over, tag, monkeypatch
):
    monkeypatch.setattr(execute, "save_result", lambda *_: 1 / 0)
    for _ in range(2):
        call = agent(gateway).call("up__write", {"tag": tag}, key=tag).json()
        assert (call["status"], call["effect"], upstream.executions(tag)) == ("lost", "unknown", 1)
    assert handed_over.count == 0


def test_the_log_gives_each_requests_status_once(gateway, tag):
    [call_id] = {agent(gateway).call("up__write", {"tag": tag}, key=tag).json()["call_id"] for _ in range(2)}
    lines = [json.loads(line) for line in gateway.log.read_text().splitlines() if call_id in line]
    assert [(line["message"], line.get("status")) for line in lines] == [
        ("call ended", "succeeded"),
        ("call replayed", None),
        ("call answered", "succeeded"),
    ]


def test_agents_that_fill_their_requests_leave_room_for_operators(gateway, monkeypatch):
    monkeypatch.setitem(http.MAX_REQUESTS, "agents", 0)
    assert agent(gateway).get("/v1/tools").status_code == 503
    assert operator(gateway).get("/v1/admin/calls").status_code == 200


STALLS = [b"", b"GET / HTT", b"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{"]


def test_clients_that_send_nothing_make_way_for_those_that_do(start, config, upstream, tag, monkeypatch):
    monkeypatch.setattr(http, "MAX_IDLE", 6)
    gateway = start(config)
    assert agent(gateway).call("up__read").is_success
    with ExitStack() as held:
        stalled = [held.enter_context(connect(gateway, data)) for data in STALLS * 10]
        assert agent(gateway).call("up__write", {"tag": tag}).json()["status"] == "succeeded"
        assert [until_closed(each) for each in stalled[:3]] == [b""] * 3


def test_a_stalled_request_is_closed_in_time_and_a_slow_call_is_not(gateway, upstream, tag, monkeypatch):
    answers = []
    call = threading.Thread(
        target=lambda: answers.append(agent(gateway).call("up__write", {"tag": tag, "then": "hold"}))
    )
    call.start()
    eventually(lambda: upstream.executions(tag))
    with monkeypatch.context() as hurried:
        hurried.setattr(http, "PATIENCE_S", 0.2)
        assert [until_closed(each) for each in [connect(gateway, data) for data in STALLS]] == [b""] * 3
    upstream.release(tag)
    call.join()
    assert answers[0].json()["status"] == "succeeded"


def test_a_client_that_reads_no_replies_is_dropped(gateway, monkeypatch):
    dropped, drop = [], http._Connection.drop
    monkeypatch.setattr(http, "PATIENCE_S", 1)
    monkeypatch.setattr(http, "serve_agent", lambda *_: Response(200, b"x" * 20_000_000))
    monkeypatch.setattr(http._Connection, "drop", lambda self: dropped.append(self.client[1]) or drop(self))
    deaf = connect(gateway, b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n" * 2)
    eventually(lambda: deaf.getsockname()[1] in dropped)
    assert until_closed(deaf).count(b"HTTP/1.1 200") < 2


def test_an_oversized_body_or_head_gets_its_refusal(gateway):
    assert agent(gateway).call("up__write", {"text": "x" * 20_000_000}).json()["error"] == {
        "code": "request_too_large"
    }
    endless = b"GET / HTTP/1.1\r\nX: ".ljust(http.MAX_HEAD_BYTES + 1, b"x")
    assert b'"message":"The address and headers are over' in until_closed(connect(gateway, endless))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "Gateway.example"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "other.example@localhost"}, 403),
        ({"Host": "localhost/x"}, 403),
        ({"Host": "localhost:x"}, 403),
        ({"Origin": "https://gateway.example"}, 200),
        ({"Origin": "https://gateway.ex"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_only_its_own_hosts_and_origins_are_served(named, headers, status):
    assert agent(named).get("/v1/calls", headers=headers).status_code == status


@pytest.fixture(scope="module")
def named(start, config):
    return start(config, public_url="https://gateway.example/tools/")


def test_links_begin_with_the_public_url_whose_path_a_proxy_may_keep(named):
    call_id = agent(named).call("up__large").json()["call_id"]
    link = agent(named).get(f"/tools/v1/calls/{call_id}/download").json()["url"]
    assert link.startswith("https://gateway.example/tools/v1/download?")


def test_a_full_disk_refuses_before_the_send_and_loses_nothing(gateway, upstream, tag, monkeypatch):
    client = agent(gateway)
    running = client.call("up__write", {"tag": tag, "then": "hold"}, key=tag, wait_ms=0).json()
    eventually(lambda: upstream.executions(tag))
    monkeypatch.setattr(sqlite, "RESERVE_BYTES", 2**62)
    refused = client.call("up__write", {"tag": tag}, key=f"{tag}-new")
    assert refused.status_code == 503 and "the disk is full" in refused.json()["message"]
    upstream.release(tag)
    assert client.outcome(running["call_id"])["status"] == "succeeded"
    assert client.call("up__write", {"tag": tag, "then": "hold"}, key=tag).json()["status"] == "succeeded"
    assert upstream.executions(tag) == 1


def test_retention_frees_the_disk_and_spares_an_unsettled_write_after_a_long_sleep(
    start, config, upstream, tag
):
    class Later(Clock):
        days = 0

        def now_ms(self):
            return super().now_ms() + int(self.days * 86_400_000)

    def after(days):
        clock.days = days
        gateway.expire()
        return sum(path.stat().st_size for path in (gateway.state / "files").glob("*/*"))

    clock = Later()
    gateway = start(config, clock=clock)
    client, arguments = agent(gateway), {"tag": tag, "then": "reset", "text": "x" * 20_000}
    large = client.call("up__large").json()["call_id"]
    unknown = client.call("up__write", arguments).json()
    assert row(unknown)[3] == "unknown"
    assert after(6.9) > 3_000_000
    assert client.get(f"/v1/calls/{large}/result").is_success
    assert after(8.1) < 100_000
    after(400)
    assert gateway.app.store.table.query(f"call#{large.partition('-')[0]}").items == []
    kept = operator(gateway).get(f"/v1/admin/calls/{unknown['call_id']}")
    assert kept.json()["effect"] == "unknown"
    assert client.call("up__write", arguments).json()["error"]["code"] == "outcome_unknown"
    client.post(f"/v1/calls/{unknown['call_id']}/repeat", json={"reason": "on purpose"})
    assert [turn.params["arguments"] for turn in upstream.calls(tag)] == [arguments] * 2


def test_the_log_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(services, "_MAX_BYTES", 1000)
    with closing(services.LogFile(tmp_path / "log", Clock())) as log:
        for number in range(100):
            log.info("line", number=number)
    lines = [
        json.loads(line) for name in ("log.1", "log") for line in (tmp_path / name).read_text().splitlines()
    ]
    assert [line["number"] for line in lines] == list(range(100))[-len(lines) :] and len(lines) < 30
