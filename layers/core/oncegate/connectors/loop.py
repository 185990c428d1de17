"""The event loop of the connectors. Sockets and processes belong to it, so it lasts as long as its `App`."""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from oncegate.app import App

T = TypeVar("T")

_CLOSING_S = 10

Chores = SimpleQueue[Callable[[], None] | None]


class Loop:
    def __init__(self, new: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._new = new
        self.tasks: set[asyncio.Task[Any]] = set()  # asyncio itself holds a task only weakly.
        self._starting = threading.Lock()
        self._running: asyncio.AbstractEventLoop | None = None

    @cached_property
    def events(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._running is None:
                events = self._new()
                # A name lookup that hangs keeps its thread, and must not starve the other upstreams.
                events.set_default_executor(ThreadPoolExecutor(64))
                try:
                    threading.Thread(target=_serve, args=[events], name="upstream", daemon=True).start()
                except RuntimeError:  # Work given to a loop with no thread would wait for ever.
                    events.close()
                    raise
                self._running = events
            return self._running

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """From any other thread. Blocks."""
        return asyncio.run_coroutine_threadsafe(work, self.events).result()

    def begin(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """From a callback of the loop. Where Python can, it starts at once, which saves every call a turn."""
        if sys.version_info >= (3, 12):
            return asyncio.Task(work, loop=self.events, eager_start=True)
        return self.events.create_task(work)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """From the loop itself: work that outlasts a call. `close` cancels it, and lets it clean up."""
        task = self.events.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    def close(self) -> None:
        if self._running:
            self.run(_cancel_all())
            self._running.call_soon_threadsafe(self._running.stop)


def loop_of(app: App) -> Loop:
    return app.own(Loop, app.host.new_event_loop or asyncio.new_event_loop)


class Errand(Generic[T]):
    """Work on the loop, whose `chores` are done by the thread that asks for its result, and then `last`."""

    def __init__(
        self, loop: Loop, work: Coroutine[Any, Any, T], chores: Chores, last: Callable[[], None]
    ) -> None:
        self._chores, self._last = chores, last
        self._peeked: list[Callable[[], None] | None] = []
        self._started: list[asyncio.Task[T]] = []
        loop.events.call_soon_threadsafe(self._start, loop, work)

    def peek(self, wait_s: float) -> T | None:
        try:
            self._peeked = self._peeked or [self._chores.get(timeout=wait_s)]
        except Empty:
            return None
        return None if self._peeked[0] else self._started[0].result()

    def result(self) -> T:
        while chore := self._peeked.pop() if self._peeked else self._chores.get():
            chore()
        self._last()
        return self._started.pop().result()

    def _start(self, loop: Loop, work: Coroutine[Any, Any, T]) -> None:
        self._started.append(loop.begin(work))
        self._started[0].add_done_callback(lambda _: self._chores.put(None))


def _serve(events: asyncio.AbstractEventLoop) -> None:
    events.run_forever()
    events.close()


async def _cancel_all() -> None:
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=_CLOSING_S)
