"""One gateway in this process: its folder, its `App`, its listener and its timer."""

import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from contextvars import ContextVar
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from typing import Any, Self

from uvicorn.loops.auto import auto_loop_factory

from oncegate.app import App
from oncegate.calls.settle import after_restart, doubt_collections
from oncegate.calls.unsettled import keep_all
from oncegate.config.model import Settings
from oncegate.host import Clock, Host, wants_spans
from oncegate.hosts.errors import StartError
from oncegate.hosts.server import folder
from oncegate.hosts.server.answered import Answered
from oncegate.hosts.server.http import Application, Listening
from oncegate.hosts.server.services import (
    EnvironmentSecrets,
    LogFile,
    LoggedEvents,
    Signals,
    Threads,
    Workers,
)
from oncegate.store.backends.files import UNFINISHED, Files
from oncegate.store.backends.sqlite import Database, SqliteTable, Unusable, damaged
from oncegate.store.table import Store
from oncegate.worker import connect

_SWEEP_EVERY_S = 10
_SWEEP_MS = 55_000
_GAP_S = 3600  # After this long without a sweep, it has been off or asleep.
_DAY_S = 86_400
_LAST_ANSWERS_S = 2
_LAST_WRITES = 10_000  # Several times what the requests that can be in flight at once write.


class Server:
    """A context manager that holds the folder. It answers from `start` on."""

    def __init__(
        self,
        state: Path,
        listener: socket.socket,
        *,
        environment: Mapping[str, str],
        public_url: str = "",
        tls: tuple[Path, Path] | None = None,
        clock: Clock | None = None,
    ) -> None:
        address, port = listener.getsockname()[:2]
        bound = ip_address(address)
        own = ("::1" if bound.version == 6 else "127.0.0.1") if bound.is_unspecified else address
        self.url = f"{'https' if tls else 'http'}://{f'[{own}]' if bound.version == 6 else own}:{port}"
        self.state = state
        self._listener, self._tls, self._environment = listener, tls, environment
        self._clock = clock or Clock()
        self._expired_s = 0
        self._stopping = threading.Event()
        self._host = Host(
            retention_days=3650,
            api_timeout_ms=330_000,  # Past the longest front wait.
            longest_run_ms=_DAY_S * 1000,
            public_url=public_url.rstrip("/"),
            local=bound.is_loopback,
            streams=True,
            starts_processes=True,
            has_extras=True,
            has_one_log=True,
            cold_starts=False,
            own_url=self.url,
            new_event_loop=auto_loop_factory(),  # uvloop takes a fifth off a call's CPU.
        )

    def __enter__(self) -> Self:
        state, clock, threads, signals = self.state, self._clock, Threads(), Signals(self._clock)
        base_url = ContextVar("base_url", default=self._host.public_url or self.url)
        current = partial(getattr, self, "app")  # It is made of the parts that need it.
        with ExitStack() as held:
            held.enter_context(folder.owned(state))
            log = held.enter_context(closing(LogFile(state / folder.LOG, clock)))
            self._database = held.enter_context(closing(open_database(state)))
            self._table = SqliteTable(self._database, signals.changed)
            self._files = Files(state / folder.FILES, self._database, clock, self._kept_s, base_url.get)
            self._workers = Workers(threads, current, log)
            self.app: App = App(
                host=self._host,
                clock=clock,
                log=log,
                store=Store(self._table, self._files, log, remote=False),
                jobs=self._workers,
                events=LoggedEvents(log),
                waiter=signals,
                secrets=EnvironmentSecrets(self._environment),
                connectors=connect,
            )
            if wants_spans(self._environment):
                from oncegate.tracing import Tracer

                self.app.tracer = held.enter_context(closing(Tracer(self._environment)))
                self.app.connectors = self.app.tracer.around(self.app.connectors)
            held.callback(self.app.close)
            application = Application(current, threads, self._files, base_url)
            self._answered = held.enter_context(closing(Answered(state / folder.ANSWERED)))
            self._unanswered = application.unanswered
            self._listening = Listening(application, self._listener, self._tls, self._note_answered)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._listening.close(0)
        self._held.close()

    def start(self, *, schedule: bool = True) -> None:
        """Call it with the configuration in force, since calls that were approved are sent now."""
        if (since_ms := self._answered.doubtful_since_ms()) is not None:
            doubt_collections(self.app, self._table.last_written(_LAST_WRITES), since_ms)
        self._answered.up_to(self._clock.now_ms(), sync=True)
        after_restart(self.app)
        self._listening.start()
        if schedule:
            threading.Thread(target=self._keep_house, name="sweep", daemon=True).start()

    def stop(self) -> None:
        """Take no new call."""
        self._stopping.set()
        self._workers.stop()
        self._listening.stop()

    def drain(self, patient: Callable[[], bool]) -> int:
        """After `stop`, wait for running jobs while `patient`. Says how many are left."""
        while self._workers.running and patient():
            time.sleep(0.05)
        if self._listening.close(0 if self._workers.running else _LAST_ANSWERS_S):
            self._answered.up_to(None)
        return self._workers.running

    def sweep(self) -> dict[str, Any]:
        from oncegate.sweep import sweep

        return sweep(self.app, self._clock.now_ms() + _SWEEP_MS)

    def expire(self) -> None:
        """Delete what is past its retention. Files go first, since that needs no room."""
        now_s = self._clock.now_ms() // 1000
        if now_s - self._expired_s > _GAP_S:
            keep_all(self.app)
        self._expired_s = now_s
        if self._files.expire(now_s) + self._table.expire(now_s):
            self._database.shrink()

    def _note_answered(self) -> None:
        self._answered.up_to(next(iter(self._unanswered.values()), self._clock.now_ms()))

    def _keep_house(self) -> None:
        pause_s = 1  # The first answer comes first.
        while not self._stopping.wait(pause_s):
            pause_s = _SWEEP_EVERY_S
            for chore in (self.sweep, self.expire):
                try:
                    chore()
                except Exception as error:
                    if not self._stopping.is_set():
                        self.app.log.fault(f"{chore.__name__} failed", error)

    def _kept_s(self) -> int:
        return files_kept_s(self.app.config.current().settings)


def files_kept_s(settings: Settings) -> int:
    """A call's retention starts when it ends, which may be after a wait for approval."""
    return settings.retention_days * _DAY_S + max(settings.approval_ttl_s, _DAY_S)


def open_database(state: Path) -> Database:
    path = state / folder.DATABASE
    # SQLite takes an empty file for a new database. This folder is made only once there is one.
    if (state / folder.FILES / UNFINISHED).exists() and not (path.exists() and path.stat().st_size):
        raise StartError(damaged(path, "it is empty or missing"))
    try:
        return Database(path)
    except Unusable as error:
        raise StartError(str(error)) from error
