"""HTTP for `serve`: uvicorn on a thread of its own, and from ASGI to the engine's requests and back.

Only a whole request gets a thread, and a client that sends nothing can hold little.
"""

import asyncio
import ipaddress
import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from oncegate.app import App
from oncegate.errors import Problem, Refusal, Unavailable
from oncegate.hosts.server.services import MAX_CALLS, Threads
from oncegate.store.backends.files import DOWNLOAD_PATH, Files
from oncegate.web.http import (
    ALWAYS,
    FAULT,
    MAX_REQUEST_BYTES,
    Request,
    Response,
    json_response,
    refusal_response,
    respond,
    serve_agent,
    serve_operator,
)

PATIENCE_S = 60  # For a whole request to arrive, and for a connection to stay idle.
MAX_IDLE = 4096  # Past this many connections without a whole request, the oldest is closed.
MAX_HEAD_BYTES = 64 * 1024


class _Connection(HttpToolsProtocol):
    """`idle` holds those that we wait for, oldest first, each with the time since when."""

    def __init__(self, idle: "dict[_Connection, float]", most: int, **options: Any) -> None:
        super().__init__(**options)
        self._idle, self._most = idle, most
        self.lost = False
        self._head_bytes: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self._idle.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["extensions"] = {"oncegate": {"connection": self}}
        if self in self._idle:
            self._wait()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.cycle.response_complete:
            self._idle.pop(self, None)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if not self.lost and (self.cycle.response_complete or self.cycle.more_body):
            self._wait()

    def send_400_response(self, msg: str) -> None:
        """In JSON, as any other refusal."""
        if (self._head_bytes or 0) > MAX_HEAD_BYTES:
            msg = f"The address and headers are over {MAX_HEAD_BYTES:,} bytes."
        body = json_response(Refusal("invalid_request", msg).document()).body
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n"
        self.transport.write(head + b"content-length: %d\r\n\r\n" % len(body) + body)
        self.transport.close()

    def drop(self) -> None:
        self._idle.pop(self, None)
        self.transport.abort()

    def _wait(self) -> None:
        self._idle.pop(self, None)
        self._idle[self] = time.monotonic()
        if len(self._idle) > self._most:
            next(iter(self._idle)).drop()


