"""The host's services in one process: threads for jobs, signals, a log file, and secrets."""

import sys
import threading
import time
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from oncegate import worker
from oncegate.app import App
from oncegate.calls import execute
from oncegate.calls.model import Answer, Call
from oncegate.errors import Unavailable
from oncegate.host import Clock, Crashed, Job, Level, Log, ReplyT, StillRunning, iso
from oncegate.wire.json import dumps

T = TypeVar("T")

MAX_CALLS = 1024

_IDLE_S = 30

_Work = Callable[[], None]
_End = Callable[[object], None]  # Takes a job's reply.


class Threads:
    """Work never queues, since it may block for minutes. Unlike an executor's, idle threads end."""

    def __init__(self) -> None:
        self._idle: deque[SimpleQueue[_Work]] = deque()

    def start(self, work: _Work) -> None:
        try:
            self._idle.pop().put(work)
        except IndexError:
            inbox: SimpleQueue[_Work] = SimpleQueue()
            inbox.put(work)
            try:
                threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()
            except RuntimeError as error:
                raise Unavailable("another thread", "the system allows no more") from error

    def _serve(self, inbox: SimpleQueue[_Work]) -> None:
        while True:
            try:
                work = inbox.get(timeout=_IDLE_S)
            except Empty:
                with suppress(ValueError):  # Taken at this very moment, so work is on its way.
                    self._idle.remove(inbox)
                    return
            else:
                work()
                del work  # It may hold a large result.
                self._idle.append(inbox)


class Workers:
    """A job outlives the request that waits for it, so whatever may take long has a thread of its own."""

    def __init__(self, threads: Threads, app: Callable[[], App], log: Log) -> None:
        self._threads, self._app, self._log = threads, app, log
        self._counting = threading.Lock()
        self._calls = 0
        self.running = 0
        self.stopping = False

    def run(self, job: Job[ReplyT], wait_ms: int) -> ReplyT:
        until, app = time.monotonic() + wait_ms / 1000, self._app()
        replies: SimpleQueue[Any] = SimpleQueue()
        if isinstance(job, Call) and execute.may_begin(app, job):  # It saves two changes of thread.
            end = self._admit(job, replies.put)
            self._go_on(self._tried(partial(execute.begin, app, job)), end)
        else:
            self._hand_over(job, replies.put)
        try:
            reply: ReplyT | Crashed = replies.get(timeout=max(until - time.monotonic(), 0))
        except Empty:
            raise StillRunning("the wait ended") from None
        if isinstance(reply, Crashed):
            raise reply
        return reply

    def start(self, job: Job[Any]) -> None:
        self._hand_over(job, lambda _: None)

    def capacity(self) -> int | None:
        return MAX_CALLS

    def stop(self) -> None:
        with self._counting:
            self.stopping = True

    def _admit(self, job: Job[Any], reply: _End) -> _End:
        calls = int(isinstance(job, Call))

        def end(answer: object) -> None:
            with self._counting:
                self.running -= 1
                self._calls -= calls
            reply(answer)

        with self._counting:
            if self.stopping:
                raise Unavailable("a worker", "it is shutting down")
            if self._calls + calls > MAX_CALLS:
                raise Unavailable("a worker", f"{MAX_CALLS:,} calls are in flight")
            self.running += 1
            self._calls += calls
        return end

    def _hand_over(self, job: Job[Any], reply: _End) -> None:
        work, end = partial(worker.perform, self._app(), job), self._admit(job, reply)
        try:
            self._threads.start(lambda: end(self._tried(work)))
        except Unavailable:
            end(None)
            raise

    def _go_on(self, begun: Answer | Crashed | Callable[[], Answer], end: _End) -> None:
        if not callable(begun):
            end(begun)
            return
        try:
            self._threads.start(lambda: end(self._tried(begun)))
        except Unavailable:  # That would say that nothing ran.
            end(self._tried(begun))

    def _tried(self, work: Callable[[], T]) -> T | Crashed:
        try:
            return work()
        except Exception as error:
            self._log.fault("job failed", error)
            return Crashed("the job ended with an error")


class Signals:
    """The waiter. The table tells it of each write."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = threading.RLock()  # The collector may close a generator while its thread holds this.
        self._waiting: dict[str, set[threading.Event]] = {}

    def changed(self, partition: str) -> None:
        with self._lock:
            for event in list(self._waiting.get(partition, ())):
                event.set()

    def changes(self, partition: str, until_ms: int) -> Iterator[None]:
        event = threading.Event()
        event.set()  # It may have changed between the caller's read and now.
        with self._lock:
            self._waiting.setdefault(partition, set()).add(event)
        try:
            while (left_ms := until_ms - self._clock.now_ms()) > 0:
                event.wait(min(left_ms / 1000, 1))
                event.clear()
                yield
        finally:
            with self._lock:
                self._waiting[partition].remove(event)
                if not self._waiting[partition]:
                    del self._waiting[partition]


BOUNDS_MS = (5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 300_000)

_MAX_BYTES = 20_000_000  # Then the file becomes NAME.1, in place of the one before.


class LogFile(Log):
    """Errors also go to standard error. A log that cannot be written never fails a call."""

    def __init__(self, path: Path, clock: Clock) -> None:
        self.counts: defaultdict[str, float] = defaultdict(float)
        # By upstream and status: the calls within each bound, those over all, and their total time.
        self._timings: defaultdict[tuple[str, str], list[int]] = defaultdict(
            lambda: [0] * (len(BOUNDS_MS) + 2)
        )
        self._path, self._clock = path, clock
        self._lock = threading.Lock()
        self._file = path.open("ab", buffering=0)
        self._size = self._file.tell()

    def write(self, level: Level, message: str, fields: dict[str, Any]) -> None:
        head = {"level": level.upper(), "message": message, "timestamp": iso(self._clock.now_ms())}
        line = dumps(head | fields) + b"\n"
        if level == "error":
            with suppress(OSError, ValueError):
                sys.stderr.write(line.decode())
        with suppress(OSError, ValueError):
            self._size += self._file.write(line)  # One append, which no other thread's can split.
            if self._size > _MAX_BYTES:
                self._rotate()

    def count(self, name: str, value: float = 1, unit: str = "Count") -> None:
        with self._lock:
            self.counts[name] += value

    def time_call(self, upstream: str, status: str, elapsed_ms: int) -> None:
        with self._lock:
            timing = self._timings[upstream, status]
            timing[bisect_left(BOUNDS_MS, elapsed_ms)] += 1
            timing[-1] += max(elapsed_ms, 0)

    def totals(self) -> tuple[dict[str, float], dict[tuple[str, str], list[int]]]:
        with self._lock:
            return dict(self.counts), {labels: list(timing) for labels, timing in self._timings.items()}

    def close(self) -> None:
        self._file.close()

    def _rotate(self) -> None:
        with self._lock:
            if self._size > _MAX_BYTES:
                self._size = 0
                self._path.replace(f"{self._path}.1")
                self._file = self._path.open("ab", buffering=0)  # The old one closes with its last writer.


@dataclass(frozen=True)
class LoggedEvents:
    log: Log

    def publish(self, detail_type: str, detail: Mapping[str, Any]) -> bool:
        self.log.info("event", detail_type=detail_type, detail={"version": 1, **detail})
        return True


@dataclass(frozen=True)
class EnvironmentSecrets:
    environment: Mapping[str, str]

    def read(self, name: str) -> str:
        source, _, key = name.partition(":")
        if source != "env":
            raise Unavailable(source, "`oncegate serve` reads only `env:` secrets")
        return self.environment.get(key, "")
