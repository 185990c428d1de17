"""The invoker's half of a login, an operator's or a user's: an authorization code grant with PKCE.

The verifier and the tokens never leave the invoker. The browser only carries the code.
"""

import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import urlencode

from authlib.oauth2.rfc7636 import create_s256_code_challenge

from oncegate.app import App
from oncegate.config.model import Upstream
from oncegate.connectors.loop import loop_of
from oncegate.connectors.oauth import sealed
from oncegate.connectors.oauth.discovery import Discovery, discover
from oncegate.connectors.oauth.issuer import (
    OAuthFailed,
    ask,
    checked_url,
    place_of,
    post,
    refusal,
    request_tokens,
    resource_advice,
    settings,
)
from oncegate.connectors.oauth.jobs import BeginLogin, CheckLogins, FinishLogin, RevokeGrant
from oncegate.connectors.oauth.tokens import forget
from oncegate.errors import Problem
from oncegate.store import logins
from oncegate.store import tokens as store
from oncegate.store.tokens import Client, Login, Tokens
from oncegate.wire.json import dumps

_LOGIN_MS = 600_000

StepT = TypeVar("StepT", BeginLogin, FinishLogin)


def begin(app: App, job: BeginLogin) -> dict[str, Any]:
    return _step(app, job, _begin)


def finish(app: App, job: FinishLogin) -> dict[str, Any]:
    return _step(app, job, _finish)


def check(app: App, job: CheckLogins) -> dict[str, Any]:
    app.config.require(job.config_version)
    current = [each for each in logins.grants(app.store, job.user.id) if _still_for(app, each)]
    return {"usable": [each.upstream for each in current if _opened(app, each)]}


def revoke(app: App, job: RevokeGrant) -> dict[str, Any]:
    """The gateway forgets the tokens first. Then it tells their issuer, if that can be told."""
    revoked: list[tuple[logins.Granted, Tokens]] = []
    # A login or a renewal that finishes meanwhile stays listed, and is revoked in the next round.
    while granted := logins.grant(app.store, job.grant_id):
        revision = store.read(app.store, granted.place).revision
        if held := _opened(app, granted):
            revoked.append((granted, held))
        # With no revision there are no tokens: an earlier try has erased them.
        if not revision or store.erase(app.store, granted.place, app.clock.now_ms(), revision):
            logins.remove_grant(app.store, granted)
        forget(app, granted.place)
    told = [_tell_issuer(app, *each) for each in revoked]
    return {"issuer_told": bool(told) and all(told)}


def _opened(app: App, granted: logins.Granted) -> Tokens | None:
    with suppress(OAuthFailed):  # There is no key.
        return sealed.read(app, granted.place).tokens
    return None


def _tell_issuer(app: App, granted: logins.Granted, held: Tokens) -> bool:
    # Under another configuration, the client's secret may be another issuer's.
    if upstream := _still_for(app, granted):
        with suppress(OAuthFailed):
            url = checked_url(app, upstream, held.client.revocation_url, "revocation endpoint")
            form = {"token": held.refresh or held.access}
            reply, _ = loop_of(app).run(post(app, upstream, held.client, url, form))
            return reply.status == 200
    return False


def _still_for(app: App, granted: logins.Granted) -> Upstream | None:
    """The grant's upstream, unless the configuration has since made it another."""
    config, name = app.config.current(), granted.upstream
    upstream = config.upstream_for(name, granted.user) if name in config.upstreams else None
    return upstream if upstream and upstream.per_user and place_of(name, upstream) == granted.place else None


def _step(app: App, job: StepT, work: Callable[[App, StepT, Upstream], dict[str, Any]]) -> dict[str, Any]:
    try:
        app.config.require(job.config_version)
        config = app.config.current()
        upstream = config.upstream_for(job.upstream, job.user) if job.upstream in config.upstreams else None
        if upstream is None or upstream.oauth is None or upstream.per_user != bool(job.user):
            raise OAuthFailed("The configuration changed during the login. Start again.")
        forget(app, place_of(job.upstream, upstream))
        return work(app, job, upstream)
    except (OAuthFailed, Problem) as failure:
        return {"failed": app.redactor.excerpt(str(failure), 500)}


