"""Capture a file of records into a folder."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kvferry.hidden import records
from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.errors import BadSample
from kvferry.hidden.files import RecordFile
from kvferry.hidden.folder import Manifest, open_folder
from kvferry.hidden.prefetch import prefetched
from kvferry.hidden.sample import Sample
from kvferry.hidden.sampler import Sampler


@dataclass(frozen=True)
class Options:
    max_tokens: int | None = None
    truncate: bool = False
    assistant_mask: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    concurrency: int = 8


@dataclass(frozen=True)
class Listener:
    resumed: Callable[[int], None]  # How many records an earlier run did.
    written: Callable[[Sample], None]
    bad: Callable[[str], None]


def capture_file(
    file: RecordFile, client: HiddenStateClient, out: Path, options: Options, listener: Listener
) -> None:
    """A bad record is reported and passed over. Any other error ends the run."""
    with open_folder(out) as folder:
        sampler = Sampler(
            client,
            chat_template_kwargs=options.chat_template_kwargs,
            assistant_mask=options.assistant_mask,
            max_tokens=options.max_tokens,
            truncate=options.truncate,
        )
        manifest = Manifest(
            model=client.info().root,
            source=sampler.source,
            assistant_mask=options.assistant_mask,
            chat_template_kwargs=options.chat_template_kwargs,
            truncated_to=sampler.max_tokens if options.truncate else None,
        )
        done = folder.resume(manifest, sampler.max_tokens, partial(_digest, file))
        listener.resumed(len(done))
        left = (index for index in range(len(file)) if index not in done)
        # Only this thread writes, so nothing is written after an interrupt has ended it.
        outcomes = prefetched(partial(_fetch, file, sampler), left, options.concurrency)
        with closing(outcomes):
            for outcome in outcomes:
                if isinstance(outcome, str):
                    listener.bad(outcome)
                else:
                    folder.write(*outcome)
                    listener.written(outcome[0])


def _fetch(file: RecordFile, sampler: Sampler, index: int) -> tuple[Sample, str] | str:
    """The sample and its record's digest, or what is wrong with the record."""
    try:
        record = records.parse(file[index])
        return sampler.sample(record, index), records.digest(record)
    except BadSample as error:
        return f"{file.place(index)}: {error}"


def _digest(file: RecordFile, index: int) -> str | None:
    try:
        return records.digest(records.parse(file[index])) if index < len(file) else None
    except BadSample:
        return None
