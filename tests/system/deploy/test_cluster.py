"""The chart, installed by Helm into a real control plane."""

import json
import re
import uuid

import pytest
import yaml

from tests.support.isolation import ROOT
from tests.support.waiting import wait_until
from tests.system.deploy.cluster import Namespace, control_plane
from tests.system.deploy.programs import MONITORED, Failed, render

pytestmark = pytest.mark.slow

ROLE = "app.kubernetes.io/component"
PEER = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
PLACEMENT = {
    "podAnnotations": {"note": 'quotes " and: {{ braces }}'},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "serviceAccountName": "default",
    "env": [{"name": "A", "value": "1"}],
    "envFrom": [{"secretRef": {"name": "hub"}}],
    "podLabels": {"example.com/team": "007", "on": "true"},
    "runtimeClassName": "nvidia",
    "priorityClassName": "serving",
}
CLASSES = (
    {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": "nvidia"},
        "handler": "nvidia",
    },
    {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "serving"},
        "value": 1000,
    },
)
EVERYTHING = {
    "image": {"repository": "kvferry", "tag": "1", "pullSecrets": [{"name": "pull"}]},
    "existingSecret": "mine",
    "transport": "nixl,tcp",
    "trustedNetwork": True,
    "rdmaResources": {"rdma/ib": 1},
    "hostNetwork": True,
    "engine": PLACEMENT
    | {
        "cacheClaim": "models",
        "volumes": [{"name": "more", "emptyDir": {}}],
        "volumeMounts": [{"name": "more", "mountPath": "/more"}],
    },
    "decode": {"replicas": 3, "resources": {"limits": {"nvidia.com/gpu": 2}}},
    "capture": {"layers": [2, 15], "envFrom": [{"configMapRef": {"name": "more"}}]},
    "router": PLACEMENT | {"apiKeySecret": "key", "host": "::", "service": {"port": 80}},
    "networkPolicy": {"clients": [], "monitors": [PEER], "ranksPerPod": 4},
}
OPERATED = MONITORED | {
    "engine": {"autoscaling": {"enabled": True, "tokensPerSecond": 2_000_000}},
    "prefill": {"nodes": 2},
    "router": {"autoscaling": {"enabled": True}, "apiKeySecret": "key"},
    "monitoring": {
        "podMonitors": True,
        "interval": "30s",
        "labels": {"release": "prometheus"},
        "alerts": {"enabled": True, "ttftSeconds": 2, "itlSeconds": 0.1},
        "prometheus": {
            "url": "http://a.invalid/b: #c",
            "triggerAuthentication": "mine",
            "authModes": "bearer",
        },
    },
}


