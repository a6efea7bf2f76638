"""Each step of one busy spell is lost in turn, under vLLM's own fault sentinel."""

import functools
import itertools

import pytest

from kvferry.engines.vllm import patches
from kvferry.engines.vllm.scheduler.pulls import PullScheduler
from kvferry.protocol.coordinator import FillOffer, StartPull
from kvferry.protocol.ledger import Stop
from tests.engines.vllm.scheduler.conftest import MODES
from tests.engines.vllm.scheduler.pair import BLOCK, Pair, leftovers
from tests.support.faults import FaultyEngine, Loss
from tests.support.handoffs import Proxy, prefill_params
from tests.support.models import random_prompt
from tests.support.scheduler import make_request, run_until
from tests.support.vllm_versions import FAULT_POLICIES
from tests.support.waiting import wait_until

CHUNK, MAX_TOKENS, MAX_STEPS = 2 * BLOCK, 2, 100
OFFERED = random_prompt(70)
PROMPTS = {
    "offered": OFFERED,  # in three chunks
    "abandoned": random_prompt(70, seed=1),  # aborted after the first step, which may be in flight
    "loaded": random_prompt(20, seed=2),
    "spoiled": random_prompt(20, seed=3),
    "continued": OFFERED[:CHUNK] + random_prompt(20, seed=4),  # loads after a hit on a chunk
}
LATER = random_prompt(20, seed=5)


class Spell:
    """An engine that both offers and pulls, a sound peer, and the answers that are right."""

    def __init__(self, start, mode, policy="fail"):
        self.policy, tp = policy, MODES[mode].get("tp", 1)
        self.engine = start(
            functools.partial(FaultyEngine, policy=policy),
            long_prefill_token_threshold=CHUNK,
            **MODES[mode],
        )
        self.peer, plain = start(prefix_caching=False, tp=tp), start(kv=None, tp=tp)
        self.inward = Pair(self.peer, self.engine, plain)
        self.outward = Pair(self.engine, self.peer, plain)
        self.right = {
            name: self.inward.expected(prompt, max_tokens=MAX_TOKENS)
            for name, prompt in (PROMPTS | {"later": LATER}).items()
        }

    def sweep(self, loss):
        """Returns how many steps there were to lose."""
        for number in range(MAX_STEPS):
            self._forget()
            with Proxy(self.inward.offer(PROMPTS["spoiled"]), flip=True) as proxy:
                self._begin(proxy.params)
                self.engine.lose(loss, after=number)
                wait_until(self._step, f"an idle engine after step {number}", 10, interval_s=0)
                self.engine.spare()
                self._check(f"after step {number}")
            if not self._faulted:
                return number
        raise AssertionError(f"the spell took over {MAX_STEPS} steps")

    def _forget(self):
        """A block that is never written must not be right by chance."""
        assert self.engine.scheduler.reset_prefix_cache()
        for worker in self.engine.workers:
            for layer in worker.cache.values():
                layer.zero_()
        self.engine.outputs.clear()
        self._faulted, self._pulled = False, None

    def _begin(self, spoiled):
        params = {name: self.inward.offer(PROMPTS[name]) for name in ("loaded", "continued")}
        params |= {"offered": prefill_params(), "spoiled": spoiled}
        for name, prompt in PROMPTS.items():
            self.engine.add(make_request(name, prompt, MAX_TOKENS, params.get(name)))

    def _step(self):
        engine = self.engine
        engine.step()
        self._let_transfers_end()
        if engine.parked:
            self._faulted = True
            engine.retry()
            # These are scheduled before any rank has reported.
            for name, prompt in PROMPTS.items():
                engine.add(make_request(f"{name} again", prompt, MAX_TOKENS))
        engine.abort("abandoned")
        params = engine.outputs["offered"].kv_transfer_params
        if params and not self._pulled and self._is_offered():
            self._pulled = self.peer.generate(make_request("a", OFFERED, MAX_TOKENS, params))
        return engine.idle

    def _is_offered(self):
        commands = self.engine.connector._scheduler.coordinator.commands()
        return not any(isinstance(command.task, FillOffer) for command in commands)

    def _let_transfers_end(self):
        """So that the steps are few, and much the same in every run."""
        commands = self.engine.last_plan.kv_connector_metadata.commands
        ending = [command for command in commands if isinstance(command.task, StartPull | Stop)]
        for worker, command in itertools.product(self.engine.workers, ending):
            rank = worker.connector._worker.rank
            if command.number <= rank._ledger._seen and (job := rank._jobs.get(command.job)):
                future = getattr(job.handle, "released", job.handle)
                future.exception(timeout=10)

    def _check(self, when):
        outputs, engines = self.engine.outputs, (self.engine, self.peer)
        for id, output in outputs.items():
            right = self.right[id.split()[0]]
            may_abort = id == "abandoned" or (self.policy == "fail" and id in PROMPTS)
            shown = len(output.tokens) if may_abort and output.finish_reason == "abort" else None
            assert output.tokens == right[:shown], f"wrong answer: {id} {when}"
        if outputs["offered"].kv_transfer_params:
            self._check_handoff("offered", self._pulled, when)
        if not self._faulted:
            sources = [(outputs[id].local_tokens, outputs[id].external_tokens) for id in PROMPTS]
            assert sources[2:] == [(0, 19), (0, 0), (CHUNK, 19)], "the spell is not as described"
        assert not self.engine.held_blocks, f"blocks are held {when}"
        for name, pair in (("later", self.inward), ("continued", self.outward)):
            prompt = PROMPTS.get(name, LATER)
            request = make_request("a", prompt, MAX_TOKENS, pair.offer(prompt))
            self._check_handoff(name, pair.decode.generate(request, pair.prefill), when)
        run_until(lambda: not any(map(leftovers, engines)), *engines)

    def _check_handoff(self, name, output, when):
        assert output.tokens == self.right[name], f"wrong answer: handoff of {name} {when}"
        assert output.external_tokens == len(PROMPTS.get(name, LATER)) - 1


