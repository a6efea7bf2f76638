"""What the scheduler's offers and pulls share: the engine's state, and the blocks they cover."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from kvferry.engines.vllm.capture import is_capture_engine
from kvferry.engines.vllm.compat import cache_groups
from kvferry.engines.vllm.metrics import ConnectorStats
from kvferry.engines.vllm.settings import VllmSettings
from kvferry.protocol.coordinator import Coordinator
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transfer.secret import load_secret

Blocks = list[list[int]]


class SchedulerContext:
    """The config, coordinator and statistics that one engine's offers and pulls share."""

    def __init__(self, config: Any, cache_config: Any, settings: VllmSettings) -> None:
        self.config, self.settings = config, settings
        self.secret = load_secret()
        self.coverage = HandoffCoverage(config, cache_config)
        stages = config.parallel_config.pipeline_parallel_size
        self.ranks: int = config.parallel_config.tensor_parallel_size * stages
        self.stages: int = 1 if is_capture_engine(config) else stages  # that have senders
        # Requests are known by their objects: another request may reuse an id.
        self.coordinator: Coordinator[Any] = Coordinator(self.ranks)
        self.stats = ConnectorStats()
        self.senders: tuple[Endpoint, ...] = ()  # stays empty on an engine that only consumes

    def sign_ticket(self, handoff: str) -> str:
        shards = self.config.parallel_config.decode_context_parallel_size
        lease_s = self.settings.lease_s
        ticket = Ticket(handoff, self.senders, lease_s, stages=self.stages, shards=shards)
        return self.secret.signer.sign(ticket)


class HandoffCoverage:
    """Which of a request's tokens and blocks a handoff covers, for each kind of KV cache group."""

    def __init__(self, config: Any, cache_config: Any) -> None:
        self.groups = cache_groups(cache_config)
        self._sizes = [group.block_size * group.shards(config) for group in self.groups]
        # Decode runs the last token for its logits. A draft's cache for a token is made from
        # those after it, so where it looks further ahead, decode runs as many.
        self.held_back = max(1, config.num_prefill_lookahead_tokens)
        # A state cannot go back. A window or a ring has dropped what an earlier token would need.
        self.must_truncate_prompt = any(group.is_state or group.is_window for group in self.groups)
        # The groups share one pool. As vLLM does, we rate it by a sequence of the greatest length.
        longest = config.model_config.max_model_len
        self.tokens_per_block: float = longest / max(self.count_blocks(longest), 1)
        if len(self.groups) == 1 and not self.must_truncate_prompt:
            self.tokens_per_block = self._sizes[0]

    def count_blocks(self, tokens: int) -> int:
        """About how many blocks a sequence of this length holds, over all groups."""
        count = 0
        for group, size in zip(self.groups, self._sizes, strict=True):
            kept = min(tokens, group.window_tokens or tokens) if group.is_window else tokens
            count += 1 if group.is_state else -(-kept // size)
        return count

    @property
    def completes_divergent_hits(self) -> bool:
        """Whether vLLM may take full attention's prefix hit though the state lags behind it.

        It reports that one hit only. If other attention lagged too, a part of a block could pass
        for all of it, and the scheduler would fail an assertion.
        """
        cached = [one for one in self.groups if one.lookup is not None and not one.is_state]
        return all(not one.is_window and one.lookup == cached[0].lookup for one in cached)

    @property
    def is_prefix_cached(self) -> bool:
        """Whether the prefix cache holds all that a request needs to go on."""
        # DFlash caches a window only before the end of a prompt, where no prefix ends.
        partial = {"CircularBuffer", "DFlashSlidingWindow"}
        return all(one.lookup is not None and partial.isdisjoint(one.kinds) for one in self.groups)

    def tokens(self, request: Any) -> int:
        """How many tokens are handed off. The request's prompt must not be truncated yet."""
        tokens = max(int(request.num_prompt_tokens) - self.held_back, 0)
        places = (feature.mm_position for feature in request.mm_features)
        cuts_media = any(place.offset + place.length > tokens for place in places)
        return 0 if self.must_truncate_prompt and cuts_media else tokens

    def offered(self, ids: Sequence[list[int]], tokens: int) -> tuple[Blocks, list[int]]:
        """The live blocks for so many tokens, and how many come before them."""
        blocks, skip = [], []
        for group, size, own in zip(self.groups, self._sizes, ids, strict=True):
            end = 1 if group.is_ring else -(-tokens // size)
            # Dead blocks have id 0. DFlash may keep live ones between them, from earlier steps.
            live = own[end - 1 : end] if group.is_state else list(takewhile(bool, own[:end][::-1]))
            blocks.append(live[::-1])
            skip.append(0 if group.is_state else end - len(live))
        return blocks, skip

    def missing(self, allocated: Any, tokens: int, known: int) -> tuple[Blocks, list[int]]:
        """Like `offered`, less the blocks of a local prefix hit of `known` tokens.

        A window that stays out of the prefix cache has no part in that hit. Only a block that was
        found there has a hash already.
        """
        blocks, skip = self.offered(allocated.get_block_ids(), tokens)
        for at, (group, size) in enumerate(zip(self.groups, self._sizes, strict=True)):
            if not group.is_state:
                within = allocated.blocks[at][skip[at] : known // size]
                found = len(list(takewhile(lambda block: block.block_hash is not None, within)))
                blocks[at], skip[at] = blocks[at][found:], skip[at] + found
        return blocks, skip

    def finished_blocks(self, ids: Sequence[list[int]], computed: int, tokens: int) -> Blocks:
        """Those that no later step changes or drops, so never a window's or a state."""
        return [
            []
            if group.is_state or group.is_window
            else own[: -(-tokens // size) if computed > tokens else computed // size]
            for group, size, own in zip(self.groups, self._sizes, ids, strict=True)
        ]
