"""`kvferry router` before two real engines, beside one plain engine that says what is right."""

import json
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

import anthropic
import httpx
import openai

from kvferry.engines.vllm import FORCING_PROCESSOR
from kvferry.router import admin
from tests.launch.command import Command
from tests.router.replies import comparable, differences
from tests.support.engine import Engine
from tests.support.handoffs import connector

SECRET = {"KVFERRY_SECRET": "the router's tests' own secret value"}
ON_DEMAND = "on-demand"  # An adapter that the engines load when a request names it.
PULLED = "vllm:prompt_tokens_by_source_total"
EXTERNAL = {"source": "external_kv_transfer"}
# For tests that count pulled tokens. Otherwise measured speeds decide whether a warm prompt moves.
ALWAYS_HAND_OFF = "--no-local-prefill"

# The tools are in the prompt, so a prefill request that lost them would offer the wrong cache.
_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
)
_FLAGS = (
    *("--served-model-name", "tiny", "--enable-prompt-tokens-details", "--enable-scale-out"),
    *("--logits-processors", FORCING_PROCESSOR),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"),
    *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
    # By default it is a hash of the engine's settings, and having a connector is one of them.
    *("--fingerprint-mode", "custom", "--fingerprint-value", "tiny"),
    # A model of random weights would else write spaces until its tokens run out.
    *("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'),
)
_ENV = SECRET | {
    "VLLM_ENABLE_RESPONSES_API_STORE": "1",
    "VLLM_SERVER_DEV_MODE": "1",  # So that there are administrative routes to keep from clients.
    # Force a tool by its schema alone, as most parsers do. One token is then a broken call.
    "VLLM_ENFORCE_STRICT_TOOL_CALLING": "0",
}


class Clients:
    """The official clients, and plain HTTP for what they cannot ask."""

    def __init__(self, url, stack):
        options = {"api_key": "none", "max_retries": 0, "timeout": 60}
        self.url = url
        self.openai = stack.enter_context(openai.OpenAI(base_url=f"{url}/v1", **options))
        self.anthropic = stack.enter_context(anthropic.Anthropic(base_url=url, **options))
        self.http = stack.enter_context(httpx.Client(base_url=url, timeout=60))


@dataclass
class Fleet:
    prefill: Engine
    decode: Engine
    plain: Engine
    start_another: Callable[[], Engine]
    routed: Clients
    direct: Clients

    @property
    def pulled_tokens(self):
        return self.decode.metric(PULLED, **EXTERNAL)

    def compare(self, ask: Callable[[Clients], object], pulled: int | Callable[[object], int]):
        """`ask` must give what one engine gives, and pull this many tokens. Returns the reply."""
        before, retries = self.pulled_tokens, self._retries()
        with ThreadPoolExecutor(2) as pool:
            routed, direct = pool.map(lambda to: comparable(ask(to)), (self.routed, self.direct))
        found = list(differences(routed, direct))
        assert not found, "\n".join(["the router != one engine", *found])
        tokens = pulled(routed) if callable(pulled) else pulled
        self.decode.wait_metric(PULLED, before + tokens, timeout_s=2, **EXTERNAL)
        self.prefill.wait_metric("kvferry_held_blocks", 0, timeout_s=2)
        assert self._retries() == retries, "an attempt failed, and the router tried another"
        return routed

    def _retries(self):
        return self.routed.http.get("/status").json()["retries"]


def drain(router_url, engine, draining=True, url=None):
    body, key = {"url": url or engine.url, "draining": draining}, SECRET["KVFERRY_SECRET"]
    httpx.post(router_url + admin.PATH, json=body, headers={"x-api-key": key}).raise_for_status()


@contextmanager
def router_before(prefill_url, decode_url, folder, *flags):
    """Yields the router's command once it has found both engines ready."""
    words = ["router", "--prefill", prefill_url, "--decode", decode_url, "--port", "0", *flags]
    folder.mkdir(exist_ok=True)
    with Command(words, folder, env=SECRET) as router:
        router.url = router.wait_for(r"serving at (\S+)/v1")[1]
        router.wait_for(r"(?s)is ready.*is ready", timeout_s=180)
        yield router


@contextmanager
def running_fleet(engines, models, folder):
    model = _with_thinking(models.llama(), folder / "model")
    flags = (*_FLAGS, "--enable-lora", "--lora-modules", f"tuned={models.lora()}")
    kv, env = connector(host="127.0.0.1"), _ENV | _resolving(models.lora(1), model, folder)
    with ExitStack() as stack:
        started = [engines.start(model, *flags, kv=one, env=env) for one in (kv, kv, None)]
        for engine in started:
            stack.callback(engine.kill)
        prefill, decode, plain = (engine.wait_ready() for engine in started)
        router = stack.enter_context(
            router_before(prefill.url, decode.url, folder, ALWAYS_HAND_OFF)
        )
        another = partial(engines.start, model, *flags, kv=kv, env=env)
        clients = Clients(router.url, stack), Clients(plain.url, stack)
        yield Fleet(prefill, decode, plain, another, *clients)


def _resolving(adapter, model, folder):
    """The variables with which vLLM finds this adapter by its name."""
    shutil.copytree(adapter, folder / "adapters" / ON_DEMAND)
    path = folder / "adapters" / ON_DEMAND / "adapter_config.json"
    base = {"base_model_name_or_path": str(model)}
    path.write_text(json.dumps(json.loads(path.read_text()) | base))
    place = str(folder / "adapters")
    return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_LORA_RESOLVER_CACHE_DIR": place}


def _with_thinking(model, folder):
    """The same model, with two of its spare tokens renamed to those a reasoning parser needs."""
    shutil.copytree(model, folder)
    marks = {"<repo_name>": "<think>", "<reponame>": "</think>"}
    for path in folder.glob("*token*.json"):
        text = path.read_text()
        for spare, mark in marks.items():
            text = text.replace(spare, mark)
        path.write_text(text)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": _TEMPLATE}))
    return folder
