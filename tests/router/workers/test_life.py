"""Workers that die or freeze, and a router that is told to stop or is killed."""

import asyncio
import json
import os
import signal
import socket
import ssl
import subprocess
from dataclasses import replace

import aiohttp
import psutil
import pytest

from kvferry.errors import ConfigError
from kvferry.protocol.messages import Occupancy
from kvferry.router.health.engine import DEFAULT_KIND
from kvferry.router.workers import supervisor
from tests.launch.command import Command
from tests.router.stubs import COMPLETIONS, END, TOKEN, stream, until, wait_for
from tests.router.workers.rig import WorkersRig, workers_of


@pytest.fixture
async def rig():
    async with WorkersRig() as rig:
        yield rig


@pytest.fixture
def command(rig, tmp_path):
    """Starts `kvferry router --workers 2`, whose streams end when `rig.finish` is set."""

    async def start(*flags):
        prefill, rig.decode = await rig.add_stub(), await rig.add_stub()
        rig.finish = asyncio.Event()
        rig.decode.behave = stream(TOKEN, wait_for(rig.finish), END)
        words = ["router", "--prefill", prefill.url, "--decode", rig.decode.url, "--workers", 2]
        router = rig.enter_context(Command([*words, "--port", 0, *flags], tmp_path))
        router.url = (await asyncio.to_thread(router.wait_for, r"serving at (\S+)/v1"))[1]
        await until(lambda: router.output.count("is ready") == 2)
        rig.http = await rig.enter_async_context(aiohttp.ClientSession(router.url))
        return router

    return start


async def test_a_dead_workers_share_comes_back_and_the_other_goes_on(rig, log):
    await rig.start(max_in_flight=4)
    await rig.heard_core(rig.decode, occupancy=Occupancy(10**6, 0, 0, 0, 2, 2048))
    asks = await rig.hold(2, headers={"X-Request-Id": "held"})
    asks += [await rig.queue(stream=True) for _ in range(2)]
    assert rig.spread == [2, 2]
    before, (victim, other) = await rig.metrics(), rig.workers
    victim.kill()
    await until(lambda: len(rig.decode.bodies) == 3)  # The other's waiter has the freed room.
    rig.finish.set()
    results = await asyncio.gather(*asks, return_exceptions=True)
    assert results.count((200, TOKEN + END)) == 2
    await until(lambda: not rig.router._telemetry.in_flight)
    assert rig.router.gate.bodies.used_bytes == 0 == rig.router._fleet.admission._running.total()
    assert {(one.load.seqs, one.outstanding) for one in rig.pool.engines} == {(0, 0)}

    after, status = await rig.metrics(), await rig.status()
    totals = [key for key in before if key[0].endswith(("_total", "_count", "_bucket"))]
    assert totals and all(after[key] >= before[key] for key in totals)
    assert after["errors_total", "worker_died"] == 2
    died = [json.loads(line) for one in log if "worker_died" in (line := one.getMessage())]
    assert [one.get("request_id") for one in died] == ["held", None]
    assert "signal 9 (Killed), and is started again" in status["faults"][0]["text"]
    assert len(rig.workers) == 2 and other in rig.workers and victim not in rig.workers


@pytest.mark.long
async def test_a_frozen_worker_is_passed_over_and_then_replaced(rig, monkeypatch):
    await rig.start()
    await rig.status()  # This connection goes to the first worker.
    (frozen := rig.workers[rig.spread.index(0)]).suspend()
    await rig.status()  # It is answered once the frozen worker has been given up on.
    assert {status for status, _ in await asyncio.gather(*(rig.ask() for _ in range(4)))} == {200}
    monkeypatch.setattr(supervisor, "SILENT_S", 2.5)
    await until(lambda: frozen not in rig.workers)


@pytest.mark.long
async def test_a_worker_says_why_it_gives_up_its_channel(rig, caplog):
    await rig.start()
    rig.engine.update(kind=replace(rig.engine.info.kind, name="of no backend"))
    await until(lambda: "is started again" in caplog.text)
    rig.engine.update(kind=DEFAULT_KIND)
    assert "could not be handled" in caplog.text and "_take_facts" in caplog.text


@pytest.mark.slow
async def test_a_crash_loop_stops_the_router(rig):
    await rig.start()
    seen = set(rig.workers[1:])
    for _ in range(supervisor.MAX_DEATHS):
        await until(lambda: set(rig.workers) - seen)
        (victim,) = set(rig.workers) - seen
        victim.kill()
        seen.add(victim)
    await rig.stopped.wait()
    with pytest.raises(ConfigError, match=r"worker \d has died 5 times in 60 s"):
        await rig.server.aclose()
    assert not rig.workers


