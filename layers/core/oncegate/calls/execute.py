"""The worker's side of a call: claim it, look for an earlier one, check that it may run, send, record.

Every check that can refuse a call stands after its identity and its twins have had their say. So a request
whose action may have run gets that outcome, whatever has been forbidden since.
"""

import hashlib
import re
import secrets
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from oncegate.app import App
from oncegate.calls import identity, payloads, transitions
from oncegate.calls.model import Answer, Approved, Call, Request
from oncegate.config.model import Config, ToolPolicy
from oncegate.connectors import credentials, interface
from oncegate.connectors.interface import Channel, Outcome, Sending
from oncegate.errors import Problem, Refusal, Unavailable
from oncegate.results.outline import outline
from oncegate.store import call_index, calls, client_requests
from oncegate.store.calls import CallRecord
from oncegate.store.table import Item
from oncegate.wire.json import Raw, dumps, loads, members, text

# How long to keep trying the last write. A waiting caller can take the outcome from our reply instead.
_PERSIST_WATCHED_MS = 3000
_PERSIST_ALONE_MS = 45_000
# A caller's thread is let go this long before its wait ends. That leaves time for a write's retries.
_BRIEF_MS = 10_000
# By then every call that began before a cancellation has made itself known.
_CANCEL_SETTLES_MS = 1300
# Above these a blob is cheaper: it costs what 8 KB written to a record do. Arguments are written two or three
# times, and a result once, or twice when its collection is marked.
_ARGUMENT_BYTES = 3072
_RESULT_BYTES = 8192
_RESCUE_BYTES = 300_000  # What an item of 400 KB can still hold when S3 refuses.
_SUMMARY_BYTES = 300
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_TRACE_KEYS = ("traceparent", "tracestate")
_LINK = re.compile(rb'"resource_link"')
_DISALLOWED = "The configuration no longer allows this call."


class _Sent(Struct, frozen=True):
    """A call that is on its way. `job` is None for an approved one, which has nobody waiting for it."""

    config: Config
    record: CallRecord
    request: Request
    sending: Sending
    channel: Channel
    job: Call | None


def execute(app: App, job: Call) -> Answer:
    """A record that is `refused` in the reply means that this job sent nothing."""
    sent = _claim_and_send(app, job)
    return sent if isinstance(sent, Answer) else _conclude(app, sent)


def may_begin(app: App, job: Call) -> bool:
    """Not under a rule's condition: the arguments decide how long that takes."""
    config, target = app.config.current(), job.target
    named = config.rules and config.rules_naming(job.agent, target.exposed, target.upstream, target.name)
    return not any(rule.when for rule in named) and app.clock.now_ms() < job.wait_until_ms - _BRIEF_MS


def begin(app: App, job: Call) -> Answer | Callable[[], Answer]:
    """As much of `execute` as the caller's own thread can do in time. Any rest that it returns must be done.

    That is all of a small success. Progress, a large result or a doubt may take longer than the caller waits.
    """
    sent = _claim_and_send(app, job)
    if isinstance(sent, Answer):
        return sent
    outcome = sent.sending.peek(max(job.wait_until_ms - _BRIEF_MS - app.clock.now_ms(), 0) / 1000)
    if outcome and outcome.status == "succeeded" and len(outcome.result or b"") <= _RESULT_BYTES:
        return _conclude(app, sent)
    return partial(_conclude, app, sent)


def _claim_and_send(app: App, job: Call) -> Answer | _Sent:
    owner, arguments = secrets.token_hex(16), job.request.arguments
    tried: list[CallRecord] = []

    def write(generation: int) -> CallRecord:
        record = transitions.attempt(job, generation, app.clock.now_ms())
        fields = transitions.permit(app, record, owner, policy, identity.keyed_as(config, record))
        fields |= _argument_fields(app, arguments, owner) | _forwarded(job, record, policy)
        tried.append(replace(record, **fields))
        return transitions.claim(app, tried[-1])

    try:
        app.config.require(job.config_version)
        config = app.config.current()
        policy = config.policy(job.target.upstream, job.target.name, job.request.method)
        if upstream := config.upstreams.get(job.target.upstream):
            with suppress(credentials.SecretUnavailable):  # The send reports it.
                credentials.load(app, upstream)  # The claim stores a summary, which must not show them.
        record = identity.locate(app, job, write)
        if record.owner != owner:
            app.log.count("Replays")
            app.log.info("call replayed", call_id=record.call_id)
            transitions.count(app, record, "replays")
            return Answer(record)
        if record.ended:  # Our claim's reply was lost, and the claim was given up on before we asked again.
            raise Unavailable("its worker", "the call was given up on")
        prepared = _prepare(app, config, policy, job, record)
        if isinstance(prepared, CallRecord):
            return Answer(prepared)
        if record.checking and not (record := transitions.clear(app, record)).cleared:
            return Answer(record)
    except Problem as problem:
        app.log.warning("call refused", agent=job.agent, code=problem.code)
        return Answer(_release(app, job, tried[-1] if tried else None, problem))
    channel = _Watch(app, config, record, job.handle if job.request.session else None, job.live or Channel())
    return _send(app, config, record, job.request, prepared, channel, job)


