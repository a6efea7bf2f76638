"""Random engines that hold the same model's cache, each divided and laid out in its own way."""

import itertools
from dataclasses import dataclass

import numpy as np

from kvferry.layout import Cuts, Place

CONTENT = 4
CUTS = Cuts("rows", by_head=True, by_token=True)


def value(layer, head, token):
    """The naive reference: what belongs in each row."""
    return 1 + np.arange(CONTENT) + CONTENT * (token + 1000 * (head + 100 * layer))


@dataclass
class Shape:
    """Of one engine."""

    ranks: int
    stages: list[list[int]]  # the layers of each
    groups: int
    parts: int
    part_tokens: int
    token_major: bool
    padding: int

    @classmethod
    def random(cls, rng, heads, layers, most_ranks=16):
        sizes = [n for n in range(1, most_ranks + 1) if not heads % n or not n % heads]
        ranks = rng.choice(sizes)
        edges = rng.sample(range(1, layers), rng.randrange(min(layers, most_ranks // ranks, 3)))
        bounds = itertools.pairwise([0, *sorted(edges), layers])
        stages = [list(range(*one)) for one in bounds]
        sizes = rng.choice((1, 2)), rng.choice((1, 1, 2)), rng.choice((1, 2, 3, 4, 8))
        return cls(ranks, stages, *sizes, rng.random() < 0.5, rng.choice((0, 3)))

    @property
    def block_tokens(self):
        return self.parts * self.part_tokens

    def places(self):
        stages = len(self.stages)
        return [Place(r, self.ranks, s, stages) for s in range(stages) for r in range(self.ranks)]


class RankCache:
    def __init__(self, shape, place, heads, blocks):
        self.shape, self.place, self.numbers = shape, place, shape.stages[place.stage]
        count = max(heads // place.ranks, 1)
        self.heads = range(first := place.rank * heads // place.ranks, first + count)
        self.layers = {f"layer {number}": self._array(blocks, count) for number in self.numbers}
        by_group = [[n for n in self.numbers if n % shape.groups == g] for g in range(shape.groups)]
        self.groups = [group for group in by_group if group]

    @property
    def arguments(self):
        groups = [[f"layer {number}" for number in group] for group in self.groups]
        cuts = dict.fromkeys(self.layers, CUTS)
        return {"layers": self.layers, "groups": groups, "cuts": cuts, "place": self.place}

    def rows(self, blocks, tokens):
        """Each row of these tokens, with what belongs in it. `blocks` are all, by group."""
        for group, ids in zip(self.groups, blocks, strict=True):
            for number, token, head in itertools.product(group, tokens, self.heads):
                block, within = divmod(token, self.shape.block_tokens)
                part, at = divmod(within, self.shape.part_tokens)
                layer = self.layers[f"layer {number}"]
                yield layer[ids[block], part, head - self.heads[0], at], value(number, head, token)

    def _array(self, blocks, heads):
        shape = self.shape
        middle = (shape.part_tokens, heads) if shape.token_major else (heads, shape.part_tokens)
        size = shape.parts * heads * shape.part_tokens * CONTENT
        pages = np.zeros((blocks, size + shape.padding), np.int32)[:, :size]
        array = pages.reshape(blocks, shape.parts, *middle, CONTENT)
        return array.swapaxes(2, 3) if shape.token_major else array
