"""What a trial sends: random prompts of one length, or a stretch of a trace, scaled to fit."""

import itertools
import random
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kvferry.bench.compare.load import Completion, arrival_times, completion
from kvferry.bench.compare.options import TraceOptions
from kvferry.bench.traces import Prompt, Trace, TraceRequest
from kvferry.bench.traces.trace import reusable_share
from kvferry.errors import ConfigError

MIN_TOKENS = 2  # Of a prompt or an answer. With fewer there is no handoff, or no ITL.

_TOKEN_IDS = [b"%d," % one for one in range(100, 1000)]  # In every vocabulary, and equally long.
_ID_BYTES = len(_TOKEN_IDS[0])
_SPARE_TOKENS = 8  # SGLang keeps the last few positions of the context for itself.
_MAX_PROMPT_TOKENS = 1 << 24  # It takes 12 bytes a token to make one.
_MIN_SPAN_S = 1e-6
_MANY_REQUESTS = 20  # Among so many, no gap is by chance as long as all others together.


@dataclass(frozen=True)
class _Request:
    prompt: Prompt  # Before scaling.
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Workload:
    """The same requests for every trial, but for their tokens."""

    title: str
    requests: list[_Request]
    length_scale: float = 1.0
    recorded_s: Sequence[float] = ()  # A trace's arrival times, from 0.
    recorded_rate: float | None = None
    notes: Sequence[str] = ()  # On the trace and how it was scaled.

    def __len__(self) -> int:
        return len(self.requests)

    @property
    def longest_prompt(self) -> int:
        return max(one.prompt_tokens for one in self.requests)

    def least_handoffs(self, completed: int) -> int:
        """The router may skip the handoff of a trace's short or cached prompts."""
        return completed if self.recorded_rate is None else min(completed, 1)

    def arrivals_s(self, rate: float, seed: str) -> list[float]:
        if self.recorded_rate is None:
            return arrival_times(len(self), rate, seed)
        return [at_s * self.recorded_rate / rate for at_s in self.recorded_s]

    def completions(self, model: str) -> Iterator[Completion]:
        """Each call has new tokens, or whichever trial or run came second would find them cached.

        A prompt's own tokens are a slice of one random text, at an offset that no other has. So to
        make a body is only to copy bytes, however long it is.
        """
        size = self.longest_prompt + _count_owners(self.requests)
        text = memoryview(b"".join(random.Random().choices(_TOKEN_IDS, k=size)))
        offsets: dict[Prompt, int] = {}

        def make(request: _Request) -> Completion:
            parts, stop = [], request.prompt_tokens
            for owner, start, _ in request.prompt.spans():
                start = min(round(start * self.length_scale), stop)
                offset = offsets.setdefault(owner, len(offsets))
                parts.append(text[_ID_BYTES * (offset + start) : _ID_BYTES * (offset + stop)])
                stop = start
            return completion(model, b"[%b]" % b"".join(parts[::-1])[:-1], request.output_tokens)

        return map(make, self.requests)


def synthetic(count: int, prompt_tokens: int, output_tokens: int) -> Workload:
    requests = [_Request(Prompt(prompt_tokens), prompt_tokens, output_tokens) for _ in range(count)]
    return Workload(f"{prompt_tokens} input and {output_tokens} output tokens", requests)


