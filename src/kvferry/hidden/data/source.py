"""`RecordSource`: the parsed records of files or of a sequence, and what identifies them."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from kvferry.hidden.data import records
from kvferry.hidden.data.files import RecordFile
from kvferry.hidden.data.first_reading import first_digest
from kvferry.hidden.data.values import shown
from kvferry.hidden.errors import BadSample

_MAX_NAMED_FIELDS = 100

logger = logging.getLogger(__name__)


class RecordSource:
    """Parses the values of a sequence, and names each field that it leaves unused once."""

    def __init__(self, values: Any) -> None:
        self._values = values
        self._named: dict[str, object] = {}
        # A `datasets.Dataset` is a table too, and has filled its structs with nulls.
        self._schema = getattr(getattr(values, "features", None), "arrow_schema", None)
        if len(values):
            self.digest(0)  # Names its fields now, or each DataLoader worker would.

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int) -> records.Record:
        value = self._values[index]
        if self._schema is not None:
            from kvferry.hidden.data.tables import restore_row

            value = restore_row(value, self._schema)
        record, unused = records.parse_with_unused(value)
        self._name_once(unused, index)
        return record

    def place(self, index: int) -> str:
        in_file = isinstance(self._values, RecordFile)
        return str(self._values.place(index)) if in_file else f"record {index}"

    def digest(self, index: int) -> str | None:
        """None for a bad record."""
        with suppress(BadSample):
            return records.digest(self[index])
        return None

    def first_digest(self, index: int) -> str | None:
        """As kvferry 0.1 read the record."""
        with suppress(BadSample):
            return first_digest(self._values[index])
        return None

    def data_id(self) -> str:
        return self._combine(self.digest)

    def first_data_id(self) -> str:
        return self._combine(self.first_digest)

    def read_differently(self, indices: Iterable[int]) -> list[int]:
        """Which of these records kvferry 0.1 read differently."""
        return [index for index in indices if self.first_digest(index) != self.digest(index)]

    def _combine(self, digest_of: Callable[[int], str | None]) -> str:
        combined = hashlib.sha256()
        for index in range(len(self)):
            # A bad record raises when it is fetched, not at a checkpoint.
            combined.update((digest_of(index) or "bad").encode())
        return combined.hexdigest()

    def _name_once(self, unused: set[str], index: int) -> None:
        ours = object()  # `setdefault` lets one thread win, and needs no lock to be pickled.
        room = max(0, _MAX_NAMED_FIELDS - len(self._named))
        names = sorted(unused.difference(self._named))[:room]
        if names := [name for name in names if self._named.setdefault(name, ours) is ours]:
            listed = ", ".join(map(shown, names))
            logger.warning("These fields are not used, first in record %d: %s", index, listed)
