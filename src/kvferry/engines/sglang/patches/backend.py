"""The four classes that SGLang expects of a transfer backend."""

from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.disaggregation import utils
from sglang.srt.disaggregation.base import conn as base
from sglang.srt.disaggregation.common.conn import KVTransferError

from kvferry.engines.sglang.bootstrap.server import BootstrapServer
from kvferry.engines.sglang.bootstrap.stages import FirstStage
from kvferry.engines.sglang.handoff import (
    DecodeHandoff,
    PrefillHandoff,
)
from kvferry.engines.sglang.plugin import PluginState
from kvferry.errors import Failure, TransferError
from kvferry.transfer.secret import load_secret


class KVBootstrapServer(BootstrapServer):
    def __init__(self, host: str, port: int) -> None:
        super().__init__(host, port, load_secret(), context.get_serving().port)


class KVManager(base.BaseKVManager):
    """SGLang's per-rank manager of a backend. A hook sets its two attributes."""

    deferred_bootstrap = None
    # From these, SGLang concludes that a sender reads no index before its copy has ended.
    kv_shard_size, enable_all_cp_ranks_for_transfer = 1, False
    plugin: PluginState
    bootstrap_address: tuple[str, int]

    def __init__(self, args: Any, mode: Any, server_args: Any, is_mla_backend: bool) -> None:
        self.kv_args, self.is_prefill = args, mode.value == "prefill"

    def should_verify_kv_checksum(self, bootstrap_addr: str) -> bool:
        """SGLang's own digest is of one stage's layers and all tokens, and does not say so."""
        parallel = context.get_parallel()
        return bool(parallel.pp_size == parallel.attn_dcp_size == 1)

    def register_to_bootstrap(self) -> None:
        """A rank connects to the bootstrap server with its first request."""

    def submit_prefill_recompute(self, receiver: Any, payload: Any) -> None:
        """Too late for us: decode takes no pages before it is matched with the prefill."""


class _SenderOrReceiver:
    """What a sender and a receiver have in common. A hook gives it its handoff."""

    handoff: Any

    def __init__(self, mgr: KVManager, bootstrap_addr: str, bootstrap_room: int, **_: Any) -> None:
        self._manager, self.bootstrap_room = mgr, bootstrap_room
        self._abort = TransferError(Failure.CANCELLED, "the request was aborted")

    def poll(self) -> int:
        return int(self.handoff.poll())

    def abort(self) -> None:
        self.handoff.fail(self._abort)

    def clear(self) -> None:
        self.handoff.close()

    def failed_by_requested_abort(self) -> bool:
        return self.handoff.error is self._abort

    def failure_exception(self) -> None:
        """SGLang calls this on every rank if one has failed."""
        is_from_another_rank = self.handoff.fail_with_other_ranks()
        self._conclude()
        reason = f"kvferry {self.handoff.error}"
        if isinstance(self, KVSender) and self.failed_by_requested_abort():
            reason = utils.ABORT_REASON_REQUEST
        raise KVTransferError(self.bootstrap_room, reason, is_from_another_rank)

    def _conclude(self) -> None:
        self.handoff.close()


class KVSender(_SenderOrReceiver, base.BaseKVSender):
    handoff: PrefillHandoff
    supports_host_tensor_indices = True
    _next_send_wait_event: Any = None  # SGLang sets it if a forward may still write the pages.

    @property
    def kv_mgr(self) -> KVManager:
        return self._manager

    def poll_pp_consensus(self) -> int:
        """SGLang asks the first pipeline stage, for all of them."""
        stage = self.kv_mgr.plugin.stage
        assert isinstance(stage, FirstStage)
        return int(stage.lowest_poll(self.handoff))

    poll_pp_release = poll_pp_consensus

    def pop_decode_prefix_len(self) -> int:
        return self.handoff.cached_tokens

    def init(self, num_kv_indices: int, aux_index: int) -> None:
        self.handoff.use_row(aux_index)

    def send(
        self,
        kv_indices: Any,
        state_indices: Any = None,
        num_kv_tokens: Any = None,
        indices_event: Any = None,
    ) -> None:
        written_event, self._next_send_wait_event = self._next_send_wait_event, None
        self.handoff.send(kv_indices, state_indices, indices_event, written_event)

    def get_transfer_metric(self) -> Any:
        return base.KVTransferMetric(transfer_total_bytes=self.handoff.size_bytes)


class KVReceiver(_SenderOrReceiver, base.BaseKVReceiver):
    handoff: DecodeHandoff
    require_staging = False
    bootstrap_infos = ()  # the prefill ranks that must acknowledge an abort

    @property
    def kv_mgr(self) -> "_DeferredRelease":
        return _DeferredRelease(self.handoff)

    @property
    def abort_notified(self) -> bool:
        """SGLang defers a failed request's release on all ranks if this is true on one."""
        return not self.handoff.is_quiet

    def ensure_abort_notified(self, force_arm: bool = False) -> None:
        """Only our own pull writes the pages, so nobody need be told."""

    def init(self, prefill_dp_rank: int) -> None:
        """The ticket will name the ranks."""

    def send_metadata(
        self, kv_indices: Any, aux_index: int, state_indices: Any = None, decode_prefix_len: int = 0
    ) -> None:
        self.handoff.receive(kv_indices, aux_index, state_indices, decode_prefix_len)

    def _conclude(self) -> None:
        self.handoff.conclude_failure()
        if self.handoff.is_quiet:
            self.handoff.close()


class _DeferredRelease:
    """What SGLang asks a receiver's manager. It names only the room, which requests may share."""

    enable_deferred_decode_kv_release = True

    def __init__(self, handoff: DecodeHandoff) -> None:
        self._handoff = handoff

    def is_abort_release_safe(self, bootstrap_room: int, required_acks: int) -> bool:
        self._handoff.on_release_deferred()
        return self._handoff.is_quiet

    def clear_deferred_abort_state(self, bootstrap_room: int) -> None:
        """The receiver's `clear` follows."""
