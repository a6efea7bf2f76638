import pytest

from tests.support.isolation import lacks
from tests.support.sglang import PYTHON
from tests.system.deploy.programs import find
from tests.system.hosts.inside import TIMEOUT_S, run_inside


@pytest.mark.long
@pytest.mark.usefixtures("cpu_vllm")
@pytest.mark.timeout(TIMEOUT_S)
@pytest.mark.parametrize("file", ["pods.py", "spanning_pods.py"])
def test_the_rendered_commands_serve_and_drain(models, tmp_path, file):
    assert find("helm") and find("prometheus")  # A skip in there would pass for success.
    run_inside(f"tests/system/deploy/{file}", models, tmp_path)


@pytest.mark.long
@pytest.mark.timeout(TIMEOUT_S)
def test_the_rendered_sglang_commands_serve_and_drain(models, tmp_path):
    assert find("helm")
    if not PYTHON.exists():
        lacks("SGLang, which `make sglang` installs")
    run_inside("tests/system/deploy/sglang_pods.py", models, tmp_path)
