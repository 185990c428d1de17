"""MCP where all of a session's messages share one stream: stdio, and the older HTTP+SSE.

Each caller has a session of its own. It opens apart from the call that first wants it, so that a slow start
is not lost with that call, and lasts until it breaks, hangs or has been idle for a while.
"""

import asyncio
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from oncegate.connectors.interface import Outcome, Request
from oncegate.connectors.loop import loop_of
from oncegate.connectors.mcp import handshake, listing, subscriptions
from oncegate.connectors.mcp.handshake import Greeting
from oncegate.connectors.mcp.rpc import SETUP_BYTES, Rpc, Session, declared
from oncegate.connectors.operation import FINE, Exchange, Operation, Stopped
from oncegate.wire.json import Malformed, dumps
from oncegate.wire.mcp import Message, is_response, messages, small

IDLE_MS = 600_000
LOOK_S = 5.0  # How often a session asks whether it is still wanted.
PING_MS = 5000
MOST_OPEN = 64  # For one upstream.
KEPT_BYTES = 256  # Of either end of a message that is too large. Its id is at one of them.

_OPENING_MS = 300_000  # `npx` may first have to fetch its package.
_MOST_REMEMBERED = 4096
_LISTER = ""  # No agent has this name.
# A log line such as `[debug] sent {...}` may quote our id, and must not pass for a spoiled response.
_BEFORE_MESSAGE = re.compile(rb'(?:\xef\xbb\xbf)?\s*+(?=(?:\[\s*+)?\{\s*+")')
_OUR_ID = re.compile(rb'"id"\s*:\s*"(og-[0-9a-f]{16})"')


class Slot:
    """Where the response to one request is awaited."""

    def __init__(self, rpc: Rpc) -> None:
        self.rpc, self.filled = rpc, asyncio.Event()
        self.response: Message | None = None
        self.failure: Outcome | None = None
        self.bytes = 0

    def fill(self, response: Message | None = None, failure: Outcome | None = None) -> None:
        if not self.filled.is_set():
            self.response, self.failure = response, failure
            self.filled.set()

    def outcome(self) -> Outcome | None:
        return self.failure if self.response is None else self.rpc.judge(self.response)


@dataclass(eq=False, kw_only=True)
class Shared(Session):
    work: Operation  # The latest, for its credentials.
    slots: dict[str, Slot] = field(default_factory=dict)
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    greeting: Greeting | None = None
    refusal: tuple[Outcome, Exchange | None] | None = None  # Why it did not open.
    error: BaseException | None = None  # Why its stream ended.
    users: int = 0
    used_ms: int = 0
    retired: bool = False  # It takes no new calls.
    checking: bool = False
    stirred: asyncio.Event = field(default_factory=asyncio.Event)

    @abstractmethod
    async def connect(self, work: Operation) -> None:
        """Start the stream, and a task that reads it. Raises `Stopped` if that fails."""

    @abstractmethod
    async def disconnect(self) -> None: ...

    def awaiting(self, work: Operation) -> None:
        """Note in `work` what there is to see while the session opens."""
        Exchange(work, "initialize")

    @property
    def most_bytes(self) -> int:
        return max(SETUP_BYTES, *(slot.rpc.max_bytes for slot in self.slots.values()), 0)

    async def receive(self, data: bytearray) -> None:
        """One line or event. Servers log to their output too, so what is not JSON-RPC is passed over."""
        if not (before := _BEFORE_MESSAGE.match(data)):
            return
        del data[: before.end()]
        try:
            batch = messages(data)
        except Malformed as error:
            if slot := self._owner(data):
                slot.fill(failure=slot.rpc.work.malformed(f"is not a valid JSON-RPC message ({error})"))
            return
        for message in filter(lambda each: "jsonrpc" in each, batch):
            if not is_response(message):
                await self.hear(message, self._listener_of(message))
            elif slot := self.slots.get(str(small(message, "id"))):
                slot.bytes = len(data)
                if len(data) > slot.rpc.max_bytes:
                    slot.fill(failure=slot.rpc.work.too_large(slot.rpc.max_bytes))
                slot.fill(message)

    def overflow(self, ends: bytes | bytearray) -> None:
        """The two ends of a message that is too large for any request in flight."""
        if slot := self._owner(ends):
            slot.fill(failure=slot.rpc.work.too_large(slot.rpc.max_bytes))

    def end(self, error: BaseException) -> None:
        self.error = self.error or error
        self.retire()
        self.ended.set()
        for slot in self.slots.values():
            slot.fill()

    def stale(self) -> bool:
        """Where the process may be frozen between calls, the peer may have left without our hearing of it."""
        return False

    def retire(self) -> None:
        self.retired = True
        self.stirred.set()

    def _owner(self, data: bytes | bytearray) -> Slot | None:
        found = _OUR_ID.search(data[:KEPT_BYTES]) or _OUR_ID.search(data[-KEPT_BYTES:])
        return self.slots.get(found[1].decode()) if found and b'"method"' not in data[:100] else None

    def _listener_of(self, message: Message) -> Rpc | None:
        """From 2026-07-28 on, a change names the request that asked to hear of it."""
        slot = self.slots.get(subscriptions.id_of(message)) if self.modern else None
        return slot.rpc if slot else None

    async def live(self, promised: Mapping[str, Any]) -> None:
        app = self.work.app
        work = Operation(app, self.work.name, self.work.upstream, _OPENING_MS)
        try:
            outcome = await work.conduct(lambda: self._open(work, promised))
            if self.greeting is None:
                self.refusal = outcome, work.last
                return
            self.opened.set()
            while self.error is None and (self.users or not self.retired):
                if not (self.users or self.subscribers) and app.clock.now_ms() > self.used_ms + IDLE_MS:
                    return
                self.stirred.clear()
                if await work.revoked():
                    self.retired = True
                    if not self.users:
                        return
                timer = asyncio.get_running_loop().call_later(LOOK_S, self.stirred.set)
                await self.stirred.wait()
                timer.cancel()
        finally:
            self.end(ConnectionAbortedError("the gateway closed the session"))
            self.opened.set()
            await self.disconnect()

    async def _open(self, work: Operation, promised: Mapping[str, Any]) -> Outcome:
        await self.connect(work)
        self.greeting = await handshake.greet(work, self, promised)
        return FINE

    async def check(self) -> None:
        """After a timeout: one that is only slow keeps its state, and one that hangs is replaced."""
        work = Operation(self.work.app, self.work.name, self.work.upstream, PING_MS)

        async def ping() -> Outcome:
            return (await self.ask(work, "ping", {})).outcome()

        if (await work.conduct(ping)).failure_kind:
            self.retire()
        self.checking = False


