"""Discovery, logins and renewals, in this process, against the table and a strict issuer."""

import asyncio
from dataclasses import replace
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oncegate.config.model import Upstream
from oncegate.connectors.loop import loop_of
from oncegate.connectors.oauth import login
from oncegate.connectors.oauth import tokens as oauth
from oncegate.connectors.oauth.discovery import challenge_parameters, covers
from oncegate.connectors.oauth.issuer import place_of
from oncegate.connectors.oauth.jobs import BeginLogin, FinishLogin
from oncegate.errors import Unavailable
from oncegate.store import configs
from oncegate.store import tokens as token_store
from oncegate.wire.json import dumps
from tests.support.issuer import CLIENT_ID, CLIENT_SECRET, Issuer

MACHINE = {
    "grant": "client_credentials",
    "client_id": CLIENT_ID,
    "client_secret": {"secret": "env:CRM_SECRET"},
}


@pytest.fixture
def issuer(gateway, monkeypatch):
    """It also carries the gateway that asks it."""
    monkeypatch.setenv("CRM_SECRET", CLIENT_SECRET)
    with Issuer() as running:
        running.app = gateway
        yield running


@pytest.fixture
def advance(gateway):
    return gateway.clock.advance


def configure(issuer, **section):
    app, document = issuer.app, {"url": issuer.mcp_url, "oauth": section or {"grant": "refresh_token"}}
    version = app.config.reload().version + 1
    configs.write(app.store, dumps({"upstreams": {"crm": document}}), version, "tester", app.clock.now_ms())
    return app.config.reload().config.upstreams["crm"]


def token(issuer, upstream):
    return loop_of(issuer.app).run(oauth.token(issuer.app, "crm", upstream))


def failure(issuer, upstream):
    with pytest.raises(oauth.OAuthFailed) as caught:
        token(issuer, upstream)
    return caught.value.detail


def begin(issuer, *scopes):
    job = BeginLogin(0, "crm", "http://127.0.0.1:8765/callback", list(scopes))
    return login.begin(issuer.app, job)


def finish(issuer, response):
    return login.finish(issuer.app, FinishLogin(0, "crm", response))


def browse(issuer, *scopes):
    """What the browser would bring back. The redirect itself is not followed."""
    location = httpx.get(begin(issuer, *scopes)["authorization_url"], trust_env=False).headers["location"]
    return dict(parse_qsl(urlsplit(location).query))


@pytest.fixture
def logged_in(issuer):
    upstream = configure(issuer)
    assert finish(issuer, browse(issuer)) == {"issuer": issuer.url, "scope": "crm", "renewable": True}
    return upstream


@pytest.mark.parametrize("method", ["client_secret_basic", "client_secret_post"])
def test_client_credentials_are_exchanged_once_at_the_discovered_issuer(issuer, instance, method):
    issuer.metadata["token_endpoint_auth_methods_supported"] = [method]
    upstream = configure(issuer, **MACHINE)
    first = token(issuer, upstream)
    issuer.app = instance(of=issuer.app)
    assert {first, token(issuer, upstream)} == issuer.access_tokens
    [form] = issuer.token_requests
    assert form["scope"] == "crm"
    assert ("client_secret" in form) == (method == "client_secret_post")


def test_a_configured_token_url_needs_no_discovery(issuer):
    upstream = configure(issuer, **MACHINE, token_url=f"{issuer.url}/token", scopes=["a", "b"])
    assert token(issuer, upstream) in issuer.access_tokens
    assert issuer.paths == ["/token"]
    assert issuer.token_requests[0]["scope"] == "a b"


def test_an_issuers_refusal_is_reported_without_the_secret_that_it_repeats(issuer):
    issuer.clients[CLIENT_ID] = "another"
    upstream = configure(issuer, **MACHINE)
    assert "invalid_client: got [redacted] in Basic [redacted]" in failure(issuer, upstream)


def test_a_rotated_client_secret_is_read_again_after_one_refusal(issuer, advance, monkeypatch):
    upstream = configure(issuer, **MACHINE)
    issuer.lifetime_s = 100  # Less than the time for which a secret is kept.
    token(issuer, upstream)
    issuer.clients[CLIENT_ID] = "rotated"
    monkeypatch.setenv("CRM_SECRET", "rotated")
    advance(100)
    assert "invalid_client" in failure(issuer, upstream)
    advance(2)
    assert token(issuer, upstream) in issuer.access_tokens


