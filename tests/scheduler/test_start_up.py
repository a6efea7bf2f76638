"""What the connector cannot do, or was told wrongly, stops the engine's start by name."""

from types import SimpleNamespace

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole

from kvferry import ConfigError
from kvferry.engines.vllm.connector import KVFerryConnector
from tests.rigs.handoffs import connector
from tests.rigs.scheduler import SteppedEngine, make_cache_config


@pytest.fixture(scope="module")
def cache_config(configure):
    return make_cache_config(configure())


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("swa", "sliding-window attention"),
        ("mla", "latent attention"),
        ("mamba", "recurrent state"),
    ],
)
def test_other_kinds_of_cache(start, models, kind, name):
    with pytest.raises(ConfigError, match=f"does not support .*{name}"):
        start(model=models.without_weights(kind), prefix_caching=False, num_blocks=512)


# Set on a finished config, because vLLM itself would refuse most of them on a CPU.
@pytest.mark.parametrize("role", KVConnectorRole)
@pytest.mark.parametrize(
    ("part", "field", "value", "name"),
    [
        ("parallel_config", "pipeline_parallel_size", 2, "pipeline_parallel_size 2"),
        ("parallel_config", "decode_context_parallel_size", 2, "decode_context_parallel_size 2"),
        ("parallel_config", "prefill_context_parallel_size", 2, "prefill_context_parallel_size 2"),
        (None, "speculative_config", SimpleNamespace(method="ngram"), r"decoding \(ngram\)"),
        ("cache_config", "cache_dtype", "fp8", "kv_cache_dtype fp8"),
        ("model_config", "enable_sleep_mode", True, "sleep mode"),
        ("model_config", "runner_type", "pooling", "pooling models"),
    ],
)
def test_engine_features(configure, cache_config, role, part, field, value, name):
    config = configure(kv=connector())
    owner = getattr(config, part) if part else config
    assert hasattr(owner, field)
    setattr(owner, field, value)
    with pytest.raises(ConfigError, match=f"does not support .*{name}"):
        KVFerryConnector(config, role, cache_config)


def test_several_cache_groups(configure):
    doubled = make_cache_config(configure())
    doubled.kv_cache_groups = doubled.kv_cache_groups * 2
    with pytest.raises(ConfigError, match="does not support 2 cache groups"):
        KVFerryConnector(configure(kv=connector()), KVConnectorRole.SCHEDULER, doubled)


def test_all_obstacles_are_named_at_once(configure, cache_config):
    config = configure(kv=connector())
    config.cache_config.cache_dtype, config.model_config.enable_sleep_mode = "fp8", True
    with pytest.raises(ConfigError, match=r"fp8.*; sleep mode"):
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
