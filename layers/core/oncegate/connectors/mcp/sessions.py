"""Which session over HTTP a caller uses, and when one is ended.

A session with an id is kept in the store, so that every instance uses the same one. Ending it stops the calls
on it. So it is ended at once only if no other instance ever had it, and otherwise once no call can be left.
"""

import asyncio
import hashlib
import secrets
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from oncegate.connectors import http
from oncegate.connectors.loop import loop_of
from oncegate.connectors.mcp import handshake
from oncegate.connectors.mcp.rpc import SETUP_BYTES
from oncegate.connectors.operation import Operation, Stopped
from oncegate.errors import Unavailable
from oncegate.store import sessions as store
from oncegate.store.sessions import Stored
from oncegate.wire.json import dumps
from oncegate.wire.mcp import ReplyReader

if TYPE_CHECKING:
    from oncegate.connectors.mcp.streamable import HttpSession

RECHECK_MS = 30_000  # Another instance may have dropped a session that the upstream still accepts.
RELISTEN_S = 1.0

_MOST_SESSIONS = 4096
_LISTENING_MS = 3_600_000  # After a session's last call.
_LOOK_S = 5
_OPENING_S = 0.5  # Some servers send the stream's head only with its first event.


class Sessions:
    """Those of one upstream."""

    def __init__(self, work: Operation, account: str) -> None:
        self.app, self.name, self.upstream, self.account = work.app, work.name, work.upstream, account
        self.common: HttpSession | None = None  # Where the upstream issues no ids. It is never stored.
        self.sessions: dict[tuple[str, bytes], HttpSession] = {}
        self._url = ""  # Where the upstream is known to want a handshake.
        self._modern_only = False
        self._holder = secrets.token_hex(8)
        self._opening: WeakValueDictionary[tuple[str, bytes], asyncio.Lock] = WeakValueDictionary()

    async def obtain(
        self, fresh: "HttpSession", promised: dict[str, Any], *, beside: bool = False
    ) -> "HttpSession":
        """`fresh` is the session to open if the caller has none."""
        async with self._opening.setdefault(fresh.key, asyncio.Lock()):
            held = (None if beside else self.common) or self.sessions.get(fresh.key)
            if held and (not held.id or self.app.clock.now_ms() < held.recheck_ms):
                return held
            session = await self._open(fresh, promised, held, beside)
            if not beside:
                self.learn(session)
            if held and held is not session:
                session.replaces = True
                self._forget(held)
            if session.id:
                session.recheck_ms = self.app.clock.now_ms() + RECHECK_MS
                self.sessions.pop(session.key, None)
                self.sessions[session.key] = session
                if len(self.sessions) > _MOST_SESSIONS:
                    self._forget(next(iter(self.sessions.values())))
                if self.app.host.streams and (session.listener is None or session.listener.task.done()):
                    session.listener = Listener(self, session)
                    await session.listener.listens()  # A question for a stream that is not open is lost.
            return session

    async def with_handshake(self, fresh: "HttpSession", promised: dict[str, Any]) -> "HttpSession | None":
        """A session of an upstream that speaks both eras. Its older tools can ask only within one."""
        with suppress(Stopped):
            if not self._modern_only and (session := await self.obtain(fresh, promised, beside=True)).id:
                return session
        self._modern_only = True
        return None

    def learn(self, session: "HttpSession") -> None:
        self._url, self.common = (session.url, None) if session.id else ("", session)

    def doubt(self, session: "HttpSession") -> None:
        """Probe again next time: the upstream may have moved, or changed its revision."""
        self._url, self.common, session.recheck_ms = "", None, 0
        self._modern_only = False

    async def drop(self, session: "HttpSession", *, dead: bool = False, busy: bool = False) -> None:
        """The caller's next call starts another. `busy` says that the upstream may be at work in this one."""
        if dead or not session.id:
            self.doubt(session)
        if not session.id:
            session.ended.set()
        if session.dropped or not session.id:
            return
        session.dropped = True
        async with self._opening.setdefault(session.key, asyncio.Lock()):
            self._forget(session)
            end_ms = 0 if dead else self.app.clock.now_ms() + RECHECK_MS + self.app.host.longest_run_ms
            with suppress(Unavailable):
                sole_holder = "" if busy else self._holder
                session.unwanted = await self._in_store(store.drop, session, session.id, end_ms, sole_holder)

    def _forget(self, session: "HttpSession") -> None:
        if self.sessions.get(session.key) is session:
            del self.sessions[session.key]
        session.ended.set()

    async def _open(
        self, fresh: "HttpSession", promised: dict[str, Any], held: "HttpSession | None", beside: bool
    ) -> "HttpSession":
        work, refusal = fresh.work, None
        url, self._url = self._url, ""  # If the handshake fails, the next call probes again.
        if url or beside:
            fresh.url = url or fresh.url
        else:
            greeting, refusal = await handshake.probe(work, fresh)
            if greeting:
                return fresh
        now_ms = self.app.clock.now_ms()
        stored: Stored | None = await self._in_store(store.read, fresh)
        if stored and (due := [each for each in stored.retired if each.end_ms <= now_ms]):
            await asyncio.gather(*(fresh.other(each.id, each.revision, each.cookies).end() for each in due))
            stored = await self._in_store(store.forget_retired, fresh, stored, due)
        while True:
            if (
                stored
                and not stored.dropped
                and await self._in_store(store.join, fresh, stored, self._holder)
            ):
                await fresh.end()  # If we opened one too, another instance was first.
                if held and held.id == stored.id:
                    held.url = fresh.url
                    return held
                session = fresh.other(stored.id, stored.revision, stored.cookies)
                session.replaces = fresh.replaces
                return session
            if not fresh.revision:
                await handshake.initialize(work, fresh, promised, refusal)
                fresh.replaces = stored is not None
            if not fresh.id:
                fresh.replaces = False
                return fresh
            ours = Stored(fresh.id, fresh.revision, fresh.cookies, self._holder)
            stored = await self._in_store(store.share, fresh, ours, now_ms, stored)
            if stored and stored.id == fresh.id:
                return fresh

    async def _in_store(self, action: Any, session: "HttpSession", *arguments: Any) -> Any:
        caller, promised = session.key
        facts = [self.name, self.account, caller] + ([promised.decode()] if promised != b"{}" else [])
        key = hashlib.sha256(dumps(facts)).hexdigest()
        return await asyncio.to_thread(action, self.app.store, key, *arguments)


