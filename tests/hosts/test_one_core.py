"""Which core the threads of `serve` keep to."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from oncegate.hosts.server import core
from tests.support.gateway import agent, eventually
from tests.support.programs import serving

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a thread choose its core.")


@pytest.mark.parametrize(
    ("held", "busy", "own", "chosen"),
    [
        (None, [0.4, 0.1, 0.2], 0.0, 1),
        (None, [1.0, 0.9], 0.9, 1),
        (0, [1.0, 0.0], 0.9, 0),  # Its own work does not drive it off.
        (0, [1.0, 0.1], 0.4, 1),
        (0, [1.0, 0.8], 0.4, None),
        (None, [1.0, 1.0], 0.1, None),
        (5, [0.3, 0.0], 0.0, 1),  # That core has been taken from the process.
        (0, [], 0.0, None),
    ],
)
def test_it_keeps_to_a_core_that_has_room(held, busy, own, chosen):
    assert core.choose(held, dict(enumerate(busy)), own) == chosen


def test_gateways_that_start_together_do_not_all_take_the_first_core():
    assert {core.choose(None, {0: 0, 1: 0}, 0) for _ in range(100)} == {0, 1}


def test_it_follows_the_load_among_the_cores_that_it_may_use(tmp_path, monkeypatch):
    stat, moves, idle, clock = tmp_path / "stat", [], [0, 0, 0], SimpleNamespace(now=0)

    def pass_time(*idle_shares):
        clock.now += 2
        idle[:] = [
            was + round(2 * share * os.sysconf("SC_CLK_TCK"))
            for was, share in zip(idle, idle_shares, strict=True)
        ]
        lines = [f"cpu{n} 9 9 9 {ticks} 0 9 9 9 0 0" for n, ticks in enumerate(idle)]
        stat.write_text("\n".join(["cpu  9 9 9 9 9 9 9 9 0 0", *lines, "intr 1 2"]))

    monkeypatch.setattr(core, "_STAT", stat)
    monkeypatch.setattr(core, "_move", moves.append)
    monkeypatch.setattr(core, "time", SimpleNamespace(monotonic=lambda: clock.now, process_time=lambda: 0))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2})
    pass_time(1, 1, 1)
    keeper = core.OneCore()
    for idle_shares in [(1, 0.9, 0.7), (1, 0.7, 1), (1, 0.1, 0.8), (1, 0, 0), (1, 0.2, 1)]:
        pass_time(*idle_shares)
        keeper.keep()
        keeper.keep()
    stat.unlink()
    clock.now += 2
    keeper.keep()
    assert moves == [{1}, {1}, {2}, {1, 2}, {2}, {1, 2}]


def test_its_threads_share_a_core_and_a_server_that_it_starts_has_them_all(tmp_path):
    allowed, told = os.sched_getaffinity(0), tmp_path / "cores"
    tell = f"import os; print(sorted(os.sched_getaffinity(0)), file=open({str(told)!r}, 'w'))"
    config = {"upstreams": {"up": {"command": sys.executable, "args": ["-c", tell]}}}
    # Other tests may leave no core any room.
    script = (
        "from oncegate.hosts.server import core; core.choose = lambda held, busy, own: max(busy);"
        "from oncegate.cli.main import main; main()"
    )
    (tmp_path / "oncegate.yaml").write_text("agents: {a: {allow: ['*']}}")
    options = "--port", "0", "--state", "state", "--watch"
    with serving(sys.executable, "-c", script, "serve", *options, cwd=tmp_path) as (process, _):

        def cores():
            threads = [int(each.name) for each in Path(f"/proc/{process.pid}/task").iterdir()]
            return {frozenset(os.sched_getaffinity(each)) for each in threads if each != process.pid}

        eventually(lambda: cores() == {frozenset({max(allowed)})})
        assert os.sched_getaffinity(process.pid) == allowed
        (tmp_path / "oncegate.yaml").write_text(json.dumps(config | {"agents": {"a": {"allow": ["*"]}}}))
        keys = SimpleNamespace(**json.loads((tmp_path / "state/connection.json").read_text()))
        eventually(lambda: agent(keys).get("/v1/tools") and told.exists() and told.read_text())
    assert json.loads(told.read_text()) == sorted(allowed)
