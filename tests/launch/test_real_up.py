"""`kvferry up` over real engines."""

import re
import signal
import subprocess

import httpx
import pytest

from tests.cli.running import doctor, run
from tests.support.models import random_prompt
from tests.support.waiting import wait_until


def assert_hands_off(command, seed, **fields):
    """Return the answer."""
    decode_url = command.engines()[1]["url"]

    def pulled_tokens():
        metrics = httpx.get(f"{decode_url}/metrics").text
        return sum(map(float, re.findall(r"(?m)^kvferry_pulled_tokens_total\S* (\S+)", metrics)))

    before = pulled_tokens()
    body = {"prompt": random_prompt(200, seed), "max_tokens": 4, "temperature": 0, **fields}
    reply = httpx.post(f"{command.url}/v1/completions", json=body, timeout=60).raise_for_status()
    wait_until(lambda: pulled_tokens() == before + 199, "the handoff to be counted")
    return reply.json()["choices"][0]["text"]


@pytest.mark.slow
def test_demo_restart_and_stop(up, models):
    command = up(models.llama(), "--demo", "--transport", "tcp", "--", "--served-model-name=tiny")
    command.wait_serving()
    command.wait_for(r"Handed off from prefill to decode: \d+ tokens, [\d,]+ bytes in .* over tcp")
    reuse = command.wait_for(r"Reused from the first turn: (\d+) tokens.* Computed: (\d+)")
    assert int(reuse[1]) > int(reuse[2]) > 0
    curl = command.wait_for(r"curl .*")[0]
    assert '"model":"tiny"' in subprocess.check_output(f"{curl} -sS", shell=True, text=True)

    assert doctor("--url", command.url).troubles == []
    code, output = run("lora", "load", "tuned", models.lora(), "--url", command.url)
    assert code == 1 and "started without --enable-lora" in output

    server = command.server_of(command.engines()[0]["url"])
    children = server.children(recursive=True)
    server.kill()
    command.wait_for(r"(?s)prefill-0 was killed by SIGKILL.*prefill-0 is ready", timeout_s=240)
    assert children and not any(child.is_running() for child in children)
    assert_hands_off(command, seed=1)

    command.process.send_signal(signal.SIGINT)
    assert command.wait_exit() == 0
    assert command.family() == []


@pytest.mark.long
@pytest.mark.timeout(900)
def test_an_engine_of_a_fleet_from_a_file_has_its_adapter_again_after_a_restart(
    up, models, tmp_path
):
    (tmp_path / "fleet.yaml").write_text(
        f"model: {models.llama()}\nworkers: 2\nlocal-prefill: false\n"
        "engine-flags:\n  enable-lora: true\n  enable-prefix-caching: false\n"
        f"  lora-modules: [static={models.lora()}]\n"
    )
    command = up("--config", "fleet.yaml")
    command.wait_serving(timeout_s=400)
    assert run("lora", "load", "tuned", models.lora(), "--url", command.url)[0] == 0
    tuned = assert_hands_off(command, seed=4, model="tuned")
    assert tuned == assert_hands_off(command, seed=4, model="static")
    assert tuned != assert_hands_off(command, seed=4)

    command.server_of(command.engines()[1]["url"]).kill()
    command.wait_for(r"(?s)decode-0 was killed by SIGKILL.*decode-0 is ready", timeout_s=400)
    assert "tuned" in command.engines()[1]["models"]
    assert assert_hands_off(command, seed=4, model="tuned") == tuned


@pytest.mark.long
def test_capture_engines_serve_a_trainer_that_has_only_the_url(up, models):
    from kvferry.hidden import HiddenStateClient
    from tests.hidden.reference import check_sample

    command = up(models.llama(), "--capture", "1", "--layers", "last,0")
    command.wait_serving()
    assert [engine["role"] for engine in command.engines()] == ["capture"]
    with HiddenStateClient(command.url) as client:
        sample = client.fetch(prompt := random_prompt(200))
        assert (sample.layer_ids, client.info().max_tokens) == ((0, 4), 4096)
    check_sample(models.llama(), sample, prompt)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_roles_of_different_tp_hand_off_keep_their_flags_and_do_not_outlive_a_sigkill(up, models):
    def count_ranks(engine):
        server = command.server_of(engine["url"])
        return sum("Worker" in " ".join(one.cmdline()) for one in server.children(recursive=True))

    small = f"--kv-cache-memory-bytes={32 << 20}"
    command = up(models.llama(), "--decode-flags", "-tp 4", "--", "-tp", "2", small)
    command.wait_serving(timeout_s=600)
    assert list(map(count_ranks, command.engines())) == [2, 4]
    assert_hands_off(command, seed=2)

    command.server_of(command.engines()[1]["url"]).kill()
    command.wait_for(r"(?s)decode-0 was killed by SIGKILL.*decode-0 is ready", timeout_s=500)
    assert list(map(count_ranks, command.engines())) == [2, 4]
    assert_hands_off(command, seed=3)
    command.process.kill()
    command.wait_exit()
    wait_until(lambda: not command.family(), "every process to end")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--max-model-len", "9999"], "greater than the derived"),
        (
            ["--kv-transfer-config.kv_connector_extra_config.transport=pigeon"],
            r"ConfigError: .*pigeon",
        ),
    ],
    ids=["parser", "config", "connector"],
)
@pytest.mark.long
def test_the_cause_is_shown_when_an_engine_cannot_start(up, models, flags, cause):
    command = up(models.llama(), "--", *flags)
    assert command.wait_exit(timeout_s=240) == 1
    command.wait_for(cause)
    assert "Traceback" not in command.output and command.family() == []
