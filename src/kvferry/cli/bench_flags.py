"""The flags of `kvferry bench`, in groups that apply together, and the options that they make."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from typer import Option

from kvferry.bench.compare.options import (
    REQUESTS_PER_ENGINE,
    TRACE_REQUESTS_PER_ENGINE,
    CompareOptions,
    TraceOptions,
)
from kvferry.bench.compare.plot import DEFAULT_PATH
from kvferry.bench.fault_injection.engines.base import SMALL_CACHE_TOKENS
from kvferry.bench.fault_injection.plan import FAULT_KINDS, ChaosOptions
from kvferry.cli.options import ApiKey, EngineKey, checked_url
from kvferry.launch import ENGINES

T = TypeVar("T")

_CHAOS, _COMPARE = ChaosOptions(), CompareOptions("")


@dataclass(frozen=True)
class CommonFlags:
    """Those of every benchmark."""

    model: Annotated[
        str | None,
        typer.Argument(
            help="--url: a model of the router. --chaos: a Hugging Face model or a folder."
        ),
    ] = None
    seed: Annotated[
        int, Option(help="Seeds the arrival times, or the requests and the faults.")
    ] = _CHAOS.seed
    requests: Annotated[
        int | None,
        Option(
            min=1,
            max=1_000_000,
            help="For each rate, round and mode; with --chaos, at least this many in all.  "
            f"[default: {REQUESTS_PER_ENGINE} for each engine, or {TRACE_REQUESTS_PER_ENGINE} "
            "of a trace, and with --trace or --find-split at least 30 s of them; "
            f"{_CHAOS.requests}]",
        ),
    ] = None
    timeout: Annotated[float, Option(help="Seconds after which a request has failed.")] = (
        _CHAOS.timeout_s
    )
    json_path: Annotated[
        Path | None, Option("--json", help="Also write the report to this file.")
    ] = None


@dataclass(frozen=True)
class LengthFlags:
    """The lengths of random requests, which a trace replaces."""

    prompt_tokens: Annotated[int, Option(min=2, max=1 << 20, help="--url: input length.")] = (
        _COMPARE.prompt_tokens
    )
    output_tokens: Annotated[int, Option(min=2, max=1 << 20, help="--url: output length.")] = (
        _COMPARE.output_tokens
    )


@dataclass(frozen=True)
class TraceFlags:
    """Those that need --trace."""

    trace: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="--url: replay a request log, or a trace in the format of Mooncake, Azure or "
            "kv-cache-tester. It may be a folder.",
        ),
    ] = None
    trace_start: Annotated[float, Option(help="--trace: seconds to skip at its start.")] = (
        TraceOptions.start_s
    )
    trace_block_tokens: Annotated[
        int, Option(min=1, help="--trace: tokens for each of the hash_ids in Mooncake's format.")
    ] = TraceOptions.block_tokens
    speed: Annotated[
        float | None,
        Option(help="--trace: times the recorded rate.  [default: what the fleet just sustains]"),
    ] = None
    length_scale: Annotated[
        float | None,
        Option(help="--trace: multiplies all lengths.  [default: 1, or less to fit the context]"),
    ] = None
    output_scale: Annotated[
        float | None, Option(help="--trace: multiplies answers' lengths.  [default: as prompts']")
    ] = None

    def options(self) -> TraceOptions | None:
        if self.trace is None:
            return None
        return TraceOptions(
            path=self.trace,
            start_s=self.trace_start,
            block_tokens=self.trace_block_tokens,
            speed=self.speed,
            length_scale=self.length_scale,
            output_scale=self.output_scale,
        )


@dataclass(frozen=True)
class SplitFlags:
    """Those that need --find-split."""

    find_split: Annotated[
        bool,
        Option(
            "--find-split",
            help="--url: change the engines' roles to find the best ratio of prefill to decode.",
        ),
    ] = False
    splits: Annotated[
        str | None,
        Option(
            metavar="N,...",
            help="--find-split: the numbers of prefill engines to try; 0 is no disaggregation.  "
            "[default: a search]",
        ),
    ] = None


@dataclass(frozen=True)
class UrlFlags:
    """Those of every benchmark of a running fleet."""

    url: Annotated[
        str | None, Option(metavar="ROUTER", help="Benchmark the fleet behind this router.")
    ] = None
    rates: Annotated[
        str | None,
        Option(
            metavar="RATE,...",
            help="--url: request rates, in req/s.  [default: from the measured throughput]",
        ),
    ] = None
    rounds: Annotated[int, Option(min=1, max=1000, help="--url: repeats of each rate.")] = (
        _COMPARE.rounds
    )
    first_token_limit: Annotated[
        float, Option(help="--url: the SLO for time to first token (TTFT), in seconds.")
    ] = _COMPARE.ttft_slo_s
    gap_limit: Annotated[
        float,
        Option(help="--url: the SLO for a request's p99 inter-token latency (ITL), in seconds."),
    ] = _COMPARE.itl_slo_s
    plot: Annotated[
        Path | None, Option(help=f"--url: a PNG, SVG or PDF file.  [default: {DEFAULT_PATH}]")
    ] = None
    api_key: ApiKey = None
    engine_key: EngineKey = None

    def options(
        self, common: CommonFlags, lengths: LengthFlags, trace: TraceFlags, split: SplitFlags
    ) -> CompareOptions:
        return CompareOptions(
            url=checked_url(self.url or "", "--url"),
            model=common.model,
            rates=_numbers(self.rates, float, "--rates", "0.5,1,2"),
            requests=common.requests,
            rounds=self.rounds,
            prompt_tokens=lengths.prompt_tokens,
            output_tokens=lengths.output_tokens,
            ttft_slo_s=self.first_token_limit,
            itl_slo_s=self.gap_limit,
            seed=common.seed,
            timeout_s=common.timeout,
            api_key=self.api_key,
            engine_key=self.engine_key,
            plot_path=self.plot,
            json_path=common.json_path,
            trace=trace.options(),
            find_split=split.find_split,
            splits=_numbers(split.splits, int, "--splits", "0,1,2"),
        )


@dataclass(frozen=True)
class ChaosFlags:
    """Those of the chaos test."""

    chaos: Annotated[
        bool, Option("--chaos", help="Start a fleet, and inject faults under load.")
    ] = False
    engine: Annotated[
        str, Option(metavar="|".join(ENGINES), help="--chaos: the inference engine to run.")
    ] = _CHAOS.engine
    prefill: Annotated[int, Option(min=1, help="--chaos: how many prefill engines.")] = (
        _CHAOS.prefill
    )
    decode: Annotated[int, Option(min=1, help="--chaos: how many decode engines.")] = _CHAOS.decode
    faults: Annotated[int, Option(min=0, max=10_000, help="--chaos: how many faults.")] = (
        _CHAOS.faults
    )
    kinds: Annotated[
        str | None,
        Option(
            metavar="KIND,...",
            help=f"--chaos: the kinds of fault, of {', '.join(FAULT_KINDS)}.  "
            "[default: all that apply to the engine]",
        ),
    ] = None
    concurrency: Annotated[int, Option(min=1, max=1024, help="--chaos: requests in flight.")] = (
        _CHAOS.concurrency
    )
    freeze: Annotated[float, Option(help="--chaos: seconds that an engine stays frozen.")] = (
        _CHAOS.freeze_s
    )
    cut_link: Annotated[float, Option(help="--chaos: seconds that a link stays cut.")] = (
        _CHAOS.cut_link_s
    )
    cache_blocks: Annotated[
        int | None,
        Option(
            min=0,
            max=1 << 30,
            help="--chaos: blocks in each engine's KV cache; 0 leaves that to the engine.  "
            f"[default: {SMALL_CACHE_TOKENS} tokens' worth for the default model, else 0]",
        ),
    ] = None
    log_dir: Annotated[
        Path | None,
        Option(help="--chaos: where the logs go.  [default: a new temporary directory]"),
    ] = None

    def options(self, common: CommonFlags, engine_flags: list[str]) -> ChaosOptions:
        return ChaosOptions(
            model=_CHAOS.model if common.model is None else common.model,
            prefill=self.prefill,
            decode=self.decode,
            seed=common.seed,
            requests=common.requests or _CHAOS.requests,
            faults=self.faults,
            kinds=None if self.kinds is None else [kind.strip() for kind in self.kinds.split(",")],
            concurrency=self.concurrency,
            freeze_s=self.freeze,
            cut_link_s=self.cut_link,
            cache_blocks=self.cache_blocks,
            timeout_s=common.timeout,
            log_dir=self.log_dir,
            json_path=common.json_path,
            engine_flags=engine_flags,
            engine=self.engine,
        )


def _numbers(text: str | None, kind: Callable[[str], T], flag: str, example: str) -> list[T]:
    try:
        return [] if text is None else [kind(one) for one in text.split(",")]
    except ValueError:
        problem = f"{text!r} is not numbers with commas, such as {example}"
        raise typer.BadParameter(problem, param_hint=flag) from None
