"""HTTP/1.1 toward upstreams and their issuers: httptools over asyncio, with a stack of idle connections.

Nothing underneath keeps cookies, reads a proxy setting or sends a request twice, and the cost of a request
does not grow with the number in flight. Callers set one total timeout.
"""

import asyncio
import os
import re
import ssl
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, nullcontext, suppress
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, cast
from urllib.parse import quote, urljoin, urlsplit

import httptools

from oncegate import __version__
from oncegate.app import App
from oncegate.connectors import guard, operation
from oncegate.connectors.interface import Outcome
from oncegate.connectors.loop import loop_of
from oncegate.connectors.operation import Operation
from oncegate.errors import Effect
from oncegate.wire.mcp import TOKEN

ERROR_BODY_S = 5.0
ERROR_BODY_BYTES = 1_000_000
MOST_REDIRECTS = 3
NOT_RUN_STATUSES = (307, 308, 401, 403, 404, 405, 406, 413, 415, 429)

_TELLING_S = 1.5
_IDLE_MS = 1000  # The peer may close an idle socket at any time, and a write into one is `unknown`.
_DRAIN_S = 0.02  # A body that ends this soon after what we needed leaves a connection to use again.
_PIECE_BYTES = 1 << 16
_HEAD_BYTES = 16_384
_MOST_HEADER_BYTES = 100_000
_END_OF_HEADERS = re.compile(rb"\n\r?\n")
_BREAKS_A_HEADER = re.compile(r"[\0\n\v\f\r]")
_ALWAYS = {"user-agent": f"oncegate/{__version__}", "accept-encoding": "gzip"}
_REQUEST_IDS = ("x-request-id", "request-id", "x-amzn-requestid", "x-correlation-id", "cf-ray")


class Undecodable(Exception):
    pass


class Unsendable(Exception):
    pass


class TooLarge(Exception):
    pass


# UnicodeError: a host name that DNS cannot spell, or a header that is not Latin-1.
FAILURES = (Unsendable, OSError, UnicodeError, guard.AddressRefused, Undecodable, TooLarge)


class Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes = b""


class Address(NamedTuple):
    tls: bool
    host: str
    port: int
    authority: str  # The `Host` header.
    target: str  # The path and query, as they are sent.


@lru_cache(256)
def address_of(url: str) -> Address:
    parts = urlsplit(url)
    tls, host = parts.scheme == "https", parts.hostname or ""
    host = host if host.isascii() else host.encode("idna").decode()
    usual = 443 if tls else 80
    port = parts.port or usual
    authority = (f"[{host}]" if ":" in host else host) + (f":{port}" if port != usual else "")
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    return Address(tls, host, port, authority, quote(target, safe="%/?:@!$&'()*+,;=[]"))


@lru_cache(256)
def _are_tokens(*names: str) -> bool:
    return all(map(TOKEN.fullmatch, names))


def same_origin_target(url: str, location: str) -> str | None:
    """Where a redirect leads, unless that is another origin."""
    with suppress(ValueError):
        target = urljoin(url, location)
        plain = urlsplit(target).username is None and urlsplit(target).scheme == urlsplit(url).scheme
        if location and plain and address_of(target)[:3] == address_of(url)[:3]:
            return target
    return None


