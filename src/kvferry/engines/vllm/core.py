"""The engine's core, of which vLLM tells a connector nothing."""

import inspect
import traceback
from typing import Any


class Core:
    """Make it while the core builds its scheduler: it finds the core among its callers.

    An engine that runs inside its caller's process has no loop of its own, and none is found.
    """

    def __init__(self) -> None:
        frames = traceback.walk_stack(inspect.currentframe())
        callers = (frame.f_locals.get("self") for frame, _ in frames)
        self._core: Any = next(filter(_is_core, callers), None)

    @property
    def is_stopping(self) -> bool:
        """After SIGTERM it aborts each new request, but still passes /health."""
        return self._core is not None and not self._core.is_running()

    def fail_answers_that_are_cut(self) -> None:
        """Have an answer that a fault or a stop cuts short end with an error, not as aborted.

        The Responses API calls an aborted answer completed, and nobody could tell it from a whole
        one. An abort that an operator asks for, by pausing the engine, stays an abort.
        """
        abort = getattr(self._core, "_send_abort_outputs", None)
        fail = getattr(self._core, "_send_error_outputs_to_client", None)
        if abort is None or fail is None:
            return

        def abort_or_fail(requests: list[Any]) -> None:
            unasked = self.is_stopping or self._is_parked
            abort([one for one in requests if not (unasked and one.num_output_tokens)])
            for request in requests:
                if unasked and request.num_output_tokens:
                    fail([request.request_id], request.client_index)

        self._core._send_abort_outputs = abort_or_fail

    @property
    def _is_parked(self) -> bool:
        sentinel = getattr(self._core, "ft_sentinel", None)
        return sentinel is not None and not sentinel.resumed.is_set()


def _is_core(caller: object) -> bool:
    return hasattr(type(caller), "is_running") and hasattr(caller, "shutdown_state")
