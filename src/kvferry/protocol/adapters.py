"""The LoRA adapters that an operator has ordered for a whole fleet.

Each router and each engine core keeps a copy of the table, and probes bring the copies together.
Routers then make each engine load or unload what it says.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

import msgspec

from kvferry.protocol.messages import MAX_ADAPTER_ORDERS, AdapterOrder, AdapterOrders

PATH = "/kvferry/adapter"  # Where a vLLM API server takes an AdapterOrder, as JSON.
SIGNATURE_HEADER = "x-kvferry-signature"
FINAL_UNLOAD = "kvferry-final"  # The `rid` of an unload that SGLang must not undo by itself.
MAX_LOADED = MAX_ADAPTER_ORDERS // 2  # The rest remembers what has been unloaded.
MAX_ORDER_BYTES = 1800  # So that the whole table fits in a frame.

_VERSION_AT_END = re.compile(r"(/\.?)*$")


def versioned_path(order: AdapterOrder) -> str:
    """The same directory, spelled with the order's version in binary: `/.` for 1 and `/` for 0.

    vLLM's prefix cache knows an adapter by its name and path. Without a new spelling, new weights
    in an old directory would get the old ones' KV cache. It also makes /v1/models tell the version.
    """
    return order.path + "".join("/." if bit == "1" else "/" for bit in f"{order.version:b}")


@lru_cache(2 * MAX_ADAPTER_ORDERS)  # Each scrape of each engine has the same paths.
def version_in(path: str) -> int:
    end = _VERSION_AT_END.search(path[-256:])
    return int("0" + (end[0] if end else "").replace("/.", "1").replace("/", "0"), 2)


class AdapterTable:
    """The latest order for each adapter. Copies end up equal however their messages cross."""

    def __init__(self) -> None:
        self.digest = b""  # Empty while the table is.
        self._orders: dict[tuple[str, str], AdapterOrder] = {}

    def __iter__(self) -> Iterator[AdapterOrder]:
        return iter(tuple(self._orders.values()))

    def get(self, model: str, name: str) -> AdapterOrder | None:
        return self._orders.get((model, name))

    def merge(self, orders: Iterable[AdapterOrder]) -> None:
        if not (later := [one for one in orders if self._is_later(one)]):
            return
        latest = {(one.model, one.name): one for one in (*self, *sorted(later))}
        # A full table forgets the oldest unloads.
        kept = sorted(latest.values(), key=lambda one: (bool(one.path), one))[-MAX_ADAPTER_ORDERS:]
        self._orders = {(one.model, one.name): one for one in kept}
        self.digest = hashlib.sha256(msgspec.msgpack.encode(kept)).digest()[:16]

    def for_peer(self, its_digest: bytes | None) -> AdapterOrders | None:
        """The orders themselves go only to a peer that is known to have other ones."""
        if not self.digest:
            return None
        return AdapterOrders(self.digest, () if its_digest in (None, self.digest) else tuple(self))

    def _is_later(self, order: AdapterOrder) -> bool:
        return (known := self.get(order.model, order.name)) is None or order > known
