"""A router whose main process is the test, with real worker processes."""

import asyncio

import psutil

from kvferry.router import workers
from tests.router.health.cores import CoreRig
from tests.router.stubs import END, TOKEN, stream, until, wait_for


def workers_of(process):
    found = []
    for child in process.children():
        try:
            found += [child] if "kvferry.router.workers" in child.cmdline() else []
        except psutil.Error:
            continue
    return found


def clients_of(worker, port):
    return sum(one.laddr.port == port for one in worker.net_connections("tcp"))


class WithWorkers:
    """A mixin for any rig."""

    count = 2

    def serving(self, listener, grace_s):
        self.stopped, self.port = asyncio.Event(), listener.getsockname()[1]
        return workers.serving(self.router, listener, self.count, self.stopped.set, grace_s)

    @property
    def workers(self):
        return workers_of(psutil.Process())

    @property
    def spread(self):
        return [clients_of(worker, self.port) for worker in self.workers]


class WorkersRig(WithWorkers, CoreRig):
    async def status(self):
        return (await self.get("/status"))[1]

    async def hold(self, count, **fields):
        """Start streams, each on a connection of its own. They end when `finish` is set."""
        self.finish, asks = asyncio.Event(), []
        for stub in self.decodes:
            stub.behave = stream(TOKEN, wait_for(self.finish), END)
        for _ in range(count):
            asks.append(asyncio.create_task(self.ask(stream=True, **fields)))
            await until(lambda: sum(stub.active for stub in self.decodes) == len(asks))
        return asks

    async def queue(self, **fields):
        waiters = self.router._fleet.admission.waiters
        count, ask = len(waiters), asyncio.create_task(self.ask(**fields))
        await until(lambda: len(waiters) > count or ask.done())
        return ask
