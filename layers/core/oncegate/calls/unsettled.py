"""Looking after a write whose outcome is unknown: check it, send it again where that is safe, and keep it.

The worker that saw it end does so at once, and the sweep from then on. Any number may at the same time: a
resend and a finding are each one conditional write on the record as it was read.
"""

import secrets
from contextlib import suppress

from oncegate.app import App
from oncegate.calls import actions, execute, identity, payloads, transitions, twins, verify
from oncegate.calls.model import Request, Settle
from oncegate.config.model import Config, ToolPolicy
from oncegate.connectors.interface import Channel, Outcome
from oncegate.errors import Refusal, Unavailable
from oncegate.store import calls, due, guards
from oncegate.store.calls import CallRecord, may_be_a_proxys
from oncegate.wire.json import text

_RESEND_PAUSES_MS = (500, 3000, 60_000, 600_000)  # So five sends at most.
_FIRST_CHECK_PAUSE_MS = 15_000
_RENEWAL_MS = 43_200_000  # Half of the day by which all that belongs to a call outlasts its retention.
_WAITED_OUT_MS = 3000  # A step that is due this soon is not left to the sweep.
_PASSING = ("connection_lost", "tool_timeout", "upstream_unreachable", "oauth_refreshed_retry_required")


def look_after(app: App, job: Settle) -> None:
    record = calls.get(app.store, job.call_id)
    if record is None or not record.ended:
        return
    config = app.config.current()
    if app.clock.now_ms() - record.arrived_ms >= _RENEWAL_MS:
        _keep(app, config, record)
    if record.unsettled:
        settle(app, config, record, app.clock.now_ms())
    else:
        transitions.look_again(app, record, None)


def keep_all(app: App) -> None:
    """For a host that was off or asleep, before it deletes anything: no sweep has renewed these meanwhile."""
    for record in due.calls(app.store):
        _keep(app, app.config.current(), record)


def at_once(app: App, config: Config, record: CallRecord) -> CallRecord:
    """For the worker that sent it. Whatever fails here, the sweep takes up."""
    try:
        return settle(app, config, record, record.claimed_ms or 0)
    except Unavailable:
        return record


def settle(app: App, config: Config, record: CallRecord, job_began_ms: int) -> CallRecord:
    """Take the steps that are due, and say when the next one is."""
    policy = config.policy(record.upstream, record.name)
    while True:
        record = _check(app, config, policy, record)
        resend_ms, now = _resend_at(config, policy, record), app.clock.now_ms()
        needed_ms = _WAITED_OUT_MS + record.timeout_ms + transitions.OVERDUE_MARGIN_MS
        if (
            resend_ms is None
            or resend_ms > now + _WAITED_OUT_MS
            or now + needed_ms > job_began_ms + app.host.longest_run_ms
        ):
            break
        app.clock.sleep(max(resend_ms - now, 0) / 1000)
        before, record = record, _resend(app, config, policy, record, job_began_ms)
        if record == before:
            break
    if not record.unsettled:
        return record
    moments = [_resend_at(config, policy, record), _check_at(policy, record, app.clock.now_ms())]
    next_ms = min(filter(None, moments), default=None)
    return transitions.look_again(
        app, record, next_ms or app.clock.now_ms() + _RENEWAL_MS, checking=bool(next_ms)
    )


def _check(app: App, config: Config, policy: ToolPolicy, record: CallRecord) -> CallRecord:
    if policy.verify is None or not record.unsettled:
        return record
    began_ms = app.clock.now_ms()
    found, now = verify.ask(app, config, record, policy.verify), app.clock.now_ms()
    final = began_ms >= _final_at(policy, record) and _resend_at(config, policy, record) is None
    if found.says == "ran" or (found.says == "not_run" and final):
        return transitions.verified(app, record, found.says == "ran", found.words, found.read, now)
    return transitions.checked(app, record, found.words, found.read, now)


def _final_at(policy: ToolPolicy, record: CallRecord) -> int:
    """From then on it can be neither sent nor committed."""
    sent_ms = (
        record.last_sent_ms or record.timeline.get("sent") or (record.claimed_ms or 0) + record.timeout_ms
    )
    settle_ms = 1000 * (policy.verify.settle_s or 0) if policy.verify else 0
    return max(sent_ms + settle_ms, record.listen_until_ms or 0, record.owner_gone_ms or 0)


def _check_at(policy: ToolPolicy, record: CallRecord, now_ms: int) -> int | None:
    if policy.verify is None:
        return None
    at_ms = now_ms + min(_FIRST_CHECK_PAUSE_MS * 2 ** min(max(record.checks - 1, 0), 20), _RENEWAL_MS)
    final_ms = _final_at(policy, record)
    return final_ms if now_ms < final_ms < at_ms else at_ms


