"""What the router must know of an SGLang engine, from its /server_info and /metrics."""

from typing import Annotated

import msgspec

from kvferry.router.health.monitor import UnusableEngine
from kvferry.router.upstream.probe import ProbeClient

_Width = Annotated[int, msgspec.Meta(le=1024)]
# Our backend has this metric if and only if it has the hooks of /v1/messages.
_SIGN_OF_MESSAGE_HOOKS = b"\nkvferry_quarantined_blocks{"


class ServerInfo(msgspec.Struct, frozen=True):
    """The `info.details` of an SGLang engine."""

    mode: str = msgspec.field(name="disaggregation_mode")
    bootstrap_port: int = msgspec.field(name="disaggregation_bootstrap_port")
    dp_size: _Width = 1
    attn_dp_size: _Width = 1
    reasoning_parser: str | None = None
    schedule_low_priority_values_first: bool = False
    disable_radix_cache: bool = False  # On a decode engine, SGLang sets it unless asked not to.
    load_balance_method: str = "round_robin"
    incremental_streaming_output: bool = False
    reports_aborted_messages: bool = False  # SGLang by itself calls them finished turns.

    @property
    def ranks(self) -> int:
        """Its data-parallel ranks."""
        return max(self.dp_size * self.attn_dp_size, 1)


async def read_server_info(client: ProbeClient, role: str) -> ServerInfo:
    """Raises UnusableEngine, or OSError."""
    status, body = await client.ask("/server_info")
    if status != 200:
        hint = "; give the router its key with --engine-key" if status in (401, 403) else ""
        raise UnusableEngine(f"its /server_info answered {status}{hint}")
    try:
        info = msgspec.json.decode(body, type=ServerInfo)
    except (ValueError, RecursionError) as error:
        raise UnusableEngine(f"its /server_info cannot be read: {error}") from None
    if info.mode != role:
        raise UnusableEngine(f"its --disaggregation-mode is {info.mode}, not {role}")
    if role != "decode":
        return info
    _, metrics = await client.ask("/metrics")
    return msgspec.structs.replace(info, reports_aborted_messages=_SIGN_OF_MESSAGE_HOOKS in metrics)
