"""MCP over a child process's standard input and output, one message to a line."""

import asyncio
import os
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any, cast

from oncegate.config.checks import NO_PROCESSES
from oncegate.connectors import credentials
from oncegate.connectors.interface import Outcome
from oncegate.connectors.mcp import reaper
from oncegate.connectors.mcp.rpc import SETUP_BYTES, Rpc
from oncegate.connectors.mcp.shared import KEPT_BYTES, Shared, SharedConnector, Slot
from oncegate.connectors.operation import Exchange, Operation, Stopped
from oncegate.wire.json import dumps

_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_STDERR_BYTES = 32_768
_LAST_WORDS_S = 0.5  # Its exit and the ends of its pipes come in any order, and a child may hold those open.


class _Pipes(asyncio.SubprocessProtocol):
    def __init__(self) -> None:
        self.output = asyncio.StreamReader()
        self.stderr = bytearray()  # Its end.
        self.closed = asyncio.Event()
        self.exited = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self.stderr += data
            del self.stderr[:-_STDERR_BYTES]
        else:
            self.output.feed_data(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.output.feed_eof()

    def process_exited(self) -> None:
        self.exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


@dataclass(eq=False, kw_only=True)
class Process(Shared):
    pipes: _Pipes = field(default_factory=_Pipes)
    child: asyncio.SubprocessTransport | None = None
    reaper: asyncio.subprocess.Process | None = None
    tasks: list[asyncio.Task[Any]] = field(default_factory=list)

    async def connect(self, work: Operation) -> None:
        upstream, mark = work.upstream, secrets.token_hex(16)
        if not work.app.host.starts_processes:
            raise Stopped(work.unreachable(f"Its `command` {NO_PROCESSES}."))
        arguments = await asyncio.to_thread(credentials.arguments, work.app, upstream)
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        # Ctrl-C is for the gateway, which lets calls end.
        apart: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "linux":
            apart["preexec_fn"] = partial(_run_on, os.sched_getaffinity(os.getpid()))
        try:
            self.reaper = await asyncio.create_subprocess_exec(
                sys.executable, "-IS", reaper.__file__, mark, stdin=PIPE, stdout=DEVNULL, env={}, **apart
            )
            self.child, _ = await asyncio.get_running_loop().subprocess_exec(
                lambda: self.pipes,
                os.path.expanduser(upstream.command),  # noqa: ASYNC240, PTH111 (Path would drop `./`)
                *arguments,
                env=inherited | work.credentials | {reaper.MARK: mark},
                cwd=Path(upstream.cwd).expanduser() if upstream.cwd else None,  # noqa: ASYNC240
                **apart,
            )
        except (OSError, ValueError) as error:
            program, _, rest = upstream.command.partition(" ")
            where = f" in {upstream.cwd}" if upstream.cwd else ""
            why = getattr(error, "strerror", None) or error
            advice = " Put its arguments under `args`." if rest else ""
            raise Stopped(
                work.unreachable(f"`{program}` could not be started{where}: {why}.{advice}")
            ) from None
        assert self.reaper.stdin
        self.reaper.stdin.write(b"%d" % self.child.get_pid())
        reading = asyncio.create_task(self._read())
        self.tasks = [reading, asyncio.create_task(self._mourn(reading))]

    async def disconnect(self) -> None:
        for task in self.tasks:
            task.cancel()
        if self.child:
            self._input.close()  # The polite way. The reaper waits a moment for it to work.
        if self.reaper and self.reaper.stdin:
            self.reaper.stdin.close()
            with suppress(asyncio.CancelledError):  # The gateway is stopping, and waits for this too.
                await self.reaper.wait()
            await self.reaper.wait()
        if self.child:
            self.child.close()
            await self.pipes.closed.wait()

    def awaiting(self, work: Operation) -> None:
        _Written(work, "initialize", self)

    async def exchange(self, rpc: Rpc) -> Exchange:
        written = _Written(rpc.work, rpc.method, self, Slot(rpc))
        assert written.slot
        line = _line(rpc.encoded(own_token=True))
        if self._input.is_closing() or self.pipes.exited.is_set():
            self.retire()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), 2 * _LAST_WORDS_S)
            self.end(BrokenPipeError("its process has closed its input"))
        if self.error is None:
            written.sending()
            self._input.write(line)
            if rpc.notifies:
                return written
            self.slots[rpc.id] = written.slot
            try:
                await written.slot.filled.wait()
            finally:
                del self.slots[rpc.id]
        written.bytes = written.slot.bytes
        if written.slot.response is None and written.slot.failure is None:
            written.error = self.error
        return written

    async def tell(self, message: Mapping[str, Any]) -> None:
        if not self._input.is_closing() and self._input.get_write_buffer_size() < SETUP_BYTES:
            self._input.write(_line(dumps({"jsonrpc": "2.0", **message})))

    @property
    def _input(self) -> asyncio.WriteTransport:
        assert self.child
        return cast(asyncio.WriteTransport, self.child.get_pipe_transport(0))

    async def _read(self) -> None:
        line, whole = bytearray(), True
        while chunk := await self.pipes.output.read(1 << 20):
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                line += end
                if whole:
                    await self.receive(line)
                else:
                    self.overflow(line)
                line, whole = bytearray(), True
            line += rest
            if not whole or (len(line) > SETUP_BYTES and len(line) > self.most_bytes):
                line, whole = line[:KEPT_BYTES] + line[-KEPT_BYTES:], False
                self.overflow(line)
        if whole and line.endswith(b"}"):  # It ended with no line break.
            await self.receive(line)

    async def _mourn(self, reading: asyncio.Task[None]) -> None:
        exited = asyncio.create_task(self.pipes.exited.wait())
        closed = asyncio.create_task(self.pipes.closed.wait())
        self.tasks += [exited, closed]
        await asyncio.wait([reading, exited], return_when=asyncio.FIRST_COMPLETED)
        self.retired = True
        await asyncio.wait([reading, closed], timeout=_LAST_WORDS_S)
        status = self.child.get_returncode() if self.child else None
        if status is None:
            self.end(BrokenPipeError("its process has closed its output"))
        else:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            self.end(ChildProcessError(f"its process {how}"))