class _Open(dict[tuple[str, str], dict[tuple[str, bytes], Shared]]):
    """By upstream and what it is, then by caller and promise, the least recently used first."""


class SharedConnector(subscriptions.Subscribing):
    kind: ClassVar[type[Shared]]

    async def call(self, work: Operation, request: Request) -> Outcome:
        session = await self.listening(work, request.caller, request.capabilities)
        return (await session.call(work, request)).outcome()

    async def greet(self, work: Operation) -> Greeting:
        session = await self.listening(work, _LISTER, listing.EVERY_QUESTION)
        session.retire()  # A second process may be in an agent's way, if it holds a port or a lock.
        assert session.greeting
        return session.greeting

    async def listening(self, work: Operation, caller: str, capabilities: Mapping[str, Any]) -> Shared:
        """The caller's session, which stays open until `work` is over."""
        session = self._find(work, caller, declared(self.app, capabilities))
        session.users += 1
        session.work = work

        async def leave(outcome: Outcome) -> None:
            session.users -= 1
            session.used_ms = self.app.clock.now_ms()
            if session.retired:
                session.stirred.set()
            elif outcome.status == "timed_out" and work.sent and not session.checking:
                session.checking = True
                loop_of(self.app).spawn(session.check())

        work.afterwards.append(leave)
        if not session.opened.is_set():
            session.awaiting(work)
            await session.opened.wait()
        if session.refusal:
            outcome, work.last = session.refusal
            raise Stopped(outcome)
        return session

    def _find(self, work: Operation, caller: str, promised: dict[str, Any]) -> Shared:
        up = self.upstream
        what = repr((up.url, up.allow_private, up.headers, up.oauth, up.command, up.args, up.env, up.cwd))
        sessions = self.app.own(_Open).setdefault((self.name, what), {})
        key = (caller, dumps(promised))
        session = sessions.get(key)
        if session and not session.users and session.stale():
            session.retire()
        if session is None or session.retired:
            running = [each for each in sessions.values() if not each.retired]
            if len(running) >= MOST_OPEN:
                idle = next((each for each in running if not (each.users or each.subscribers)), None)
                if idle is None:
                    raise Stopped(work.unreachable(f"All {MOST_OPEN} sessions of this upstream are in use."))
                idle.retire()
            replaces = session is not None and (session.greeting is not None or session.replaces)
            session = self.kind(work=work, replaces=replaces)
            loop_of(self.app).spawn(session.live(promised))
        sessions.pop(key, None)
        sessions[key] = session
        if len(sessions) > _MOST_REMEMBERED:
            del sessions[next(key for key, each in sessions.items() if each.retired)]
        return session
