"""Patches of vLLM's arguments and config, which every process of an engine may build."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from kvferry.engines.vllm import configs
from kvferry.engines.vllm.patches.base import (
    caller_locals,
    require,
)

_LAST_CHECK = "_verify_kv_transfer_compat"  # of VllmConfig


@functools.cache
def check_configs_with(check: Callable[[Any], None]) -> None:
    """Make vLLM's config run our checks too, since it builds a connector only after the weights.

    No hook of a connector gets the config earlier. If a version lacks this method, the connector
    refuses it when it is built: a plugin must not stop engines that do not use us.
    """
    verify = getattr(VllmConfig, _LAST_CHECK, None)
    if verify is None:
        return

    @functools.wraps(verify)
    def check_and_verify(config: Any) -> None:
        check(config)
        verify(config)

    setattr(VllmConfig, _LAST_CHECK, check_and_verify)


def require_config_checks() -> None:
    require(VllmConfig, _LAST_CHECK)


@functools.cache
def keep_connector_with_offloading() -> None:
    """For `--kv-offloading-size`, vLLM overwrites `kv_connector`, and no hook of ours would run."""
    create = EngineArgs.create_engine_config

    @functools.wraps(create)
    def combine_and_create(arguments: Any, *args: Any, **kwargs: Any) -> Any:
        _add_offloading_connector(arguments)
        return create(arguments, *args, **kwargs)

    EngineArgs.create_engine_config = combine_and_create


def _add_offloading_connector(arguments: Any) -> None:
    if arguments.kv_offloading_size is None or (config := config_with_ours(arguments)) is None:
        return
    size_gib, backend = arguments.kv_offloading_size, arguments.kv_offloading_backend
    config = configs.with_offloading(config, size_gib, backend, envs.VLLM_USE_SIMPLE_KV_OFFLOAD)
    arguments.kv_transfer_config, arguments.kv_offloading_size = KVTransferConfig(**config), None


def config_with_ours(arguments: Any) -> configs.Config | None:
    if (given := arguments.kv_transfer_config) is None:
        return None
    config = given if isinstance(given, dict) else dataclasses.asdict(given)
    return None if configs.find_own(config) is None else config


def engine_config(given: Any) -> Any:
    """The engine's own config, of which a MultiConnector gives each child an altered copy."""
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector

    for variables in caller_locals():
        cls = variables.get("cls", type(variables.get("self")))
        if isinstance(cls, type) and issubclass(cls, MultiConnector):
            given = variables.get("vllm_config", given)
    return given
