"""The future of an offer or a pull."""

from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class Quiet(Future[T]):
    """Done means that nothing touches the blocks any more, so no caller can just declare it."""

    def cancel(self) -> bool:
        return False

    def running(self) -> bool:
        return not self.done()
