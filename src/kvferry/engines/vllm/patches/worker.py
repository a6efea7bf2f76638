"""Patches of a worker's loop and its model runner."""

import functools
import time
from typing import Any

import torch

from kvferry.engines.vllm.patches.base import find_caller, output_in, require


class WorkerSpin:
    """Lets a worker process sleep between steps. vLLM has it spin for a second after each one.

    A worker in the core's process, or on another host, does not spin.
    """

    def __init__(self) -> None:
        from vllm.v1.executor.multiproc_executor import WorkerProc

        queue = getattr(find_caller(WorkerProc), "rpc_broadcast_mq", None)
        condition: Any = getattr(queue, "_spin_condition", None)
        self._condition, self.may_sleep = condition, False
        if all(hasattr(condition, name) for name in ("wait", "last_read", "busy_loop_s")):
            condition.wait = self._wait

    def _wait(self, timeout_ms: int | None = None) -> None:
        condition, spin_s = self._condition, self._condition.busy_loop_s
        if self.may_sleep:
            # ZeroMQ may drop a notification that closely follows another, so look again soon.
            slept_ms = max(int((time.monotonic() - condition.last_read) * 1000), 1)
            timeout_ms = slept_ms if timeout_ms is None else min(timeout_ms, slept_ms)
            condition.busy_loop_s = 0
        try:
            type(condition).wait(condition, timeout_ms)
        finally:
            condition.busy_loop_s = spin_s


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
