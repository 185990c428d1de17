"""The record of one attempt at a call, and how it is read and written.

An attempt is never revived: the next one has the next generation. `calls/transitions.py` has every way in
which a record changes. A write returns the record as it then stands, whether or not its condition held. Its
caller judges by that, which also covers a write that the backend repeated after losing the reply. Every write
is an update, since a put would erase the marks that others have left.
"""

import hashlib
import re
from typing import Any, Literal

import msgspec

from oncegate.errors import Effect, Unavailable, failure
from oncegate.store.table import (
    Condition,
    ConditionFailed,
    Is,
    Item,
    Store,
    Update,
    equal,
    in_inbox,
    shard,
    stamp,
)
from oncegate.wire.json import dumps, loads, members

Status = Literal[
    "pending",
    "running",
    "awaiting_approval",
    "approved",
    "bound",
    "refused",
    "succeeded",
    "failed",
    "timed_out",
    "lost",
    "cancelled",
    "input_required",
]
Source = Literal["key", "client", "rpc", "repeat", "none"]
TwinReason = Literal[
    "joined", "unknown", "overlapped", "uncollected", "learned", "window", "earlier_run", "rejected", "action"
]


class User(msgspec.Struct, frozen=True):
    """A person, as one claim of one issuer names them."""

    issuer: str
    claim: str
    name: str

    @property
    def id(self) -> str:
        return hashlib.sha256(dumps([self.issuer, self.claim, self.name])).hexdigest()[:32]

    def at(self, agent: str) -> str:
        """No agent's name holds an `@`."""
        return f"{agent}@{self.id}"


