"""The parts of vLLM that are outside its connector API: how we use them, and if they have gone."""

import argparse
import inspect
import multiprocessing
import pkgutil
import queue
import threading
from types import SimpleNamespace

import pytest
import torch
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import get_tokenizer
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.core import EngineCoreProc, EngineShutdownState
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvferry import ConfigError
from kvferry.engines.vllm import MIDDLEWARE, patches
from kvferry.engines.vllm.frontend import journal
from kvferry.protocol.journal import OUTPUT, CheckedOutput, Delta, Entry
from tests.support.faults import FaultyEngine
from tests.support.handoffs import connector
from tests.support.scheduler import make_request
from tests.support.siblings import multi, offloading


class Unstarted(EngineCoreProc):
    def __init__(self):
        self.shutdown_state, self.output_queue = EngineShutdownState.RUNNING, queue.Queue()
        self.ft_sentinel = SimpleNamespace(resumed=threading.Event())
        self.ft_sentinel.resumed.set()
        self.found = patches.EngineCoreHooks()

    def give_up(self, **tokens):
        self._send_abort_outputs(
            [
                SimpleNamespace(request_id=name, client_index=0, num_output_tokens=count)
                for name, count in tokens.items()
            ]
        )
        outputs = [output for _, batch in self.output_queue.queue for output in batch.outputs]
        return sorted((output.request_id, str(output.finish_reason)) for output in outputs)


@pytest.mark.parametrize(
    ("why", "reason"), [("paused", "abort"), ("stopping", "error"), ("parked", "error")]
)
def test_an_answer_that_is_cut_short_unasked_is_an_error(why, reason):
    core = Unstarted()
    core.found.fail_interrupted_requests()
    if why == "stopping":
        core.shutdown_state = EngineShutdownState.REQUESTED
    if why == "parked":
        core.ft_sentinel.resumed.clear()
    assert core.found.is_stopping == (why == "stopping")
    assert core.give_up(begun=3, waiting=0) == [("begun", reason), ("waiting", "abort")]


