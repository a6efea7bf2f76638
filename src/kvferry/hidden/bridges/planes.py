"""Cut a sample down to the planes that a draft was built for."""

from collections.abc import Sequence

import torch

from kvferry.errors import ConfigError
from kvferry.hidden.errors import BadSample
from kvferry.hidden.sample import Sample


def select_planes(sample: Sample, layer_ids: Sequence[int]) -> torch.Tensor:
    """Return `[tokens, len(layer_ids), hidden]`, fit to train on.

    Trainers take planes by position. The wrong layers in the right number would train without a
    complaint, and give a draft that is served other features than it learned from.
    """
    if not set(layer_ids) <= set(sample.layer_ids):
        raise ConfigError(
            f"the draft needs layers {_listed(layer_ids)}, but the engine captures "
            f"{_listed(sample.layer_ids)}: start it with --layers {_listed(layer_ids)}"
        )
    planes = sample.hidden_states
    if tuple(layer_ids) != tuple(sample.layer_ids):
        planes = planes[:, [sample.layer_ids.index(layer) for layer in layer_ids]]
    # One NaN would spoil every weight. The extremes show it without a copy of the sample.
    if not all(extreme.isfinite() for extreme in torch.aminmax(planes)):
        raise BadSample(
            f"the model's {planes.dtype} hidden states are not all finite: "
            "if it overflows, serve it with --dtype bfloat16 or float32"
        )
    return planes


def _listed(layer_ids: Sequence[int]) -> str:
    return ",".join(map(str, sorted(set(layer_ids))))
