"""An engine's actor as its supervisor sees it. Each life has a new address, told to the router."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import ray
from ray.exceptions import ActorDiedError, RayActorError, RayError, RayTaskError

from kvferry.launch.display import Display
from kvferry.launch.lives import KILL_TIMEOUT_S
from kvferry.launch.plan import EnginePlan
from kvferry.launch.ray.host import News
from kvferry.launch.ray.orders import Order, describe
from kvferry.protocol.ids import new_id
from kvferry.router import Engine, Pool

_RETRY_S = 0.25
_UNREACHABLE_S = 10.0  # A broken connection that mends within this costs the engine nothing.
_QUIET_WAIT_S = 10.0
_NOWHERE = "http://unplaced.invalid"  # It is in no pool, so nothing dials it.
_LOST = "was lost with its node or its actor"


@dataclass(frozen=True)
class Post:
    """An engine's place in the cluster, which outlasts its nodes."""

    plan: EnginePlan  # Its name and role. The node makes the plan that is run.
    order: Order
    actor: Any


class RaySite:
    def __init__(self, post: Post, pool: Pool, display: Display) -> None:
        self.post, self.display, self._pool = post, display, pool
        self.engine = Engine(_NOWHERE, post.plan.role)

    @asynccontextmanager
    async def live(self, log: BinaryIO) -> AsyncIterator["_RemoteLife"]:
        life = _RemoteLife(self, log)
        try:
            yield life
        finally:
            if life.was_lost:  # A lost node closes no connection, so its requests would wait.
                self.engine.cut_legs()
            self._pool.sync(self.post.plan.name, {})
            self.engine = Engine(_NOWHERE, self.post.plan.role)
            await life.end()

    def announce(self, url: str) -> None:
        plan = self.post.plan
        self._pool.sync(plan.name, {url: plan.role})
        self.engine = next(one for one in self._pool.engines if one.key == (url, plan.role))

    def close(self) -> None:
        """The cluster ends the actors."""


class _RemoteLife:
    def __init__(self, site: RaySite, log: BinaryIO) -> None:
        self._site, self._actor, self._log = site, site.post.actor, log
        self._id = new_id()
        self._may_run = False
        self._task = asyncio.create_task(self._live())

    @property
    def ending(self) -> str | None:
        if self._task.cancelled():
            return "was stopped"
        return self._task.result() if self._task.done() else None

    @property
    def was_lost(self) -> bool:
        return self.ending == _LOST

    async def wait(self) -> str:
        await asyncio.wait([self._task])
        return self.ending or ""

    def terminate(self) -> None:
        self._actor.terminate.remote(self._id)

    def kill(self) -> None:
        self._task.cancel()

    async def end(self) -> None:
        self._task.cancel()
        if not self._may_run:
            return
        try:
            with suppress(RayError):
                await asyncio.wait_for(self._actor.kill.remote(self._id), KILL_TIMEOUT_S)
        except TimeoutError:
            ray.kill(self._actor, no_restart=False)  # It is stuck. The keeper sees it go.

    async def _live(self) -> str:
        node = "its node"
        try:
            node = await self._wait_for_actor()
            self._may_run = True
            self._site.announce(await self._actor.start.remote(self._id, self._site.post.order))
            ending = await self._copy_log()
        except RayTaskError as error:
            return f"failed on {node}: {error.cause}"
        except RayError as error:
            if self._may_run:
                return _LOST
            return f"has no actor. Every node needs this version of kvferry. Ray says: {error}"
        self._may_run = False
        return ending

    async def _wait_for_actor(self) -> str:
        post = self._site.post
        notice = f"{post.plan.name} waits for an actor on a node with {describe(post.order.bundle)}"
        timer = asyncio.get_running_loop().call_later(_QUIET_WAIT_S, self._site.display.say, notice)
        try:
            while True:
                try:
                    return str(await self._actor.address.remote())
                except ActorDiedError:  # For good: it cannot be made, or was removed.
                    raise
                except RayActorError:
                    await asyncio.sleep(_RETRY_S)
        finally:
            timer.cancel()

    async def _copy_log(self) -> str:
        offset = 0
        while news := await self._ask_news(offset):
            offset += len(news.log)
            with suppress(OSError):  # A full disk here is no reason to end an engine there.
                self._log.write(news.log)
            if news.ending is not None:
                return news.ending
        return _LOST

    async def _ask_news(self, offset: int) -> News | None:
        deadline_s = None
        while True:
            try:
                news: News | None = await self._actor.news.remote(self._id, offset)
                return news
            except RayActorError:
                deadline_s = deadline_s or time.monotonic() + _UNREACHABLE_S
                if time.monotonic() > deadline_s:
                    raise
            await asyncio.sleep(_RETRY_S)
