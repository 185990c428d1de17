"""Spans and metrics, and the way of a refund through rules, notifications and a trace."""

import re
import secrets
import subprocess
import sys
from html import unescape

import httpx
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook

from oncegate import tracing
from oncegate.hosts.aws.functions import lambda_handler
from tests.support.gateway import agent, eventually, operator, spoken, texts
from tests.support.receivers import SIGNING_SECRET, Receiver
from tests.support.upstream import said

W3C = TraceContextTextMapPropagator()
PARENT = "00f067aa0ba902b7"


@pytest.fixture(scope="module")
def collector():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def tracer(collector):
    """The agent's and the upstream's."""
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(f"{collector.url}/v1/traces")))
    return provider.get_tracer("test")


@pytest.fixture(scope="module")
def config(upstream, tracer, collector):
    def refund(turn):
        tracer.start_span("upstream", W3C.extract(turn.params.get("_meta", {}))).end()
        turn.answer(said("refunded in full"))

    upstream.add("refund", refund)
    upstream.add("broken", lambda turn: turn.reply(200, turn.error(-32602, "private words")))
    return {
        "upstreams": {"up": {"url": upstream.url}},
        "agents": {"a": {"allow": ["*"]}},
        "rules": [{"name": "large", "tools": ["up__refund"], "when": "args.amount > 500", "then": "approve"}],
        "notify": [{"url": f"{collector.url}/hook", "signing_secret": {"secret": "env:SIGNING"}}],
    }


@pytest.fixture(scope="module")
def stack(start, config, collector):
    otlp = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-team=a%20b"}
    return start(config, env={"SIGNING": SIGNING_SECRET, **otlp})


def traced(collector, trace_id, count):
    return eventually(lambda: len(spans := collector.spans(trace_id)) >= count and spans)


def lineage(spans):
    """From the upstream's span back to the agent's."""
    by_id, line = {span.id: span for span in spans}, [span for span in spans if span.name == "upstream"]
    while line[-1].parent:
        line.append(by_id[line[-1].parent])
    return [span.name for span in line]


def test_a_large_refund_waits_and_is_announced_and_a_small_one_runs_each_in_one_trace(
    stack, collector, tracer, upstream, tag
):
    def refund(amount):
        meta = {}
        with tracer.start_as_current_span("agent"):
            W3C.inject(meta)
            result = agent(stack).tool("up__refund", {"tag": tag, "amount": amount}, meta=meta)
        return result, meta["traceparent"].split("-")[1]

    large, large_trace = refund(600)
    assert (spoken(large)["status"], upstream.executions(tag)) == ("awaiting_approval", 0)
    [post] = eventually(lambda: collector.taken("approval.requested"))
    link = Webhook(SIGNING_SECRET).verify(post.body, post.headers)["data"]["url"]

    small, small_trace = refund(20)
    assert (texts(small), upstream.executions(tag)) == (["refunded in full"], 1)

    def submit(page, action, **fields):
        target, form = re.search(rf'action="([^"]*/{action})"(.*?)</form>', page.text, re.S).groups()
        hidden = {
            name: unescape(text) for name, text in re.findall(r'"hidden" name="(\w+)" value="(.*?)"', form)
        }
        return browser.post(page.url.join(target), data=hidden | fields)

    with httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as browser:
        card = submit(browser.get(link), "sign-in", key=stack.operator_key)
        assert str(card.url) == link and "`large` asks for approval" in card.text
        submit(card, "approve")
    assert agent(stack).outcome(spoken(large)["call_id"])["status"] == "succeeded"
    assert upstream.executions(tag) == 2

    for trace_id in (large_trace, small_trace):
        line = ["upstream", "tools/call refund", "tools/call up__refund", "agent"]
        assert lineage(traced(collector, trace_id, 4)) == line
    assert not collector.taken(tag) and not collector.taken("refunded in full")


def test_a_call_whose_client_can_be_asked_stays_in_its_trace(stack, collector, tracer):
    meta = {"io.modelcontextprotocol/clientCapabilities": {"elicitation": {}}}
    with tracer.start_as_current_span("agent"):
        W3C.inject(meta)
        agent(stack).tool("up__refund", {"amount": 1}, meta=meta)
    spans = traced(collector, meta["traceparent"].split("-")[1], 4)
    assert lineage(spans) == ["upstream", "tools/call refund", "tools/call up__refund", "agent"]


