"""What the two halves of the scheduler's side have in common."""

from typing import Any

from kvferry.engines.vllm.coverage import Coverage
from kvferry.engines.vllm.metrics import Stats
from kvferry.engines.vllm.settings import Settings
from kvferry.protocol.coordinator import Coordinator
from kvferry.transfer.secret import load_secret


class Shared:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.secret = load_secret()
        self.coverage = Coverage(config, cache_config)
        self.stages = config.parallel_config.pipeline_parallel_size
        # Requests are known by their objects: an id may come again, with another request.
        self.coordinator: Coordinator[Any] = Coordinator(
            config.parallel_config.tensor_parallel_size * self.stages
        )
        self.stats = Stats()


def params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    # The prompt of a resumable request grows, so no binding would stay true.
    return params if isinstance(params, dict) and not request.resumable else {}
