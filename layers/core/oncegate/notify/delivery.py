"""The worker's part: send a receiver what waits for it. A message is removed only once it has been taken."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

from msgspec.structs import replace

from oncegate.app import App
from oncegate.config.model import Receiver, check_url
from oncegate.connectors import credentials, guard, http
from oncegate.connectors.credentials import SecretUnavailable
from oncegate.connectors.loop import loop_of
from oncegate.notify import formats, queue
from oncegate.notify.queue import LEASE_MS, Deliver, SendTest
from oncegate.store import receivers
from oncegate.store.receivers import Message, State

_TIMEOUT_S = 10
_AT_ONCE = 16
_MOST_IN_DIGEST = 1000
_GATHERING_S = 3  # Between two posts to Slack. What comes meanwhile makes one.
_JOB_MS = 120_000  # Then the sweep starts another.
_FIRST_PAUSE_MS, _LONGEST_PAUSE_MS = 5000, 300_000
_ABOUT_THE_MESSAGE = (400, 409, 413, 422)
_WELL = {"failures": 0, "failing_ms": None, "error": None}


@dataclass(frozen=True)
class _Failure:
    why: str
    status: int = 0
    retry_after_ms: int = 0


def deliver(app: App, job: Deliver) -> None:
    app.config.require(job.config_version)
    place, began_ms = job.receiver, app.clock.now_ms()
    # Under a name of its own, since this job may be delivered twice.
    state = receivers.take(app.store, place, began_ms, began_ms + LEASE_MS, job.lease)
    while state and (
        receiver := {queue.id_of(each): each for each in app.config.current().notify}.get(place)
    ):
        now, digest = app.clock.now_ms(), receiver.format == "slack"
        limit = _MOST_IN_DIGEST if digest else 1 if state.failures else _AT_ONCE
        if now - began_ms < _JOB_MS and (due := receivers.waiting(app.store, place, limit, now)):
            state = _send(app, receiver, state, [due] if digest else [[each] for each in due])
            if state and digest:
                app.clock.sleep(_GATHERING_S)
            continue
        receivers.note(app.store, place, state.owner, free_ms=0)
        # Whoever added one a moment ago counted on us.
        more = now - began_ms < _JOB_MS and receivers.waiting(app.store, place, 1, app.clock.now_ms())
        state = receivers.take(app.store, place, now, now + LEASE_MS) if more else None


def send_test(app: App, job: SendTest) -> list[str | None]:
    app.config.require(job.config_version)

    def send(receiver: Receiver) -> str | None:
        place, now = queue.id_of(receiver), app.clock.now_ms()
        [failure] = _post(app, receiver, [[Message(f"msg_{secrets.token_hex(16)}", formats.TEST, now, {})]])
        if not failure and (state := receivers.state(app.store, place)).error:  # It has been mended.
            receivers.note(app.store, place, state.owner, free_ms=0, **_WELL)
        return failure.why if failure else None

    with ThreadPoolExecutor(20) as pool:
        return list(pool.map(send, app.config.current().notify))


def _send(app: App, receiver: Receiver, state: State, posts: list[list[Message]]) -> State | None:
    """One round. Returns the state if there may be another."""
    place, outcomes = queue.id_of(receiver), list(zip(posts, _post(app, receiver, posts), strict=True))
    now = app.clock.now_ms()
    taken = [message for post, failure in outcomes if not failure for message in post]
    app.store.each(partial(receivers.remove, app.store, place), taken)
    delivered = {"delivered_ms": now} if taken else {}
    if taken:
        app.log.count("Notifications", len(taken))
    if not (failures := [failure for _, failure in outcomes if failure]):
        until_ms = app.clock.now_ms() + LEASE_MS
        return receivers.note(app.store, place, state.owner, free_ms=until_ms, **delivered, **_WELL)
    for post, failure in outcomes:
        if failure and failure.status in _ABOUT_THE_MESSAGE and receiver.format == "webhook":
            # So that it does not keep the others waiting.
            later = replace(post[0], rejections=post[0].rejections + 1)
            receivers.add(app.store, place, later, now + _pause_ms(later.rejections + 1))
            receivers.remove(app.store, place, post[0])
    app.log.count("NotificationFailures", len(failures))
    app.log.warning("receiver failed", receiver=receiver.label, reason=failures[0].why)
    asked_ms = min(max(failure.retry_after_ms for failure in failures), _LONGEST_PAUSE_MS)
    trouble = {
        "failures": state.failures + 1,
        "failing_ms": state.failing_ms or now,
        "error": failures[0].why,
    }
    free_ms = now + max(_pause_ms(state.failures), asked_ms)
    receivers.note(app.store, place, state.owner, free_ms=free_ms, **delivered, **trouble)
    return None


def _pause_ms(failures: int) -> int:
    return min(_FIRST_PAUSE_MS << min(failures, 10), _LONGEST_PAUSE_MS)


def _post(app: App, receiver: Receiver, posts: list[list[Message]]) -> list[_Failure | None]:
    base = app.host.public_url or app.host.own_url or receivers.address(app.store)
    console = base and f"{base}/console"
    try:
        url = _url(app, receiver)
        requests = [_request(app, receiver, post, console) for post in posts]
    except SecretUnavailable as error:
        return [_Failure(str(error))] * len(posts)

    async def together() -> list[_Failure | None]:
        return await asyncio.gather(
            *(_exchange(app, url, receiver.allow_private, *each) for each in requests)
        )

    return loop_of(app).run(together())


def _url(app: App, receiver: Receiver) -> str:
    if isinstance(receiver.url, str):
        return receiver.url
    try:
        return check_url(credentials.secret(app, receiver.url))
    except ValueError:
        raise SecretUnavailable(f"The secret {receiver.url.secret} is not an http or https URL.") from None


def _request(app: App, receiver: Receiver, post: list[Message], console: str) -> tuple[dict[str, str], bytes]:
    headers = {"content-type": "application/json"}
    if receiver.format == "slack":
        return headers, formats.slack(post, console)
    body, now_s = formats.webhook(post[0], console), app.clock.now_ms() // 1000
    headers |= {"webhook-id": post[0].id, "webhook-timestamp": str(now_s)}
    if reference := receiver.signing_secret:
        from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook

        try:
            signer = Webhook(credentials.secret(app, reference))
        except (ValueError, EmptyWebhookSecretError):
            raise SecretUnavailable(f"The secret {reference.secret} is not `whsec_` and base64.") from None
        headers["webhook-signature"] = signer.sign(
            post[0].id, datetime.fromtimestamp(now_s, UTC), body.decode()
        )
    return headers, body


async def _exchange(
    app: App, url: str, private: bool, headers: dict[str, str], body: bytes
) -> _Failure | None:
    """Nothing that the receiver says is quoted, since it may repeat the URL."""
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            response = await http.start(app, http.Request("POST", url, headers, body), allow_private=private)
    except TimeoutError:
        return _Failure(f"It gave no answer within {_TIMEOUT_S} s.")
    except (*http.FAILURES, ValueError) as error:
        said = str(error) if isinstance(error, OSError | guard.AddressRefused) else ""
        return _Failure(
            f"It could not be reached: {app.redactor.excerpt(said or type(error).__name__, 200)}."
        )
    with closing(response):
        await response.drain()
    if 200 <= response.status < 300:
        return None
    wait = response.headers.get("retry-after", "")[:6]
    return _Failure(
        f"It answered HTTP {response.status}.", response.status, int(wait) * 1000 if wait.isdecimal() else 0
    )
