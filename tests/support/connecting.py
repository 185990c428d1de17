"""Connectors by themselves: an `App` with only what they use, on a store in memory."""

import hashlib
import os
import time
from types import SimpleNamespace

from oncegate.app import App
from oncegate.connectors.interface import Channel, Request
from oncegate.host import Clock, Host
from oncegate.store import config_files
from oncegate.store.table import Store
from oncegate.wire.json import Raw
from oncegate.worker import connect
from tests.support.apps import Notes
from tests.support.memory_table import MemoryBlobs, MemoryTable
from tests.support.scripted import Scripted, encoded


class Leaping(Clock):
    """The wall clock, which a test can move on as a frozen process would find it."""

    ahead_ms = 0

    def now_ms(self):
        return time.time_ns() // 1_000_000 + self.ahead_ms

    def advance(self, seconds):
        self.ahead_ms += round(seconds * 1000)


def in_memory(**host):
    log = Notes()
    return App(
        host=Host(7, 29_000, 900_000, **{"local": True, "starts_processes": True} | host),
        clock=Leaping(),
        log=log,
        store=Store(MemoryTable(), MemoryBlobs(), log),
        jobs=None,
        events=None,
        waiter=None,
        secrets=SimpleNamespace(read=lambda name: os.environ.get(name.partition(":")[2], "")),
        connectors=connect,
    )


def uploaded(app, document):
    """The keys of an upstream that has this OpenAPI document as its file."""
    data = encoded({"openapi": "3.0.3"} | document)
    config_files.save(app.store, digest := hashlib.sha256(data).hexdigest(), data)
    return {"openapi": "api.json", "file_sha256": digest}


def send(app, upstream, tool="work", arguments=None, *, called="up", **changes):
    """`changes` are fields of the request, or functions that stand for the channel's methods."""
    channel = Channel()
    for method in changes.keys() & {"cancelled", "overdue", "notify", "ask"}:
        setattr(channel, method, changes.pop(method))
    request = {
        "method": "tools/call",
        "name": tool,
        "arguments": arguments if isinstance(arguments, Raw) else Raw(encoded(arguments or {})),
        "caller": "agent",
        "started_ms": app.clock.now_ms(),
        "timeout_ms": 30_000,
        "max_response_bytes": 100_000_000,
        "read": False,
    }
    return app.connectors(app, called, upstream).send(Request(**request | changes), channel).result()


class Connected(Scripted):
    """A scripted server, with the gateway's connector before it."""

    def __init__(self, app, era="modern", tls=None):
        super().__init__(era, tls)
        self.app, self._usual = app, self.upstream()

    def call(self, script=None, upstream=None, app=None, **changes):
        if script:
            self.on["tools/call"] = script
        return send(app or self.app, upstream or self._usual, called=self.name, **changes)

    def connector(self, upstream=None):
        return self.app.connectors(self.app, self.name, upstream or self._usual)

    def listing(self, timeout_ms=30_000, upstream=None):
        return self.connector(upstream).list(timeout_ms)