def test_no_token_is_asked_for_when_the_upstream_describes_another_service(issuer):
    issuer.resource_metadata["resource"] = f"{issuer.url}/payroll"
    assert "describes" in failure(issuer, configure(issuer, **MACHINE))
    assert not issuer.token_requests


def test_a_client_secret_does_not_follow_the_upstream_to_a_new_issuer(issuer, advance):
    upstream = configure(issuer, **MACHINE)
    token(issuer, upstream)
    advance(3600)
    with Issuer() as other:
        issuer.resource_metadata["authorization_servers"] = [other.url]
        assert "oauth.token_url" in failure(issuer, upstream)
        assert not other.token_requests


def test_a_token_is_renewed_in_its_last_minute_with_the_newest_refresh_token(issuer, logged_in, advance):
    seen = [token(issuer, logged_in)]
    for seconds in (3400, 145, 3545):
        advance(seconds)
        seen.append(token(issuer, logged_in))
    assert seen[0] == seen[1] != seen[2] != seen[3]
    assert len(issuer.grants("refresh_token")) == 2
    assert not issuer.revoked_for_reuse


def test_a_valid_token_outlasts_an_outage_of_the_issuer(issuer, logged_in, advance):
    first = token(issuer, logged_in)
    issuer.down = True
    advance(3545)
    assert token(issuer, logged_in) == first
    advance(60)
    assert "HTTP 503" in failure(issuer, logged_in)
    issuer.down = False
    advance(2)
    assert token(issuer, logged_in) in issuer.access_tokens - {first}


def test_a_revoked_grant_names_the_remedy_and_a_new_login_works_at_once(issuer, logged_in, advance):
    issuer.token_error = "invalid_grant"
    advance(3600)
    for _ in range(3):
        detail = failure(issuer, logged_in)
        assert "`oncegate login crm` again" in detail
        assert not any(secret in detail for secret in issuer.issued)
    assert len(issuer.grants("refresh_token")) == 1
    issuer.token_error = None
    finish(issuer, browse(issuer))
    assert token(issuer, logged_in) in issuer.access_tokens


def test_many_401s_for_one_token_make_one_refresh(issuer, logged_in):
    rejected = token(issuer, logged_in)

    async def together():
        await asyncio.gather(*(oauth.obtain(issuer.app, "crm", logged_in, rejected) for _ in range(5)))

    loop_of(issuer.app).run(together())
    loop_of(issuer.app).run(oauth.obtain(issuer.app, "crm", logged_in, rejected))
    assert len(issuer.grants("refresh_token")) == 1
    assert token(issuer, logged_in) in issuer.access_tokens - {rejected}


def test_a_dead_instances_lease_runs_out_and_its_late_writes_erase_nothing(issuer, logged_in, advance):
    place = place_of("crm", logged_in)
    old = token_store.read(issuer.app.store, place).tokens
    assert token_store.lease(
        issuer.app.store,
        place,
        old.revision,
        "late",
        issuer.app.clock.now_ms(),
        issuer.app.clock.now_ms() + 40_000,
    )
    advance(3600)
    winner = token(issuer, logged_in)
    token_store.give_up(issuer.app.store, place, "late", "it failed", issuer.app.clock.now_ms() + 10**9)
    assert not token_store.save(
        issuer.app.store,
        place,
        replace(old, revision="late"),
        issuer.app.clock.now_ms(),
        replacing=old.revision,
    )
    grant = token_store.read(issuer.app.store, place)
    assert (grant.tokens.access, grant.fault) == (winner, "")
    assert grant.tokens.refresh in issuer.refresh_tokens


def test_rotated_tokens_that_could_not_be_saved_are_saved_by_the_next_call(
    issuer, logged_in, advance, monkeypatch
):
    def fail(*_, **__):
        raise Unavailable("DynamoDB", "Throttled")

    advance(3600)
    with monkeypatch.context() as patch:
        patch.setattr(token_store, "save", fail)
        assert "DynamoDB" in failure(issuer, logged_in)
    assert token(issuer, logged_in) in issuer.access_tokens
    assert len(issuer.grants("refresh_token")) == 1


