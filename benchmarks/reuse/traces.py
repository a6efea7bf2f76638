"""Two public traces as whole blocks, and the parts of them that CPU engines can replay."""

import itertools
import math
import random
from collections import defaultdict
from typing import NamedTuple

from kvferry.bench.traces import read_trace
from kvferry.bench.traces.hashed import AGENT_BLOCK_TOKENS, MOONCAKE_BLOCK_TOKENS


class Request(NamedTuple):
    at_s: float
    conversation: int
    blocks: tuple[int, ...]  # Two prompts share a number only if they are the same up to there.
    answer_tokens: int


class Trace(NamedTuple):
    """Requests in order of arrival."""

    name: str
    block_tokens: int
    requests: list[Request]

    @property
    def prompt_tokens(self):
        return self.block_tokens * sum(len(one.blocks) for one in self.requests)

    @property
    def distinct_tokens(self):
        return self.block_tokens * len(set().union(*(one.blocks for one in self.requests)))

    def conversations(self):
        found = defaultdict(list)
        for request in self.requests:
            found[request.conversation].append(request)
        return list(found.values())

    def of(self, conversations):
        return self._replace(requests=sorted(one for turns in conversations for one in turns))


def read_mooncake(folder):
    """All its prompts begin with the same block, so the second one names the conversation."""
    path, size = folder / "mooncake" / "conversation_trace.jsonl", MOONCAKE_BLOCK_TOKENS
    requests = (
        Request(one.at_s, blocks[:2][-1], blocks, one.output_tokens)
        for one, blocks in _with_blocks(read_trace(path), size, math.ceil)
    )
    return Trace("Mooncake", size, sorted(requests))


def read_agents(folder):
    """Unlike Mooncake's, a prompt's last, partial block has no hash."""
    path, size = folder / "weka-claude-code", AGENT_BLOCK_TOKENS
    requests = (
        Request(one.at_s, one.conversation, blocks, one.output_tokens)
        for one, blocks in _with_blocks(read_trace(path), size, math.floor)
    )
    return Trace("Agents", size, sorted(requests))


def shortened(trace, factor, max_tokens, turns=None):
    """Each conversation's first `turns`, `factor` times shorter, unless they are still too long."""
    trace = trace._replace(block_tokens=trace.block_tokens // factor)
    heads = (requests[:turns] for requests in trace.conversations())
    max_blocks = max_tokens // trace.block_tokens
    return trace.of(head for head in heads if all(len(one.blocks) <= max_blocks for one in head))


def sampled(trace, distinct_tokens):
    """Whole conversations, drawn at random until they have so many distinct tokens."""
    left, drawn, blocks = trace.conversations(), [], set()
    random.Random(0).shuffle(left)
    while left and len(blocks) * trace.block_tokens < distinct_tokens:
        drawn.append(left.pop())
        blocks.update(*(one.blocks for one in drawn[-1]))
    return trace.of(drawn)


def _with_blocks(trace, block_tokens, rounded):
    numbers, own = itertools.count(), {}
    for request in trace.requests:
        blocks = []
        for owner, *positions in reversed(list(request.prompt.spans())):
            start, stop, end = (rounded(at / block_tokens) for at in (*positions, owner.tokens))
            if owner not in own:
                own[owner] = list(itertools.islice(numbers, end - start))
            blocks += own[owner][: stop - start]
        if blocks:
            yield request, tuple(blocks)
