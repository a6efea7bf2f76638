"""What the retry loop and the relay need of anything that can resume a request."""

from abc import ABC, abstractmethod

from kvferry.router.api.usage import TokenCounts


class Diverged(Exception):
    """An engine's answer does not continue what the client was sent."""


class OtherWeights(Diverged):
    """An engine has another version of the answer's adapter, as some do during a replacement."""


class BaseResumer(ABC):
    """Records one answer across its attempts."""

    grew_slightly = False  # What `has_grown` last found was only a few tokens.

    @property
    @abstractmethod
    def is_spliced(self) -> bool:
        """Whether the present attempt continues an earlier one."""

    @property
    def only_records(self) -> bool:
        """Whether `filter` returns tokens as they are, in the present attempt."""
        return False

    @property
    def adapter_version(self) -> int | None:
        """That of the answer so far, if an engine that resumes it will compare its own."""
        return None

    @abstractmethod
    def filter(self, data: bytes) -> bytes:
        """Turn an engine's whole events into the client's, which must then be written."""

    @abstractmethod
    def has_grown(self) -> bool:
        """Whether the client has more of the answer than when this was last asked."""

    @abstractmethod
    def can_resume(self) -> bool: ...

    @abstractmethod
    def change_strategy(self) -> bool:
        """After an attempt that diverged. True if the next one will be made in another way."""

    def fill_counts(self, known: TokenCounts) -> TokenCounts:
        """`known`, and what its record of the answer adds to that."""
        return known

    def lacks_only_its_end(self) -> bool:
        """Whether the router can end the stream with no engine."""
        return False
