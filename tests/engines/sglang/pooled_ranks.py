"""Engines that have SGLang's real pools and no model.

SGLang's own code lists the buffers and picks each request's pages and state, on both sides.
"""

import contextlib
import itertools
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

from tests.engines.sglang import pools, ranks  # isort: skip  # It prepares SGLang for the CPU.
import torch
from sglang.srt import runtime_context as context
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.mode import DisaggregationMode
from sglang.srt.disaggregation.prefill import (
    PrefillBootstrapQueue,
    SchedulerDisaggregationPrefillMixin,
)
from sglang.srt.mem_cache.common import kv_to_page_indices
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from kvferry.engines.sglang.patches import engine, hooks
from kvferry.engines.sglang.weights import SglangWeights
from tests.engines.sglang.ranks import KVPoll

HIDDEN = 256


class _Gathering(Exception):
    """A rank has come to its gather, with this value."""


class PooledRank(ranks.Rank):
    def __init__(self, role, kind, parallel, draft):
        self.parallel, self._role = parallel, role
        with self.context():
            self.memory = memory = kind()
            is_last = parallel["pp_rank"] == parallel["pp_size"] - 1
            self._draft_parts = draft(memory) if draft and is_last else lambda _: ()
            algorithm = SpeculativeAlgorithm.from_string(context.get_spec().speculative_algorithm)
            self.aux = utils.MetadataBuffers(
                8, HIDDEN if algorithm.is_eagle() else 16, torch.float32, 0
            )
            self._queue = self._make_queue(algorithm)
            queue_class = PrefillBootstrapQueue if role == "prefill" else DecodePreallocQueue
            with mock.patch.object(hooks, "open_plugin"):
                self._queue.kv_manager = queue_class._init_kv_manager(self._queue)
            self.args, self.info = self._queue.kv_manager.kv_args, engine.read_rank()

    @contextlib.contextmanager
    def context(self):
        with context.get_parallel().override(**self.parallel):
            yield

    def read_cache(self, gather):
        with self.context():
            info = replace(self.info, gather=gather)
            return engine.read_cache(self._queue, self.args, info, self._role == "prefill")

    def parts(self, placed):
        return [*self.memory.parts(placed), *self._draft_parts(placed)]

    def buffers(self):
        """All the memory that SGLang gives a backend."""
        addresses = itertools.chain(self.args.kv_data_ptrs, *self.args.state_data_ptrs)
        sizes = itertools.chain(self.args.kv_data_lens, *self.args.state_data_lens)
        make = torch._C._construct_storage_from_data_pointer
        return [
            torch.empty(0, dtype=torch.uint8).set_(make(address, torch.device("cpu"), size))
            for address, size in zip(addresses, sizes, strict=True)
            if size
        ]

    def send(self, req, tokens):
        req.extend_end = tokens
        with self.context():
            SchedulerDisaggregationPrefillMixin._send_kv(self._queue.scheduler, req, tokens, 7)

    def receive(self, req, end, placed):
        with self.context():
            options = {"total_prefix_len": placed.first, "seq_len": placed.tokens}
            states = DecodePreallocQueue.state_transfer_payloads(self._queue, req, **options)
        pages = kv_to_page_indices(placed.slots[placed.first :], self.memory.allocator.page_size)
        self.aux.clear_slot(placed.row)
        end.send_metadata(pages, placed.row, states, placed.first)

    def _make_queue(self, algorithm):
        memory = self.memory
        config = SimpleNamespace(
            dtype=torch.bfloat16,
            num_hidden_layers=pools.LAYERS,
            full_attention_layer_ids=None,
            swa_attention_layer_ids=None,
            hf_text_config=SimpleNamespace(full_attention_layer_ids=[2, 5]),
            get_total_num_kv_heads=lambda: pools.HEADS,
        )
        model = type(memory.mixer, (torch.nn.Module,), {})()
        runner = SimpleNamespace(kv_cache_dtype_str="auto", model=model)
        shared = {
            "req_to_token_pool": memory.requests,
            "token_to_kv_pool_allocator": memory.allocator,
            "transfer_backend": ranks.BACKEND,
            "enable_staging": False,
        }
        scheduler = SimpleNamespace(
            **shared,
            **dict.fromkeys(("rust_server", "server_args", "kv_checksum_computer")),
            tp_worker=SimpleNamespace(model_runner=runner),
            model_config=config,
            spec_algorithm=algorithm,
            enable_hisparse=False,
            enable_unified_memory=False,
            disaggregation_mode=DisaggregationMode(self._role),
            disagg_metadata_buffers=self.aux,
            device_module=torch.cpu,
            tree_cache=SimpleNamespace(supports_prefix_sharing=lambda: False),
        )
        scheduler.disagg_prefill_bootstrap_queue = SimpleNamespace(
            **shared,
            scheduler=scheduler,
            tp_rank=self.parallel["tp_rank"],
            pp_rank=self.parallel["pp_rank"],
            token_to_kv_pool=memory.pool,
            draft_token_to_kv_pool=memory.draft and memory.draft.pool,
            draft_kv_ring=memory.ring,
            corrector_context=None,
            corrector_on_wire=False,
            is_mla_backend=utils.is_mla_backend(memory.pool),
            metadata_buffers=self.aux,
        )
        return scheduler.disagg_prefill_bootstrap_queue


