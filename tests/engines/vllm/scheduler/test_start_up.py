"""What the connector cannot do, or was told wrongly, stops the engine's start by name."""

import functools

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvferry import ConfigError
from kvferry.engines.vllm import patches
from kvferry.engines.vllm.connector import KVFerryConnector
from tests.support import vllm_versions
from tests.support.handoffs import connector
from tests.support.scheduler import SteppedEngine, make_cache_config, make_config


@pytest.fixture(scope="module")
def cache_config(configure):
    return make_cache_config(configure())


# Set on a finished config, because vLLM itself would refuse most of them on a CPU.
@pytest.mark.parametrize("role", KVConnectorRole)
@pytest.mark.parametrize(
    ("part", "field", "value", "name"),
    [
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill_context_parallel_size 2"),
        ("model_config", "enable_sleep_mode", True, "sleep mode"),
        ("cache_config", "use_replayssm", True, "drop --use-replayssm"),
        ("aux_output_config", "enable_return_routed_experts", True, "routed experts"),
        ("attention_config", "hisparse_config", object(), "HiSparse"),
        ("model_config", "is_encoder_decoder", True, "encoder-decoder models"),
        ("model_config", "runner_type", "pooling", "pooling models"),
    ],
)
def test_engine_features(configure, cache_config, role, part, field, value, name):
    config = configure(kv=connector())
    owner = getattr(config, part)
    assert hasattr(owner, field)
    setattr(owner, field, value)
    with pytest.raises(ConfigError, match=f"does not support .*{name}"):
        KVFerryConnector(config, role, cache_config)


def test_a_vllm_whose_config_we_cannot_check_early(configure, cache_config, monkeypatch):
    config = configure(kv=connector())
    monkeypatch.setattr(patches.config, "_LAST_CHECK", "_renamed")
    with pytest.raises(ConfigError, match=r"cannot find VllmConfig\._renamed"):
        KVFerryConnector(config, KVConnectorRole.SCHEDULER, cache_config)


def nested(child):
    return {
        "kv_connector": "MultiConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"connectors": [child]},
    }


@pytest.mark.parametrize("kv", [connector(), nested(connector()), nested(nested(connector()))])
def test_a_config_is_refused_before_there_is_an_engine(models, kv):
    with pytest.raises(ValueError, match=r"does not support pooling models \(serve this model"):
        make_config(models.llama(), kv, runner="pooling")


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("moe", {"enable_return_routed_experts": True}, "drop --enable-return-routed-experts"),
        ("llama", {"hf_overrides": {"rswa_window": 64}}, "reference sliding window attention"),
        ("llama", {"hf_overrides": {"param_sink_number": 128}}, "attention sinks"),
    ],
)
def test_a_kind_of_cache_that_the_config_shows(models, monkeypatch, kind, options, message):
    if kind == "moe":  # vLLM returns experts from its newer model runner only.
        monkeypatch.setenv("VLLM_USE_V2_MODEL_RUNNER", "1")
        monkeypatch.setattr("vllm.config.vllm.HAS_TRITON", True, raising=False)
    make_config(models.without_weights(kind), None, **options)  # It is ours to refuse.
    with pytest.raises(ValueError, match=f"KVFerryConnector does not support .*{message}"):
        make_config(models.without_weights(kind), connector(), **options)


def test_an_unknown_kind_of_cache(start, monkeypatch):
    layer = functools.partial(vllm_versions.reference_window_layer, 64)
    monkeypatch.setattr(vllm_versions, "full_attention_layer", layer)
    with pytest.raises(ConfigError, match=r"does not support RSWA cache layers \(serve this model"):
        start(disable_hybrid_kv_cache_manager=False)


def test_all_unsupported_features_are_named_at_once(configure, cache_config):
    config = configure(kv=connector())
    config.model_config.enable_sleep_mode, config.model_config.runner_type = True, "pooling"
    with pytest.raises(ConfigError, match=r"sleep mode.*; pooling"):
        KVFerryConnector(config, KVConnectorRole.SCHEDULER, cache_config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lease": 5}, "unknown field `lease`.*lease_s"),
        ({"transport": "pigeon"}, "pigeon"),
        ({"lease_s": "5"}, "lease_s"),
        ({"lease_s": 0}, "lease_s must be above 0"),
        ({"max_hold_s": float("inf")}, "max_hold_s must be"),
        ({"pull_timeout_s": float("nan")}, "pull_timeout_s must be"),
        ({"weights_id": ""}, "weights_id"),
        ({"host": ""}, "host"),
        ({"host": "0.0.0.0"}, "must be one address"),
    ],
)
def test_bad_settings(configure, settings, message):
    config = configure(kv=connector())
    config.kv_transfer_config.kv_connector_extra_config = settings
    with pytest.raises(ConfigError, match=message):
        SteppedEngine(config)


def test_a_failed_load_is_recomputed_whatever_the_policy_says(start):
    engine = start(kv=connector() | {"kv_load_failure_policy": "fail"})
    assert engine.scheduler.recompute_kv_load_failures
