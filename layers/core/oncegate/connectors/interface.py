"""What the engine asks of an upstream of any kind, and what it learns.

Tools and results are in MCP's shapes, whatever the upstream speaks. A connector sends a call at most once,
and says `not_executed` only where the tool cannot have run.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal, Protocol, runtime_checkable

from msgspec import Struct

from oncegate.errors import Effect, FailureKind, failure
from oncegate.wire.json import Raw


class Request(Struct, frozen=True):
    method: str  # tools/call, prompts/get, resources/read or completion/complete.
    name: str  # The upstream's own name for the tool or prompt, or the resource's URI.
    arguments: Raw  # An object, as the agent wrote it.
    caller: str  # Callers never share an upstream session.
    started_ms: int  # By the clock. Once `timeout_ms` has passed since then, nothing may be sent.
    timeout_ms: int
    max_response_bytes: int
    read: bool
    late_ms: int = 0  # How long past the deadline to listen for the answer to a request that was sent.
    round: Mapping[str, Raw] = {}  # `requestState` and `inputResponses`.
    meta: Mapping[str, Any] = {}  # Trace context, progress token, log level.
    capabilities: Mapping[str, Any] = {}  # What the agent's client can answer.
    asks_live: bool = False  # That client answers in mid-call, and knows no rounds of its own.
    headers: Mapping[str, str] = {}
    # For `x-mcp-header`: each header's name after `Mcp-Param-`, and the path of its argument.
    header_params: Mapping[str, list[str]] = {}


class Outcome(Struct, frozen=True):
    """One row of the failure table. Everything but `result` and `notifications` is redacted."""

    status: Literal["succeeded", "failed", "timed_out", "cancelled", "input_required"]
    effect: Effect
    code: str | None = None
    failure_kind: FailureKind | None = None
    detail: str = ""  # One sentence on what broke.
    result: Raw | None = None
    rpc_error: Raw | None = None
    evidence: dict[str, Any] = {}
    timeline: dict[str, int] = {}  # `sent`, `headers`, `first_event`: epoch ms.
    notifications: list[Raw] = []  # Whole JSON-RPC messages, bounded.
    declined: bool = False  # A `tool_error` which proves that nothing was done, as HTTP 400, 402 and 422 do.
    notice: str = ""  # What the agent must be told beside the outcome, such as that its session was replaced.

    @classmethod
    def failed(cls, code: str, detail: str, effect: Effect | None = None, **more: Any) -> "Outcome":
        """As the failure table has it. Where that allows two effects, it is `unknown` unless given."""
        row = failure(code)
        usual: dict[str, Any] = {"status": row.status, "effect": effect or row.effects[-1]}
        return cls(**usual, code=code, failure_kind=row.kind, detail=detail, **more)


class Listing(Struct, frozen=True):
    """Everything that an upstream offers, from every page, or why it could not be listed."""

    failure: Outcome | None = None
    revision: str = ""
    server: dict[str, Any] = {}
    capabilities: dict[str, Any] = {}
    tools: list[Raw] = []
    prompts: list[Raw] = []
    resources: list[Raw] = []
    templates: list[Raw] = []
    missing: dict[str, str] = {}  # Lists other than tools that it lacks, and why.
    set_aside: list[tuple[str, str]] = []  # Tools that it cannot offer, and why.
    instructions: str = ""  # The upstream's own, for a model that uses its tools.


class Channel:
    """What passes between the engine and a connector while a call is under way. Each method may block."""

    def cancelled(self, sent: bool) -> bool:
        """Asked about once a second, from a second in. `sent` says whether the request has left."""
        return False

    def overdue(self, outcome: Outcome) -> None:
        """The deadline has passed with this outcome, and the connector listens on for `late_ms`."""

    def notify(self, message: Raw) -> bool:
        """Pass on a progress or log notification. If it is not taken, it belongs in the outcome."""
        return False

    def ask(self, request: Raw) -> Raw | None:
        """Put an elicitation or sampling request to the client. None if it cannot answer in this call.

        Both are whole JSON-RPC messages, and the response's id is ignored. It has a thread of its own, and
        may still be waiting when the outcome is known.
        """
        return None

    def close(self) -> None:
        """The engine says that the call is over, so that no question stays open."""


class Sending(Protocol):
    """A call that is on its way. It may pass from one thread to another, and some thread must see it out."""

    def peek(self, wait_s: float) -> Outcome | None:
        """The outcome, if it comes in that time, and before anything that the channel must hear."""

    def result(self) -> Outcome:
        """Once. Serves the channel until the outcome is known, and never raises."""


class Connector(Protocol):
    """Made for one job. What lasts longer, such as a pool or a process, it keeps with `App.own`."""

    def list(self, timeout_ms: int) -> Listing:
        """Blocks, and never raises."""

    def send(self, request: Request, channel: Channel) -> Sending:
        """Send it at most once. Never raises."""


class Subscription(Struct, frozen=True):
    close: Callable[[], None]  # Blocks.
    failure: Outcome | None = None  # Why nothing will be heard.


@runtime_checkable
class Subscribable(Protocol):
    """A connector whose upstream can announce changes. Only for a host that `streams`."""

    def subscribe(
        self, caller: str, capabilities: Mapping[str, Any], uris: Collection[str], hear: Callable[[Raw], None]
    ) -> Subscription:
        """Blocks until the upstream has agreed, and never raises. `uris` may be empty.

        `caller` and `capabilities` are as in a request, and choose the same session. `hear` must not block.
        It gets each `list_changed`, and each `notifications/resources/updated` for `uris`, as a whole
        message. After a break in the connection it gets one of each, since any may have been missed.
        """
