"""Forks processes into a network namespace that has only loopback, and calls objects in them.

Mooncake listens on every address. Forking spares each process the seconds that the imports take.
"""

import contextlib
import functools
import importlib
import os
import signal
import socket
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection

import psutil

from kvferry.doctor.transports import load_library
from kvferry.transport import registry
from tests.support import jitter
from tests.support.isolation import ROOT, has_namespaces, isolated, lacks, require_namespaces
from tests.support.waiting import wait_until

WAIT_S = 120

_load_library = functools.cache(load_library)


def require(transport):
    """What this transport needs must be here."""
    if registry.load(transport).opens_ports:
        require_namespaces()
    if transport in ("nixl", "mooncake") and (problem := _load_library(transport)):
        lacks(f"{transport} ({problem})")


class ForkServer:
    """A process that has imported everything, and forks a child for each `start`."""

    def __init__(self, **environment):
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            if has_namespaces():  # Without them, `require` lets only `ipc`, `shm` and `tcp` run.
                command = isolated(*command)
            self._process = subprocess.Popen(
                command, pass_fds=[theirs.fileno()], cwd=ROOT, env=os.environ | environment
            )

    def start(self, kind, *args, **options):
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self._socket, [b"!"], [theirs.fileno()])
        return Child(Connection(ours.detach()), kind, args, options)

    def close(self):
        self._socket.close()
        self._process.wait(WAIT_S)


class Child:
    """Its attributes are the methods of the object over there."""

    def __init__(self, pipe, kind, args, options):
        self._pipe = pipe
        self._process = psutil.Process(self._answer())
        try:
            self._call(kind, *args, **options)
        except BaseException:
            self.kill()
            raise

    def __getattr__(self, method):
        return lambda *args, **options: self._call(method, *args, **options)

    def freeze(self):
        self._process.suspend()
        wait_until(lambda: self._process.status() == psutil.STATUS_STOPPED, "it to stop")

    def wake(self):
        self._process.resume()

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self._process.kill()
            self._process.wait(WAIT_S)
        self._pipe.close()

    def _call(self, what, *args, **options):
        self._pipe.send((what, args, options))
        return self._answer()

    def _answer(self):
        assert self._pipe.poll(WAIT_S), "the process did not answer"
        error, result = self._pipe.recv()
        if error is not None:
            raise error
        return result


def _serve(pipe):
    pipe.send((None, os.getpid()))
    target = None
    while True:
        what, args, options = pipe.recv()
        try:
            if target is None:
                target, result = what(*args, **options), None
            else:
                result = getattr(target, what)(*args, **options)
            pipe.send((None, result))
        except Exception as error:
            error.add_note(traceback.format_exc())
            pipe.send((error, None))


def _fork_on_demand(sock):
    for name in ("torch.distributed", "nixl", "tests.transport.end"):
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    jitter.install_if_asked()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while fds := socket.recv_fds(sock, 1, 1)[1]:
        if not os.fork():
            try:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                _serve(Connection(fds[0]))
            finally:
                os._exit(0)
        os.close(fds[0])


if __name__ == "__main__":
    _fork_on_demand(socket.socket(fileno=int(sys.argv[1])))
