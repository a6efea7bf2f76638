"""Metrics, the request log, the figures of /status, and trace headers."""

import asyncio
import json

import pytest

from tests.router.stubs import (
    COMPLETIONS,
    QUICK_PROBES,
    TOKEN,
    answer,
    hang,
    stream,
    until,
    wait_for,
)


def pulls(ok, checksum, seconds):
    return (
        f'kvferry_pulls_total{{engine="0",model_name="a}} b",outcome="ok"}} {ok}\n'
        f'kvferry_pulls_total{{engine="0",model_name="a}} b",outcome="checksum"}} {checksum}\n'
        f'kvferry_pull_seconds_sum{{engine="0"}} {seconds}\n'
        'vllm:kv_cache_usage_perc{engine="0"} 0.25\n'
    )


async def test_requests_retries_and_the_time_to_first_token_are_counted(rig):
    await rig.start(prefill=2)
    rig.prefill.script.append(answer(500, {}))
    await rig.ask(stream=True)
    await rig.ask(prompt_logprobs=1)
    await until(lambda: not rig.router._telemetry.in_flight)
    seen = await rig.metrics()
    assert seen["requests_total", COMPLETIONS, "200"] == 2 and seen["retries_total",] == 1
    assert seen["handoffs_total", "skipped", "needs_one_engine"] == 1
    assert seen["engines", "prefill", "ready"] == 2
    total, *phases = (seen[f"{name}_seconds_sum",] for name in ("first_token", "prefill", "decode"))
    assert min(phases) > 0 and sum(phases) < total
    (fault,) = (await rig.get("/status"))[1]["faults"]
    assert fault["engine"] == rig.prefill.url and "500" in fault["text"]


async def test_pulls_are_taken_from_the_engines_also_across_a_restart(rig):
    await rig.start(probing=QUICK_PROBES)
    counted = rig.router._telemetry._pulls
    rig.decode.metrics = pulls(ok=4, checksum=1, seconds=0.02)
    await until(lambda: counted["ok"] == 4)
    rig.decode.metrics = pulls(ok=1, checksum=0, seconds=0.005)
    await until(lambda: counted["ok"] == 5)
    seen, (_, status) = await rig.metrics(), await rig.get("/status")
    assert (seen["handoffs_total", "ok", ""], seen["handoffs_total", "failed", "checksum"]) == (
        5,
        1,
    )
    assert seen["handoff_seconds_sum",] == pytest.approx(0.025)
    assert status["pulls"] == {"ok": 5, "checksum": 1} and status["first_token_ms"]["handoff"] == 5
    assert status["engines"][1]["cache_usage"] == 0.25 and "checksum" in status["faults"][0]["text"]


async def test_prefix_reuse_is_summed_over_engines_of_both_roles_and_across_a_restart(rig):
    def reuse(computed, fetched, predicted, **fetches):
        return (
            f'kvferry_prefill_tokens_total{{source="computed"}} {computed}\n'
            f'kvferry_prefill_tokens_total{{source="fetched"}} {fetched}\n'
            f"kvferry_predicted_tokens_total {predicted}\n"
            f"vllm:prompt_tokens_total {computed + fetched}\n"
        ) + "".join(f'kvferry_fetches_total{{outcome="{k}"}} {n}\n' for k, n in fetches.items())

    await rig.start(probing=QUICK_PROBES)
    counted = rig.router._telemetry._fetches
    rig.prefill.metrics = reuse(1000, 400, 300, ok=2, miss=1, busy=1)
    rig.decode.metrics = reuse(50, 600, 500, ok=3, timeout=1)
    await until(lambda: counted["ok"] == 5)
    rig.decode.metrics = reuse(5, 60, 50, ok=1)
    await until(lambda: counted["ok"] == 6)
    seen, (_, status) = await rig.metrics(), await rig.get("/status")
    assert status["prefill_tokens"] == {"computed": 1055, "fetched": 1060}
    assert status["fetches"] == {"ok": 6, "miss": 1, "busy": 1, "timeout": 1}
    assert status["predicted_tokens"] == seen["predicted_tokens_total",] == 850
    for name in ("prefill_tokens", "fetches"):
        assert {label: seen[f"{name}_total", label] for label in status[name]} == status[name]
    (fault,) = status["faults"]
    assert fault["engine"] == rig.decode.url and "fetches, which failed as timeout" in fault["text"]


async def test_each_request_is_one_line_of_json_and_its_headers_reach_prefill_and_decode(rig, log):
    await rig.start()
    model, trace = 'a"\n\x1b[2J\u2028', {"traceparent": "00-a-b-01", "baggage": "k=v", "b3": "0"}
    body, headers = {"model": model, "prompt": "private", "stream": True}, {"Cookie": "c"} | trace
    async with rig.http.post(COMPLETIONS, json=body, headers=headers) as response:
        await response.read()
    await until(lambda: log)
    await rig.http.post(COMPLETIONS, data=b"{")
    lines = [record.getMessage() for record in log]
    assert all(line.isascii() and line.isprintable() and "private" not in line for line in lines)
    served, refused = map(json.loads, lines)
    assert (served["model"], served["status"], served["decode"]) == (model, 200, rig.decode.url)
    assert rig.prefill.tickets == [f"ticket-{served['handoff']}"] and "error" not in served
    assert served["traceparent"] == "00-a-b-01" and served["first_token_ms"] <= served["total_ms"]
    assert (refused["status"], refused["error"]) == (400, "invalid_json")
    for (sent,) in (rig.prefill.headers, rig.decode.headers):
        assert {name: sent[name] for name in trace} == trace and "Cookie" not in sent


async def test_the_metrics_to_scale_on_are_by_model_and_role(rig):
    await rig.start(probing=QUICK_PROBES)
    values = {"kv_cache_usage_perc": 0.25, "prompt_tokens_total": 70, "generation_tokens_total": 9}
    rig.decode.metrics = "".join(f"vllm:{name} {value}\n" for name, value in values.items())
    await until(lambda: rig.pool.engines[1].info.metrics.output_tokens)
    rig.decode.script.append(stream(TOKEN, wait_for(go_on := asyncio.Event()), TOKEN, hang))
    async with rig.http.post(COMPLETIONS, json={"model": "stub", "stream": True}) as reply:
        await reply.content.readexactly(len(TOKEN))
        go_on.set()
        await reply.content.readexactly(len(TOKEN))
    await rig.ask(model="a client's own name", stream=True)
    seen, labels = await rig.metrics(), ("stub", "decode")
    names = "prompt_tokens_total output_tokens_total cache_usage queue_depth"
    names += " ttft_seconds_count itl_seconds_count queue_wait_seconds_count"
    assert [seen[name, *labels] for name in names.split()] == [70, 9, 0.25, 0, 1, 1, 1]
    assert {key[1] for key in seen if key[0] == "ttft_seconds_count"} == {"stub", ""}
