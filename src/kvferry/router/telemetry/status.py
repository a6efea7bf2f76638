"""The bodies of /status and /status/history, for the router and the commands that read them.

Field names are the JSON keys. Defaults let the answer of an older router decode.
"""

import msgspec

# The outcomes that are no failure.
HARMLESS_PULLS = ("ok", "unneeded", "cancelled")
HARMLESS_FETCHES = (*HARMLESS_PULLS, "miss", "busy")


class EngineSummary(msgspec.Struct):
    """One engine, as the router sees it."""

    url: str
    role: str
    state: str
    kind: str | None = None  # Once it is known.
    models: list[str] = []
    outstanding: int = 0
    requests: int = 0
    failures: int = 0
    held_blocks: int | None = None
    quarantined_blocks: int = 0
    spilled_bytes: int = 0
    cache_usage: float | None = None


class Mismatch(msgspec.Struct):
    """Prefill and decode engines between which every handoff would be refused, and why."""

    prefill: list[str]
    decode: list[str]
    text: str


class RecentFault(msgspec.Struct, kw_only=True):
    """Something that went wrong with an engine, `age_s` seconds ago."""

    age_s: float = 0
    engine: str | None = None
    text: str


class RouterStatus(msgspec.Struct, kw_only=True):
    """A router's state, its engines, and its totals since it started."""

    state: str = "serving"
    engines: list[EngineSummary]
    mismatches: list[Mismatch] = []
    uptime_s: float = 0
    in_flight: int = 0
    queued: int = 0  # Of those, the ones that wait for an engine with room.
    requests: int = 0
    handoffs: int = 0
    overlaps: int = 0
    retries: int = 0
    resumes: int = 0
    moves: int = 0
    errors: int = 0
    first_token_ms: dict[str, float | None] = {}  # The last minute's mean TTFT, by phase.
    pulls: dict[str, int] = {}  # By outcome.
    pulled_bytes: dict[str, int] = {}  # By transport.
    fetches: dict[str, int] = {}  # By outcome.
    prefill_tokens: dict[str, int] = {}  # By source: computed, local or fetched.
    predicted_tokens: int = 0  # What routers expected of local and fetched together.
    faults: list[RecentFault] = []  # The latest first.


class Percentiles(msgspec.Struct, gc=False):
    """Of `count` latencies, in milliseconds. Each is within a tenth of the true one."""

    count: int
    p50: float
    p90: float
    p99: float


class Interval(msgspec.Struct, gc=False):
    """What happened in the `seconds` before the router's uptime was `end_s`."""

    end_s: float
    seconds: float
    in_flight: int = 0  # Of these three, the highest that was seen.
    queued: int = 0
    engines_down: int = 0
    requests: int = 0
    errors: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # Of those, the ones that were found locally or fetched.
    output_tokens: int = 0
    ttft_ms: Percentiles | None = None
    itl_ms: Percentiles | None = None
    queue_wait_ms: Percentiles | None = None


class HistoryReply(msgspec.Struct, kw_only=True):
    """A router's recent past."""

    uptime_s: float
    step_s: float
    last_minute: Interval
    intervals: list[Interval]  # The oldest first.