def without(monkeypatch, kind, name):
    """As if vLLM had renamed it, wherever the class defines or uses it."""
    for base in kind.__mro__[:-1]:
        if name in vars(base):
            monkeypatch.delattr(base, name)
        for member in filter(inspect.isfunction, vars(base).values()):
            code = (method := inspect.unwrap(member)).__code__
            if name in code.co_names:
                names = tuple(f"{one}_v2" if one == name else one for one in code.co_names)
                monkeypatch.setattr(method, "__code__", code.replace(co_names=names))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (EngineCoreProc, "_send_abort_outputs"),
        (EngineCoreProc, "_send_error_outputs_to_client"),
        (EngineCoreProc, "is_running"),
        (EngineCoreProc, "ft_sentinel"),
        (Scheduler, "_handle_failed_recving"),
        (Scheduler, "recompute_kv_load_failures"),
        (Scheduler, "_drain_deferred_frees"),
        (Scheduler, "processed_step_seq"),
        (EngineCoreSentinel, "on_fault"),
        (EngineCoreSentinel, "resumed"),
        (MultiprocExecutor, "response_mqs"),
        (Request, "_all_token_ids"),
        (Request, "max_tokens"),
        (Request, "prefill_stats"),
        (StructuredOutputManager, "accept_tokens"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_a_private_part_that_has_gone_stops_the_start(configure, monkeypatch, kind, name):
    config = configure(kv=connector(transport="tcp"))
    without(monkeypatch, kind, name)
    with pytest.raises(ConfigError, match=rf"cannot find {kind.__name__}\.{name}\."):
        FaultyEngine(config)


def test_a_way_to_update_weights_that_has_gone_stops_the_start(monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    for name in patches.weights._WEIGHT_UPDATES:  # So that they are put back unwrapped.
        monkeypatch.setattr(Worker, name, getattr(Worker, name))
    monkeypatch.delattr(Worker, "update_weights")
    with pytest.raises(ConfigError, match=r"cannot find Worker\.update_weights"):
        patches.weights._watch_updates("vllm.v1.worker.gpu_worker.Worker")


def test_a_core_process_whose_core_cannot_be_found_does_not_start(monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "name", "EngineCore_DP0")
    with pytest.raises(ConfigError, match="cannot find the EngineCore"):
        patches.EngineCoreHooks()


OURS = connector(transport="tcp")


@pytest.mark.parametrize(
    ("kv", "given", "is_rust", "expected"),
    [
        (OURS, [], False, [MIDDLEWARE]),
        (OURS, ["their.Own"], False, [MIDDLEWARE, "their.Own"]),
        (OURS, ["their.Own", MIDDLEWARE], False, ["their.Own", MIDDLEWARE]),
        (multi(OURS, offloading()), [], False, [MIDDLEWARE]),
        (offloading(), [], False, []),
        (None, [], False, []),
        (OURS, [], True, []),  # It would refuse to start.
    ],
)
def test_the_middleware_is_added_once_and_only_where_it_can_work(
    models, monkeypatch, kv, given, is_rust, expected
):
    monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", str(int(is_rust)))
    patches.add_middleware(MIDDLEWARE)
    default = list(given)
    args = argparse.Namespace(model=str(models.llama()), kv_transfer_config=kv, middleware=default)
    for _ in range(2):  # With several API servers, the first process and then each of them.
        assert type(AsyncEngineArgs.from_cli_args(args)) is AsyncEngineArgs
    assert (args.middleware, default) == (expected, given)


def test_a_command_that_has_no_middleware_gets_none(models):
    patches.add_middleware(MIDDLEWARE)
    args = argparse.Namespace(model=str(models.llama()), kv_transfer_config=OURS)
    EngineArgs.from_cli_args(args)
    assert not hasattr(args, "middleware")


def detokenized(tokenizer, tokens, restored, mark=CheckedOutput, **sampling):
    """What vLLM's API server makes of each token after the first `restored`."""
    is_older = "log_stats" in inspect.signature(OutputProcessor).parameters
    processor = OutputProcessor(tokenizer, **{"log_stats" if is_older else "collect_stats": False})
    patches.restore_output_in_detokenizers(SimpleNamespace(output_processor=processor))
    params = {OUTPUT: mark(tokens[:restored])} if restored else None
    sampling["output_kind"] = RequestOutputKind.DELTA
    request = make_request("a", tokenizer.encode("Say:"), 99, params, **sampling)
    request.external_req_id = "a"
    processor.add_request(request, None)
    return [
        (one.text, list(one.token_ids), one.finish_reason)
        for token in tokens[restored:]
        for output in processor.process_outputs([EngineCoreOutput("a", [token])]).request_outputs
        for one in output.outputs
    ]


@pytest.mark.parametrize("sampling", [{}, {"stop": ["the very end"]}, {"stream_interval": 3}])
def test_text_goes_on_from_any_token(models, sampling):
    tokenizer = get_tokenizer(str(models.llama()))
    tokens = tokenizer.encode(" Ahoy 🦜, 渡し船, the very best at the very end, and more")
    whole = detokenized(tokenizer, tokens, 0, **sampling)
    assert "🦜" in "".join(text for text, _, _ in whole)
    assert (whole[-1][2] == "stop") == ("stop" in sampling)
    restored = 0
    for at, (_, ids, _) in enumerate(whole[:-1], 1):
        restored += len(ids)
        assert detokenized(tokenizer, tokens, restored, **sampling) == whole[at:]


def test_a_client_s_own_output_never_reaches_the_detokenizer(models):
    tokenizer = get_tokenizer(str(models.llama()))
    tokens = tokenizer.encode(" ferry")
    unchecked = detokenized(tokenizer, [-1, 2**40, *tokens], 2, mark=list)
    assert unchecked == detokenized(tokenizer, tokens, 0)


def test_the_older_runner_gets_the_output_and_the_seed_s_place():
    batch = pytest.importorskip(
        "vllm.v1.worker.gpu_input_batch", reason="only 0.32 has that runner"
    )
    patches.restore_output_in_older_runner()

    def state_of(params):
        sampling = make_request("a", [1, 2], 9, params).sampling_params
        generator = torch.Generator().manual_seed(7)
        return batch.CachedRequestState("a", [1, 2], [], sampling, generator, ([],), 0, [])

    new, resumed = state_of(None), state_of({OUTPUT: [5, 6, 7]})
    assert (new.output_token_ids, resumed.output_token_ids, resumed.num_tokens) == (
        [],
        [5, 6, 7],
        5,
    )
    for _ in range(3):  # What the CPU's sampler draws in each step.
        torch.randint(0, 2**31, (1,), generator=new.generator)
    assert torch.equal(new.generator.get_state(), resumed.generator.get_state())


async def test_the_frontend_replays_an_entry_as_vllm_s_own_output(configure):
    assert inspect.isclass(pkgutil.resolve_name(MIDDLEWARE))
    request = SimpleNamespace(config=configure())
    params, prompt = make_request("a", [1], n=1).sampling_params, {"prompt_token_ids": [1, 2]}
    delta = Delta(0, "ahoy", [5], [{5: (-0.5, 1, "ahoy")}], "stop", "!")
    entry = Entry(0, [delta], 16, 32, [None, {2: (-1.0, 3, "b")}])
    replaying = journal._Prompt(request, 0, prompt, params, "a", {})
    replaying.add([entry])
    (output,) = [one async for one in replaying.replay([entry])]
    assert (output.finished, output.prompt_token_ids) == (True, [1, 2])
    assert journal._entry_of(0, output) == entry
