"""vLLM's own load tool, `vllm bench serve`, against `kvferry router` before real engines."""

import json
import subprocess
import sys

import pytest

from tests.launch.command import Command

pytestmark = pytest.mark.long

SECRET = {"KVFERRY_SECRET": "the load test's own secret value"}
KV = {
    "kv_connector": "KVFerryConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"host": "127.0.0.1"},
}
REQUESTS = 32
INPUT_TOKENS = 128
OUTPUT_TOKENS = 8
# The `vllm` command does not start in the CPU build, so this calls what `vllm bench serve` calls.
BENCH_SERVE = """
from vllm.benchmarks.serve import add_cli_args, main
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = FlexibleArgumentParser()
add_cli_args(parser)
main(parser.parse_args())
"""


@pytest.fixture(scope="module")
def fleet(engines, models, tmp_path_factory):
    # With no prefix cache, decode pulls every prompt but for its last token.
    flags = ("--served-model-name", "tiny", "--no-enable-prefix-caching")
    started = [engines.start(models.llama(), *flags, kv=KV, env=SECRET) for _ in range(2)]
    prefill, decode = (engine.wait_ready() for engine in started)
    words = ["router", "--prefill", prefill.url, "--decode", decode.url, "--port", "0"]
    with Command(words, tmp_path_factory.mktemp("router"), env=SECRET) as router:
        url = router.wait_for(r"serving at (\S+)/v1")[1]
        router.wait_for(r"(?s)is ready.*is ready")
        yield url, prefill, decode
    for engine in started:
        engine.kill()


def bench_serve(folder, *flags):
    argv = [sys.executable, "-c", BENCH_SERVE, *flags, "--served-model-name", "tiny"]
    argv += ["--dataset-name", "random", "--num-prompts", REQUESTS, "--max-concurrency", 8]
    argv += ["--random-input-len", INPUT_TOKENS, "--random-output-len", OUTPUT_TOKENS]
    argv += ["--ignore-eos", "--disable-tqdm", "--save-result", "--save-detailed"]
    argv += ["--result-dir", folder, "--result-filename", "result.json"]
    ran = subprocess.run([str(word) for word in argv], capture_output=True, text=True, timeout=120)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return json.loads((folder / "result.json").read_text())


@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "/v1/completions"), ("openai-chat", "/v1/chat/completions")]
)
def test_no_request_fails_and_every_cache_is_handed_off(fleet, models, tmp_path, backend, path):
    url, prefill, decode = fleet
    pulls = decode.metric("kvferry_pulls_total", outcome="ok")
    pulled_tokens = decode.metric("kvferry_pulled_tokens_total")
    pulled_bytes = decode.metric("kvferry_pulled_bytes_total")

    flags = ("--base-url", url, "--backend", backend, "--endpoint", path, "--model", models.llama())
    result = bench_serve(tmp_path, *flags)

    assert not any(result["errors"])
    assert (result["completed"], result["failed"]) == (REQUESTS, 0)
    assert result["output_lens"] == [OUTPUT_TOKENS] * REQUESTS
    decode.wait_metric("kvferry_pulls_total", pulls + REQUESTS, outcome="ok")
    pulled_tokens += result["total_input_tokens"] - REQUESTS
    decode.wait_metric("kvferry_pulled_tokens_total", pulled_tokens)
    assert decode.metric("kvferry_pulled_bytes_total") > pulled_bytes
    prefill.wait_metric("kvferry_held_blocks", 0)
