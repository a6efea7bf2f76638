"""A request's choices, and the bodies of their prefill and decode requests. No I/O."""

import re
import secrets
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw

from kvferry.router.api.body import Body, Payload
from kvferry.router.api.endpoints import Chat, Completions, Responses
from kvferry.router.api.errors import ApiError
from kvferry.router.backends.sglang.server_info import ServerInfo
from kvferry.router.scheduling.scheduler import Plan

MAX_CHOICES = 16384
# SGLang refuses an id that it still knows, so only one attempt of one choice may have the client's.
REQUEST_IDS = ("rid", "request_id")

_MAX_SAMPLES = 128  # SGLang's limit, so it refuses more by itself.
_SEED_STRIDE = 0x9E3779B97F4A7C15  # SGLang's, between the samples of a prompt.
_PER_PROMPT = ("lora_path", "extra_key", "cache_salt")
# With these a client could make decode dial any host, or answer from a cache that nobody filled.
_ROUTING = (
    *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
    *("routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"),
)
_ONE_PROMPT = re.compile(rb'".*|\[[^\["]*\]', re.DOTALL)
_QUOTED_ROOM = re.compile(rb"""(, )?'(%b)': ('[^'"\\]*'|\d+)""" % "|".join(_ROUTING).encode())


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


def without_room(refusal: bytes) -> bytes:
    """SGLang quotes a body that it finds invalid, and ours names an engine."""
    return _QUOTED_ROOM.sub(b"", refusal)


def split_choices(body: Body) -> list[list[Body]]:
    """For each prompt, its samples. What SGLang will refuse is left whole, for it to say why."""
    body = body.without(*_ROUTING)
    samples = body.integer("n") if body.has("n") else 1
    if not isinstance(body.api, Completions) or not samples or not 0 < samples <= _MAX_SAMPLES:
        return [[body]]
    if samples * body.prompts > MAX_CHOICES:
        message = f"The prompts times `n` may be at most {MAX_CHOICES}."
        raise ApiError(400, "too_many_choices", message)
    if samples == body.prompts == 1:
        return [[body]]
    prompts = [] if isinstance(body.api, Chat) else _batch(body.raw("prompt"))
    if samples == 1 and len(prompts) <= 1:
        return [[body]]
    shared = body.without("n", *REQUEST_IDS)
    ones = _each_prompt(shared, prompts) if prompts else [shared]
    return [[_sample(one, index) for index in range(samples)] for one in ones]


def _batch(prompt: bytes) -> list[Raw]:
    if not prompt.startswith(b"[") or prompt[1:].lstrip()[:1] not in (b"[", b'"'):
        return []
    prompts = msgspec.json.decode(prompt, type=list[Raw])
    return prompts if all(_ONE_PROMPT.fullmatch(bytes(one)) for one in prompts) else []


def _each_prompt(body: Body, prompts: list[Raw]) -> list[Body]:
    columns = {"prompt": prompts}
    for name in _PER_PROMPT:
        if (raw := body.raw(name)).startswith(b"["):
            columns[name] = msgspec.json.decode(raw, type=list[Raw])
            if len(columns[name]) != len(prompts):
                raise ApiError(400, "invalid_body", f"`{name}` needs one entry for each prompt.")
    rows = zip(*columns.values(), strict=True)
    return [body.with_prompt(dict(zip(columns, row, strict=True))) for row in rows]


def _sample(body: Body, index: int) -> Body:
    """With the seed that one engine would give it. With the same one, all would be alike."""
    if not index or (seed := body.integer("seed")) is None:
        return body
    return body.changed({"seed": (seed + index * _SEED_STRIDE + (1 << 63)) % (1 << 64) - (1 << 63)})
