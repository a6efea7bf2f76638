"""The rows of Parquet and Arrow files, as the records were before they became a table."""

import json
import logging
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

logger = logging.getLogger(__name__)


def read_rows(path: str, kind: str) -> Iterator[Any]:
    """Raises OSError or ValueError if the file is damaged."""
    try:
        with pa.OSFile(os.fsencode(path)) as file:
            for batch in _batches(file, kind):
                batch.validate(full=True)  # Arrow trusts a file's offsets otherwise.
                restore = _restorer(pa.struct(batch.schema))
                for start in range(0, len(batch), _BATCH_ROWS):
                    rows = _without_nanoseconds(batch.slice(start, _BATCH_ROWS)).to_pylist()
                    yield from map(restore, rows)
    except (pa.ArrowException, OverflowError, RecursionError) as error:
        raise ValueError(error) from None


def restore_row(row: Any, schema: Any) -> Any:
    """For a row of a `datasets.Dataset`, which has decoded its JSON columns itself."""
    return _restorer(pa.struct(schema), decode_json=False)(row)


def decompress_zstd(path: str) -> Any:
    return pa.input_stream(pa.OSFile(os.fsencode(path)), compression="zstd")


def _batches(file: Any, kind: str) -> Iterator[Any]:
    if kind == "Parquet":
        # Without these settings, a whole row group is in memory, and often it is the whole file.
        table = pq.ParquetFile(
            file, pre_buffer=False, buffer_size=_BUFFER_BYTES, page_checksum_verification=True
        )
        rows = 0
        for batch in table.iter_batches(_BATCH_ROWS, use_threads=False):
            rows += len(batch)
            yield batch
        if rows != table.metadata.num_rows:
            raise ValueError(f"it has {rows} of its {table.metadata.num_rows} rows")
    elif kind == "Arrow file":
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(file)
        # A stream that was cut between two batches reads without an error.
        if file.read_at(len(_END_OF_STREAM), file.size() - len(_END_OF_STREAM)) != _END_OF_STREAM:
            raise ValueError("the stream has no end marker")


def _without_nanoseconds(batch: Any) -> Any:
    """pandas writes such times, and Python's own types cannot hold them."""
    for at, field in enumerate(batch.schema):
        if getattr(field.type, "unit", None) == "ns":
            batch = batch.set_column(at, field.name, batch.column(at).cast(pa.int64()))
    return batch


def _restorer(kind: Any, name: str = "", decode_json: bool = True) -> Any:
    """A function that undoes what a column of this type did to a value."""
    if getattr(kind, "extension_name", None) == "arrow.json" and decode_json:
        return _content if name == "content" else _json
    if pa.types.is_struct(kind):
        if name in ("arguments", "input", "properties") and kind.num_fields > 1:
            _warn_of_struct(name)
        fields = {field.name: _restorer(field.type, field.name, decode_json) for field in kind}
        # A struct has the fields of every row, and fills those that a row lacked with null.
        return lambda value: (
            {key: fields.get(key, _same)(one) for key, one in value.items() if one is not None}
            if isinstance(value, dict)
            else value
        )
    if pa.types.is_map(kind):
        item = _restorer(kind.item_type, "", decode_json)
        return lambda value: (
            None if value is None else {key: item(one) for key, one in dict(value).items()}
        )
    if pa.types.is_nested(kind) and hasattr(kind, "value_type"):
        item = _restorer(kind.value_type, "", decode_json)
        if item is not _same:
            return lambda value: list(map(item, value)) if isinstance(value, list) else value
    return _same


def _same(value: Any) -> Any:
    return value


def _json(text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except ValueError:
        return text


def _content(text: str | None) -> Any:
    """`datasets` does not quote a text that is itself JSON, such as `42` or a tool's result."""
    value = _json(text)
    blocks = value if isinstance(value, list) and value else [None]
    has_blocks = all(isinstance(block, dict) and "type" in block for block in blocks)
    return value if has_blocks or isinstance(value, str) else text


@lru_cache
def _warn_of_struct(name: str) -> None:
    logger.warning(
        "The table holds %r as a struct, which keeps neither a record's order of keys nor its "
        "nulls. To keep them, store it as a string of JSON.",
        name,
    )
