"""Sends a prefill's chunks once their page indices have come from the device."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from kvferry.transport.accelerator import Accelerator


class SendQueue:
    """Runs sends in their order, without making the scheduler wait.

    SGLang copies the indices on its own stream, which may be behind the next forward pass.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._thread = ThreadPoolExecutor(1, "kvferry-send", accelerator.enter)
        self._last: Future[None] | None = None

    def submit(self, indices_event: Any, send: Callable[[], None]) -> None:
        """`send` must wait for the event itself, and must not raise."""
        is_idle = self._last is None or self._last.done()
        if is_idle and (indices_event is None or indices_event.query()):
            send()
        else:
            self._last = self._thread.submit(send)

    def close(self) -> None:
        self._thread.shutdown()
