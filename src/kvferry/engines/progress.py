"""How long an engine has had work without ending a step."""

import time
from collections.abc import Callable, Hashable


class Progress:
    """The engine's thread tells it what happens. Any thread may read `step_s`.

    Requests count as work beside steps, since an engine can also stick between two steps.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._steps = 0
        self._requests: set[Hashable] = set()
        self._since_s: float | None = None

    @property
    def step_s(self) -> float:
        since_s = self._since_s
        return 0.0 if since_s is None else self._clock() - since_s

    def on_request(self, request: Hashable) -> None:
        self._requests.add(request)
        self._update()

    def on_finished(self, request: Hashable) -> None:
        self._requests.discard(request)
        self._update()

    def on_step_begun(self) -> None:
        self._steps += 1
        self._update()

    def on_step_ended(self) -> None:
        # Not below 0: what is salvaged of a lost step ends after `on_steps_lost`.
        self._steps, self._since_s = max(self._steps - 1, 0), None
        self._update()

    def on_steps_lost(self) -> None:
        self._steps, self._since_s = 0, None

    def _update(self) -> None:
        if not (self._steps or self._requests):
            self._since_s = None
        elif self._since_s is None:
            self._since_s = self._clock()
