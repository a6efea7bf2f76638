"""Gives an SGLang engine an order for a LoRA adapter, through SGLang's own routes."""

import msgspec

from kvferry.protocol.adapters import versioned_path
from kvferry.protocol.messages import AdapterOrder
from kvferry.router.api import sse
from kvferry.router.health.adapters import AdapterRefused
from kvferry.router.upstream.probe import ProbeClient


class _Refusal(msgspec.Struct):
    error_message: str


async def send_order(client: ProbeClient, order: AdapterOrder, is_listed: bool) -> None:
    """SGLang replaces no adapter. Its unload waits for the adapter's running requests."""
    if is_listed:
        await _call(client, "/unload_lora_adapter", lora_name=order.name)
    if order.path:
        path = versioned_path(order)
        await _call(client, "/load_lora_adapter", lora_name=order.name, lora_path=path)


async def _call(client: ProbeClient, path: str, **fields: str) -> None:
    status, body = await client.ask(path, fields)
    if status != 200:
        refusal = next(sse.decoded_whole(body, _Refusal), None)
        raise AdapterRefused(refusal.error_message if refusal else f"{path} answered {status}")
