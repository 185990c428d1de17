"""What the engine needs of the place where it runs: limits as values, a clock, a log and four services.

The engine never asks which host it is on. Decisions take the time as an argument instead of reading it.
Neither logs nor metrics ever carry arguments or results.
"""

import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import Struct

DAY_MS = 86_400_000


class Clock:
    def now_ms(self) -> int:
        return time.time_ns() // 1_000_000

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)


def iso(ms: int) -> str:
    return f"{_minute(ms // 60_000)}:{ms // 1000 % 60:02d}.{ms % 1000:03d}Z"


@lru_cache(8)  # Every log line has one.
def _minute(minutes: int) -> str:
    return datetime.fromtimestamp(minutes * 60, UTC).isoformat()[:16]


def millis(at: str) -> int:
    return round(datetime.fromisoformat(at).timestamp() * 1000)


Level = Literal["info", "warning", "error"]


def wants_spans(environment: Mapping[str, str]) -> bool:
    named = any(environment.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT"))
    return named and environment.get("OTEL_SDK_DISABLED", "").lower() != "true"


class Log(ABC):
    @abstractmethod
    def write(self, level: Level, message: str, fields: dict[str, Any]) -> None: ...

    @abstractmethod
    def count(self, name: str, value: float = 1, unit: str = "Count") -> None: ...

    def time_call(self, upstream: str, status: str, elapsed_ms: int) -> None:  # noqa: B027
        """For a host that keeps its own metrics."""

    def info(self, message: str, **fields: Any) -> None:
        self.write("info", message, fields)

    def warning(self, message: str, **fields: Any) -> None:
        self.write("warning", message, fields)

    def error(self, message: str, **fields: Any) -> None:
        self.write("error", message, fields)

    def fault(self, message: str, error: BaseException, **fields: Any) -> None:
        """Say where an unexpected error arose. Its text is left out, since it may quote a user's data."""
        where = [f"{f.filename}:{f.lineno} {f.name}" for f in traceback.extract_tb(error.__traceback__)]
        self.error(message, error_type=type(error).__name__, where=where[-12:], **fields)


ReplyT = TypeVar("ReplyT")

_LONGEST_PAUSE_MS = 1000


@dataclass(frozen=True)
class Host:
    retention_days: int  # The longest that it can keep a result.
    api_timeout_ms: int  # The longest that a request may take.
    longest_run_ms: int  # The longest that a job may take.
    public_url: str = ""
    local: bool = False  # It is reached on loopback alone, so loopback needs neither TLS nor leave.
    streams: bool = False
    starts_processes: bool = False
    has_extras: bool = False  # It runs with whatever extras are installed. The AWS layer has none.
    has_one_log: bool = False  # Requests and jobs write to the same log.
    cold_starts: bool = True  # A job may have to wait for a new instance.
    has_environment: bool = True  # Whoever runs it can give it variables, for `env:` secrets.
    worker_memory_mb: int | None = None  # Where one job has a fixed amount.
    own_url: str = ""  # Where it listens, if it knows.
    new_event_loop: Callable[[], Any] | None = None  # For the connectors, in place of asyncio's own.


class Job(Struct, Generic[ReplyT], frozen=True, kw_only=True, tag_field="action"):
    """Work that needs a secret or an upstream. `worker.py` says which function does each kind."""


class NoReply(Exception):
    """The job may have run, and may be running still."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class StillRunning(NoReply):
    """The wait ended first. The job runs on."""


class Crashed(NoReply):
    """The worker raised, timed out or was killed: the job is over."""


class Jobs(Protocol):
    """Hands a job to the worker, once. `Unavailable` means that it was declined, so that nothing ran."""

    def run(self, job: Job[ReplyT], wait_ms: int) -> ReplyT:
        """Wait for the reply, or raise `NoReply`."""

    def start(self, job: Job[Any]) -> None:
        """Don't wait. The job may be delivered twice, or not at all."""

    def capacity(self) -> int | None:
        """How many can run at once, if that is known."""


class Events(Protocol):
    def publish(self, detail_type: str, detail: Mapping[str, Any]) -> bool:
        """Says whether the event was taken."""


class Secrets(Protocol):
    def read(self, name: str) -> str:
        """The value of `SOURCE:KEY`, empty if there is none. May raise `Unavailable`."""


class Waiter(Protocol):
    def changes(self, partition: str, until_ms: int) -> Iterator[None]:
        """Yields when a record of the partition may have changed, every second, and when the time is up."""


class Polling(Struct, frozen=True):
    """The waiter of a host whose store cannot signal."""

    clock: Clock

    def changes(self, partition: str, until_ms: int) -> Iterator[None]:
        started_ms = self.clock.now_ms()
        while (now := self.clock.now_ms()) < until_ms:
            # Each look is a consistent read, so the longer it has taken, the less often we look.
            self.clock.sleep(min(50 + (now - started_ms) // 2, _LONGEST_PAUSE_MS, until_ms - now) / 1000)
            yield
