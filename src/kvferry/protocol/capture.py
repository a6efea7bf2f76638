"""What an engine and a trainer must agree on to hand over a prompt's hidden states.

Each captured layer is one layer of an ordinary offer, with blocks of [tokens, hidden]. So the
trainer gets [tokens, layers, hidden] with no second copy, however the engine orders its cache.
"""

import base64
import hashlib
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from kvferry.errors import Failure, TransferError

CAPTURE = "capture"  # In `kv_transfer_params`, it asks a router for a capture engine.
# In `vllm_xargs`, which routers pass on, the id of the offer's owner. An engine that knows of
# owners repeats it in its reply's `kv_transfer_params`.
OWNER = "kvferry_owner"

_PREFIX = "kvh1."
_Size = Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


class Source(msgspec.Struct, frozen=True):
    """The model and layers that produced a sample. Samples of one source may be mixed."""

    model_digest: str  # Of the weights, with any adapter. Empty while an engine does not know them.
    layer_ids: Annotated[tuple[int, ...], msgspec.Meta(min_length=1, max_length=4096)]
    hidden_size: _Size
    dtype: Literal["float32", "float16", "bfloat16"]

    def layers(self, blocks: Any) -> dict[str, Any]:
        """Split an array of [blocks, tokens, layers, hidden] into the layers of a cache."""
        return {f"hidden state {id}": blocks[:, :, at] for at, id in enumerate(self.layer_ids)}

    def binding(self, tokens_digest: bytes) -> bytes:
        return hashlib.sha256(tokens_digest + msgspec.msgpack.encode(self)).digest()


class Handle(msgspec.Struct, frozen=True):
    """What a trainer needs to pull one sample.

    Only its ticket is signed, but a change to any other field makes the pull fail.
    """

    ticket: str
    source: Source
    block_size: _Size
    tokens: bytes

    def encode(self) -> str:
        return _PREFIX + base64.urlsafe_b64encode(msgspec.msgpack.encode(self)).decode()

    @staticmethod
    def decode(text: object) -> "Handle":
        try:
            if not isinstance(text, str) or not text.startswith(_PREFIX):
                raise ValueError(f"it does not begin with {_PREFIX}")
            data = base64.urlsafe_b64decode(text.removeprefix(_PREFIX))
            handle = msgspec.msgpack.decode(data, type=Handle)
            if not len(unpack_tokens(handle.tokens)):
                raise ValueError("it has no tokens")
        except (ValueError, RecursionError) as error:
            detail = f"this is not a handle of hidden states: {error!s:.200}"
            raise TransferError(Failure.BAD_TICKET, detail) from None
        return handle


def pack_tokens(token_ids: Sequence[int]) -> bytes:
    return np.asarray(token_ids, "<u4").tobytes()


def unpack_tokens(tokens: bytes) -> np.ndarray[Any, Any]:
    return np.frombuffer(tokens, "<u4").astype(np.int64)


def digest_tokens(tokens: bytes) -> bytes:
    return hashlib.sha256(tokens).digest()