def _resend_at(config: Config, policy: ToolPolicy, record: CallRecord) -> int | None:
    """None if it will not be sent again."""
    stopped = record.cancel_asked or record.repeated or record.resends_over or record.status == "cancelled"
    # A lost call may be a twin, or need an approval, that its worker never came to look for.
    stopped = stopped or (record.status == "lost" and not record.may_leave)
    closes_ms = _window_closes(config, policy, record)
    if stopped or not record.unsettled or not closes_ms or record.resends >= len(_RESEND_PAUSES_MS):
        return None
    quiet_ms = record.listen_until_ms or record.resent_ms or record.ended_ms or 0
    if quiet_ms >= closes_ms:
        return None
    return quiet_ms + min(_RESEND_PAUSES_MS[record.resends], (closes_ms - quiet_ms) // 2)


def _window_closes(config: Config, policy: ToolPolicy, record: CallRecord) -> int | None:
    """The upstream deduplicates only by a key that it was given, in the same place."""
    within_s = policy.idempotency_key and policy.idempotency_key.resend_within_s
    if not within_s or record.later_round or not identity.still_keyed(config, record):
        return None
    # A tenth is left for the way there. A repeat's key was first sent by the call that it repeats.
    return (record.key_since_ms or record.claimed_ms or 0) + within_s * 900


def _resend(
    app: App, config: Config, policy: ToolPolicy, record: CallRecord, job_began_ms: int
) -> CallRecord:
    closes_ms = _window_closes(config, policy, record) or 0
    try:
        config = app.config.reload().config
        request = Request(name=record.tool, arguments=payloads.arguments_of(app, record))
        sent = execute.check_stored(app, config, record, request.arguments)
        execute.check_task(app, record, started=True)
    except Refusal as refusal:
        return transitions.end_resends(app, record, refusal.message)
    now = app.clock.now_ms()  # Only now, or slow checks would use up the resend's deadline.
    if (left_ms := closes_ms - now) <= 0:
        return transitions.end_resends(app, record, "The time in which its key holds has passed.")
    closed = app.config.snapshot().closure
    if closed or _resend_at(config, config.policy(record.upstream, record.name), record) is None:
        return record
    # The deadline is the last moment at which it may leave, so it must fall inside the window.
    owner, timeout_ms = secrets.token_hex(16), min(record.timeout_ms, left_ms)
    room_ms = job_began_ms + app.host.longest_run_ms - transitions.OVERDUE_MARGIN_MS - now
    listen_ms = max(min(record.timeout_ms + policy.late_answer_s * 1000, room_ms), timeout_ms)
    record = transitions.resend(app, record, owner, now, now + timeout_ms, now + listen_ms)
    if record.owner != owner:
        return record
    app.log.count("Resends")
    sending = execute.outgoing(config, record, request, sent, now, timeout_ms, listen_ms - timeout_ms)
    outcome = app.connector(config, record.upstream, record.user).send(sending, Channel()).result()
    if outcome.status != "succeeded" or outcome.result is None:
        return transitions.resend_failed(app, record, outcome, over=not _passing(outcome))
    limit = config.agents[record.agent].result_limit()
    return transitions.resend_succeeded(
        app, record, outcome, execute.save_result(app, record, outcome.result, limit)
    )


def _passing(outcome: Outcome) -> bool:
    """409 is what the upstream says while the first request is still at work."""
    status = (outcome.evidence.get("response") or {}).get("status") or 0
    proxys = outcome.rpc_error is not None and may_be_a_proxys(text(outcome.rpc_error))
    return outcome.code in _PASSING or status in (409, 429) or status >= 500 or proxys


def _keep(app: App, config: Config, record: CallRecord) -> None:
    """Its guards, its arguments, its identity and its place in its task last as if it had just arrived."""
    keys = [twins.key_of(record.whose, record.task_id, record.fingerprint)]
    with suppress(Refusal):
        arguments = payloads.arguments_of(app, record)
        execute.save_arguments(app, record, arguments)
        keys += [
            each.key for each in actions.of(record, config.policy(record.upstream, record.name), arguments)
        ]
    items = [(guards.partition(key), "-") for key in keys] + [calls.key(record.identity, 0)]
    items += [(f"taskcalls#{record.task_id}", calls.position(record))] if record.task_id else []
    for pk, sk in items:
        calls.prolong(app.store, pk, sk, transitions.ttl(app.clock.now_ms(), record.keep_ms))
