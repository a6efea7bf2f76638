"""Makes /v1/messages tell a router what SGLang's other APIs do, so that it can retry."""

import re
from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.entrypoints.anthropic import serving

from kvferry.engines.sglang import BACKEND_NAME

Call = Callable[..., Any]

_HANDOFF_FAILED = re.compile(r"((?:Decode|Prefill) \w+ failed).*?(kvferry [a-z_]+:)", re.DOTALL)
_INCOMPLETE_CALL = "incomplete_tool_call"


def _is_ours() -> bool:
    return bool(context.get_disagg().disaggregation_transfer_backend == BACKEND_NAME)


def _init(original: Call, *args: Any, **options: Any) -> None:
    """SGLang would call an aborted answer a finished turn. vLLM gives it no stop reason."""
    if _is_ours():
        serving.STOP_REASON_MAP["abort"] = None
    original(*args, **options)


def _scrub_error_message(original: Call, message: str, status_code: int) -> Any:
    """SGLang hides the cause of any 5xx. A handoff's error code is no secret, unlike its detail."""
    if found := _HANDOFF_FAILED.search(message):
        return f"{found[1]}: {found[2]} see the engine's log"
    return original(message, status_code)


def _convert_error(original: Call, handler: Any, response: Any) -> Any:
    """A parser may say this of prefill's one token, although the handoff has succeeded."""
    if _is_ours() and f'"type":"{_INCOMPLETE_CALL}"'.encode() in getattr(response, "body", b""):
        return handler._error_response(500, "api_error", _INCOMPLETE_CALL)
    return original(handler, response)


HOOKS: dict[str, Call] = {
    f"{serving.__name__}.AnthropicServing.__init__": _init,
    f"{serving.__name__}.AnthropicServing._convert_openai_error_response": _convert_error,
    f"{serving.__name__}._scrub_error_message": _scrub_error_message,
}
