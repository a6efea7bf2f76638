"""Engines without a model, whose calls a test makes one by one, in any order.

SGLang's own code makes the requests, senders, receivers and first-token buffers, through the
plugin's hooks. Bootstrap server, senders and receivers are real, on loopback.
"""

import contextlib
import os
import threading
from array import array
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

os.environ["SGLANG_USE_CPU_ENGINE"] = "1"

from sglang.srt.plugins import load_plugins

load_plugins()

from sglang.srt.disaggregation import utils  # noqa: E402
from sglang.srt.disaggregation.base.conn import KVArgs, KVPoll, StateType  # noqa: E402
from sglang.srt.disaggregation.decode import DecodePreallocQueue  # noqa: E402
from sglang.srt.disaggregation.mode import DisaggregationMode  # noqa: E402
from sglang.srt.disaggregation.prefill import PrefillBootstrapQueue  # noqa: E402
from sglang.srt.managers.req import Req  # noqa: E402
from sglang.srt.managers.scheduler_components import request_list  # noqa: E402
from sglang.srt.sampling.sampling_params import SamplingParams  # noqa: E402

from kvferry.engines.sglang.bootstrap.server import BootstrapServer  # noqa: E402
from kvferry.engines.sglang.cache_layout import BufferInfo, MemoryInfo, PagedCache  # noqa: E402
from kvferry.engines.sglang.plugin import PluginState, RankInfo  # noqa: E402
from kvferry.engines.sglang.settings import SglangSettings  # noqa: E402
from kvferry.engines.sglang.weights import SglangWeights  # noqa: E402
from kvferry.layout import Place  # noqa: E402
from kvferry.transfer.secret import load_secret  # noqa: E402
from tests.support.waiting import wait_until  # noqa: E402

PAGES, PAGE_TOKENS, HEADS, LAYERS, ROWS = 256, 4, 4, 4, 256
PROMPT = list(range(100, 110))  # 3 pages
BACKEND = utils.TransferBackend("kvferry")


