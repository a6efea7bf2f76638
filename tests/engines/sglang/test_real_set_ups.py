"""More topologies, models and live changes on real SGLang servers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.sglang.pair import Pair, body, manage
from tests.support.engine import EngineExited
from tests.support.models import random_prompt

pytestmark = pytest.mark.long

SPOILED_LENGTH = 50
SPOILING = {"SPOILED_LENGTH": str(SPOILED_LENGTH)}
CHUNKED = "--chunked-prefill-size", 64
_YARN = {"rope_type": "yarn", "factor": 1.0, "original_max_position_embeddings": 4096}
LATENT_ON_CPU = {
    "moe_layer_freq": 1,
    "rope_scaling": _YARN | {"type": "yarn"},
    "rope_parameters": _YARN | {"rope_theta": 10000.0},
}


def test_different_data_parallel_sizes(own_sglang_engines, models):
    prefill, decode = ("--dp-size", 3), ("--dp-size", 2)
    pair = Pair.start(own_sglang_engines, models.llama(), prefill=prefill, decode=decode)
    for room in range(6):
        pair.check(body(random_prompt(20, room)), room)
    pair.check(body(random_prompt(20)) | {"routed_dp_rank": 0}, room=1)
    offers = [pair.prefill.metric("kvferry_offers_total", dp_rank=str(at)) for at in range(3)]
    assert offers == [3, 2, 2]
    assert all(pair.decode.metric("kvferry_pulls_total", dp_rank=str(at)) for at in range(2))


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)], ids=str)
def test_different_tensor_parallel_sizes(own_sglang_engines, models, sizes):
    prefill, decode = (("--tp-size", size) for size in sizes)
    flags = "--chunked-prefill-size", 64
    pair = Pair.start(own_sglang_engines, models.llama(), *flags, prefill=prefill, decode=decode)
    for length in (1, 150):
        pair.check(body(random_prompt(length)))
    pair.assert_idle()


def check_layouts(pair, stages=1):
    """Prompts of one chunk and of several, alone and together. Then a control for each stage."""
    for length in (1, 150):
        pair.check(body(random_prompt(length)))
    requests = [body(random_prompt(90, seed), 4) for seed in range(1, 7)]
    with pair.moving(6 * 90), ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(pair.ask, requests))
    assert [one["output_ids"] for one in answers] == [
        pair.expected(one)["output_ids"] for one in requests
    ]
    for stage in range(stages):
        spoiled = body(random_prompt(SPOILED_LENGTH + stage, seed=10 + stage))
        assert pair.ask(spoiled)["output_ids"] != pair.expected(spoiled)["output_ids"]


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [(("--pp-size", 2), ("--tp-size", 2)), (("--pp-size", 2, "--tp-size", 2), ("--pp-size", 2))],
    ids=str,
)
def test_pipeline_parallelism(own_sglang_engines, models, prefill, decode):
    options = {"prefill": prefill, "decode": decode, "env": SPOILING}
    pair = Pair.start(own_sglang_engines, models.llama(), *CHUNKED, **options)
    check_layouts(pair, stages=2)
    pair.assert_idle(flush_decode="--pp-size" not in decode)


def test_prefill_context_parallelism(own_sglang_engines, models):
    """SGLang's Llama has no CP. Its Qwen3 has, and takes the same weights."""
    as_qwen = "--json-model-override-args", json.dumps({"architectures": ["Qwen3ForCausalLM"]})
    prefill = "--tp-size", 2, "--attn-cp-size", 2, "--enable-prefill-cp", "--cp-strategy", "zigzag"
    pair = Pair.start(
        own_sglang_engines, models.llama(), *CHUNKED, *as_qwen, prefill=prefill, env=SPOILING
    )
    check_layouts(pair, stages=2)
    pair.assert_idle()


def test_latent_attention_from_tp_to_dp_attention(own_sglang_engines, models):
    flags = *CHUNKED, "--json-model-override-args", json.dumps(LATENT_ON_CPU)
    prefill = "--tp-size", 2
    decode = *prefill, "--attn-dp-size", 2, "--no-enable-tp-lm-head-all-to-all"  # A CPU has none.
    pair = Pair.start(
        own_sglang_engines,
        models.seeded("mla"),
        *flags,
        prefill=prefill,
        decode=decode,
        env=SPOILING,
    )
    check_layouts(pair)
    pair.assert_idle()
    assert all(pair.decode.metric("kvferry_pulls_total", dp_rank=str(at)) for at in range(2))


