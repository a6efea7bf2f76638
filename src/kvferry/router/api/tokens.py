"""vLLM's /inference/v1/generate, which takes token ids and gives token ids."""

from collections.abc import Mapping
from contextlib import suppress

from msgspec import Raw

from kvferry.router.api.endpoints import ChoicesApi, Field, is_set
from kvferry.router.api.lenient_json import decode_fields

_NOT_FOR_PREFILL = ("min_tokens", "logprobs", "logprob_token_ids")


class Tokens(ChoicesApi):
    """Only vLLM serves it, so it is not among the APIs that every backend `generates`."""

    prompt_fields = ("token_ids",)
    sampling_field = "sampling_params"

    def needs_one_engine(self, field: Field) -> bool:
        params = self._params(field)
        names = ("prompt_logprobs", "prompt_logprob_token_ids")
        # Without any, the engine refuses the request, but would take the prefill request's.
        is_refused = not field(self.sampling_field).startswith(b"{")
        return is_refused or any(is_set(bytes(params.get(name, b"null"))) for name in names)

    def can_replay(self, field: Field) -> bool:
        return False  # A journal lacks the weight versions and sampling masks that a trainer needs.

    def prefill_fields(self, field: Field) -> Mapping[str, object]:
        params = self._params(field)
        kept = {name: value for name, value in params.items() if name not in _NOT_FOR_PREFILL}
        return {self.sampling_field: {**kept, "max_tokens": 1}}

    def _params(self, field: Field) -> dict[str, Raw]:
        with suppress(ValueError):
            return decode_fields(field(self.sampling_field))
        return {}
