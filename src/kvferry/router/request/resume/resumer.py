"""One stream across its attempts: what to ask each engine for, and what to pass on. No I/O."""

from collections.abc import Awaitable, Callable, Mapping

from kvferry.router.api import lenient_json, sse
from kvferry.router.api.body import Body
from kvferry.router.api.errors import UpstreamError
from kvferry.router.api.usage import TokenCounts
from kvferry.router.request.resume import bodies, chunks
from kvferry.router.request.resume.base import BaseResumer
from kvferry.router.request.resume.splice import Splice
from kvferry.router.request.resume.transcript import Transcript

Detokenize = Callable[[list[int]], Awaitable[str | None]]

_decode_options = lenient_json.decoder(dict[str, object])


class Resumer(BaseResumer):
    """Records a stream as it is sent, so that another engine can take it up without a seam.

    That engine either continues, with the output so far in its prompt, or replays the request.
    """

    def __init__(
        self, body: Body, is_chat: bool, extra_fields: Mapping[str, object] | None = None
    ) -> None:
        self.continues = False  # Whether the present attempt has the output in its prompt.
        self._own, self._is_chat = body, is_chat
        extra_fields = bodies.extra_fields(body, is_chat) if extra_fields is None else extra_fields
        self.first_body = body.changed(extra_fields)
        self._ids_shown = "return_token_ids" not in extra_fields
        self._transcript = Transcript(self._ids_shown)
        self._choices = body.samples * body.prompts
        self._may_continue = True
        self._splice: Splice | None = None
        self._size = 0

    @property
    def is_spliced(self) -> bool:
        return self._splice is not None

    @property
    def only_records(self) -> bool:
        return self._ids_shown and self._splice is None

    def filter(self, data: bytes) -> bytes:
        if self._splice is not None:
            data = self._splice.feed(data)
        if self._choices > 1 and data.endswith(sse.DONE):
            self._check_complete(data)
        self._transcript.add(data)
        return data if self._ids_shown else self._without_ids(data)

    def has_grown(self) -> bool:
        before, self._size = self._size, self._transcript.size()
        return self._size > before

    def can_resume(self) -> bool:
        self._transcript.read()
        return self._transcript.parsable

    def lacks_only_its_end(self) -> bool:
        transcript = self._transcript
        if not transcript.has_finished(self._choices):
            return False
        own = self._own
        options = _decode_options(own.raw("stream_options")) if own.has("stream_options") else {}
        return transcript.has_usage or not options.get("include_usage")

    def fill_counts(self, known: TokenCounts) -> TokenCounts:
        has_ids = self.first_body.has("return_token_ids")
        if known.completion is not None or not has_ids or not self.can_resume():
            return known
        transcript = self._transcript
        prompt = len(transcript.prompt) if self._own.prompts == 1 else 0
        # vLLM keeps ids back along with reasoning that is not wanted.
        has_all = self._own.raw("include_reasoning") != b"false"
        output = sum(len(seen.tokens) for seen in transcript.choices.values()) if has_all else 0
        return known.filled_from(TokenCounts(prompt or None, output or None))

    def change_strategy(self) -> bool:
        self._may_continue &= not self.continues
        return self.continues

    async def next_body(self, detokenize: Detokenize, prompt_details: Mapping[str, object]) -> Body:
        """Begin a new attempt. Its usage will have `prompt_details` in place of its own."""
        transcript = self._transcript
        transcript.rewind()
        self.continues = self._may_continue and await self._is_plain(detokenize)
        self._splice = Splice(transcript, self.continues, prompt_details)
        if self.continues:
            return bodies.continuation(self.first_body, transcript, self._is_chat)
        return self._replay()

    def _replay(self) -> Body:
        return bodies.replay(self.first_body, self._transcript)

    def _without_ids(self, data: bytes) -> bytes:
        return chunks.without_ids(data)

    def _has_plain_body(self) -> bool:
        return bodies.is_plain(self._own, self._is_chat)

    async def _is_plain(self, detokenize: Detokenize) -> bool:
        """The client must have all the text of the tokens, for an engine will not repeat any.

        It has not if a parser took some, or if the last token ends inside a character.
        """
        sent = bodies.plain_text(self._transcript)
        if sent is None or not self._has_plain_body():
            return False
        return bodies.spells(sent, await detokenize(self._transcript.choices[0].tokens.tolist()))

    def _check_complete(self, last: bytes) -> None:
        """vLLM says nothing of a choice that it aborted before its first token."""
        ending = Transcript(self._ids_shown)
        ending.add(last)
        ending.read()
        missing = self._choices - sum(seen.finished for seen in ending.choices.values())
        if not self._transcript.has_finished(missing) and ending.parsable and self.can_resume():
            raise UpstreamError("its stream ended before all choices had")
