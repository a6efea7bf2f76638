"""`kvferry capture`: a file's hidden states, as a folder of safetensors files."""

import importlib.util
import logging
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from kvferry.cli.options import ROUTER_URL, ApiKey
from kvferry.errors import ConfigError, KVFerryError
from kvferry.hidden.data.files import RecordFile
from kvferry.hidden.data.source import RecordSource
from kvferry.hidden.errors import BadSample
from kvferry.launch.display import Display, printable
from kvferry.transport import TRANSPORT_CHOICES

if TYPE_CHECKING:
    from kvferry.hidden.data.encoder import RecordEncoder

STOPPED, BAD_RECORDS, STALE, INTERRUPTED = 1, 3, 4, 130
_SHOWN = 3
_LOG_LINE_S = 30.0

Files = Annotated[
    list[Path], typer.Argument(help="JSON Lines, JSON, Parquet or Arrow: files, folders or globs.")
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The output folder.")]
Url = Annotated[str, typer.Option(help="The router, or one capture engine.")]
Model = Annotated[str | None, typer.Option(help="The model, if several are served.")]
MaxTokens = Annotated[
    int | None, typer.Option(min=1, help="Token limit per sample.  [default: the engine's limit]")
]
Truncate = Annotated[bool, typer.Option("--truncate", help="Cut longer records to that length.")]
Mask = Annotated[bool, typer.Option(help="Store which tokens the assistant wrote.")]
TemplateKwargs = Annotated[str, typer.Option(metavar="JSON", help="For the chat template.")]
Concurrency = Annotated[int, typer.Option(min=1, max=256, help="Samples to fetch at once.")]
Transport = Annotated[
    str, typer.Option(metavar="|".join(TRANSPORT_CHOICES), help="How to transfer the samples.")
]
Timeout = Annotated[float, typer.Option(help="Seconds to keep retrying one sample.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only show the first samples, as the model will see them.")
]
Show = Annotated[
    int | None, typer.Option(min=1, help=f"How many samples --dry-run shows.  [default: {_SHOWN}]")
]
RedoStale = Annotated[
    bool, typer.Option("--redo-stale", help="Capture the samples that are reported as stale again.")
]


def capture(
    file: Files,
    out: Out = None,
    url: Url = ROUTER_URL,
    model: Model = None,
    max_tokens: MaxTokens = None,
    truncate: Truncate = False,
    assistant_mask: Mask = True,
    chat_template_kwargs: TemplateKwargs = "{}",
    concurrency: Concurrency = 8,
    transport: Transport = "auto",
    timeout: Timeout = 300,
    api_key: ApiKey = None,
    dry_run: DryRun = False,
    show: Show = None,
    redo_stale: RedoStale = False,
) -> None:
    """Save the hidden states of each record as DIR/hs_INDEX.safetensors.

    A record is a conversation, an instruction and its output, a prompt and its completion, a text
    or input_ids. Run the same command again to resume. Exits with status 3 if some records were
    bad and all the others were saved, and with 4 if the folder holds stale samples.
    """
    if out is None and not dry_run:
        raise typer.BadParameter("it is required, except with --dry-run", param_hint="--out")
    if show is not None and not dry_run:
        raise typer.BadParameter("it needs --dry-run", param_hint="--show")
    options: dict[str, Any] = {
        "max_tokens": max_tokens,
        "truncate": truncate,
        "assistant_mask": assistant_mask,
        "chat_template_kwargs": _json_object(chat_template_kwargs),
    }
    _check_installed("torch", "safetensors")
    progress = _CaptureProgress()
    logging.getLogger("kvferry").addHandler(progress)
    try:
        if not dry_run:
            progress.start()
        records = RecordSource(RecordFile(*file, limit=(show or _SHOWN) if dry_run else None))
        if not len(records):
            raise ConfigError(f"{', '.join(map(str, file))} holds no records")
        progress.on_read(len(records))
        # These load torch, which takes seconds that no other command should pay.
        from kvferry.hidden.client import HiddenStateClient
        from kvferry.hidden.data.encoder import RecordEncoder
        from kvferry.hidden.export import export_records

        with HiddenStateClient(
            url, model, api_key=api_key, transport=transport, timeout_s=timeout
        ) as client:
            if out is None or dry_run:
                progress.bad_records = _show(records, RecordEncoder(client, **options))
            else:
                options |= {"concurrency": concurrency, "redo_stale": redo_stale}
                export_records(records, client, out, progress, **options)
        status = STALE if progress.stale else BAD_RECORDS if progress.bad_records else 0
    except KeyboardInterrupt:
        progress.say("Interrupted. Run the same command again to resume.")
        status = INTERRUPTED
    except KVFerryError as error:
        progress.say(f"kvferry: {error}")
        status = STOPPED
    finally:
        logging.getLogger("kvferry").removeHandler(progress)
        progress.stop()
    progress.summarize(out)
    raise typer.Exit(status)


def _show(records: RecordSource, encoder: "RecordEncoder") -> int:
    """Print each record as the model will see it, and return how many were bad."""
    from kvferry.hidden.data.preview import masked_texts

    display, bad = Display(sys.stdout), 0
    for index in range(len(records)):
        place = records.place(index)
        try:
            tokens = encoder.encode(records[index])
            texts = masked_texts(tokens, encoder.tokenizer)
        except BadSample as error:
            bad += 1
            display.say(printable(f"{place}: {error}") + "\n")
            continue
        mask = tokens.loss_mask
        trained = "no loss mask" if mask is None else f"{sum(mask):,} in the loss mask"
        display.say(printable(f"{place}: {len(tokens.ids):,} tokens, {trained}"))
        # The mark is in a margin, where a record's own text cannot imitate it.
        for text, is_trained in texts:
            for line in re.findall(r"[^\n]*\n|[^\n]+", text):
                display.say(f"{'loss' if is_trained else '':>6} | {printable(line)}")
        display.say()
    if bad:
        display.say(f"Bad records: {bad:,} of these {len(records):,}.")
    return bad


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--chat-template-kwargs") from None


def _check_installed(*packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise ConfigError(f"capture needs {package}: pip install {package}")


class _CaptureProgress(logging.Handler):
    """A progress bar on a terminal and an occasional line elsewhere, with warnings above it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = Console(stderr=True)
        columns = BarColumn(20), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("Reading the records.", total=None)
        self._last_warning = ""
        self.bad_records = self.stale = 0
        self._total = self._earlier = self._written = self._tokens = 0
        self._started_s = self._logged_s = 0.0

    def start(self) -> None:
        if self._console.is_interactive:
            self._bar.start()

    def stop(self) -> None:
        with suppress(OSError):  # The terminal may have closed.
            self._bar.live.stop()

    def emit(self, record: logging.LogRecord) -> None:
        if (warning := record.getMessage()) != self._last_warning:
            self._last_warning = warning
            self.say(warning)

    def say(self, line: str) -> None:
        with suppress(OSError):
            self._console.out(printable(line), highlight=False)

    def on_read(self, total: int) -> None:
        self._total = total
        self._bar.update(self._task, total=total, description="Checking the engine and the folder.")

    def on_stale(self, problem: str) -> None:
        self.stale += 1
        self.say(problem)

    def on_resumed(self, already_done: int) -> None:
        self._earlier = already_done
        self._started_s = self._logged_s = time.monotonic()
        self._bar.reset(self._task, completed=already_done + self.stale, description="")

    def on_written(self, tokens: int) -> None:
        self._written += 1
        self._tokens += tokens
        self._last_warning = ""
        self._advance()

    def on_bad_record(self, problem: str) -> None:
        self.bad_records += 1
        self.say(problem)
        self._advance()

    def summarize(self, out: Path | None) -> None:
        if self._started_s:
            Display(sys.stdout).say(
                f"{out} has {self._earlier + self._written:,} of {self._total:,} records: "
                f"{self._written:,} new ({self._tokens:,} tokens), "
                f"{self._earlier:,} from before, {self.bad_records:,} bad."
            )
        if self.stale:
            self.say(
                f"Stale samples, which were left as they are: {self.stale:,}. "
                "Add --redo-stale to capture just those again."
            )

    def _advance(self) -> None:
        now_s = time.monotonic()
        rate = f"{self._tokens / (now_s - self._started_s):,.0f} tokens/s"
        self._bar.update(self._task, advance=1, description=rate)
        if not self._console.is_interactive and now_s - self._logged_s >= _LOG_LINE_S:
            self._logged_s = now_s
            with suppress(OSError):
                self._console.print(self._bar.get_renderable())
