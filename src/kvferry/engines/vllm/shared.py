"""What the two halves of the scheduler's side have in common."""

from collections.abc import Sequence
from typing import Any

from kvferry.engines.vllm.metrics import Stats
from kvferry.engines.vllm.settings import Settings
from kvferry.engines.vllm.versions import cache_groups
from kvferry.protocol.coordinator import Coordinator
from kvferry.transfer.secret import load_secret


class Shared:
    def __init__(self, config: Any, cache_config: Any, settings: Settings) -> None:
        self.config, self.settings = config, settings
        self.secret = load_secret()
        self.block_sizes = [group.block_size for group in cache_groups(cache_config)]
        # Requests are known by their objects: an id may come again, with another request.
        self.coordinator: Coordinator[Any] = Coordinator(
            config.parallel_config.tensor_parallel_size
        )
        self.stats = Stats()

    def covering(self, blocks: Sequence[list[int]], tokens: int) -> list[list[int]]:
        """The blocks of each group that hold the first `tokens` tokens."""
        return [
            ids[: -(-tokens // size)] for ids, size in zip(blocks, self.block_sizes, strict=True)
        ]


def params_of(request: Any) -> dict[str, Any]:
    params = request.kv_transfer_params
    # The prompt of a resumable request grows, so no binding would stay true.
    return params if isinstance(params, dict) and not request.resumable else {}


def handoff_tokens(request: Any) -> int:
    """All of the prompt but its last token, which decode must run to get its first logits."""
    return int(request.num_prompt_tokens) - 1
