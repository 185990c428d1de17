"""Keeps the threads of `serve` together on one core, on Linux.

Only one of them can run Python at a time. Left alone, the system wakes each on another core than the last,
and the interpreter's memory then travels between the cores' caches.

The main thread stays free. Its cores are the ones to choose from, and those that a child process gets.
"""

import os
import random
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_STAT = Path("/proc/stat")
_LOOK_S = (0.5, 1.5)  # Uneven, or two gateways would leave one core together, and meet on the next.
_CROWDED = 0.5  # Of a core's time, taken by other processes.


def choose(held: int | None, busy: Mapping[int, float], own: float) -> int | None:
    """The core to keep to, if any has room. `busy` and `own` are shares of one core's time."""
    if held is not None and held in busy and busy[held] - own < _CROWDED:
        return held
    best = min(random.sample(list(busy), len(busy)), key=busy.__getitem__, default=None)
    ours = own if held is None else 0  # If our threads were free, all of their time may have been there.
    return best if best is not None and busy[best] - ours < _CROWDED else None


class OneCore:
    def __init__(self) -> None:
        self._held: int | None = None
        self._last = _times()
        self._next_s = time.monotonic() + random.uniform(*_LOOK_S)

    def keep(self) -> None:
        """For the main thread to call, a few times a second."""
        if sys.platform != "linux" or time.monotonic() < self._next_s:
            return
        self._next_s = time.monotonic() + random.uniform(*_LOOK_S)
        (then_s, then_own_s, then_idle_s), self._last = self._last, _times()
        now_s, own_s, idle_s = self._last
        span_s, allowed = now_s - then_s, os.sched_getaffinity(0)
        known = allowed & idle_s.keys() & then_idle_s.keys()
        busy = {core: 1 - (idle_s[core] - then_idle_s[core]) / span_s for core in known}
        self._held = choose(self._held, busy, (own_s - then_own_s) / span_s)
        _move(allowed if self._held is None else {self._held})


def _times() -> tuple[float, float, dict[int, float]]:
    """In seconds: the clock, this process's CPU, and each core's idleness, where the system shows that."""
    idle_s = {}
    with suppress(OSError):
        for name, *ticks in map(str.split, _STAT.read_text().splitlines()):
            if name.startswith("cpu") and name != "cpu":
                idle_s[int(name[3:])] = (int(ticks[3]) + int(ticks[4])) / os.sysconf("SC_CLK_TCK")
    return time.monotonic(), time.process_time(), idle_s


def _move(cores: set[int]) -> None:
    """A thread that starts later takes after the one that starts it."""
    for thread in threading.enumerate():
        if thread.native_id and thread is not threading.main_thread():
            with suppress(OSError):  # It has ended, or a sandbox forbids this.
                os.sched_setaffinity(thread.native_id, cores)
