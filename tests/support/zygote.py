"""A process that imports vLLM once and forks an OpenAI server for each order.

Importing is nine tenths of an engine's start. Orders and answers are JSON lines on stdin and
stdout. When stdin closes, as it does however pytest ends, every engine is killed.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import psutil

# None of these loads a plugin: each engine does that itself, under its own environment.
PRELOADED = (
    "vllm.entrypoints.launchers.api_server.entry",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
    "vllm.v1.core.sched.scheduler",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.llama",
)
_PR_SET_CHILD_SUBREAPER = 36


def preload() -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils
    from vllm.v1.executor import multiproc_executor

    # vLLM starts fresh interpreters for its core, its workers and to inspect a model class, and
    # each would import everything again.
    for module in (utils, multiproc_executor):
        module.get_mp_context = lambda: multiprocessing.get_context("fork")
    registry._run_in_subprocess = lambda function: function()
    # Otherwise each engine's first collection would copy every page of the shared heap.
    gc.freeze()


def serve(argv: list[str]) -> None:
    sys.argv = ["vllm", *argv]
    importlib.import_module(PRELOADED[0]).main()


def become_engine(serve: Callable, argv: list[str], env: dict[str, str], log: str) -> NoReturn:
    status = 1
    try:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log_fd = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(log_fd, 1)
        os.dup2(log_fd, 2)
        os.environ.update(env)
        serve(argv)
        status = 0
    except SystemExit as stop:
        status = 1 if stop.code else 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def shared_memory_files(group: int) -> set[str]:
    """vLLM's queues between the processes of one engine, which stay behind when it is killed."""
    paths = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                maps = Path(f"/proc/{pid}/maps").read_text()
                paths.update(re.findall(r"/dev/shm/(?:psm|vllm)_\S+", maps))
    return paths


def reap(pid: int) -> int:
    """Kill an engine's process group. Its id is ours until we wait for it, never a stranger's."""
    leftovers = shared_memory_files(pid)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    for path in leftovers:
        Path(path).unlink(missing_ok=True)
    status = os.waitpid(pid, 0)[1]
    # Its forked children hold its ports until they have ended too, and a restart needs those.
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    return os.waitstatus_to_exitcode(status)


def main(preload: Callable = preload, serve: Callable = serve) -> None:
    # vLLM logs to stdout, so the answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)  # For `reap`.
    preload()
    engines = set()
    try:
        for line in sys.stdin:
            order = json.loads(line)
            if "reap" in order:
                engines.remove(order["reap"])
                print(reap(order["reap"]), file=answers)
            elif pid := os.fork():
                engines.add(pid)
                os.setpgid(pid, pid)  # On both sides, so that neither has to wait for the other.
                print(pid, file=answers)
            else:
                answers.close()
                become_engine(serve, **order)
    finally:
        for pid in engines:
            reap(pid)
    os._exit(0)  # Unloading torch takes seconds.


if __name__ == "__main__":
    main()
