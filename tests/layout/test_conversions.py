"""Pulls between unlike engines, over real sockets, beside a naive reference."""

import random
import sys
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

import kvferry
from kvferry.layout import Cache, Cuts, Place, Section, Shard
from kvferry.layout.matching import HeadSlice, check_engines, match
from kvferry.layout.selection import Selection
from kvferry.protocol.tickets import Ticket
from kvferry.transfer.secret import load_secret
from tests.layout.engines import CUTS, RankCache, Shape
from tests.transfer.ends import BINDING, WAIT_S, always_stripe, failure


def ticket_for(handoff, senders, stages, shards=1):
    endpoints = tuple(sender.endpoint for sender in senders)
    return load_secret().signer.sign(Ticket(handoff, endpoints, 30, stages=stages, shards=shards))


def random_blocks(rng, cache, tokens, pool):
    return [rng.sample(range(pool), -(-tokens // cache.shape.block_tokens)) for _ in cache.groups]


def as_tensors(arguments):
    import torch

    layers = {name: torch.from_numpy(array) for name, array in arguments["layers"].items()}
    return arguments | {"layers": layers, "device": "cpu"}


def hand_off(seed, most_ranks, staged=False, named=None):
    rng = random.Random(seed)
    heads, layers, tokens = rng.choice((1, 2, 4, 6, 8, 16)), rng.randint(1, 4), rng.randint(1, 30)
    source, target = (Shape.random(rng, heads, layers, most_ranks) for _ in range(2))
    handoff, pool, spills = kvferry.new_id(), tokens + 2, rng.random() < 0.3
    prepare, offers, senders = as_tensors if staged else dict, [], []
    with ExitStack() as stack:
        for place in source.places():
            cache = RankCache(source, place, heads, pool)
            blocks = random_blocks(rng, cache, tokens, pool)
            for row, right in cache.rows(blocks, range(tokens)):
                row[:] = right
            options = prepare(cache.arguments) | {
                "spill_bytes": spills << 20,
                "spill_after_s": 1e-6,
                "transport": named or "auto",
                "trusted_network": bool(named),
            }
            senders.append(stack.enter_context(kvferry.Sender(**options)))
            offers.append(
                senders[-1].offer(blocks, binding=BINDING, handoff=handoff, tokens=tokens)
            )
            if spills:
                assert offers[-1].released.result(WAIT_S) == "spilled"
                for layer in cache.layers.values():
                    layer[:] = -1
        ticket = ticket_for(handoff, senders, len(source.stages), source.shards)
        skip = rng.randrange(-(-tokens // target.block_tokens))
        for place in target.places():
            cache = RankCache(target, place, heads, pool)
            blocks, transport = random_blocks(rng, cache, tokens, pool), rng.choice(("shm", "tcp"))
            receiver = stack.enter_context(
                kvferry.Receiver(
                    **prepare(cache.arguments),
                    transport=named or transport,
                    trusted_network=bool(named),
                )
            )
            wanted = [ids[skip:] for ids in blocks]
            receiver.pull(ticket, wanted, binding=BINDING, skip=skip, tokens=tokens).result(WAIT_S)
            check_rows(cache, blocks, range(skip * target.block_tokens, tokens))
        endings = {offer.released.result(WAIT_S) for offer in offers}
        assert endings == {"spilled" if spills else "pulled"}


def check_rows(cache, blocks, tokens):
    """The rows are right, and nothing was written but them and the rest of their last block."""
    for row, right in cache.rows(blocks, tokens):
        np.testing.assert_array_equal(row, right)
    end = len(blocks[0]) * cache.shape.block_tokens
    for row, _ in cache.rows(blocks, range(tokens.start, end)):
        row[:] = 0
    assert not any(layer.any() for layer in cache.layers.values())


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(s, marks=pytest.mark.long) for s in range(30, 150))]
)
def test_every_row_arrives_between_engines_of_up_to_16_ranks(seed, pytestconfig):
    hand_off(seed, most_ranks=16, named=pytestconfig.getoption("--transport"))


@pytest.mark.parametrize("seed", range(10))
def test_and_by_the_device_path(seed, monkeypatch):
    monkeypatch.setattr("kvferry.transfer.staged_memory.CHUNK_BYTES", 256)
    hand_off(seed, most_ranks=4, staged=True)


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_and_in_stripes(seed, staged, monkeypatch):
    always_stripe(monkeypatch)
    hand_off(seed, most_ranks=4, staged=staged)


def layout(heads=2, tokens=4, ranks=1, cuts=CUTS, token_major=False, names="ab", content=4):
    shape = (3, 1, tokens, heads, content) if token_major else (3, 1, heads, tokens, content)
    arrays = {name: np.zeros(shape).swapaxes(2, 2 + token_major) for name in names}
    return Cache(arrays, cuts=dict.fromkeys(names, cuts), place=Place(0, ranks)).layout


OPAQUE, STATE = Cuts("packed", by_head=True), Cuts("state", is_state=True)


@pytest.mark.parametrize(
    ("sender", "receiver", "words"),
    [
        ({"tokens": 8, "cuts": OPAQUE}, {"cuts": OPAQUE}, "block_size is 8 at the sender and 4"),
        ({"token_major": True, "cuts": OPAQUE}, {"cuts": OPAQUE}, "axis_order is"),
        ({"cuts": OPAQUE}, {}, "packing of layer 'a' is 'packed' at the sender and 'rows' here"),
        ({"ranks": 2, "cuts": STATE}, {"cuts": STATE}, "tensor_parallel_size is 2 at the sender"),
        ({"ranks": 2}, {}, "heads of layer 'a' is '2 on each of 2 ranks' at the sender"),
        ({"content": 8}, {}, "a head's size in layer 'a' is 8"),
        ({"names": "a"}, {}, "layer 'b' is here and not at the sender"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_name(sender, receiver, words):
    with pytest.raises(kvferry.TransferError, match=words):
        check_engines([layout(**sender)], [layout(**receiver)])


def sectioned(ranks, *sections):
    cuts = replace(STATE, packing=f"of {ranks}", family="state", sections=sections)
    return {"ranks": ranks, "cuts": cuts, "heads": 1, "tokens": 1, "content": 64 // ranks}


@pytest.mark.parametrize(
    "section",
    [Section(0, 4, 256), Section(0, 2, 16, 4, 16), Section(8, 2, 16), Section(-16, 2, 16)],
)
def test_a_section_must_lie_within_its_state(section):
    with pytest.raises(kvferry.ConfigError, match="does not fit layer 'a'"):
        layout(**sectioned(1, section))


def test_states_of_other_lengths_are_refused():
    longer, shorter = (
        sectioned(1, Section(0, 8, 16, 4, 128)),
        sectioned(2, Section(0, 4, 16, 3, 64)),
    )
    with pytest.raises(kvferry.TransferError, match="same number of speculative tokens"):
        check_engines([layout(**longer)], [layout(**shorter)])


NEW = {"family": "rows", "shard": Shard()}
HYBRID = replace(OPAQUE, needs_zeroing=True, by_token_if_zeroed=True, **NEW)


class ReleasedHeadSlice(msgspec.Struct, array_like=True):
    layers: tuple[int, ...]
    first_head: int
    heads: int
    unit: int
    by_head: bool


def as_released(cuts):
    return Cuts(cuts.packing, cuts.by_head, cuts.by_token, cuts.is_state)


@pytest.mark.parametrize(
    ("sender", "receiver", "is_possible"),
    [
        ({"cuts": replace(CUTS, **NEW), "tokens": 8}, {"cuts": replace(CUTS, **NEW)}, True),
        ({"cuts": HYBRID}, {"cuts": HYBRID}, True),
        (sectioned(1, Section(0, 2, 256)), sectioned(1, Section(0, 2, 256)), True),
        ({"cuts": HYBRID, "tokens": 8}, {"cuts": HYBRID}, False),
        ({"cuts": replace(CUTS, **NEW)}, {"cuts": replace(CUTS, packing="other", **NEW)}, False),
        ({"cuts": replace(CUTS, **NEW)}, {"cuts": replace(CUTS, shard=Shard(0, 2))}, False),
        (sectioned(1, Section(0, 2, 256)), sectioned(2, Section(0, 1, 256)), False),
    ],
)
def test_a_sender_of_the_first_release_is_asked_only_what_it_knows(sender, receiver, is_possible):
    assert match(layout(**receiver), layout(**sender)).sender_slices
    released = layout(**sender | {"cuts": as_released(sender["cuts"])})
    if is_possible:
        slices = match(layout(**receiver), released).sender_slices
        read = msgspec.msgpack.decode(msgspec.msgpack.encode(slices), type=list[ReleasedHeadSlice])
        assert [HeadSlice(*msgspec.structs.astuple(one)) for one in read] == slices
    else:
        with pytest.raises(kvferry.TransferError):
            match(layout(**receiver), released)


@pytest.fixture
def two_to_one():
    """Two senders of a head each, and a receiver of both."""
    shapes = [Shape(ranks, [[0, 1]], 1, 1, 4, False, 0) for ranks in (2, 1)]
    caches = [RankCache(shape, place, 2, 4) for shape in shapes for place in shape.places()]
    with ExitStack() as stack:
        senders = [stack.enter_context(kvferry.Sender(**one.arguments)) for one in caches[:2]]
        yield senders, stack.enter_context(kvferry.Receiver(**caches[2].arguments))


def test_one_missing_sender_fails_the_pull_and_frees_the_other(two_to_one):
    senders, receiver = two_to_one
    offer = senders[0].offer([1], binding=BINDING, tokens=4)
    ticket = ticket_for(offer.handoff, senders, 1)
    failure(receiver.pull(ticket, [0], binding=BINDING, tokens=4), "no_offer")
    assert offer.released.result(WAIT_S) in ("pulled", "declined")


def test_a_ticket_that_leaves_out_a_sender_is_no_success(two_to_one):
    senders, receiver = two_to_one
    offer = senders[0].offer([1], binding=BINDING, tokens=4)
    assert "not at the sender" in failure(
        receiver.pull(offer.ticket, [0], binding=BINDING, tokens=4), "layout"
    )


def test_a_cache_with_cuts_needs_the_number_of_tokens(two_to_one):
    for tokens in (None, 5):
        with pytest.raises(kvferry.UsageError, match="needs `tokens`"):
            two_to_one[1].pull("ticket", [0], binding=BINDING, tokens=tokens)


@pytest.mark.parametrize(
    "change",
    [
        *({"layers": (2,)}, {"layers": ()}, {"first_head": 1}, {"heads": 3}, {"unit": 3}),
        *({"section": 0}, {"peer": Shard(0, 2, 2)}),
    ],
)
def test_a_peer_cannot_select_memory_beyond_the_cache(change):
    cache = Cache(**RankCache(Shape(1, [[0, 1]], 1, 1, 4, False, 0), Place(), 2, 4).arguments)
    one = HeadSlice((0, 1), 0, 2, 4, False)
    with pytest.raises(kvferry.TransferError, match="does not fit"):
        Selection(cache, [replace(one, **change)])
    for tokens in (range(4), range(4, 12), range(5, 8)):
        with pytest.raises(kvferry.TransferError, match="the blocks hold"):
            Selection(cache, [one]).plan([[3]], [1], [tokens])


def test_planning_runs_no_python_for_each_block():
    cache = Cache(**RankCache(Shape(1, [[0, 1]], 1, 2, 4, True, 0), Place(), 2, 5000).arguments)
    selection = Selection(cache, [HeadSlice((0, 1), 0, 2, 2, True)])

    def lines_run(blocks):
        lines, checked = [], cache.check(list(range(blocks)))

        def trace(*_):
            lines.append(None)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        selection.plan(checked, [0], [range(8 * blocks)])
        sys.settrace(earlier)
        return len(lines)

    assert lines_run(5000) <= lines_run(5)
