import asyncio
import threading
from contextlib import ExitStack, closing

import pytest

from oncegate.connectors.loop import Loop


def test_a_loop_that_was_refused_its_thread_starts_at_the_next_use(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    with ExitStack() as held:
        refused = held.enter_context(closing(asyncio.new_event_loop()))
        loop = Loop(iter([refused, asyncio.new_event_loop()]).__next__)
        with monkeypatch.context() as crowded, pytest.raises(RuntimeError, match="new thread"):
            crowded.setattr(threading.Thread, "start", refuse)
            _ = loop.events
        assert loop.events is not refused
        held.callback(loop.close)
        assert loop.run(asyncio.sleep(0, "ran")) == "ran"
