"""`HiddenStateClient`: asks for a prompt's hidden states, and pulls them from the engine."""

import logging
import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import numpy as np

from kvferry.errors import ConfigError, UsageError
from kvferry.hidden.client.puller import Puller
from kvferry.hidden.errors import BadSample, CaptureError, RetryableError
from kvferry.hidden.sample import Sample
from kvferry.protocol.capture import CAPTURE, OWNER, Handle, Source, pack_tokens, unpack_tokens
from kvferry.transfer import Canceller, arguments
from kvferry.transfer.lifetime import Closable
from kvferry.transfer.ownership import Owner
from kvferry.transfer.secret import load_secret
from kvferry.transport import read_choice
from kvferry.utils.http import NoResponse, request_blocking
from kvferry.utils.urls import base_url

T = TypeVar("T")

_FIRST_BACKOFF_S, _MAX_BACKOFF_S = 0.05, 2.0
_MIN_ATTEMPT_S = 1.0
_CONNECT_TIMEOUT_S = 5.0
_QUOTED_CHARS = 500
_BAD_INPUT = (400, 413, 422)
_RETRYABLE = (408, 429)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelInfo:
    """The model that the server captures, from its /v1/models."""

    model: str  # As it is served.
    root: str  # The name or path of the checkpoint, or of the adapter.
    max_tokens: int


