"""A cache on a device: blocks pass through pinned host buffers, a chunk at a time.

Each transfer borrows a *stage*: a side stream and two buffers. While the wire works on one buffer,
the stream gathers into or scatters from the other. Only transfer threads ever wait, and only for
events on their own stream. The bytes and checksums on the wire are those of a host cache.

A wire that works in place needs none of this, and only waits for the engine's work on the blocks.
"""

import contextlib
import errno
import functools
import logging
import queue
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kvferry.errors import ConfigError, Failure, TransferError
from kvferry.layout import Cache, Plan
from kvferry.layout.plan import PlanChunk, Span, chunks_of
from kvferry.layout.views import View
from kvferry.protocol.proof import Seal
from kvferry.transfer.memory import Fences
from kvferry.transport import Flow, Wire
from kvferry.transport.accelerator import Accelerator

logger = logging.getLogger(__name__)

CHUNK_BYTES = 3 << 20
# More than the seven reads that a receiver runs at once from a sender, four stripes of one pull and
# three other pulls, so that one frozen peer starves nobody. Larger blocks get fewer stages.
STAGES = 8

_ALL_BYTES = 2 * STAGES * CHUNK_BYTES
# Nothing overlaps the first gather and the last scatter, so a short transfer has smaller chunks.
_MIN_CHUNKS, _MIN_CHUNK_BYTES = 4, 512 << 10
_STOP_CHECK_S = 0.02

# Blocks are moved as opaque words, and torch's index kernels are faster the wider the word is.
_WORDS = (torch.complex128, torch.int64, torch.int32, torch.int16, torch.uint8)
# Making a view takes torch as long as starting a kernel does.
_KEPT_LAYERS, _KEPT_PLACES = 1 << 14, 256


