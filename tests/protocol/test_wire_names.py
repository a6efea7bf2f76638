"""Pins the tag and the keys of everything that crosses the wire, so that a rename cannot move them.

A later version may append keys. Structs that are encoded as arrays depend on the order instead.
"""

import typing

import pytest

from kvferry.layout import Cuts, Layer, Layout, Place, Section, Shard
from kvferry.layout.description import Weights
from kvferry.layout.matching import HeadSlice
from kvferry.protocol import journal, messages, responses
from kvferry.protocol.capture import Handle, Source
from kvferry.protocol.tickets import Endpoint, Ticket
from kvferry.transport import ipc
from kvferry.transport.collective.peers import GroupConfig
from kvferry.transport.one_sided import transport as one_sided

MESSAGES = {
    "challenge": (messages.Challenge, "version oldest_version nonce"),
    "hello": (messages.Hello, "version oldest_version nonce proof"),
    "welcome": (messages.Welcome, "proof epoch layout max_stripes"),
    "use": (messages.UseTransport, "transport details"),
    "read": (
        messages.Read,
        (
            "handoff binding start stop tokens wait_ms early peek select first_tokens "
            "keep_alive_ms stripe stripes"
        ),
    ),
    "opened": (messages.OfferOpened, ""),
    "segment": (messages.Segment, "stop last only without inline"),
    "refusal": (messages.Refusal, "code detail"),
    "renew": (messages.Renew, "handoff binding"),
    "release": (messages.Release, "handoff binding reader pulled part parts"),
    "cancel": (messages.Cancel, "handoff"),
    "settle": (messages.NoMoreOffers, "handoff"),
    "own": (messages.Own, "owner"),
    "probe": (messages.StatusRequest, "dead_senders keys_since orders has_work sent_keys adapters"),
    "find": (messages.FindPrefix, "names known_tokens wait_ms running"),
    "found": (messages.PrefixFound, "ticket tokens is_busy"),
    "card": (
        messages.EngineStatus,
        (
            "senders lease_s step_timeout_s step_s stopped faults stopping membership "
            "stages layouts quarantine_full occupancy unreached sharing "
            "orders busy_routers old_routers sent_keys adapters"
        ),
    ),
    "sources": (messages.SourceAddresses, "spans blocks"),
    "taken": (messages.ReadProgress, "all"),
    "pack": (messages.PackRequest, "limit_bytes"),
    "packed": (messages.BufferPacked, "offset_bytes pieces"),
    "unpacked": (messages.BufferUnpacked, ""),
    "waiting": (messages.KeepAlive, ""),
    "turn": (messages.GroupLocked, ""),
    "sealed": (messages.Sealed, "pieces checksum"),
    "entries": (messages.StoreEntries, "entries last"),
}
STRUCTS = {
    messages.Membership: "group rank ranks",
    messages.Occupancy: (
        "cache_tokens used_tokens prefill_tokens seqs max_seqs batch_tokens max_queued_seqs "
        "prefill_tokens_per_s pull_tokens_per_s decode_step_s prefill_share"
    ),
    messages.PrefixSharing: "can_fetch rank keys has_state since_answer_s",
    messages.Orders: "drain role",
    messages.DrainOrder: "version draining move",
    messages.RoleOrder: "version role",
    messages.AdapterOrder: "version model name path",
    messages.AdapterOrders: "digest orders",
    messages.SentKeys: "since added",
    messages.KeyChanges: "version added removed is_whole",
    journal.ServerInfo: "journal stores_responses api_servers responses resolves_adapters",
    responses.StoredResponse: (
        "id response messages is_harmony input_tokens output_tokens revision"
    ),
    responses.ListResponses: "epoch since only_if_stopping",
    responses.Listing: "epoch ids running event_streams is_stopping",
    responses.FindMissing: "ids",
    responses.ExportResponses: "ids",
    responses.Page: "responses covered unfit",
    responses.ImportResponses: "responses",
    responses.KeepResponse: "id revision first_values",
    responses.DropResponse: "id revision",
    Endpoint: "host port epoch",
    Ticket: "handoff senders lease_s early stages shards",
    Source: "model_digest layer_ids hidden_size dtype",
    Handle: "ticket source block_size tokens",
    Layout: "groups traits place revised_traits weights",
    Weights: "model draft settings",
    Layer: "name dtype block_shape axis_order cuts",
    Cuts: (
        "packing by_head by_token is_state family needs_zeroing by_token_if_zeroed "
        "tokens_per_row sections shard alias if_draft last_tokens"
    ),
    Section: "offset heads head_bytes runs run_stride",
    Shard: "index count interleave",
    Place: "rank ranks stage stages",
    HeadSlice: "layers first_head heads unit by_head section exact peer",
    GroupConfig: "backend process buffer_bytes group",
    ipc._IpcProposal: "host device receiver",
    ipc._SharedBuffers: "handle samples",
    one_sided._ReadProposal: "receiver",
    one_sided._SenderAddresses: "probe samples staging",
}


def test_every_message_has_its_pinned_tag():
    tags = {one.__struct_config__.tag: one for one in typing.get_args(messages.Message)}
    assert tags == {tag: struct for tag, (struct, _) in MESSAGES.items()}


@pytest.mark.parametrize(("struct", "keys"), [*MESSAGES.values(), *STRUCTS.items()])
def test_every_field_has_its_pinned_key(struct, keys):
    assert list(struct.__struct_encode_fields__) == keys.split()
