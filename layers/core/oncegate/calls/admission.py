"""The caller's side of a call: admit the request, hand it to the worker once, wait, and tell what is known.

A `Problem` from here means that this request sent nothing. Once the job is out, it ends in an answer.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from oncegate.access.principal import Principal
from oncegate.app import App
from oncegate.calls import identity, payloads, settle, transitions
from oncegate.calls.model import Answer, Call, Caller, Repeat, Request
from oncegate.catalog import view
from oncegate.catalog.cache import catalog_of
from oncegate.catalog.target import Target
from oncegate.config.model import MAX_TIMEOUT_MS, Config, ToolPolicy
from oncegate.errors import Problem, Refusal, Unavailable
from oncegate.host import DAY_MS, Crashed, NoReply, StillRunning
from oncegate.store import calls, client_requests
from oncegate.store.calls import CallRecord
from oncegate.wire.clients import Client
from oncegate.wire.redact import excerpt

MAX_KEY_LENGTH = 1024
_PATIENCE_MS = 4000  # Some clients give up at 5 s, and say nothing.
_REPLY_MARGIN_MS = 2000  # To answer before the host gives up on the request.
_SHORTEST_JOB_WAIT_MS = 250  # A job that is dropped at once might never leave.
_RESEND_MS = 10_000  # A client sends a broken request again sooner than this.


def caller(
    app: App,
    who: Principal,
    arrived_ms: int,
    client: Client,
    gone: Callable[[], bool],
    *,
    wait_ms: int | None = None,
    handle: str | None = None,
    base_url: str = "",
) -> Caller:
    agent = app.config.current().agents.get(who.name)
    if agent is None:
        raise Refusal("unauthorized", f"The agent {who.name} is no longer in the configuration.")
    patience_ms = max(_PATIENCE_MS, client.wait_ms or 0, wait_ms or 0)
    limit = agent.result_limit(client.result_limit_bytes)
    until_ms = wait_until(app, arrived_ms, wait_ms)
    return Caller(who, agent, arrived_ms, until_ms, patience_ms, limit, handle, gone, base_url)


def wait_until(app: App, arrived_ms: int, wait_ms: int | None = None) -> int:
    longest = min(app.config.current().settings.front_wait_ms, app.host.api_timeout_ms - _REPLY_MARGIN_MS)
    return arrived_ms + (longest if wait_ms is None else min(wait_ms, longest))


def handle_of(who: Principal, session: str | None, rpc_id: str | None) -> str | None:
    return identity.digest(who.whose, session, rpc_id) if rpc_id else None


def call_tool(
    app: App,
    caller: Caller,
    request: Request,
    vet: Callable[[Target, ToolPolicy, str], bool] | None = None,
    live: object = None,
) -> Answer:
    """`vet` may object to the arguments, given where they would go, or say that nobody waits."""
    request, config = _checked(request), app.config.current()
    who = caller.who
    known = catalog_of(app, config, who.user).known_target(who.name, request.name)
    try:
        target = known or view.find(app, config, caller.agent, "tools", request.name, who, request.timeout_ms)
    except Refusal as refusal:
        last = view.last_known(app, config, request.name, who.user)
        return _recalled(app, config, caller, _restored(request, last) if last else request, refusal)
    request = _restored(request, target)
    if vet and vet(target, config.policy(target.upstream, target.name), request.arguments):
        caller = caller.at_once()
    call = _admit(app, config, caller, request, target)
    try:
        return _submit(app, caller, replace(call, live=live))
    except Unavailable as declined:
        if target.read:
            raise
        # No worker is free, so nobody may stay to wait either.
        return _recalled(app, config, caller.at_once(), request, declined, call)


def _recalled(
    app: App, config: Config, caller: Caller, request: Request, problem: Problem, call: Call | None = None
) -> Answer:
    from oncegate.calls import recall

    if not (found := recall.answering(app, config, caller, request, call.target if call else None)):
        raise problem
    earlier, reason = found
    if call and call.identity.source in ("client", "rpc") and earlier.identity != call.identity.digest:
        with suppress(Unavailable):  # The answer is worth more than the record of it.
            transitions.bind_unclaimed(app, transitions.attempt(call, 0, call.arrived_ms), earlier, reason)
    return _answer(app, caller, earlier, reason)


def call_other(
    app: App, config: Config, caller: Caller, request: Request, target: Target, live: object
) -> Answer:
    """A prompt, a resource or a completion."""
    return _submit(app, caller, replace(_admit(app, config, caller, _checked(request), target), live=live))


def repeat(app: App, caller: Caller, call_id: str, reason: str, arguments: str | None = None) -> Answer:
    earlier, now = look_up(app, caller.who, call_id), app.clock.now_ms()
    if earlier.learned_ms and earlier.untold(caller.arrived_ms):  # Its reason rests on an old doubt.
        return _answer(app, caller, earlier, "learned")
    if not earlier.ended:
        raise Refusal(
            "conflict", "That call has not ended. Wait for its outcome first.", call_id=earlier.call_id
        )
    require_quiet(earlier, now)
    if earlier.never_ran:
        if made := identity.stand_in(app, caller.who.whose, earlier):
            return _answer(app, caller, made, "repeat")
        message = "That call did not run, so there is nothing to repeat. Send it again."
        raise Refusal("conflict", message, call_id=earlier.call_id)
    if earlier.method != "tools/call":
        raise Refusal("conflict", "Only a tool's call can be repeated. Send that request again.")
    own = identity.of_repeat(caller.who.whose, earlier)
    config, before = app.config.current(), payloads.arguments_of(app, earlier)
    timeout_ms = earlier.timeout_ms if earlier.own_timeout else None
    request = _checked(Request(name=earlier.tool, arguments=arguments or before, timeout_ms=timeout_ms))
    try:
        target = view.find(app, config, caller.agent, "tools", earlier.tool, caller.who)
        if (target.upstream, target.name) != (earlier.upstream, earlier.name):
            raise Refusal("conflict", f"The name {earlier.tool} now leads to another tool.")
    except Refusal:
        if (made := calls.newest(app.store, own.digest)) and not made.never_ran:
            return _answer(app, caller, made, "repeat")
        raise
    call = _admit(app, config, caller, _restored(request, target), target)
    if changed := call.fingerprint != earlier.fingerprint:
        from oncegate.calls import actions

        actions.require_same(
            earlier, config.policy(earlier.upstream, earlier.name), before, call.request.arguments
        )
    if earlier.unsettled:  # From here on it is not resent, whatever policy it is given.
        earlier = transitions.mark_repeated(app, earlier)
        if not earlier.unsettled:
            return _answer(app, caller, earlier, "learned")
        require_quiet(earlier, app.clock.now_ms())
    # A repeat under an unknown call's key may fail just because that call is still at work.
    inherited = earlier.key_since_ms and earlier.failed_repeat and not earlier.declined
    again = Repeat(earlier.call_id, excerpt(reason, 1000), changed)
    if (earlier.effect == "unknown" or inherited) and not changed:
        since_ms = earlier.key_since_ms or earlier.claimed_ms
        again = replace(again, upstream_key=identity.upstream_key(earlier), key_since_ms=since_ms)
    return _submit(
        app, caller, replace(call, identity=own, repeat=again, guarded=call.guarded and earlier.guarded)
    )


def get(app: App, caller: Caller, call_id: str) -> Answer:
    record = wait(app, look_up(app, caller.who, call_id), caller.wait_until_ms, caller.arrived_ms)
    joined = record.call_id != call_id
    return with_result(app, Answer(record, joined, "joined" if joined else None), caller.result_limit)


def follow(app: App, caller: Caller, answer: Answer) -> Answer:
    """Wait on for a call that was still running."""
    return replace(_answer(app, caller, answer.record, answer.notice), replayed=answer.replayed)


def collect(app: App, caller: Caller, record: CallRecord) -> None:
    """The last step before a reply. If that is sure to arrive, the next identical write is a new action."""
    if not (record.untold(app.clock.now_ms()) and record.ended) or record.never_ran:
        return

    def listens() -> bool:
        return app.clock.now_ms() - caller.arrived_ms <= caller.patience_ms and not caller.gone()

    with suppress(Unavailable):  # At worst, a twin gets this outcome too, with a notice.
        if not listens():
            return
        if (
            caller.handle
            and (client_requests.cancelled_at(app.store, caller.handle) or 0) >= caller.arrived_ms
        ):
            return
        now = max(app.clock.now_ms(), record.learned_ms or 0)
        transitions.mark_collected(app, record, now)
        if not listens():
            transitions.unmark_collected(app, record, now)


def look_up(app: App, who: Principal, call_id: str) -> CallRecord:
    """The call that an id leads to. An agent finds its own, and those of its task that it might have made."""
    record = calls.get(app.store, call_id)
    visible = record and (
        who.role == "operator" or record.whose == who.whose or _of_its_task(app, who, record)
    )
    kept = record and visible and not record.expired(app.clock.now_ms())
    answer = settle.answering(app, record) if record and kept else None
    if answer is None:
        raise Refusal("not_found", "There is no such call, or it is past its retention.")
    return answer


def require_quiet(record: CallRecord, now_ms: int) -> None:
    if record.listening(now_ms):
        wait_s = -((now_ms - (record.listen_until_ms or 0)) // 1000)
        message = f"The tool may still be running: the gateway listens for its answer for {wait_s} s more."
        raise Refusal(
            "conflict", f"{message} Look again after that.", call_id=record.call_id, retry_after_s=wait_s
        )


def wait(
    app: App, record: CallRecord, until_ms: int, since_ms: int = 0, *, for_approval: bool = True
) -> CallRecord:
    """Follow a record, and any binding, until it has an outcome or the time is up.

    Everybody waits while its worker tries to settle it. Whoever came after its deadline, at `since_ms`,
    waits for a late answer too.
    """

    def awaited() -> bool:
        if record.ended_ms is None:
            return for_approval or record.status != "awaiting_approval"
        now = app.clock.now_ms()
        heard = record.status == "timed_out" and record.ended_ms < since_ms and record.listening(now)
        return record.unsettled and (heard or now < (record.settling_ms or 0))

    record = _present(settle.answering(app, record))
    while awaited() and app.clock.now_ms() < until_ms:
        followed = record.call_id
        for _ in app.waiter.changes(calls.key(record.identity, 0)[0], until_ms):
            record = _present(settle.answering(app, _present(calls.get(app.store, followed))))
            if not awaited() or record.call_id != followed:
                break
    return record


def with_result(app: App, answer: Answer, limit: int) -> Answer:
    size = answer.record.result_bytes
    if size is None or (size > limit and answer.record.outline):
        return replace(answer, result=None)
    with suppress(Problem):  # While the store is away, a receipt is still the truth.
        at_hand = answer.result or answer.record.result
        answer = replace(answer, result=at_hand or payloads.saved(app, answer.record).read().decode())
    if size <= limit or answer.result is None:
        return answer
    # It was saved whole for a client that takes more than this one.
    return replace(
        answer, result=None, record=replace(answer.record, outline=payloads.outline_of(answer.result))
    )


def _restored(request: Request, target: Target) -> Request:
    if not target.renamed:
        return request
    identity.spelled(request.arguments)  # Renaming would hide a repeated key from the fingerprint's check.
    return replace(request, arguments=target.restore(request.arguments.encode()).decode())


def _checked(request: Request) -> Request:
    if request.key is not None and not 0 < len(request.key.strip()) <= MAX_KEY_LENGTH:
        raise Refusal("invalid_request", f"An idempotency key must have 1 to {MAX_KEY_LENGTH:,} characters.")
    if request.timeout_ms is not None and not 1 <= request.timeout_ms <= MAX_TIMEOUT_MS:
        raise Refusal("invalid_request", f"A timeout must be from 1 to {MAX_TIMEOUT_MS:,} ms.")
    if not request.arguments.startswith("{"):
        raise Refusal("invalid_request", "arguments: must be a JSON object.")
    return replace(request, round=identity.spelled(request.round).decode()) if request.round else request


def _admit(app: App, config: Config, caller: Caller, request: Request, target: Target) -> Call:
    policy, nonce = config.policy(target.upstream, target.name, request.method), secrets.token_hex(12)
    fingerprint = identity.fingerprint(request.method, target.upstream, target.name, request.arguments)
    asked_ms = request.timeout_ms
    return Call(
        config_version=app.config.version(),
        nonce=nonce,
        request=request,
        target=target,
        identity=identity.identify(caller.who, request, fingerprint, target.read, nonce),
        fingerprint=fingerprint,
        agent=caller.who.name,
        user=caller.who.user,
        run=caller.who.run,
        guarded=request.key is None and policy.twin_guard and not target.read,
        handle=caller.handle,
        arrived_ms=caller.arrived_ms,
        wait_until_ms=caller.wait_until_ms,
        timeout_ms=min(asked_ms, policy.max_timeout_ms) if asked_ms else policy.timeout_ms,
        keep_ms=config.settings.retention_days * DAY_MS,
        result_limit=caller.result_limit,
    )


def _submit(app: App, caller: Caller, call: Call) -> Answer:
    app.config.require_open()
    if (tracer := app.tracer) is None:
        return _hand_over(app, caller, call)
    tracer.name(call.request.method, "" if call.target.blocked else call.target.exposed)
    request = replace(call.request, meta=tracer.continued(call.request.meta))
    answer = _hand_over(app, caller, replace(call, request=request))
    tracer.answered(answer.record, answer.replayed)
    return answer


def _hand_over(app: App, caller: Caller, call: Call) -> Answer:
    wait_ms = caller.wait_until_ms - app.clock.now_ms()
    if not call.target.read:  # Its worker may listen on past the deadline, which the record then shows.
        wait_ms = min(wait_ms, call.timeout_ms + _SHORTEST_JOB_WAIT_MS)
    reply: Answer | NoReply
    try:
        reply = app.jobs.run(call, max(wait_ms, _SHORTEST_JOB_WAIT_MS))
    except NoReply as silence:
        reply = silence
    own = transitions.attempt(call, 0, call.arrived_ms) if isinstance(reply, NoReply) else reply.record
    try:
        if isinstance(reply, NoReply):
            own = _after_silence(app, call, reply)
            reply = Answer(own)
        record = wait(app, own, caller.wait_until_ms, caller.arrived_ms, for_approval=False)
    except Refusal:  # Its key belongs to another call, which the worker finds too.
        raise
    except Exception as error:
        return Answer(_out_of_reach(app, own, error))
    # Its own worker has just logged that it succeeded.
    if not (app.host.has_one_log and record.status == "succeeded" and record.nonce == call.nonce):
        app.log.info("call answered", call_id=record.call_id, status=record.status)
    # A claim keeps the arrival time of a placeholder, whose request has been told of this call already.
    resent = (own.nonce, own.arrived_ms) != (call.nonce, call.arrived_ms)
    notice: str | None = own.bound_reason or "joined" if record.call_id != own.call_id else None
    if resent and not notice and (own.source in ("rpc", "repeat") or _reused(own, call.arrived_ms)):
        notice = own.source
    answer = replace(reply, record=record, replayed=resent or bool(notice), notice=notice)
    return with_result(app, answer, caller.result_limit)


def _reused(record: CallRecord, arrived_ms: int) -> bool:
    """Whether a client's call id may have come back for a new action, rather than after a broken reply."""
    if record.source != "client" or record.read or record.ended_ms is None:
        return False
    return (record.collected_ms or record.ended_ms + _RESEND_MS) <= arrived_ms