def test_spans_follow_the_conventions_and_quote_no_error(stack, collector, upstream, tag):
    trace_id = secrets.token_hex(16)
    body, headers = {"tool": "up__broken"}, {"traceparent": f"00-{trace_id}-{PARENT}-01"}
    call = agent(stack).post("/v1/calls", json=body, headers=headers).json()
    spans = {span.kind: span for span in traced(collector, trace_id, 2)}
    server, client = spans["SERVER"], spans["CLIENT"]
    assert (server.parent, client.parent, server.failed, client.failed) == (PARENT, server.id, True, True)
    assert upstream.seen()[-1].headers["traceparent"] == f"00-{trace_id}-{client.id}-01"
    both = {"mcp.method.name": "tools/call", "gen_ai.operation.name": "execute_tool"}
    ours = {
        "gen_ai.tool.name": "up__broken",
        "error.type": "upstream_error",
        "oncegate.call_id": call["call_id"],
    }
    theirs = {"gen_ai.tool.name": "broken", "error.type": "-32602", "server.port": upstream.port}
    assert server.attributes.items() >= (both | ours).items()
    assert client.attributes.items() >= (both | theirs).items()
    assert not collector.taken("private words")
    assert {post.headers["x-team"] for post in collector.taken("up__broken")} == {"a b"}


def test_a_name_that_a_client_made_up_names_no_span(stack, collector, tag):
    trace_id, client = secrets.token_hex(16), agent(stack)
    meta = {"traceparent": f"00-{trace_id}-{PARENT}-01"}
    client.rpc("tools/call", {"name": tag}, meta=meta)
    client.rpc(tag, meta=meta)
    client.rpc("tools/list", meta=meta)
    assert {span.name for span in traced(collector, trace_id, 3)} == {"tools/call", "_OTHER", "tools/list"}
    assert client.tool("up__read", meta={"traceparent": "00-\r\nx: y", "tracestate": 7})["content"]


def test_a_function_has_sent_its_spans_when_it_answers(collector, monkeypatch):
    monkeypatch.setattr(tracing, "_BATCH_MS", 3_600_000)
    monkeypatch.setattr(tracing, "_FLUSH_S", 60)
    monkeypatch.setenv("ONCEGATE_TABLE", "unused")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)

    def function(app, event, context):
        with app.tracer.serving("work", event, {}):
            return app

    trace_id = secrets.token_hex(16)
    app = lambda_handler(function)({"traceparent": f"00-{trace_id}-{PARENT}-01"}, None)
    assert [span.name for span in collector.spans(trace_id)] == ["work"]
    app.tracer.close()


@pytest.mark.server
def test_without_a_collector_the_context_still_reaches_the_upstream_after_an_approval(
    start, config, upstream, tag
):
    plain, context = start(config | {"notify": []}), f"00-{secrets.token_hex(16)}-{PARENT}-01"
    call = spoken(agent(plain).tool("up__refund", {"tag": tag, "amount": 600}, meta={"traceparent": context}))
    operator(plain).post(f"/v1/admin/calls/{call['call_id']}/approve", json={})
    [turn] = eventually(lambda: upstream.calls(tag))
    assert turn.params["_meta"]["traceparent"] == turn.headers["traceparent"] == context


@pytest.mark.server
def test_metrics_count_calls_under_bounded_labels_for_operators_alone(stack, tag):
    def scrape():
        families = text_string_to_metric_families(operator(stack).get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    before, client = scrape(), agent(stack)
    for _ in range(3):
        client.call("up__write", {"tag": tag, "then": "fail"}, key=tag)
    client.call(tag)
    grown = {key: value - before.get(key, 0) for key, value in scrape().items()}
    assert grown["oncegate_calls_total", "failed", "up"] == 1
    assert grown["oncegate_call_duration_seconds_bucket", "+Inf", "failed", "up"] == 1
    assert (grown["oncegate_replays_total",], grown["oncegate_refusals_total",]) == (2, 1)
    assert tag not in str(grown)
    assert client.get("/metrics").status_code == 403
    assert client.get("/metrics", headers={"Authorization": ""}).status_code == 401


def test_what_is_switched_off_is_not_loaded():
    script = """
import sys, oncegate.calls.execute, oncegate.hosts.aws.functions
import oncegate.hosts.server.server, oncegate.web.mcp.transport
assert not {"opentelemetry", "prometheus_client", "standardwebhooks", "oncegate.notify"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
