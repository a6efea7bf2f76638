"""Real SGLang servers on loopback, forked from a process that has already imported SGLang.

prefill, decode = engines.start(model, "prefill"), engines.start(model, "decode")
prefill.wait_ready().bootstrap_params   # what a request needs beside its bootstrap_room
"""

import json
import math
import shutil
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any

from tests.support.engine import Engine
from tests.support.engines import CPU_ENV, Zygote
from tests.support.ports import free_port

# `make sglang` puts its environment inside the main one.
PYTHON = Path(sys.executable if find_spec("sglang") else f"{sys.prefix}/sglang/bin/python")

DEFAULT_FLAGS = (
    *("--host", "127.0.0.1"),
    *("--device", "cpu"),
    *("--attention-backend", "torch_native"),
    *("--sampling-backend", "pytorch"),
    *("--dtype", "float32"),
    *("--max-total-tokens", "4096"),
    *("--max-running-requests", "32"),
    *("--disable-overlap-schedule", "--sleep-on-idle", "--enable-metrics"),
)
_PROCESS_COUNTS = ("--tp-size", "--dp-size", "--pp-size")


class SGLangZygote(Zygote):
    """A zygote that runs in SGLang's environment and forks SGLang servers."""

    command = (str(PYTHON), "-m", "tests.support.sglang_zygote")
    env = CPU_ENV | {
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
        "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",  # Other tests use memory meanwhile.
        "PYTHONDONTWRITEBYTECODE": "",  # The install compiled only a part.
    }


class SGLang(Engine):
    """A running SGLang server. As prefill, it also runs a bootstrap server."""

    bootstrap_port: int | None = None

    @property
    def bootstrap_params(self) -> dict[str, Any]:
        return {"bootstrap_host": "127.0.0.1", "bootstrap_port": self.bootstrap_port}


class SGLangEngines:
    """Starts engines, and kills those that still run when it is closed."""

    def __init__(self, zygote: SGLangZygote, log_folder: Path) -> None:
        self._zygote, self._log_folder = zygote, log_folder
        self._started: list[SGLang] = []
        self._scratch = tempfile.mkdtemp()  # The names of sockets in it must be short.

    def start(
        self,
        model: str | Path,
        role: str | None = None,
        *flags: object,
        settings: Mapping[str, Any] | None = None,
        env: Mapping[str, str] | None = None,
        like: SGLang | None = None,
    ) -> SGLang:
        """Return at once; call `wait_ready`. Without a role it is plain. `like` gives its ports."""
        port = like.port if like else free_port()
        bootstrap_port = like.bootstrap_port if like else free_port()
        argv = ["--model-path", model, "--port", port, *DEFAULT_FLAGS]
        if role is not None:
            argv += ["--disaggregation-mode", role, "--disaggregation-transfer-backend", "kvferry"]
        if role == "prefill":
            argv += ["--disaggregation-bootstrap-port", bootstrap_port]
        if role == "decode":
            argv += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        sizes = [size for flag, size in pairwise(flags) if flag in _PROCESS_COUNTS]
        own = {
            # Without this, SGLang wants a NUMA node for each rank.
            "SGLANG_CPU_OMP_THREADS_BIND": "|".join(["0"] * math.prod(map(int, sizes))),
            "KVFERRY_SGLANG": json.dumps(settings or {}),
            "TMPDIR": tempfile.mkdtemp(dir=self._scratch),
        }
        log = self._log_folder / f"{role or 'plain'}-{len(self._started)}.log"
        log.touch()
        pid = self._zygote.fork(
            [str(word) for word in (*argv, *flags)], {**own, **(env or {})}, log
        )
        self._started.append(engine := SGLang(pid, port, log, self._zygote.reap))
        engine.bootstrap_port = bootstrap_port
        return engine

    def close(self) -> None:
        for engine in self._started:
            engine.kill()
        shutil.rmtree(self._scratch, ignore_errors=True)