def _answer(app: App, caller: Caller, record: CallRecord, notice: str | None) -> Answer:
    """For a request that is answered from the store, with no job."""
    try:
        record = wait(app, record, caller.wait_until_ms, caller.arrived_ms, for_approval=False)
    except Unavailable as error:
        return Answer(_out_of_reach(app, record, error))
    return with_result(app, Answer(record, True, notice), caller.result_limit)


def _after_silence(app: App, call: Call, silence: NoReply) -> CallRecord:
    def write(generation: int) -> CallRecord:
        return transitions.hold_place(app, transitions.attempt(call, generation, app.clock.now_ms()))

    record = identity.locate(app, call, write)
    if record.nonce != call.nonce:
        # An end is timed before it is written, so it can seem older than a request that found the call open.
        # The mark keeps a job that is still on its way from making a new attempt.
        answer = _present(settle.answering(app, record))
        answer = answer if answer.ended else transitions.mark_joined(app, answer)
        record = record if record.bound_to else answer
        return _after_silence(app, call, silence) if identity.superseded(app, record, call) else record
    if isinstance(silence, StillRunning):
        return record
    if record.status == "pending":
        return transitions.never_started(app, record, app.clock.now_ms())
    if record.status == "running" and isinstance(silence, Crashed) and not record.decided_ms:
        return transitions.lose(app, record, app.clock.now_ms(), seen_dead=True)
    return record


def _of_its_task(app: App, who: Principal, record: CallRecord) -> bool:
    if who.run is None or who.run.task_id != record.task_id:
        return False
    agent = app.config.current().agents.get(who.name)
    return agent is not None and agent.may_use(record.tool)


def _present(record: CallRecord | None) -> CallRecord:
    if record is None:
        raise Unavailable("its store", "the call's record is gone")
    return record


def _out_of_reach(app: App, record: CallRecord, error: Exception) -> CallRecord:
    """Never stored. The job went out, so this is no refusal."""
    if not isinstance(error, Unavailable):
        app.log.fault("call not followed", error)
        app.log.count("Faults")
    reason = error.reason if isinstance(error, Unavailable) else "an internal error"
    detail = f"The gateway cannot read the call's record ({reason})."
    if record.status == "pending" and record.source != "none":  # Its generation is a guess.
        detail += (
            " If this key or request id was used before, the call_id is that first attempt's, "
            "and only a resend under the same key or id tells what became of this one."
        )
    ending = {"status": "failed", "effect": "unknown", "code": "unavailable", "detail": detail}
    unmarked = {"bound_to": None, "uncollected": False, "listen_until_ms": None}
    return replace(record, **ending, **unmarked, ended_ms=app.clock.now_ms())
