"""`oncegate serve`, as a process."""

import datetime
import ipaddress
import itertools
import json
import os
import resource
import shutil
import signal
import socket
import stat
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from oncegate.config.model import Config
from oncegate.errors import Refusal
from oncegate.hosts.errors import StartError
from oncegate.hosts.server import folder, setup
from oncegate.hosts.server.server import Server
from tests.support.gateway import Client, agent, eventually, operator, row
from tests.support.hosts import Served
from tests.support.programs import paste, run, serving
from tests.support.terminal import PROGRAM, move_in, on_terminal, oncegate
from tests.support.upstream import said

FILE = Path("oncegate.yaml")


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    move_in(tmp_path, monkeypatch)
    return folder.of_project(tmp_path)


@pytest.fixture
def config(upstream):
    document = {"upstreams": {"up": {"url": upstream.url}}, "agents": {"a": {"allow": ["*"]}}}
    FILE.write_text(yaml.safe_dump(document))
    return document


@contextmanager
def served(*options, program=(PROGRAM,), **environment):
    with serving(*program, "serve", "--port", "0", *options, cwd=Path.cwd(), **environment) as (
        process,
        welcome,
    ):
        keys = json.loads((folder.of_project(Path.cwd()) / "connection.json").read_text())
        yield SimpleNamespace(process=process, welcome=welcome, **keys)


def refusal(*options, status=1):
    said = run(PROGRAM, "serve", "--port", "0", *options, cwd=Path.cwd(), status=status)
    assert "Traceback" not in said
    return said


def printed(gateway, words):
    lines = ""
    while words not in lines:
        line = gateway.process.stdout.readline()
        assert line, lines
        lines += line
    return lines


def test_the_sample_call_runs_once_across_a_kill_and_nothing_is_in_the_project(state):
    with served() as first:
        assert paste(first.welcome)["replayed"] is False
        assert httpx.get(f"{first.url}/healthz", trust_env=False).json() == {"status": "ok"}
        assert first.operator_key not in first.welcome
    with served() as second:
        assert (second.operator_key, second.agent_keys) == (first.operator_key, first.agent_keys)
        again = paste(second.welcome)
        assert again["replayed"] and again["result"]["content"][0]["text"] == "Sent invoice number 1."
        second.process.send_signal(signal.SIGINT)
        assert second.process.wait() == 0
    assert list(Path().iterdir()) == []
    assert stat.S_IMODE(state.stat().st_mode) == 0o700


def test_it_imports_nothing_of_aws(config):
    shut_out = "import sys; sys.modules.update(dict.fromkeys(sys.argv.pop(1).split()))"
    script = f"{shut_out}; from oncegate.cli.main import main; main()"
    with served(
        program=(sys.executable, "-c", script, "boto3 botocore moto aws_lambda_powertools")
    ) as gateway:
        assert agent(gateway).tool("up__write")["content"]
        assert "failed" not in oncegate("doctor").stdout.lower()
        assert httpx.get(f"{gateway.url}/console", follow_redirects=True, trust_env=False).is_success


def test_upstreams_get_the_quick_loop_even_if_the_start_lists_them(config):
    config["rules"] = [{"name": "none", "tools": ["up__write"], "then": "deny"}]
    FILE.write_text(yaml.safe_dump(config))
    script = (
        "from oncegate.connectors import loop; from oncegate.cli.main import main; serve = loop._serve;"
        "loop._serve = lambda events: print(type(events), flush=True) or serve(events); main()"
    )
    with served(program=(sys.executable, "-c", script)) as gateway:
        assert "uvloop" in gateway.welcome


def test_commands_find_it_and_decide_with_its_key_only_at_a_terminal(config, upstream, tag, monkeypatch):
    config["upstreams"]["up"]["tools"] = {"write": {"approval": "required"}}
    FILE.write_text(yaml.safe_dump(config))
    with served() as gateway:
        Path("deep").mkdir()
        monkeypatch.chdir("deep")
        first, second = (
            agent(gateway).call("up__write", {"tag": tag, "n": n}).json()["call_id"] for n in "12"
        )
        assert first in oncegate("inbox").stdout
        for words in (["approve", first], ["apply", f"../{FILE}"], ["keys", "local", "--operator"]):
            assert "at a terminal" in oncegate(*words, exits=2).stderr
        assert upstream.executions(tag) == 0
        on_terminal("approve", first)
        oncegate("approve", second, "--key", gateway.operator_key)
        assert upstream.executions(tag) == 2
    assert "No gateway was found" in run(PROGRAM, "inbox", cwd=Path.cwd(), status=3)