class Listener:
    """The stream on which an upstream speaks between calls. Some end a session that ignores their pings."""

    def __init__(self, known: Sessions, session: "HttpSession") -> None:
        self.broke = asyncio.Event()  # Set, and replaced, whenever something may have been missed.
        self._known, self._session = known, session
        self._decided = asyncio.Event()  # The stream is open, or never will be.
        self._reader = ReplyReader("")
        self.task = loop_of(known.app).spawn(self._keep())

    async def listens(self) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_OPENING_S):
                await self._decided.wait()
        return not self.task.done()

    async def _keep(self) -> None:
        session, reading = self._session, asyncio.create_task(self._read())
        try:
            while not reading.done() and (session.calls or not session.ended.is_set()):
                idle = self._known.app.clock.now_ms() > session.recheck_ms + _LISTENING_MS
                if (idle and session.recheck_ms and not session.subscribers) or await session.work.revoked():
                    break
                await asyncio.wait([reading], timeout=_LOOK_S)
        finally:
            reading.cancel()
            self._decided.set()
            self.broke.set()

    async def _read(self) -> None:
        session, pause_s, was_open = self._session, RELISTEN_S, False
        while not session.ended.is_set():
            with suppress(*http.FAILURES):
                response = await session.stream(session.work, session.url, self._reader.stream)
                with closing(response):
                    if response.status == 200 and response.has_events:
                        was_open, pause_s = True, RELISTEN_S
                        await self._hear_all(response)
                    elif was_open and response.status in (400, 404):
                        return await self._known.drop(session, dead=True)
                    # With 409, the upstream has not yet noticed that the last stream ended.
                    elif response.status < 500 and response.status not in (409, 429):
                        return None
            await asyncio.sleep(pause_s)
            pause_s = min(2 * pause_s, 60)
        return None

    async def _hear_all(self, response: http.Response) -> None:
        reader = self._reader
        self._decided.set()
        try:
            while piece := await response.read():
                reader.feed(piece)
                heard, reader.heard = reader.heard, []
                for message in heard:
                    await self._session.hear(message)
                if reader.stream is None or reader.stream.held > SETUP_BYTES:
                    reader.discard()
                    return
        finally:
            reader.finish()
            self._decided.clear()
            if not (reader.stream and reader.stream.last_id):  # Else the upstream repeats what we missed.
                self.broke.set()
                self.broke = asyncio.Event()