class HiddenStateClient(Closable):
    """Fetches hidden states from a router or a capture engine.

    Threads may share it. A copy in another process, by fork or pickle, makes its own connections.
    """

    def __init__(
        self,
        url: str | None,
        model: str | None = None,
        *,
        secret: str | bytes | None = None,
        api_key: str | None = None,
        transport: str = "auto",
        trusted_network: bool = False,
        timeout_s: float = 300,
    ) -> None:
        self._url = None if url is None else base_url(url)
        self._api_key = api_key or os.environ.get("KVFERRY_API_KEY")
        load_secret(secret)
        read_choice(transport)
        self._model, self._secret, self._transport = model, secret, transport
        self._trusted_network = trusted_network
        self._timeout_s = arguments.check_seconds("timeout_s", timeout_s, ConfigError)
        self.source: Source | None = None
        self._info: ModelInfo | None = None
        self._reset_process_state()

    def fetch(self, token_ids: Any) -> Sample:
        """Capture one sequence. Engine and transfer faults are retried for up to `timeout_s`."""
        return self._fetch(token_ids, None)

    def _fetch(self, token_ids: Any, wanted: Source | None) -> Sample:
        ids = _check_token_ids(token_ids)
        if len(ids) > (limit := self.info().max_tokens):
            raise BadSample(f"the sample has {len(ids)} tokens, and the engine takes {limit}")
        body = {"model": self.info().model, "prompt": ids, "max_tokens": 1, "temperature": 0}
        body["kv_transfer_params"] = {CAPTURE: True}
        body["vllm_xargs"] = {OWNER: self._owner.id}

        def attempt(left_s: float) -> Sample:
            reply = self._call("/v1/completions", body, left_s)
            handle = _handle_in(reply)
            if OWNER in reply["kv_transfer_params"]:  # An older engine would not understand.
                self._owner.connect(handle.ticket)
            return self._pull(handle, pack_tokens(ids), left_s, wanted)

        return self._with_retries(attempt)

    def pull(self, handle: str, token_ids: Any = None) -> Sample:
        """Pull by the `kv_transfer_params.handle` of a request that the caller sent itself."""
        parsed = Handle.decode(handle)
        tokens = parsed.tokens if token_ids is None else pack_tokens(_check_token_ids(token_ids))
        try:
            return self._pull(parsed, tokens, self._timeout_s)
        except RetryableError as error:
            if self._url is None:
                raise CaptureError(str(error)) from None
            logger.warning("fetching a sample again: %s", error)
        # It may have been of another adapter than the client's.
        wanted = parsed.source if parsed.source.model_digest else None
        return self._fetch(unpack_tokens(tokens), wanted)

    def release(self, handle: str) -> None:
        """Free a handle's offer without pulling it."""
        self._get_puller().release(Handle.decode(handle))

    def info(self) -> ModelInfo:
        if self._info is None:
            listing = self._with_retries(lambda left_s: self._call("/v1/models", None, left_s))
            self._info = _choose_model(listing, self._model)
        return self._info

    def post(self, path: str, body: Mapping[str, Any]) -> dict[str, Any]:
        """Any JSON route of the model, such as /tokenize, with the retries of `fetch`."""
        named = {"model": self.info().model, **body}
        return self._with_retries(lambda left_s: self._call(path, named, left_s))

    def expect(self, source: Source) -> None:
        """Accept samples only from this source. Otherwise the first sample decides."""
        with self._lock:
            self._check_source(source)
            self.source = source

    def close(self) -> None:
        """Samples stay valid. Calls in progress fail."""
        self._closed.set()
        if self._puller is not None:
            self._puller.close()
        self._owner.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(("_lock", "_closed", "_puller", "_owner"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._reset_process_state()

    def _reset_process_state(self) -> None:
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._puller: Puller | None = None
        self._owner = Owner(self._secret)
        weakref.finalize(self, self._owner.close).atexit = False
        _clients.add(self)

    def _get_puller(self) -> Puller:
        with self._lock:
            self._check_open()
            if self._puller is None:
                self._puller = Puller(self._secret, self._transport, self._trusted_network)
                weakref.finalize(self, _close_later, self._puller).atexit = False
            return self._puller

    def _call(self, path: str, body: object, left_s: float) -> dict[str, Any]:
        """POST `body`, or GET if it is None. The type of an error says whether a retry can help."""
        if (url := self._url) is None:
            raise UsageError("this client has no URL, so it can only pull")
        try:
            # Only connecting must be quick: a busy engine makes the request wait.
            timeouts = {"timeout_s": left_s, "connect_timeout_s": _CONNECT_TIMEOUT_S}
            status, data = request_blocking(url + path, body, key=self._api_key, **timeouts)
        except NoResponse as error:
            raise RetryableError(f"{url} gave no answer: {error}") from None
        if status == 200:
            with suppress(ValueError):
                return msgspec.json.decode(data, type=dict[str, Any])
            raise ConfigError(f"{url} is not a router or engine: {path} gave no JSON object")
        if status in _BAD_INPUT:
            raise BadSample(_error_message(data))
        kind = RetryableError if status >= 500 or status in _RETRYABLE else ConfigError
        raise kind(f"{url} answered {path} with {status}: {_error_message(data)}")

    def _pull(
        self, handle: Handle, tokens: bytes, left_s: float, wanted: Source | None = None
    ) -> Sample:
        try:
            self._check_source(handle.source)
            _check_same(handle.source, wanted, "the handle")
            sample = self._get_puller().pull(handle, tokens, min(left_s, arguments.PULL_TIMEOUT_S))
        except (CaptureError, RetryableError):
            with Canceller(self._secret) as canceller:  # Ours may have been closed meanwhile.
                canceller.cancel(handle.ticket)
            raise
        self.expect(handle.source)  # Only now, since the pull is what proves it.
        return sample

    def _check_source(self, source: Source) -> None:
        if not source.model_digest:
            raise RetryableError(
                "the engine's weights were updated, and it has no weights_id for them"
            )
        _check_same(source, self.source, "earlier samples")

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise CaptureError("the client was closed")

    def _with_retries(self, attempt: Callable[[float], T]) -> T:
        deadline_s, backoff_s = time.monotonic() + self._timeout_s, _FIRST_BACKOFF_S
        while True:
            self._check_open()
            try:
                return attempt(max(deadline_s - time.monotonic(), _MIN_ATTEMPT_S))
            except RetryableError as error:
                if time.monotonic() + backoff_s >= deadline_s:
                    raise CaptureError(f"gave up after {self._timeout_s:g} s: {error}") from None
                logger.warning("retrying: %s", error)
            self._closed.wait(backoff_s)
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)


def _check_same(source: Source, wanted: Source | None, whose: str) -> None:
    for name in Source.__struct_fields__ if wanted else ():
        if (new := getattr(source, name)) != (old := getattr(wanted, name)):
            raise CaptureError(f"an engine's {name} is {new}, and {whose} had {old}")


def _check_token_ids(token_ids: Any) -> list[int]:
    try:
        ids = np.asarray(token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids)
    except ValueError:
        raise BadSample("token ids must be one flat sequence") from None
    if not ids.size:
        raise BadSample("the sample has no tokens")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise BadSample(f"token ids must be one sequence of integers, not {token_ids!r:.80}")
    if len(wrong := ids[(ids < 0) | (ids >= 1 << 31)]):
        raise BadSample(f"token id {wrong[0]} is out of range")
    return list(ids.tolist())


def _error_message(data: bytes) -> str:
    text = data[:_QUOTED_CHARS].decode(errors="replace")
    with suppress(ValueError, TypeError, KeyError):
        text = str(msgspec.json.decode(data)["error"]["message"])[:_QUOTED_CHARS]
    return text if text.isprintable() else ascii(text)[1:-1]


def _handle_in(reply: dict[str, Any]) -> Handle:
    params = reply.get("kv_transfer_params") or {}
    if "handle" in params:
        return Handle.decode(params["handle"])
    if "error" in params:
        raise ConfigError(str(params["error"]))
    if any(choice.get("finish_reason") == "abort" for choice in reply.get("choices", ())):
        raise RetryableError("the engine aborted the request")
    raise ConfigError("this engine captures no hidden states: start one by `kvferry up --capture`")


def _choose_model(listing: dict[str, Any], wanted: str | None) -> ModelInfo:
    models = listing.get("data", ())
    bases = [model for model in models if not model.get("parent")]  # The others are adapters.
    matching = bases if wanted is None else [model for model in models if model["id"] == wanted]
    # One model may be served under several names.
    if len({model.get("root") for model in matching}) != 1:
        problem = "name the model" if matching else f"there is no model {wanted!r}"
        raise ConfigError(f"{problem}: the server has {[model['id'] for model in models]}")
    model = matching[0]
    # An adapter has no length, and its parent need not be a name that is served.
    parents = [one for one in bases if one["id"] == model.get("parent")] or bases
    length = model.get("max_model_len") or parents[0]["max_model_len"]
    # vLLM wants room for one token of output.
    return ModelInfo(model["id"], model.get("root") or model["id"], length - 1)


def _close_later(puller: Puller) -> None:
    """The garbage collector may run on one of the threads that closing waits for."""
    if puller.pid == os.getpid():
        threading.Thread(target=puller.close, daemon=True).start()


def _after_fork() -> None:
    for client in list(_clients):
        client._owner.on_forked()
        client._reset_process_state()


_clients: "weakref.WeakSet[HiddenStateClient]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_after_fork)
