"""The vLLM connector. This module imports nothing heavy: every vLLM process loads it."""

import contextlib

CONNECTOR_NAME = "KVFerryConnector"
MIDDLEWARE = "kvferry.engines.vllm.frontend.middleware.Middleware"
FORCING_PROCESSOR = "kvferry.engines.vllm.forcing:ForcedTokens"


def register() -> None:
    """Make the connector known to vLLM, which calls this through an entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvferry.engines.vllm import patches, validation

    # vLLM may load its plugins more than once in a process, and refuses a second registration.
    with contextlib.suppress(ValueError):
        KVConnectorFactory.register_connector(
            CONNECTOR_NAME, "kvferry.engines.vllm.connector", CONNECTOR_NAME
        )
    # These act before vLLM builds a connector, and only in an engine that is to have ours.
    patches.keep_connector_with_offloading()
    patches.capture_across_stages()
    patches.keep_adapters_apart()
    patches.add_middleware(MIDDLEWARE)
    patches.reserve_device_memory()
    patches.check_configs_with(validation.check_engine_config)
