"""However a trainer ends, a real engine frees its unread samples without waiting for a lease."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.hidden.fleet import ENV
from tests.support.engines import ROOT
from tests.support.waiting import wait_until

UNREAD = 4  # samples of one block each


@pytest.fixture(scope="module")
def forker():
    command = [sys.executable, "-m", "tests.hidden.client.exiting_trainer"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | ENV, **pipes) as process:
        yield process


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ending"),
    [
        ("plain", signal.SIGUSR1),
        ("failing", signal.SIGUSR1),
        ("plain", signal.SIGTERM),
        ("plain", signal.SIGKILL),
        ("workers", signal.SIGUSR1),
        ("parent", signal.SIGKILL),  # Its forked child lives on.
    ],
    ids=["exit", "exception", "SIGTERM", "SIGKILL", "workers", "orphan"],
)
def test_a_trainer_that_ends_frees_its_blocks(capture, forker, kind, ending):
    def held():
        return capture.engine.metric("kvferry_held_blocks")

    def cancelled():
        return capture.engine.metric("kvferry_offers_total", outcome="cancelled")

    held_before, cancelled_before = held(), cancelled()
    print(capture.url, kind, file=forker.stdin, flush=True)
    trainer = int(forker.stdout.readline())
    try:
        for _ in range(UNREAD):
            assert forker.stdout.readline() == "stalled\n"
        wait_until(lambda: held() == held_before + UNREAD, "the engine to hold the samples")
        os.kill(trainer, ending)
        wait_until(lambda: held() == held_before, "the engine to free its blocks", 20)
        assert cancelled() == cancelled_before + UNREAD
    finally:
        with suppress(ProcessLookupError):
            os.killpg(trainer, signal.SIGKILL)