def execute_approved(app: App, job: Approved) -> None:
    """This job may be delivered twice, and the sweep starts it again if nothing comes of it."""
    record, config = calls.get(app.store, job.call_id), app.config.reload().config
    if record is None or record.status != "approved":
        return
    try:
        request = Request(
            name=record.tool, arguments=payloads.arguments_of(app, record), meta=record.trace or "{}"
        )
        sent = check_stored(app, config, record, request.arguments)
    except Refusal as refusal:
        transitions.give_up(app, record, refusal.code, refusal.message, app.clock.now_ms())
        return
    if app.config.reload().closure:  # It stays approved, for the gateway that takes over.
        return
    owner, policy = secrets.token_hex(16), config.policy(record.upstream, record.name)
    record = transitions.start(
        app, record, transitions.permit(app, record, owner, policy, identity.keyed_as(config, record))
    )
    if record.owner != owner:
        return
    try:
        check_task(app, record, started=True)  # Only now, so that no stop falls between check and permit.
    except Problem as problem:
        code = "cancelled" if isinstance(problem, Refusal) else problem.code
        _finish(app, record, transitions.unsent(code, problem.message))
        return
    channel = _Watch(app, config, record, None, Channel())
    _conclude(app, _send(app, config, record, request, sent, channel, None))


def _prepare(app: App, config: Config, policy: ToolPolicy, job: Call, record: CallRecord) -> CallRecord | Raw:
    """Everything between the claim and the send. Returns the arguments to send, or the stopped record."""
    if not record.read and (job.guarded or policy.same_action or policy.idempotency_key):
        from oncegate.calls import twins  # A keyed call needs none of it.

        if twin := twins.guard(app, job, record, policy):
            bound = transitions.bind(app, record, *twin)
            app.log.count("HeldTwins")
            app.log.info("twin held", call_id=twin[0].call_id, twin_id=record.call_id, reason=twin[1])
            transitions.count(app, twin[0], "twins")
            return bound
    app.config.require_open()  # After the claim, so that a final backup sees every call that gets past it.
    _check_allowed(app, config, record)
    if blocked := job.target.blocked:
        return _finish(app, record, transitions.ending(Outcome(effect="not_executed", **blocked)), job)
    sent = _as_sent(policy, record, job.request.arguments)
    ruled = _check_rules(app, config, record, sent) if config.rules else ""
    approval = ruled or _needs_approval(job, policy)
    if approval and job.request.round:
        raise Refusal("invalid_request", "A call that needs approval has one round only. Nothing was sent.")
    agent = config.agents[record.agent]
    if agent.rate_limit or policy.rate_limit:
        from oncegate.access import limits

        limits.spend(app, record.call_id, record.agent, agent, record.tool, policy, app.clock.now_ms())
    if record.task_id and (approval or not record.read):
        call_index.add_to_task(app.store, record)
        check_task(app, record)
    if approval:
        return _await_operator(app, config, job, record, approval)
    with suppress(Unavailable):  # Only a repeat would need them.
        save_arguments(app, record, job.request.arguments)
    return sent


def _check_allowed(app: App, config: Config, record: CallRecord) -> None:
    if record.agent not in config.agents or record.upstream not in config.upstreams:
        raise Refusal("tool_not_allowed", _DISALLOWED)
    if record.user is None and config.upstreams[record.upstream].per_user:
        raise Refusal("forbidden", f"{record.upstream} serves only users, and this caller acts for none.")
    if app.config.stops:
        from oncegate.calls import stops

        stops.enforce(app, record)