def test_the_tokens_that_init_took_reach_the_upstream(upstream, tag):
    server = {"url": upstream.url, "headers": {"Authorization": "Bearer a-token-from-init"}}
    Path(".mcp.json").write_text(json.dumps({"mcpServers": {"up": server}}))
    assert "oncegate serve" in oncegate("init").stdout
    with served() as gateway:
        agent(gateway).call("up__write", {"tag": tag})
    assert upstream.calls(tag)[0].headers["authorization"] == "Bearer a-token-from-init"


def test_a_start_says_what_changed_and_what_is_down_and_no_file_replaces_nothing(config):
    with served() as gateway:
        assert "Changed" not in gateway.welcome and "down" not in gateway.welcome
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        config["upstreams"]["crm"] = {"url": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp"}
        config["agents"]["a"]["allow"] = ["up__*"]
        FILE.write_text(yaml.safe_dump(config))
        with served() as gateway:
            assert '~ agents.a.allow: ["*"] -> ["up__*"]' in gateway.welcome
            assert "the upstream crm is down" in gateway.welcome and "up is down" not in gateway.welcome
        FILE.unlink()
        with served() as gateway:
            assert "from last time" in gateway.welcome and list(gateway.agent_keys) == ["a"]


def test_watch_applies_a_saved_file_and_keeps_the_last_good_one(config, state):
    with served("--watch") as gateway:
        FILE.write_text("agents:\n  a: {alow: []}\n")
        assert "oncegate.yaml:2" in printed(gateway, "Version 1 stays in force")
        assert agent(gateway).call("up__read").is_success
        config["agents"] = {"a": {"allow": []}, "b": {"allow": ["*"]}}
        Path("saved").write_text(yaml.safe_dump(config))
        Path("saved").replace(FILE)
        printed(gateway, "as version 2")
        assert agent(gateway).call("up__read").status_code == 403
        key = eventually(lambda: json.loads((state / "connection.json").read_text())["agent_keys"].get("b"))
        assert Client(gateway.url, key).call("up__read").is_success


def test_sigterm_takes_no_new_call_and_lets_running_ones_end(config, upstream, state, tag):
    with served() as gateway, ThreadPoolExecutor() as pool:
        alone = agent(gateway).call("up__write", {"tag": f"{tag}!", "then": "hold"}, wait_ms=0).json()
        watched = pool.submit(agent(gateway).call, "up__write", {"tag": tag, "then": "hold"})
        eventually(lambda: upstream.executions(tag))
        gateway.process.terminate()
        printed(gateway, "Stopping")
        with suppress(httpx.TransportError):
            assert agent(gateway).call("up__write", {"tag": tag}).status_code == 503
        upstream.release(tag)
        assert watched.result().json()["status"] == "succeeded"
        upstream.release(f"{tag}!")
        assert gateway.process.wait() == 0
    with Served(None, state) as again:
        assert Client(again.url, gateway.agent_keys["a"]).outcome(alone["call_id"])["status"] == "succeeded"
    assert upstream.executions(tag) == 1


def test_a_call_in_flight_at_a_kill_is_lost_and_its_twin_is_held(config, upstream, tag):
    arguments = {"tag": tag, "then": "hold"}
    with served() as gateway:
        call_id = agent(gateway).call("up__write", arguments, wait_ms=0).json()["call_id"]
        eventually(lambda: upstream.executions(tag))
    upstream.release(tag)
    with served() as gateway:
        lost = operator(gateway).get(f"/v1/admin/calls/{call_id}").json()
        assert (lost["status"], lost["effect"]) == ("lost", "unknown")
        assert agent(gateway).call("up__write", arguments).json()["call_id"] == call_id
    assert upstream.executions(tag) == 1


def test_a_write_whose_reply_had_long_left_at_a_kill_is_a_new_action_afterwards(config, upstream, state, tag):
    with served() as gateway:
        agent(gateway).call("up__write", {"tag": tag}, wait_ms=20_000)
        answered_ms = time.time() * 1000
        eventually(lambda: int((state / folder.ANSWERED).read_text()) > answered_ms)
    with Served(None, state) as again:
        Client(again.url, gateway.agent_keys["a"]).call("up__write", {"tag": tag})
    assert upstream.executions(tag) == 2


def test_a_kill_at_any_step_of_a_call_never_runs_it_twice(config, upstream, state):
    upstream.add("bulky", lambda turn: turn.answer(said("x" * 20_000)))
    dying, outcomes = (sys.executable, Path(__file__).with_name("dying_server.py")), []
    for step in itertools.count():
        shutil.rmtree(state, ignore_errors=True)
        arguments = {"tag": f"step {step}", "text": "x" * 20_000}
        with served(program=dying, DIE_AT=str(step)) as gateway, suppress(httpx.TransportError):
            assert agent(gateway).call("up__bulky", arguments).is_success
            break
        before = upstream.executions(arguments["tag"])
        with Served(None, state) as again:
            retried = Client(again.url, gateway.agent_keys["a"]).call("up__bulky", arguments).json()
            status = Client(again.url, gateway.agent_keys["a"]).outcome(retried["call_id"])["status"]
        outcomes.append((before, status, upstream.executions(arguments["tag"])))
        if retried["status"] == "succeeded":
            assert retried["result"] == said("x" * 20_000)
        else:
            assert row(retried)[1] == "outcome_unknown"
    assert set(outcomes) == {(0, "succeeded", 1), (0, "lost", 0), (1, "lost", 1), (1, "succeeded", 1)}


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_disk_that_takes_no_write_sends_nothing_and_recovers(config, upstream, tag):
    with served() as gateway:
        client = agent(gateway)
        assert client.call("up__write", {"tag": tag}, key="before").is_success
        usual = resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        assert client.call("up__write", {"tag": tag}, key="during").status_code == 503
        assert client.call("up__write", {"tag": tag}, key="before").json()["status"] == "succeeded"
        assert upstream.executions(tag) == 1
        resource.prlimit(gateway.process.pid, resource.RLIMIT_FSIZE, usual)
        assert client.call("up__write", {"tag": tag}, key="during").is_success


def test_a_second_server_and_a_port_in_use_are_refused(config, state):
    with served() as gateway:
        port = gateway.url.rpartition(":")[2]
        assert f"Another server is using {state}" in refusal()
        assert f"Another server is using {state}" in refusal("--port", port)
        assert f"port {port}: Address already in use" in refusal("--port", port, "--state", "other")
        assert agent(gateway).call("up__read").is_success


@pytest.mark.parametrize(
    "harm",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: b"text" + data[4:],
        lambda data: data[:8192] + bytes(4096) + data[12288:],
    ],
    ids=["emptied", "cut", "header", "page"],
)
def test_a_damaged_database_stops_the_start_and_is_left_alone(config, state, harm):
    with Served(config, state):
        pass
    database = state / folder.DATABASE
    database.write_bytes(harmed := harm(database.read_bytes()))
    with pytest.raises(StartError, match=f"{database} is damaged"), Served(None, state):
        pass
    assert database.read_bytes() == harmed


