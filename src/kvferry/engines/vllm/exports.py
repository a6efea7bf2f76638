"""The prefill half of the scheduler's hooks: requests with `do_remote_decode`."""

import logging
import re
from collections import Counter
from typing import Any

from vllm.v1.request import RequestStatus

from kvferry.engines.vllm.prompts import inputs_of
from kvferry.engines.vllm.shared import Shared, handoff_tokens, params_of
from kvferry.protocol.coordinator import Announce, Ended, Fill, Inputs
from kvferry.protocol.ids import is_id, new_id
from kvferry.protocol.offers import Ending
from kvferry.protocol.tickets import Endpoint, Ticket

logger = logging.getLogger(__name__)

_SAMPLE_PREFIX = re.compile(r"\A\d+_")  # what vLLM puts before the id for each of `n` samples
_COMPLETE = (
    RequestStatus.FINISHED_STOPPED,
    RequestStatus.FINISHED_LENGTH_CAPPED,
    RequestStatus.FINISHED_REPETITION,
)


class Exports:
    def __init__(self, shared: Shared) -> None:
        self.senders: tuple[Endpoint, ...] = ()  # stays empty on an engine that only consumes
        self._shared = shared
        self._handoffs: dict[Any, str] = {}  # of requests that have not finished
        self._families = _Families()
        self._held_blocks = 0

    def on_scheduled(self, request: Any) -> None:
        if request in self._handoffs or not (self.senders and self._is_wanted(request)):
            return
        given = params_of(request).get("handoff")
        if given is not None and not is_id(given):
            logger.warning("request %r: ignoring a malformed handoff id", request.request_id)
        handoff = self._handoffs[request] = given if is_id(given) else self._families.id_of(request)
        if self._tokens(request):
            task = Announce(handoff, self._inputs(request))
            self._shared.coordinator.announce(request, task)
            self._families.join(request, handoff)

    def on_finished(
        self, request: Any, blocks: list[list[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Return whether the blocks are held, and the params for the decode leg."""
        shared, tokens = self._shared, self._tokens(request)
        if (handoff := self._handoffs.pop(request, None)) is None:
            return False, None
        if request.status not in _COMPLETE or request.num_computed_tokens < tokens:
            shared.coordinator.stop_export(request)
            return False, None
        task = self._fill(blocks, tokens)
        if held := shared.coordinator.fill(request, task):
            self._count_held(task, 1)
        # Even with nothing to offer there is a ticket: a batch's other prompts depend on it.
        ticket = Ticket(handoff, self.senders, shared.settings.lease_s)
        return held, self._params(request, shared.secret.signer.sign(ticket))

    def on_ended(self, ended: Ended[Any]) -> bool:
        """True if the request's blocks were held, and may now be freed."""
        self._families.leave(ended.request)
        unpulled = (one.code for one in ended.verdict.outcomes if one.code != Ending.PULLED)
        self._shared.stats.count("offers", next(unpulled, Ending.PULLED.value))
        if isinstance(ended.blocks, Fill):
            self._count_held(ended.blocks, -1)
        return ended.blocks is not None

    def _count_held(self, task: Fill, sign: int) -> None:
        self._held_blocks += sign * sum(map(len, task.blocks))
        self._shared.stats.set_held_blocks(self._held_blocks)

    # What is offered. A capture engine differs in these.

    def _is_wanted(self, request: Any) -> bool:
        return bool(params_of(request).get("do_remote_decode"))

    def _inputs(self, request: Any) -> Inputs:
        return inputs_of(request, self._shared.config)

    def _tokens(self, request: Any) -> int:
        return handoff_tokens(request)

    def _fill(self, blocks: list[list[int]], tokens: int) -> Fill:
        return Fill(self._shared.covering(blocks, tokens), tokens)

    def _params(self, request: Any, ticket: str) -> dict[str, Any]:
        return {"do_remote_prefill": True, "do_remote_decode": False, "ticket": ticket}


class _Families:
    """Gives the `n` samples of a prompt one random handoff id where no router has given one.

    The reply carries one sample's ticket only, and the others' offers would wait for their lease.
    A request id merely groups here: whatever shares a handoff by mistake differs in its binding.
    """

    def __init__(self) -> None:
        self._ids: dict[str, str] = {}
        self._sizes: Counter[str] = Counter()

    def id_of(self, request: Any) -> str:
        return self._ids.get(_family(request)) or new_id()

    def join(self, request: Any, handoff: str) -> None:
        if family := _family(request):
            self._ids[family] = handoff
            self._sizes[family] += 1

    def leave(self, request: Any) -> None:
        if family := _family(request):
            self._sizes[family] -= 1
            if not self._sizes[family]:
                del self._sizes[family], self._ids[family]


def _family(request: Any) -> str:
    prefix = _SAMPLE_PREFIX.match(request.request_id)
    return request.request_id[prefix.end() :] if prefix else ""
