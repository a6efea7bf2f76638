"""An engine that runs the body of vLLM's own loop, and lists its steps and its pauses."""

import queue
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import DPEngineCoreProc, EngineCore, EngineCoreProc, EngineShutdownState

from tests.support.scheduler import SteppedEngine

_LONGEST_POLL_S = 0.001


class _Core(EngineCoreProc):
    """vLLM's core process without its sockets. It never blocks for want of work."""

    def __init__(self, *args: Any) -> None:
        self.input_queue, self.output_queue = queue.Queue(), queue.Queue()
        self.engines_running, self.shutdown_state = False, EngineShutdownState.RUNNING
        self.process_input_queue_block, self.reject_new_requests = True, False
        self._deferred_inputs: deque[Any] = deque()
        EngineCore.__init__(self, *args)


class _LockstepCore(_Core, DPEngineCoreProc):
    add_request = EngineCore.add_request
    _should_throttle_prefills = EngineCore._should_throttle_prefills


class LoopedEngine(SteppedEngine):
    """`events` gets "empty" or "compute" for each step, and "poll" or "sleep" for each pause.

    A sleep calls the next of `on_sleep`, and must then be woken. With none left it ends at once.
    """

    core_class = _Core

    def __init__(self, config: VllmConfig) -> None:
        super().__init__(config)
        self.events: list[str] = []
        self.on_sleep: list[Callable[[], object]] = []
        self.plans: list[SchedulerOutput] = []
        self._sampled: Future[Any] = Future()
        self._executor.execute_model = self._execute_model
        self._executor.sample_tokens = self._sample_tokens
        self.core.input_queue.not_empty.wait_for = self._wait_for

    @property
    def idle(self) -> bool:
        return not self.core.has_work() and self.core.input_queue.empty()

    def step(self) -> None:
        while not self.core.input_queue.empty():
            self.core._handle_client_request(*self.core.input_queue.get())
        if self.core.has_work():
            self.core._process_engine_step()
        while not self.core.output_queue.empty():
            self._deliver([self.core.output_queue.get()[1]])

    def _wait_for(self, is_over: Callable[[], object], timeout_s: float) -> None:
        if is_over():
            return
        self.events.append("poll" if timeout_s <= _LONGEST_POLL_S else "sleep")
        if self.events[-1] == "sleep" and self.on_sleep:
            (waker := threading.Thread(target=self.on_sleep.pop(0))).start()
            while not is_over():
                assert self.core.input_queue.not_empty.wait(20), "nothing woke the engine"
            self.core.input_queue.mutex.release()  # which the waker may still need
            waker.join()
            self.core.input_queue.mutex.acquire()

    def _execute_model(self, plan: SchedulerOutput, non_block: bool) -> Future[Any]:
        step, executed = self.execute(self._describe(plan)), Future()
        self.events.append("compute" if step.chunks else "empty")
        self.plans.append(plan)
        self._sampled = Future()
        self._sampled.set_result(step.result)
        executed.set_result(None if step.chunks else step.result)
        return executed

    def _sample_tokens(self, _grammar: Any, non_block: bool = False) -> Any:
        return self._sampled if non_block else self._sampled.result()


class LockstepEngine(LoopedEngine):
    """One data-parallel rank of a mixture of experts."""

    core_class = _LockstepCore
