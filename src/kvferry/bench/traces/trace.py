"""A trace's requests, and their prompts as a tree of shared prefixes. No I/O.

A prompt is the start of another prompt, followed by tokens of its own. So a request takes the same
memory whatever its length, and to scale lengths is to scale every position by one factor.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple


class Prompt:
    """`tokens` tokens, of which the first `shared_tokens` are those of `parent`."""

    __slots__ = ("parent", "shared_tokens", "tokens")

    def __init__(self, tokens: int, parent: "Prompt | None" = None, shared_tokens: int = 0) -> None:
        self.tokens = tokens
        self.shared_tokens: int = min(shared_tokens, tokens, parent.tokens) if parent else 0
        while parent and parent.shared_tokens >= self.shared_tokens:
            parent = parent.parent  # None of the shared tokens are its own.
        self.parent: Prompt | None = parent

    def spans(self) -> Iterator[tuple["Prompt", int, int]]:
        """Its ranges of positions, last first, each with the prompt whose own tokens they are."""
        owner: Prompt | None = self
        stop = self.tokens
        while owner:
            yield owner, owner.shared_tokens, stop
            stop, owner = owner.shared_tokens, owner.parent


class TraceRequest(NamedTuple):
    """One recorded request."""

    at_s: float
    prompt: Prompt
    output_tokens: int
    conversation: int = 0  # If the format has conversations.


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival."""

    format: str
    requests: list[TraceRequest]
    notes: list[str]  # What was left out or changed in reading.


def reusable_share(prompts: Iterable[Prompt]) -> float:
    """The share of the prompts' tokens that an unbounded prefix cache would not compute."""
    total = distinct = 0
    covered: dict[Prompt, int] = {}
    for prompt in prompts:
        total += prompt.tokens
        for owner, start, stop in prompt.spans():
            is_known, reached = owner in covered, covered.get(owner, start)
            distinct += max(stop - reached, 0)
            covered[owner] = max(stop, reached)
            if is_known:
                break
    return 1 - distinct / total if total else 0.0
