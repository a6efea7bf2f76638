"""Helm and the other programs, from where `make test-slow` puts them or else from PATH."""

import json
import os
import shutil
import subprocess
import sys

import yaml

from tests.support.isolation import ROOT, lacks

CHART = ROOT / "deploy/chart"
REQUIRED = {"model": "Qwen/Qwen3-0.6B", "image": {"repository": "kvferry"}}
MONITOR = {"app": "prometheus"}
# What the autoscalers and the alerts need.
MONITORED = {
    "networkPolicy": {"monitors": [{"podSelector": {"matchLabels": MONITOR}}]},
    "monitoring": {"podMonitors": True, "prometheus": {"url": "http://prometheus.invalid:9090"}},
}


class Failed(Exception):
    """With what the program wrote to standard error."""


def find(name):
    folder = f"{sys.prefix}/kubernetes/bin"
    return shutil.which(name, path=folder) or shutil.which(name) or lacks(name)


def run(name, *words, stdin=None, kubeconfig=os.devnull):
    """Its output. It is given none of the user's variables, so it cannot find their cluster."""
    env = {key: os.environ[key] for key in ("PATH", "XDG_CONFIG_HOME")}
    env |= {"HOME": env["XDG_CONFIG_HOME"], "KUBECONFIG": str(kubeconfig)}
    command = [find(name), *map(str, words)]
    done = subprocess.run(command, input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        raise Failed(done.stderr + done.stdout)
    return done.stdout


def render(**values):
    """The objects of the release `llm`, by kind and by role or else name."""
    words = ["template", "llm", CHART, "--namespace", "serving", "--values", "-"]
    objects = yaml.safe_load_all(run("helm", *words, stdin=json.dumps(REQUIRED | values)))
    return {
        (one["kind"], one["metadata"]["name"].removeprefix("llm-kvferry-")): one
        for one in filter(None, objects)
    }


def template_of(objects, role, node="leader"):
    if group := objects.get(("LeaderWorkerSet", f"{role}-lws")):
        return group["spec"]["leaderWorkerTemplate"][f"{node}Template"]
    return objects["Deployment", role]["spec"]["template"]


def pod_of(objects, role, node="leader"):
    return template_of(objects, role, node)["spec"]


def container_of(objects, role, node="leader"):
    [container] = pod_of(objects, role, node)["containers"]
    return container