def cases():
    """`make test` has every kind of loss where most is in flight, and one kind elsewhere."""
    for mode, policy, loss in itertools.product(MODES, FAULT_POLICIES, Loss):
        quick = (mode, policy) == ("async-tp2", FAULT_POLICIES[-1]) or loss is Loss.UNWRITTEN
        marks = () if quick else pytest.mark.slow
        yield pytest.param(mode, policy, loss, marks=marks, id=f"{mode}-{policy}-{loss.name}")


@pytest.mark.parametrize(("mode", "policy", "loss"), list(cases()))
def test_any_step_may_be_lost(start, mode, policy, loss):
    assert Spell(start, mode, policy).sweep(loss) >= 6


def test_control_answers_are_wrong_if_the_prefix_cache_is_kept(start, monkeypatch):
    monkeypatch.setattr(patches.faults, "_empty_prefix_cache", lambda _: None)
    with pytest.raises(AssertionError, match="wrong answer"):
        Spell(start, "async").sweep(Loss.UNWRITTEN)


def test_control_blocks_leak_if_lost_steps_are_waited_for(start, monkeypatch):
    monkeypatch.setattr(patches.faults, "_skip_lost_steps", lambda _: None)
    with pytest.raises(AssertionError, match="blocks are held"):
        Spell(start, "async").sweep(Loss.UNWRITTEN)


@pytest.mark.skipif("recompute" not in FAULT_POLICIES, reason="this vLLM aborts every request")
def test_control_answers_are_wrong_if_a_load_keeps_its_prefix(start, monkeypatch):
    monkeypatch.setattr(PullScheduler, "on_engine_fault", lambda _: None)
    with pytest.raises(AssertionError, match="wrong answer: continued after"):
        Spell(start, "sync", "recompute").sweep(Loss.UNWRITTEN)
