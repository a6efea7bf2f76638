"""One sequence's hidden states."""

from dataclasses import dataclass

import torch


@dataclass
class Sample:
    token_ids: torch.Tensor  # [tokens], int64
    # [tokens, planes, hidden]. Plane i is what enters layer `layer_ids[i]`, or leaves the last.
    hidden_states: torch.Tensor
    layer_ids: tuple[int, ...]
    loss_mask: torch.Tensor | None = None  # [tokens], bool
    index: int | None = None  # In a dataset.
