"""The journal of a request, from which another engine can go on with it.

An engine's API server turns each output of its engine core into the events of an API. The journal
has an *entry* for each such output. Another API server that is given the same request and the same
entries makes the same events, and its parsers end in the same state. Its core then gets the
entries' tokens as output that exists already, and treats the request as if it had been preempted.

A router asks for a journal with HEADER, whose value is the length of the JSON body. Everything else
is a block that server-sent events would call a comment. The router decodes only the last entry.

    to the engine, after the JSON body      to the router
    ENTRY    an output to replay            ENTRY    a new output, before the events that it causes
    PREPARE  get the KV cache so far        READY    it has that KV cache
    the end of the HTTP body: go on         FAILED   the answer breaks off; the reason follows
                                            REPLY    a reply that is no stream
"""

import base64
import re
from typing import Annotated, Literal, NamedTuple

import msgspec

VERSION = 1
HEADER = "x-kvferry-journal"
INFO_PATH = "/kvferry"

END = b"\n\n"
ENTRY, FAILED, REPLY = b":+", b":failed ", b":reply "
PREPARE, READY = b":prepare", b":ready"

OUTPUT = "output_token_ids"  # Among `kv_transfer_params`, from an API server to its own core.

FailureReason = Literal["abort", "adapter", "busy", "error"]

_Index = Annotated[int, msgspec.Meta(ge=0)]
# For each token that is reported at one position: its logprob, its rank and its text.
Logprobs = dict[int, tuple[float, int | None, str | None]]


class ServerInfo(msgspec.Struct, frozen=True):
    """What an API server that has kvferry's middleware answers at INFO_PATH."""

    journal: int = 0  # The version of its journals.
    stores_responses: bool = False
    api_servers: int = 1
    responses: int = 0  # The version of `protocol.responses`, if routers can share its store.
    resolves_adapters: bool = False  # It loads a LoRA adapter when a request first names it.


class Delta(msgspec.Struct, array_like=True, omit_defaults=True):
    """What one output adds to one sample."""

    index: _Index
    text: str
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None


class Entry(msgspec.Struct, array_like=True, omit_defaults=True):
    """One output of the engine core, for one of the request's prompts."""

    prompt: _Index
    deltas: list[Delta]
    cached_tokens: int | None
    cache_creation_tokens: int | None
    prompt_logprobs: list[Logprobs | None] | None = None
    # The whole request's prompt tokens and output tokens so far. A router logs the last entry's.
    totals: tuple[_Index, _Index] | None = None
    adapter_version: _Index = 0  # An engine that has another refuses to go on from the entry.


class Reply(msgspec.Struct, array_like=True):
    """An HTTP reply inside a journal, whose own status had to be sent before this was known."""

    status: int
    headers: dict[str, str]
    body: bytes


class LastBlock(NamedTuple):
    """What follows READY for a stream of one sample: how full its last KV cache block is."""

    tokens: int
    block_size: int


_decode_entry = msgspec.msgpack.Decoder(Entry).decode


def encode(block: Entry | Reply) -> bytes:
    """Base64 has no line break, and nothing that a search for an API's JSON could match."""
    mark = ENTRY if isinstance(block, Entry) else REPLY
    return mark + base64.b64encode(msgspec.msgpack.encode(block)) + END


def encode_ready(last: LastBlock | None) -> bytes:
    return READY + (b" %d %d" % last if last else b"") + END


def decode_ready(block: bytes) -> LastBlock | None:
    """It is only a hint, so one that is malformed counts as none."""
    found = re.fullmatch(rb" (\d{1,6}) ([1-9]\d{0,5})", block.removeprefix(READY))
    return LastBlock(int(found[1]), int(found[2])) if found else None


def decode_entry(block: bytes) -> Entry:
    """Raises ValueError."""
    return _decode_entry(base64.b64decode(block.removeprefix(ENTRY)))


def decode_reply(block: bytes) -> Reply:
    """Raises ValueError."""
    return msgspec.msgpack.decode(base64.b64decode(block.removeprefix(REPLY)), type=Reply)


class CheckedOutput(list[int]):
    """Marks an API server's own OUTPUT, since a client that reaches it can send anything."""


def read_output(params: object) -> list[int]:
    """The output that a request has already, once the engine's scheduler has checked it."""
    return params.get(OUTPUT, []) if isinstance(params, dict) else []