def from_trace(trace: Trace, options: TraceOptions, count: int, context: int | None) -> Workload:
    """The `count` requests from `options.start_s` on, for a model with `context` positions."""
    chosen, span_s = _stretch(trace, options.start_s, count)
    room = None if context is None else context - _SPARE_TOKENS
    scale, output_scale, scaling = _scales(chosen, options, room)
    requests, cut = [], 0
    for one in chosen:
        prompt = max(round(one.prompt.tokens * scale), MIN_TOKENS)
        output = max(round(one.output_tokens * output_scale), MIN_TOKENS)
        if room is not None and prompt + output > room + MIN_TOKENS:  # More than rounding adds.
            output = min(output, max(room - prompt, room // 2))
            prompt, cut = min(prompt, room - output), cut + 1
        requests.append(_Request(one.prompt, prompt, output))
    if (longest := max(one.prompt_tokens for one in requests)) > _MAX_PROMPT_TOKENS:
        raise ConfigError(f"a prompt would have {longest:,} tokens; lower --length-scale")
    rate, first_s = len(chosen) / span_s, chosen[0].at_s
    prompts = _lengths([one.prompt_tokens for one in requests])
    outputs = _lengths([one.output_tokens for one in requests])
    part, whole = (reusable_share(one.prompt for one in of) for of in (chosen, trace.requests))
    notes = [
        f"The trace ({trace.format}) has {len(trace.requests):,} requests. The {len(chosen):,} "
        f"from {first_s - trace.requests[0].at_s:,.0f} s on are replayed, which were recorded at "
        f"{rate:.3g} req/s.",
        *trace.notes,
        *_if_paused(chosen, trace.requests[0].at_s),
        scaling,
        *([f"{cut:,} requests are cut short to fit the model's context."] if cut else []),
        f"Prompts have {prompts}, and answers {outputs}.",
        f"Shared prefixes are {part:.0%} of the prompt tokens ({whole:.0%} in the whole trace).",
    ]
    times_s = [one.at_s - first_s for one in chosen]
    title = f"{len(chosen):,} requests of {options.path.name or options.path}"
    return Workload(title, requests, scale, times_s, rate, notes)


def _stretch(trace: Trace, start_s: float, count: int) -> tuple[list[TraceRequest], float]:
    """Consecutive requests, and the time that they span, with a mean gap after the last."""
    times_s = [one.at_s - trace.requests[0].at_s for one in trace.requests]
    if (first := bisect_left(times_s, start_s)) == len(times_s):
        raise ConfigError(
            f"--trace-start is after the trace's last request, at {times_s[-1]:.0f} s"
        )
    chosen = trace.requests[first : first + count]
    last_s = times_s[first + len(chosen) - 1]
    if (span_s := last_s - times_s[first]) >= _MIN_SPAN_S:
        return chosen, span_s * len(chosen) / (len(chosen) - 1)
    if (following := bisect_right(times_s, last_s + _MIN_SPAN_S)) == len(times_s):
        raise ConfigError("the requests to replay all have the same time, so they have no rate")
    return chosen, times_s[following] - last_s  # A coarse clock gave them all one time.


def _if_paused(requests: Sequence[TraceRequest], origin_s: float) -> Iterator[str]:
    """A night in a log, or one wrong time, squeezes all other requests into bursts."""
    if len(requests) < _MANY_REQUESTS:
        return
    times_s = [one.at_s - origin_s for one in requests]
    pause_s, end_s = max((after - before, after) for before, after in itertools.pairwise(times_s))
    if pause_s > (times_s[-1] - times_s[0]) / 2:
        yield (
            f"WARNING: most of that time is one pause of {pause_s:,.0f} s, so the requests come "
            f"far faster than their mean rate says. --trace-start {int(end_s)} skips it."
        )


def _scales(
    requests: Sequence[TraceRequest], options: TraceOptions, room: int | None
) -> tuple[float, float, str]:
    """For prompts and for answers, and a sentence that says why."""
    if options.length_scale is not None:
        scale, why = options.length_scale, "as --length-scale says"
    elif room is None:
        scale, why = 1.0, "since the engines do not tell the model's context"
    else:
        scale = room / max(room, *(one.prompt.tokens + one.output_tokens for one in requests))
        why = f"{'so that' if scale < 1 else 'since'} the longest request fits the model's context"
    output_scale = options.output_scale or scale
    scaled = "are as recorded" if scale == 1 else f"are scaled by {scale:.3g}"
    if output_scale == scale:
        return scale, scale, f"Lengths {scaled}, {why}."
    return scale, output_scale, f"Prompts {scaled}, {why}, and answers by {output_scale:.3g}."


def _lengths(tokens: list[int]) -> str:
    return f"a median of {statistics.median(tokens):,.0f} tokens and at most {max(tokens):,}"


def _count_owners(requests: Sequence[_Request]) -> int:
    """With the prompts that are not sent, but whose prefixes are."""
    owners: set[Prompt] = set()
    for request in requests:
        prompt: Prompt | None = request.prompt
        while prompt and prompt not in owners:
            owners.add(prompt)
            prompt = prompt.parent
    return len(owners)
