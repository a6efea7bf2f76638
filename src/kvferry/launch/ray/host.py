"""The actor that runs an engine on its node. Ray makes it anew, with no state, when it is lost."""

import asyncio
import os
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass, replace

from kvferry.errors import ConfigError
from kvferry.launch.lives import LocalLife, LocalSite
from kvferry.launch.plan import EnginePlan
from kvferry.launch.products import ENGINES
from kvferry.launch.ray.orders import Order

_NEWS_S = 0.5
_NEWS_BYTES = 1 << 20
# A worker that exits kills its own children, so the keeper must not be one: it has work left then.
_ABOVE_KEEPER = ("/bin/sh", "-c", '"$@"; exit $?', "sh")


@dataclass(frozen=True)
class News:
    log: bytes
    ending: str | None  # Only with the last of the log.


class Host:
    """Calls name the life that they mean, since a late one must not reach the next."""

    def __init__(self) -> None:
        self._run: _Run | None = None
        self._one_start = asyncio.Lock()

    async def address(self) -> str:
        import ray

        return str(ray.util.get_node_ip_address())

    async def start(self, life_id: str, order: Order) -> str:
        """Return the engine's URL. Raises ConfigError or OSError."""
        async with self._one_start:
            if self._run is not None:
                await self.kill(self._run.id)
            self._run = _Run(life_id, plan_here(order, await self.address()))
            return await self._run.started

    async def news(self, life_id: str, offset: int) -> News | None:
        """The log from `offset` on, after a pause. None if that life was an earlier actor's."""
        return await run.news(offset) if (run := self._find(life_id)) else None

    async def terminate(self, life_id: str) -> None:
        if (run := self._find(life_id)) and run.life:
            run.life.terminate()

    async def kill(self, life_id: str) -> None:
        if run := self._find(life_id):
            await run.kill()

    def _find(self, life_id: str) -> "_Run | None":
        return self._run if self._run is not None and self._run.id == life_id else None


def plan_here(order: Order, address: str) -> EnginePlan:
    """For this node, and the part of it that the bundle holds."""
    env = {**os.environ, **order.env}
    if "GPU" not in order.bundle:
        env["CUDA_VISIBLE_DEVICES"] = ""  # Else Ray has set it to the bundle's.
    inspect, plan = ENGINES[order.options.engine]
    machine = inspect(env)
    if "GPU" in order.bundle and not machine.gpus:
        raise ConfigError(
            'its engine cannot use the GPUs; for the CPU, give --ray-bundle {"GPU": 0}'
        )
    cores = max(1, int(order.bundle.get("CPU", 1)))
    env.pop("OMP_NUM_THREADS", None)  # Ray's, which counts no ranks.
    return plan(order.options, replace(machine, cores=cores, address=address), env)[0]


class _Run:
    def __init__(self, life_id: str, plan: EnginePlan) -> None:
        self.id = life_id
        self.life: LocalLife | None = None
        self.started: asyncio.Future[str] = asyncio.Future()
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115 (it is read after the life's end)
        self._task = asyncio.create_task(self._live(plan))

    async def _live(self, plan: EnginePlan) -> str | None:
        try:
            with closing(LocalSite(plan, _ABOVE_KEEPER)) as site:
                async with site.live(self._log) as self.life:
                    self.started.set_result(site.engine.url)
                    return await self.life.wait()
        except Exception as error:
            if self.started.done():
                raise
            self.started.set_exception(error)
            return None

    async def news(self, offset: int) -> News:
        if os.fstat(self._log.fileno()).st_size - offset < _NEWS_BYTES:
            await asyncio.wait([self._task], timeout=_NEWS_S)
        ending = self._task.result() if self._task.done() else None
        log = os.pread(self._log.fileno(), _NEWS_BYTES, offset)
        return News(log, ending if len(log) < _NEWS_BYTES else None)

    async def kill(self) -> None:
        with suppress(Exception):
            await self.started
        if self.life is not None:
            self.life.kill()
        await asyncio.wait([self._task])
