"""What an engine does after a step that computed nothing: go on at once, poll, or sleep.

vLLM pauses for a millisecond and steps again for as long as any request is open. That delays every
command and verdict, and an engine that only waits for a transfer keeps a core busy. So the pause is
ours. It ends with any input to the engine, and with a wakeup from a rank whose transfer has ended.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from kvferry.engines.vllm.patches import EngineCoreHooks
from kvferry.engines.vllm.wakeups import WakeupListener
from kvferry.protocol.coordinator import Coordinator

MAX_SLEEP_S = 0.1  # Steps also run the timers, such as those of stalls and of dead senders.


class _Step(NamedTuple):
    is_empty: bool
    has_news: bool  # It carries new commands, or fetches the report that a wakeup announced.


class IdleSleep:
    """The engine's thread calls the `on_` methods, and any thread may call `wake`."""

    def __init__(
        self,
        core: EngineCoreHooks,
        coordinator: Coordinator[Any],
        ranks: int,
        only_waits: Callable[[], bool],
    ) -> None:
        """`only_waits` says whether nothing can go on before a wakeup or an input."""
        self._core, self._coordinator, self._only_waits = core, coordinator, only_waits
        self._in_flight: deque[_Step] = deque()
        self._sent_command = 0
        self._is_woken = self._last_was_empty = False
        is_ours = core.replace_idle_pause(self._pause)
        self._listener = WakeupListener(ranks, self.wake) if is_ours else None

    def close(self) -> None:
        if self._listener is not None:
            self._listener.close()

    def wake(self) -> None:
        self._is_woken = True
        self._core.interrupt_wait()

    def on_step_begun(self, is_empty: bool) -> tuple[str | None, bool]:
        """Return where the ranks send wakeups, and whether they may sleep until the next step."""
        was_woken, self._is_woken = self._is_woken, False
        self._in_flight.append(_Step(is_empty, was_woken or self._has_new_commands))
        self._sent_command = self._coordinator.last_command
        if self._listener is None or not is_empty:
            return None, False
        # After a wakeup the next step is likely to follow at once.
        return self._listener.address, not was_woken and len(self._coordinator) > 0 and self._waits

    def on_step_ended(self) -> None:
        self._last_was_empty = bool(self._in_flight) and self._in_flight.popleft().is_empty

    def on_steps_lost(self) -> None:
        self._in_flight.clear()
        self._last_was_empty = False

    @property
    def _has_new_commands(self) -> bool:
        """Each verdict makes one too, by which the ranks forget the job."""
        return self._coordinator.last_command > self._sent_command

    @property
    def _waits(self) -> bool:
        return (
            self._listener is not None
            and self._listener.hears_every_rank
            and all(step.is_empty for step in self._in_flight)
            and not self._core.must_poll
            and self._only_waits()
        )

    def _pause(self, poll_s: float) -> None:
        if self._has_new_commands or any(step.has_news for step in self._in_flight):
            return
        # A rank sends no wakeup during a step that computes, so an empty one must have reported.
        is_acknowledged = self._coordinator.last_seen_command == self._sent_command
        may_sleep = self._last_was_empty and is_acknowledged and self._waits
        self._core.wait_for_input(MAX_SLEEP_S if may_sleep else poll_s, lambda: self._is_woken)