def _begin(app: App, job: BeginLogin, upstream: Upstream) -> dict[str, Any]:
    oauth, place = settings(upstream), place_of(job.upstream, upstream)
    earlier = first = store.read(app.store, place).tokens
    more_scopes = job.scopes
    if upstream.per_user:
        sealed.key(app)  # Before the person grants tokens that could be neither kept nor revoked.
        granted = logins.grant(app.store, logins.grant_id(upstream.user_id, job.upstream))
        more_scopes = granted.lacking if granted and granted.place == place and not oauth.scopes else []
        # The client is the same for every user, so the issuer that first accepted it is remembered once.
        first = store.read(app.store, _client_place(place)).tokens
    found = loop_of(app).run(discover(app, upstream, first))
    methods = found.offers("code_challenge_methods_supported")
    if methods and "S256" not in methods:
        raise OAuthFailed("The authorization server does not offer PKCE with S256, which MCP requires.")
    # Cognito and Entra check PKCE without saying so. An operator who registered a client knows the issuer.
    if not methods and not oauth.client_id:
        raise OAuthFailed(
            "The authorization server does not say that it offers PKCE, which MCP requires. If it does, "
            f"register a client there with the redirect URI {job.redirect_uri}, and set `oauth.client_id`."
        )
    endpoint = checked_url(
        app, upstream, found.metadata.get("authorization_endpoint"), "authorization endpoint"
    )
    offline = ["offline_access"] if "offline_access" in found.offers("scopes_supported") else []
    adding = more_scopes and earlier and earlier.client.issuer == found.metadata["issuer"]
    held = earlier.client.scope.split() if earlier and adding else []
    scopes = [*(oauth.scopes or found.scopes), *held, *more_scopes, *offline]
    client = found.client(app, upstream, oauth.client_id or "", scopes)
    if not oauth.client_id:
        client = _registered(app, upstream, found, client, job.redirect_uri)
    state, verifier = job.state or secrets.token_urlsafe(24), secrets.token_urlsafe(48)
    promised = found.metadata.get("authorization_response_iss_parameter_supported") is True
    login = Login(place, client, verifier, job.redirect_uri, promised, app.clock.now_ms() + _LOGIN_MS)
    store.begin_login(app.store, state, login)
    query = {
        "response_type": "code",
        "client_id": client.client_id,
        "redirect_uri": job.redirect_uri,
        "state": state,
        "code_challenge": create_s256_code_challenge(verifier),
        "code_challenge_method": "S256",
        **client.target(),
    } | ({"scope": client.scope} if client.scope else {})
    if offline and upstream.per_user:  # OpenID Connect gives `offline_access` only with this.
        query["prompt"] = "consent"
    url = f"{endpoint}{'&' if '?' in endpoint else '?'}{urlencode(query)}"
    return {"authorization_url": url, "state": state, "issuer": client.issuer}


def _registered(app: App, upstream: Upstream, found: Discovery, client: Client, redirect_uri: str) -> Client:
    if "registration_endpoint" not in found.metadata:
        raise OAuthFailed(
            f"{client.issuer} does not register clients by itself. Register one there with the redirect URI "
            f"{redirect_uri}, and set `oauth.client_id`."
            + ("" if upstream.per_user else " Then log in with that port as --port.")
        )
    url = checked_url(app, upstream, found.metadata["registration_endpoint"], "registration endpoint")
    methods = found.offers("token_endpoint_auth_methods_supported")
    description = {
        "client_name": "Oncegate",
        "application_type": "web" if redirect_uri.startswith("https:") else "native",
        "redirect_uris": [redirect_uri],
        "grant_types": ["authorization_code", "refresh_token"],
        "response_types": ["code"],
        "token_endpoint_auth_method": "none" if "none" in methods else client.auth_method,
    } | ({"scope": client.scope} if client.scope else {})
    headers = {"Content-Type": "application/json"}
    reply, document = loop_of(app).run(ask(app, upstream, url, dumps(description), headers))
    if reply.status not in (200, 201) or not isinstance(document.get("client_id"), str):
        raise refusal(app, "to register a client", reply.status, document)
    method = str(document.get("token_endpoint_auth_method", description["token_endpoint_auth_method"]))
    secret = document.get("client_secret") if method != "none" else None
    return replace(
        client,
        client_id=document["client_id"],
        auth_method=method,
        registered_secret=str(secret) if secret else None,
    )


def _finish(app: App, job: FinishLogin, upstream: Upstream) -> dict[str, Any]:
    response, place = job.response, place_of(job.upstream, upstream)
    login = store.take_login(app.store, response["state"])
    if login is None or login.expires_ms <= app.clock.now_ms() or login.place != place:
        raise OAuthFailed("That login has expired, was already used, or is not this upstream's. Start again.")
    # RFC 9207. An answer from another issuer is not acted on, and its error is not shown either.
    if (login.iss_promised or "iss" in response) and response.get("iss") != login.client.issuer:
        raise OAuthFailed(
            f"The browser's answer does not come from {login.client.issuer}, so it was not used."
        )
    if "error" in response or not response.get("code"):
        said = f"{response.get('error', 'no code')} {response.get('error_description', '')}".strip()
        said = app.redactor.excerpt(said, 300)
        raise OAuthFailed(f"The authorization server did not grant access: {said}{resource_advice(said)}")
    form = {
        "grant_type": "authorization_code",
        "code": response["code"],
        "code_verifier": login.verifier,
        "redirect_uri": login.redirect_uri,
    }
    tokens = loop_of(app).run(request_tokens(app, upstream, login.client, form))
    if job.user:
        granted = logins.Granted(job.user, job.upstream, place, tokens.client.scope, app.clock.now_ms())
        store.save_listed(app.store, sealed.seal(app, place, tokens), granted)
        bare = Tokens(replace(tokens.client, registered_secret=None), "", None, 0, 0)
        store.save(app.store, _client_place(place), bare, granted.granted_ms, replacing=None)
    else:
        sealed.save(app, place, tokens, replacing=None)
    forget(app, place)
    return {"issuer": login.client.issuer, "scope": login.client.scope, "renewable": bool(tokens.refresh)}


def _client_place(place: str) -> str:
    return f"{place.partition('@')[0]}#client"
