"""The Ray actor that runs an engine on its node. When it is lost, Ray makes a new, empty one."""

import asyncio
import os
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from kvferry.errors import ConfigError
from kvferry.launch.engines import ENGINES
from kvferry.launch.engines.base import EnginePlan
from kvferry.launch.process import KILL_TIMEOUT_S, LocalLauncher, LocalProcess
from kvferry.launch.ray.resources import LaunchRequest, node_environment

_POLL_S = 0.5
_LOG_CHUNK_BYTES = 1 << 20
# A Ray worker kills its children on exit. The reaper must outlive it, so a shell stands between.
SHELL_WRAPPER = ("/bin/sh", "-c", '"$@"; exit $?', "sh")


@dataclass(frozen=True)
class PollResult:
    """The next part of a process's log, and whether the process has exited."""

    log: bytes
    exit_reason: str | None  # Only with the last of the log.


async def poll_log(log: BinaryIO, offset: int, exited: "asyncio.Future[Any]") -> PollResult:
    """It pauses first, unless much is left to read. `exited` gives the reason for the exit."""
    if os.fstat(log.fileno()).st_size - offset < _LOG_CHUNK_BYTES:
        await asyncio.wait([exited], timeout=_POLL_S)
    exit_reason = exited.result() if exited.done() else None
    part = os.pread(log.fileno(), _LOG_CHUNK_BYTES, offset)
    return PollResult(part, exit_reason if len(part) < _LOG_CHUNK_BYTES else None)


class EngineActor:
    """Runs one engine. Each call names its process, so that a late call cannot reach the next."""

    def __init__(self) -> None:
        self._run: _EngineRun | None = None
        self._start_lock = asyncio.Lock()

    async def address(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    async def start(self, process_id: str, request: LaunchRequest) -> str:
        """Return the engine's URL. Raises ConfigError or OSError."""
        import ray

        async with self._start_lock:
            if self._run is not None:
                await self.kill(self._run.id)
            plan = plan_on_node(request, await self.address(), ray.get_gpu_ids())
            self._run = _EngineRun(process_id, plan)
            return await self._run.started

    async def poll(self, process_id: str, offset: int) -> PollResult | None:
        """The log from `offset` on, after a pause. None if an earlier actor ran that process."""
        return await run.poll(offset) if (run := self._find(process_id)) else None

    async def terminate(self, process_id: str) -> None:
        if (run := self._find(process_id)) and run.process:
            run.process.terminate()

    async def kill(self, process_id: str) -> None:
        if run := self._find(process_id):
            await run.kill()

    def _find(self, process_id: str) -> "_EngineRun | None":
        return self._run if self._run is not None and self._run.id == process_id else None


def plan_on_node(request: LaunchRequest, address: str, gpus: Sequence[int | str]) -> EnginePlan:
    """Plan the engine for this node, within the resources of its bundle."""
    env = node_environment(os.environ, request.env)
    # Ray can be told not to set it, and every engine would then take the node's first GPUs.
    env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
    kind = ENGINES[request.options.engine]
    machine = kind.inspect_machine(env)
    if "GPU" in request.bundle and not machine.gpus:
        raise ConfigError(
            'its engine cannot use the GPUs; for the CPU, give --ray-bundle {"GPU": 0}'
        )
    cores = max(1, int(request.bundle.get("CPU", 1)))
    env.pop("OMP_NUM_THREADS", None)  # Ray's, which counts no ranks.
    machine = replace(machine, cores=cores, address=address)
    return kind.plan_engines(request.options, machine, env)[0]


class _EngineRun:
    def __init__(self, process_id: str, plan: EnginePlan) -> None:
        self.id = process_id
        self.process: LocalProcess | None = None
        self.started: asyncio.Future[str] = asyncio.Future()
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (it is read after the exit)
        self._task = asyncio.create_task(self._run(plan))

    async def _run(self, plan: EnginePlan) -> str | None:
        try:
            with closing(LocalLauncher(plan, SHELL_WRAPPER)) as launcher:
                async with launcher.launch(self._log) as self.process:
                    self.started.set_result(launcher.engine.url)
                    exit_reason = await self.process.wait()
                    await _wait_for_reaper(self.process)
                    return exit_reason
        except Exception as error:
            if self.started.done():
                raise
            self.started.set_exception(error)
            return None

    async def poll(self, offset: int) -> PollResult:
        return await poll_log(self._log, offset, self._task)

    async def kill(self) -> None:
        with suppress(Exception):
            await self.started
        if self.process is not None:
            self.process.kill()
        await asyncio.wait([self._task])


async def _wait_for_reaper(process: LocalProcess) -> None:
    """If Ray has killed the shell, `close` would kill the reaper before it had done its work."""
    process.kill()
    with suppress(ProcessLookupError, TimeoutError):
        async with asyncio.timeout(KILL_TIMEOUT_S / 2):
            while True:
                os.killpg(process.pid, 0)
                await asyncio.sleep(_POLL_S)
