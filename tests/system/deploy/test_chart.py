"""What the chart renders, and what it refuses."""

import json
import tomllib

import pytest
import yaml

from kvferry.engines.vllm import CONNECTOR_NAME, FORCING_PROCESSOR
from kvferry.engines.vllm.settings import read_settings
from kvferry.transport import BUILT_IN
from tests.support.isolation import ROOT
from tests.system.deploy.programs import CHART, Failed, container_of, pod_of, render, run

pytestmark = pytest.mark.slow

ROLES = ("prefill", "decode", "router")
MONITOR = {"app": "prometheus"}


def settings_of(objects, role):
    args = container_of(objects, role)["args"]
    config = json.loads(args[args.index("--kv-transfer-config") + 1])
    assert (config["kv_connector"], config["kv_role"]) == (CONNECTOR_NAME, "kv_both")
    return read_settings(config["kv_connector_extra_config"])


def admits(objects, labels, role, port):
    """Whether the role's policy lets a pod of the same namespace reach this port."""

    def is_peer(peer):
        return peer["podSelector"].get("matchLabels", {}).items() <= labels.items()

    def is_port(span):
        return span["port"] <= port <= span.get("endPort", span["port"])

    policy = objects["NetworkPolicy", role]["spec"]
    assert policy["podSelector"]["matchLabels"] == labels_of(objects, role)
    return any(
        (not rule.get("from") or any(map(is_peer, rule["from"])))
        and (not rule.get("ports") or any(map(is_port, rule["ports"])))
        for rule in policy["ingress"] or ()
    )


def labels_of(objects, role):
    return objects["Deployment", role]["spec"]["template"]["metadata"]["labels"]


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
    monitors = [{"podSelector": {"matchLabels": MONITOR}}]
    objects = render(trustedNetwork=trusted, networkPolicy={"monitors": monitors})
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
    ],
)
def test_bad_values_are_refused_by_name(values, error):
    with pytest.raises(Failed, match=error):
        render(**values)
