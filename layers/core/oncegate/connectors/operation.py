"""What every kind of connector shares: one call or listing, under one deadline.

An `Operation` holds the credentials, watches for cancellation, listens late, and writes the evidence. A kind
extends `BaseConnector` with the work, which makes an `Exchange` for each request. Whatever that concludes,
the outcome is `not_executed` unless the one exchange that is the call has passed `Exchange.sending`.
"""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from msgspec.structs import replace

from oncegate.app import App
from oncegate.config.model import Upstream
from oncegate.connectors import credentials
from oncegate.connectors.interface import Channel, Listing, Outcome, Request, Sending
from oncegate.connectors.loop import Chores, Errand, loop_of
from oncegate.errors import Unavailable
from oncegate.wire.json import Raw

T = TypeVar("T")

MOST_NOTIFICATIONS = 100
MOST_NOTIFICATION_BYTES = 64_000
WATCH_S = 1.0
FINE = Outcome("succeeded", "not_executed")  # Of work that is no call.

_MOST_CAUSES = 6  # With the limits on its other parts, this keeps the evidence under 6 KB.
_SHORTEST_HIDDEN = 5  # `/mcp` is no secret, and masking it would garble advice.
_CANCELLED = Outcome.failed("cancelled", "The call was cancelled.")


class Stopped(Exception):
    """The work cannot go on, for the reason in `outcome`."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


@dataclass(frozen=True)
class BaseConnector(ABC):
    """A kind's two methods run on the event loop, so they must not block. Either may raise `Stopped`."""

    app: App
    name: str
    upstream: Upstream

    @abstractmethod
    def offers(self, work: "Operation") -> AsyncIterator[Listing]:
        """Yields all that it has found so far. If it then fails or runs out of time, the last one stands.

        That failure becomes the reason for whatever is `missing` without one.
        """

    @abstractmethod
    async def call(self, work: "Operation", request: Request) -> Outcome: ...

    def send(self, request: Request, channel: Channel) -> Sending:
        work = Operation(self.app, self.name, self.upstream, request, channel)
        return work.start(work.conduct(lambda: self.call(work, request)))

    def list(self, timeout_ms: int) -> Listing:
        work = Operation(self.app, self.name, self.upstream, timeout_ms)
        return work.start(self._list(work)).result()

    async def _list(self, work: "Operation") -> Listing:
        found: Listing | None = None

        async def read() -> Outcome:
            nonlocal found
            async for so_far in self.offers(work):
                found = so_far
            return FINE

        outcome = await work.conduct(read)
        if outcome.code == "oauth_refreshed_retry_required":
            outcome = await work.conduct(read)
        if found is None:
            return Listing(failure=outcome)
        return replace(found, missing={part: why or outcome.detail for part, why in found.missing.items()})


class Exchange:
    """One request. It notes each fact as it learns it, so it can be judged wherever a deadline stops it."""

    def __init__(self, operation: "Operation", label: str, *, call: bool = False, id: str = "") -> None:
        """`call` marks the request that may have an effect. Any other is set-up, named by its `label`."""
        self.operation, self.label, self.id = operation, label, id
        self.timeline: dict[str, int] = {}
        self.status = 0  # HTTP's, where there is one.
        self.challenge = ""  # What a 401 or 403 asked for.
        self.bytes = 0
        self.error: BaseException | None = None
        self.interrupted = False  # The deadline or a cancellation came while it was under way.
        operation.last = self
        if call:
            operation.call = self

    @property
    def sent(self) -> bool:
        return "sent" in self.timeline

    def sending(self) -> None:
        """Comes just before the first byte leaves, with no wait in between. Raises if it is too late."""
        self.operation.require_time()
        self.note("sent")

    def note(self, moment: str) -> None:
        if moment not in self.timeline:
            self.timeline[moment] = self.operation.app.clock.now_ms()

    def outcome(self, interruption: Outcome | None = None) -> Outcome:
        """`interruption` is the deadline or a cancellation. What the upstream has said comes first."""
        return interruption or self.operation.broken(self.error or EOFError("it ended"), self.sent)

    def evidence(self, outcome: Outcome) -> dict[str, Any]:
        """What was seen of the reply, redacted."""
        return {}


class _Loaded(NamedTuple):
    upstream: Upstream
    until_ms: int
    credentials: dict[str, str]
    origin: str
    hidden: list[str]


class _Upstreams(dict[str, _Loaded]):
    """What a warm call need not work out again, by the upstream's name."""


