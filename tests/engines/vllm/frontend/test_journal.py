"""The API server's side of a journal, on outputs and paths that a test engine does not have."""

from types import SimpleNamespace

import httpx
import pytest
from fastapi import FastAPI
from vllm.lora.request import LoRARequest
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from kvferry.engines.vllm.frontend.channel import JournalChannel
from kvferry.engines.vllm.frontend.journal import RequestJournal
from kvferry.engines.vllm.frontend.middleware import Middleware
from kvferry.errors import UsageError
from kvferry.protocol import journal
from kvferry.protocol.adapters import versioned_path
from kvferry.protocol.messages import AdapterOrder


@pytest.mark.parametrize(
    ("root", "path"), [("", ""), ("/v", "/v"), ("/", ""), ("/kv", ""), ("/kvferry", "")]
)
async def test_a_server_says_that_it_keeps_journals_under_any_root_path(root, path):
    (app := FastAPI()).add_middleware(Middleware)
    transport = httpx.ASGITransport(app, root_path=root)
    async with httpx.AsyncClient(transport=transport) as client:
        reply = await client.get(f"http://engine{path}{journal.INFO_PATH}")
    assert reply.json()["journal"] == journal.VERSION


async def test_a_journal_that_would_lack_a_token_breaks_off():
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def generate(*_):
        failed = CompletionOutput(0, "", [], None, None, finish_reason="error")
        first, second = (CompletionOutput(1, "", [token], None, None) for token in (5, 6))
        for samples in ([failed, first], [second]):
            yield RequestOutput("id", None, [1], None, samples, finished=False)

    config = SimpleNamespace(model_config=SimpleNamespace(is_encoder_decoder=False))
    request = RequestJournal(channel := JournalChannel(None, send, 0), generate, config)
    async for _ in request.generate({"prompt_token_ids": [1]}, SamplingParams(n=2), "id"):
        await channel.say_ready()  # Anything that it sends brings the entries along.
    assert b"".join(sent).startswith(journal.FAILED)


async def test_a_resumed_batch_has_its_first_cached_count_whichever_prompt_is_replayed_first():
    async def received(_part):
        ended = [journal.Delta(0, "", [5], finish_reason="length")]
        return [journal.Entry(0, ended, 0, 0), journal.Entry(1, ended, 128, 0)], False

    config = SimpleNamespace(model_config=SimpleNamespace(is_encoder_decoder=False))
    request = RequestJournal(SimpleNamespace(received=received), None, config)
    params = SamplingParams(output_kind=RequestOutputKind.DELTA)
    streams = [request.generate({"prompt_token_ids": [1]}, params, "id") for _ in range(2)]
    assert [one.num_cached_tokens for stream in streams[::-1] async for one in stream] == [0, 0]


@pytest.mark.parametrize("is_move", [True, False])
@pytest.mark.parametrize("version", [4, 6])
async def test_a_journal_of_other_weights_is_refused_before_anything_runs(version, is_move):
    async def received(_part):
        return [journal.Entry(0, [journal.Delta(0, "", [5])], 0, 0, adapter_version=5)], is_move

    async def say_failed(reason):
        said.append(reason)

    said, config = [], SimpleNamespace(model_config=SimpleNamespace(is_encoder_decoder=False))
    request = RequestJournal(
        SimpleNamespace(received=received, say_failed=say_failed), None, config
    )
    adapter = LoRARequest("a", 1, versioned_path(AdapterOrder(version, "base", "a", "/x")))
    outputs = request.generate(
        {"prompt_token_ids": [1]}, SamplingParams(), "id", lora_request=adapter
    )
    with pytest.raises(UsageError, match="another version"):
        await anext(outputs)
    assert said == ["adapter"]
