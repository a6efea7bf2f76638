"""`kvferry status`, on the same answers as the page."""

import asyncio
import io
import json
import os
import re
from contextlib import redirect_stdout

import pytest
from aiohttp import web

from kvferry.cli import main
from kvferry.cli.status import show_status
from kvferry.errors import ConfigError
from tests.router.stubs import answer
from tests.router.telemetry.page.scripted import BUSY_MINUTE, REUSE, ScriptedRouter, engine


@pytest.fixture
async def router():
    router = ScriptedRouter()
    await router.start()
    yield router
    await router.stop()


@pytest.fixture
def table(router, capsys, monkeypatch):
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    async def show(key=None):
        await asyncio.to_thread(show_status, router.url, key)
        return capsys.readouterr().out

    return show


async def test_it_shows_everything(router, table):
    router.status |= {"uptime_s": 3725.5, "queued": 2}
    router.history["last_minute"] = BUSY_MINUTE
    assert [" ".join(line.split()) for line in (await table()).splitlines() if line] == [
        "router: serving, up 1 h 2 min, 2 of 2 engines ready",
        "models: tiny",
        "role url state load cache held requests failures",
        "prefill http://prefill-0.test:8100 ready 2 12% 7 41 0",
        "decode http://decode-0.test:8100 ready 2 - - 41 0",
        "in flight: 3 (2 queued) requests: 41 handoffs: 39 "
        "retries: 0 resumes: 2 moves: 4 errors: 0",
        "mean TTFT with a handoff, last minute: prefill 60.1 + handoff 4.2 + decode 30.5 = 94.8 ms",
        "TTFT, last minute: p50 80.5, p90 240.0, p99 12,300.0 ms",
        "ITL, last minute: p50 11.0, p90 14.5, p99 60.0 ms",
        "queue wait, last minute: p50 0.0, p90 0.0, p99 950.0 ms",
        "handoffs by outcome: ok 38, checksum 1, unneeded 2",
        "recent faults:",
        "3 s ago, router: it closed the connection",
    ]


@pytest.fixture
def command(router, capsys):
    """Gives the exit status, standard output and standard error."""

    def run(*flags):
        with pytest.raises(SystemExit) as stop:
            main(["status", "--url", router.url, *flags])
        return stop.value.code, *capsys.readouterr()

    return lambda *flags: asyncio.to_thread(run, *flags)


async def test_json_is_all_that_is_printed_and_keeps_any_text(router, command, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    router.status["faults"][0]["text"] = text = "[red]\x1b[2J\x7f\x9b\r\n\u202eé" + "long " * 5000
    router.history["last_minute"] = BUSY_MINUTE
    code, output, errors = await command("--json")
    shown = json.loads(output)
    assert (code, errors) == (0, "") and output.isascii()
    assert shown["faults"][0]["text"] == text and shown["last_minute"] == BUSY_MINUTE


async def test_an_older_router_gives_the_same_keys(router, command):
    current = json.loads((await command("--json"))[1])
    router.status, router.history = {"engines": []}, None
    older = json.loads((await command("--json"))[1])
    assert older.keys() == current.keys() and older["last_minute"] is None
    assert (await command())[0] == 0


async def test_an_error_is_the_same_with_json_and_leaves_standard_output_empty(router, command):
    router.key = "right"
    refused = await command("--json")
    assert refused == await command() and refused[:2] == (1, "") and "API key" in refused[2]
    await router.stop()
    assert (await command("--json"))[:2] == (1, "")
    assert (await command("--json", "--jsno"))[:2] == (2, "")


@pytest.mark.parametrize("flags", [(), ("--json",)])
async def test_a_full_disk_is_an_error_and_a_reader_that_has_left_is_none(command, flags):
    async def run_into(target):
        with io.TextIOWrapper(io.FileIO(target, "w")) as file, redirect_stdout(file):
            return await command(*flags)

    code, _, errors = await run_into("/dev/full")
    assert code == 1 and "No space left" in errors
    reader, writer = os.pipe()
    os.close(reader)
    assert await run_into(writer) == (0, "", "")


async def test_it_shows_prefix_reuse(router, table):
    router.status |= REUSE
    assert (
        "10,000 prompt tokens: computed 25%, local 60%, fetched 15%\n"
        "prefix hits: 75%, predicted 70%\n"
        "fetches by outcome: ok 12, miss 4, busy 3, timeout 1\n"
    ) in await table()


async def test_only_a_fetch_that_failed_is_red(router, table, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    router.status |= REUSE
    assert "ok 12, miss 4, busy 3, \x1b[31mtimeout 1" in await table()


async def test_a_router_with_nothing_to_show(router, table):
    router.status.update(engines=[], pulls={}, faults=[], first_token_ms={"prefill": None})
    output = await table()
    assert "It has no engines." in output and not re.search("TTFT|outcome|faults|prefix", output)


async def test_no_total_is_given_without_the_decode_phase(router, table):
    router.status["first_token_ms"]["decode"] = None
    assert "prefill 60.1 + handoff 4.2 ms + decode unknown" in await table()


async def test_a_pipe_gets_each_engine_on_one_line(router, table):
    url = "http://" + "long" * 60
    router.status["engines"] = [engine("decode", url=url)]
    assert re.search(f"decode +{url} +ready", await table())


async def test_engines_are_grouped_by_their_models(router, table):
    models = [["a", "b"], [], ["b", "a"]]
    router.status["engines"] = [engine("decode", i, models=names) for i, names in enumerate(models)]
    found = re.findall(r"models: .*|decode-\d", await table())
    assert found == ["models: a, b", "decode-0", "decode-2", "models: not known", "decode-1"]


async def test_markup_and_control_characters_are_spelled_out(router, table):
    text = "[/red]:smile:\x1b[2J\x9b\r\n\N{RIGHT-TO-LEFT OVERRIDE}é"
    router.status.update(
        state=text,
        engines=[engine(text, url=text, state=text, models=[text])],
        first_token_ms={text: 1},
        pulls={text: 1},
        faults=[{"age_s": 0, "engine": text, "text": text}],
    )
    output = await table()
    assert output.count(r"[/red]:smile:\x1b[2J\x9b\r\n\u202eé") == 9
    assert output.replace("\n", "").isprintable()


async def test_the_key_goes_as_a_bearer_token(router, table):
    router.key = "right"
    with pytest.raises(ConfigError, match="needs its API key"):
        await table()
    with pytest.raises(ConfigError, match="refused the API key"):
        await table("wrong")
    assert "serving" in await table("right")


async def _html(_):
    return web.Response(text="<html>")


@pytest.mark.parametrize(
    ("act", "reason"),
    [(answer(404, {}), "HTTP 404"), (answer(200, {}), "engines"), (_html, "malformed")],
)
async def test_another_server_is_not_taken_for_a_router(router, table, act, reason):
    router.instead = act
    with pytest.raises(ConfigError, match=f"cannot read the status.*{reason}"):
        await table()
