"""Which of a request's tokens and blocks a handoff covers, for each kind of cache."""

from collections.abc import Sequence
from itertools import takewhile
from operator import not_
from typing import Any

from kvferry.engines.vllm.versions import cache_groups

Blocks = list[list[int]]


class Coverage:
    def __init__(self, config: Any, cache_config: Any) -> None:
        self.groups = cache_groups(cache_config)
        # Decode runs the last token for its logits. A draft's cache for a token is made from
        # those after it, so where it looks further ahead, decode runs as many.
        self.held_back = max(1, config.num_prefill_lookahead_tokens)
        # A state cannot go back, and a window has dropped what an earlier token would need.
        self.must_stop_short = any(group.is_state or group.is_window for group in self.groups)

    def tokens(self, request: Any) -> int:
        """Of a request whose prompt is whole."""
        tokens = max(int(request.num_prompt_tokens) - self.held_back, 0)
        places = (feature.mm_position for feature in request.mm_features)
        cuts_media = any(place.offset + place.length > tokens for place in places)
        return 0 if self.must_stop_short and cuts_media else tokens

    def blocks(
        self, ids: Sequence[list[int]], tokens: int, known: int = 0
    ) -> tuple[Blocks, list[int]]:
        """The live blocks for tokens `known` to `tokens`, and how many come before them."""
        blocks, skip = [], []
        for group, own in zip(self.groups, ids, strict=True):
            end = -(-tokens // group.block_size)
            first = end - 1 if group.is_state else known // group.block_size
            if group.is_window:
                first += len(list(takewhile(not_, own[first:end])))  # Dead ones have id 0.
            blocks.append(own[first:end])
            skip.append(0 if group.is_state else first)
        return blocks, skip

    def finished_blocks(self, ids: Sequence[list[int]], computed: int, tokens: int) -> Blocks:
        """Those that no later step changes or drops, so never a window's or a state."""
        return [
            []
            if group.is_state or group.is_window
            else own[
                : -(-tokens // group.block_size)
                if computed > tokens
                else computed // group.block_size
            ]
            for group, own in zip(self.groups, ids, strict=True)
        ]


def cut_prompt(request: Any, tokens: int) -> None:
    """Make prefill stop where the handoff does. Its front end still counts the whole prompt."""
    for name in ("prompt_token_ids", "prompt_is_token_ids", "prompt_embeds"):
        if (whole := getattr(request, name)) is not None:
            setattr(request, name, whole[:tokens])
    del request._all_token_ids[tokens:]
    request.num_prompt_tokens, request.max_tokens = tokens, 1
    request.block_hashes.clear()
    request.update_block_hashes()
