import asyncio
import threading
from contextlib import closing

import pytest

from oncegate.connectors.loop import Loop


def test_a_loop_that_was_refused_its_thread_starts_at_the_next_use(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    refused, second = asyncio.new_event_loop(), asyncio.new_event_loop()
    loop = Loop(iter([refused, second]).__next__)
    with monkeypatch.context() as crowded, pytest.raises(RuntimeError, match="new thread"):
        crowded.setattr(threading.Thread, "start", refuse)
        _ = loop.events
    assert refused.is_closed()
    assert loop.events is second
    with closing(loop):
        assert loop.run(asyncio.sleep(0, "ran")) == "ran"
