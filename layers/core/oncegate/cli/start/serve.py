"""`oncegate serve`: a gateway for real use, in one process."""

import os
import signal
import socket
import ssl
import time
from collections import ChainMap
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import typer

from oncegate.cli import config_file
from oncegate.cli.failure import USAGE, Failure
from oncegate.cli.start import secrets_file
from oncegate.cli.start.starting import banner, sample_call, starting_in
from oncegate.cli.text import inert, one_line
from oncegate.config import checks, files, reader
from oncegate.config.model import Config
from oncegate.errors import Refusal
from oncegate.hosts import connection
from oncegate.hosts.errors import StartError
from oncegate.hosts.server import folder, setup
from oncegate.hosts.server.core import OneCore
from oncegate.hosts.server.server import Server

_DRAIN_S = 120
_LOOK_S = 0.3


def serve(
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Default: oncegate.yaml. With no file, a sample server is started."
        ),
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where everything is kept. Default: in your data folder."),
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks one.")] = 8787,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    public_url: Annotated[
        str, typer.Option(metavar="URL", help="The address that clients use, if it has a name.")
    ] = "",
    tls_cert: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A certificate chain, in PEM.")
    ] = None,
    tls_key: Annotated[Path | None, typer.Option(metavar="FILE", help="Its private key, in PEM.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Apply the file whenever it is saved.")] = False,
) -> None:
    """Run a gateway on this machine. It keeps its calls, keys and tasks on disk."""
    file = config or (config_file.USUAL if os.path.lexists(config_file.USUAL) else None)
    if watch and not file:
        raise Failure("There is no file to watch. Name one with --config, or run `oncegate init`.", USAGE)
    state = (state or folder.of_project(Path.cwd())).absolute()
    public_url, tls = _public(public_url), _tls(tls_cert, tls_key)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda caught, _: signals.append(caught))

    with ExitStack() as running:
        source = _File(file, state) if file else None
        loaded = source and source.load()
        listener = running.enter_context(_listen(host, port, state))
        secrets = source.secrets if source else secrets_file.at_hand(state)
        with starting_in(state):
            server = Server(state, listener, environment=secrets, public_url=public_url, tls=tls)
            running.enter_context(server)
            if source and loaded:
                source.apply(server, loaded, restart=True)
            sample = not source and setup.offer_sample(server.app, running)
            if lacking := next(checks.missing_extras(server.app.config.current(), server.app.host), None):
                raise StartError(f"The configuration from last time cannot be used. {lacking}")
            # A certificate is for the public name. Otherwise commands on this machine need no detour.
            keys = setup.publish_keys(server, public_url if tls and public_url else server.url)
            server.start()

        _welcome(server, public_url or server.url, file, keys.agent_keys["demo"] if sample else None)
        core = OneCore()
        while not signals:
            time.sleep(_LOOK_S if watch else 0.1)
            core.keep()
            if watch and source and source.was_saved():
                _reapply(server, source, keys.url)
        server.stop()
        _say(f"Stopping. Calls under way have {_DRAIN_S} s to end. Press Ctrl-C again to stop at once.")
        deadline = time.monotonic() + _DRAIN_S
        if server.drain(lambda: len(signals) == 1 and time.monotonic() < deadline):
            _say("Some work had not ended. The next start marks any call among it as lost.")


