"""The Dockerfile's steps, replayed in a folder. No image is built."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv

import pytest

from tests.support.isolation import ROOT

pytestmark = pytest.mark.long

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")


def steps(instruction):
    return re.findall(rf"(?m)^{instruction} (.*)", DOCKERFILE)


def test_the_base_is_the_newest_vllm_that_is_tested():
    version = re.search(r"(?m)^NEWEST_VLLM := (.*)", (ROOT / "Makefile").read_text())[1]
    assert f"VLLM_IMAGE=vllm/vllm-openai:v{version}" in steps("ARG")


def copy_context(folder):
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    ignored = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    for *sources, target in map(str.split, steps("COPY")):
        (folder / target).mkdir(parents=True, exist_ok=True)
        for source in sources:
            assert f"!{source}" in rules
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, folder / target, ignore=ignored, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, folder / target)


@pytest.mark.parametrize("extras", ["", "nixl,mooncake"])
def test_what_it_copies_is_enough_to_install(tmp_path, extras):
    copy_context(tmp_path)
    # Like the base image, this has the dependencies already. It borrows them from our environment.
    venv.create(image := tmp_path / "image", with_pip=True)
    [site] = image.glob("lib/*/site-packages")
    (site / "base.pth").write_text(sysconfig.get_path("purelib"))
    path = f"{image / 'bin'}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"PATH": path, "PIP_NO_DEPS": "1", "EXTRAS": extras}
    for step in steps("RUN"):
        subprocess.run(["sh", "-c", step], cwd=tmp_path, env=env, check=True)

    assert not [*site.glob("mooncake*"), *site.glob("nixl*")]  # The base has both.
    assert list(site.glob("kvferry/transport/_native*.so"))
    assert list(site.glob("kvferry/router/_native*.so"))
    assert (site / "kvferry/router/telemetry/page/static/index.html").exists()
    program, *words = json.loads(*steps("ENTRYPOINT")) + json.loads(*steps("CMD"))
    assert "router" in subprocess.check_output([image / "bin" / program, *words], text=True)
