"""The engines that a router knows, their load, and the choice among them."""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from typing import Literal
from urllib.parse import urlsplit

Role = Literal["prefill", "decode"]
State = Literal["starting", "ready", "down"]

# A stopping vLLM can pass its probes while it aborts every new request.
_SHUN_S = 2.0

logger = logging.getLogger(__name__)


class Engine:
    def __init__(self, url: str, role: Role) -> None:
        self.url = base_url(url)
        self.role = role
        self.state: State = "starting"
        self.requests = 0
        self.failures = 0
        self.last_turn = 0
        self._failed_at_s = -math.inf
        self._legs: set[asyncio.Timeout] = set()

    def __str__(self) -> str:
        return f"{self.role} engine {self.url}"

    @property
    def outstanding(self) -> int:
        return len(self._legs)

    @property
    def shunned(self) -> bool:
        return time.monotonic() - self._failed_at_s < _SHUN_S

    def mark_ready(self) -> None:
        if self.state != "ready":
            logger.info("%s is ready", self)
            self.state = "ready"

    def mark_down(self, reason: str) -> None:
        if self.state == "ready":
            logger.warning("%s is down: %s", self, reason)
            self.state = "down"

    def count_failure(self) -> None:
        self.failures += 1
        self._failed_at_s = time.monotonic()

    @asynccontextmanager
    async def leg(self) -> AsyncIterator[None]:
        """Count the block as outstanding work. It raises TimeoutError if `cut_legs` is called."""
        self.requests += 1
        async with asyncio.timeout(None) as leg:
            self._legs.add(leg)
            try:
                yield
            finally:
                self._legs.discard(leg)

    def cut_legs(self) -> None:
        while self._legs:
            self._legs.pop().reschedule(0)

    def status(self) -> dict[str, object]:
        return {
            "url": self.url,
            "role": self.role,
            "state": self.state,
            "outstanding": self.outstanding,
            "requests": self.requests,
            "failures": self.failures,
        }


class Pool:
    def __init__(self, engines: Iterable[Engine]) -> None:
        self.engines = list({(engine.url, engine.role): engine for engine in engines}.values())
        self._turns = itertools.count(1)
        self._closed = False

    def close(self) -> None:
        """Cut every open leg, and offer no engine for a retry."""
        self._closed = True
        for engine in self.engines:
            engine.cut_legs()

    def ready(self, role: Role | None = None, avoid: Collection[Engine] = ()) -> list[Engine]:
        if self._closed:
            return []
        return [
            engine
            for engine in self.engines
            if engine.state == "ready" and role in (None, engine.role) and engine not in avoid
        ]

    def pick(self, role: Role, avoid: Collection[Engine] = ()) -> Engine | None:
        """The ready engine with the fewest outstanding requests. Equals take turns."""
        engine = min(
            self.ready(role, avoid),
            key=lambda engine: (engine.shunned, engine.outstanding, engine.last_turn),
            default=None,
        )
        if engine is not None:
            engine.last_turn = next(self._turns)
        return engine


def base_url(text: str) -> str:
    """Check a server's URL, and drop the `/v1` that is often copied along from a client's."""
    try:
        parts = urlsplit(text)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment:
        raise ValueError(f"{text!r} is not a URL like http://host:8100 or http://[::1]:8100")
    if parts.username is not None:
        raise ValueError("a URL may not hold a user or password, since /status shows it")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"
