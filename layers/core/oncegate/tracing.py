"""Spans, by OpenTelemetry's conventions for MCP. A host imports this only when it is given a collector.

A request is a server span, and each send a client span. Context passes from one to the other in the call's
`meta`. No span holds an argument, a result, a resource's URI or an error's text.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace
from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.re import parse_env_headers

from oncegate import __version__
from oncegate.app import App
from oncegate.config.model import Upstream
from oncegate.connectors.interface import Channel, Connector, Outcome, Request, Sending
from oncegate.store.calls import CallRecord
from oncegate.wire.json import dumps, loads, members, text

_BATCH_MS = 1000
_EXPORT_S = 5
# A reply that is counted as collected at 4 s must still reach a client that gives up at 5.
_FLUSH_S = 0.5
_TARGETS = {"tools/call": "gen_ai.tool.name", "prompts/get": "gen_ai.prompt.name"}
_CALLERS_FAULT = (-32700, -32600, -32601, -32602, -32002)

Connect = Callable[[App, str, Upstream], Connector]


class Tracer:
    def __init__(self, environment: Mapping[str, str]) -> None:
        def setting(name: str) -> str:
            return environment.get(f"OTEL_EXPORTER_OTLP_{name}", "").strip()

        exporter = OTLPSpanExporter(
            endpoint=setting("TRACES_ENDPOINT") or f"{setting('ENDPOINT').rstrip('/')}/v1/traces",
            headers=dict(parse_env_headers(setting("TRACES_HEADERS") or setting("HEADERS"), liberal=True)),
            timeout=_EXPORT_S,
        )
        service = {"service.name": environment.get("OTEL_SERVICE_NAME") or "oncegate"}
        resource = Resource.create(service | {"service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=_BATCH_MS))
        self._tracer = self._provider.get_tracer("oncegate", __version__)
        self._w3c = TraceContextTextMapPropagator()
        self._flushing: threading.Thread | None = None

    @contextmanager
    def serving(self, name: str, carrier: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[None]:
        with _within(self._span(name, SpanKind.SERVER, carrier, attributes), end=True):
            yield

    def name(self, method: str, target: str) -> None:
        """Say what the request is for, once that is known to be something that exists."""
        name, attributes = _described(method, target)
        trace.get_current_span().update_name(name)
        trace.get_current_span().set_attributes(attributes)

    def continued(self, meta: str) -> str:
        """A call's `meta`, with the request's span as the parent of what follows."""
        return text(dumps(loads(meta) | self._carried()))

    def answered(self, record: CallRecord, replayed: bool) -> None:
        facts = {"call_id": record.call_id, "status": record.status, "effect": record.effect}
        trace.get_current_span().set_attributes({f"oncegate.{name}": fact for name, fact in facts.items()})
        trace.get_current_span().set_attribute("oncegate.replayed", replayed)
        if record.code:
            self.failed(record.code)

    def failed(self, code: str | int) -> None:
        """A number is a JSON-RPC error's."""
        span = trace.get_current_span()
        if isinstance(code, int):
            span.set_attribute("rpc.status_code", str(code))
        if code not in _CALLERS_FAULT:
            span.set_attribute("error.type", str(code))
            span.set_status(StatusCode.ERROR)

    def around(self, connect: Connect) -> Connect:
        def traced(app: App, name: str, upstream: Upstream) -> Any:
            connector = connect(app, name, upstream)
            kind = _TracedSubscribable if hasattr(connector, "subscribe") else _Traced
            return kind(self, connector, name, upstream)

        return traced

    def send(self, to: "_Traced", request: Request, channel: Channel) -> Sending:
        name, attributes = _described(request.method, request.name)
        attributes["oncegate.upstream"] = to.name
        attributes["network.transport"] = "pipe" if to.upstream.command else "tcp"
        if (url := urlsplit(to.upstream.url)).hostname:
            port = url.port or (443 if url.scheme == "https" else 80)
            attributes |= {"server.address": url.hostname, "server.port": port}
        with _within(self._span(name, SpanKind.CLIENT, request.meta, attributes), end=False) as span:
            carried = self._carried()
        request = replace(request, meta={**request.meta, **carried}, headers={**request.headers, **carried})
        return _TracedSending(self, span, to.connector.send(request, channel))

    def flush(self) -> None:
        """Before the process may be frozen. Nobody waits while the collector still owes an earlier answer."""
        if self._flushing is None or not self._flushing.is_alive():
            self._flushing = threading.Thread(target=self._provider.force_flush, name="spans", daemon=True)
            self._flushing.start()
            self._flushing.join(_FLUSH_S)

    def close(self) -> None:
        self.flush()
        threading.Thread(target=self._provider.shutdown, name="spans", daemon=True).start()

    def _span(
        self, name: str, kind: SpanKind, carrier: Mapping[str, Any], attributes: Mapping[str, Any]
    ) -> Span:
        parent = self._w3c.extract({k: v for k, v in carrier.items() if isinstance(v, str)}, Context())
        return self._tracer.start_span(name, parent, kind, attributes)

    def _carried(self) -> dict[str, str]:
        carrier: dict[str, str] = {}
        self._w3c.inject(carrier)
        return carrier


@dataclass(frozen=True)
class _Traced:
    tracer: Tracer
    connector: Any
    name: str
    upstream: Upstream

    def send(self, request: Request, channel: Channel) -> Sending:
        return self.tracer.send(self, request, channel)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.connector, name)


class _TracedSubscribable(_Traced):
    def subscribe(self, *arguments: Any, **options: Any) -> Any:
        """Spelt out, since `isinstance` with a protocol does not ask `__getattr__`."""
        return self.connector.subscribe(*arguments, **options)


@dataclass(frozen=True)
class _TracedSending:
    tracer: Tracer
    span: Span
    sending: Sending

    def peek(self, wait_s: float) -> Outcome | None:
        return self.sending.peek(wait_s)

    def result(self) -> Outcome:
        with _within(self.span, end=True) as span:
            outcome = self.sending.result()
            span.set_attribute("oncegate.effect", outcome.effect)
            if code := outcome.code:
                with suppress(KeyError, ValueError, TypeError):
                    code = str(int(loads(members(outcome.rpc_error or b"{}")["code"])))
                    span.set_attribute("rpc.status_code", code)
                self.tracer.failed(code)
            return outcome


def _within(span: Span, *, end: bool) -> AbstractContextManager[Span]:
    return trace.use_span(span, end, record_exception=False, set_status_on_exception=False)


def _described(method: str, target: str) -> tuple[str, dict[str, Any]]:
    attributes: dict[str, Any] = {"mcp.method.name": method}
    if method == "tools/call":
        attributes["gen_ai.operation.name"] = "execute_tool"
    if method in _TARGETS and target:
        return f"{method} {target}", attributes | {_TARGETS[method]: target}
    return method, attributes
