"""Patches of the API server: its middleware, detokenizers, adapters and stored responses."""

import functools
import threading
import time
from collections.abc import Callable
from os.path import realpath
from typing import Any

from vllm import envs
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from kvferry.engines.vllm.patches.base import output_in
from kvferry.engines.vllm.patches.config import config_with_ours
from kvferry.protocol.journal import CheckedOutput


@functools.cache
def add_middleware(path: str) -> None:
    """Give `--middleware` to a server with our connector, so that nobody has to know of it.

    The Rust frontend would refuse to start with it, and so keeps no journals.
    """
    parse = EngineArgs.from_cli_args.__func__

    @functools.wraps(parse)
    def parse_and_add(cls: type, args: Any) -> Any:
        arguments = parse(cls, args)
        lacks_it = path not in getattr(args, "middleware", [path])
        if lacks_it and not envs.VLLM_USE_RUST_FRONTEND and config_with_ours(arguments):
            args.middleware = [path, *args.middleware]  # The first is the closest to vLLM's routes.
        return arguments

    EngineArgs.from_cli_args = classmethod(parse_and_add)


def restore_output_in_detokenizers(engine: Any) -> None:
    """Let a resumed request's text go on, with any half character or half stop string it has."""
    processor = engine.output_processor
    add = processor.add_request

    def add_and_restore(request: Any, *args: Any, **kwargs: Any) -> None:
        add(request, *args, **kwargs)
        if isinstance(output := output_in(request.sampling_params), CheckedOutput):
            state = processor.request_states[request.request_id]
            state.detokenizer.update(list(output), False)
            state.detokenizer.get_next_output_text(False, True)
            state.sent_tokens_offset = len(output)

    processor.add_request = add_and_restore


def response_server(state: Any) -> Any:
    """What serves /v1/responses, if it stores them."""
    serving = getattr(state, "openai_serving_responses", None)
    return serving if serving is not None and envs.VLLM_ENABLE_RESPONSES_API_STORE else None


def can_share_responses(serving: Any) -> bool:
    names = ("response_store", "msg_store", "event_store", "background_tasks")
    return all(isinstance(getattr(serving, name, None), dict) for name in names)


def resolves_adapters(state: Any) -> bool:
    """Whether a request may name an adapter that is not loaded yet."""
    resolvers = getattr(getattr(state, "openai_serving_models", None), "lora_resolvers", ())
    is_allowed = resolvers and envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING
    return bool(is_allowed and state.engine_client.vllm_config.lora_config)


async def load_adapter(models: Any, name: str, path: str) -> None:
    """Under a new number, so that requests which run with the name's earlier weights keep them.

    Those that cannot are aborted, with no await in between, so none of their output mixes the two.
    """
    from vllm.lora.request import LoRARequest

    request = LoRARequest(lora_name=name, lora_int_id=models.lora_id_counter.inc(1), lora_path=path)
    await (engine := models.engine_client).add_lora(request)
    models.lora_requests[name] = request
    # With no spare room the old weights may be evicted, and then be read again from the new files.
    if (config := engine.vllm_config.lora_config).max_cpu_loras <= config.max_loras:
        states = engine.output_processor.request_states
        paths = {id: one.lora_request.path for id, one in states.items() if one.lora_name == name}
        overwritten = {one for one in set(paths.values()) if realpath(one) == realpath(path)}
        await engine.abort([id for id in paths if paths[id] in overwritten], internal=True)


def count_api_servers(config: VllmConfig) -> int:
    return int(config.parallel_config._api_process_count)


def replace_response_stores(
    serving: Any, responses: dict[str, Any], messages: dict[str, Any]
) -> None:
    """Before the server's first request."""
    serving.response_store, serving.msg_store = responses, messages


def count_background_responses(serving: Any) -> tuple[int, int]:
    """Those that run, and those whose events are kept."""
    return len(serving.background_tasks), len(serving.event_store)


def delay_server_exit(
    engine: Any, on_signal: Callable[[], None], wait: Callable[[float], None]
) -> None:
    """After SIGTERM, serve HTTP until `wait` returns. It is given the end of --shutdown-timeout."""
    shutdown = engine.shutdown

    def shut_down_and_wait(timeout: float | None = None) -> None:
        # vLLM's handler calls it on another thread. Any other call would block the event loop.
        if not timeout or threading.current_thread() is threading.main_thread():
            shutdown(timeout)
            return
        deadline_s = time.monotonic() + timeout
        envs.VLLM_KEEP_ALIVE_ON_ENGINE_DEATH = True  # Or its watchdog would end the server.
        on_signal()
        shutdown(timeout)
        wait(deadline_s)

    engine.shutdown = shut_down_and_wait
