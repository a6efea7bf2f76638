"""Relabels a fleet's engines through its router, and puts their roles back."""

import asyncio
import shlex
import time
from collections.abc import Mapping
from typing import Annotated

import msgspec

from kvferry.bench.compare.fleet import RunningFleet, find_fleet
from kvferry.errors import ConfigError
from kvferry.launch.control import send_order
from kvferry.router import admin

SETTLE_S = 30.0  # An engine that was too busy to answer its probes needs a moment.

_TIMEOUT_S = 10
_POLL_S = 0.2
_RESTORE_ATTEMPTS = 3


class _Engine(msgspec.Struct):
    role: str
    kv_senders: int | None = None


class _Reply(msgspec.Struct):
    engines: Annotated[list[_Engine], msgspec.Meta(min_length=1)]


class Roles:
    """The roles of one model's engines. The first of `fleet.urls` are those that prefill."""

    def __init__(self, router: str, api_key: str | None, fleet: RunningFleet) -> None:
        self._router, self._api_key, self._fleet = router, api_key, fleet
        self._original = self.of_split(len(fleet.prefills))
        self._ordered: dict[str, str] = {}  # Also those whose order may not have arrived.

    @property
    def were_changed(self) -> bool:
        return bool(self._ordered)

    def of_split(self, prefills: int) -> dict[str, str]:
        urls = self._fleet.urls
        return {url: "prefill" if at < prefills else "decode" for at, url in enumerate(urls)}

    def commands(self, roles: Mapping[str, str]) -> list[str]:
        router = shlex.quote(self._router)
        return [f"kvferry role {shlex.quote(url)} {roles[url]} --url {router}" for url in roles]

    def changes_for(self, prefills: int) -> dict[str, str]:
        return {u: role for u, role in self.of_split(prefills).items() if role != self._original[u]}

    async def check(self) -> None:
        """Before any role is changed, refuse engines that cannot stand in for each other."""
        fleet = self._fleet
        if not fleet.can_aggregate:
            raise ConfigError(
                "--find-split cannot relabel SGLang engines, whose role is set when they start. "
                "Start each split in turn, and measure it without --find-split."
            )
        if len(fleet.urls) < 2:
            raise ConfigError("--find-split needs two ready engines or more")
        if both := set(fleet.prefills) & set(fleet.decodes):
            raise ConfigError(
                f"--find-split needs one role for each engine, but {min(both)} has two"
            )
        by_ranks: dict[int, str] = {}
        for url in fleet.urls:
            if (senders := (await self._order(url)).kv_senders) == 0:
                raise ConfigError(f"{url} cannot prefill: --find-split needs kv_role kv_both")
            if senders:
                by_ranks.setdefault(senders, url)
        if len(by_ranks) > 1:
            sizes = " and ".join(f"{url} has {ranks}" for ranks, url in by_ranks.items())
            raise ConfigError(
                f"--find-split needs engines with equally many ranks (TP x PP x DP), but {sizes}. "
                "A ratio of unequal engines would say nothing about other fleets."
            )

    async def take(self, split: Mapping[str, str]) -> None:
        for url, role in split.items():
            if role != self._ordered.get(url, self._original[url]):
                self._ordered[url] = role
                await self._order(url, role)
        await self.confirm(split)

    async def confirm(self, split: Mapping[str, str]) -> None:
        """An engine that joins, leaves or is relabelled would make it another split."""
        deadline_s = time.monotonic() + SETTLE_S
        while True:
            now = await find_fleet(self._router, self._api_key, self._fleet.model, False)
            seen = {(url, "prefill") for url in now.prefills} | {(u, "decode") for u in now.decodes}
            if not (different := seen ^ split.items()):
                return
            if time.monotonic() > deadline_s:
                url = min(different)[0]
                raise ConfigError(
                    f"the fleet changed during the run: see {url} in `kvferry status`"
                )
            await asyncio.sleep(_POLL_S)

    async def restore(self) -> str | None:
        """Return what the user must do, if that failed."""
        urls = list(self._ordered)
        errors = dict(zip(urls, await asyncio.gather(*map(self._restore, urls)), strict=True))
        if not (left := {url: self._original[url] for url in urls if errors[url]}):
            return None
        cause = errors[next(iter(left))]
        return "\n  ".join([f"THE ROLES ARE NOT PUT BACK, as {cause}\nRun:", *self.commands(left)])

    async def _restore(self, url: str) -> ConfigError | None:
        for attempt in range(_RESTORE_ATTEMPTS):
            await asyncio.sleep(attempt * _POLL_S)
            try:
                # An order outranks the routers' lists for good, so leave one only if there was one.
                if (await self._order(url, admin.LISTED)).role != self._original[url]:
                    await self._order(url, self._original[url])
                return None
            except ConfigError as error:
                failure = error
        return failure

    async def _order(self, url: str, role: str | None = None) -> _Engine:
        """Without a role, it only asks."""
        body = {"url": url} | ({"role": role} if role else {})
        reply = await send_order(self._router, admin.PATH, body, _TIMEOUT_S)
        try:
            return msgspec.convert(reply, _Reply).engines[0]
        except msgspec.ValidationError:
            raise ConfigError("--url does not name a kvferry router") from None
