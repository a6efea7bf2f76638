"""Each kind of cache between engines that divide it differently, on SGLang's real pools."""

import pytest
import torch

from kvferry.errors import ConfigError, TransferError
from kvferry.layout.matching import check_engines
from tests.engines.sglang import pools
from tests.engines.sglang.pooled_ranks import begin, hand_off, start
from tests.engines.sglang.pools import Latent, Memory, PooledSparse, Sparse
from tests.engines.sglang.ranks import Cluster, KVPoll
from tests.support.waiting import wait_until

SAME, TP2, TP4, PP2 = {}, {"tp": 2}, {"tp": 4}, {"pp": 2}
EAGLE, MTP = {"draft": ("EAGLE", Memory)}, {"draft": ("EAGLE", Sparse)}
LATENT_DRAFT, RING = {"draft": ("EAGLE", Latent)}, {"draft": ("DFLASH", Latent)}
PAGED_RING = {"draft": ("DFLASH", Memory)}


@pytest.fixture
def cluster():
    torch.set_num_threads(1)  # These tensors are small.
    with Cluster() as cluster:
        yield cluster
        cluster.assert_idle()


def name(value):
    if isinstance(value, dict):
        return "-".join(f"{key}{name(one)}" for key, one in value.items()) or "plain"
    return value[0] if isinstance(value, tuple) else getattr(value, "__name__", str(value))


def pair(cluster, kind, prefills, decodes):
    return start(cluster, "prefill", kind, **prefills), start(cluster, "decode", kind, **decodes)


def refusal(prefill, decode):
    """What a router would say of the two, before any request."""
    layouts = [
        [r.plugin.pages.layout for r in one.ranks if not r.info.place.rank]
        for one in (prefill, decode)
    ]
    try:
        check_engines(*layouts)
    except TransferError as error:
        return error.detail
    return None


@pytest.mark.parametrize(
    ("kind", "prefills", "decodes", "spoiled"),
    [
        (Memory, TP2 | PP2, TP4, "v 4"),
        (Memory, {"pp": 3}, TP2 | PP2, "k 2"),
        (Memory, SAME, PP2, "k 5"),
        (Memory, {"cp": 2, "tp": 2, "pp": 2}, SAME, "v 1"),
        (Memory, TP2 | PP2 | EAGLE, EAGLE, "draft v 0"),
        (pools.SlidingWindow, TP2 | {"pp": 3}, TP4, "v 3"),
        (Sparse, {"tp": 8}, SAME, "index 4"),
        (Sparse, TP2 | PP2 | MTP, TP4 | MTP, "draft index 0"),
        (Sparse, {"cp": 4} | MTP, MTP, "latent 3"),
        (PooledSparse, TP2 | PP2, SAME, "tail score 5"),
        (pools.Mamba2, TP4, TP2, "convolution 1"),
        (pools.Mamba2, {"pp": 3}, TP2, "state 3"),
        (pools.OneGroup, TP2, TP4, "convolution 4"),
        (pools.OneGroup, TP4, SAME, "convolution 4"),
        (pools.DeltaNet, TP2 | PP2, TP4, "convolution 3"),
        (pools.KimiLinear, TP4, SAME, "convolution 0"),
        (pools.UnknownMixer, TP2, TP2, "convolution 0"),
        (pools.Compressed, TP2, SAME, "pending 2"),
        (pools.Compressed, {"pp": 3}, SAME, "indexer_compress_state_pools 3"),
        (pools.CompressedWithRing, PP2, TP2, "window 4"),
        (Latent, TP2 | RING, RING, "draft latent 0"),
        (Memory, TP2 | PAGED_RING, TP2 | PAGED_RING, "draft k 0"),
        (Latent, TP2 | PP2, TP4 | {"dcp": 2}, "latent 4"),
        (Latent, TP4 | {"dcp": 4}, TP2 | {"dcp": 2}, "latent 0"),
        (Latent, LATENT_DRAFT, TP2 | {"dcp": 2} | LATENT_DRAFT, "draft latent 0"),
        (pools.KimiLinear, TP2, TP4 | {"dcp": 4}, "latent 5"),
    ],
    ids=name,
)
def test_every_byte_arrives_in_its_place(cluster, kind, prefills, decodes, spoiled):
    prefill, decode = pair(cluster, kind, prefills, decodes)
    assert refusal(prefill, decode) is None
    page = decode.ranks[0].memory.allocator.page_size
    assert hand_off(prefill, decode, 1) == set()
    assert hand_off(prefill, decode, 2 * page, cached_tokens=page) == set()
    assert hand_off(prefill, decode, 2 * page + 3, spoiled=spoiled) == {spoiled}


def test_cp_ranks_that_each_keep_some_layers(cluster):
    prefill = start(cluster, "prefill", pools.SplitSparse, cp=2, enable_dsa_cache_layer_split=True)
    decode = start(cluster, "decode", Sparse, tp=2)
    assert hand_off(prefill, decode, 150, spoiled="index 4") == {"index 4"}


