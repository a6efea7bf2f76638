"""Azure's LLM inference traces: a CSV with each request's time and lengths, and no prefixes."""

import csv
import math
import re
from datetime import UTC, datetime
from itertools import chain
from typing import TextIO

from kvferry.bench.client import quote
from kvferry.bench.traces.records import MAX_TOKENS, BadLine, TraceReader
from kvferry.bench.traces.trace import Prompt, TraceRequest
from kvferry.hidden.data.json_text import BLANK

COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
HEADER = re.compile("context[ _]?tokens", re.IGNORECASE)

_DELIMITERS = ",;\t|"
_COUNT = re.compile(r"(\d{1,9}|\d{1,3}(?:[, \xa0\u202f']\d{3}){1,2})(?:[.,]0{1,2})?", re.ASCII)
_SCIENTIFIC = re.compile(r"\d(\.\d+)?[eE]\+?\d\d?", re.ASCII)
# Seconds are required, since a spreadsheet drops them, and the arrivals would become bursts.
_TIME = re.compile(r"\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:\d\d:\d\d")


class AzureReader(TraceReader):
    """Whatever comes before the header is skipped, such as a title."""

    title = "Azure"

    def read(self, file: TextIO, is_document: bool) -> int:
        before = len(self._requests)
        start, header = next(one for one in enumerate(file) if HEADER.search(one[1]))
        lines = (text.lstrip("\ufeff") for text in chain([header], file))
        rows = csv.reader(lines, delimiter=max(_DELIMITERS, key=header.count))
        try:
            names = _names(next(rows))
            if missing := [one for one in COLUMNS if one.lower() not in names]:
                raise ValueError(f"the header has no column {missing[0]}")
            columns = [names.index(one.lower()) for one in COLUMNS]
            for row in rows:
                cells = [cell.strip(BLANK) for cell in row]
                if any(cells[len(names) :]):
                    raise ValueError(f"it has {len(cells)} cells, and the header {len(names)}")
                # The header comes again where files were joined.
                if any(cells) and not cells[0].startswith("#") and _names(cells) != names:
                    self._requests.append(_request(*(_cell(cells, at) for at in columns)))
        except (ValueError, csv.Error) as error:
            raise BadLine(start + rows.line_num, str(error)) from None
        return len(self._requests) - before


def _names(cells: list[str]) -> list[str]:
    return [cell.strip(BLANK).lower().replace(" ", "").replace("_", "") for cell in cells]


def _cell(cells: list[str], at: int) -> str:
    return cells[at] if at < len(cells) else ""


def _request(time: str, prompt: str, output: str) -> TraceRequest:
    return TraceRequest(
        _time_s(time), Prompt(_count(COLUMNS[1], prompt)), _count(COLUMNS[2], output)
    )


def _time_s(text: str) -> float:
    if not _TIME.match(text):
        raise ValueError(
            f"{COLUMNS[0]} is {quote(text)}, not a time like 2023-11-16 18:17:03.98; "
            "in a spreadsheet, give the column the format yyyy-mm-dd hh:mm:ss.000"
        )
    time = datetime.fromisoformat(text.replace("/", "-"))
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _count(column: str, text: str) -> int:
    count = math.inf
    if match := _COUNT.fullmatch(text):
        count = int(re.sub(r"\D", "", match[1]))
    elif _SCIENTIFIC.fullmatch(text):
        count = float(text)
    if count > MAX_TOKENS:
        raise ValueError(f"{column} is {quote(text)}, not a number of tokens like 4808")
    return round(count)
