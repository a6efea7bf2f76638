"""Pairs of engines whose handoffs would all be refused, found from their layouts beforehand."""

import functools
from collections.abc import Iterable

from kvferry.errors import TransferError
from kvferry.layout import Layout
from kvferry.layout.matching import check_engines
from kvferry.router.pool import Engine

_Kind = tuple[tuple[bytes, ...], tuple[str, ...]]  # Its layouts, and its models.


def find_mismatches(engines: Iterable[Engine]) -> list[dict[str, object]]:
    """One entry for each two kinds of engine, so that a large fleet gives a short list."""
    kinds: dict[str, dict[_Kind, list[str]]] = {"prefill": {}, "decode": {}}
    for engine in engines:
        if engine.role in kinds and engine.layouts:
            kind = engine.layouts, tuple(engine.models)
            kinds[engine.role].setdefault(kind, []).append(engine.url)
    return [
        {"prefill": senders, "decode": receivers, "text": text}
        for (offered, models), senders in kinds["prefill"].items()
        for (wanted, others), receivers in kinds["decode"].items()
        if not set(models).isdisjoint(others) and (text := _refusal(offered, wanted))
    ]


@functools.lru_cache(256)
def _refusal(senders: tuple[bytes, ...], receivers: tuple[bytes, ...]) -> str | None:
    try:
        check_engines(list(map(Layout.decode, senders)), list(map(Layout.decode, receivers)))
    except TransferError as error:
        return error.detail.replace("at the sender", "on prefill").replace(" here", " on decode")
    return None
