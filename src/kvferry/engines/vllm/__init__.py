"""The vLLM adapter. This module imports nothing heavy: every vLLM process loads it."""

CONNECTOR_NAME = "KVFerryConnector"
FORCING_PROCESSOR = "kvferry.engines.vllm.forcing:ForcedTokens"


def register() -> None:
    """Make the connector known to vLLM, which calls this through an entry point."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    # vLLM may load its plugins more than once in a process, and refuses a second registration.
    if CONNECTOR_NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(
            CONNECTOR_NAME, "kvferry.engines.vllm.connector", CONNECTOR_NAME
        )
