"""What the chart renders, and what it refuses."""

import json
import tomllib

import msgspec
import pytest
import yaml

from kvferry.engines.sglang.settings import VARIABLE, SglangSettings
from kvferry.engines.vllm import CONNECTOR_NAME, FORCING_PROCESSOR
from kvferry.engines.vllm.settings import read_settings
from kvferry.launch.engines.flags import EngineFlags
from kvferry.launch.engines.vllm import capture_flags
from kvferry.transport import BUILT_IN
from tests.support.isolation import ROOT
from tests.system.deploy.programs import (
    CHART,
    MONITOR,
    MONITORED,
    Failed,
    container_of,
    pod_of,
    render,
    run,
    template_of,
)

pytestmark = pytest.mark.slow

ROLES = ("prefill", "decode", "router")
SCALED = {"autoscaling": {"enabled": True}}


def settings_of(objects, role):
    args = container_of(objects, role)["args"]
    config = json.loads(args[args.index("--kv-transfer-config") + 1])
    assert (config["kv_connector"], config["kv_role"]) == (CONNECTOR_NAME, "kv_both")
    return read_settings(config["kv_connector_extra_config"])


def admits(objects, labels, role, port):
    """Whether the role's policy lets a pod of the same namespace reach this port."""

    def is_peer(peer):
        return peer["podSelector"].get("matchLabels", {}).items() <= labels.items()

    policy = objects["NetworkPolicy", role]["spec"]
    assert policy["podSelector"]["matchLabels"] == labels_of(objects, role)
    return any(
        (not rule.get("from") or any(map(is_peer, rule["from"])))
        and (not rule.get("ports") or {"port": port} in rule["ports"])
        for rule in policy["ingress"] or ()
    )


def labels_of(objects, role):
    return template_of(objects, role)["metadata"]["labels"]


def variables_of(objects, role):
    listed = container_of(objects, role)["env"]
    variables = {one["name"]: one.get("value") for one in listed}
    assert len(variables) == len(listed)  # Server-side apply refuses a name that comes twice.
    return variables


def test_a_router_gets_its_workers():
    assert "--workers=3" in container_of(render(router={"workers": 3}), "router")["args"]


def test_lint_and_version():
    run("helm", "lint", "--strict", CHART, "--set", "model=m,image.repository=r")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == project["version"]


@pytest.mark.parametrize(
    "transport", ["auto", "nixl, tcp", *sorted(BUILT_IN.keys() - {"ipc", "shm"})]
)
def test_the_connector_takes_each_transport(transport):
    settings = settings_of(render(transport=transport, trustedNetwork=True), "decode")
    assert (settings.transport, settings.trusted_network) == (transport, True)


def test_ipc_needs_no_trusted_network():
    settings = settings_of(render(transport="ipc,tcp"), "decode")
    assert (settings.transport, settings.trusted_network) == ("ipc,tcp", False)


def test_a_role_adds_to_what_all_engines_get():
    odd = ['{"a": "b: #c"}', "two\nlines", "{{ .Values }}", ""]
    objects = render(
        engine={"args": ["--seed", 10**6], "settings": {"lease_s": 60, "spill_bytes": 1 << 34}},
        decode={"args": odd, "settings": {"spill_bytes": 0}, "forcedTokens": False, "replicas": 0},
    )
    prefill, decode = (container_of(objects, role)["args"] for role in ("prefill", "decode"))
    assert prefill[-3:] == [f"--logits-processors={FORCING_PROCESSOR}", "--seed", "1000000"]
    assert decode[-6:] == ["--seed", "1000000", *odd]
    assert FORCING_PROCESSOR not in "".join(decode)
    assert settings_of(objects, "prefill").spill_bytes == 1 << 34
    settings = settings_of(objects, "decode")
    assert (settings.lease_s, settings.spill_bytes, settings.trusted_network) == (60, 0, False)
    assert objects["Deployment", "decode"]["spec"]["replicas"] == 0


def test_an_engine_is_probed_where_a_stuck_step_shows():
    objects = render()
    for role in ("prefill", "decode"):
        container, settings = container_of(objects, role), settings_of(objects, role)
        ports = {one["name"]: one["containerPort"] for one in container["ports"]}
        probed = [
            ports[container[f"{kind}Probe"]["httpGet"]["port"]]
            for kind in ("startup", "readiness", "liveness")
        ]
        assert probed == [settings.probe_http_port, settings.probe_port, settings.probe_port]
        assert {f"--port={settings.probe_http_port}", "--shutdown-timeout=120"} < {
            *container["args"]
        }


