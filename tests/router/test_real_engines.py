"""`kvferry router` before real engines, through the `openai` client, beside one plain engine."""

import http.client
import json
import signal
from dataclasses import dataclass

import httpx
import openai
import pytest

from tests.launch.command import Command
from tests.rigs.engine import Engine
from tests.rigs.models import random_prompt
from tests.rigs.waiting import wait_until

# The client has deprecated /v1/completions, which vLLM serves.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SECRET = {"KVFERRY_SECRET": "the router's tests' own secret value"}
PULLED = "vllm:prompt_tokens_by_source_total"
EXTERNAL = {"source": "external_kv_transfer"}
# A lease that outlasts every wait below, so that only a release or a cancel can free blocks.
KV = {
    "kv_connector": "KVFerryConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"host": "127.0.0.1", "lease_s": 120},
}
TOOL = {"type": "function", "function": {"name": "sail", "parameters": {"type": "object"}}}


@dataclass
class Fleet:
    prefill: Engine
    decode: Engine
    plain: Engine
    url: str

    def client(self, url=None):
        return openai.OpenAI(base_url=f"{url or self.url}/v1", api_key="none", max_retries=0)

    def compare(self, ask, pulled_tokens):
        """`ask(client)` must give what one engine gives, and pull this many tokens on the way."""
        before = self.decode.metric(PULLED, **EXTERNAL)
        with self.client() as routed, self.client(self.plain.url) as direct:
            assert ask(routed) == ask(direct)
        self.decode.wait_metric(PULLED, before + pulled_tokens, **EXTERNAL)
        self.prefill.wait_metric("kvferry_held_blocks", 0)

    def chat_tokens(self, messages, **fields):
        return self.plain.post("/tokenize", {"messages": messages} | fields).json()["count"]


@pytest.fixture(scope="module")
def fleet(engines, models, tmp_path_factory):
    # With no prefix cache, every request's count of pulled tokens is known exactly.
    flags = ("--served-model-name", "tiny", "--no-enable-prefix-caching")
    flags += ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    started = [engines.start(models.llama(), *flags, kv=kv, env=SECRET) for kv in (KV, KV, None)]
    prefill, decode, plain = (engine.wait_ready() for engine in started)
    words = ["router", "--prefill", prefill.url, "--decode", decode.url, "--port", "0"]
    with Command(words, tmp_path_factory.mktemp("router"), env=SECRET) as router:
        url = router.wait_for(r"serving at (\S+)/v1")[1]
        router.wait_for(r"(?s)is ready.*is ready")
        yield Fleet(prefill, decode, plain, url)
    for engine in started:
        engine.kill()


def complete(client, prompt, **fields):
    fields = {"model": "tiny", "prompt": prompt, "temperature": 0, "max_tokens": 12} | fields
    return digest(client.completions.create(**fields), lambda choice: choice.text)


def chat(client, messages, **fields):
    fields = {"model": "tiny", "messages": messages, "temperature": 0} | fields
    part = "delta" if fields.get("stream") else "message"
    reply = client.chat.completions.create(**fields)
    return digest(reply, lambda choice: getattr(choice, part).content or "")


def digest(reply, text_of):
    """Each choice's text and finish reason, and the usage, whether streamed or not."""
    texts, reasons, usage = {}, {}, None
    for chunk in reply if isinstance(reply, openai.Stream) else [reply]:
        assert not getattr(chunk, "kv_transfer_params", None)
        usage = chunk.usage or usage
        for choice in chunk.choices:
            texts[choice.index] = texts.get(choice.index, "") + text_of(choice)
            reasons[choice.index] = choice.finish_reason
    assert usage.completion_tokens
    return texts, reasons, usage


@pytest.fixture(params=["whole", "streamed"])
def mode(request):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    return streamed if request.param == "streamed" else {}


def test_completion(fleet, mode):
    prompt = random_prompt(300)
    fleet.compare(lambda client: complete(client, prompt, logprobs=1, **mode), 299)