class _Reader:
    """One response. It takes what sloppy servers write, since a refused reply leaves a write unknown."""

    def __init__(self, method: str) -> None:
        self.status = 0  # Until the headers are whole.
        self.headers: list[tuple[str, str]] = []
        self.pieces: deque[bytes] = deque()
        self.ended = self.reusable = False
        self.fault: Undecodable | None = None  # What came before it is still read.
        self._method, self._head = method, bytearray()
        self._unexplained = 0  # Bytes since the last piece of the body.
        self._parser = httptools.HttpResponseParser(self)
        self._parser.set_dangerous_leniencies(
            lenient_headers=True,
            lenient_chunked_length=True,
            lenient_optional_cr_before_lf=True,
            lenient_spaces_after_chunk_size=True,
        )

    def feed(self, data: bytes) -> None:
        while data and not (self.status or self.fault):
            searched = max(len(self._head) - 2, 0)
            self._head += data
            if not (end := _END_OF_HEADERS.search(self._head, searched)):
                self._explain(len(data))
                return
            head, data = bytes(self._head[: end.end()]), bytes(self._head[end.end() :])
            self._head.clear()
            # Some proxies repeat `Content-Length`, which the parser refuses even where the two agree.
            self._parse(b"".join({line.lower(): line for line in head.splitlines(keepends=True)}.values()))
        if data and not self.fault:
            self._parse(data)

    def feed_end(self) -> None:
        if not self.status:
            raise ConnectionError("the server disconnected without sending a response")
        if any(name in ("content-length", "transfer-encoding") for name, _ in self.headers):
            raise ConnectionError("the server disconnected before the end of its response")
        self.ended = True

    def close(self) -> None:
        del self._parser  # It refers back to this, and the collector may be long in coming.

    def on_message_begin(self) -> None:
        self.reusable = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # A trailer is no header.
            self.headers.append((name.decode("latin-1").lower(), value.decode("latin-1").strip(" \t")))

    def on_headers_complete(self) -> None:
        if self.status:
            return
        if (status := self._parser.get_status_code()) < 200:  # Such as 100 Continue.
            self.headers.clear()
        else:
            self.status, self.ended = status, self._method == "HEAD"

    def on_body(self, piece: bytes) -> None:
        if piece and not self.ended:
            self._unexplained = 0
            self.pieces.append(piece)

    def on_message_complete(self) -> None:
        if self.status and not self.ended:
            self.ended, self.reusable = True, self._parser.should_keep_alive()

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.reusable = False
            self.fault = Undecodable(f"it is not valid HTTP: {error}")
        if not (self.pieces or self.ended):
            self._explain(len(data))

    def _explain(self, size: int) -> None:
        self._unexplained += size
        if self._unexplained > _MOST_HEADER_BYTES:
            self.fault = Undecodable(f"its headers are over {_MOST_HEADER_BYTES:,} bytes")


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.idle_since_ms = 0
        self._received: deque[bytes | Exception] = deque()  # What came before a reset is still read.
        self._waiter: asyncio.Future[None] | None = None
        self._paused = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._received:
            self._paused = True
            self.transport.pause_reading()
        self._deliver(data)

    def eof_received(self) -> None:
        self._deliver(b"")

    def connection_lost(self, exc: Exception | None) -> None:
        self._paused = False
        self._deliver(exc or b"")

    def _deliver(self, item: bytes | Exception) -> None:
        self._received.append(item)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def usable(self, now_ms: int) -> bool:
        """By the wall clock: a frozen function keeps sockets that the peer has long closed."""
        return not self._received and 0 <= now_ms - self.idle_since_ms < _IDLE_MS

    async def receive(self, reader: _Reader) -> None:
        if reader.fault:
            raise reader.fault
        if not self._received:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        item = self._received.popleft()
        if isinstance(item, Exception):
            raise item
        if self._paused and not self._received:
            self._paused = False
            self.transport.resume_reading()
        if item:
            reader.feed(item)
        else:
            reader.feed_end()


_Route = tuple[bool, str, int, bool]  # With `allow_private`: one upstream's leave is not lent to another.


class _Pool:
    def __init__(self) -> None:
        self._idle: dict[_Route, list[_Connection]] = {}
        self._reaping = False

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        import certifi

        own = os.environ.get("SSL_CERT_FILE") or os.environ.get("SSL_CERT_DIR")
        return ssl.create_default_context(cafile=None if own else certifi.where())

    async def take(self, app: App, route: _Route) -> _Connection:
        idle, now_ms = self._idle.get(route), app.clock.now_ms()
        while idle:
            if (connection := idle.pop()).usable(now_ms):
                return connection
            connection.transport.abort()
        tls, host, port, allow_private = route
        secure: dict[str, Any] = {"ssl": self._trust, "server_hostname": host} if tls else {}
        sock = await guard.connect(host, port, tls=tls, allow_private=allow_private, local=app.host.local)
        return (await asyncio.get_running_loop().create_connection(_Connection, sock=sock, **secure))[1]

    def release(self, app: App, route: _Route, connection: _Connection, reader: _Reader) -> None:
        transport = connection.transport
        reader.close()
        if not reader.reusable or transport.is_closing() or transport.get_write_buffer_size():
            transport.abort()
            return
        connection.idle_since_ms = app.clock.now_ms()
        self._idle.setdefault(route, []).append(connection)
        if not self._reaping:
            self._reaping = True
            loop_of(app).spawn(self._reap(app))

    async def _reap(self, app: App) -> None:
        try:
            while self._idle:
                await asyncio.sleep(2 * _IDLE_MS / 1000)
                self._keep(lambda connection: connection.usable(app.clock.now_ms()))
        finally:
            self._reaping = False
            self._keep(lambda _: False)

    def _keep(self, wanted: Callable[[_Connection], bool]) -> None:
        idle, self._idle = self._idle, {}
        for route, connections in idle.items():
            for connection in connections:
                if wanted(connection):
                    self._idle.setdefault(route, []).append(connection)
                else:
                    connection.transport.abort()