def test_pipeline_stages_go_on_after_failed_requests(own_sglang_engines, models):
    pair = Pair.start(
        own_sglang_engines,
        models.llama(),
        *CHUNKED,
        prefill=("--pp-size", 2),
        decode=("--pp-size", 2),
        settings={"meet_timeout_s": 2},
    )
    request = body(random_prompt(100))
    for engine in (pair.prefill, pair.decode):
        alone = engine.post(
            "/generate", request | pair.prefill.bootstrap_params | {"bootstrap_room": 1}
        )
        assert alone.status_code == 500
    pair.check(request)
    manage(
        pair.decode,
        "/update_weights_from_disk",
        {"model_path": str(models.llama()), "weight_version": "other"},
    )
    replies = pair.post_to_both(request)
    assert [reply.status_code for reply in replies] == [500, 500]
    assert "kvferry binding" in replies[1].text
    pair.assert_idle(flush_decode=False)


def test_decode_context_parallelism_gets_as_far_as_the_cpu_lets_it(own_sglang_engines, models):
    engine = own_sglang_engines.start(models.llama(), "decode", "--tp-size", 2, "--dcp-size", 2)
    with pytest.raises(EngineExited, match="on an unsupported platform"):
        engine.wait_ready()


def test_a_sliding_window_moves_as_extra_state(own_sglang_engines, models):
    pair = Pair.start(own_sglang_engines, models.seeded("swa"), "--chunked-prefill-size", 128)
    for length in (5, 300):
        pair.check(body(random_prompt(length)))
    pair.assert_idle()


def test_decode_pulls_only_what_it_lacks_here_by_the_device_path(own_sglang_engines, models):
    pair = Pair.start(
        own_sglang_engines,
        models.llama(),
        *("--page-size", 16, "--chunked-prefill-size", 64),
        decode=["--disaggregation-decode-enable-radix-cache"],
        settings={"force_device_path": True, "transport": "tcp"},
    )
    prompt = random_prompt(100)
    pair.check(body(prompt))
    pair.check(body(prompt[:70] + random_prompt(100, seed=1)), moved=170 - 64)
    assert pair.decode.metric("kvferry_pulled_bytes_total", transport="shm") == 0
    pair.assert_idle()


def test_more_requests_than_either_engine_has_pages_for(own_sglang_engines, models):
    flags = "--max-total-tokens", 1024, "--chunked-prefill-size", 64
    pair = Pair.start(own_sglang_engines, models.llama(), *flags)
    requests = [body(random_prompt(200, seed), 4) for seed in range(48)]
    with pair.moving(48 * 200), ThreadPoolExecutor(48) as pool:
        answers = list(pool.map(pair.ask, requests))
    for request, answer in zip(requests, answers, strict=True):
        assert answer["output_ids"] == pair.expected(request)["output_ids"]
    pair.assert_idle()


def test_a_live_update_stops_handoffs_until_the_weights_have_a_name(own_sglang_engines, models):
    pair = Pair.start(own_sglang_engines, models.llama(), settings={"meet_timeout_s": 2})
    request, update = body(random_prompt(20)), {"model_path": str(models.llama(seed=1))}

    def decodes_error():
        replies = pair.post_to_both(request)
        assert [reply.status_code for reply in replies] == [500, 500]
        return replies[1].text

    before = pair.check(request)
    manage(pair.prefill, "/update_weights_from_disk", update | {"weight_version": "step-1"})
    assert "kvferry binding" in decodes_error()
    manage(pair.decode, "/update_weights_from_disk", update)
    assert "kvferry weights" in decodes_error()
    manage(pair.decode, "/update_weight_version", {"new_version": "step-1"})
    manage(pair.plain, "/update_weights_from_disk", update)
    assert pair.check(request)["output_ids"] != before["output_ids"]


def test_an_adapter_is_known_by_its_files(own_sglang_engines, models):
    flags = "--lora-backend", "torch_native", "--lora-paths", f"first={models.lora()}"
    pair = Pair.start(own_sglang_engines, models.llama(), *flags)
    for engine, seeds in ((pair.plain, "11"), (pair.prefill, "11"), (pair.decode, "12")):
        for name, seed in zip(("same", "unlike"), seeds, strict=True):
            adapter = {"lora_name": name, "lora_path": str(models.lora(int(seed)))}
            manage(engine, "/load_lora_adapter", adapter)
    request = body(random_prompt(20))
    answers = [pair.check(request | {"lora_path": name}) for name in (None, "first", "same")]
    assert len({tuple(answer["output_ids"]) for answer in answers}) == 3
    assert "kvferry binding" in pair.post_to_both(request | {"lora_path": "unlike"})[1].text


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (["--enable-pd-role-switch"], {}, "does not support --enable-pd-role-switch"),
        (["--load-format", "dummy"], {}, "name them by weights_id"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(
    own_sglang_engines, models, flags, settings, message
):
    with pytest.raises(EngineExited, match=message):
        own_sglang_engines.start(models.llama(), "prefill", *flags, settings=settings).wait_ready()