class _DeviceCache(Accelerator):
    """A cache's blocks and buffers on a device, as the words that torch's index kernels move."""

    def __init__(self, views: list[View]) -> None:
        devices = {view.array.device for view in views}
        if len(devices) > 1:
            raise ConfigError(f"the layers are on several devices: {sorted(map(str, devices))}")
        super().__init__(devices.pop())
        with self.selected():
            self.word = next(word for word in _WORDS if self._supports(word, views))
        self._storages = [view.array.untyped_storage() for view in views]
        self.words_of = functools.lru_cache(_KEPT_LAYERS)(self._view_words)

    def _view_words(self, span: Span) -> Any:
        """The span as [pieces, runs, words], as far as its storage goes."""
        storage = next(
            one for one in self._storages if 0 <= span.address - one.data_ptr() < one.nbytes()
        )
        size, offset = self.word.itemsize, span.address - storage.data_ptr()
        count = (storage.nbytes() - offset - span.extent_bytes(1)) // max(span.stride, 1) + 1
        return torch.empty(0, dtype=self.word, device=self.device).set_(
            storage,
            offset // size,
            (count, span.runs, span.run_bytes // size),
            (span.stride // size, span.run_stride // size, 1),
        )

    def host_buffer(self, size_bytes: int) -> Any:
        words, pinned = size_bytes // self.word.itemsize, self.device.type != "cpu"
        return torch.empty(words, dtype=self.word, device="cpu", pin_memory=pinned)

    def device_buffer(self, host_buffer: Any) -> Any:
        """A buffer of the same size on the device. If that is the host, it is the same buffer."""
        return host_buffer.to(self.device)

    def _supports(self, word: Any, views: list[View]) -> bool:
        for view in views:
            offset = view.address - view.array.untyped_storage().data_ptr()
            sizes = [offset, view.address, view.stride, view.run_bytes, view.run_stride]
            if view.layer.cuts is not None:
                steps = zip(view.strides[1:4], view.layer.block_shape, strict=False)
                sizes += [view.content_bytes, *(stride for stride, length in steps if length > 1)]
            if any(size % word.itemsize for size in sizes):
                return False
        return word == torch.uint8 or self._keeps_bits(word)

    def _keeps_bits(self, word: Any) -> bool:
        """Some devices lack a wide type, and some silently use a narrower one."""
        seeded = torch.Generator().manual_seed(0)
        bits = torch.randint(256, (2, 4096), dtype=torch.uint8, generator=seeded, device="cpu")
        bits[:, 6::16] = 0xF1  # as doubles, these are signalling NaNs
        bits[:, 7::16] = 0x7F
        try:
            words, order = bits.view(word).to(self.device), torch.tensor([1, 0], device=self.device)
            moved = torch.empty_like(words).index_copy_(0, order, words.index_select(0, order))
            return bool(torch.equal(moved.cpu().view(torch.uint8), bits))
        except (RuntimeError, TypeError):
            return False


def _wait_for(fences: Fences) -> None:
    for event in fences:
        event.synchronize()


def _view_place(buffer: Any, offset_bytes: int, count: int, runs: int, words: int) -> Any:
    offset = offset_bytes // buffer.element_size()
    return buffer.as_strided((count, runs, words), (runs * words, words, 1), offset)


class _Buffer:
    def __init__(self, device: _DeviceCache, size_bytes: int) -> None:
        self.host = device.host_buffer(size_bytes)
        self.on_device = device.device_buffer(self.host)
        self.event: Any = None  # after the stream's last use of this buffer
        self.place = functools.lru_cache(_KEPT_PLACES)(partial(_view_place, self.on_device))

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()
            self.event = None


class _Stage:
    def __init__(self, device: _DeviceCache, size_bytes: int) -> None:
        self.stream = device.new_stream()
        self.buffers = _Buffer(device, size_bytes), _Buffer(device, size_bytes)


class StagedMemory:
    """The `Memory` of a cache on a device."""

    def __init__(self, cache: Cache) -> None:
        self._device = device = _DeviceCache(cache.views)
        self._chunk_bytes = max(CHUNK_BYTES, *(view.block_bytes for view in cache.views))
        self._stages: queue.LifoQueue[_Stage] = queue.LifoQueue()
        stages = min(max(_ALL_BYTES // (2 * self._chunk_bytes), 1), STAGES)
        self.max_stripes = max(stages // 2, 1)
        with device.selected():
            for _ in range(stages):
                self._stages.put(_Stage(device, self._chunk_bytes))
        logger.info(
            "shm and tcp stage the cache on %s through host buffers of %d MiB in all",
            device.device,
            2 * stages * self._chunk_bytes >> 20,
        )

    def fence(self) -> Any:
        return self._device.record()

    def send(self, wire: Wire, head: bytes, plan: Plan, flow: Flow, after: Fences) -> None:
        if wire.in_place:
            _wait_for(after)
            return wire.send(head, plan, flow, seal=True)
        return self._send_staged(wire, head, plan, flow, after)

    def receive(self, wire: Wire, plan: Plan, flow: Flow, after: Fences) -> Seal:
        if wire.in_place:
            _wait_for(after)
            return wire.receive(plan, flow, seal=True)
        return self._receive_staged(wire, plan, flow, after)

    def _send_staged(self, wire: Wire, head: bytes, plan: Plan, flow: Flow, after: Fences) -> None:
        chunks = self._chunks(plan)
        flow.keep_warm()
        with self._borrow(flow, plan, after) as (stage, ids):
            self._gather(chunks[0], ids, stage, stage.buffers[0])
            for index, chunk in enumerate(chunks):
                buffer, last = stage.buffers[index % 2], index == len(chunks) - 1
                if not last:
                    self._gather(chunks[index + 1], ids, stage, stage.buffers[1 - index % 2])
                buffer.wait()
                wire.send(b"" if index else head, chunk.plan(buffer.host.data_ptr()), flow, last)

    def _receive_staged(self, wire: Wire, plan: Plan, flow: Flow, after: Fences) -> Seal:
        chunks = self._chunks(plan)
        flow.keep_warm()
        with self._borrow(flow, plan, after) as (stage, ids):
            for index, chunk in enumerate(chunks):
                buffer, last = stage.buffers[index % 2], index == len(chunks) - 1
                buffer.wait()
                seal = wire.receive(chunk.plan(buffer.host.data_ptr()), flow, last)
                self._scatter(chunk, ids, stage, buffer)
        return seal

    def _chunks(self, plan: Plan) -> list[PlanChunk]:
        wanted_bytes = max(plan.size_bytes // _MIN_CHUNKS, _MIN_CHUNK_BYTES)
        return chunks_of(plan, min(wanted_bytes, self._chunk_bytes))

    @contextlib.contextmanager
    def _borrow(self, flow: Flow, plan: Plan, after: Fences) -> Iterator[tuple[_Stage, Any]]:
        """Yield a stage with its stream current, and what gives a range of ids on the device."""
        stage, device = self._take_stage(flow), self._device
        try:
            with flow.holding_buffers(), device.on(stage.stream):
                ids = torch.tensor(plan.blocks, device=device.device)
                for event in after:
                    stage.stream.wait_event(event)
                try:
                    yield stage, functools.cache(partial(ids.narrow, 0))
                finally:
                    # Also after a failure: queued copies would go on to touch the blocks.
                    device.record(stage.stream).synchronize()
        finally:
            self._stages.put(stage)

    def _take_stage(self, flow: Flow) -> _Stage:
        deadline_s = time.monotonic() + flow.stall_ms / 1000
        while not flow.stopped and time.monotonic() < deadline_s:
            with contextlib.suppress(queue.Empty):
                return self._stages.get(timeout=_STOP_CHECK_S)
        if flow.stopped:
            raise OSError(errno.ECANCELED, "stopped while waiting for a staging buffer")
        raise TransferError(Failure.BUSY, "no staging buffer became free")

    def _gather(self, chunk: PlanChunk, ids: Any, stage: _Stage, buffer: _Buffer) -> None:
        for layer, index, part in self._parts(chunk, ids, buffer):
            torch.index_select(layer, 0, index, out=part)
        self._copy(chunk, buffer.on_device, buffer.host)
        buffer.event = self._device.record(stage.stream)

    def _scatter(self, chunk: PlanChunk, ids: Any, stage: _Stage, buffer: _Buffer) -> None:
        self._copy(chunk, buffer.host, buffer.on_device)
        for layer, index, part in self._parts(chunk, ids, buffer):
            layer.index_copy_(0, index, part)
        buffer.event = self._device.record(stage.stream)

    def _copy(self, chunk: PlanChunk, source: Any, target: Any) -> None:
        if source is not target:
            words = chunk.size_bytes // self._device.word.itemsize
            target[:words].copy_(source[:words], non_blocking=True)

    def _parts(self, chunk: PlanChunk, ids: Any, buffer: _Buffer) -> Iterator[tuple[Any, ...]]:
        """For each part: its layer, its block ids, and its place in the buffer on the device."""
        for part in chunk.parts:
            layer = self._device.words_of(part.span)
            place = buffer.place(part.offset_bytes, part.count, *layer.shape[1:])
            yield layer, ids(part.first, part.count), place
