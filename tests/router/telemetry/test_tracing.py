"""The router's own spans, as an OTLP receiver gets them."""

import asyncio
import json
import signal
import socket
import subprocess
import sys

import aiohttp
import pytest

from kvferry.errors import ConfigError
from kvferry.router import Pool, Router, Settings, Tenant
from kvferry.router.backends.vllm import migration
from tests.launch.command import Command
from tests.router.request.journal.test_moves import JournalRig, failed_moves
from tests.router.sglang_stubs import FAILED, error
from tests.router.stubs import COMPLETIONS, END, TOKEN, answer, hang, stream, until
from tests.support.otlp import QUICK_EXPORTS, traceparent

PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"


@pytest.fixture
def traced(collector, monkeypatch):
    """The settings of a router in this process, which leaves gRPC to those in their own."""
    for name, value in (QUICK_EXPORTS | {PROTOCOL: "http/protobuf"}).items():
        monkeypatch.setenv(name, value)
    return {"otlp_traces_endpoint": collector.http_url}


def tree(collector, *arguments, **options):
    return asyncio.to_thread(collector.tree, *arguments, **options)


async def test_a_retry_is_in_the_clients_trace_and_no_span_has_a_prompt_or_a_key(
    rig, log, collector, traced, trace_id
):
    await rig.start(decode=2, tenants=(Tenant("blue", key="private-key"),), **traced)
    for stub in rig.decodes:
        stub.script = rig.decode.script
    rig.decode.script.append(answer(500, {"message": "cannot take a private prompt"}))
    headers = traceparent(trace_id) | {"tracestate": "a=b", "x-api-key": "private-key"}
    assert (await rig.ask(headers=headers, prompt="private prompt", model="stub"))[0] == 200
    root = await tree(collector, trace_id)
    assert root.outline() == (
        "POST /v1/completions\n"
        "  attempt !ErrorReply\n    queue\n    prefill\n    decode !ErrorReply\n"
        "  retry\n    queue\n    prefill\n    decode\n"
    )
    assert root.service == "kvferry-router" and "private" not in collector.file.read_text()
    wanted = {"kvferry.tenant": "blue", "gen_ai.request.model": "stub"}
    wanted |= {"gen_ai.operation.name": "text_completion", "http.response.status_code": 200}
    assert wanted.items() <= root.attributes.items()
    sent = {
        one["traceparent"]: stub for stub in (rig.prefill, *rig.decodes) for one in stub.headers
    }
    for span in root.all("prefill") + root.all("decode"):
        stub = sent[f"00-{trace_id}-{span.id}-01"]
        assert span.attributes["server.port"] == stub.address[1]
        assert stub.headers[0]["tracestate"] == "a=b"
    assert json.loads(log[0].getMessage())["trace_id"] == trace_id


async def test_what_the_client_does_not_sample_nobody_does(rig, log, collector, traced, trace_id):
    await rig.start(**traced)
    await rig.ask(headers=traceparent(trace_id, sampled=False))
    for stub in (rig.prefill, rig.decode):
        _, sent_id, _, flags = stub.headers[0]["traceparent"].split("-")
        assert (sent_id, flags) == (trace_id, "00")
    await rig.ask(headers={"traceparent": "00-a-b-01", "tracestate": "a=b"})
    assert "tracestate" not in rig.decode.headers[1]
    unsampled, malformed = (json.loads(one.getMessage()) for one in log)
    assert (await tree(collector, malformed["trace_id"], parent="")).all("decode")
    assert "trace_id" not in unsampled and not collector.spans(trace_id)


async def test_a_malformed_trace_header_is_not_logged(rig, traced, trace_id, caplog):
    await rig.start(api_key="key", **traced)
    headers = traceparent(trace_id) | {"tracestate": '{"total_ms": 1}'}
    assert (await rig.ask(headers=headers))[0] == 401
    assert not [one for one in caplog.records if one.name.startswith("opentelemetry")]


async def test_a_hang_up_ends_every_span_and_is_no_error(rig, collector, traced, trace_id):
    await rig.start(**traced)
    rig.decode.script.append(stream(TOKEN, hang))
    body, headers = {"prompt": "a", "stream": True}, traceparent(trace_id)
    async with rig.http.post(COMPLETIONS, json=body, headers=headers) as reply:
        await reply.content.readexactly(len(TOKEN))
    root = await tree(collector, trace_id)
    assert not any(span.has_failed for span in root.all())
    assert root.attributes["kvferry.error"] == "client_gone"
    assert root.all("decode")[0].attributes["kvferry.cancelled"]


