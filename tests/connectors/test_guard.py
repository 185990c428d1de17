"""The address guard and TLS. Names come from a fake resolver, and only a test's own port is ever dialled."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from types import SimpleNamespace

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from oncegate.connectors import guard
from oncegate.connectors.loop import loop_of
from oncegate.connectors.oauth import issuer
from tests.support.connecting import Connected
from tests.support.scripted import DONE, result, row

UNREACHABLE = ("failed", "upstream_unreachable", "transport_failure", "not_executed")
PUBLIC, ALSO_PUBLIC = "100.200.1.1", "2a00::1"
NOT_PUBLIC = [
    "0.0.0.0",
    "10.1.2.3",
    "100.64.0.1",
    "127.0.0.1",
    "127.9.9.9",
    "169.254.1.1",
    "172.16.0.1",
    "192.0.0.9",
    "192.0.2.1",
    "192.168.1.1",
    "198.18.0.1",
    "224.0.0.1",
    "240.0.0.1",
    "255.255.255.255",
    "::",
    "::1",
    "::10.1.2.3",
    "::ffff:10.1.2.3",
    "64:ff9b::10.1.2.3",
    "64:ff9b:1::1",
    "2001::1",
    "2001:db8::1",
    "2002:a01:203::1",
    "fc00::1",
    "fe80::1",
    "fec0::1",
    "ff0e::1",
]


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """For crm.test, with its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=crm.test")
    day = timedelta(days=1)
    signed = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("crm.test")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, path = serialization.Encoding.PEM, tmp_path_factory.mktemp("tls") / "crm.pem"
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


@pytest.fixture
def network(instance, certificate, monkeypatch):
    """Whatever address is dialled, the connection goes to this test's server on loopback."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    gateway, connect = instance(local=False), guard.dial

    async def resolve(host, port):
        state.lookups.append(host)
        return [ip_address(address) for address in state.answers]

    async def dial(address, port):
        state.dialled.append(str(address))
        if str(address) in state.down:
            raise OSError("unreachable")
        return await connect(ip_address("127.0.0.1"), (plain if port == 80 else server).port)

    def call(url="https://crm.test/mcp", allow_private=False):
        return server.call(upstream=server.upstream(url=url, allow_private=allow_private))

    with Connected(gateway, tls=context) as server, Connected(gateway) as plain:
        state = SimpleNamespace(answers=[PUBLIC], lookups=[], dialled=[], down=[])
        state.server, state.call = server, call
        monkeypatch.setattr(guard, "resolve", resolve)
        monkeypatch.setattr(guard, "dial", dial)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        yield state


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_a_private_or_reserved_answer_is_refused_even_beside_a_public_one(network, address):
    network.answers = [PUBLIC, address]
    outcome = network.call()
    assert (row(outcome), network.dialled, "allow_private" in outcome.detail) == (UNREACHABLE, [], True)


@pytest.mark.parametrize("address", [PUBLIC, ALSO_PUBLIC, "64:ff9b::64c8:101"])
def test_each_connection_resolves_once_and_goes_to_the_checked_address_under_its_name(network, address):
    network.answers = [address]
    assert result(network.call()) == DONE
    assert (set(network.dialled), len(network.dialled)) == ({address}, len(network.lookups))
    assert network.server.seen()[0].headers["host"] == "crm.test"


def test_a_name_that_turns_private_is_refused_at_the_next_connection(network):
    network.server.on["tools/call"] = lambda t: t.answer(connection="close")
    assert result(network.call()) == DONE
    network.answers = ["10.1.2.3"]
    assert (row(network.call()), set(network.dialled)) == (UNREACHABLE, {PUBLIC})


def test_the_next_address_is_tried_when_one_is_down(network):
    network.answers, network.down = [ALSO_PUBLIC, PUBLIC], [ALSO_PUBLIC]
    assert (result(network.call()), network.dialled[:2]) == (DONE, network.answers)


def test_a_connection_that_one_upstream_may_use_is_not_lent_to_another(network):
    network.answers = ["10.1.2.3"]
    assert result(network.call(allow_private=True)) == DONE
    assert row(network.call()) == UNREACHABLE


def test_plain_http_needs_leave_and_local_mode_gives_it_only_for_loopback(network, instance):
    def allowed(address, local, allow_private=False):
        network.answers, network.server.app = [address], instance(local=local)
        return network.call("http://crm.test/mcp", allow_private).status == "succeeded"

    assert allowed("127.0.0.1", local=True) and allowed(PUBLIC, local=False, allow_private=True)
    assert not any([allowed(PUBLIC, True), allowed("10.1.2.3", True), allowed("127.0.0.1", False)])


def test_a_certificate_for_another_name_is_refused_though_its_address_has_a_pooled_connection(network):
    assert result(network.call()) == DONE
    outcome = network.call("https://bank.test/mcp")
    assert (row(outcome), len(network.server.seen())) == (UNREACHABLE, 1)
    assert "not valid for 'bank.test'" in outcome.detail


def test_a_certificate_from_an_unknown_issuer_is_refused(network, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    outcome = network.call()
    assert (row(outcome), network.server.turns) == (UNREACHABLE, [])
    assert "certificate verify failed" in outcome.detail


def test_requests_to_an_issuer_pass_the_same_guard(network):
    network.answers = ["10.1.2.3"]
    app = network.server.app
    with pytest.raises(issuer.OAuthFailed, match="allow_private"):
        loop_of(app).run(
            issuer.ask(app, network.server.upstream(allow_private=False), "https://crm.test/token")
        )
    assert network.dialled == []
