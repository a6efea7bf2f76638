"""SGLang engines that note when a transfer begins and ends, whatever their backend."""

import os
import time

from tests.support import sglang_zygote, zygote

STAMPS = "KVFERRY_BENCHMARK_STAMPS"
CORE = "KVFERRY_BENCHMARK_CORE"
TUNED = "KVFERRY_BENCHMARK_TUNED"


def preload():
    sglang_zygote.preload()
    from sglang.srt.disaggregation.decode import DecodeTransferQueue
    from sglang.srt.managers.scheduler import Scheduler

    _stamp_before(Scheduler, "_send_kv")
    _stamp_before(DecodeTransferQueue, "_commit_transfer_to_req")


def serve(argv):
    if core := os.environ.get(CORE):
        os.sched_setaffinity(0, {int(core)})
    if "nixl" in argv:
        _adapt_nixl(bool(os.environ.get(TUNED)))
    if os.environ.get(TUNED):
        _nap_when_idle()
    sglang_zygote.serve(argv)


def _adapt_nixl(is_tuned):
    """SGLang's NIXL backend takes every cache for a GPU's, and its threads spin."""
    from nixl import _bindings
    from sglang.srt.disaggregation.nixl.conn import NixlKVManager
    from sglang.srt.disaggregation.nixl.transport import NixlTransport

    init, create, agent = NixlKVManager.__init__, NixlTransport.create, _bindings.nixlAgent

    def in_host_memory(manager, args, *more, **options):
        args.kv_data_mem_kinds = ["DRAM"] * len(args.kv_data_ptrs)
        init(manager, args, *more, **options)

    def sleeping_agent(name, config):
        config.pthrDelay = 50_000  # µs; UCX wakes the thread when there is work.
        return agent(name, config)

    NixlKVManager.__init__ = in_host_memory
    if is_tuned:
        NixlTransport.create = lambda **options: create(**options | {"num_threads": 0})
        _bindings.nixlAgent = sleeping_agent


def _nap_when_idle():
    """kvferry rests a scheduler that only waits. This does as much for another backend."""
    from sglang.srt.managers.scheduler import Scheduler

    on_idle = Scheduler.on_idle
    Scheduler.on_idle = lambda scheduler: (on_idle(scheduler), time.sleep(0.001))


def _stamp_before(owner, name):
    method = getattr(owner, name)

    def stamped(*args, **options):
        with open(os.environ[STAMPS], "a") as stamps:
            print(name, time.monotonic(), file=stamps)
        return method(*args, **options)

    setattr(owner, name, stamped)


if __name__ == "__main__":
    zygote.main(preload, serve)
