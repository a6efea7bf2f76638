"""Finds a trace's files, tells their format by their content, and reads them."""

import re
from pathlib import Path

from kvferry.bench.traces import azure, request_log
from kvferry.bench.traces.hashed import MOONCAKE_BLOCK_TOKENS, AgentReader, MooncakeReader
from kvferry.bench.traces.records import BadLine, TraceReader
from kvferry.bench.traces.trace import Trace
from kvferry.errors import ConfigError
from kvferry.hidden.data.files import naming_errors, open_text
from kvferry.hidden.data.json_text import BLANK

_SUFFIXES = {".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".log", ".txt", ".gz"}  # In a folder.
_HEAD_CHARS = 1 << 20
_DOCUMENT = re.compile(r"\[\s*\{|\{[ \t]*[\r\n]")  # Not just "[", with which kubectl's lines begin.
_MOONCAKE = re.compile(r'"(in|out)put_length"\s*:')
_AGENTS = re.compile(r'"requests"\s*:\s*\[')
_FORMATS = (
    "A trace is the router's request log, JSON Lines with timestamp, input_length and "
    f"output_length, a CSV with {', '.join(azure.COLUMNS)}, or a folder of agents' conversations."
)


def read_trace(path: Path, block_tokens: int = MOONCAKE_BLOCK_TOKENS) -> Trace:
    """Read a file or a folder, or raise ConfigError. `block_tokens` is for Mooncake's format."""
    log = request_log.RequestLogReader()
    readers: dict[re.Pattern[str], TraceReader] = {
        request_log.REQUEST_LINE: log,
        _MOONCAKE: MooncakeReader(block_tokens),
        _AGENTS: AgentReader(),
        azure.HEADER: azure.AzureReader(),
    }
    used: dict[TraceReader, Path] = {}
    empty = []
    for file in _files(path):
        with naming_errors(name := str(file)):
            with open_text(name, name) as text:
                head = text.read(_HEAD_CHARS).lstrip(BLANK)
            # Any number of other lines may come before a log's first request.
            reader = next((one for mark, one in readers.items() if mark.search(head)), log)
            try:
                with open_text(name, name) as text:
                    records = reader.read(text, bool(_DOCUMENT.match(head)))
            except BadLine as error:
                raise ConfigError(f"{name}, {error}") from None
        if records:
            used.setdefault(reader, file)
        else:
            empty.append(file)
    if len(used) > 1:
        found = " and ".join(f"{file} ({reader.title})" for reader, file in used.items())
        raise ConfigError(f"a trace has one format, but {path} has {found}")
    reader = next(iter(used), log)
    requests, notes = reader.finish()
    if not requests:
        raise ConfigError(" ".join([f"there are no requests in {path}.", *(notes or [_FORMATS])]))
    if empty:
        notes.append(f"{len(empty)} of its files hold no requests, such as {empty[0].name}.")
    return Trace(reader.title, sorted(requests, key=lambda one: one.at_s), notes)


def _files(path: Path) -> list[Path]:
    with naming_errors(str(path)):
        if path.is_dir():
            return sorted(
                one
                for one in path.iterdir()
                if not (one.name.startswith(".") or one.is_dir())
                if _SUFFIXES.intersection(map(str.lower, one.suffixes))
            )
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is not a regular file; save the trace to one")
    return [path]
