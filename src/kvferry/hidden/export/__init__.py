"""Captures records into a folder of samples, and resumes where an earlier run stopped."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.data import records
from kvferry.hidden.data.builder import SampleBuilder
from kvferry.hidden.data.encoder import RecordEncoder
from kvferry.hidden.data.prefetch import prefetched
from kvferry.hidden.data.source import RecordSource
from kvferry.hidden.errors import BadSample
from kvferry.hidden.export.folder import Manifest, OutputFolder, Saved, open_folder
from kvferry.hidden.sample import Sample

# What the folder has of a record. A sample that kvferry 0.1 saved is unchecked at first.
_MISSING, _DONE, _UNCHECKED, _STALE = range(4)


class ExportListener(Protocol):
    """Receives the progress of `export_records`."""

    def on_stale(self, problem: str) -> None: ...

    def on_resumed(self, already_done: int) -> None: ...

    def on_written(self, tokens: int) -> None: ...

    def on_bad_record(self, problem: str) -> None: ...


def export_records(
    source: RecordSource,
    client: HiddenStateClient,
    out: Path,
    listener: ExportListener,
    *,
    max_tokens: int | None,
    truncate: bool,
    assistant_mask: bool,
    chat_template_kwargs: dict[str, Any],
    concurrency: int,
    redo_stale: bool,
) -> None:
    """A bad record is reported and skipped. Any other error ends the run."""
    chat: dict[str, Any] = {
        "assistant_mask": assistant_mask,
        "chat_template_kwargs": chat_template_kwargs,
    }
    with open_folder(out) as folder:
        builder = SampleBuilder(client, max_tokens=max_tokens, truncate=truncate, **chat)
        longest = builder.encoder.max_tokens
        limit = longest if truncate else None
        manifest = Manifest(
            model=client.info().root, source=builder.source, truncated_to=limit, **chat
        )
        states = bytearray(len(source))
        folder.resume(manifest, longest, partial(_match, source, folder, states))
        unchecked = (index for index, state in enumerate(states) if state == _UNCHECKED)
        check = partial(_why_stale, source, builder.encoder, folder)
        with closing(prefetched(check, unchecked, concurrency)) as verdicts:
            for index, reason in verdicts:
                states[index] = _STALE if reason else _DONE
                if reason and not redo_stale:
                    place = source.place(index)
                    listener.on_stale(f"{place}: hs_{index}.safetensors is stale: {reason}")
        listener.on_resumed(states.count(_DONE))
        wanted = (_MISSING, _STALE) if redo_stale else (_MISSING,)
        left = (index for index, state in enumerate(states) if state in wanted)
        # Only this thread writes, so nothing is written after an interrupt has ended it.
        with closing(prefetched(partial(_fetch, source, builder), left, concurrency)) as outcomes:
            for index, outcome in outcomes:
                if not isinstance(outcome, str):
                    folder.write(*outcome)
                    listener.on_written(len(outcome[0].token_ids))
                    continue
                if states[index] == _STALE:
                    outcome += f". Its stale sample is now {folder.set_aside(index)}"
                listener.on_bad_record(f"{source.place(index)}: {outcome}")


def _match(source: RecordSource, folder: OutputFolder, states: bytearray, saved: Saved) -> None:
    """Note a saved sample, or refuse the folder if it is not of the record with its number."""
    index, exists = saved.record, saved.record < len(source)
    digest_of = source.first_digest if saved.is_first_reading else source.digest
    if not (exists and saved.digest and saved.digest == digest_of(index)):
        place = source.place(index) if exists else f"any of these {len(source):,} records"
        raise folder.refusal(f"was made from other input: hs_{index}.safetensors is not of {place}")
    states[index] = _UNCHECKED if saved.is_first_reading else _DONE


def _why_stale(
    source: RecordSource, encoder: RecordEncoder, folder: OutputFolder, index: int
) -> tuple[int, str]:
    """How a sample of kvferry 0.1 differs from what its record gives now, if it does."""
    try:
        record = source[index]
        chat = record if isinstance(record, records.Chat) else None
        # An unchanged record needs no tokenizing, but that version rendered tools differently.
        if records.digest(record) == source.first_digest(index) and not (chat and chat.tools):
            if chat:
                encoder.check_template(chat)
            return index, ""
        now, saved = encoder.encode(record), folder.tokens(index)
    except BadSample as error:
        return index, f"the record is now refused, because {error}"
    if now.ids != saved.ids:
        return index, "the record now gives other tokens"
    return index, "" if now == saved else "the record now gives another loss mask"


def _fetch(
    source: RecordSource, builder: SampleBuilder, index: int
) -> tuple[int, tuple[Sample, str] | str]:
    """The sample and its record's digest, or what is wrong with the record."""
    try:
        record = source[index]
        return index, (builder.sample(record, index), records.digest(record))
    except BadSample as error:
        return index, str(error)
