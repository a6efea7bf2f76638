"""Patches of a worker's model runner."""

import functools
from typing import Any

import torch

from kvferry.engines.vllm.patches.base import output_in, require


@functools.cache
def restore_output_in_older_runner() -> None:
    """It takes every new request to have no output. The newer runner is sent all of its tokens."""
    from vllm.v1.worker.gpu_input_batch import CachedRequestState

    require(CachedRequestState, "__post_init__")
    finish = CachedRequestState.__post_init__

    def finish_and_restore(state: Any) -> None:
        finish(state)
        if output := output_in(state.sampling_params):
            state.output_token_ids += output
            if state.generator is not None:
                _skip_draws(state.generator, len(output))

    CachedRequestState.__post_init__ = finish_and_restore


def _skip_draws(generator: torch.Generator, steps: int) -> None:
    """Take from a seeded request's generator what vLLM's sampler takes in so many steps."""
    if generator.device.type == "cpu":
        torch.randint(0, 2**31, (steps,), generator=generator)
    else:
        generator.set_offset(generator.get_offset() + 4 * steps)