def test_chat_with_settings_that_conflict_with_one_token(fleet, mode):
    messages = [{"role": "user", "content": "Tell me about ferries. " * 30}]
    fields = dict(max_completion_tokens=12, extra_body={"min_tokens": 6}, **mode)
    fleet.compare(lambda client: chat(client, messages, **fields), fleet.chat_tokens(messages) - 1)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "sail"}}])
def test_a_required_tool(fleet, choice):
    messages = [{"role": "user", "content": "Sail to the island."}]
    fields = {"tools": [TOOL], "tool_choice": choice, "max_tokens": 12}
    tokens = fleet.chat_tokens(messages, tools=[TOOL])
    fleet.compare(lambda client: chat(client, messages, **fields), tokens - 1)


def test_each_prompt_of_a_batch_is_handed_off(fleet, mode):
    prompts = [random_prompt(20, seed=1), random_prompt(400, seed=2)]
    fleet.compare(lambda client: complete(client, prompts, **mode), 19 + 399)


def test_two_samples(fleet, mode):
    # vLLM refuses n > 1 at temperature 0. With one candidate, sampling is greedy all the same.
    fields = dict(n=2, temperature=1, extra_body={"top_k": 1}, **mode)
    fleet.compare(lambda client: complete(client, random_prompt(150, seed=3), **fields), 2 * 149)


def test_echo(fleet):
    fleet.compare(lambda client: complete(client, random_prompt(40, seed=4), echo=True), 39)


@pytest.mark.parametrize("fields", [{"echo": True, "logprobs": 1}, {"prompt_logprobs": 1}])
def test_the_prompts_logprobs_are_one_engines(fleet, fields):
    body = {"prompt": random_prompt(20, seed=5), "temperature": 0, "max_tokens": 2} | fields
    routed = httpx.post(f"{fleet.url}/v1/completions", json=body, timeout=60)
    assert routed.json()["choices"] == fleet.plain.post("/v1/completions", body).json()["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "absent"},
        {"temperature": -1},
        {"prompt": random_prompt(5000)},
        {"max_tokens": 5000},
        {"max_tokens": "many"},
        {"stream_options": {"include_usage": True}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_refusal_is_one_engines_and_holds_no_block(fleet, fields):
    body = {"prompt": random_prompt(200, seed=6), "max_tokens": 4} | fields
    routed = httpx.post(f"{fleet.url}/v1/completions", json=body, timeout=60)
    direct = fleet.plain.post("/v1/completions", body)
    assert 400 <= routed.status_code < 500
    assert (routed.status_code, routed.text) == (direct.status_code, direct.text)
    fleet.prefill.wait_metric("kvferry_held_blocks", 0)


def test_models(fleet):
    with fleet.client() as client:
        assert [model.id for model in client.models.list()] == ["tiny"]


def test_a_hang_up_in_mid_stream_stops_the_generation(fleet):
    before = fleet.decode.metric("vllm:generation_tokens_total")
    fields = {"model": "tiny", "prompt": random_prompt(50), "max_tokens": 4000, "stream": True}
    with fleet.client() as client, client.completions.create(**fields) as reply:
        next(reply)
        fleet.decode.wait_metric("vllm:num_requests_running", 1)
    fleet.decode.wait_metric("vllm:num_requests_running", 0)
    assert fleet.decode.metric("vllm:generation_tokens_total") - before < 4000


def test_a_hang_up_before_the_pull_frees_the_offer(fleet):
    body = json.dumps({"prompt": random_prompt(300, seed=7)})
    client = http.client.HTTPConnection(fleet.url.removeprefix("http://"))
    fleet.decode.send_signal(signal.SIGSTOP)
    try:
        client.request("POST", "/v1/completions", body)
        wait_until(lambda: decode_legs(fleet) == 1, "the decode leg")
        wait_until(lambda: fleet.prefill.metric("kvferry_held_blocks"), "the offer")
        client.close()
        fleet.prefill.wait_metric("kvferry_held_blocks", 0)
        assert decode_legs(fleet) == 0
    finally:
        client.close()
        fleet.decode.send_signal(signal.SIGCONT)


def decode_legs(fleet):
    return httpx.get(f"{fleet.url}/status").json()["engines"][1]["outstanding"]
