"""Stands in for the kubelets, the cluster's DNS and LeaderWorkerSet, with a host for each pod."""

import base64
import re

import httpx

from tests.system.deploy.programs import container_of


class Kubelet:
    """Runs a release's own commands. `start_engine` takes a host, the words and the variables."""

    def __init__(self, servers, objects, start_engine=None):
        self._servers, self.objects = servers, objects
        self._start_engine = start_engine or servers.engine

    def start(self, role, leader=None):
        """A pod of this role, or the worker of a leader."""
        container = container_of(self.objects, role, "worker" if leader else "leader")
        host = self._servers.network.add_host()
        env = {one["name"]: self._value(one, host) for one in container["env"]}
        if ("LeaderWorkerSet", f"{role}-lws") in self.objects:
            env["LWS_LEADER_ADDRESS"] = (leader.host if leader else host).address
            env["LWS_WORKER_INDEX"] = "1" if leader else "0"
        words = container["command"] + container["args"]
        words = [re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], word) for word in words]
        # That volume is not mounted here.
        env = {name: value for name, value in env.items() if not value.startswith("/cache")}
        return (self._servers.router if role == "router" else self._start_engine)(host, words, env)

    def list_engines(self, **engines):
        """As the cluster's DNS does for a headless Service."""
        names = {}
        for role, listed in engines.items():
            service = self.objects["Service", role]["metadata"]
            name = f"{service['name']}.{service['namespace']}.svc.cluster.local."
            names[name] = [engine.host.address for engine in listed]
        self._servers.set_names(names)

    def probe(self, role, pod, kind):
        container = container_of(self.objects, role)
        probe = container[f"{kind}Probe"]["httpGet"]
        [port] = [
            one["containerPort"] for one in container["ports"] if one["name"] == probe["port"]
        ]
        url = f"http://{pod.host.address}:{port}{probe['path']}"
        return httpx.get(url, trust_env=False).is_success

    def secret(self, name="llm-kvferry", key="secret"):
        return base64.b64decode(self.objects["Secret", name]["data"][key]).decode()

    def _value(self, variable, host):
        match variable:
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return host.address
            case {"valueFrom": {"secretKeyRef": reference}}:
                return self.secret(**reference)
        return variable["value"]
