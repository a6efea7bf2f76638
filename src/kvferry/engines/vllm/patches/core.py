"""Patches of the engine core, the loop around the scheduler."""

import logging
import multiprocessing
import time
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from kvferry.engines.vllm import CONNECTOR_NAME
from kvferry.engines.vllm.patches.base import find_caller, missing_part, require

logger = logging.getLogger(__name__)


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

    def replace_idle_pause(self, pause: Callable[[float], None]) -> bool:
        """Have `pause` called in place of the `time.sleep` after a step that computed nothing.

        The core goes on running vLLM's own code for a step, which only sees another `time` module.
        False if there is no such sleep, which costs speed and no safeguard.
        """
        if self._core is None:
            return False
        step = getattr(type(self._core), "_process_engine_step", None)
        if not (isinstance(step, FunctionType) and {"time", "sleep"} <= {*step.__code__.co_names}):
            logger.warning("this engine polls while it waits for a transfer: its loop is unknown")
            return False
        names = step.__globals__ | {"time": SimpleNamespace(**vars(time) | {"sleep": pause})}
        own = FunctionType(step.__code__, names, None, step.__defaults__, step.__closure__)
        self._core._process_engine_step = MethodType(own, self._core)
        return True

    @property
    def requests(self) -> Iterable[Any]:
        """Also those that have finished, and whose blocks a connector holds."""
        requests: dict[str, Any] = self._core.scheduler.requests
        return requests.values()

    @property
    def must_poll(self) -> bool:
        """Whether other data-parallel ranks, or other connectors, depend on this core's steps."""
        from vllm.v1.engine.core import DPEngineCoreProc

        core, scheduler = self._core, self._core.scheduler
        if isinstance(core, DPEngineCoreProc):  # Its ranks step together while any has a request.
            is_scaling = not core.process_input_queue_block
            if core.engines_running or is_scaling or scheduler.has_unfinished_requests():
                return True
        others = (*getattr(scheduler.connector, "sub_connectors", ()), scheduler.ec_connector)
        return any(
            one is not None and type(one).__name__ != CONNECTOR_NAME and one.has_pending_push_work()
            for one in others
        )

    def wait_for_input(self, timeout_s: float, is_woken: Callable[[], bool]) -> None:
        """Wait, but leave the input to the core. `interrupt_wait` has `is_woken` asked again."""
        core, queue = self._core, self._core.input_queue
        # The core may have taken an input during the step: an abort, or on 0.35 any other.
        if core.scheduler.finished_req_ids or getattr(core, "_deferred_inputs", None):
            return
        with queue.not_empty:
            queue.not_empty.wait_for(lambda: queue.queue or is_woken(), timeout_s)

    def interrupt_wait(self) -> None:
        """Any thread may."""
        if self._core is not None:
            with self._core.input_queue.not_empty:
                self._core.input_queue.not_empty.notify()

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