@pytest.fixture(scope="module")
def kubeconfig(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as path:
        yield path


@pytest.fixture
def namespace(kubeconfig):
    namespace = Namespace(kubeconfig, uuid.uuid4().hex)
    namespace.run("kubectl", "create", "namespace", namespace.name)
    return namespace


def role_of(one):
    return one["metadata"]["labels"][ROLE]


@pytest.mark.parametrize(
    ("level", "admitted"),
    [("baseline", ["decode", "prefill", "router", "router"]), ("restricted", ["router", "router"])],
)
def test_pod_security_admits(namespace, level, admitted):
    label = f"pod-security.kubernetes.io/enforce={level}"
    namespace.run("kubectl", "label", "namespace", namespace.name, label)
    namespace.install()
    assert sorted(map(role_of, namespace.wait_pods(len(admitted)))) == admitted


def test_each_service_lists_its_own_pods(namespace):
    namespace.install(decode={"replicas": 2})
    namespace.install("other")
    wanted = {}
    for number, pod in enumerate(namespace.wait_pods(9), 1):
        namespace.place(pod, address := f"192.0.2.{number}")
        release = pod["metadata"]["labels"]["app.kubernetes.io/instance"]
        wanted[address] = f"{release}-kvferry-{role_of(pod)}", 8000, role_of(pod) != "router"

    def listed():
        return {
            one["addresses"][0]: (
                part["metadata"]["labels"]["kubernetes.io/service-name"],
                part["ports"][0]["port"],
                one["conditions"]["ready"],
            )
            for part in namespace.get("endpointslices")
            for one in part["endpoints"] or ()
        }

    wait_until(lambda: listed().keys() == wanted.keys(), "the endpoints", 60, 0.2)
    assert listed() == wanted


def test_an_upgrade_keeps_the_secret_and_the_pods(namespace):
    def secret(release):
        return namespace.get("secret", f"{release}-kvferry")["data"]["secret"]

    namespace.install()
    first, pods = secret("llm"), {pod["metadata"]["uid"] for pod in namespace.wait_pods(4)}
    namespace.install(decode={"replicas": 2})
    assert secret("llm") == first
    assert pods < {pod["metadata"]["uid"] for pod in namespace.wait_pods(5)}
    assert len(namespace.get("replicasets")) == 3
    namespace.install("other")
    assert secret("other") != first


def test_every_value_is_accepted_under_the_longest_name(namespace):
    namespace.run("kubectl", "apply", "-f-", stdin="".join(map(json.dumps, CLASSES)))
    namespace.install("a" * 53, **EVERYTHING)
    manifest = namespace.run("helm", "get", "manifest", "a" * 53)
    namespace.run(
        "kubectl", "apply", "--dry-run=server", "--validate=strict", "-f-", stdin=manifest
    )
    pods = {role_of(pod): pod for pod in namespace.wait_pods(7)}
    for role, pod in pods.items():
        spec = pod["spec"]
        assert (spec["runtimeClassName"], spec["priority"]) == ("nvidia", 1000)
        assert PLACEMENT["podLabels"].items() < pod["metadata"]["labels"].items()
        [container] = spec["containers"]
        more = EVERYTHING["capture"]["envFrom"] if role == "capture" else []
        assert container["envFrom"] == PLACEMENT["envFrom"] + more
        # The scheduler keeps pods with the same host port apart.
        assert container["ports"][0].get("hostPort") == (None if role == "router" else 8000)
    assert [role_of(one) for one in namespace.get("networkpolicies")] == ["router"]
    pod = pods["decode"]
    assert pod["spec"]["dnsPolicy"] == "ClusterFirstWithHostNet"
    [engine] = pod["spec"]["containers"]
    assert engine["resources"]["limits"] == {"nvidia.com/gpu": "2", "rdma/ib": "1"}
    assert engine["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
    assert pod["metadata"]["annotations"]["note"] == PLACEMENT["podAnnotations"]["note"]
    assert pod["spec"]["nodeSelector"] == PLACEMENT["nodeSelector"]
    assert not namespace.get("secrets", "--field-selector", "type=Opaque")


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_what_other_controllers_would_make_is_accepted(namespace, kind):
    namespace.install("a" * 53, engineKind=kind, **OPERATED)
    made = []
    for one in namespace.get("leaderworkersets,scaledobjects"):
        name, spec = one["metadata"]["name"], one["spec"]
        if one["kind"] == "LeaderWorkerSet":
            assert name not in [one["metadata"]["name"] for one in namespace.get("services")]
            for node in ("leader", "worker"):
                template = spec["leaderWorkerTemplate"][f"{node}Template"]
                template["metadata"]["labels"]["controller-revision-hash"] = (
                    f"{name}-999-{'0' * 10}"
                )
                head = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": node}}
                made.append(head | {"template": template})
        else:
            config = spec["advanced"]["horizontalPodAutoscalerConfig"]
            head = {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler"}
            scaler = {"scaleTargetRef": spec["scaleTargetRef"], "behavior": config.get("behavior")}
            scaler |= {
                "minReplicas": spec["minReplicaCount"],
                "maxReplicas": spec["maxReplicaCount"],
            }
            made.append(head | {"metadata": {"name": config["name"]}, "spec": scaler})
            url = OPERATED["monitoring"]["prometheus"]["url"]
            assert {trigger["metadata"]["serverAddress"] for trigger in spec["triggers"]} == {url}
    assert len(made) == 5
    namespace.validate(*made)
    assert len(namespace.get("podmonitors,prometheusrules", "--selector=release=prometheus")) == 4


def test_an_upgrade_keeps_the_autoscalers_number(namespace):
    values = MONITORED | {"decode": {"autoscaling": {"enabled": True}}}
    namespace.install(**values)
    namespace.run("kubectl", "scale", "deployment/llm-kvferry-decode", "--replicas=3")
    namespace.install(engine={"args": ["--seed=1"]}, **values)
    assert namespace.get("deployment", "llm-kvferry-decode")["spec"]["replicas"] == 3


def test_the_server_would_refuse_a_bad_object(namespace):
    with pytest.raises(Failed, match="Unsupported value"):
        namespace.install(router={"service": {"type": "Nonsense"}})


def test_the_values_in_the_docs_install_and_uninstall(namespace):
    texts = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/deployment.md").read_text())
    first, *others = map(yaml.safe_load, texts)
    for values in others:
        render(**values)
    namespace.install(**first)
    assert len(namespace.get("deployments")) == 3
    namespace.run("helm", "uninstall", "llm")
    assert not namespace.get("deployments,services,secrets,networkpolicies,poddisruptionbudgets")