@pytest.mark.parametrize(
    ("kind", "draft_kind"),
    [(Memory, Memory), (Sparse, Sparse), (PooledSparse, pools.PooledIndex)],
    ids=name,
)
def test_a_draft_on_decode_takes_prefills_with_and_without_it(cluster, kind, draft_kind):
    draft = {"draft": ("EAGLE", draft_kind)}
    without, decode = pair(cluster, kind, TP2 | PP2, draft)
    assert refusal(without, decode) is None
    placed = pools.Placed(3, torch.arange(11), 0)
    drafts = {part.name for part in decode.ranks[0].memory.draft.parts(placed)}
    hidden_states = decode.ranks[0].aux.output_hidden_states[3]
    assert hand_off(without, decode, 11) == drafts
    assert not hidden_states.any()

    prefill = start(cluster, "prefill", kind, **draft)
    prefill.ranks[0].aux.output_hidden_states.fill_(0.5)
    assert hand_off(prefill, decode, 11) == set()
    assert (hidden_states == 0.5).all()


@pytest.mark.parametrize(
    ("kind", "prefills", "decodes", "message"),
    [
        (Memory, EAGLE, SAME, "a draft model is at the sender and not here"),
        (Latent, SAME, RING, "do both have the same draft?"),
        (Memory, PAGED_RING, TP2 | PAGED_RING, "tensor_parallel_size is 1 at the sender and 2"),
        (pools.UnknownMixer, TP2, SAME, "tensor_parallel_size is 2 at the sender and 1"),
    ],
    ids=name,
)
def test_what_cannot_work_is_known_before_a_request(cluster, kind, prefills, decodes, message):
    prefill, decode = pair(cluster, kind, prefills, decodes)
    assert message in refusal(prefill, decode)
    sending, receiving, _ = begin(prefill, decode, 11)
    assert any(code in receiving.failure() for code in ("kvferry layout", "kvferry binding"))
    sending.abort()
    sending.clear()


def test_a_longer_window_on_decode_is_known_before_a_request(cluster):
    longer = type("Longer", (pools.SlidingWindow,), {"window": 9})
    prefill, decode = (
        start(cluster, "prefill", pools.SlidingWindow),
        start(cluster, "decode", longer),
    )
    assert "is 6 at the sender and 9 here" in refusal(prefill, decode)


def test_drafts_on_both_sides_must_be_the_same(cluster):
    prefill, decode = pair(cluster, Memory, EAGLE, EAGLE | {"draft_id": "another"})
    sending, receiving, _ = begin(prefill, decode, 11)
    assert "kvferry binding" in receiving.failure()
    sending.failure()


@pytest.mark.parametrize(
    ("role", "kind", "options", "message"),
    [
        ("decode", Memory, {"cp": 2}, "--attn-cp-size on a decode engine"),
        ("decode", Memory, {"tp": 2, "dcp": 2}, "--dcp-size without MLA"),
        ("decode", Sparse, {"tp": 2, "dcp": 2}, "--dcp-size with this model's 'dsa' cache"),
        ("prefill", Latent, {"cp": 2} | EAGLE, "--attn-cp-size with a draft model that has no MLA"),
        ("prefill", Latent, {"enable_kv_cache_sharding": True}, "--enable-kv-cache-sharding"),
        (
            "prefill",
            pools.UnknownPool,
            PP2,
            "--pp-size .* 'kv' cache",
        ),
    ],
    ids=name,
)
def test_what_is_not_supported_is_refused_by_name(cluster, role, kind, options, message):
    with pytest.raises(ConfigError, match=message):
        start(cluster, role, kind, **options)


class TestStagesAgree:
    @staticmethod
    def wait(prefill, sending, poll):
        def agreed():
            for rank in prefill.ranks:
                rank.plugin.stage.on_step()
            return sending.ends[0].poll_pp_release() == poll

        wait_until(agreed, f"poll {poll} on all stages", 20, 0.001)

    def test_the_first_waits_for_the_last_and_hears_of_its_failure(self, cluster):
        prefill, decode = pair(cluster, Memory, {"pp": 3}, SAME)
        sending, receiving = prefill.request(), decode.request()
        receiving.receive([4, 5, 6])
        sending.begin()
        assert sending.ends[0].poll_pp_consensus() == KVPoll.Bootstrapping
        self.wait(prefill, sending, KVPoll.WaitingForInput)

        sending.ends[0].send([1, 2, 3])
        wait_until(lambda: sending.ends[0].poll() == KVPoll.Success, "the first stage", 20, 0.001)
        sending.ends[1].send([1])
        self.wait(prefill, sending, KVPoll.WaitingForInput)
        sending.ends[2].abort()
        self.wait(prefill, sending, KVPoll.Failed)
        sending.failure()
        receiving.failure()

    def test_also_after_their_connection_broke(self, cluster):
        prefill, decode = pair(cluster, Memory, PP2, SAME)
        for _ in range(2):
            sending, receiving, _ = begin(prefill, decode, 11)
            self.wait(prefill, sending, KVPoll.Success)
            assert receiving.token() == 7
            sending.clear()
            prefill.ranks[1].plugin.stage._connection.close()
        self.wait(prefill, sending, KVPoll.Success)
        assert not prefill.ranks[0].plugin.stage._open
        assert not prefill.ranks[1].plugin.stage._reported
