"""A Ray cluster of `ray start` nodes, each with a loopback address of its own."""

import json
import os
import signal
import socket
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import psutil

from tests.launch.command import Command

RAY_FOLDER = Path(sys.prefix, "ray")  # Where `make test-long` installs it.
HEAD = "127.0.0.1"
ADDRESS = f"{HEAD}:6379"

_RAY = (sys.executable, "-P", Path(__file__).with_name("node.py"))
_NOT_ONLY_LOOPBACK = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_SMALL = ("--num-gpus=0", "--object-store-memory=80000000", "--dashboard-agent-listen-port=0")
_ANY_PORTS = ("--min-worker-port=0", "--max-worker-port=0")
# By default Ray takes over a minute to give up a silent node.
_IMPATIENT = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000}


class Cluster:
    """The head has no CPU, so it gets no engine. `env` is for every node, and for `up`."""

    def __init__(self, env=None):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "Ray runs only in isolation"
        self._stack = ExitStack()
        # Not pytest's folder: the path of a Unix socket has to be short.
        self.home = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))
        env = env or {}
        path = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(RAY_FOLDER)]))
        self.env = env | _keep_to_itself(self.home) | {"PYTHONPATH": path}
        self.nodes = {}
        self._started = 0

    def __enter__(self):
        words = ["--head", "--include-dashboard=false", f"--system-config={json.dumps(_IMPATIENT)}"]
        try:
            self._start(*words, "--num-cpus=0")
        except BaseException:
            self._stack.close()
            raise
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add_nodes(self, count=1, flags=("--num-cpus=1",)):
        """Return their addresses. Nodes that start together can take the same socket's name."""
        return [self._start(f"--address={ADDRESS}", *flags) for _ in range(count)]

    def _start(self, *flags):
        self._started += 1
        host = f"127.0.0.{self._started}"
        (folder := self.home / host).mkdir()
        words = ["start", "--block", f"--node-ip-address={host}", *_SMALL, *_ANY_PORTS, *flags]
        node = Command(words, folder, self.env | {_NOT_ONLY_LOOPBACK: "1"}, _RAY)
        self.nodes[host] = self._stack.enter_context(node)
        node.wait_for("Ray runtime started", 120)
        return host

    def freeze(self, host):
        """As when a machine loses power: its processes fall silent, and close no connection."""
        _signal(self.nodes[host].family(), signal.SIGSTOP)

    def remove(self, host):
        """Ray's processes and the engine's die at once, with no chance to tell anyone."""
        self.freeze(host)
        _signal(self.nodes.pop(host).family(), signal.SIGKILL)

    def processes(self):
        return [process for node in self.nodes.values() for process in node.family()]

    def engine_processes(self):
        """Keepers, and all that they started: only these have the secret."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if "KVFERRY_SECRET" in process.environ():
                    found.append(process)
        return found


def _keep_to_itself(home):
    """With reports off, Ray still asks cloud metadata addresses, and reports that it is off."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # It asks only if this file is missing.
    return {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        _NOT_ONLY_LOOPBACK: "0",  # Or it looks up a route to a public address.
        "PYTHONUNBUFFERED": "1",
    }


def _signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def count_tries_to_leave():
    """How often anything in this network namespace has asked for an address outside it."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def ready_hosts(command):
    """For each role, the nodes of its ready engines."""
    hosts = {}
    for engine in command.engines():
        if engine["state"] == "ready":
            hosts.setdefault(engine["role"], []).append(httpx.URL(engine["url"]).host)
    return hosts


def url_of(command, role):
    [url] = [e["url"] for e in command.engines() if (e["role"], e["state"]) == (role, "ready")]
    return url