def test_a_folder_that_cannot_be_written_is_named(config):
    Path("locked").mkdir(mode=0o500)
    # Permissions hold for root too, once it gives up its leave to override them.
    plainly = (
        ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.geteuid() == 0 else []
    )
    said = run(*plainly, PROGRAM, "serve", "--port", "0", "--state", "locked", cwd=Path.cwd(), status=1)
    assert "locked" in said and "Permission denied" in said and "Traceback" not in said


def test_only_a_server_on_loopback_allows_loopback_upstreams_unasked(config, state):
    with (
        socket.socket() as everywhere,  # Never bound, so nothing is opened to the network.
        Server(state, everywhere, environment={}) as server,
        pytest.raises(Refusal, match="allow_private"),
    ):
        setup.put_in_force(server.app, Config.model_validate(config))


def test_it_speaks_tls(config, monkeypatch):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=gateway"), datetime.timedelta(1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    Path("cert").write_bytes(certificate.public_bytes(pem))
    Path("key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain))
    assert "must be a certificate and its key" in refusal("--tls-cert", "key", "--tls-key", "cert", status=2)
    with served("--tls-cert", "cert", "--tls-key", "key") as gateway:
        assert gateway.url.startswith("https://127.0.0.1:")
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        assert "succeeded" in oncegate("call", "up__read", "--json").stdout
