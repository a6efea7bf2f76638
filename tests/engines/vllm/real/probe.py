"""Runs inside an engine's workers, and is called through /collective_rpc."""

import os
import re
import signal

from tests.support.one_sided import freeze_senders


class Probe:
    def spoil_cache(self):
        for layer in self.model_runner.kv_caches:
            layer.neg_()

    def spoil_next_offer(self, pattern):
        """Zero its blocks in the layers so named, and no others: groups share their memory."""
        from kvferry.protocol.coordinator import FillOffer

        worker = _connector_worker()
        cache, execute = worker.rank.sender._cache, worker.rank.execute

        def spoil_and_execute(commands):
            for fill in (
                command.task for command in commands if isinstance(command.task, FillOffer)
            ):
                worker.rank.execute = execute
                for group, views in zip(worker._groups, cache.groups, strict=True):
                    for view in (view for view in views if re.search(pattern, view.layer.name)):
                        for block in fill.blocks[group]:
                            view.array[block].zero_()
            execute(commands)

        worker.rank.execute = spoil_and_execute

    def die_in_next_read(self):
        """Kill the whole engine when a reader has asked for an offer's bytes."""
        memory = _connector_worker().rank.sender._memory
        memory.send = lambda *_: os.killpg(0, signal.SIGKILL)

    def prepare_stage(self):
        """vLLM makes a stage's input buffers in its warm-up, which an eager CPU engine skips."""
        runner = self.model_runner
        make = runner.model.make_empty_intermediate_tensors
        runner.intermediate_tensors = make(runner.max_num_tokens, runner.dtype, runner.device)

    def process_id(self):
        return os.getpid()

    def freeze_at_next_read(self, pid):
        pids = iter([pid])
        freeze_senders(lambda: next(pids, None))

    def declared_packings(self):
        return [
            layer.cuts.packing for _, layer in _connector_worker().rank.sender._cache.layout.layers
        ]


def _connector_worker():
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    return get_kv_transfer_group()._worker
