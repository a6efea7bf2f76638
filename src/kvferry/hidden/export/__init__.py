"""Captures records into a folder of samples, and resumes where an earlier run stopped."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from kvferry.hidden.client import HiddenStateClient
from kvferry.hidden.data import records
from kvferry.hidden.data.builder import SampleBuilder
from kvferry.hidden.data.prefetch import prefetched
from kvferry.hidden.data.source import RecordSource
from kvferry.hidden.errors import BadSample
from kvferry.hidden.export.folder import Manifest, OutputFolder, Saved, open_folder
from kvferry.hidden.export.staleness import Staleness
from kvferry.hidden.sample import Sample

# What the folder has of a record. A sample of kvferry 0.1 or of another template starts unchecked.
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
        staleness = Staleness(source, builder.encoder, folder)
        folder.resume(manifest, longest, partial(_match, source, folder, staleness, states))
        unchecked = (index for index, state in enumerate(states) if state == _UNCHECKED)
        verdicts = prefetched(lambda one: (one, staleness.reason(one)), unchecked, concurrency)
        with closing(verdicts):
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
                    sample, record = outcome
                    is_chat = isinstance(record, records.Chat)
                    template_digest = staleness.template_digest if is_chat else None
                    folder.write(sample, records.digest(record), template_digest)
                    listener.on_written(len(sample.token_ids))
                    continue
                if states[index] == _STALE:
                    outcome += f". Its stale sample is now {folder.set_aside(index)}"
                listener.on_bad_record(f"{source.place(index)}: {outcome}")


def _match(
    source: RecordSource,
    folder: OutputFolder,
    staleness: Staleness,
    states: bytearray,
    saved: Saved,
) -> None:
    """Note a saved sample, or refuse the folder if it is not of the record with its number."""
    index, exists = saved.record, saved.record < len(source)
    digest_of = source.first_digest if saved.is_first_reading else source.digest
    if not (exists and saved.digest and saved.digest == digest_of(index)):
        place = source.place(index) if exists else f"any of these {len(source):,} records"
        raise folder.refusal(f"was made from other input: hs_{index}.safetensors is not of {place}")
    same_template = not saved.template_digest or saved.template_digest == staleness.template_digest
    states[index] = _DONE if same_template and not saved.is_first_reading else _UNCHECKED


def _fetch(
    source: RecordSource, builder: SampleBuilder, index: int
) -> tuple[int, tuple[Sample, records.Record] | str]:
    """The sample and its record, or what is wrong with the record."""
    try:
        record = source[index]
        return index, (builder.sample(record, index), record)
    except BadSample as error:
        return index, str(error)
