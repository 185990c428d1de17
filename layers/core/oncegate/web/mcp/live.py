"""What passes between a client and its call while that runs, on a host that streams.

Progress and logs go down the request's own stream. A question of the upstream's goes there too in the
handshake era. From 2026-07-28 on it ends the request as `input_required`, and the next round brings
its answer. Where the two sides differ in era, this module translates.
"""

import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from msgspec.structs import replace

from oncegate.calls import admission
from oncegate.calls.model import Answer, Caller, Request
from oncegate.connectors.interface import Channel
from oncegate.web.mcp import notifications
from oncegate.web.mcp.messages import INVALID_PARAMS, Members, RpcError, part, value
from oncegate.web.mcp.request import ClientRequest
from oncegate.wire.json import Raw, dumps, members, text

Submit = Callable[[Caller, Request, Channel], Answer]

_STATE = "oncegate-question:"
_LONGEST_WAIT_S = 900  # The call's end comes first, unless its worker has failed.
_MOST_ROUNDS = 20


class _Open(dict[tuple[Any, str], "Conversation"]):
    """By who was asked, and the question's id."""


class Conversation(Channel):
    def __init__(self, rpc: ClientRequest) -> None:
        self.rpc = rpc  # The request that is waiting, or was last.
        self._events: SimpleQueue[Answer | Exception | dict[str, Any]] = SimpleQueue()
        self._waiting: dict[str, SimpleQueue[Raw | None]] = {}
        self._closed = False

    def notify(self, message: Raw) -> bool:
        for each in notifications.wanted(self.rpc, [text(message)]):
            self.rpc.send(each)
        return True

    def ask(self, request: Raw) -> Raw | None:
        return None if self._closed else self._ask(request, lambda: self._closed)

    def close(self) -> None:
        self._closed = True
        for answers in list(self._waiting.values()):
            answers.put(None)

    def call(self, submit: Submit, asked: Request) -> Answer | dict[str, Any]:
        """The call's answer, or a result that puts a question to the client."""
        if asked.capabilities in ("", "{}"):
            return submit(self.rpc.caller, asked, self)
        if self.rpc.modern:
            self._start(partial(submit, self.rpc.caller, asked, self))
            return self._next()
        answer = submit(self.rpc.caller, asked, self)
        for _ in range(_MOST_ROUNDS):
            if answer.record.status != "input_required" or (round_ := self._round(answer)) is None:
                break
            now, app = self.rpc.now_ms, self.rpc.app
            later = replace(self.rpc.caller, arrived_ms=now, wait_until_ms=admission.wait_until(app, now))
            answer = submit(later, replace(asked, round=round_), Conversation(self.rpc))
        return answer

    def resume(self, rpc: ClientRequest, question: str) -> Answer | dict[str, Any]:
        if (given := part(rpc.message.params, "inputResponses").get(question)) is None:
            raise RpcError(INVALID_PARAMS, "`inputResponses` lacks the answer that was asked for.")
        self.rpc = rpc
        self.answer(question, Raw(dumps({"jsonrpc": "2.0", "id": 0, "result": given})))
        return self._next(resumed=True)

    def answer(self, question: str, response: Raw) -> None:
        if answers := self._waiting.get(question):
            answers.put(response)

    def _ask(self, request: Raw, over: Callable[[], bool]) -> Raw | None:
        question, rpc = f"og-{secrets.token_hex(12)}", self.rpc
        fields = {name: raw for name, raw in members(request).items() if name in ("method", "params")}
        answers = self._waiting[question] = SimpleQueue()
        rpc.app.own(_Open)[rpc.who, question] = self
        try:
            if rpc.modern:
                asking = {"inputRequests": {question: fields}, "requestState": _STATE + question}
                self._events.put({"resultType": "input_required", **asking})
            elif not rpc.send(dumps({"jsonrpc": "2.0", "id": question, **fields})):
                return None
            for _ in range(_LONGEST_WAIT_S):
                with suppress(Empty):
                    return answers.get(timeout=1)
                if over():
                    break
            return None
        finally:
            del self._waiting[question], rpc.app.own(_Open)[rpc.who, question]

    def _round(self, answer: Answer) -> str | None:
        """The next round, from the client's answers. None if it does not give them all."""
        if answer.result is None:
            return None
        result, rpc, responses = members(answer.result.encode()), self.rpc, {}
        until_ms = rpc.request.arrived_ms + rpc.app.host.api_timeout_ms
        for name, request in part(result, "inputRequests").items():
            response = self._ask(request, lambda: rpc.request.gone() or rpc.now_ms > until_ms)
            if (given := members(response or b"{}").get("result")) is None:
                return None
            responses[name] = given
        state = {"requestState": result["requestState"]} if "requestState" in result else {}
        return text(dumps({**state, "inputResponses": responses}))

    def _start(self, work: Callable[[], Answer]) -> None:
        def run() -> None:
            try:
                self._events.put(work())
            except Exception as error:
                self._events.put(error)

        threading.Thread(target=copy_context().run, args=[run], daemon=True).start()  # With its span.

    def _next(self, *, resumed: bool = False) -> Answer | dict[str, Any]:
        app, caller = self.rpc.app, self.rpc.caller
        while isinstance(event := self._events.get(), Answer):
            # The wait of an earlier round's request may have ended while its question was open.
            if not resumed or event.record.ended or app.clock.now_ms() >= caller.wait_until_ms:
                self.close()  # No request is left that could take a question.
                return event
            self._start(partial(admission.follow, app, caller, event))
        if isinstance(event, Exception):
            raise event
        return event


def call(rpc: ClientRequest, submit: Submit, asked: Request) -> Answer | dict[str, Any]:
    state = value(rpc.message.params, "requestState", str) if _STATE in asked.round else None
    if not state or not state.startswith(_STATE):
        return Conversation(rpc).call(submit, asked)
    question = state.removeprefix(_STATE)
    if conversation := rpc.app.own(_Open).get((rpc.who, question)):
        return conversation.resume(rpc, question)
    over = "That question is no longer open, and the tool may have run."
    raise RpcError(INVALID_PARAMS, f"{over} Send the first request again for its outcome.")


def take_response(rpc: ClientRequest, fields: Members) -> None:
    with suppress(RpcError):
        question = value(fields, "id", str)
        if conversation := rpc.app.own(_Open).get((rpc.who, question)):
            conversation.answer(question, Raw(dumps(fields)))