@pytest.mark.slow
async def test_a_worker_does_not_run_far_ahead_of_the_main_process(rig):
    await rig.start(api_key="right")
    request = b"GET /v1/models HTTP/1.1\r\nHost: a\r\nX-Request-Id: %b\r\n\r\n" % (b"a" * 300)
    with socket.create_connection(("127.0.0.1", rig.port), 0.5) as client:
        await until(lambda: sum(rig.spread) == 1)
        # These calls block, so the main process reads nothing.
        with pytest.raises(TimeoutError):
            for sent in range(1, 5000):  # noqa: B007
                client.sendall(request)
                reply = b""
                while not reply.endswith(b"}}"):
                    reply += client.recv(4096)
        await until(lambda: rig.router._telemetry.totals["requests"] == sent)


@pytest.mark.slow
async def test_details_of_the_wrong_type_end_no_worker(rig, caplog):
    await rig.start()
    before = rig.workers
    rig.engine.update(details=["no ServerInfo"])
    await until(lambda: caplog.text.count("is not of its return type") == 2)
    assert (await rig.ask())[0] == 200 and rig.workers == before


async def test_a_worker_that_cannot_start_is_an_error(rig, monkeypatch):
    monkeypatch.setattr("sys.executable", "/bin/false")
    with pytest.raises(ConfigError, match="exited with status 1 while the router was starting"):
        await rig.start()


@pytest.mark.parametrize(
    ("number", "count"),
    [(signal.SIGTERM, 2), pytest.param(signal.SIGINT, 4, marks=pytest.mark.long)],
)
async def test_a_signal_to_all_its_processes_drains_every_worker(rig, command, number, count):
    router = await command("--workers", count)
    assert len(workers_of(psutil.Process(router.process.pid))) == count
    asks = [asyncio.create_task(rig.ask(stream=True)) for _ in range(2)]
    await until(lambda: rig.decode.active == 2)
    os.killpg(router.process.pid, number)
    await until(lambda: "stopping once" in router.output)
    for status, body in await asyncio.gather(rig.get("/health"), rig.get("/health")):
        assert (status, body["error"]["code"]) == (503, "draining")
    assert (await rig.ask())[0] == 503
    rig.finish.set()
    assert await asyncio.gather(*asks) == [(200, TOKEN + END)] * 2
    assert await asyncio.to_thread(router.wait_exit) == 0 and not router.family()
    assert router.output.count('"status": 200') == 2 and "Traceback" not in router.output


@pytest.mark.slow
async def test_streams_that_outlast_the_drain_end_with_an_error(rig, command):
    router = await command("--drain-timeout", 0)
    asks = [asyncio.create_task(rig.ask(stream=True)) for _ in range(2)]
    await until(lambda: rig.decode.active == 2)
    router.process.terminate()
    assert all(b"stream_cut" in body for _, body in await asyncio.gather(*asks))
    assert await asyncio.to_thread(router.wait_exit) == 0


@pytest.mark.slow
async def test_only_the_main_process_listens_and_no_worker_outlives_it(rig, command, tmp_path):
    certificate = tmp_path / "cert.pem"
    words = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=router"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", "key.pem"]
    subprocess.run([*words.split(), *options], check=True, capture_output=True, cwd=tmp_path)
    router = await command("--tls-cert", certificate, "--tls-key", "key.pem")
    rig.finish.set()
    trust = ssl.create_default_context(cafile=certificate)
    (tmp_path / "key.pem").unlink()  # As one process would, new workers do without it.
    for worker in workers_of(psutil.Process(router.process.pid)):
        worker.kill()
    await until(lambda: router.output.count("has started") == 4)
    async with rig.http.post(COMPLETIONS, json={"stream": True}, ssl=trust) as response:
        assert await response.read() == TOKEN + END
    main = psutil.Process(router.process.pid)
    assert router.server_of(router.url) == main and len(workers_of(main)) == 2
    assert not any(c.status == "LISTEN" for w in workers_of(main) for c in w.net_connections())

    (folder := tmp_path / "second").mkdir()
    words = ["router", "--capture", rig.decode.url, "--workers", 2]
    with Command([*words, "--port", router.url.rpartition(":")[2]], folder) as second:
        assert await asyncio.to_thread(second.wait_exit) and "cannot listen on" in second.output

    main.kill()
    await until(lambda: not router.family())
