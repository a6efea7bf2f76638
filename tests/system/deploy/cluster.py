"""Kubernetes' real control plane on loopback. It has no kubelet, so its pods stay pending."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from tests.launch.command import Command
from tests.router.discovery.rig import free_ports
from tests.support.waiting import wait_until
from tests.system.deploy.programs import CHART, REQUIRED, Failed, find, run

_HOST = "127.0.0.1"
_CONTROLLERS = "deployment,replicaset,serviceaccount,endpointslice,disruption,garbagecollector"

# Other projects' kinds that the chart can render, with their API versions.
CUSTOM_KINDS = {
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PodMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
}


class Namespace:
    """Runs Helm and kubectl in one namespace of the test cluster."""

    def __init__(self, kubeconfig, name):
        self._kubeconfig, self.name = kubeconfig, name

    def run(self, program, *words, stdin=None):
        words = ("--namespace", self.name, *words)
        return run(program, *words, stdin=stdin, kubeconfig=self._kubeconfig)

    def install(self, release="llm", **values):
        """Or upgrade."""
        words = ["upgrade", "--install", release, CHART, "--values", "-"]
        return self.run("helm", *words, stdin=json.dumps(REQUIRED | values))

    def get(self, *words):
        found = json.loads(self.run("kubectl", "get", *words, "--output", "json"))
        return found.get("items", found)

    def validate(self, *objects):
        words = ["apply", "--server-side", "--dry-run=server", "--validate=strict", "-f-"]
        self.run("kubectl", *words, stdin="".join(map(json.dumps, objects)))

    def place(self, pod, address):
        """What a scheduler and a kubelet would say of a pod that is still starting."""
        name = pod["metadata"]["name"]
        named = {"apiVersion": "v1", "metadata": {"name": name}}
        # A Service leaves out a pod whose node does not exist.
        for one in ({"kind": "Node"}, {"kind": "Binding", "target": {"name": name}}):
            self.run("kubectl", "create", "-f-", stdin=json.dumps(named | one))
        status = json.dumps({"status": {"podIP": address}})
        self.run("kubectl", "patch", "pod", name, "--subresource=status", "--patch", status)

    def wait_pods(self, count):
        wait_until(lambda: len(self.get("pods")) == count, f"{count} pods", 60, 0.2)
        return self.get("pods")


@contextmanager
def control_plane(folder):
    """Yields the path of its kubeconfig."""
    port, etcd_port, peer_port = free_ports(3)
    etcd, peer = f"http://{_HOST}:{etcd_port}", f"http://{_HOST}:{peer_port}"
    kubeconfig, key = _write_credentials(folder, port), folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    with ExitStack() as stack:

        def start(name, **flags):
            (folder / name).mkdir()
            words = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            return stack.enter_context(Command(words, folder / name, program=[find(name)]))

        start(
            "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        server = start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address=_HOST,
            advertise_address=_HOST,
            secure_port=port,
            endpoint_reconciler_type="none",  # Any other refuses loopback.
            cert_dir=folder,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="tests",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="198.51.100.0/24",
        )
        _wait_ready(server, kubeconfig)
        _define_custom_kinds(kubeconfig)
        start(
            "kube-controller-manager",
            kubeconfig=kubeconfig,
            controllers=_CONTROLLERS,
            secure_port=0,
            leader_elect="false",
        )
        yield kubeconfig


def _define_custom_kinds(kubeconfig):
    """Stand-ins for their definitions, which take any field."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definitions = ""
    for kind, api in CUSTOM_KINDS.items():
        (group, version), plural = api.split("/"), f"{kind.lower()}s"
        spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [{"name": version, "served": True, "storage": True, "schema": schema}]
        head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
        definitions += json.dumps(head | {"metadata": {"name": f"{plural}.{group}"}, "spec": spec})
    run("kubectl", "create", "-f-", stdin=definitions, kubeconfig=kubeconfig)

    def served():  # `kubectl wait` fails on a definition that has no status yet.
        with suppress(Failed):
            return run("kubectl", "get", ",".join(CUSTOM_KINDS), "-ojson", kubeconfig=kubeconfig)

    wait_until(served, "the custom kinds", 60, 0.2)


def _write_credentials(folder, port):
    token = secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    cluster = {"server": f"https://{_HOST}:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "tests", "cluster": cluster}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "tests", "context": {"cluster": "tests", "user": "admin"}}],
        "current-context": "tests",
    }
    (path := folder / "kubeconfig").write_text(json.dumps(config))
    return path


def _wait_ready(server, kubeconfig):
    def ready():
        assert server.process.poll() is None, server.output
        with suppress(Failed):
            return run("kubectl", "get", "--raw", "/readyz", kubeconfig=kubeconfig)

    wait_until(ready, "kube-apiserver", 120, 0.5)