async def test_a_move_that_fails_is_no_failure_of_its_request(log, collector, traced, monkeypatch):
    monkeypatch.setattr(migration, "BACK_OFF_S", 0.01)
    async with JournalRig() as rig:
        await rig.start(**traced)
        rig.target.spelling = "{}!"
        task = await rig.begin()
        rig.drain()
        await asyncio.wait_for(failed_moves(rig), 10)
        rig.target.spelling = rig.source.spelling
        await task
        await until(lambda: log)
    root = await tree(collector, json.loads(log[0].getMessage())["trace_id"], parent="")
    (attempt,) = root.children
    _, source, failed, *_, moved = attempt.children
    assert failed.outline() == "move !Diverged\n  decode !Diverged\n"
    assert moved.outline() == "move\n  decode\n"
    assert source.attributes["kvferry.cancelled"] and not (attempt.has_failed or root.has_failed)


async def test_each_of_sglangs_choices_has_its_attempts(sglang, collector, traced, trace_id):
    await sglang.start(**traced)
    sglang.decode.script.append(answer(500, error(500, FAILED)))
    assert (await sglang.ask(headers=traceparent(trace_id), prompt="abc", n=2))[0] == 200
    root = await tree(collector, trace_id)
    failed, _ = root.all("attempt")
    assert failed.has_failed and failed.attributes["kvferry.transfer.outcome"] == "checksum"
    assert len(root.all("retry")) == 1 and len(root.all("decode")) == 3
    assert failed.end_ns <= root.all("backoff")[0].start_ns <= root.all("retry")[0].start_ns
    assert root.attributes["gen_ai.usage.output_tokens"] == 32


@pytest.mark.parametrize(
    ("is_frozen", "protocol"),
    [
        (False, "grpc"),
        pytest.param(True, "grpc", marks=pytest.mark.long),
        pytest.param(True, "http/protobuf", marks=pytest.mark.long),
    ],
)
async def test_workers_export_as_they_stop_and_wait_for_no_frozen_collector(
    rig, collector, tmp_path, trace_id, is_frozen, protocol
):
    prefill, decode = await rig.add_stub(), await rig.add_stub()
    decode.behave = stream(TOKEN, END)
    frozen = rig.enter_context(socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{frozen.getsockname()[1]}" if is_frozen else collector.grpc_url
    words = ["router", "--prefill", prefill.url, "--decode", decode.url, "--port", 0]
    words += ["--workers", 2, "--otlp-traces-endpoint", url]
    env = {PROTOCOL: protocol, "OTEL_SERVICE_NAME": "ours", "OTEL_EXPORTER_OTLP_TIMEOUT": "600"}
    env["OTEL_BSP_SCHEDULE_DELAY"] = "20" if is_frozen else "600000"
    router = rig.enter_context(Command(words, tmp_path, env))
    served = (await asyncio.to_thread(router.wait_for, r"serving at (\S+)/v1"))[1]
    await until(lambda: router.output.count("is ready") == 2)
    rig.http = await rig.enter_async_context(aiohttp.ClientSession(served))
    assert await rig.ask(headers=traceparent(trace_id), stream=True) == (200, TOKEN + END)
    router.process.send_signal(signal.SIGTERM)
    assert await asyncio.to_thread(router.wait_exit, 20) == 0
    assert trace_id in router.output and "Traceback" not in router.output
    if is_frozen:
        assert "has not taken the last spans" in router.output
    else:
        assert [span.service for span in collector.tree(trace_id).all()] == ["ours"] * 5


@pytest.mark.parametrize(
    ("endpoint", "protocol", "words"),
    [
        ("", "grpc", "must be like http://collector:4317"),
        ("localhost:port", "grpc", "must be like"),
        ("localhost:4318", "http/protobuf", "must be like http://collector:4318/v1/traces"),
        ("http://localhost:4318", "http/json", f"{PROTOCOL} must be grpc or http/protobuf"),
    ],
)
def test_a_bad_endpoint_or_protocol_is_named(monkeypatch, endpoint, protocol, words):
    monkeypatch.setenv(PROTOCOL, protocol)
    with pytest.raises(ConfigError, match=words):
        Router(Pool([]), print, Settings(otlp_traces_endpoint=endpoint))


def test_the_router_takes_the_protocol_that_the_engines_take(monkeypatch):
    monkeypatch.delenv(PROTOCOL, raising=False)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")  # Which engines ignore.
    with pytest.raises(ConfigError, match="must be like http://collector:4317"):
        Router(Pool([]), print, Settings(otlp_traces_endpoint="ftp://localhost:4317"))


def test_the_sdk_is_imported_only_on_demand_and_its_lack_is_named():
    code = """
import sys
from kvferry.router import Pool, Router, Settings
Router(Pool([]), print)
assert not [name for name in sys.modules if name.startswith(("opentelemetry", "grpc"))]
sys.modules["opentelemetry.sdk"] = None
Router(Pool([]), print, Settings(otlp_traces_endpoint="localhost:1"))
"""
    said = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "ConfigError: --otlp-traces-endpoint needs OpenTelemetry: pip install" in said
