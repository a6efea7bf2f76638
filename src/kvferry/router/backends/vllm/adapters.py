"""Gives a vLLM engine an order for a LoRA adapter, through kvferry's route in its API server."""

from dataclasses import replace

import msgspec

from kvferry.protocol import adapters, signatures
from kvferry.protocol.messages import AdapterOrder
from kvferry.router.api import sse
from kvferry.router.health.adapters import AdapterRefused
from kvferry.router.upstream.probe import ProbeClient


class _Message(msgspec.Struct):
    message: str


class _Refusal(msgspec.Struct):
    error: _Message


async def send_order(client: ProbeClient, order: AdapterOrder, secret: bytes) -> None:
    signature = signatures.sign(secret, adapters.PATH, msgspec.json.encode(order))
    client = replace(client, headers={**client.headers, adapters.SIGNATURE_HEADER: signature})
    status, body = await client.ask(adapters.PATH, order)
    if status == 404:
        raise AdapterRefused("it runs an older kvferry, or none, or vLLM's Rust frontend")
    if status != 200:
        refusal = next(sse.decoded_whole(body, _Refusal), None)
        raise AdapterRefused(refusal.error.message if refusal else f"it answered {status}")
