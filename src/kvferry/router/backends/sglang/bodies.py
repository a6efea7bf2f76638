"""A request's choices, and the bodies of their prefill and decode requests. No I/O."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from msgspec import Raw

from kvferry.router.api.body import Body, Payload
from kvferry.router.api.endpoints import Chat, Completions, Responses
from kvferry.router.api.errors import ApiError
from kvferry.router.api.lenient_json import decode_items
from kvferry.router.backends.sglang.server_info import ServerInfo
from kvferry.router.scheduling.scheduler import Plan

MAX_CHOICES = 16384
MAX_COPIED_FIELDS = 1 << 20  # Each choice has its own table of the body's fields.
# SGLang refuses an id that it still knows, so only one attempt of one choice may have the client's.
REQUEST_IDS = ("rid", "request_id")

_MAX_SAMPLES = 128  # SGLang's limit, so it refuses more by itself.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # SGLang's, between the samples of a prompt.
_PER_PROMPT = ("prompt", "lora_path", "extra_key", "cache_salt")
# With these a client could make decode dial any host, or answer from a cache that nobody filled.
ROUTING_FIELDS = (
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
    *("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"),
)
_ROUTING_HEADERS = ("x-override-", "x-data-parallel-rank")  # They would win over our fields.
_ONE_PROMPT = re.compile(rb'".*|\[[^\["]*\]', re.DOTALL)
_QUOTED_ROOM = re.compile(rb"""(, )?'(%b)': ('[^'"\\]*'|\d+)""" % "|".join(ROUTING_FIELDS).encode())


@dataclass(frozen=True)
class Room:
    """The bootstrap room in which the two engines of one attempt meet."""

    host: str
    port: int
    number: int
    # The data-parallel ranks, of an engine that has several.
    prefill_rank: int | None
    decode_rank: int | None

    @classmethod
    def of(cls, plan: Plan) -> Self:
        assert plan.prefill is not None
        info: ServerInfo = plan.prefill.info.details
        ranks, host = info.ranks, str(urlsplit(plan.prefill.url).hostname)
        rank = (plan.prefill_rank or 0) % ranks
        # Never 0, and with the remainder from which SGLang's own balancing finds the rank.
        number = (1 + secrets.randbelow((1 << 63) // ranks - 1)) * ranks + rank
        decode_rank = plan.decode_rank if plan.decode.info.details.ranks > 1 else None
        return cls(host, info.bootstrap_port, number, rank if ranks > 1 else None, decode_rank)

    def prefill_body(self, body: Body) -> Payload:
        """All that decides the first token stays, for prefill samples it."""
        unstored = {"store": False} if isinstance(body.api, Responses) else {}
        fields = unstored | self._fields(routed_dp_rank=self.prefill_rank)
        return body.encoded(fields, without=("stream", "stream_options", "return_token_ids"))

    def decode_body(self, body: Body) -> Payload:
        return body.encoded(
            self._fields(routed_dp_rank=self.decode_rank, disagg_prefill_dp_rank=self.prefill_rank)
        )

    def _fields(self, **ranks: int | None) -> dict[str, object]:
        place = {"bootstrap_host": self.host, "bootstrap_port": self.port}
        named = {name: rank for name, rank in ranks.items() if rank is not None}
        return {**place, "bootstrap_room": self.number, **named}


def without_routing(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: one for name, one in headers.items() if not name.startswith(_ROUTING_HEADERS)}


def without_room(refusal: bytes) -> bytes:
    """SGLang quotes a body that it finds invalid, and ours names an engine."""
    return _QUOTED_ROOM.sub(b"", refusal)


def split_choices(body: Body) -> list[list[Body]]:
    """For each prompt, its samples. What SGLang will refuse is left whole, for it to say why."""
    body = body.without(*ROUTING_FIELDS)
    has_prompt = isinstance(body.api, Completions) and not isinstance(body.api, Chat)
    # SGLang ignores these, so they must not count as prompts.
    ignored = ("prompt_embeds",) if has_prompt else ("prompt", "prompt_embeds")
    if any(map(body.has, ignored)):
        body = body.without(*ignored).with_prompt({})
    samples = body.integer("n") if body.has("n") else 1
    if not isinstance(body.api, Completions) or not samples or not 0 < samples <= _MAX_SAMPLES:
        return [[body]]
    check_choices(body, samples * body.prompts)
    if samples == body.prompts == 1:
        return [[body]]
    prompts = _batch(body.raw("prompt"))
    if samples == 1 and len(prompts) <= 1:
        return [[body]]
    shared = body.without("n", *REQUEST_IDS)
    lists = [name for name in _PER_PROMPT if shared.raw(name).startswith(b"[")]
    ones = for_each_prompt(shared, len(prompts), lists) if prompts else [shared]
    return [[_sample(one, index) for index in range(samples)] for one in ones]


def _batch(prompt: bytes) -> list[Raw]:
    if not prompt.startswith(b"[") or prompt[1:].lstrip()[:1] not in (b"[", b'"'):
        return []
    prompts = decode_items(prompt)
    return prompts if all(_ONE_PROMPT.fullmatch(bytes(one)) for one in prompts) else []


def check_choices(body: Body, count: int) -> None:
    if count > MAX_CHOICES:
        message = f"The prompts times `n` may be at most {MAX_CHOICES}."
        raise ApiError(400, "too_many_choices", message)
    if count > 1 and count * len(body.names) > MAX_COPIED_FIELDS:
        message = f"The body's fields times its choices may be at most {MAX_COPIED_FIELDS}."
        raise ApiError(400, "too_many_choices", message)


def for_each_prompt(body: Body, count: int, names: Sequence[str]) -> list[Body]:
    """`names` are the fields that are lists with an entry for each prompt."""
    for name in names:
        if body.count_entries(name) != count:
            raise ApiError(400, "invalid_body", f"`{name}` needs one entry for each prompt.")
    columns = {name: body.entries(name) for name in names}
    rows = zip(*columns.values(), strict=True)
    return [body.with_prompt(dict(zip(columns, row, strict=True))) for row in rows] or [body]


def sample_seed(seed: int, index: int) -> int:
    """The one that a single engine would give a sample. With the same one, all would be alike."""
    return (seed + index * _SEED_STRIDE + (1 << 63)) % (1 << 64) - (1 << 63)


def _sample(body: Body, index: int) -> Body:
    if not index or (seed := body.integer("seed")) is None:
        return body
    return body.changed({"seed": sample_seed(seed, index)})