def _as_sent(policy: ToolPolicy, record: CallRecord, arguments: str) -> Raw:
    """With the upstream's key among them, if it goes there. Refuses those that have no room for it."""
    if policy.idempotency_key and policy.idempotency_key.argument and record.method == "tools/call":
        from oncegate.calls import actions

        return actions.with_key(arguments, policy.idempotency_key.argument, identity.upstream_key(record))
    return Raw(arguments.encode())


def _check_rules(app: App, config: Config, record: CallRecord, sent: Raw, only: str = "") -> str:
    """Refuses the call, or says why it needs approval, or nothing."""
    naming = config.rules_naming(record.agent, record.tool, record.upstream, record.name)
    if record.method != "tools/call" or not (named := [rule for rule in naming if only in ("", rule.then)]):
        return ""
    from oncegate.calls import rules

    return rules.enforce(app, config, named, record, sent)


def check_stored(app: App, config: Config, record: CallRecord, arguments: str) -> Raw:
    """For an approved call or a resend, long after it was admitted. Returns the arguments to send."""
    _check_allowed(app, config, record)
    upstream = config.upstreams[record.upstream]
    if not (config.agents[record.agent].may_use(record.tool) and upstream.includes(record.name)):
        raise Refusal("tool_not_allowed", _DISALLOWED)
    sent = _as_sent(config.policy(record.upstream, record.name, record.method), record, arguments)
    _check_rules(app, config, record, sent, only="deny")
    if upstream.pin:  # An approval is for the tool as it was.
        from oncegate.catalog import refresh, view

        refresh.if_stale(app, record.upstream)
        if view.find(app, config, config.agents[record.agent], "tools", record.tool).blocked:
            raise Unavailable(f"the upstream {record.upstream}", "it has no list to hold against its pin")
    return sent


def check_task(app: App, record: CallRecord, *, started: bool = False) -> None:
    """A call that has `started` may outlive its run, though not its task."""
    if not (record.task_id and record.run_id):
        return
    from oncegate.access import run_tokens

    if why := run_tokens.why_stopped(app, record.task_id, record.run_id, approved=started):
        raise Refusal("forbidden", f"{why} Nothing was sent.")


def _needs_approval(job: Call, policy: ToolPolicy) -> str:
    """Why, or nothing."""
    if job.request.method != "tools/call":
        return ""
    if job.repeat and policy.repeat == "operator":
        return "A repeat of this tool needs approval."
    return "This tool needs approval." if policy.approval == "required" else job.target.approval_reason


def _await_operator(app: App, config: Config, job: Call, record: CallRecord, reason: str) -> CallRecord:
    from oncegate.calls import twins

    save_arguments(app, record, job.request.arguments)
    earlier = None if record.read else twins.identical(app, record)
    # Its arguments are kept for the retention period, and no longer.
    wait_ms = min(config.settings.approval_ttl_s * 1000, record.keep_ms)
    context = {k: v for k, v in loads(job.request.meta).items() if k in _TRACE_KEYS and len(v) <= 512}
    trace = text(dumps(context)) if context else None
    parked = transitions.park(app, record, wait_ms, reason, earlier.call_id if earlier else None, trace)
    if parked.status == "lost":  # Its agent may have repeated it, so it must not come back to life.
        raise Unavailable("its worker", "the call was given up on")
    if record.task_id and parked.status == "awaiting_approval":
        try:
            check_task(app, parked)  # Whoever ended the task a moment ago found nothing to withdraw.
        except Refusal as refusal:
            return transitions.give_up(app, parked, "cancelled", refusal.message, app.clock.now_ms())
    return parked


def _release(app: App, job: Call, tried: CallRecord | None, problem: Problem) -> CallRecord:
    """Say that we sent nothing. Even a write that seemed to fail may stand in the store."""
    changes = transitions.refused(problem) | {"ended_ms": app.clock.now_ms()}
    if tried and problem.code != "identity_conflict":
        try:
            found = transitions.finish(app, tried, changes)
        except Unavailable:
            config = app.config.current()
            named = config.rules_naming(tried.agent, tried.tool, tried.upstream, tried.name)
            ruled = problem.code != "policy_denied" and any(rule.then == "approve" for rule in named)
            if tried.checking or ruled or _needs_approval(job, config.policy(tried.upstream, tried.name)):
                raise  # It may be cleared, or waiting for an operator, and run later. That is no refusal.
        else:
            # Once an operator has approved it, our call has another owner, who may have sent it.
            if found.owner and found.nonce == job.nonce:
                return found
    return replace(transitions.attempt(job, 0, job.arrived_ms), **changes)


