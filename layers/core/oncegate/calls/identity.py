"""When two requests are the same call, and which attempt at it a request belongs to."""

import hashlib
import uuid
from collections.abc import Callable

from oncegate.access.principal import Principal
from oncegate.app import App
from oncegate.calls import settle, transitions
from oncegate.calls.model import Call, Identity, Request
from oncegate.config.model import Config
from oncegate.errors import Refusal, Unavailable
from oncegate.store import calls
from oncegate.store.calls import CallRecord
from oncegate.wire.json import Malformed, canonical, dumps

REJECTED_MS = 600_000
_WITH_SESSION_MS = 60_000
_WITHOUT_SESSION_MS = 10_000  # Unrelated clients of one agent count their ids from the same start.
_TRIES = 8  # Each lost try means that another request made progress.


def digest(*parts: str | int | None) -> str:
    return hashlib.sha256(dumps(parts)).hexdigest()[:32]


def fingerprint(method: str, upstream: str, name: str, arguments: str) -> str:
    return hashlib.sha256(dumps([method, upstream, name]) + spelled(arguments)).hexdigest()


def spelled(arguments: str) -> bytes:
    """Refuses what has no one spelling, such as an object that holds a key twice."""
    try:
        return canonical(arguments.encode())
    except Malformed as error:
        raise Refusal("invalid_request", f"arguments: {error}. Nothing was sent.") from None


def identify(who: Principal, request: Request, fingerprint: str, read: bool, nonce: str) -> Identity:
    round_ = request.round
    if request.key is not None:
        first_round = digest(who.whose, "key", request.key, "") if round_ else None
        return Identity(digest(who.whose, "key", request.key, round_), "key", first_round=first_round)
    if request.client_id is not None:
        return Identity(digest(who.whose, "client", request.client_id, fingerprint, round_), "client")
    if request.rpc_id is not None and not read:
        parts = (who.run.run_id if who.run else None, request.session, request.rpc_id, fingerprint, round_)
        remembered_ms = _WITH_SESSION_MS if request.session else _WITHOUT_SESSION_MS
        return Identity(digest(who.whose, "rpc", *parts), "rpc", remembered_ms)
    return Identity(digest(who.whose, "none", nonce), "none")


def of_repeat(whose: str, earlier: CallRecord) -> Identity:
    return Identity(digest(whose, "repeat", earlier.call_id, earlier.arrived_ms), "repeat")


def stand_in(app: App, whose: str, record: CallRecord) -> CallRecord | None:
    """The repeat that may have run in a call's place, before that call turned out not to have run."""
    found = settle.answering(app, record)
    while found and found.never_ran and (found.resolved_ms or found.corrected_ms):
        made = calls.newest(app.store, of_repeat(whose, found).digest)
        found = made and settle.answering(app, made)
        if found and not found.never_ran:
            return found
    return None


def upstream_key(record: CallRecord) -> str:
    """For upstreams that deduplicate. A reused JSON-RPC id is a new call, so it must not share a key."""
    attempt = () if record.source in ("key", "client") else (record.generation, record.arrived_ms)
    return record.upstream_key or as_uuid(digest("upstream", record.identity, record.fingerprint, *attempt))


def keyed_as(config: Config, record: CallRecord) -> str | None:
    """Where a call's key goes under this configuration, if anywhere."""
    key = config.policy(record.upstream, record.name, record.method).idempotency_key
    upstream = config.upstreams.get(record.upstream)
    if not (key and upstream and record.method == "tools/call"):
        return None
    return digest(upstream.url or upstream.lambda_ or upstream.command, key.header, key.argument)[:8]


def still_keyed(config: Config, record: CallRecord) -> bool:
    """Whether it was sent with a key, which would go to the same place now."""
    return record.keyed_as is not None and record.keyed_as == keyed_as(config, record)


def as_uuid(digest: str) -> str:
    return str(uuid.UUID(digest, version=4))


def still_rejected(earlier: CallRecord, now_ms: int) -> bool:
    return earlier.code == "approval_rejected" and now_ms - (earlier.ended_ms or 0) <= REJECTED_MS


def spent(record: CallRecord, answer: CallRecord | None, arrived_ms: int, remembered_ms: int | None) -> bool:
    """Whether a request may make a new attempt. `answer` is the call that `record` leads to.

    Only the arrival time counts, so a delayed or repeated job decides as the first one did.
    """
    if answer is None or record.expired(arrived_ms):
        return True
    if record.ended_ms is None or answer.ended_ms is None:
        return False
    ended_ms = max(record.ended_ms, answer.ended_ms, record.joined_ms or 0, answer.joined_ms or 0)
    unsent = answer.never_ran and not still_rejected(answer, arrived_ms)
    if unsent and arrived_ms > max(ended_ms, answer.resolved_ms or 0):
        return True
    return remembered_ms is not None and arrived_ms > ended_ms + remembered_ms


def superseded(app: App, record: CallRecord, call: Call) -> bool:
    # A call to an upstream that was never listed can only guess the tool's own name, and so its fingerprint.
    elsewhere = (record.upstream, record.name) != (call.target.upstream, call.target.name)
    guessed = elsewhere and record.tool == call.target.exposed
    if record.fingerprint != call.fingerprint and not (guessed and record.never_ran):
        return record.expired(call.arrived_ms)
    if record.nonce == call.nonce and not record.ended:
        return False
    return spent(record, settle.answering(app, record), call.arrived_ms, call.identity.remembered_ms)


def locate(app: App, call: Call, write: Callable[[int], CallRecord]) -> CallRecord:
    """The attempt to make, join or replay. `write` tries a generation, and returns what stands there."""
    began = calls.newest(app.store, call.identity.first_round) if call.identity.first_round else None
    if began and began.fingerprint != call.fingerprint and not superseded(app, began, call):
        raise _conflict(began)
    first = found = write(0)
    for _ in range(_TRIES):
        if not superseded(app, found, call):
            if found.fingerprint != call.fingerprint:
                raise _conflict(found)
            return found
        latest = calls.newest(app.store, call.identity.digest) or found
        if latest.status == "pending":
            found = write(latest.generation)
        elif not superseded(app, latest, call):
            found = latest
        elif (repeat := stand_in(app, latest.whose, latest)) and not superseded(app, repeat, call):
            found = repeat
        elif calls.keep_first(app.store, first, transitions.ttl(call.arrived_ms, 2 * call.keep_ms)):
            found = write(latest.generation + 1)
        else:
            first = found = write(0)
    raise Unavailable("the call's record", "too many requests are changing it")


def _conflict(found: CallRecord) -> Refusal:
    message = (
        f"That call has been repeated already, with other arguments, as {found.call_id}. Nothing was sent."
        if found.source == "repeat"
        else "This idempotency key belongs to a call with another tool or other arguments. Nothing was sent. "
        "Use a new key for a new call."
    )
    return Refusal("identity_conflict", message, call_id=found.call_id)