class PooledEngine(ranks.Engine):
    """`tp` is the attention's. `draft` is an algorithm and a kind of pool."""

    def __init__(
        self, role, server, kind, tp=1, pp=1, cp=1, dcp=1, draft=None, draft_id="d", **flags
    ):
        algorithm, draft_kind = draft or (None, None)
        add = pools.with_draft_ring if algorithm == "DFLASH" else pools.with_draft
        self._arguments = {"speculative_algorithm": algorithm, **flags}
        self._request_class = ranks.PrefillRequest if role == "prefill" else ranks.DecodeRequest
        self._seeded = torch.Generator().manual_seed(len(role))
        self._row = 1 if role == "prefill" else 3
        with self.context():
            self.ranks = [
                PooledRank(
                    role,
                    kind,
                    _parallel(place, (pp, cp, tp), dcp),
                    draft and partial(add, kind=draft_kind),
                )
                for place in itertools.product(range(pp), range(cp), range(tp))
            ]
            caches = self._read_caches()

        def start(number, gather):
            rank, weights = self.ranks[number], SglangWeights("a", "", draft and draft_id)
            rank.open(
                role, replace(rank.info, gather=gather), server, rank.args, caches[number], weights
            )

        ranks.together(len(self.ranks), start)

    def context(self):
        return context.get_context().override_server_args(**self._arguments)

    def place(self, request, tokens, cached_tokens):
        """Empty all pools, and give the request pages in a random order."""
        page_tokens = self.ranks[0].memory.allocator.page_size
        pages = torch.randperm(pools.PAGES - 2, generator=self._seeded) + 1
        slots = (pages[:, None] * page_tokens + torch.arange(page_tokens)).flatten()[:tokens]
        placed = pools.Placed(self._row, slots, cached_tokens)
        for rank, req in zip(self.ranks, request.reqs, strict=True):
            req.kv.req_pool_idx = placed.row
            rank.memory.place(placed)
            torch._foreach_zero_(rank.buffers())
        return placed

    def _read_caches(self):
        """SGLang has one parallel context in a process, so ranks gather in two passes."""

        def stop(value):
            raise _Gathering(value)

        values = []
        for rank in self.ranks:
            try:
                rank.read_cache(stop)
            except _Gathering as gathering:
                values += gathering.args
        return [rank.read_cache(lambda _: values) for rank in self.ranks]


def _parallel(place, sizes, dcp):
    (pp_rank, cp_rank, rank), (pp, cp, tp) = place, sizes
    return {
        "pp_rank": pp_rank,
        "pp_size": pp,
        "tp_rank": cp_rank * tp + rank,
        "tp_size": cp * tp,
        "attn_tp_rank": rank,
        "attn_tp_size": tp,
        "attn_cp_rank": cp_rank,
        "attn_cp_size": cp,
        "attn_dcp_rank": rank % dcp,
        "attn_dcp_size": dcp,
        "dcp_enabled": dcp > 1,
        "moe_tp_size": cp * tp,
        "attn_dp_rank": 0,
        "dp_rank": 0,
    }


def start(cluster, role, kind, **options):
    cluster.engines.append(started := PooledEngine(role, cluster.server, kind, **options))
    cluster.callback(started.close)
    return started


def begin(prefill, decode, tokens, cached_tokens=0, spoiled=None):
    """Send a request in two chunks. Returns both its halves, and decode's parts for each rank."""
    sending, receiving = (one.request(prompt=list(range(tokens))) for one in (prefill, decode))
    source, target = (
        prefill.place(sending, tokens, cached_tokens),
        decode.place(receiving, tokens, cached_tokens),
    )
    for part in (part for rank in prefill.ranks for part in rank.parts(source)):
        part.paint(is_spoiled=part.name == spoiled)
    receiving.wait(KVPoll.WaitingForInput).row = target.row
    with decode.context():
        for rank, req, end in zip(decode.ranks, receiving.reqs, receiving.ends, strict=True):
            rank.receive(req, end, target)
    sending.begin(source.row)
    with prefill.context():
        for end, (rank, req) in itertools.product(
            (tokens // 2, tokens), zip(prefill.ranks, sending.reqs, strict=True)
        ):
            if end < tokens:
                req.start_send_idx = req.disagg_decode_prefix_len = sending.cached_tokens
            rank.send(req, end)
    return sending, receiving, [rank.parts(target) for rank in decode.ranks]


def hand_off(prefill, decode, *args, **options):
    """The names of the parts that differ on decode. Nothing but those parts may be written."""
    sending, receiving, parts = begin(prefill, decode, *args, **options)
    assert receiving.token() == 7
    sending.wait(KVPoll.Success).clear()
    differing = set()
    for rank, own in zip(decode.ranks, parts, strict=True):
        differing |= {part.name for part in own if not part.is_painted()}
        written = sum(int(buffer.count_nonzero()) for buffer in rank.buffers())
        assert written <= sum(part.size_bytes for part in own)
    return differing
