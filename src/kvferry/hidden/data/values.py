"""Reading a record's values, whether they come from JSON, a table or a tensor."""

import json
from collections.abc import Mapping
from typing import Any

from kvferry.hidden.errors import BadSample


class Fields:
    """An object of a record. It remembers which of its fields nobody has asked for."""

    def __init__(self, value: Mapping[str, Any], prefix: str = "") -> None:
        # A table has every column in every row, so null, or pandas' NaN, is an absent field.
        self._values = {name: one for name, one in value.items() if not _is_null(one)}
        self._unused = {name for name, one in self._values.items() if not is_empty(one)}
        self._prefix = prefix
        self._children: list[Fields] = []

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def first(self, *names: str) -> str | None:
        """The first of these fields that holds something, or else the first that is present."""
        present = [name for name in names if name in self]
        filled = [name for name in present if not is_empty(self._values[name])]
        return next(iter(filled or present), None)

    def take(self, *names: str) -> Any:
        """The value of the `first` of these, which then counts as used."""
        if (name := self.first(*names)) is None:
            return None
        self._unused.discard(name)
        return plain(self._values[name])

    def peek(self, name: str) -> Any:
        return plain(self._values.get(name))

    def ignore(self, *names: str) -> None:
        self._unused.difference_update(names)

    def child(self, value: Any, name: str, what: str) -> "Fields":
        """An object in the list `name`, which messages call `what`."""
        if not isinstance(found := unquoted_if_json(value), Mapping):
            raise BadSample(f"{what} is an object, not {shown(value)}")
        self._children.append(Fields(found, f"{self._prefix}{name}."))
        return self._children[-1]

    def unused(self) -> set[str]:
        own = {f"{self._prefix}{name}" for name in self._unused}
        return own.union(*(child.unused() for child in self._children))


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadSample(f"{name} must be a string, not {shown(value)}")
    return value


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(values := plain(value), list):
        raise BadSample(f"{name} must be a list, not {shown(value)}")
    return values


def unquoted(value: Any, name: str) -> Any:
    """Values of no fixed shape are often stored as JSON inside a string."""
    if not isinstance(value, str):
        return plain(value)
    try:
        return json.loads(value) if value else None
    except (ValueError, RecursionError):
        raise BadSample(f"{name} must be JSON, not {shown(value)}") from None


def unquoted_if_json(value: Any) -> Any:
    try:
        return unquoted(value, "")
    except BadSample:
        return value


def plain(value: Any) -> Any:
    """Tensors, arrays, tuples and ranges as Python's lists and numbers."""
    if isinstance(value, tuple | range):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and value != value)