class Response:
    """Its head has come. It must be closed, once."""

    def __init__(self, reader: _Reader, connection: _Connection, close: Callable[[], None]) -> None:
        self.status = reader.status
        self.headers: dict[str, str] = {}
        self.cookies: list[str] = []  # Each `Set-Cookie`.
        self.close = close
        for name, value in reader.headers:
            if name == "set-cookie":
                self.cookies.append(value)
            elif self.headers.setdefault(name, value) != value:
                self.headers[name] += f", {value}"
        if challenge := self.headers.get("x-amzn-remapped-www-authenticate"):  # API Gateway renames it.
            self.headers.setdefault("www-authenticate", challenge)
        self._connection, self._reader = connection, reader
        self._encoding = self.headers.get("content-encoding", "").lower()
        self._inflater = _Inflater() if self._encoding in ("gzip", "x-gzip", "deflate") else None
        self._inflated: Iterator[bytes] = iter(())
        self._ended = False

    @property
    def has_events(self) -> bool:
        return "event-stream" in self.headers.get("content-type", "")

    @property
    def midway(self) -> bool:
        """Whether its gzip is unfinished. A proxy may frame half of one as a whole reply."""
        return bool(self._inflater and self._inflater.midway)

    async def read(self) -> bytes:
        """The next piece of the decoded body, of a bounded size however well it was compressed."""
        if self._encoding in ("br", "zstd", "compress"):
            raise Undecodable(f"the body is encoded as {self._encoding}, which was not offered")
        while not self._ended:
            if piece := next(self._inflated, b""):
                await asyncio.sleep(0)  # One chunk can hold a thousand, and the deadline needs its turn.
                return piece
            if self._reader.pieces:
                data = self._reader.pieces.popleft()
                if not self._inflater:
                    return data
                self._inflated = self._inflater.feed(data)
            elif self._reader.ended:
                self._ended = True
            else:
                await self._connection.receive(self._reader)
        return b""

    async def drain(self) -> bool:
        """Says whether the body ended."""
        with suppress(*FAILURES):
            at_hand = self._reader.ended and not self._inflater
            async with nullcontext() if at_hand else asyncio.timeout(_DRAIN_S):
                while await self.read():
                    pass
        return self._ended


class _Inflater:
    def __init__(self) -> None:
        self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
        self.midway = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = bool(data)
        while more:
            if self._member.eof:
                self._member = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                piece = self._member.decompress(data, _PIECE_BYTES)
            except zlib.error as error:
                raise Undecodable("the compressed body is corrupt") from error
            self.midway = not self._member.eof
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            more = bool(data) or (len(piece) == _PIECE_BYTES and not self._member.eof)
            if piece:
                yield piece


async def start(
    app: App, request: Request, *, allow_private: bool, sending: Callable[[], None] | None = None
) -> Response:
    """Send a request and read the response's head. `sending` runs before the first byte leaves."""
    method, url, headers, body = request
    address, pool = address_of(url), app.own(_Pool)
    merged = {"host": address.authority, **_ALWAYS} | {name.lower(): value for name, value in headers.items()}
    for framing in ("content-length", "transfer-encoding"):
        merged.pop(framing, None)
    if body or method in ("POST", "PUT", "PATCH"):
        merged["content-length"] = str(len(body))
    if not _are_tokens(method, *merged) or _BREAKS_A_HEADER.search("".join(merged.values())):
        raise Unsendable("a header has a character that HTTP does not allow there")
    lines = "".join([f"{name}: {value}\r\n" for name, value in merged.items()])
    data = f"{method} {address.target} HTTP/1.1\r\n{lines}\r\n".encode("latin-1") + body
    route = (address.tls, address.host, address.port, allow_private)
    connection, reader = await pool.take(app, route), _Reader(method)
    try:
        if sending:
            sending()
        connection.transport.write(data)
        while not reader.status:
            await connection.receive(reader)
    except BaseException:
        connection.transport.abort()
        raise
    return Response(reader, connection, lambda: pool.release(app, route, connection, reader))


async def start_upstream(
    work: Operation, request: Request, sending: Callable[[], None] | None = None
) -> Response:
    """Every request to an upstream itself passes here, and gets its credentials."""
    request = Request(request.method, request.url, {**work.credentials, **request.headers}, request.body)
    if scope := work.upstream.signing:
        from oncegate.connectors import sigv4

        request = await sigv4.signed(work.app, scope, request)
    # No configuration chooses Lambda's address, and behind a VPC endpoint it is a private one.
    allowed = work.upstream.allow_private or bool(work.upstream.lambda_)
    return await start(work.app, request, allow_private=allowed, sending=sending)


async def tell(work: Operation, request: Request) -> None:
    """A request whose fate changes nothing here."""
    with suppress(*FAILURES):
        async with asyncio.timeout(_TELLING_S):
            with closing(await start_upstream(work, request)) as response:
                await response.drain()


