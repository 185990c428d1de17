"""One gateway: all that the engine uses and remembers. A host builds it once, and passes it in."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from oncegate.config.model import STORED, Config, Upstream
from oncegate.errors import Closed
from oncegate.host import Clock, Events, Host, Jobs, Log, Secrets, Waiter
from oncegate.store import configs
from oncegate.store.calls import User
from oncegate.store.table import Store
from oncegate.wire.json import loads
from oncegate.wire.redact import Redactor

FRESH_MS = 20_000  # Under the 30 seconds within which an apply or a revocation takes effect.


@dataclass(frozen=True)
class Snapshot:
    config: Config
    version: int  # 0 before the first apply.
    applied_ms: int | None
    applied_by: str | None
    read_ms: int
    closure: configs.Closure | None = None


class LiveConfig:
    def __init__(self, store: Store, clock: Clock) -> None:
        self._store, self._clock = store, clock
        self._held: Snapshot | None = None
        self.stops: tuple[configs.Stop, ...] = ()  # As fresh as the last snapshot.
        self._stops_version, self._lock = 0, threading.Lock()

    def current(self) -> Config:
        return self.snapshot().config

    def version(self) -> int:
        return self.snapshot().version

    def snapshot(self) -> Snapshot:
        held = self._held
        return held if held and 0 <= self._clock.now_ms() - held.read_ms < FRESH_MS else self.reload()

    def require(self, version: int) -> None:
        """Catch up with another instance, which has already seen `version`."""
        if self.snapshot().version < version:
            self.reload()

    def require_open(self) -> None:
        """A closure takes up to `FRESH_MS` to be seen, and its end no time."""
        if self.snapshot().closure and (closure := self.reload().closure):
            raise Closed(closure.message)

    def reload(self) -> Snapshot:
        now, held = self._clock.now_ms(), self._held
        stored, closure = configs.read_both(self._store)
        with self._lock:
            if stored and stored.stops_version > self._stops_version:
                self.stops, self._stops_version = stored.stops, stored.stops_version
        if stored is None:
            read = Snapshot(Config(), 0, None, None, now, closure)
        elif held and (held.version, held.applied_ms) == (stored.version, stored.applied_ms):
            read = replace(held, read_ms=now, closure=closure)
        else:
            config = Config.model_validate(loads(stored.text(self._store)), context=STORED)
            read = Snapshot(config, stored.version, stored.applied_ms, stored.applied_by, now, closure)
        # A thread that read earlier must not put back what another has replaced since.
        if self._held is held or (self._held and self._held.version <= read.version):
            self._held = read
        return read


if TYPE_CHECKING:
    from oncegate.connectors.interface import Connector
    from oncegate.tracing import Tracer

T = TypeVar("T")


@dataclass(eq=False, kw_only=True)
class App:
    host: Host
    clock: Clock
    log: Log
    store: Store
    jobs: Jobs
    events: Events
    waiter: Waiter
    # Only jobs use these two.
    secrets: Secrets
    connectors: Callable[["App", str, Upstream], "Connector"]
    tracer: "Tracer | None" = None

    config: LiveConfig = field(init=False)
    redactor: Redactor = field(init=False, default_factory=Redactor)
    _owned: dict[type, Any] = field(init=False, default_factory=dict)

    def __post_init__(self) -> None:
        self.config = LiveConfig(self.store, self.clock)

    def connector(self, config: Config, upstream: str, user: User | None) -> "Connector":
        return self.connectors(self, upstream, config.upstream_for(upstream, user))

    def own(self, kind: type[T], *arguments: Any) -> T:
        """This gateway's one instance of a cache or a pool. Making one must be cheap: threads may race."""
        found: T = self._owned.get(kind) or self._owned.setdefault(kind, kind(*arguments))
        return found

    def close(self) -> None:
        while self._owned:
            _, owned = self._owned.popitem()
            if hasattr(owned, "close"):
                owned.close()
