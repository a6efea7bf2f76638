"""Runs in the trainer's process: SpecForge's command, through kvferry's."""

import os
from functools import partial
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"  # EAGLE-3's loss is a Triton kernel.

from specforge.training import assembly
from torch import distributed

from kvferry.hidden.bridges.specforge.__main__ import main
from kvferry.hidden.bridges.specforge.features import FeatureSource


def train(*arguments):
    """The metrics of each step, and the features of each sample as SpecForge got them."""
    steps, samples, get = [], [], FeatureSource.get

    def recorded(*args, **kwargs):
        features, handle = get(*args, **kwargs)
        samples.append({name: tensor.tolist() for name, tensor in features.items()})
        return features, handle

    # A TCP store would listen on every address.
    alone = {"store": distributed.HashStore(), "rank": 0, "world_size": 1}
    join = partial(distributed.init_process_group, **alone)
    with (
        patch.object(distributed, "init_process_group", join),
        patch.object(assembly, "_logger", lambda metrics, _: steps.append(metrics)),
        patch.object(FeatureSource, "get", recorded),
        patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"),  # It also leaves its rank there.
    ):
        assert main(list(arguments)) == 0
    return steps, samples
