"""Patches of the engine core, the loop around the scheduler."""

import multiprocessing
from typing import Any

from kvferry.engines.vllm.patches.base import find_caller, missing_part, require


class EngineCoreHooks:
    """Access to the engine core, which it finds among its callers while that builds its scheduler.

    An engine that runs inside its caller's process has no loop of its own, and needs none of this.
    """

    def __init__(self) -> None:
        from vllm.v1.engine.core import EngineCore, EngineCoreProc

        core = find_caller(EngineCore)
        if core is None and multiprocessing.current_process().name.startswith("EngineCore"):
            raise missing_part("the EngineCore that builds the scheduler")
        self._core: Any = core if isinstance(core, EngineCoreProc) else None
        require(EngineCoreProc, "is_running", "ft_sentinel", "input_queue")
        require(EngineCoreProc, "_send_abort_outputs", "_send_error_outputs_to_client")

    @property
    def is_stopping(self) -> bool:
        """After SIGTERM it aborts each new request, but still passes /health."""
        return self._core is not None and not self._core.is_running()

    def arrived_requests(self) -> list[Any]:
        """Those that the scheduler will get after the present step. Any thread may ask."""
        from vllm.v1.engine import EngineCoreRequestType

        if (queue := getattr(self._core, "input_queue", None)) is None:
            return []
        with queue.mutex:
            messages = list(queue.queue)
        return [body[0] for kind, body in messages if kind == EngineCoreRequestType.ADD]

    def wake(self) -> None:
        """Make an idle engine ask its connector again whether it has work. Any thread may."""
        from vllm.v1.engine import EngineCoreRequestType

        if self._core is not None:
            self._core.input_queue.put_nowait((EngineCoreRequestType.WAKEUP, None))

    def fail_interrupted_requests(self) -> None:
        """Make a response that a fault or a shutdown cuts short end with an error, not an abort.

        The Responses API calls an aborted response completed, and nobody could tell it from a whole
        one. An abort that an operator asks for, by pausing the engine, stays an abort.
        """
        if self._core is None:
            return
        abort, fail = self._core._send_abort_outputs, self._core._send_error_outputs_to_client

        def abort_or_fail(requests: list[Any]) -> None:
            is_involuntary = self.is_stopping or self._awaits_retry
            abort([one for one in requests if not (is_involuntary and one.num_output_tokens)])
            for request in requests:
                if is_involuntary and request.num_output_tokens:
                    fail([request.request_id], request.client_index)

        self._core._send_abort_outputs = abort_or_fail

    @property
    def _awaits_retry(self) -> bool:
        sentinel = getattr(self._core, "ft_sentinel", None)  # Only with fault tolerance.
        return sentinel is not None and not sentinel.resumed.is_set()
