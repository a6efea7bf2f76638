"""Resuming SGLang's streams. No I/O.

No tokens can be forced, so a replay holds only if the engine repeats itself. And a chat stream
has no token ids, so to continue one its text is tokenized anew.
"""

import re
from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol

import msgspec

from kvferry.router.api.body import Body
from kvferry.router.request.resume import bodies
from kvferry.router.request.resume.resumer import Detokenize, Resumer
from kvferry.router.request.resume.splice import Splice

Tokenize = Callable[[dict[str, object]], Awaitable[list[int] | None]]

_IDS = re.compile(rb',"(?:prompt_)?token_ids":(?:null|\[[\d,]*\])')
# SGLang's seed acts by a token's position, which a continuation keeps.
_ALSO_STATELESS = ("seed", "rid", "lora_path", "extra_key")
_IN_TEMPLATE = ("messages", "chat_template_kwargs", "reasoning_effort")


class Continuation(NamedTuple):
    """A request that goes on exactly where the client's stream stands."""

    body: Body
    begin: Callable[[], None]  # Until it is called, the resumer still follows the present engine.


class Continuable(Protocol):
    """A resumer whose stream can move, because it knows the tokens that the client has."""

    @property
    def may_continue(self) -> bool: ...
    async def find_continuation(self) -> Continuation | None: ...


def _is_plain(body: Body, is_chat: bool) -> bool:
    # Unlike vLLM's, this penalty passes over the prompt.
    penalizes = body.raw("repetition_penalty") not in (b"null", b"1", b"1.0")
    return not penalizes and bodies.is_plain(body.without(*_ALSO_STATELESS), is_chat)


def _may_repeat_itself(body: Body) -> bool:
    """Whether it is greedy or seeded."""
    return (
        body.integer("temperature") == 0
        or body.integer("top_k") == 1
        or body.raw("seed") != b"null"
    )


class CompletionsResumer(Resumer):
    """Resumes /v1/completions, whose stream has token ids."""

    def __init__(self, body: Body, detokenize: Detokenize) -> None:
        extra_fields = {} if body.has("return_token_ids") else {"return_token_ids": True}
        super().__init__(body, False, extra_fields)
        self._detokenize = detokenize

    @property
    def may_continue(self) -> bool:
        return self._may_continue and self._has_plain_body()

    async def find_continuation(self) -> Continuation | None:
        transcript = self._transcript
        if not self.can_resume() or (seen := transcript.choices.get(0)) is None:
            return None
        if seen.shown_tokens < len(seen.tokens) or not await self._is_plain(self._detokenize):
            return None

        def begin() -> None:
            self.continues, self._splice = True, Splice(transcript, True, {})

        return Continuation(bodies.continuation(self.first_body, transcript, False), begin)

    def _without_ids(self, data: bytes) -> bytes:
        return _IDS.sub(b"", data)

    def _has_plain_body(self) -> bool:
        return _is_plain(self._own, is_chat=False)

    def _replay(self) -> Body:
        return self.first_body


class ChatResumer(Resumer):
    """Resumes /v1/chat/completions, whose stream has none."""

    def __init__(self, body: Body, tokenize: Tokenize) -> None:
        super().__init__(body, True, {})
        self._tokenize = tokenize
        # A replay that holds is exact, where new tokens for the same text may lead elsewhere.
        self._replays_first = _may_repeat_itself(body)

    def change_strategy(self) -> bool:
        if self._replays_first:
            self._replays_first = False
            return _is_plain(self._own, is_chat=True)
        return super().change_strategy()

    async def next_body(self, detokenize: Detokenize, prompt_details: Mapping[str, object]) -> Body:
        self._transcript.rewind()
        wanted = self._may_continue and not self._replays_first
        found = await self._find_tokens(detokenize) if wanted else None
        self.continues = found is not None
        if found is None:
            self._splice = Splice(self._transcript, False, prompt_details)
            return self.first_body
        prompt, output = found
        self._splice = Splice(self._transcript, True, prompt_details, len(output))
        limits = bodies.limits_after(self._own, len(output))
        return self._own.changed({**limits, "input_ids": prompt + output})

    async def _find_tokens(self, detokenize: Detokenize) -> tuple[list[int], list[int]] | None:
        """Those of the prompt and of the answer so far, if nothing else decides how it goes on."""
        body, seen = self._own, self._transcript.choices.get(0)
        if not seen or seen.finished or seen.encoded.keys() != {("content",)}:
            return None
        if not _is_plain(body, is_chat=True):
            return None
        sent = seen.texts()["content",]
        chat = {name: msgspec.Raw(body.raw(name)) for name in _IN_TEMPLATE if body.has(name)}
        prompt = await self._tokenize({**chat})
        output = await self._tokenize({"prompt": sent, "add_special_tokens": False})
        if not prompt or not output:
            return None
        left = bodies.limits_after(body, len(output))
        if 0 in (left.get("max_tokens"), left.get("max_completion_tokens")):
            return None  # SGLang would read it as no limit.
        return (prompt, output) if bodies.spells(sent, await detokenize(output)) else None
