"""Asking an upstream, by one of its reads, what became of a write."""

import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from oncegate.app import App
from oncegate.calls import identity, payloads
from oncegate.catalog import view
from oncegate.config import expressions
from oncegate.config.expressions import Unevaluable
from oncegate.config.model import Config, Verify
from oncegate.connectors.interface import Channel, Request
from oncegate.errors import Refusal
from oncegate.host import iso
from oncegate.store.calls import CallRecord
from oncegate.wire.json import Malformed, Raw, dumps

_LONGEST_MS = 30_000
_LARGEST_BYTES = 1_000_000  # It bounds what an expression can cost.
_SHOWN_BYTES = 1000
# Members, by their letters alone, with which an answer says that it is a page, or that the search failed.
_SHORT_IF_SET = re.compile(
    r"(has|is)?(more|truncated|partial|incomplete|timedout)(results|items|data|pages)?|errors?|lastevaluatedkey"
    r"|(has|odata)?(next|continuation)(page|records)?(cursor|token|link|url|uri|offset|marker)?|cursor"
)
_SHORT_IF_FALSE = re.compile(r"ok|success|done|islast(page)?")
_TOTAL = re.compile(r"(odata)?count|total(count|results|items|size|records|elements)?")


@dataclass(frozen=True)
class Finding:
    says: Literal["ran", "not_run"] | None
    words: str
    read: dict[str, Any] | None = None  # What was asked and answered, redacted.


def ask(app: App, config: Config, record: CallRecord, verify: Verify) -> Finding:
    try:
        return _ask(app, config, record, verify)
    except (Unevaluable, Malformed, TypeError) as error:
        why = error if isinstance(error, Unevaluable) else "its values are not JSON"
        return Finding(None, f"An expression of `verify` cannot be evaluated: {why}.")
    except Refusal as refusal:
        return Finding(None, refusal.message)


def _ask(app: App, config: Config, record: CallRecord, verify: Verify) -> Finding:
    target = view.stored_tool(app, config, record.upstream, verify.tool, record.user)
    if target is None or not target.read:  # Asked again and again, a write would be the worst duplicate.
        return Finding(None, f"`{verify.tool}` is not a read of {record.upstream}, so it was not called.")
    if view.withheld(app, config, target):  # Its answer may no longer mean what the expressions take it for.
        return Finding(None, f"`{verify.tool}` has changed and waits to be accepted, so it was not called.")
    variables = {
        "args": expressions.parsed(payloads.arguments_of(app, record)),
        "call": _call(config, record),
    }
    arguments = dumps(
        {name: expressions.evaluate(each, variables) for name, each in verify.arguments.items()}
    )
    policy, began_ms = config.policy(record.upstream, verify.tool), app.clock.now_ms()
    request = Request(
        method="tools/call",
        name=verify.tool,
        arguments=Raw(arguments),
        caller=record.caller,
        started_ms=began_ms,
        timeout_ms=min(policy.timeout_ms, _LONGEST_MS),
        max_response_bytes=min(policy.max_response_bytes, _LARGEST_BYTES),
        read=True,
        header_params=target.header_params,
    )
    outcome = app.connector(config, record.upstream, record.user).send(request, Channel()).result()
    if outcome.status != "succeeded" or outcome.result is None:
        return Finding(None, f"The read `{verify.tool}` failed: {outcome.detail or outcome.status}")
    answer = expressions.parsed(outcome.result)
    variables["result"] = _value(answer)
    ran = expressions.holds(verify.ran, variables)
    not_run = verify.not_run is not None and expressions.holds(verify.not_run, variables)
    shown = {"arguments": arguments, "result": dumps(expressions.as_written(variables["result"]))}
    read = {"tool": verify.tool, "at": iso(began_ms)} | {
        name: app.redactor.summary(data, _SHOWN_BYTES) for name, data in shown.items()
    }
    if ran and not_run:
        return Finding(None, f"Both `ran` and `not_run` hold for what `{verify.tool}` answered.", read)
    if ran:
        return Finding("ran", f"`{verify.tool}` shows that it ran.", read)
    unseen = f"`{verify.tool}` shows no sign of it"
    status = (outcome.evidence.get("response") or {}).get("status")
    if not_run and config.upstreams[record.upstream].openapi and status in (202, 206):
        return Finding(None, f"{unseen}, but its answer may not be whole: it is HTTP {status}.", read)
    if not_run and (sign := _shortfall(answer, variables["result"], verify.not_run or "")):
        return Finding(None, f"{unseen}, but its answer may not be whole: {sign}.", read)
    return Finding("not_run" if not_run else None, f"{unseen}.", read)


def _shortfall(answer: dict[str, Any], result: Any, not_run: str) -> str:
    """Why the write may be in a part that was not read. A member that `not_run` names is its to judge."""
    if answer.get("structuredContent") is None and len(answer["content"]) > 1:
        return "it has more blocks than the first, such as a link to the next page"
    members = list(result.items()) if isinstance(result, dict) else []
    for _, value in members:  # It grows as it is read. What is in a list is an item's own.
        members += value.items() if isinstance(value, dict) else ()
    listed = max((len(value) for _, value in members if isinstance(value, list)), default=None)
    named = set(re.findall(r"[\w@-]+", not_run))
    for name, value in members:
        letters = re.sub("[^a-z]", "", name.lower())
        if (
            (value and _SHORT_IF_SET.fullmatch(letters))
            or (value is False and _SHORT_IF_FALSE.fullmatch(letters))
            or (type(value) is int and listed is not None and value > listed and _TOTAL.fullmatch(letters))
        ) and not named.issuperset(name.split(".")):
            return f"see its `{name[:40]}`"
    return ""


def _call(config: Config, record: CallRecord) -> dict[str, Any]:
    sent_ms = record.timeline.get("sent") or record.claimed_ms or record.arrived_ms
    facts = {
        "id": record.call_id,
        "sent_at": datetime.fromtimestamp(sent_ms / 1000, UTC),
        "sent_at_unix": sent_ms // 1000,
    }
    # A key that was never sent is found nowhere, which would pass for "it did not run".
    keyed = identity.still_keyed(config, record)
    return facts | ({"idempotency_key": identity.upstream_key(record)} if keyed else {})


def _value(result: dict[str, Any]) -> Any:
    if result.get("structuredContent") is not None:
        return result["structuredContent"]
    content = result.get("content")
    for block in content if isinstance(content, list) else []:
        if isinstance(block, dict) and isinstance(block.get("text"), str):
            with suppress(Malformed):
                return expressions.parsed(block["text"])
            return block["text"]
    raise Unevaluable("the read gave neither structured content nor text")
