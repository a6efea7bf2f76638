"""An engine's process and the launcher that starts it: the interfaces, and the local case."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    ExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    suppress,
)
from pathlib import Path
from typing import BinaryIO, Protocol

from kvferry.launch.display import Display
from kvferry.launch.engines import ENGINES
from kvferry.launch.engines.base import EnginePlan
from kvferry.launch.options import UpOptions
from kvferry.router import Engine, Pool

KILL_TIMEOUT_S = 10.0
REAPER_COMMAND = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]

_SIGNAL_OF_STATUS = {128 + number: number.name for number in signal.Signals}


class EngineProcess(Protocol):
    """One run of an engine, from its start to its exit. A restart makes a new one."""

    @property
    def exit_reason(self) -> str | None:
        """How it ended, such as "exited with status 1". None while it runs."""

    @property
    def was_lost(self) -> bool:
        """Whether its Ray node or actor was lost, which is not the engine's fault."""

    async def wait(self) -> str: ...

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class EngineLauncher(Protocol):
    """Starts the successive processes of one engine, on this host or on a Ray node."""

    @property
    def engine(self) -> Engine:
        """The router's record of the latest process."""

    def launch(self, log: BinaryIO) -> AbstractAsyncContextManager[EngineProcess]:
        """Start the engine, or raise OSError. Leaving the block kills it."""

    def close(self) -> None: ...


class LocalProcess:
    """An engine's process on this host, controlled through its reaper's standard input."""

    was_lost = False

    def __init__(self, reaper: asyncio.subprocess.Process) -> None:
        assert reaper.stdin is not None
        self._reaper, self._stdin = reaper, reaper.stdin
        self.pid = reaper.pid  # The engine's processes are below this one.

    @property
    def exit_reason(self) -> str | None:
        return None if self._reaper.returncode is None else describe_exit(self._reaper.returncode)

    async def wait(self) -> str:
        return describe_exit(await self._reaper.wait())

    def terminate(self) -> None:
        if not self._stdin.is_closing():
            self._stdin.write(b"\n")

    def kill(self) -> None:
        self._stdin.close()

    async def close(self) -> None:
        reaper = self._reaper
        self.kill()
        with suppress(TimeoutError):
            await asyncio.wait_for(reaper.wait(), KILL_TIMEOUT_S)
        if reaper.returncode != 0:
            # The reaper itself may be stuck or killed. The engine is still in its process group.
            with suppress(ProcessLookupError):
                os.killpg(reaper.pid, signal.SIGKILL)


class LocalLauncher:
    """Starts an engine on this host, always on the same ports. `wrapper` runs the reaper."""

    def __init__(self, plan: EnginePlan, wrapper: Sequence[str] = ()) -> None:
        self._plan, self._wrapper = plan, wrapper
        self._reservations = [_reserve_port(plan.host) for _ in range(plan.ports)]
        self._ports: list[int] = [one.getsockname()[1] for one in self._reservations]
        host = f"[{plan.host}]" if ":" in plan.host else plan.host
        self.engine = Engine(f"http://{host}:{self._ports[0]}", plan.role)

    @asynccontextmanager
    async def launch(self, log: BinaryIO) -> AsyncIterator[LocalProcess]:
        reaper = await asyncio.create_subprocess_exec(
            *self._wrapper,
            *REAPER_COMMAND,
            *self._plan.command(*self._ports),
            env=self._plan.env,
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,  # The terminal's Ctrl-C is for `up` to pass on.
        )
        process = LocalProcess(reaper)
        try:
            yield process
        finally:
            await process.close()

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.close()


class LocalDeployment:
    """The engines that `up` runs on this host. Bad options raise ConfigError here."""

    def __init__(self, options: UpOptions, env: Mapping[str, str]) -> None:
        kind = ENGINES[options.engine]
        self.plans = kind.plan_engines(options, machine := kind.inspect_machine(env), env)
        self.on_gpus = bool(machine.gpus)
        self.hardware = f"GPU {','.join(machine.gpus)}" if machine.gpus else "the CPU"

    @contextmanager
    def launchers(self, display: Display) -> Iterator[tuple[Pool, Sequence[EngineLauncher]]]:
        """The router's pool of engines, and a launcher for each plan."""
        with ExitStack() as stack:
            launchers = [stack.enter_context(closing(LocalLauncher(plan))) for plan in self.plans]
            yield Pool(launcher.engine for launcher in launchers), launchers


def _reserve_port(host: str) -> socket.socket:
    """Hold a free port across the restarts of an engine.

    The kernel gives a bound port to nobody who asks for a free one. The engine, which also sets
    SO_REUSEADDR, can still take it, because this socket never listens.
    """
    reservation = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind((host, 0))
    return reservation


def describe_exit(returncode: int) -> str:
    name = _SIGNAL_OF_STATUS.get(returncode if returncode >= 0 else 128 - returncode)
    return f"was killed by {name}" if name else f"exited with status {returncode}"
