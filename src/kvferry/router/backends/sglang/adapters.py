"""Gives an SGLang engine an order for a LoRA adapter, through SGLang's own routes."""

import os
import re
from dataclasses import replace

import msgspec

from kvferry.protocol.adapters import FINAL_UNLOAD, versioned_path
from kvferry.protocol.messages import AdapterOrder
from kvferry.router.api import sse
from kvferry.router.health.adapters import AdapterRefused
from kvferry.router.upstream.probe import ProbeClient

ADMIN_KEY_VARIABLE = "SGLANG_ADMIN_API_KEY"  # SGLang's own, which its servers and clients read.

# The second is for a request that an unload overtakes.
NOT_LOADED = re.compile(
    rb'"message": ?"(Got LoRA adapter that has never|The following requested LoRA adapters)'
)


class _Refusal(msgspec.Struct):
    error_message: str


async def send_order(client: ProbeClient, order: AdapterOrder, current: str | None) -> None:
    """SGLang replaces no adapter. Its unload waits for the adapter's running requests."""
    if current is not None:
        await _unload(client, order.name)
    if not order.path:
        return
    try:
        await _load(client, order.name, versioned_path(order))
    except AdapterRefused:
        if current is not None:
            await _load(client, order.name, current)
        raise


async def _load(client: ProbeClient, name: str, path: str) -> None:
    try:
        await _call(client, "/load_lora_adapter", lora_name=name, lora_path=path)
    except AdapterRefused as reason:
        # After a load that failed on some ranks, it takes that name again only after an unload.
        if "incomplete unload" not in str(reason):
            raise
        await _unload(client, name)
        await _call(client, "/load_lora_adapter", lora_name=name, lora_path=path)


async def _unload(client: ProbeClient, name: str) -> None:
    await _call(client, "/unload_lora_adapter", lora_name=name, rid=FINAL_UNLOAD)


async def _call(client: ProbeClient, path: str, **fields: str) -> None:
    if key := os.environ.get(ADMIN_KEY_VARIABLE):
        client = replace(client, headers={**client.headers, "authorization": f"Bearer {key}"})
    status, body = await client.ask(path, fields)
    if status in (401, 403):
        raise AdapterRefused(f"it and the router must be started with one {ADMIN_KEY_VARIABLE}")
    if status != 200:
        refusal = next(sse.decoded_whole(body, _Refusal), None)
        raise AdapterRefused(refusal.error_message if refusal else f"{path} answered {status}")