class _Written(Exchange):
    def __init__(self, work: Operation, label: str, process: Process, slot: Slot | None = None) -> None:
        call = slot is not None and slot.rpc.request is not None
        super().__init__(work, label, call=call, id=slot.rpc.id if slot else "")
        self.process, self.slot = process, slot

    def outcome(self, interruption: Outcome | None = None) -> Outcome:
        if answer := self.slot and self.slot.outcome():
            return answer
        if interruption is None and self.error and self.operation.call is not self:
            return self.operation.broken(self.error, sent=False)  # It died before any call.
        return super().outcome(interruption)

    def evidence(self, outcome: Outcome) -> dict[str, Any]:
        matched = self.slot is not None and self.slot.response is not None
        seen: dict[str, Any] = {"response": None, "stream": {"bytes": self.bytes, "matched": matched}}
        if outcome.failure_kind and (child := self.process.child):
            status, said = child.get_returncode(), self.process.pipes.stderr
            cut = len(said) == _STDERR_BYTES
            if status is None or status < 0:  # It may have stopped inside a secret.
                said = said[: said.rfind(b"\n") + 1]
            work = self.operation
            lines = work.app.redactor.last_lines(said.decode(errors="replace"), cut=cut, also=work.hidden)
            seen["process"] = {"exit_status": status, "stderr": lines}
        return seen


def _run_on(cores: set[int]) -> None:
    """In the child. The thread that started it may be kept to one core, which it would inherit."""
    with suppress(OSError):  # Where a sandbox forbids this, no thread is.
        os.sched_setaffinity(0, cores)


def _line(message: bytes) -> bytes:
    """Arguments pass as their agent wrote them. In JSON, a bare line break is only ever white space."""
    return message.replace(b"\n", b" ").replace(b"\r", b" ") + b"\n"


class Stdio(SharedConnector):
    kind = Process
