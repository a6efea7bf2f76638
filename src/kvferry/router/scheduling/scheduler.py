"""Plans one attempt: which engines, whether to disaggregate, and whether to overlap.

The decode engine is picked first, since it may have so much of the prompt that it needs no other.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Literal, NamedTuple

from kvferry.protocol.messages import Occupancy
from kvferry.router.api.errors import EngineBusy
from kvferry.router.health.engine import ROLES, Engine, Role
from kvferry.router.health.load import Reservation, Size
from kvferry.router.health.ranks import RankReservation
from kvferry.router.scheduling.budget import RetryBudget
from kvferry.router.scheduling.filters import SAMPLE_SIZE
from kvferry.router.scheduling.links import BrokenLinks
from kvferry.router.scheduling.policy import Job, Policy
from kvferry.router.scheduling.pool import Group, Pool
from kvferry.router.scheduling.ranks import RankPicker
from kvferry.router.scheduling.reuse import Holders, Reuse, ReusePlanner, by_engine

# required  Neither engine can serve alone, and both get the request at once.
# optional  Any engine can serve alone, so the prefill engine may be skipped.
# never     One engine serves.
HandoffMode = Literal["required", "optional", "never"]

DECODE_COST = 1.0
MAX_BUSY_ENGINES = 8  # After so many have refused a request, the rest are taken to be busy too.

_ANSWERING_ROLES: tuple[Role, ...] = ("decode", "prefill", "capture")
_ANSWER_TOKENS = 64  # Reserved for each answer, until the engine reports its real length.


@dataclass(slots=True)
class Query:
    """All that the scheduler knows of a request."""

    model: str | None
    kind: str | None  # Of engine. With None, any will do.
    roles: tuple[Role, ...]
    handoff: HandoffMode
    prefixes: Mapping[int, int] = field(default_factory=dict)  # The tokens of each prefix key.
    tokens: int = 0
    cost: float = 1.0  # Of its prefill.
    seqs: int = 0  # Its prompts times its samples. With none, it takes no room and never waits.
    # The keys that an engine should keep, and at which share of the prompt each ends. With none,
    # the prompt is not shared between engines.
    kept_keys: Mapping[int, float] = field(default_factory=dict)
    holders: Holders = field(default_factory=dict)  # As of its latest plan.
    skip_reason: str | None = None  # Why an optional handoff must be skipped.
    may_overlap: bool = False
    preferred_prefill: Engine | None = None
    preferred_rank: int | None = None  # Of that engine.
    # What earlier attempts have shown.
    unsuited: set[Engine] = field(default_factory=set)  # Healthy, but not for this request.
    avoided: dict[Engine, int] = field(default_factory=dict)  # Until its `down_count` changes.
    busy: dict[Engine, EngineBusy] = field(default_factory=dict)
    avoided_ranks: dict[Engine, int] = field(default_factory=dict)  # Of its last failed handoff.

    @property
    def prefill_size(self) -> Size:
        return Size(self.tokens, self.seqs, self.prefixes)

    @property
    def decode_size(self) -> Size:
        return Size(self.tokens + _ANSWER_TOKENS * self.seqs, self.seqs, self.prefixes)


class Plan(NamedTuple):
    """The engines of one attempt."""

    prefill: Engine | None  # With None there is no handoff.
    decode: Engine  # The engine that answers. For want of a decode engine it has another role.
    overlap: bool = False  # Both get the request at once.
    skipped: str | None = None  # Why an optional handoff is not made.
    # Their data-parallel ranks, where the router chooses them.
    prefill_rank: int | None = None
    decode_rank: int | None = None


class Scheduler:
    """Turns a query into a plan. It reads only the engines' snapshots and `clock`."""

    def __init__(
        self,
        pool: Pool,
        new_policy: Callable[[], Policy],
        clock: Callable[[], float],
        min_handoff_tokens: int = 0,
        overlap_tokens: int | None = None,
        fetch: bool = True,
        local_prefill: bool = True,
    ) -> None:
        self.pool, self.clock = pool, clock
        self.links, self.retry_budget = BrokenLinks(), RetryBudget(clock())
        self.reuse, self._local_prefill = ReusePlanner(self.links, fetch), local_prefill
        self.ranks = RankPicker()
        self._policies = {role: new_policy() for role in ROLES}
        self._min_handoff_tokens, self._overlap_tokens = min_handoff_tokens, overlap_tokens

    def plan(self, query: Query) -> Plan | None:
        """None if an engine that the request needs is lacking. Engines with room are preferred."""
        if (role := self._answering_role(query)) is None:
            return None
        self.find_holders(query)
        if query.handoff == "never":
            return Plan(None, self._pick(query, role, query.cost))
        if skipped := self._reason_to_skip(query):
            if query.handoff == "required":
                return None
            return Plan(None, self._pick(query, role, DECODE_COST), skipped=skipped)
        prefills = self.candidates(query, "prefill")
        decode = self._pick(query, "decode", DECODE_COST, prefills)
        if (local_s := self._local_prefill_s(query, decode)) is not None:
            self.reuse.on_local_prefill(decode, local_s, self.clock())
            return Plan(None, decode, skipped="cached")
        prefill = self._pick_prefill(query, decode)
        if query.handoff == "required":
            prefill_rank = self._pick_rank(query, prefill, query.prefill_size, query.cost)
            decode_rank = self._pick_rank(query, decode, query.decode_size, DECODE_COST)
            return Plan(prefill, decode, True, None, prefill_rank, decode_rank)
        if self.links and self.links.is_broken(prefill, decode, self.clock()):
            return Plan(None, decode, skipped="unreachable")
        return Plan(prefill, decode, self._should_overlap(query, prefill))

    def plan_reuse(self, query: Query, engine: Engine) -> Reuse:
        """How an engine of the query's plan gets the prompt's prefix."""
        return self.reuse.plan(query.holders, engine, self.clock())

    def plan_move_reuse(self, query: Query, target: Engine, source: Engine) -> Reuse:
        """How the target of a move gets the KV cache that `source` has."""
        return self.reuse.plan_move(query.holders, query.tokens, target, source)

    def find_holders(self, query: Query) -> None:
        query.holders = self.reuse.holders(query.prefixes) if query.kept_keys else {}

    def reserve(self, query: Query, plan: Plan) -> dict[Engine, Reservation]:
        """Hold the plan's room, so that the next plan counts it though nothing is sent yet."""
        if not query.seqs:
            return {}
        held = {
            plan.decode: _reserve(plan.decode, plan.decode_rank, query.decode_size, DECODE_COST)
        }
        if (prefill := plan.prefill) is not None:
            held[prefill] = _reserve(prefill, plan.prefill_rank, query.prefill_size, query.cost)
        return held

    def full_role(self, query: Query, share: float = 1.0) -> Role | None:
        """A role that the request needs, and in which no engine has room for it."""
        now_s = self.clock()
        for role, prefills in self._roles(query):
            size = query.prefill_size if prefills else query.decode_size
            peer = _any_occupancy(engines := self.candidates(query, role))
            if query.busy and all(engine in query.busy for engine in engines):
                continue  # No wait would change that, so it must not hold up the queue.
            # An engine that fails every request at once would otherwise always have room.
            all_cool_down = all(engine.health.cools_until_s > now_s for engine in engines)
            if not any(
                (all_cool_down or engine.health.cools_until_s <= now_s)
                and engine.load.has_room(size, share, peer)
                and not (prefills and engine.load.has_backlog(size, share, peer))
                and not self.is_busy(query, engine)
                for engine in engines
            ) and not (prefills and self.needs_no_prefill(query, share)):
                return role
        return None

    def needs_no_prefill(self, query: Query, share: float) -> bool:
        """So that a conversation's next turn does not queue behind cold prompts."""
        self.find_holders(query)
        decodes = self.candidates(query, "decode")
        best = next((cache.engine for cache in query.holders if cache.engine in decodes), None)
        if best is None or self._reason_to_skip(query):
            return False
        if not best.load.has_room(query.decode_size, share):
            return False
        return self._local_prefill_s(query, best) is not None

    def refusal(self, query: Query) -> EngineBusy | None:
        """What an engine said, if all engines of a role that the request needs are busy."""
        if len(query.busy) >= MAX_BUSY_ENGINES:
            return next(reversed(query.busy.values()))
        for role, _ in self._roles(query):
            engines = self.candidates(query, role)
            if all(self.is_busy(query, engine) for engine in engines):
                return query.busy.get(engines[0], engines[0].load.refusal)
        return None

    def queue_places(self, query: Query) -> float:
        """How many requests may wait, if the engines have limits such as --max-num-queued-reqs."""
        places = 0
        for engine in self.candidates(query, self._answering_role(query)):
            if (report := engine.load.occupancy) is None or report.max_queued_seqs is None:
                return math.inf
            places += max(report.max_queued_seqs - engine.load.seqs, 0)
        return places

    def is_busy(self, query: Query, engine: Engine) -> bool:
        return engine in query.busy or engine.load.is_busy(query.seqs or 1, self.clock())

    def replace_decode(self, query: Query, plan: Plan) -> Engine | None:
        """Another engine of the same role for a plan that is under way, unless all are busy."""
        role = "decode" if plan.prefill else self._answering_role(query)
        if role is None or len(query.busy) >= MAX_BUSY_ENGINES:
            return None
        if all(self.is_busy(query, engine) for engine in self.candidates(query, role)):
            return None
        return self._pick(query, role, DECODE_COST, [plan.prefill] if plan.prefill else [])

    def pick_move_target(self, query: Query, source: Engine) -> Engine | None:
        """Where a running request could go on. The query must rule out `source`."""
        role, is_leaving = self._answering_role(query), not source.health.takes_requests
        if role is None or not (role == "decode" or is_leaving):
            return None
        target = self._pick(query, role, DECODE_COST)
        has_room = target.load.has_room(query.decode_size) and not self.is_busy(query, target)
        return target if has_room or source.health.is_stopping else None

    def pick_least_loaded(self, query: Query) -> Engine | None:
        """For a small request of the router's own, such as /detokenize."""
        now_s, engines = self.clock(), self.candidates(query)
        return min(
            engines, key=lambda e: (e.health.cools_until_s > now_s, e.load.work), default=None
        )

    def ready(self, query: Query, role: Role | None = None) -> Group:
        roles = query.roles if role is None else (role,) if role in query.roles else ()
        return self.pool.ready(query.model, roles, query.kind)

    def candidates(self, query: Query, role: Role | None = None) -> Group:
        """The ready engines, less those that earlier attempts have ruled out."""
        ready = self.ready(query, role)
        if not query.unsuited and not query.avoided:
            return ready
        return Group(
            engine
            for engine in ready
            if engine not in query.unsuited
            if query.avoided.get(engine) != engine.health.down_count
        )

    def _answering_role(self, query: Query) -> Role | None:
        for role in ("decode",) if query.handoff == "required" else _ANSWERING_ROLES:
            if self.candidates(query, role):
                return role
        return None

    def _roles(self, query: Query) -> list[tuple[Role, bool]]:
        """The roles that a plan would use, and whether each would only prefill."""
        if (role := self._answering_role(query)) is None:
            return []
        if query.handoff == "never" or self._reason_to_skip(query):
            return [(role, False)]
        return [(role, False), ("prefill", True)]

    def _reason_to_skip(self, query: Query) -> str | None:
        if query.handoff == "optional" and query.skip_reason:
            return query.skip_reason
        if query.handoff == "optional" and query.tokens < self._min_handoff_tokens:
            return "short_prompt"
        if not self.candidates(query, "decode"):
            return "no_decode"
        return None if self.candidates(query, "prefill") else "no_prefill"

    def _local_prefill_s(self, query: Query, decode: Engine) -> float | None:
        if not (self._local_prefill and query.holders and query.handoff == "optional"):
            return None
        if query.seqs > 1:
            return None  # Each sample would fetch for itself.
        # The prefill engines that would be quickest: the best holder, and the least loaded.
        engines = self.candidates(query, "prefill")
        holders = (cache.engine for cache in query.holders if cache.engine in engines)
        rivals = [*islice(holders, 1), min(engines[:SAMPLE_SIZE], key=lambda one: one.load.work)]
        return self.reuse.local_prefill_s(query.holders, query.tokens, decode, rivals, self.clock())

    def _job(self, query: Query, role: Role, cost: float) -> Job:
        cached = by_engine(query.holders)
        for rank, tokens in self.ranks.holders(query.prefixes, role).items():
            cached.setdefault(rank.engine, tokens)
        return Job(query.prefixes, cost, self.clock(), cached)

    def _pick_rank(self, query: Query, engine: Engine, size: Size, cost: float) -> int | None:
        if not engine.ranks:
            return None
        preferred = query.preferred_rank if engine is query.preferred_prefill else None
        if preferred is not None and preferred < len(engine.ranks):
            rank = engine.ranks[preferred]
        else:
            job = Job(query.prefixes, cost, self.clock())
            rank = self.ranks.pick(engine, job, size, query.avoided_ranks.get(engine))
        self.ranks.on_pick(rank, query.kept_keys)
        return rank.number

    def _should_overlap(self, query: Query, prefill: Engine) -> bool:
        if self._overlap_tokens is None or query.tokens < self._overlap_tokens:
            return False
        # An early ticket names the senders, which only the engine's status port can tell.
        return bool(query.may_overlap and prefill.info.status and prefill.info.status.senders)

    def _pick_prefill(self, query: Query, decode: Engine) -> Engine:
        engines, preferred = self.candidates(query, "prefill"), query.preferred_prefill
        if preferred and preferred in engines:
            return preferred
        job, size = self._job(query, "prefill", query.cost), query.prefill_size
        needs = self._needs(query, engines, size)
        if self.links:
            needs.insert(0, lambda one: not self.links.is_broken(one, decode, job.now_s))
        return self._policies["prefill"].pick(engines, job, needs)

    def _pick(
        self, query: Query, role: Role, cost: float, prefills: Sequence[Engine] = ()
    ) -> Engine:
        """The engine that answers. It should be able to reach one of `prefills`."""
        engines = self.candidates(query, role)
        job, size = self._job(query, role, cost), query.decode_size
        needs = self._needs(query, engines, size)
        if self.links and prefills:
            is_broken = self.links.is_broken
            needs.append(lambda one: not all(is_broken(p, one, job.now_s) for p in prefills))
        return self._policies[role].pick(engines, job, needs)

    def _needs(self, query: Query, engines: Group, size: Size) -> list[Callable[[Engine], bool]]:
        now_s, peer = self.clock(), _any_occupancy(engines)
        return [
            lambda engine: not self.is_busy(query, engine),
            lambda engine: engine.health.cools_until_s <= now_s,
            lambda engine: engine.load.has_room(size, peer=peer),
        ]


def _reserve(engine: Engine, rank: int | None, size: Size, cost: float) -> Reservation:
    if rank is None:
        return Reservation(engine.load, size, cost)
    return RankReservation(engine.ranks[rank], size, cost)


def _any_occupancy(engines: Group) -> Occupancy | None:
    return next(filter(None, (engine.load.occupancy for engine in engines[:SAMPLE_SIZE])), None)
