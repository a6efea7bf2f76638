"""The two formats that have a hash for each block of a prompt."""

import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, TextIO

import msgspec

from kvferry.bench.traces.records import BadLine, Time, Tokens, TraceReader, json_records
from kvferry.bench.traces.trace import Prompt, TraceRequest

MOONCAKE_BLOCK_TOKENS = 512
AGENT_BLOCK_TOKENS = 64
# The agents were recorded one by one, with pauses of up to days.
MAX_PAUSE_S = 300.0
START_WINDOW_S = 600.0

_Hash = int | str


class _Chat(msgspec.Struct):
    timestamp: Time  # In milliseconds.
    input_length: Tokens
    output_length: Tokens
    hash_ids: list[_Hash] | None = None


class _Turn(msgspec.Struct):
    t: Time
    input_length: Tokens | None = msgspec.field(name="in", default=None)
    out: Tokens | None = None
    hash_ids: list[_Hash] | None = None
    requests: "list[_Turn] | None" = None  # A sub-agent's.


class _Agent(msgspec.Struct):
    requests: list[_Turn]
    block_size: Annotated[int, msgspec.Meta(ge=1)] = AGENT_BLOCK_TOKENS
    hash_id_scope: Literal["local", "global"] = "local"


class _BlockTree:
    """Finds a prompt's longest known prefix. A hash counts only after the same earlier hashes."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, _Hash], int] = {}
        self._owners: list[Prompt | None] = [None]  # By node. The first is the root.

    def add(self, tokens: int, hashes: Sequence[_Hash], block_tokens: int) -> Prompt:
        nodes, node, known = self._nodes, 0, 0
        for one in hashes:
            if (child := nodes.get((node, one))) is None:
                break
            node, known = child, known + 1
        prompt = Prompt(tokens, self._owners[node], known * block_tokens)
        for one in hashes[known:]:
            nodes[node, one] = child = len(self._owners)
            self._owners.append(prompt)
            node = child
        return prompt


class MooncakeReader(TraceReader):
    """A JSON record for each request."""

    title = "Mooncake"

    def __init__(self, block_tokens: int = MOONCAKE_BLOCK_TOKENS) -> None:
        super().__init__()
        self._block_tokens, self._tree = block_tokens, _BlockTree()

    def read(self, file: TextIO, is_document: bool) -> int:
        before, block_tokens = len(self._requests), self._block_tokens
        for line, chat in json_records(file, is_document, _Chat):
            hashes, tokens = chat.hash_ids or (), chat.input_length
            if (len(hashes) - 1) * block_tokens > tokens:
                raise BadLine(
                    line,
                    f"{len(hashes)} hash_ids are too many for {tokens} tokens in blocks of "
                    f"{block_tokens}; give the trace's block size with --trace-block-tokens",
                )
            prompt = self._tree.add(tokens, hashes, block_tokens)
            self._requests.append(TraceRequest(chat.timestamp / 1e3, prompt, chat.output_length))
        return len(self._requests) - before


class AgentReader(TraceReader):
    """A JSON record for each conversation, with times that count from its own start."""

    title = "agent conversations"

    def __init__(self) -> None:
        super().__init__()
        self._conversations, self._rng, self._shared_tree = 0, random.Random(0), _BlockTree()

    def read(self, file: TextIO, is_document: bool) -> int:
        before = self._conversations
        for line, agent in json_records(file, is_document, _Agent):
            tree = self._shared_tree if agent.hash_id_scope == "global" else _BlockTree()
            at_s, last_s = self._rng.uniform(0, START_WINDOW_S), 0.0
            for recorded_s, turn in sorted(_turns(agent.requests, 0), key=lambda one: one[0]):
                if turn.input_length is None or turn.out is None:
                    raise BadLine(line, f"the request at t={turn.t:g} lacks `in` or `out`")
                at_s, last_s = at_s + min(recorded_s - last_s, MAX_PAUSE_S), recorded_s
                prompt = tree.add(turn.input_length, turn.hash_ids or (), agent.block_size)
                self._requests.append(TraceRequest(at_s, prompt, turn.out, self._conversations))
            self._conversations += 1
        return self._conversations - before

    def finish(self) -> tuple[list[TraceRequest], list[str]]:
        return self._requests, [
            f"Its {self._conversations:,} conversations start within {START_WINDOW_S:g} s of each "
            f"other, and their pauses are cut to {MAX_PAUSE_S:g} s."
        ]


def _turns(entries: list[_Turn], start_s: float) -> Iterator[tuple[float, _Turn]]:
    """A sub-agent's times count from its own start in some recordings, and not in others."""
    offset_s = start_s if any(entry.t < start_s for entry in entries) else 0
    for entry in entries:
        if entry.requests is None:
            yield offset_s + entry.t, entry
        else:
            yield from _turns(entry.requests, offset_s + entry.t)
