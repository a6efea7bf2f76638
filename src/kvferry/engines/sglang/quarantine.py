"""Counts the pages of failed requests that a decode engine holds, since a pull may write them."""

import logging
from collections.abc import Hashable

from kvferry.engines.sglang.metrics import SglangMetrics
from kvferry.protocol.messages import Occupancy

logger = logging.getLogger(__name__)


class Quarantine:
    """The scheduler's thread changes it, and any thread may call `is_full`."""

    def __init__(self, share: float, metrics: SglangMetrics) -> None:
        self._share, self._metrics = share, metrics
        self._held: dict[Hashable, tuple[int, int]] = {}  # pages and tokens, by handoff
        self._tokens = 0

    def is_full(self, capacity: Occupancy | None) -> bool:
        """Each such request also keeps one of the slots for running requests."""
        return capacity is not None and (
            self._tokens > self._share * capacity.cache_tokens
            or len(self._held) > self._share * capacity.max_seqs
        )

    def hold(self, handoff: Hashable, pages: int, tokens: int) -> None:
        if handoff not in self._held:
            self._held[handoff] = pages, tokens
            self._tokens += tokens
            self._metrics.add_quarantined(pages)
            logger.warning("%d pages are quarantined: a failed pull may still write them", pages)

    def release(self, handoff: Hashable) -> None:
        if handoff in self._held:
            pages, tokens = self._held.pop(handoff)
            self._tokens -= tokens
            self._metrics.add_quarantined(-pages)
            logger.info("%d quarantined pages are free again: no pull can write them", pages)
