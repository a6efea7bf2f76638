"""What moves, what it is bound to, and what is refused."""

import numpy as np
import pytest
import torch

from kvferry.errors import ConfigError
from tests.engines.sglang.ranks import PROMPT, Cluster, KVPoll, finish
from tests.support.waiting import wait_until


@pytest.fixture
def cluster():
    with Cluster() as cluster:
        yield cluster
        cluster.assert_idle()


@pytest.mark.parametrize("staged", [False, True], ids=["host", "device path"])
@pytest.mark.parametrize("cached_pages", [0, 1, 3])
def test_chunks_the_first_token_and_extra_state_all_move(cluster, cached_pages, staged):
    prefill, decode = cluster.pair(states=["mamba", "swa"], force_device_path=staged)
    prompt, sources, targets = list(range(12)), [9, 3, 7][cached_pages:], [4, 6, 5][cached_pages:]
    sending, receiving = prefill.request(prompt=prompt), decode.request(prompt=prompt)
    # SGLang nests a slot. Prefill may keep more of a window than decode wants.
    receiving.receive(targets, 2, [[np.array([8])], np.array([11])], 4 * cached_pages)
    assert sending.begin(row=3).cached_tokens == 4 * cached_pages
    for source, target in zip(sources[:-1], targets, strict=False):
        sending.send([source])
        wait_until(
            lambda s=source, t=target: decode.pages([t]).equal(prefill.pages([s])), "a chunk"
        )
        receiving.wait(KVPoll.Transferring)
    sending.send(sources[-1:], [[np.array([2])], np.array([20, 21])], token=42)
    assert receiving.token() == 42
    sending.wait(KVPoll.Success).clear()

    ours, theirs = decode.ranks[0], prefill.ranks[0]
    moves = [(targets, sources), ([8], [2]), ([11], [21])]
    buffers = zip([ours.kv, *ours.states], [theirs.kv, *theirs.states], moves, strict=True)
    for got, sent, (into, out_of) in buffers:
        wanted = torch.zeros_like(torch.stack(got))
        wanted[:, into] = torch.stack(sent)[:, out_of]
        assert torch.stack(got).equal(wanted)
    assert ours.count("kvferry_pulled_tokens_total") == 12 - 4 * cached_pages


@pytest.mark.parametrize("sizes", [(2, 2), (1, 4), (4, 2)], ids=str)
def test_the_engines_may_have_different_tensor_parallel_sizes(cluster, sizes):
    prefill, decode = cluster.engine("prefill", tp=sizes[0]), cluster.engine("decode", tp=sizes[1])
    for _ in range(2):
        finish(prefill.request(), decode.request())


@pytest.mark.parametrize(
    "change",
    [
        {"room": 6},
        {"prompt": [*PROMPT[:-1], 1]},
        {"cache_salt": "salt"},
        {"extra_key": "key"},
        {"input_embeds": [[0.5]] * len(PROMPT)},
        {"return_logprob": True},
        {"custom_logit_processor": "other"},
        {"sampling": {"temperature": 0.5}},
        {"sampling": {"sampling_seed": 1}},
        {"sampling": {"min_new_tokens": 3}},
        {"sampling": {"logit_bias": {"5": 1.0}}},
        {"sampling": {"regex": "[0-9]+"}},
        {"sampling": {"json_schema": "{}"}},
        {"sampling": {"custom_params": {"kvferry_recomputed": True}}},
    ],
    ids=str,
)
def test_requests_that_differ_do_not_match(cluster, change):
    prefill, decode = cluster.pair()
    stranger = prefill.request(**change)
    finish(prefill.request(), decode.request())  # The stranger was first in line.
    assert stranger.poll() == KVPoll.Bootstrapping
    stranger.clear()


def test_what_does_not_shape_the_bytes_may_differ(cluster):
    prefill, decode = cluster.pair()
    for engine, adapter_id in ((prefill, "one id"), (decode, "another")):
        engine.ranks[0].plugin.weights._adapters[adapter_id] = "the same files"
    finish(
        prefill.request(sampling={"max_new_tokens": 1, "min_new_tokens": 1}, lora_id="one id"),
        decode.request(sampling={"min_new_tokens": 9, "stop": "."}, lora_id="another", stream=True),
    )


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_request_whose_partner_never_comes_names_its_room(cluster, role):
    request = cluster.engine(role, meet_timeout_s=0.01).request(room=0)
    assert "timeout: no request with the same prompt and sampling parameters came to room 0" in (
        request.failure()
    )


@pytest.mark.parametrize(
    ("prefills", "message"),
    [
        ({"weights": "b"}, "kvferry binding: "),
        ({"page_tokens": 2}, "kvferry layout: page_size is '2' at the sender and '4' here"),
        ({"states": ["mamba"]}, "kvferry layout: extra state is "),
    ],
)
def test_engines_that_differ_fail_both_requests_at_once(cluster, prefills, message):
    prefill, decode = cluster.engine("prefill", **prefills), cluster.engine("decode")
    sending, receiving = prefill.request(), decode.request().receive([4, 5, 6])
    sending.begin().send([1])
    assert message in receiving.failure()
    assert "kvferry cancelled" in sending.failure()
    assert not decode.pages([4, 5, 6]).any()


def test_the_same_adapter_name_with_other_files_is_refused(cluster, models):
    pair = cluster.pair()
    for seed, engine in enumerate(pair):
        engine.ranks[0].plugin.weights.on_adapter_loaded("id", str(models.lora(seed)))
    sending, receiving = (engine.request(lora_id="id") for engine in pair)
    receiving.receive([4, 5, 6])
    sending.begin().send([1, 2, 3])
    assert "kvferry binding" in receiving.failure()
    sending.failure()
    assert "kvferry weights" in pair[0].request(lora_id="from tensors").failure()


@pytest.mark.parametrize("targets", [[4, 5], [4, 5, 6, 7], [4, 4, 5], [4, 5, 10**6]], ids=str)
def test_pages_that_do_not_fit_fail_the_request_and_not_the_scheduler(cluster, targets):
    sending, receiving = (engine.request() for engine in cluster.pair())
    receiving.receive(targets)
    sending.begin().send([1, 2, 3])
    assert "block" in receiving.failure()
    sending.failure()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bootstrap_port": 70000}, "is not a host and port"),
        ({"bootstrap_host": "127.0.0.2"}, "'127.0.0.2' is not in prefill_hosts"),
        ({"cache_salt": "\ud800"}, "cannot digest the request"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(cluster, fields, message):
    decode = cluster.engine("decode", prefill_hosts=("127.0.0.0/31",))
    assert message in decode.request(**fields).failure()


def test_state_of_an_unknown_shape_is_refused_at_the_start(cluster):
    with pytest.raises(ConfigError, match="cannot move this model's 'dsv4_c128' state"):
        cluster.engine("prefill", states=["dsv4_c128"])
