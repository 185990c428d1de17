"""Hearing of changes at an upstream, for as long as somebody wants to. A lost session is made again."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import partial
from typing import Any

from oncegate.connectors.interface import Outcome, Subscription
from oncegate.connectors.loop import Loop, loop_of
from oncegate.connectors.mcp.listing import McpConnector
from oncegate.connectors.mcp.rpc import Rpc, Session
from oncegate.connectors.operation import FINE, Operation, Stopped
from oncegate.wire.json import Raw, dumps, loads
from oncegate.wire.mcp import RESERVED, Message, parts_of, small

AGAIN_S = 1.0
LOOK_S = 5.0

_SETUP_MS = 20_000
_STREAM_BYTES = 100_000_000  # After that much, the stream is opened anew.
_LISTS = ("tools", "prompts", "resources")
_CHANGED = tuple(f"notifications/{each}/list_changed" for each in _LISTS)
_UPDATED = "notifications/resources/updated"


class Subscribing(McpConnector):
    @abstractmethod
    async def listening(self, work: Operation, caller: str, capabilities: Mapping[str, Any]) -> Session:
        """The caller's session, with the stream open on which the upstream speaks between calls."""

    def subscribe(
        self, caller: str, capabilities: Mapping[str, Any], uris: Collection[str], hear: Callable[[Raw], None]
    ) -> Subscription:
        operation = partial(Operation, self.app, self.name, self.upstream, _SETUP_MS)
        obtain = partial(self.listening, caller=caller, capabilities=capabilities)
        loop = loop_of(self.app)
        return loop.run(_Subscriber(operation, obtain, frozenset(uris), hear).begin(loop))


def id_of(notification: Message) -> str:
    meta = parts_of(parts_of(notification.get("params")).get("_meta"))
    return str(small(meta, f"{RESERVED}subscriptionId"))


class _Subscriber:
    def __init__(
        self,
        operation: Callable[[], Operation],
        obtain: Callable[[Operation], Awaitable[Session]],
        uris: frozenset[str],
        hear: Callable[[Raw], None],
    ) -> None:
        self._operation, self._obtain, self._uris, self._hear = operation, obtain, uris, hear
        self._session: Session | None = None
        self._lasting: asyncio.Task[object] | None = None  # It ends when nothing more can be heard.
        self._acknowledged = asyncio.Event()

    async def begin(self, loop: Loop) -> Subscription:
        if (outcome := await self.join()).status != "succeeded":
            return Subscription(lambda: None, outcome)
        task = loop.spawn(self.keep())

        async def end() -> None:
            task.cancel()
            await asyncio.wait([task])
            await self.leave(unsubscribe=True)

        return Subscription(lambda: None if task.done() else loop.run(end()))

    async def join(self) -> Outcome:
        work = self._operation()
        outcome = await work.conduct(lambda: self._join(work))
        if outcome.status != "succeeded":
            await self.leave()
        return outcome

    async def keep(self) -> None:
        pause_s = AGAIN_S
        while True:
            while self._lasting and not (self._lasting.done() or await self._operation().revoked()):
                await asyncio.wait([self._lasting], timeout=LOOK_S)
            await self.leave()
            await asyncio.sleep(pause_s)
            if (await self.join()).status != "succeeded":
                pause_s = min(2 * pause_s, 60)
                continue
            pause_s = AGAIN_S
            for uri in self._uris:  # Any of them may have changed while we could not hear.
                self._pass_on(_UPDATED, {"uri": uri})
            for method in _CHANGED:
                self._pass_on(method, {})

    async def leave(self, unsubscribe: bool = False) -> None:
        session, self._session = self._session, None
        if self._lasting:
            self._lasting.cancel()
            self._lasting = None
        if session is None:
            return
        session.subscribers.pop(self._heard, None)
        unwanted = self._uris.difference(*session.subscribers.values())
        if unsubscribe and unwanted and not session.modern and not session.ended.is_set():
            work = self._operation()
            await work.conduct(lambda: _each(work, session, "resources/unsubscribe", unwanted))

    async def _join(self, work: Operation) -> Outcome:
        session = self._session = await self._obtain(work)
        session.subscribers[self._heard] = self._uris
        if not session.modern:
            self._lasting = asyncio.create_task(session.deaf())
            return await _each(work, session, "resources/subscribe", self._uris)
        wanted = {f"{each}ListChanged": True for each in _LISTS}
        params = {"notifications": wanted | {"resourceSubscriptions": sorted(self._uris)}}
        rpc = Rpc(work, session, "subscriptions/listen", params, _STREAM_BYTES)
        rpc.subscriber = self._heard
        self._acknowledged.clear()
        self._lasting = listening = asyncio.create_task(self._listen(session, rpc))
        await self._acknowledged.wait()
        return listening.result() if listening.done() else FINE

    async def _listen(self, session: Session, rpc: Rpc) -> Outcome:
        try:
            return (await session.exchange(rpc)).outcome()
        except Stopped as stop:
            return stop.outcome
        except asyncio.CancelledError:
            await session.cancel(rpc.id, "Nobody listens any more.")
            raise
        finally:
            self._acknowledged.set()

    def _heard(self, message: Message) -> None:
        method, uri = small(message, "method"), parts_of(message.get("params")).get("uri")
        if method == "notifications/subscriptions/acknowledged":
            self._acknowledged.set()
        elif method in _CHANGED:
            self._pass_on(str(method), {})
        # An update may name a part of the resource that was subscribed to.
        elif method == _UPDATED and uri is not None and str(loads(uri)).startswith(tuple(self._uris)):
            self._pass_on(_UPDATED, {"uri": uri})

    def _pass_on(self, method: str, params: dict[str, object]) -> None:
        try:
            self._hear(Raw(dumps({"jsonrpc": "2.0", "method": method, "params": params})))
        except Exception as error:
            self._operation().app.log.fault("subscriber failed", error)


async def _each(work: Operation, session: Session, method: str, uris: Collection[str]) -> Outcome:
    for uri in sorted(uris):
        if (outcome := (await session.ask(work, method, {"uri": uri})).outcome()).result is None:
            return outcome
    return FINE
