"""Sends requests at their times, however many are still under way."""

import asyncio
import time
from collections.abc import Callable, Sequence

import aiohttp

from kvferry.bench.payoff.client import Stream, ask


class Side:
    """The router, or all the engines. A request goes to the server that has the fewest."""

    def __init__(
        self, name: str, session: aiohttp.ClientSession, urls: Sequence[str], timeout_s: float
    ) -> None:
        self.name, self._session, self._timeout_s = name, session, timeout_s
        self._under_way = dict.fromkeys(urls, 0)  # Whose turn was longest ago comes first.

    async def send(
        self, arrivals_s: Sequence[float], new_body: Callable[[], dict[str, object]]
    ) -> list[Stream]:
        """Returns when all have ended, so that no work is left over for the other side."""
        began_s, tasks = time.monotonic(), []
        async with asyncio.TaskGroup() as group:
            for offset_s in arrivals_s:
                body, due_s = new_body(), began_s + offset_s
                await asyncio.sleep(due_s - time.monotonic())
                tasks.append(group.create_task(self._ask(self._take(), body, due_s)))
        return [task.result() for task in tasks]

    def _take(self) -> str:
        url = min(self._under_way, key=self._under_way.__getitem__)
        self._under_way[url] = self._under_way.pop(url) + 1
        return url

    async def _ask(self, url: str, body: dict[str, object], due_s: float) -> Stream:
        try:
            stream = await ask(self._session, url, body, due_s, self._timeout_s)
        finally:
            self._under_way[url] -= 1
        if stream.failure:
            stream.failure = f"{url}: {stream.failure}"
        return stream
