"""An engine's health, as transition tables. No I/O.

Monitors, requests, the launcher and the operator report events to `Engine.report`, which alone
applies them. Everyone else reads the frozen `Health`.

An engine gets new requests while it is `ready` and `serving`. Going down does not end the requests
that it has, since it may only be slow: the events in ABORTS do. A failed request does not take an
engine down either. It starts a cool-down, during which the scheduler prefers other engines.
An engine that is down only for being slow is used when there is no other.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

State = Literal["starting", "ready", "down"]
Drain = Literal["serving", "draining", "drained"]

# A stopping vLLM can pass its probes while it aborts every new request.
COOL_DOWN_S = 2.0
# Fewer in a row start no cool-down, or one bad request would cool every engine that it is tried on.
ERROR_REPLIES_TO_COOL = 3


class HealthEvent(Enum):
    """Something that has been observed about an engine, or asked of it."""

    READY = auto()  # It passed every check of a probe.
    SLOW = auto()  # A probe timed out, but it still answers in some way.
    DOWN = auto()  # A probe or a connection failed, or its quarantine is full.
    STOPPING = auto()  # It was told to stop.
    DEAD = auto()  # Its core is gone, silent, stuck or paused by a fault, so it is not just slow.
    LOST = auto()  # Its requests will not end: HTTP has long been silent, or its host is gone.
    RESTARTING = auto()  # The launcher is starting a new process for it.
    GAVE_UP = auto()  # The launcher could not start it.
    REQUEST_FAILED = auto()
    ERROR_REPLY = auto()  # It failed a request that may itself be at fault, so it is only counted.
    SUSPECTED = auto()  # It aborted a request, or may be why a handoff failed.
    DRAIN = auto()  # The operator asked for it, as for UNDRAIN.
    UNDRAIN = auto()
    IDLE = auto()  # It has no request from any router, and holds no offer.
    BUSY = auto()


# Event -> state before -> state after. In a state that is not listed, the event changes nothing.
_STATES: dict[HealthEvent, dict[State, State]] = {
    HealthEvent.READY: {"starting": "ready", "down": "ready"},
    HealthEvent.SLOW: {"ready": "down"},
    HealthEvent.DOWN: {"ready": "down"},
    HealthEvent.STOPPING: {"ready": "down"},
    HealthEvent.DEAD: {"ready": "down"},
    HealthEvent.RESTARTING: {"ready": "starting", "down": "starting"},
    HealthEvent.GAVE_UP: {"starting": "down", "ready": "down"},
}
_DRAINS: dict[HealthEvent, dict[Drain, Drain]] = {
    HealthEvent.DRAIN: {"serving": "draining"},
    HealthEvent.UNDRAIN: {"draining": "serving", "drained": "serving"},
    HealthEvent.IDLE: {"draining": "drained"},
    HealthEvent.BUSY: {"drained": "draining"},
}
FAILURES = frozenset((HealthEvent.REQUEST_FAILED, HealthEvent.ERROR_REPLY))
_COOLS_DOWN = frozenset((HealthEvent.REQUEST_FAILED, HealthEvent.SUSPECTED))
ABORTS = frozenset((HealthEvent.DEAD, HealthEvent.LOST))


@dataclass(frozen=True, slots=True)
class Health:
    """A snapshot of one engine's health."""

    state: State = "starting"
    drain: Drain = "serving"
    down_count: int = 0  # How often it has stopped being ready.
    down_reason: str = ""  # Why it last did, or why it has not finished starting.
    down_event: HealthEvent | None = None  # What took it down then, or STOPPING if that followed.
    is_slow: bool = False  # It is down only for being slow.
    failures: int = 0  # Requests that it failed.
    cools_until_s: float = -math.inf

    @property
    def takes_requests(self) -> bool:
        return self.state == "ready" and self.drain == "serving"

    @property
    def is_stopping(self) -> bool:
        return self.state == "down" and self.down_event is HealthEvent.STOPPING

    @property
    def is_last_resort(self) -> bool:
        return self.is_slow and self.drain == "serving"

    def after(self, event: HealthEvent, reason: str, now_s: float) -> "Health":
        if event in FAILURES | _COOLS_DOWN:
            until_s = now_s + COOL_DOWN_S if event in _COOLS_DOWN else self.cools_until_s
            failures = self.failures + (event in FAILURES)
            return replace(self, failures=failures, cools_until_s=until_s)
        if drain := _DRAINS.get(event, {}).get(self.drain):
            return replace(self, drain=drain)
        if event in _DRAINS:
            return self
        state = _STATES.get(event, {}).get(self.state, self.state)
        after = replace(self, state=state, is_slow=event is HealthEvent.SLOW and state == "down")
        if self.state == "ready" != state:
            count = self.down_count + 1
            return replace(after, down_count=count, down_reason=reason, down_event=event)
        if self.state == "starting" and reason:
            return replace(after, down_reason=reason)
        return replace(after, down_event=event) if event is HealthEvent.STOPPING else after
