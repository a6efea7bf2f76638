"""Keeps whoever has overheard a signed order from undoing a later one with it."""

import time
from collections.abc import Iterator

import msgspec

from kvferry.router import guards
from kvferry.router.api.errors import ApiError
from kvferry.utils.urls import base_url

_Subject = tuple[str, str]  # Such as one engine's role.


class _Change(msgspec.Struct):
    """What the bodies of both routes can set."""

    url: str = ""
    draining: bool | None = None
    role: str | None = None
    name: str | None = None
    path: str | None = None

    def values(self) -> Iterator[tuple[_Subject, object]]:
        if self.name is not None:
            yield ("adapter", self.name), self.path
        for kind, value in (("drain", self.draining), ("role", self.role)):
            if value is not None:
                yield (kind, base_url(self.url)), value


class RecentOrders:
    """The last order about each subject, for as long as an earlier signature is valid."""

    def __init__(self) -> None:
        self._last: dict[_Subject, tuple[float, object]] = {}

    def admit(self, body: bytes, signed_s: float | None) -> None:
        """Note an order, or raise ApiError. One that came with the secret counts from now."""
        given_s = time.time() if signed_s is None else signed_s
        guards.check_age(given_s)  # Again, since its body may have been held back.
        try:
            values = dict(msgspec.json.decode(body, type=_Change).values())
        except (ValueError, RecursionError):
            return  # Its route says what is wrong.
        self._last = {key: last for key, last in self._last.items() if guards.is_recent(last[0])}
        for subject, value in values.items():
            last_s, last_value = self._last.get(subject, (given_s, value))
            if signed_s is not None and last_s > given_s and last_value != value:
                raise ApiError(409, "superseded", "The router has had a later order about this.")
        for subject, value in values.items():
            last_s, _ = self._last.get(subject, (given_s, value))
            self._last[subject] = max(last_s, given_s), value