def test_tokens_do_not_follow_an_upstream_to_another_address(issuer, logged_in):
    moved = Upstream.model_validate({"url": f"{issuer.url}/other", "oauth": {"grant": "refresh_token"}})
    assert "Nobody has logged in" in failure(issuer, moved)


def test_a_configured_client_uses_pkce_with_an_issuer_that_does_not_advertise_it(issuer):
    del issuer.metadata["code_challenge_methods_supported"]
    upstream = configure(issuer, **MACHINE | {"grant": "refresh_token"})
    finish(issuer, browse(issuer))
    assert token(issuer, upstream) in issuer.access_tokens


@pytest.mark.parametrize("grant", ["client_credentials", "refresh_token"])
def test_an_audience_can_take_the_place_of_the_resource(issuer, advance, grant):
    issuer.target = {"audience": "crm-api"}
    assert "`oauth.send_resource: false`" in failure(issuer, configure(issuer, **MACHINE))
    upstream = configure(issuer, **MACHINE | {"grant": grant}, audience="crm-api", send_resource=False)
    if grant == "refresh_token":
        asked = dict(parse_qsl(urlsplit(begin(issuer)["authorization_url"]).query))
        assert (asked["audience"], asked.get("resource")) == ("crm-api", None)
        finish(issuer, browse(issuer))
        advance(3600)
    assert token(issuer, upstream) in issuer.access_tokens


def test_a_scope_is_added_to_those_held_and_a_plain_login_starts_again(issuer, logged_in):
    granted = [finish(issuer, browse(issuer, *scopes))["scope"] for scopes in (["a"], ["b"], [])]
    assert granted == ["crm a", "crm a b", "crm"]


def test_an_issuer_is_discovered_from_behind_api_gateway(issuer):
    issuer.challenge_header = "x-amzn-Remapped-WWW-Authenticate"
    assert token(issuer, configure(issuer, **MACHINE)) in issuer.access_tokens
    assert "/resource" in issuer.paths


def test_a_login_with_a_configured_client_registers_none(issuer):
    upstream = configure(issuer, **MACHINE | {"grant": "refresh_token"})
    finish(issuer, browse(issuer))
    assert token(issuer, upstream) in issuer.access_tokens
    assert "/register" not in issuer.paths


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"iss": "https://other.example"}, "does not come from"),
        ({"iss": None}, "does not come from"),
        ({"state": "another"}, "Start again"),
        ({"code": None, "error": "access_denied"}, "access_denied"),
    ],
)
def test_a_wrong_answer_from_the_browser_buys_no_token(issuer, changes, reason):
    configure(issuer)
    issuer.callback_changes = changes
    assert reason in finish(issuer, browse(issuer))["failed"]
    assert not issuer.token_requests


def test_a_login_is_finished_once_and_within_ten_minutes(issuer, advance):
    configure(issuer)
    first, second = browse(issuer), browse(issuer)
    assert "failed" not in finish(issuer, first)
    assert "failed" in finish(issuer, first)
    advance(600)
    assert "failed" in finish(issuer, second)
    assert len(issuer.token_requests) == 1


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("code_challenge_methods_supported", ["plain"], "PKCE"),
        ("code_challenge_methods_supported", None, "PKCE"),
        ("authorization_endpoint", "file:///page", "not an http or https URL"),
        ("issuer", "https://other.example", "another issuer"),
        ("registration_endpoint", None, "set `oauth.client_id`"),
    ],
)
def test_a_login_does_not_begin_with_an_unfit_issuer(issuer, key, value, reason):
    configure(issuer)
    issuer.metadata = {name: item for name, item in (issuer.metadata | {key: value}).items() if item}
    assert reason in begin(issuer)["failed"]


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(["error", "scope", "realm"]), st.text('ab ,="\\scope', max_size=20)))
def test_a_challenges_quoted_values_are_read_back_whatever_they_hold(fields):
    quoted = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in fields.items()}
    header = "Bearer " + ", ".join(f'{name.title()}="{value}"' for name, value in quoted.items())
    assert challenge_parameters(header) == fields


def test_a_resource_covers_whole_segments_of_its_own_origin():
    address = "https://crm.example/api/mcp"
    assert all(covers(resource, address) for resource in (address, "https://CRM.example:443/", f"{address}/"))
    assert not any(covers(resource, address) for resource in ("https://crm.example/ap", "https://crm.ex"))