def test_no_pod_is_killed_while_it_drains():
    objects = render(engine={"drainSeconds": 500}, router={"drainSeconds": 700})
    assert "--shutdown-timeout=500" in container_of(objects, "decode")["args"]
    assert pod_of(objects, "decode")["terminationGracePeriodSeconds"] > 500
    router = container_of(objects, "router")
    assert "--drain-timeout=700" in router["args"]
    sleep_s = router["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pod_of(objects, "router")["terminationGracePeriodSeconds"] > 700 + sleep_s


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_who_reaches_an_engine(role, trusted):
    objects = render(trustedNetwork=trusted, **MONITORED)
    settings = settings_of(objects, role)
    senders = {settings.port, settings.port + 15}
    statuses = {settings.status_port, settings.status_port + 15}
    ours = {8000, *senders, *statuses}
    ports = {*ours, 40000}

    def reached(labels):
        return {port for port in ports if admits(objects, labels, role, port)}

    assert reached(labels_of(objects, "router")) == ours
    for engine in ("prefill", "decode"):
        assert reached(labels_of(objects, engine)) == (ports if trusted else senders | statuses)
    assert reached(MONITOR) == {8000}
    assert reached(labels_of(objects, "router") | {"app.kubernetes.io/instance": "other"}) == set()


def test_an_empty_list_of_peers_admits_nobody():
    assert [admits(render(), {}, role, 8000) for role in ROLES] == [False, False, True]
    assert not admits(render(networkPolicy={"clients": []}), {}, "router", 8000)


def test_every_rank_has_its_ports():
    objects = render(
        networkPolicy={"ranksPerPod": 2},
        decode={"nodes": 3, "resources": {"limits": {"nvidia.com/gpu": 8}}},
    )
    router = labels_of(objects, "router")
    for role, ranks in (("prefill", 2), ("decode", 24)):
        reached = [port for port in range(7000, 8000) if admits(objects, router, role, port)]
        assert reached == [*range(7100, 7100 + ranks), *range(7200, 7200 + ranks)]


def test_an_engine_with_no_count_of_gpus_has_the_ports_of_all_ranks():
    objects = render(decode={"resources": {"limits": {"nvidia.com/gpu": 0}}})
    router = labels_of(objects, "router")
    assert [admits(objects, router, role, 7199) for role in ("prefill", "decode")] == [False, True]


def test_a_router_sees_no_gpu():
    assert variables_of(render(), "router")["NVIDIA_VISIBLE_DEVICES"] == "void"
    objects = render(router={"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "none"}]})
    assert variables_of(objects, "router")["NVIDIA_VISIBLE_DEVICES"] == "none"
    assert "NVIDIA_VISIBLE_DEVICES" not in variables_of(objects, "decode")


def test_an_engine_spans_nodes():
    objects = render(decode={"nodes": 2, "replicas": 3, "args": ["-tp", 16]})
    assert ("Deployment", "decode") not in objects
    group = objects["LeaderWorkerSet", "decode-lws"]["spec"]
    assert (group["replicas"], group["leaderWorkerTemplate"]["size"]) == (3, 2)
    leader, worker = (container_of(objects, "decode", node) for node in ("leader", "worker"))
    assert {"--nnodes=2", "--node-rank=$(LWS_WORKER_INDEX)"} < {*leader["args"]}
    assert worker["args"] == [*leader["args"][:-2], "--headless", "-tp", "16"]
    # It serves no HTTP, so nothing may probe it, scrape it or send it requests.
    assert not [key for key in worker if key.endswith("Probe")]
    assert "http" not in [port["name"] for port in worker["ports"]]
    selector = objects["Service", "decode"]["spec"]["selector"]
    assert selector["leaderworkerset.sigs.k8s.io/worker-index"] == "0"
    reaching = [admits(objects, labels_of(objects, role), "decode", 40000) for role in ROLES]
    assert reaching == [False, True, False]


def test_sglang_engines():
    model, name = "a: #b", '"{{ c }}\n'
    objects = render(model=model, engineKind="sglang", engine={"settings": {"weights_id": name}})
    for role in ("prefill", "decode"):
        args = container_of(objects, role)["args"]
        assert args[:2] == ["--model-path", model] and f"--disaggregation-mode={role}" in args
        settings = msgspec.json.decode(variables_of(objects, role)[VARIABLE], type=SglangSettings)
        assert (settings.weights_id, settings.port, settings.probe_port) == (name, 7100, 7300)
    for port in (8000, 8998):
        reaching = [admits(objects, labels_of(objects, role), "prefill", port) for role in ROLES]
        assert reaching == [False, True, port == 8000]


def test_capture_engines():
    objects = render(capture={"layers": [2, 15], "replicas": 2})
    args = container_of(objects, "capture")["args"]
    flag, config = capture_flags({}, [2, 15], EngineFlags([]))
    assert json.loads(args[args.index(flag) + 1]) == json.loads(config)
    assert FORCING_PROCESSOR not in "".join(args)
    url = "dns+http://llm-kvferry-capture.serving.svc.cluster.local.:8000"
    assert f"--capture={url}" in container_of(objects, "router")["args"]
    trainer = {"app": "trainer"}
    assert [port for port in (7100, 7200, 8000) if admits(objects, trainer, "capture", port)] == [
        7100
    ]
    assert ("Service", "capture") not in render(engine=SCALED, **MONITORED)


def test_an_autoscaler_takes_the_place_of_replicas():
    objects = render(decode=SCALED | {"nodes": 2}, router=SCALED, **MONITORED)
    for role in ("decode", "router"):
        target = objects["ScaledObject", role]["spec"]["scaleTargetRef"]
        scaled = objects[target["kind"], target["name"].removeprefix("llm-kvferry-")]
        assert scaled["apiVersion"] == target["apiVersion"] and "replicas" not in scaled["spec"]
    assert objects["Deployment", "prefill"]["spec"]["replicas"] == 1
    assert ("ScaledObject", "prefill") not in objects


def test_each_role_is_scraped_and_the_router_with_its_key():
    objects = render(router={"apiKeySecret": "key"}, **MONITORED)
    for role in ROLES:
        monitor = objects["PodMonitor", role]["spec"]
        assert monitor["selector"]["matchLabels"] == labels_of(objects, role)
        [endpoint] = monitor["podMetricsEndpoints"]
        assert {"name": endpoint["port"], "containerPort": 8000} in container_of(objects, role)[
            "ports"
        ]
        key = {"credentials": {"name": "key", "key": "api-key"}} if role == "router" else None
        assert endpoint.get("authorization") == key


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"model": ""}, "set model"),
        ({"image": {}}, "set image.repository"),
        ({"decode": {"replica": 2}}, "replica"),
        ({"engine": {"args": "--seed 1"}}, "args"),
        ({"transport": "shm"}, "pods do not share /dev/shm"),
        ({"transport": "ipc"}, "pods do not share /dev/shm or GPUs"),
        ({"transport": "ipc, shm"}, "pods do not share /dev/shm or GPUs"),
        ({"transport": "tcp,nixl"}, "nixl needs trustedNetwork"),
        ({"rdmaResources": {"rdma/ib": 1}}, "need trustedNetwork"),
        ({"engine": {"args": ["--port=1"]}}, "the chart decides --port"),
        ({"router": {"args": ["--tls-cert", "a.pem"]}}, "end TLS at an Ingress"),
        ({"decode": {"args": ["--kv_transfer_config.kv_role", "x"]}}, "use `settings`"),
        ({"decode": {"settings": {"status_port": 1}}}, "decode.settings: .* status_port"),
        ({"engine": {"settings": {"probe_port": 1}}}, "the chart decides probe_port"),
        ({"engine": {"settings": {"transport": "nixl"}}}, "use `transport`"),
        ({"router": {"args": ["--drain-timeout", 5]}}, "use `drainSeconds`"),
        ({"router": {"args": ["--workers", 2]}}, "use `workers`"),
        ({"hostNetwork": True}, "hostNetwork: .* needs trustedNetwork"),
        ({"router": {"podLabels": {"app.kubernetes.io/name": "a"}}}, "router.podLabels: the chart"),
        ({"decode": {"nodes": 2, "args": ["--node_rank=1"]}}, "use `nodes`"),
        ({"decode": {"nodes": 2, "args": ["-dph"]}}, "only the first serves HTTP"),
        ({"decode": {"nodes": 101}}, "ports for 100 ranks"),
        ({"capture": {"replicas": 2}}, "set `layers`"),
        ({"decode": {"layers": [1]}}, "only `capture` has layers"),
        ({"capture": {"layers": [1]}, "engine": {"args": ["-sc", "{}"]}}, "use `layers`"),
        ({"capture": {"layers": [1]}, "engineKind": "sglang"}, "cannot capture"),
        ({"engineKind": "sglang", "engine": {"env": [{"name": VARIABLE}]}}, "use `settings`"),
        ({"engineKind": "sglang", "decode": {"args": ["--disaggregation-mode=null"]}}, "its own"),
        ({"monitoring": {"podMonitors": True}}, "networkPolicy.monitors"),
        ({"monitoring": {"alerts": {"enabled": True}}}, "need monitoring.podMonitors"),
        ({"decode": SCALED}, "decode.autoscaling: it needs"),
        (MONITORED | {"decode": {"autoscaling": {"enabled": True, "minReplicas": 5}}}, "is above"),
        (MONITORED | {"router": {"autoscaling": {"enabled": True, "inFlight": 0}}}, "no target"),
    ],
)
def test_bad_values_are_refused_by_name(values, error):
    with pytest.raises(Failed, match=error):
        render(**values)