def _forwarded(job: Call, record: CallRecord, policy: ToolPolicy) -> Item:
    """What goes upstream besides the arguments, where it does not follow from the call's identity."""
    fields: Item = {}
    if job.target.header_params:
        fields["header_params"] = text(dumps(job.target.header_params))
    if job.repeat:
        return fields | {"upstream_key": job.repeat.upstream_key, "key_since_ms": job.repeat.key_since_ms}
    if policy.idempotency_key:
        from oncegate.calls import actions

        fields["upstream_key"] = actions.own_key(record, policy, job.request.arguments)
    return fields


def _send(
    app: App,
    config: Config,
    record: CallRecord,
    request: Request,
    sent: Raw,
    channel: Channel,
    job: Call | None,
) -> _Sent:
    started_ms = record.claimed_ms or 0
    late_ms = max((record.listen_until_ms or 0) - started_ms - record.timeout_ms, 0)
    message = outgoing(config, record, request, sent, started_ms, record.timeout_ms, late_ms)
    sending = app.connector(config, record.upstream, record.user).send(message, channel)
    return _Sent(config, record, request, sending, channel, job)


def _conclude(app: App, sent: _Sent) -> Answer:
    with closing(sent.channel):
        return _record(app, sent, sent.sending.result())


def _record(app: App, sent: _Sent, outcome: Outcome) -> Answer:
    config, record, request, job = sent.config, sent.record, sent.request, sent.job
    if outcome.status == "input_required" and not request.capabilities:
        detail = "The upstream asked for another round of the call, which this client cannot make."
        outcome = replace(
            outcome, status="failed", code="provider_interaction_required", detail=detail, result=None
        )
    limit = job.result_limit if job else config.agents[record.agent].result_limit()
    changes = transitions.ending(outcome)
    if config.upstreams[record.upstream].oauth:  # Its token may not have been known to this instance before.
        changes["arguments_summary"] = app.redactor.summary(request.arguments.encode(), _SUMMARY_BYTES)
    result = outcome.result
    if result is not None:
        changes |= save_result(app, record, result, limit)
        if record.method == "tools/call" and _LINK.search(memoryview(result)):
            from oncegate.catalog import links

            links.note(app, record, result)
    whole = result is not None and len(result) <= limit
    try:
        ended = _finish(app, record, changes, job)
    except Unavailable as error:
        if record.checking and outcome.effect == "not_executed":  # It will be lost, and may then be resent.
            return Answer(record)
        if result is not None and not whole:  # No record leads to its pages.
            changes |= _not_saved(f"the store did not take its record ({error.reason})")
        stated = {name: value for name, value in changes.items() if value is not None}
        ended = replace(record, **stated, ended_ms=app.clock.now_ms(), listen_until_ms=None)
        app.log.count("UnrecordedOutcomes")
        app.log.error("outcome not recorded", **transitions.describe(ended), reason=error.reason)
    else:
        ended = _settled(app, config, ended)
    inline = text(result) if result is not None and whole and ended.result_key else None
    return Answer(ended, result=inline, notifications=[text(each) for each in outcome.notifications])


def _settled(app: App, config: Config, record: CallRecord) -> CallRecord:
    if not (record.checking and record.unsettled):
        return record
    from oncegate.calls import unsettled

    return unsettled.at_once(app, config, record)


def outgoing(
    config: Config,
    record: CallRecord,
    request: Request,
    sent: Raw,
    started_ms: int,
    timeout_ms: int,
    late_ms: int,
) -> interface.Request:
    policy = config.policy(record.upstream, record.name, record.method)
    headers = {}
    if policy.idempotency_key and policy.idempotency_key.header and record.method == "tools/call":
        headers[policy.idempotency_key.header] = identity.upstream_key(record)
    meta = loads(request.meta)
    if _TRACEPARENT.fullmatch(meta.get("traceparent", "")):  # An upstream that is not MCP has no `_meta`.
        headers["traceparent"] = meta["traceparent"]
    return interface.Request(
        method=record.method,
        name=record.name,
        arguments=sent,
        round=members(request.round.encode()) if request.round else {},
        caller=record.caller,
        started_ms=started_ms,
        timeout_ms=timeout_ms,
        late_ms=late_ms,
        max_response_bytes=policy.max_response_bytes,
        read=record.read,
        meta=meta,
        capabilities=loads(request.capabilities or "{}"),
        asks_live=bool(request.session and request.capabilities),
        headers=headers,
        header_params=loads(record.header_params or "{}"),
    )


