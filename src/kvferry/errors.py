"""Our caller's mistakes and a failed transfer are different errors."""

from enum import StrEnum


class Failure(StrEnum):
    """Why a pull failed. The values appear on the wire and as metric labels."""

    BAD_TICKET = "bad_ticket"
    UNREACHABLE = "unreachable"
    UNAUTHORIZED = "unauthorized"
    VERSION = "version"
    RESTARTED = "restarted"
    LAYOUT = "layout"
    TRANSPORT = "transport"
    NO_OFFER = "no_offer"
    BINDING = "binding"
    LENGTH = "length"
    INTERRUPTED = "interrupted"
    CHECKSUM = "checksum"
    PROTOCOL = "protocol"
    BUSY = "busy"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    WEIGHTS = "weights"
    OTHER = "other"

    @classmethod
    def _missing_(cls, value: object) -> "Failure":
        return cls.OTHER  # a newer peer may know more causes


class KVFerryError(Exception):
    """The base of every error that kvferry raises."""


class ConfigError(KVFerryError, ValueError):
    """A setting, cache or engine set-up that kvferry cannot work with."""


class UsageError(KVFerryError, ValueError):
    """A call with arguments that cannot be right. It changed nothing."""


class TransferError(KVFerryError):
    """A handoff failed. `code` says why, and `detail` says more for a person."""

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = Failure(code)
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"