class Operation:
    def __init__(
        self, app: App, name: str, upstream: Upstream, request: Request | int, channel: Channel | None = None
    ) -> None:
        """`request` is the call to make, or for any other work its timeout in milliseconds."""
        self.app, self.name, self.upstream = app, name, upstream
        self.last: Exchange | None = None
        self.call: Exchange | None = None
        self.earlier: Exchange | None = None  # The same call, turned away before it could run.
        self.credentials: dict[str, str] = {}  # Headers, or for a command its variables.
        self.hidden: list[str] = []  # Masked in what this operation quotes, besides the gateway's secrets.
        self.notice = ""
        # For tidying up, in order, once the outcome is known. Each must bound its own time.
        self.afterwards: list[Callable[[Outcome], Awaitable[None]]] = []
        if isinstance(request, int):
            self._timeout_ms, started_ms, self._late_ms = request, app.clock.now_ms(), 0
        else:
            self._timeout_ms, self._late_ms = request.timeout_ms, request.late_ms
            started_ms = request.started_ms or app.clock.now_ms()
        self._deadline_ms = started_ms + self._timeout_ms
        self._channel = channel
        self._chores = Chores()
        self._notifications: list[Raw] = []
        self._room = MOST_NOTIFICATION_BYTES
        self._origin = self._token = ""
        self._limit: asyncio.Timeout | None = None
        self._asides: list[asyncio.Handle | asyncio.Task[Any]] = []
        self._interruption: Outcome | None = None

    @property
    def sent(self) -> bool:
        return self.call is not None and self.call.sent

    @property
    def remaining_s(self) -> float:
        """By the wall clock, which a frozen process does not stop."""
        return (self._deadline_ms - self.app.clock.now_ms()) / 1000

    def start(self, work: Coroutine[Any, Any, T]) -> Errand[T]:
        """Do `work` on the event loop. Whoever awaits it tells the channel what it must hear, in order."""
        return Errand(loop_of(self.app), work, self._chores, self._let_go)

    async def conduct(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Never raises. The outcome has its evidence."""
        error: BaseException | None = None
        try:
            await self._authorize()
            outcome = await self._until_deadline(work)
        except Stopped as stop:
            outcome = stop.outcome
        except TimeoutError:
            outcome = self._interruption or self._timed_out()
            if self.last and (self.last is self.call or (self.last.status >= 300 and self.last.interrupted)):
                outcome = self.last.outcome(outcome)
        except (credentials.SecretUnavailable, Unavailable) as failure:
            error = failure
            outcome = self.broken(failure, True) if self.sent else self.unreachable(str(failure))
            self.last = self.call  # The last request of the set-up is not what failed.
        except asyncio.CancelledError:
            outcome = self.broken(ConnectionAbortedError("the gateway is stopping"), self.sent)
        except Exception as failure:
            self.app.log.fault("upstream request failed unexpectedly", failure, upstream=self.name)
            error, outcome = failure, self.broken(failure, self.sent)
        if self.last and self.last.status in (401, 403) and outcome.result is None:
            outcome = await self._after_denial(self.last, outcome)
        outcome = self._documented(outcome, error)
        while self.afterwards:
            try:
                await self.afterwards.pop(0)(outcome)
            except (Exception, asyncio.CancelledError) as failure:
                self.app.log.fault("tidying up failed", failure, upstream=self.name)
        return outcome

    async def revoked(self) -> bool:
        """Whether its user's login is gone. An upstream checks a stream's token only as it opens."""
        if not self.upstream.per_user:
            return False
        from oncegate.connectors.oauth import tokens as oauth

        return await oauth.revoked(self.app, self.name, self.upstream)

    def require_time(self) -> None:
        """The engine may have given the call up, and let it be repeated."""
        if self._interruption or self.remaining_s <= 0:
            raise Stopped(self._interruption or self._timed_out())

    def interrupt(self, outcome: Outcome) -> None:
        """End the work where it stands."""
        if self._limit and not self._interruption:
            self._interruption = outcome
            self._limit.reschedule(0)

    def aside(self, work: Coroutine[Any, Any, None]) -> None:
        """Do something beside the work, for as long as that lasts."""
        if self._limit:
            self._asides.append(asyncio.create_task(work))
        else:
            work.close()

    def notify(self, message: Raw) -> None:
        self._tell(lambda: self._pass_on(message))

    async def ask(self, question: Raw) -> Raw | None:
        """On a thread of its own, since a person may take longer than the call lasts."""
        loop, channel = asyncio.get_running_loop(), self._channel
        answers: asyncio.Queue[Raw | None] = asyncio.Queue()

        def wait() -> None:
            answer = None
            with self._despite_channel():
                answer = channel.ask(question) if channel else None
            with suppress(RuntimeError):  # The gateway has stopped.
                loop.call_soon_threadsafe(answers.put_nowait, answer)

        threading.Thread(target=wait, name="question", daemon=True).start()
        return await answers.get()

    def excerpt(self, text: str, limit: int, *, cut: bool = False) -> str:
        """An upstream's words, as an agent may see them."""
        return self.app.redactor.excerpt(text, limit, cut=cut, also=self.hidden)

    def redact_json(self, data: Raw) -> Raw:
        return Raw(self.app.redactor.redact_json(data, also=self.hidden))

    def reason(self, error: BaseException) -> str:
        """The innermost cause that says something."""
        said = [str(cause) for cause in _causes(error) if str(cause)]
        return self.excerpt(said[-1], 200).rstrip(".") if said else type(error).__name__

    def unreachable(self, detail: str) -> Outcome:
        return Outcome.failed("upstream_unreachable", self.excerpt(detail, 600))

    def broken(self, error: BaseException, sent: bool) -> Outcome:
        if not sent:
            return self.unreachable(f"The upstream could not be reached: {self.reason(error)}.")
        detail = f"The connection to the upstream broke before its answer: {self.reason(error)}."
        return Outcome.failed("connection_lost", detail)

    def malformed(self, fault: str) -> Outcome:
        return Outcome.failed("malformed_response", f"The upstream's reply {self.excerpt(fault, 300)}.")

    def too_large(self, limit: int) -> Outcome:
        detail = f"The upstream's answer was not read: it is over {limit} bytes (`max_response_bytes`)."
        return Outcome.failed("response_too_large", detail)

    async def _authorize(self) -> None:
        app, upstream = self.app, self.upstream
        loaded = app.own(_Upstreams).get(self.name)
        if loaded is None or loaded.upstream is not upstream or loaded.until_ms <= app.clock.now_ms():
            loaded = app.own(_Upstreams)[self.name] = await self._load()
        self.credentials, self._origin, self.hidden = loaded.credentials, loaded.origin, loaded.hidden
        if upstream.oauth:
            from oncegate.connectors.oauth import tokens as oauth

            # The deadline does not cut this short: a rotated refresh token would be lost for good.
            try:
                self._token = await oauth.token(app, self.name, upstream)
            except oauth.OAuthFailed as failure:
                raise Stopped(Outcome.failed(failure.ending, self.excerpt(failure.detail, 600))) from None
            self.hidden = [*self.hidden, self._token]
            self.credentials = self.credentials | {"authorization": f"Bearer {self._token}"}

    async def _load(self) -> _Loaded:
        app, upstream = self.app, self.upstream
        if credentials.fresh_until(app, upstream) > app.clock.now_ms():
            values = credentials.load(app, upstream)
        else:
            async with asyncio.timeout(self.remaining_s):
                values = await asyncio.to_thread(credentials.load, app, upstream)
        url = urlsplit(upstream.url)
        literals = [value for value in upstream.env.values() if isinstance(value, str) and len(value) >= 8]
        path = url.path.rstrip("/")
        hidden = [each for each in (path, unquote(path), *literals) if len(each) >= _SHORTEST_HIDDEN]
        origin = f"{url.scheme}://{url.netloc}"[:300] if upstream.url else ""
        return _Loaded(upstream, credentials.fresh_until(app, upstream), values, origin, hidden)

    async def _until_deadline(self, work: Callable[[], Awaitable[Outcome]]) -> Outcome:
        self.require_time()
        loop, remaining_s = asyncio.get_running_loop(), self.remaining_s
        try:
            async with asyncio.timeout(None) as self._limit:
                # One timer serves a quick call. It starts the others if it fires.
                self._asides.append(loop.call_later(min(WATCH_S, remaining_s), self._supervise))
                return await work()
        finally:
            self._limit = None
            while self._asides:
                self._asides.pop().cancel()

    def _supervise(self) -> None:
        self.aside(self._expire())
        if self._channel:
            self.aside(self._watch(self._channel))

    async def _expire(self) -> None:
        await asyncio.sleep(self.remaining_s + 0.002)
        # Hanging up makes many servers cancel the tool halfway, so a call that was sent is heard out.
        if (channel := self._channel) and self._late_ms and self.sent and not self._interruption:
            overdue = self._documented(self._timed_out())
            self._tell(lambda: channel.overdue(overdue))
            await asyncio.sleep(self.remaining_s + self._late_ms / 1000)
        self.interrupt(self._timed_out())

    async def _watch(self, channel: Channel) -> None:
        while True:
            sent = self.sent
            with self._despite_channel():
                # Leave to stop an unsent call is no leave to stop one that was sent in the meantime.
                if await asyncio.to_thread(channel.cancelled, sent) and sent == self.sent:
                    self.interrupt(_CANCELLED)
            await asyncio.sleep(WATCH_S)

    def _tell(self, tell: Callable[[], None]) -> None:
        def chore() -> None:
            with self._despite_channel():
                tell()

        self._chores.put(chore)

    @contextmanager
    def _despite_channel(self) -> Iterator[None]:
        """The call goes on, whatever becomes of its channel."""
        try:
            yield
        except Exception as error:
            self.app.log.fault("channel failed", error, upstream=self.name)

    def _let_go(self) -> None:
        """A session may keep this operation for its credentials, and must not keep its result with it."""
        self.last = self.call = self.earlier = self._channel = None

    def _pass_on(self, message: Raw) -> None:
        listening = self.remaining_s * 1000 + self._late_ms > 0
        if listening and self._channel and self._channel.notify(message):
            return
        if len(self._notifications) < MOST_NOTIFICATIONS and len(message) <= self._room:
            self._room -= len(message)
            self._notifications.append(message)

    def _timed_out(self) -> Outcome:
        return Outcome.failed("tool_timeout", f"The upstream gave no answer within {self._timeout_ms} ms.")

    async def _after_denial(self, denied: Exchange, outcome: Outcome) -> Outcome:
        credentials.forget(self.app, self.upstream)
        self.app.own(_Upstreams).pop(self.name, None)
        if not self._token:
            return outcome
        from oncegate.connectors.oauth import tokens as oauth

        unrun = not self.sent or outcome.effect == "not_executed"
        if denied.status == 401:
            try:
                await oauth.obtain(self.app, self.name, self.upstream, self._token)
            except Exception as error:
                denied.error = error
                if unrun and isinstance(error, oauth.OAuthFailed) and error.ending == "login_required":
                    return Outcome.failed(error.ending, error.detail)
                why = self.excerpt(str(error), 500)
                return replace(outcome, detail=f"{outcome.detail} Its token could not be renewed: {why}")
            code, detail = "oauth_refreshed_retry_required", "The upstream refused its token, now renewed."
        elif "insufficient_scope" in denied.challenge:
            code = await oauth.widen(self.app, self.name, self.upstream, self._token, denied.challenge)
            needed = self.excerpt(denied.challenge, 300)
            detail = f"The gateway's token lacks a scope that the upstream needs: {needed}"
        else:
            return outcome
        return Outcome.failed(code, detail) if unrun else outcome

    def _documented(self, outcome: Outcome, error: BaseException | None = None) -> Outcome:
        call, last, sent = self.call, self.last, self.sent
        # Agents read this, and a URL's path or query may hold a key.
        request = {"upstream": self.name, "endpoint": self._origin or None}
        seen: dict[str, Any] = {"request": request | {"request_id": (call and call.id) or None, "sent": sent}}
        if last:
            seen |= last.evidence(outcome)
            if last is not call:
                seen["request"]["setup"] = last.label
        elapsed_ms = round(self._timeout_ms - self.remaining_s * 1000)
        expired = outcome.status == "timed_out" or elapsed_ms > self._timeout_ms
        seen["deadline"] = {"timeout_ms": self._timeout_ms, "elapsed_ms": elapsed_ms, "expired": expired}
        if outcome.status == "timed_out":
            error = TimeoutError(f"the deadline of {self._timeout_ms} ms passed")
        elif error is None and last:
            error = last.error
        seen["errors"] = [
            {"type": type(each).__name__[:60], "message": self.excerpt(str(each), 160)}
            for each in _causes(error)
        ]
        if self.earlier:
            seen["attempts"] = [
                {"request_id": each.id, "sent": each.sent, "status": each.status or None}
                for each in (self.earlier, call)
                if each
            ]
        return replace(
            outcome,
            effect=outcome.effect if sent else "not_executed",
            rpc_error=outcome.rpc_error if call else None,
            evidence=seen,
            timeline=dict(call.timeline) if call else {},
            notifications=self._notifications,
            notice=self.notice,
        )


def _causes(error: BaseException | None) -> list[BaseException]:
    """The chain from the outside in, with groups opened."""
    found: list[BaseException] = []
    pending = [error]
    while pending and len(found) < _MOST_CAUSES:
        cause = pending.pop()
        if cause is not None and not any(cause is seen for seen in found):
            found.append(cause)
            pending.append(cause.__cause__ or cause.__context__)
            if isinstance(cause, BaseExceptionGroup):
                pending += reversed(cause.exceptions[:_MOST_CAUSES])
    return found
