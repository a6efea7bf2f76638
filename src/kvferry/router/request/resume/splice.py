"""Joining a new attempt's stream to what the client already has. No I/O.

A replay says everything again, in chunks that may be cut at other places. Each choice's repeated
part is compared with the transcript and removed. Nothing new is let through before the whole of
that part has matched, so a replay that went another way shows the client nothing.
"""

import copy
from collections import Counter
from collections.abc import Mapping

from kvferry.router.api import sse
from kvferry.router.request.resume import chunks
from kvferry.router.request.resume.base import Diverged
from kvferry.router.request.resume.chunks import Channel, Json
from kvferry.router.request.resume.transcript import ChoiceTranscript, Transcript


class _Follower:
    """One choice of the new attempt, on its way through the transcript."""

    def __init__(self, seen: ChoiceTranscript, opened: bool) -> None:
        self._seen, self._texts, self._opened = seen, seen.texts(), opened
        self._chars: Counter[Channel] = Counter()
        self._tokens = self._logprobs = 0
        self._held: list[Json] = []

    @property
    def caught_up(self) -> bool:
        seen = self._seen
        return (
            self._tokens >= len(seen.tokens)
            and self._logprobs >= seen.logprobs
            and all(self._chars[channel] >= len(text) for channel, text in self._texts.items())
        )

    def follow(self, chunk: Json, choice: Json) -> list[Json]:
        """The chunks that may go to the client now."""
        was_caught_up, ends = self.caught_up, bool(choice.get("finish_reason"))
        repeats_opening = self._drop_opening(chunk, choice)
        is_new = self._trim(choice)
        if ends and not self.caught_up:
            raise Diverged("it ended before what was sent")
        if self._seen.finished:
            if is_new:
                raise Diverged("it went past the end that was sent")
            return []
        if is_new or ends or (was_caught_up and not repeats_opening):
            self._held.append(chunk | {"choices": [choice]})
        if not self.caught_up:
            return []
        ready, self._held = self._held, []
        return ready

    def _drop_opening(self, chunk: Json, choice: Json) -> bool:
        if not self._opened:
            return False
        for holder in (chunk, choice):
            if holder.get("prompt_token_ids"):
                holder["prompt_token_ids"] = None
        return (choice.get("delta") or {}).pop("role", None) is not None

    def _trim(self, choice: Json) -> bool:
        """Remove what the client has. True if something is left."""
        return any(
            [self._trim_tokens(choice), self._trim_logprobs(choice), self._trim_texts(choice)]
        )

    def _trim_tokens(self, choice: Json) -> bool:
        tokens = choice.get("token_ids") or []
        sent = self._seen.tokens[self._tokens : self._tokens + len(tokens)].tolist()
        if tokens[: len(sent)] != sent:
            raise Diverged("its tokens differ from those that were sent")
        self._tokens += len(tokens)
        del tokens[: len(sent)]
        return bool(tokens)

    def _trim_logprobs(self, choice: Json) -> bool:
        count, sent = chunks.count_logprobs(choice), max(self._seen.logprobs - self._logprobs, 0)
        self._logprobs += count
        for column in chunks.logprob_columns(choice):
            del column[:sent]
        return count > sent

    def _trim_texts(self, choice: Json) -> bool:
        for channel, holder, name in chunks.texts(choice):
            text, at = holder[name], self._chars[channel]
            sent = self._texts.get(channel, "")[at : at + len(text)]
            if not text.startswith(sent):
                raise Diverged(f"its {name} differs from what was sent")
            self._chars[channel] += len(text)
            holder[name] = text[len(sent) :]
            if not holder[name] and holder is not choice:
                del holder[name]
        return self._trim_calls(choice) or any(chunks.texts(choice))

    def _trim_calls(self, choice: Json) -> bool:
        """An engine makes up a call's id, and the client keeps the first that it got."""
        if not (calls := chunks.tool_calls(choice)):
            return False
        for call in calls:
            if call["index"] in self._seen.named_calls:
                call.pop("id", None)
                call.pop("type", None)
        calls[:] = [one for one in calls if one.get("id") or any(one.get("function", {}).values())]
        if not calls:
            del choice["delta"]["tool_calls"]
        return bool(calls)


class Splice:
    """Drops from a new attempt's stream what the client has, and checks that it is the same.

    With `continues`, the engine was given the transcript's tokens as the end of its prompt.
    If the stream has no ids, it was given `moved_tokens` others for the same text.
    """

    def __init__(
        self,
        transcript: Transcript,
        continues: bool,
        prompt_details: Mapping[str, object],
        moved_tokens: int = 0,
    ) -> None:
        self._identity, self._prompt_details = transcript.identity, prompt_details
        seen = copy.deepcopy(transcript.choices)
        self._moved_tokens = moved_tokens
        self._unconfirmed_prompt: list[int] | None = None
        if continues and not moved_tokens:
            self._moved_tokens = len(seen[0].tokens)
            self._unconfirmed_prompt = (transcript.prompt + seen[0].tokens).tolist()
        if continues:
            seen = {0: ChoiceTranscript()}
        self._followers = {index: _Follower(one, opened=True) for index, one in seen.items()}

    def feed(self, data: bytes) -> bytes:
        """Turn the engine's whole events into the client's."""
        try:
            out = [chunks.encode(new) for one in chunks.parse(data) for new in self._join(one)]
        except chunks.MALFORMED as error:
            raise Diverged(f"its stream cannot be read: {error!r}") from None
        if data.endswith(sse.DONE):
            self._check_caught_up()
            out.append(sse.DONE)
        return b"".join(out)

    def _join(self, chunk: Json) -> list[Json]:
        if self._unconfirmed_prompt is not None:
            # An engine that ignored the ids would begin the answer again.
            if chunks.prompt_ids(chunk) != self._unconfirmed_prompt:
                raise Diverged("it did not take the prompt that it was given")
            self._unconfirmed_prompt = None
        chunk.update(self._identity)
        if chunk.get("usage"):
            self._correct(chunk["usage"])
        if not chunk["choices"]:
            self._check_caught_up()
            return [chunk]
        return [new for one in chunk["choices"] for new in self._follower(one).follow(chunk, one)]

    def _follower(self, choice: Json) -> _Follower:
        if (index := choice["index"]) not in self._followers:
            self._followers[index] = _Follower(ChoiceTranscript(), opened=False)
        return self._followers[index]

    def _correct(self, usage: Json) -> None:
        usage["prompt_tokens"] -= self._moved_tokens
        usage["completion_tokens"] += self._moved_tokens
        # What this attempt found cached may be the first one's doing, and may include the output.
        details = usage.get("prompt_tokens_details") or {}
        for name, count in details.items():
            if isinstance(count, int):
                details[name] = self._prompt_details.get(name, min(count, usage["prompt_tokens"]))

    def _check_caught_up(self) -> None:
        if not all(follower.caught_up for follower in self._followers.values()):
            raise Diverged("it ended before what was sent")