class Listening:
    def __init__(
        self,
        application: Callable[..., Any],
        listener: socket.socket,
        tls: tuple[Path, Path] | None,
        tick: Callable[[], None],
    ) -> None:
        """`tick` is called on the event loop, several times a second, until it is told to stop."""
        self._tick = tick
        self._idle: dict[_Connection, float] = {}
        certificate, key = tls or (None, None)
        protocol: Any = partial(_Connection, self._idle, _most_idle())
        config = uvicorn.Config(
            application,
            interface="asgi3",
            http=protocol,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=PATIENCE_S,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        config.load()
        self._server = uvicorn.Server(config)
        self._listener = listener
        self._thread = threading.Thread(target=self._run, name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Take no new connection, and close each one once its request is answered."""
        self._server.should_exit = True

    def close(self, wait_s: float) -> bool:
        """Says whether every request was answered in that time."""
        self.stop()
        if self._thread.is_alive():
            self._thread.join(wait_s)
        if self._thread.is_alive():
            self._server.force_exit = True
            self._thread.join()
        return not self._server.force_exit

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=self._server.config.get_loop_factory()) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        serving = asyncio.create_task(self._server.serve([self._listener]))
        while not serving.done():
            await asyncio.wait([serving], timeout=0.1)
            if not self._server.should_exit:
                self._tick()
            overdue = time.monotonic() - PATIENCE_S
            while self._idle and next(iter(self._idle.values())) < overdue:
                next(iter(self._idle)).drop()
            if self._server.force_exit:
                for connection in list(self._server.server_state.connections):
                    connection.transport.abort()


def _most_idle() -> int:
    """A call takes two descriptors, and many systems start a process with 1,024."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 10_240 if hard == resource.RLIM_INFINITY else min(hard, 10_240)  # The most that macOS gives.
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return min(MAX_IDLE, wanted // 2)


Message = dict[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

# Apart, so that agents that wait for calls, wakes or answers cannot lock the operators out.
MAX_REQUESTS = {"agents": 2 * MAX_CALLS, "operators": 128}

_MAX_ARRIVING_BYTES = 128 * 1024 * 1024  # Of all large bodies that are not whole yet.
_SMALL_BYTES = 16 * 1024
_MAX_UNSENT_BYTES = 8 * 1024 * 1024  # Of one stream's events.
_BLOCK = 256 * 1024


class Application:
    def __init__(
        self, app: Callable[[], App], threads: Threads, files: Files, base_url: ContextVar[str]
    ) -> None:
        self._app, self._threads, self._files, self._base_url = app, threads, files, base_url
        self._serving: Counter[str] = Counter()
        self._arriving_bytes = 0
        self.unanswered: dict[object, int] = {}  # When each request that has a thread got it, oldest first.

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        app = self._app()
        reply = _Reply(send, **scope["extensions"]["oncegate"])
        try:
            request = await self._request(app, scope, receive, reply)
            if reply.gone():
                return
            if request.path == DOWNLOAD_PATH and request.method in ("GET", "HEAD"):
                await self._download(request, send)
            else:
                await self._serve(app, request, reply)
        except Problem as problem:
            app.log.count("Refusals")
            response = refusal_response(problem)
            response.headers |= ALWAYS
            await reply.end(response)
        except TimeoutError:
            reply.drop()
        except Exception as error:
            app.log.fault("request failed", error)
            await reply.end(json_response(FAULT, 500))

    async def _request(self, app: App, scope: Message, receive: Receive, reply: "_Reply") -> Request:
        arrived_ms = app.clock.now_ms()
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        if not _ours(headers.get("host", ""), public := app.host.public_url):
            raise Refusal("forbidden", "The gateway does not answer to this Host. Name it with --public-url.")
        path, query = scope["path"], scope["query_string"].decode(errors="replace")
        if public and f"{path}/".startswith(f"{(prefix := urlsplit(public).path)}/"):
            path = path.removeprefix(prefix)  # A proxy may pass it on, or take it off.
        return Request(
            method=scope["method"],
            path=path.rstrip("/") or "/",
            base_url=public or f"{scope['scheme']}://{headers['host']}",
            headers=headers,
            query=dict(parse_qsl(query, keep_blank_values=True)) if query else {},
            body=await self._body(receive),
            arrived_ms=arrived_ms,
            source_ip=scope["client"] and scope["client"][0],
            gone=reply.gone,
            begin_stream=reply.begin,
        )

    async def _body(self, receive: Receive) -> bytes:
        """An excess is read and dropped: a client that is cut off while sending never sees the refusal."""
        parts: list[bytes] = []
        size = held = 0
        more, crowded = True, False
        try:
            while more:
                message = await receive()
                part, more = message.get("body", b""), message.get("more_body", False)
                size += len(part)
                crowded |= size > _SMALL_BYTES and self._arriving_bytes > _MAX_ARRIVING_BYTES
                if size <= MAX_REQUEST_BYTES + _BLOCK and not crowded:
                    parts.append(part)
                    held += len(part)
                    self._arriving_bytes += len(part)
        finally:
            self._arriving_bytes -= held
        if crowded:
            raise Unavailable("more memory", "too many large requests are arriving")
        if held < size:
            limit = f"The request is {size:,} bytes, and the limit is {MAX_REQUEST_BYTES:,}."
            raise Refusal("request_too_large", limit)
        return b"".join(parts)

    async def _serve(self, app: App, request: Request, reply: "_Reply") -> None:
        if request.path.startswith("/v1/") and not _welcome(app, request):  # The others check their own.
            raise Refusal("forbidden", "This origin is not in `settings.allowed_origins`.")
        operator = f"{request.path}/".startswith(("/v1/admin/", "/console/"))
        side, serve = ("operators", serve_operator) if operator else ("agents", serve_agent)
        if request.path == "/metrics":
            side, serve = "operators", _serve_metrics
        if self._serving[side] >= MAX_REQUESTS[side]:
            raise Unavailable("another thread", f"{MAX_REQUESTS[side]:,} requests are being served")

        def work() -> None:
            self._base_url.set(request.base_url)
            reply.post(serve(app, request))

        self._serving[side] += 1
        listens = request.path == "/mcp" and (
            request.method == "GET" or request.headers.get("mcp-method") == "subscriptions/listen"
        )
        if not listens:  # Such a stream may stay open for days, and collects no outcome.
            self.unanswered[reply] = app.clock.now_ms()
        try:
            self._threads.start(work)
            await reply.end(await reply.relay())
        finally:
            self._serving[side] -= 1
            self.unanswered.pop(reply, None)

    async def _download(self, request: Request, send: Send) -> None:
        with self._files.follow(request.query) as file:
            headers = ALWAYS | {
                "Content-Type": "application/json",
                "Content-Length": str(os.fstat(file.fileno()).st_size),
                "Content-Disposition": f'attachment; filename="{quote(request.query["name"])}"',
            }
            await send(_head(200, headers))
            while request.method == "GET" and not request.gone():
                if not (block := await asyncio.to_thread(file.read, _BLOCK)):
                    break
                async with asyncio.timeout(PATIENCE_S):
                    await send(_more(block))
            async with asyncio.timeout(PATIENCE_S):
                await send({"type": "http.response.body"})


class _Reply:
    """Carries what a handler says from its thread to the event loop. A slow reader never blocks a handler."""

    def __init__(self, send: Send, connection: _Connection) -> None:
        self._send, self._connection = send, connection
        self._loop, self.drop = connection.loop, connection.drop
        self._taken: asyncio.Queue[Message | Response] = asyncio.Queue()
        self._streaming = False
        self._unsent_bytes = 0

    def gone(self) -> bool:
        return self._connection.lost

    def begin(self, headers: Mapping[str, str]) -> Callable[[bytes], None]:
        kind = {"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"}
        self.post(_head(200, {**ALWAYS, **headers, **kind}))
        return lambda events: self.post(_more(events))

    def post(self, message: Message | Response) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._take, message)

    async def relay(self) -> Response:
        while not isinstance(message := await self._taken.get(), Response):
            self._streaming = True
            await self._sent(message)
            self._unsent_bytes -= len(message.get("body", b""))
        return message

    async def end(self, response: Response) -> None:
        head = []
        if not self._streaming:
            length = {} if response.status in (204, 304) else {"Content-Length": str(len(response.body))}
            head = [_head(response.status, response.headers | length)]
        elif response.body and response.headers.get("Content-Type") != "text/event-stream":
            self.drop()  # Too late for a status. A clean end would pass for a whole reply.
            return
        await self._sent(*head, {"type": "http.response.body", "body": response.body})

    def _take(self, message: Message | Response) -> None:
        if not isinstance(message, Response):
            if self._unsent_bytes > _MAX_UNSENT_BYTES:
                self.drop()
                return
            self._unsent_bytes += len(message.get("body", b""))
        self._taken.put_nowait(message)

    async def _sent(self, *messages: Message) -> None:
        for message in messages:
            # Only then does `send` wait for the client.
            timer = self._connection.flow.write_paused and self._loop.call_later(PATIENCE_S, self.drop)
            try:
                await self._send(message)
            finally:
                if timer:
                    timer.cancel()


def _serve_metrics(app: App, request: Request) -> Response:
    from oncegate.hosts.server import metrics

    return respond(app, request, metrics.scrape)


@lru_cache(16)
def _ours(host: str, public_url: str) -> bool:
    """A page can point a name of its own at this machine, but not an address or `localhost`."""
    try:
        parts = urlsplit(f"//{host}")
        if parts.netloc != host or parts.username is not None or not parts.hostname or parts.port == 0:
            return False
        named = ("localhost", urlsplit(public_url).hostname)
        return parts.hostname in named or bool(ipaddress.ip_address(parts.hostname))
    except ValueError:
        return False


def _welcome(app: App, request: Request) -> bool:
    origin = request.headers.get("origin")
    if origin is None or (f"{request.base_url}/".startswith(f"{origin}/") and "://" in origin):
        return True
    return origin in [each.rstrip("/") for each in app.config.current().settings.allowed_origins]


def _head(status: int, headers: Mapping[str, str]) -> Message:
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    return {"type": "http.response.start", "status": status, "headers": pairs}


def _more(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}