class Rank:
    def __init__(self, role, info, server, weights="a", states=(), page_tokens=PAGE_TOKENS, **more):
        def buffers(*item):
            return [torch.zeros(PAGES, *item) for _ in range(LAYERS)]

        self.kv = buffers(page_tokens, HEADS // info.place.ranks, 8)
        self.states = [buffers(page_tokens if kind == "swa" else 1, 16) for kind in states]
        self.aux = utils.MetadataBuffers(ROWS, 16, torch.float32, 0)
        args = KVArgs()
        args.page_size, args.state_types = page_tokens, [StateType(kind) for kind in states]
        args.kv_data_ptrs, args.kv_data_lens, args.kv_item_lens = _pointers(self.kv)
        args.aux_data_ptrs, args.aux_data_lens, args.aux_item_lens = self.aux.get_buf_infos()
        lists = [_pointers(one) for one in self.states]
        args.state_data_ptrs, args.state_data_lens, args.state_item_lens = (
            [one[at] for one in lists] for at in range(3)
        )
        described = {
            one.data_ptr(): BufferInfo(f"{kind}.{at}", one.shape[2] if kind == "kv" else None)
            for kind, tensors in zip(("kv", *states), (self.kv, *self.states), strict=True)
            for at, one in enumerate(tensors)
        }
        cpu, hidden_at = torch.device("cpu"), self.aux.hidden_states_buffer_index(False, False)
        pages = PagedCache(args, MemoryInfo(cpu, cpu, described, {}, hidden_at, states), info.place)
        self.open(role, info, server, args, pages, SglangWeights(weights, ""), **more)

    def open(self, role, info, server, args, pages, weights, **settings):
        mode = DisaggregationMode(role)
        manager = utils.get_kv_class(BACKEND, utils.KVClassType.MANAGER)(args, mode, None, False)
        self.plugin = PluginState(
            role == "prefill", SglangSettings(**settings), info, pages, weights
        )
        manager.plugin, manager.bootstrap_address = self.plugin, ("127.0.0.1", server.port)
        self.queue = SimpleNamespace(
            kv_manager=manager,
            transfer_backend=BACKEND,
            bootstrap_port=server.port,
            scheduler=SimpleNamespace(disaggregation_mode=mode),
            queue=request_list.IndexedReqList(
                request_list.ListKind.PD_PREALLOC, req_of=lambda entry: entry.req
            ),
        )

    def count(self, name, **labels):
        families = self.plugin.metrics.registry.collect()
        samples = [one for family in families for one in family.samples if one.name == name]
        return sum(one.value for one in samples if labels.items() <= one.labels.items())


class EngineRequest:
    """One request on all ranks of an engine."""

    def __init__(self, ranks, prompt, room, sampling=None, **fields):
        self.ranks, self.prompt, self.reqs, self.ends = ranks, prompt, [], []
        for rank in ranks:
            options = {"bootstrap_host": "127.0.0.1", "bootstrap_port": rank.queue.bootstrap_port}
            params = SamplingParams(**sampling or {})
            req = Req(
                "same id", "", array("q", prompt), params, bootstrap_room=room, **options | fields
            )
            self.reqs.append(req)
            self.ends.append(self._create(rank, req))

    def poll(self):
        return min(end.poll() for end in self.ends)

    def wait(self, state):
        def reached():
            return [poll] if (poll := self.poll()) in (state, KVPoll.Failed) else None

        polls = wait_until(reached, f"poll {state}", 20, 0.0005)
        assert polls == [state], self.ends[0].handoff.error
        return self

    def abort(self):
        for end in self.ends:
            end.abort()

    def clear(self):
        for end in self.ends:
            end.clear()

    def failure(self):
        """What SGLang does with a failed request. Returns each rank's message."""
        self.wait(KVPoll.Failed)
        messages = []
        for end in self.ends:
            with pytest.raises(Exception, match="KVTransferError") as raised:
                end.failure_exception()
            messages.append(raised.value.failure_reason)
        return " / ".join(messages)


class PrefillRequest(EngineRequest):
    def _create(self, rank, req):
        PrefillBootstrapQueue.create_sender(rank.queue, req, HEADS)
        return req.disagg_kv_sender

    def begin(self, row=0):
        self.wait(KVPoll.WaitingForInput)
        for req, end in zip(self.reqs, self.ends, strict=True):
            self.cached_tokens, req.metadata_buffer_index = end.pop_decode_prefix_len(), row
            end.init(0, row)
        return self

    def send(self, pages, states=None, token=7):
        for rank, req, end in zip(self.ranks, self.reqs, self.ends, strict=True):
            rank.aux.set_buf(req, token)
            end.send(np.array(pages, np.int32), states)
        return self


class DecodeRequest(EngineRequest):
    def _create(self, rank, req):
        entry = DecodePreallocQueue._create_receiver_and_enqueue(rank.queue, req)
        rank.queue.queue._leave([req])
        entry.kv_receiver.init(DecodePreallocQueue._resolve_prefill_dp_rank(rank.queue, req))
        return entry.kv_receiver

    def receive(self, pages, row=0, states=None, cached_tokens=0):
        self.wait(KVPoll.WaitingForInput)
        self.row = row
        for rank, end in zip(self.ranks, self.ends, strict=True):
            rank.aux.clear_slot(row)
            end.send_metadata(np.array(pages, np.int32), row, states, cached_tokens)
        return self

    def token(self):
        """As SGLang takes it: after its own check that the row has landed, and is this room's."""
        self.wait(KVPoll.Success)
        tokens = set()
        for rank, req in zip(self.ranks, self.reqs, strict=True):
            polls, entry = (
                [KVPoll.Success],
                SimpleNamespace(req=req, metadata_buffer_index=self.row),
            )
            utils._apply_metadata_gate(polls, [entry], rank.aux)
            assert polls == [KVPoll.Success]
            assert rank.aux.bootstrap_room[self.row, 0].item() == req.bootstrap_room
            tokens.add(rank.aux.output_ids[self.row, 0].item())
        self.clear()
        (token,) = tokens
        return token


class Engine:
    """One data-parallel rank. A prefill one has random pages, and a decode one has zeros."""

    def __init__(self, role, server, tp=1, dp_rank=0, seed=0, **options):
        def start(rank, gather):
            return Rank(role, RankInfo(Place(rank, tp), dp_rank, gather, str), server, **options)

        self.ranks = together(tp, start)
        self._request_class = PrefillRequest if role == "prefill" else DecodeRequest
        seeded = torch.Generator().manual_seed(seed + dp_rank)
        for rank in self.ranks if role == "prefill" else ():
            for buffer in rank.kv + sum(rank.states, []):  # noqa: RUF017
                buffer.uniform_(1, 2, generator=seeded)

    def request(self, room=5, prompt=PROMPT, **fields):
        return self._request_class(self.ranks, prompt, room, **fields)

    def pages(self, ids):
        """[layers, pages, tokens, all heads, content]"""
        return torch.cat([torch.stack(rank.kv)[:, ids] for rank in self.ranks], dim=3)

    def close(self):
        for rank in self.ranks:
            rank.plugin.close()


class Cluster(contextlib.ExitStack):
    """A bootstrap server, and engines that use it."""

    def __init__(self, port=0):
        super().__init__()
        self.server, self.engines = BootstrapServer("127.0.0.1", port, load_secret(), 0), []
        self.callback(self.server.close)

    def engine(self, role, **options):
        self.engines.append(engine := Engine(role, self.server, **options))
        self.callback(engine.close)
        return engine

    def pair(self, **options):
        return self.engine("prefill", **options), self.engine("decode", **options)

    def entries(self):
        """In all tables, ours and the library's."""
        count = len(self.server.rooms)
        for plugin in (rank.plugin for engine in self.engines for rank in engine.ranks):
            end = getattr(plugin, "sender", None) or plugin.receiver
            count += len(plugin.handoffs) + len(plugin.bootstrap) + len(end._table)
        return count

    def assert_idle(self):
        wait_until(lambda: not self.entries(), "all tables to be empty", 10, 0.001)
        ranks = [rank for engine in self.engines for rank in engine.ranks]
        assert not any(rank.count("kvferry_held_blocks") for rank in ranks)


def together(count, start):
    """Call `start(rank, gather)` for all ranks at once."""
    barrier, values = threading.Barrier(count, timeout=20), [None] * count

    def gather(rank, value):
        values[rank] = value
        barrier.wait()
        gathered = values.copy()
        barrier.wait()
        return gathered

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda rank: start(rank, partial(gather, rank)), range(count)))


def finish(sending, receiving, sources=(1, 2, 3), targets=(4, 5, 6), token=7):
    """Take a new prefill and decode request through a successful handoff."""
    receiving.receive(targets)
    sending.begin().send(sources, token=token)
    assert receiving.token() == token
    sending.wait(KVPoll.Success).clear()
    got, wanted = (
        torch.cat([torch.stack(rank.kv)[:, list(ids)] for rank in request.ranks], dim=3)
        for request, ids in ((receiving, targets), (sending, sources))
    )
    assert torch.equal(got, wanted)


def _pointers(buffers):
    sizes = [one.nbytes for one in buffers]
    return [one.data_ptr() for one in buffers], sizes, [size // PAGES for size in sizes]