class CallRecord(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    v: Literal[1] = 1
    kind: Literal["call"] = "call"
    identity: str
    generation: int
    status: Status
    effect: Effect

    agent: str
    user: User | None = None
    run_id: str | None = None
    task_id: str | None = None
    method: str
    tool: str
    upstream: str
    name: str
    read: bool
    source: Source
    fingerprint: str
    guarded: bool  # Its caller gave no explicit key, so twins are compared with it.
    nonce: str  # The request that claimed it.
    owner: str | None = None
    repeat_of: str | None = None
    repeat_reason: str | None = None
    upstream_key: str | None = None  # What the upstream deduplicates by, where it can.
    keyed_as: str | None = None  # Where the key was sent.
    key_since_ms: int | None = None  # When an earlier call first sent it.
    later_round: bool = False

    arguments: str | None = None
    arguments_key: str | None = None
    arguments_summary: str = ""
    header_params: str | None = None

    arrived_ms: int
    timeout_ms: int
    own_timeout: bool = False  # The agent chose it.
    claimed_ms: int | None = None
    overdue_ms: int | None = None
    ended_ms: int | None = None
    keep_ms: int
    ttl: int | None = None  # An unsettled write has none.
    listen_until_ms: int | None = None  # Its worker may still hear an answer until then.
    look_ms: int | None = None  # Of an ended call: when the sweep next looks after it.
    timeline: dict[str, int] = {}

    code: str | None = None
    failure_kind: str | None = None
    detail: str = ""
    evidence: str | None = None
    rpc_error: str | None = None
    declined: bool = False  # A tool error which proves that nothing was done.
    notice: str | None = None  # What its connector has to tell the agent.
    retry_after_s: int | None = None
    refusal: dict[str, Any] = {}  # The other fields of a refusal.
    result: str | None = None
    result_key: str | None = None
    result_bytes: int | None = None
    result_sha256: str | None = None
    outline: str | None = None

    bound_to: str | None = None
    bound_reason: TwinReason | None = None
    uncollected: bool = False
    joined_ms: int | None = None  # When a gateway with no word from its invoker last found it open.
    collected_ms: int | None = None
    corrected_ms: int | None = None  # When a late answer replaced a guess.
    replays: int = 0
    twins: int = 0
    cancel_asked: bool = False
    owner_gone_ms: int | None = None  # Of a lost call: when its invoker can no longer be alive.
    approval_ends_ms: int | None = None
    approval_reason: str | None = None
    trace: str | None = None  # Of a call that awaits approval: its trace context, for the send.
    identical_call_id: str | None = None  # For its approver: an identical call that may have run.
    decided_by: str | None = None
    decided_ms: int | None = None
    resolved_by: str | None = None
    resolved_ms: int | None = None
    resolution_note: str | None = None

    # Of an unknown write whose policy lets the gateway settle it.
    checking: bool = False  # More is to come.
    cleared: bool = False  # Only where it is `checking`: it passed its guards and checks.
    settling_ms: int | None = None  # Its own worker is at it, so callers wait, until then at most.
    checks: int = 0
    checked_ms: int | None = None
    finding: str | None = None
    finding_read: dict[str, Any] | None = None
    resends: int = 0
    sends: list[dict[str, Any]] = []  # The resends, as evidence.
    last_sent_ms: int | None = None  # The latest that the last of them can have left.
    resent_ms: int | None = None  # When that one ended.
    resends_over: bool = False
    repeated: bool = False

    @classmethod
    def from_item(cls, item: Item) -> "CallRecord":
        return msgspec.convert(item, cls)

    @property
    def call_id(self) -> str:
        return f"{self.identity}-{self.generation}"

    @property
    def whose(self) -> str:
        """What keeps calls, keys, guards and lists apart: the agent, and its user if it has one."""
        return self.user.at(self.agent) if self.user else self.agent

    @property
    def caller(self) -> str:
        """Callers never share an upstream's session or process."""
        return f"{self.agent}/{self.run_id}" if self.run_id else self.whose

    @property
    def settled_by(self) -> Literal["operator", "verify", "resend", "late_answer"] | None:
        if self.resolved_ms:
            return "operator" if self.resolved_by else "verify"
        if not self.corrected_ms or self.unanswered:
            return None
        return "resend" if self.resends else "late_answer"

    @property
    def ended(self) -> bool:
        return self.ended_ms is not None

    @property
    def never_ran(self) -> bool:
        return self.ended and self.effect == "not_executed"

    @property
    def may_leave(self) -> bool:
        """Whether the record shows that nothing stood in the way of its send."""
        return self.cleared or self.decided_ms is not None

    @property
    def unanswered(self) -> bool:
        """It was sent, or may have been, and no answer came."""
        if not self.ended or self.effect != "unknown" or not self.code:
            return False
        return not failure(self.code).answered or may_be_a_proxys(self.rpc_error)

    @property
    def unsettled(self) -> bool:
        return self.unanswered and not self.read

    @property
    def failed_repeat(self) -> bool:
        """A repeat that the upstream answered with an error."""
        errored = self.code in ("tool_error", "upstream_error") and not self.resolved_ms
        return self.repeat_of is not None and errored

    @property
    def learned_ms(self) -> int | None:
        """When a write that was in doubt turned out to have run."""
        wrote = self.effect == "executed" and not self.read
        return (self.resolved_ms or self.corrected_ms) if wrote else None

    def untold(self, at_ms: int) -> bool:
        """Whether its agent may not have had its outcome by then."""
        told = self.collected_ms is not None and (self.learned_ms or 0) <= self.collected_ms <= at_ms
        return (self.uncollected or self.learned_ms is not None) and not told

    def listening(self, now_ms: int) -> bool:
        """Whether the tool may still be running, though its call has been given an end."""
        return self.ended and now_ms < (self.listen_until_ms or 0)

    def expired(self, now_ms: int) -> bool:
        """A store may delete days late, so retention is checked on each read. It starts once all is known."""
        if self.ended_ms is None or self.unsettled:
            return False
        return now_ms > max(self.ended_ms, self.resolved_ms or 0) + self.keep_ms


def may_be_a_proxys(rpc_error: str | None) -> bool:
    """Whatever stands before a tool reports its own timeouts and broken connections with these codes."""
    code = loads(members(rpc_error.encode())["code"]) if rpc_error else 0
    return code in (-32603, 408) or (-32020 < code <= -32000 and code != -32002) or 500 <= code <= 599


LISTED = ("feed_pk", "feed_sk", "scope_pk", "scope_sk")
FEED_SHARDS = 16
AGENT_SHARDS = 8
_CALL_ID = re.compile(r"([0-9a-f]{32})-(0|[1-9][0-9]{0,9})")


def get(store: Store, call_id: str) -> CallRecord | None:
    parts = _CALL_ID.fullmatch(call_id)
    item = store.table.get(*key(parts[1], int(parts[2]))) if parts else None
    return CallRecord.from_item(item) if item else None


def newest(store: Store, identity: str) -> CallRecord | None:
    found = store.table.query(key(identity, 0)[0], newest_first=True, limit=1).items
    return CallRecord.from_item(found[0]) if found else None


def write(
    store: Store,
    record: CallRecord,
    changes: Item,
    when: Condition,
    defaults: Item | None = None,
    add: Item | None = None,
) -> CallRecord:
    update = Update(*key(record.identity, record.generation), changes, when, defaults or {}, add or {})
    try:
        return CallRecord.from_item(store.table.update(update))
    except ConditionFailed as failed:
        if failed.item is None:
            raise Unavailable("its store", "the call's record is gone") from None
        return CallRecord.from_item(failed.item)


def keep_first(store: Store, first: CallRecord, ttl: int) -> bool:
    """Make generation 0 outlive a later one. If it went first, its identity would look unused."""
    if first.ttl is None or first.ttl >= ttl:
        return True
    when = equal("arrived_ms", first.arrived_ms) & Is("ttl", "<", ttl)
    return prolong(store, *key(first.identity, 0), ttl + 86_400, when).get("arrived_ms") == first.arrived_ms


def prolong(store: Store, pk: str, sk: str, ttl: int, when: Condition | None = None) -> Item:
    """Put off an item's deletion. Returns it as it then stands."""
    return store.try_write(Update(pk, sk, {"ttl": ttl}, when or Is("ttl", "<", ttl))).item


def key(identity: str, generation: int) -> tuple[str, str]:
    return f"call#{identity}", f"{generation:010d}"


def position(record: CallRecord) -> str:
    return f"{stamp(record.arrived_ms)}.{record.call_id}"


def listed(record: CallRecord) -> Item:
    call_id, place = record.call_id, position(record)
    return {
        "feed_pk": f"calls#{shard(call_id, FEED_SHARDS)}",
        "feed_sk": place,
        "scope_pk": f"calls#{record.whose}#{shard(call_id, AGENT_SHARDS)}",
        "scope_sk": place,
    }


def after_move(record: CallRecord) -> Item:
    if record.status == "bound":  # It is no call of its own, and is listed under the one that answered it.
        twins = {"feed_pk": None, "feed_sk": None, "scope_pk": f"twins#{record.bound_to}"}
        return twins | in_inbox(None)
    if record.status == "awaiting_approval":
        return in_inbox("approval", record.arrived_ms, record.call_id)
    return in_inbox("unknown" if record.unsettled else None, record.arrived_ms, record.call_id)
