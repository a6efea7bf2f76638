"""vLLM's real scheduler and connector plumbing, stepped by hand, with no model.

    with SteppedEngine(make_config(models.llama(), kv, tp=2)) as engine:
        output = engine.generate(make_request("a", prompt, max_tokens=4))

vLLM's own EngineCore builds the cache configs, the scheduler and the output aggregator and passes
the handshake on, so start-up is that of the installed version.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Self
from unittest import mock

from vllm.config import VllmConfig
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest, core
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import ModelRunnerOutput

from tests.support.fake_model import Chunk, FakeModel
from tests.support.fake_workers import FakeExecutor, as_sent
from tests.support.scheduler_inputs import fake_image, make_config, make_request
from tests.support.waiting import wait_until

__all__ = [
    "Output",
    "Step",
    "SteppedEngine",
    "fake_image",
    "make_cache_config",
    "make_config",
    "make_request",
    "run_until",
]

ENCODER_BUDGET_TOKENS = 4096


@dataclass
class Output:
    """What a client has been told so far, and where the prompt's cache came from."""

    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    kv_transfer_params: dict[str, Any] | None = None
    computed_tokens: int = 0
    local_tokens: int = 0
    external_tokens: int = 0

    def extend(self, news: EngineCoreOutput) -> None:
        self.tokens += news.new_token_ids
        if news.finish_reason is not None:
            self.finish_reason = str(news.finish_reason)
        if news.kv_transfer_params is not None:
            self.kv_transfer_params = as_sent(news.kv_transfer_params)
        if (stats := news.prefill_stats) is not None:
            self.computed_tokens = stats.num_computed_tokens
            self.local_tokens = stats.num_local_cached_tokens
            self.external_tokens = stats.num_external_cached_tokens


@dataclass
class Step:
    """Passes through `schedule`, `execute` and `update`. To lose a step, stop passing it on."""

    plan: SchedulerOutput
    chunks: list[Chunk]
    result: ModelRunnerOutput | None = None


class SteppedEngine:
    """vLLM's scheduler with fake workers. It runs a step only when a test tells it to."""

    core_class = core.EngineCore

    def __init__(self, config: VllmConfig) -> None:
        self.config = config
        self._executor = FakeExecutor(config)
        try:
            # These two are meant for a process that does nothing else.
            with mock.patch.multiple(
                core, freeze_gc_heap=mock.DEFAULT, enable_envs_cache=mock.DEFAULT
            ):
                self.core = self.core_class(config, lambda _: self._executor, True)
        except BaseException:
            self._executor.shutdown()
            raise
        self.scheduler = self.core.scheduler
        self.connector = self.scheduler.connector
        self.workers = self._executor.workers
        self.outputs: dict[str, Output] = {}
        self.connector_stats: list[dict[str, Any]] = []  # as the front end would get them
        self.in_flight: deque[Step] = deque()
        cache_config = self.scheduler.kv_cache_config
        self._model = FakeModel(config.model_config.model, self.workers, cache_config)
        self._closed = False
        # A text model has no encoder budget, and a request with an image would wait for ever.
        self.scheduler.max_num_encoder_input_tokens = ENCODER_BUDGET_TOKENS
        self.scheduler.encoder_cache_manager = EncoderCacheManager(ENCODER_BUDGET_TOKENS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def free_blocks(self) -> int:
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    @property
    def held_blocks(self) -> int:
        """Blocks that a request or a connector holds. The null block is not counted."""
        return self.scheduler.kv_cache_config.num_blocks - 1 - self.free_blocks

    @property
    def idle(self) -> bool:
        """Whether a real engine would now sleep until the next request."""
        return not self.scheduler.has_requests() and not self.in_flight

    def add(self, request: EngineCoreRequest) -> Output:
        """Returns the request's output, which fills as the engine steps."""
        output = self.outputs[request.request_id] = Output()
        self.core.add_request(*self.core.preprocess_add_request(copy.deepcopy(request)))
        return output

    def abort(self, request_id: str) -> None:
        self.core.abort_requests([request_id])
        output = self.outputs[request_id]
        output.finish_reason = output.finish_reason or "abort"

    def schedule(self) -> Step:
        return self._describe(self.scheduler.schedule())

    def _describe(self, plan: SchedulerOutput) -> Step:
        chunks = []
        for request_id, count in plan.num_scheduled_tokens.items():
            request = self.scheduler.requests[request_id]
            stop = request.num_computed_tokens  # Scheduling has already advanced it.
            first, *others = map(list, self.scheduler.kv_cache_manager.get_block_ids(request_id))
            samples = stop >= request.num_tokens
            chunks.append(Chunk(request, stop - count, stop, first, samples, tuple(others)))
        return Step(plan, chunks)

    def execute(self, step: Step) -> Step:
        step.result = self._executor.run(step.plan, step.chunks, self._model)
        return step

    def update(self, step: Step) -> None:
        self._deliver(self.scheduler.update_from_output(step.plan, step.result).values())

    def _deliver(self, batches: Iterable[EngineCoreOutputs]) -> None:
        for batch in batches:
            for news in batch.outputs:
                self.outputs[news.request_id].extend(news)
            if batch.scheduler_stats and (stats := batch.scheduler_stats.kv_connector_stats):
                self.connector_stats.append(stats)

    def step(self) -> None:
        """One turn of the engine's loop; nothing when idle. Async scheduling runs a step ahead."""
        if self.scheduler.has_requests():
            self.in_flight.append(self.execute(self.schedule()))
            if len(self.in_flight) < self.config.max_concurrent_batches:
                return
        if self.in_flight:
            self.update(self.in_flight.popleft())

    def run_until(self, condition: Callable[[], object], timeout_s: float = 20) -> None:
        run_until(condition, self, timeout_s=timeout_s)

    def generate(self, request: EngineCoreRequest, *others: "SteppedEngine") -> Output:
        """Add a request and step, `others` too, until it has finished."""
        output = self.add(request)
        run_until(lambda: output.finish_reason, self, *others)
        return output

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._executor.shutdown()
            self.scheduler.shutdown()


def run_until(
    condition: Callable[[], object], *engines: SteppedEngine, timeout_s: float = 20
) -> None:
    """Step the engines in turn. The bound is in time, since transfers run on their own threads."""

    def step_all() -> object:
        for engine in engines:
            engine.step()
        return condition()

    if not condition():
        wait_until(step_all, "the stepped engines", timeout_s, interval_s=0.0005)


def make_cache_config(config: VllmConfig) -> KVCacheConfig:
    """The scheduler's cache config, for a test that builds a connector by hand."""
    plain = as_sent(config)
    plain.kv_transfer_config = None
    with SteppedEngine(plain) as engine:
        return engine.scheduler.kv_cache_config