def cookie(work: Operation, *kept: str) -> str:
    """The header: any that is configured, and those `kept` from the upstream's replies."""
    configured = [value for name, value in work.credentials.items() if name.lower() == "cookie"]
    return "; ".join([*configured, *kept])


class Exchange(operation.Exchange):
    """A request over HTTP, whose body is read up to `max_bytes`. A kind overrides `answer`."""

    def __init__(
        self, work: Operation, label: str, max_bytes: int, *, call: bool = False, id: str = ""
    ) -> None:
        super().__init__(work, label, call=call, id=id)
        self.max_bytes = max_bytes
        self.url = ""  # After any redirects.
        self.headers: Mapping[str, str] = {}
        self.body = bytearray()  # Unless `take` is overridden.
        self.head = b""  # The body's beginning.
        self.chunks = 0
        self.ended = self.midway = False

    @property
    def refused(self) -> bool:
        return self.status != 0 and not 200 <= self.status < 300

    async def run(self, request: Request) -> None:
        """Send it and read the reply. A 307 or 308 within the origin is followed: nothing ran."""
        try:
            for hops_left in range(MOST_REDIRECTS, -1, -1):
                self.url = request.url
                response = await self.start(request)
                redirects = response.status in (307, 308) and hops_left
                moved = redirects and same_origin_target(self.url, response.headers.get("location", ""))
                if not moved:
                    break
                response.close()
                request = request._replace(url=moved)
                self.timeline.clear()
            self.status, self.headers = response.status, response.headers
            self.challenge = self.headers.get("www-authenticate", "")
            self.note("headers")
            if self.refused:
                self.max_bytes = min(self.max_bytes, ERROR_BODY_BYTES)
                async with asyncio.timeout(ERROR_BODY_S):
                    await self.read(response)
            else:
                await self.read(response)
        except FAILURES as error:
            self.error = error
        except asyncio.CancelledError:
            self.interrupted = True
            raise

    async def start(self, request: Request) -> Response:
        return await start_upstream(self.operation, request, self.sending)

    async def read(self, response: Response) -> None:
        self.ended = False
        with closing(response):
            while piece := await response.read():
                room = self.max_bytes - self.bytes
                self.bytes += len(piece)
                self.chunks += 1
                self.head += piece[: _HEAD_BYTES - len(self.head)]
                if await self.take(piece[:room]):
                    self.ended = await response.drain()
                    return
                if len(piece) > room:
                    self.body = bytearray()
                    raise TooLarge(f"the response is over {self.max_bytes} bytes")
            self.ended, self.midway = True, response.midway

    async def take(self, piece: bytes) -> bool:
        """Says whether that was all that is needed of the body."""
        self.body += piece
        return False

    def answer(self) -> Outcome | None:
        """What the reply means, if that is more than its status or its being broken says."""
        return None

    def turned_away(self) -> bool:
        """Whether a status outside 2xx proves that the tool did not run."""
        return self.status in NOT_RUN_STATUSES

    def quotable(self, outcome: Outcome) -> bool:
        """An error page explains a failure. Part of a result must stay out of the evidence."""
        return self.refused

    def outcome(self, interruption: Outcome | None = None) -> Outcome:
        work, error = self.operation, self.error
        if answer := self.answer():
            return answer
        if self.refused:
            effect: Effect = "not_executed" if self.turned_away() else "unknown"
            detail = f"The upstream answered HTTP {self.status}."
            if 300 <= self.status < 400:
                detail += " Only a 307 or 308 within the origin is followed, three times at most."
            return Outcome.failed("upstream_status", detail, effect)
        if interruption:
            return interruption
        if error is None:
            return work.malformed("ended without an answer")
        if isinstance(error, TooLarge):
            return work.too_large(self.max_bytes)
        if isinstance(error, Undecodable):
            return work.malformed(f"cannot be read ({work.reason(error)})")
        return work.broken(error, self.sent)

    def evidence(self, outcome: Outcome) -> dict[str, Any]:
        stream = {"bytes": self.bytes, "chunks": self.chunks, "ended": self.ended}
        if not self.status:
            return {"response": None, "stream": stream}
        headers, excerpt = self.headers, self.operation.excerpt
        named = {
            "content_type": headers.get("content-type"),
            "request_id": next((headers[name] for name in _REQUEST_IDS if name in headers), None),
        }
        if self.refused and "retry-after" in headers:
            named["retry_after"] = headers["retry-after"]
        response = {"status": self.status} | {k: value and excerpt(value, 100) for k, value in named.items()}
        if self.head and self.quotable(outcome):
            cut = self.bytes > len(self.head) or not self.ended
            response["body"] = excerpt(self.head.decode(errors="replace"), 600, cut=cut)
        return {"response": response, "stream": stream}
