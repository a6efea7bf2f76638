"""Streams on the CPU that run each kernel as late as events allow.

Torch's own CPU streams run everything at once, so they would hide a missing wait. Here it shows as
wrong bytes. There is no device-wide synchronize to call.
"""

import contextlib
import threading
from functools import partial

import torch
from torch.overrides import TorchFunctionMode

_KERNELS = {torch.index_select, torch.Tensor.copy_, torch.Tensor.index_copy_}
_lock = threading.RLock()


class Stream:
    def __init__(self, _device=None):
        self.queued, self.done = [], 0

    def wait_event(self, event):
        self.queued.append(event.synchronize)

    def run_to(self, count):
        with _lock, torch._C.DisableTorchFunction():
            while self.done < count:
                self.done += 1
                self.queued[self.done - 1]()


class Event:
    def record(self, stream):
        self.synchronize = partial(stream.run_to, len(stream.queued))


class _Queueing(TorchFunctionMode):
    def __init__(self, stream):
        self._stream = stream

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        call = partial(function, *args, **kwargs or {})
        return self._stream.queued.append(call) if function in _KERNELS else call()


class Module:
    """Stands in for `torch.get_device_module`'s result."""

    Event = Event

    def __init__(self):
        self.engine_stream = Stream()
        self.side_streams = []

    def Stream(self, device):
        self.side_streams.append(Stream(device))
        return self.side_streams[-1]

    def current_stream(self, _device):
        return self.engine_stream

    def set_device(self, _device):
        pass

    @contextlib.contextmanager
    def stream(self, stream):
        with _Queueing(stream):
            yield
