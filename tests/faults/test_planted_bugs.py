"""The simulated days can fail: each bug here, planted alone, breaks the invariant beside it."""

import secrets

import msgspec
import pytest

from oncegate.calls import actions, admission, execute, identity, present, twins, unsettled
from oncegate.calls import settle as overdue
from oncegate.store import calls, client_requests
from tests.faults.days import Day
from tests.faults.invariants import (
    NOT_SWALLOWED,
    ONCE,
    ONE_SEND,
    SETTLED,
    SWEPT,
    TRUE_DENIAL,
    WHOLE,
    judge,
    settle,
)

pytestmark = pytest.mark.exhaustive


def instead(value):
    return lambda _: value


def returning(value):
    return instead(lambda *_, **__: value)


def then(change):
    return lambda real: lambda *arguments: change(real(*arguments))


def but_for(reason):
    return then(lambda found: None if found == reason else found)


BUGS = {
    "a slow reply counts as heard": (admission, "_PATIENCE_MS", instead(25_000), ONCE),
    "an unheard outcome is soon forgotten": (twins, "UNCOLLECTED_MS", instead(1000), ONCE),
    "a client's cancellation is overlooked": (client_requests, "cancelled_at", returning(None), ONCE),
    "an unknown outcome holds no twin": (twins, "judge", but_for("unknown"), ONCE),
    "a finding that it ran ends the hold": (twins, "judge", but_for("learned"), ONCE),
    "a proxy's error is taken for the tool's": (calls, "may_be_a_proxys", returning(False), ONCE),
    "a repeat does not wait for a late answer": (admission, "require_quiet", returning(None), ONCE),
    "a key is free though its repeat ran": (identity, "stand_in", returning(None), ONCE),
    "same_action is overlooked": (actions, "of", returning([]), ONCE),
    "a resend has a new key": (identity, "upstream_key", instead(lambda _: secrets.token_hex(8)), ONE_SEND),
    "a call is resent unchecked": (calls.CallRecord, "may_leave", instead(True), ONCE),
    "verify does not wait for a late commit": (unsettled, "_final_at", returning(0), TRUE_DENIAL),
    "a stalled worker sends past its deadline": (
        execute,
        "outgoing",
        then(lambda request: msgspec.structs.replace(request, timeout_ms=10**7)),
        ONCE,
    ),
    "a failure after the send reads as unsent": (
        admission,
        "_out_of_reach",
        then(lambda record: msgspec.structs.replace(record, effect="not_executed")),
        TRUE_DENIAL,
    ),
    "a twin's answer has no notice": (present, "notice", returning(""), NOT_SWALLOWED),
    "a result is cut": (
        execute,
        "save_result",
        then(lambda fields: {k: v.replace("é", "", 1) if k == "result" else v for k, v in fields.items()}),
        WHOLE,
    ),
    "the sweep leaves overdue calls alone": (
        overdue,
        "_settled",
        instead(lambda _, record, __: record),
        SWEPT,
    ),
    "nothing is resent": (unsettled, "_resend_at", returning(None), SETTLED),
}

# Few days show these bugs, so the search tries the known one first. A change to the engine may move it.
RARE = {
    "a client's cancellation is overlooked": [37],
    "a stalled worker sends past its deadline": [221],
    "a key is free though its repeat ran": [261],
}


@pytest.mark.timeout(900)
@pytest.mark.parametrize("bug", BUGS)
def test_the_days_catch_that(fresh, monkeypatch, bug):
    owner, name, plant, invariant = BUGS[bug]
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))

    def broken(seed):
        world = Day(fresh, seed).go()
        settle(world)
        return {each.invariant for each in judge(world)[1]}

    assert any(invariant in broken(seed) for seed in [*RARE.get(bug, []), *range(400)])