class _File:
    """The configuration's file, those that it names, and the secrets at hand when it was read."""

    def __init__(self, path: Path, state: Path) -> None:
        self.path, self._state = path, state
        self.secrets: ChainMap[str, str] = ChainMap()
        self._named: files.Files = {}
        self._paths = [path]
        self._read = self._seen = self._look()

    def was_saved(self) -> bool:
        """True once it has stood still, since half of a file can be valid and lack its `deny` lines."""
        before, self._seen = self._seen, self._look()
        if self._seen == self._read or self._seen != before:
            return False
        self._read = self._seen
        return True

    def load(self) -> Config:
        with config_file.reading():
            written = reader.load(self.path)
            # Before they are read, so that one that is missing or broken is watched too.
            self._paths[1:] = [
                self.path.parent / each.file for each in written.upstreams.values() if each.file
            ]
            self._read = self._seen = [self._read[0], *self._look()[1:]]
            config, self._named = files.load(self.path, written)
        self.secrets.maps = [secrets_file.at_hand(self._state)]
        for name in secrets_file.variables(config):
            if not self.secrets.get(name):
                where = self._state / secrets_file.NAME
                _say(f"Warning: {name} is not set. Export it, or add it to {where}.", err=True)
        return config

    def apply(self, server: Server, config: Config, *, restart: bool) -> None:
        earlier = server.app.config.reload()
        setup.keep_files(server.app, self._named)
        try:
            reply = setup.put_in_force(server.app, config, restart=restart and earlier.version > 0)
        except Refusal as refusal:
            raise Failure(reader.locate(self.path, refusal.message), USAGE) from None
        if earlier.version and reply["changes"]:
            changes = [f"  {config_file.change_line(each)}" for each in reply["changes"]]
            _say(f"Changed since version {earlier.version}:", *changes)
        if reply["applied"]:
            _say(f"Applied {self.path} as version {reply['version']}.")
        for rule in reply["unmatched_rules"]:
            _say(f"Warning: {one_line(rule['message'])}", err=True)

    def _look(self) -> list[tuple[int, int, int] | None]:
        return [_stamp(path) for path in self._paths]


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_ctime_ns, found.st_size


def _reapply(server: Server, source: _File, url: str) -> None:
    """Nothing about a file may stop a running gateway."""
    version = server.app.config.version()
    try:
        source.apply(server, source.load(), restart=False)
        setup.publish_keys(server, url, replace=False)
    except Exception as error:
        _say(f"Error: {error.message if isinstance(error, Failure) else error}", err=True)
        if server.app.config.version() == version:
            _say(f"Version {version} stays in force.", err=True)


def _public(url: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        plain = not (parts.query or parts.fragment or parts.username) and parts.port != 0
        if not url or (parts.scheme in ("http", "https") and parts.hostname and plain):
            return url.rstrip("/")
    raise Failure("--public-url must look like https://HOST, with an optional port and path.", USAGE)


def _tls(certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise Failure("Give both --tls-cert and --tls-key.", USAGE)
    for path in (certificate, key):
        path.open("rb").close()  # So that the error names the file.
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        message = f"{certificate} and {key} must be a certificate and its key, in PEM, with no passphrase."
        raise Failure(message, USAGE) from None
    return certificate, key


def _listen(host: str, port: int, state: Path) -> socket.socket:
    if not host.strip():
        raise Failure("--host is empty. Is a shell variable unset?", USAGE)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host.strip("[]"), port), family=family, backlog=2048)
    except OSError as error:
        if folder.in_use(state):
            raise Failure(folder.taken(state)) from error
        reason = str(error.strerror).partition(" (")[0]
        advice = "Choose another with --port or --host."
        raise Failure(f"Cannot listen on {host} port {port}: {reason}. {advice}") from error


def _welcome(server: Server, url: str, file: Path | None, sample_key: str | None) -> None:
    state = server.state
    places = {"State": state, "Keys": state / connection.FILE, "Log": state / folder.LOG}
    _say(*banner(url, "`oncegate keys local --operator`", places))
    if not server.app.host.local and url.startswith("http:"):
        _say("Warning: keys cross the network in clear. Use --tls-cert, or a proxy that does.", err=True)
    if closure := server.app.config.snapshot().closure:
        _say(f"Warning: {closure.message}", err=True)
    for name, reason in setup.upstreams_down(server.app):
        if reason:
            _say(f"Warning: the upstream {name} is down. {one_line(reason)}", err=True)
        else:  # As with a command that first downloads its package.
            _say(f"The upstream {name} has not answered yet. `oncegate doctor` shows when it has.")
    if sample_key:
        _say(*sample_call(url, sample_key))
    else:
        if not file:
            _say(f"There is no {config_file.USUAL} here, so the configuration from last time stays in force.")
        _say("`oncegate tools` lists an agent's tools, and `oncegate connect` sets up its client.")
    _say("", "Press Ctrl-C to stop.")


def _say(*lines: str, err: bool = False) -> None:
    with suppress(OSError):  # Whoever read the output may have gone. The gateway carries on.
        typer.echo(inert("\n".join(lines)), err=err)
