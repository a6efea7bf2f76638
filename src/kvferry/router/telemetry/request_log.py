"""What is recorded of each request, and its line in the request log."""

import hashlib
import hmac
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from kvferry.router.api.usage import TokenCounts

MAX_TEXT_CHARS = 300

_ERRORS = ("stream_cut", "stream_error", "poisonous", "engines_busy")  # With a status below 500.
_PREFIX_HASH_BYTES = 6

request_log = logging.getLogger("kvferry.requests")


@dataclass(slots=True)
class RequestRecord:
    """One request, for the log and the metrics. The times are those of its last attempt."""

    route: str
    began_s: float
    request_id: str | None = None
    traceparent: str | None = None
    tenant: str | None = None
    model: str | None = None
    status: int = 499  # As other proxies log a client that hung up.
    error: str | None = None
    handoff: str | None = None
    skipped: str | None = None  # Why there was no handoff.
    prefill: str | None = None
    decode: str | None = None
    source: str | None = None  # The engine from which a cached prefix was to be fetched.
    capture: str | None = None
    overlapped: bool | None = None
    retries: int = 0
    resumes: int = 0
    moves: int = 0
    queue_s: float | None = None  # If it waited for an engine with room.
    prefill_s: float | None = None
    decode_s: float | None = None  # To the first token of a stream, its pull included.
    first_token_s: float | None = None
    completion_id: str | None = None
    prompt_tokens: int | None = None  # The cached ones included.
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    trace_id: str | None = None  # If the router has sampled it.
    prefixes: dict[str, int] | None = None  # From `hash_prefixes`.

    @property
    def has_failed(self) -> bool:
        return self.status >= 500 or self.error in _ERRORS

    def set_counts(self, counts: TokenCounts) -> None:
        self.prompt_tokens, self.completion_tokens, self.cached_tokens, id = counts
        self.completion_id = id and id[:MAX_TEXT_CHARS]


def hash_prefixes(shares: Mapping[int, float], tokens: int, secret: bytes) -> dict[str, int]:
    """The tokens of each prefix key, under a name that only the secret's holder can compute.

    With the keys themselves, a reader of the log could confirm a guess at a prompt.
    """
    hashed, keyed = {}, _keyed_hash(secret)
    for key, share in shares.items():
        digest = keyed.copy()
        digest.update(key.to_bytes(8))
        hashed[digest.hexdigest()] = int(share * tokens)
    return hashed


@lru_cache(1)
def _keyed_hash(secret: bytes) -> "hashlib.blake2s":
    key = hmac.digest(secret, b"kvferry request log", "sha256")
    return hashlib.blake2s(key=key, digest_size=_PREFIX_HASH_BYTES)


def log_requests_to(handler: logging.Handler) -> None:
    """Request lines are JSON and nothing else, so they take no part in the other log's format."""
    request_log.handlers, request_log.propagate = [handler], False
    request_log.setLevel(logging.INFO)


def log_request(record: RequestRecord) -> None:
    """One line of ASCII JSON, whatever a client has put into its model name or headers."""
    if not request_log.isEnabledFor(logging.INFO):
        return
    fields: dict[str, object] = {"time": round(time.time(), 3)}
    for name in RequestRecord.__dataclass_fields__:
        value = getattr(record, name)
        if name == "began_s":
            fields["total_ms"] = round(1000 * (time.monotonic() - value), 1)
        elif isinstance(value, float):
            fields[f"{name.removesuffix('_s')}_ms"] = round(1000 * value, 1)
        elif value is not None:
            fields[name] = value[:MAX_TEXT_CHARS] if isinstance(value, str) else value
    request_log.info("%s", json.dumps(fields))