def _finish(app: App, record: CallRecord, changes: Item, job: Call | None = None) -> CallRecord:
    started_ms, pause_s = app.clock.now_ms(), 0.25
    while True:
        try:
            return transitions.finish(app, record, changes | {"ended_ms": started_ms})
        except Unavailable:
            now = app.clock.now_ms()
            watched = job and now < job.wait_until_ms
            if now - started_ms > (_PERSIST_WATCHED_MS if watched else _PERSIST_ALONE_MS):
                raise
            app.clock.sleep(pause_s)
            pause_s = min(pause_s * 2, 4)


class _Watch(Channel):
    """The engine's end of a call that is under way. What is for the client goes on to `live`."""

    def __init__(
        self, app: App, config: Config, record: CallRecord, handle: str | None, live: Channel
    ) -> None:
        self._config = config
        self._app, self._record, self._handle, self._live = app, record, handle, live
        self._known = False
        self._judged_ms = 0

    def notify(self, message: Raw) -> bool:
        return self._live.notify(message)

    def ask(self, request: Raw) -> Raw | None:
        return self._live.ask(request)

    def close(self) -> None:
        self._live.close()

    def overdue(self, outcome: Outcome) -> None:
        with suppress(Unavailable):  # The call is then taken for lost, and our answer corrects that too.
            _settled(self._app, self._config, transitions.time_out(self._app, self._record, outcome))

    def cancelled(self, sent: bool) -> bool:
        with suppress(Unavailable):  # A call goes on while the store is away.
            stored = calls.get(self._app.store, self._record.call_id)
            return bool(stored and stored.cancel_asked) or self._notified(sent)
        return False

    def _notified(self, sent: bool) -> bool:
        """Whether `notifications/cancelled` names this call, and no other."""
        store, ours, handle = self._app.store, self._record, self._handle
        if handle is None:
            return False
        if not self._known:
            client_requests.note_running(store, handle, ours.call_id, ours.overdue_ms or 0)
            self._known = True
        if sent and not ours.read:  # The outcome of a sent write is worth more than stopping it.
            return False
        at_ms = client_requests.cancelled_at(store, handle) or 0
        if (
            at_ms < ours.arrived_ms
            or at_ms == self._judged_ms
            or self._app.clock.now_ms() < at_ms + _CANCEL_SETTLES_MS
        ):
            return False
        named = client_requests.maybe_running(store, handle, at_ms)
        others = [calls.get(store, each) for each in named if each != ours.call_id]
        self._judged_ms = at_ms
        return not any(other and other.arrived_ms <= at_ms <= (other.ended_ms or at_ms) for other in others)


def _argument_fields(app: App, arguments: str, owner: str) -> dict[str, str]:
    data = arguments.encode()
    kept = (
        {"arguments": arguments} if len(data) <= _ARGUMENT_BYTES else {"arguments_key": f"arguments/{owner}"}
    )
    return kept | {"arguments_summary": app.redactor.summary(data, _SUMMARY_BYTES)}


def save_arguments(app: App, record: CallRecord, arguments: str) -> None:
    if record.arguments_key:
        app.store.blobs.put(record.arguments_key, arguments.encode())


def save_result(app: App, record: CallRecord, result: Raw, limit: int) -> dict[str, Any]:
    """The fields that hold or find the result, or that say why it is gone."""
    size = len(result)
    fields: dict[str, Any] = {"result_bytes": size, "result_sha256": hashlib.sha256(result).hexdigest()}
    if size <= min(_RESULT_BYTES // 2 if record.uncollected else _RESULT_BYTES, limit):
        return fields | {"result": text(result)}
    key = f"results/{record.call_id}/{record.owner}"
    try:
        app.store.blobs.put(key, result)
    except Unavailable as error:
        if size <= min(_RESCUE_BYTES, limit):
            return fields | {"result": text(result)}
        return _not_saved(f"the store did not take its {size:,} bytes ({error.reason})")
    if size > limit:
        app.log.count("Spills")
        fields["outline"] = dumps(outline(result)).decode()
    return fields | {"result_key": key}


def _not_saved(why: str) -> dict[str, Any]:
    return {
        "status": "failed",
        "code": "result_not_saved",
        "detail": f"The result is lost: {why}.",
        "result_bytes": None,
    }
