"""The routers under test. Each runs in a process of its own and logs to a file at level info."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import httpx
import psutil

_START_TIMEOUT_S = 60
_HOST = "127.0.0.1"


@dataclass(frozen=True)
class Router:
    """A running router process."""

    url: str
    process: psutil.Process

    def cpu_s(self):
        """Of all its threads, by the kernel's clock for the process. /proc counts in 10 ms."""
        return time.clock_gettime(~self.process.pid << 3 | 2)

    def rss_mib(self):
        return self.process.memory_info().rss / 2**20

    def peak_rss_mib(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024


def kvferry(fleet, flags=(), secret=None, key=None):
    words = ["kvferry", "router", *flags, *_urls(fleet)]
    return _running(words, partial(_all_engines_ready, key), secret)


def discovering(heartbeat_port, secret, is_ready):
    words = ["kvferry", "router", "--discovery", f"{_HOST}:{heartbeat_port}"]
    return _running(words, is_ready, secret)


def vllm_router(fleet):
    words = ["vllm_router.launch_router", "--vllm-pd-disaggregation", "--log-level", "info"]
    words += ["--prometheus-host", _HOST, "--prometheus-port", str(_free_port())]
    words += ["--worker-startup-check-interval", "1"]
    return _running([*words, *_urls(fleet)], _healthy)


@contextlib.contextmanager
def smg(fleet, folder):
    """It relays `kv_transfer_params` only for workers that are declared to run NixlConnector."""
    words = ["smg.launch_router", "--pd-disaggregation", "--disable-tokenizer-autoload"]
    words += ["--prometheus-host", _HOST, "--prometheus-port", str(_free_port())]
    words += ["--worker-startup-check-interval", "1"]
    with _running(words, _healthy, env={"PYTHONPATH": str(folder)}) as router:
        for role in ("prefill", "decode"):
            for url in getattr(fleet, role):
                worker = {"url": url, "worker_type": role, "kv_connector": "NixlConnector"}
                httpx.post(f"{router.url}/workers", json=worker, trust_env=False).raise_for_status()
        _wait_ready(router.process.is_running, router.url, partial(_healthy, path="/readiness"))
        yield router


def smg_aggregated(fleet, folder):
    """Every engine serves whole requests."""
    words = ["smg.launch_router", "--disable-tokenizer-autoload", "--policy", "cache_aware"]
    words += ["--prometheus-host", _HOST, "--prometheus-port", str(_free_port())]
    words += [
        "--worker-startup-check-interval",
        "1",
        "--worker-urls",
        *fleet.prefill,
        *fleet.decode,
    ]
    return _running(words, partial(_healthy, path="/readiness"), env={"PYTHONPATH": str(folder)})


def _urls(fleet):
    roles = [("--prefill", fleet.prefill), ("--decode", fleet.decode)]
    return [word for flag, urls in roles for url in urls for word in (flag, url)]


@contextlib.contextmanager
def _running(words, is_ready, secret=None, env=None):
    port = _free_port()
    argv = [sys.executable, "-m", *words, "--host", _HOST, "--port", str(port)]
    # A secret of its own keeps the router from making a key file for the user.
    own = {"KVFERRY_SECRET": secret or os.urandom(16).hex(), "NO_PROXY": _HOST}
    env = os.environ | own | (env or {})
    with (
        tempfile.NamedTemporaryFile("a+", suffix=".log") as log,
        subprocess.Popen(argv, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            url = f"http://{_HOST}:{port}"
            _wait_ready(lambda: process.poll() is None, url, is_ready)
            yield Router(url, psutil.Process(process.pid))
        except Exception as error:
            log.seek(0)
            error.add_note(f"The log of {words[0]} ends:\n{log.read()[-2000:]}")
            raise
        finally:
            process.kill()


def _wait_ready(is_running, url, is_ready):
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    with httpx.Client(base_url=url, trust_env=False) as client:
        while is_running() and time.monotonic() < deadline_s:
            with contextlib.suppress(httpx.TransportError):
                if is_ready(client):
                    return
            time.sleep(0.1)
    raise RuntimeError("the router did not start")


def _all_engines_ready(key, client):
    status = client.get("/status", headers={"Authorization": f"Bearer {key}"} if key else {})
    return all(engine["state"] == "ready" for engine in status.json()["engines"])


def _healthy(client, path="/health"):
    return client.get(path).status_code == 200


def _free_port():
    with socket.create_server((_HOST, 0)) as probe:
        return probe.getsockname()[1]
