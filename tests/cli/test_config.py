"""`--config`: one file for a whole fleet, and what a mistake in it gets."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from kvferry.launch import ENGINES, RayOptions
from kvferry.launch.engines.base import flags_by_role
from kvferry.launch.ray.detached import decode_on_head, encode_for_head
from tests.cli.running import options_of_up, run

FLEET = """\
# The café's fleet.
model: ./model
prefill: 2
port: 8100
api_key: 0123
no-overlap: yes
queue-timeout: 1e1
allowed-origins: ["https://a.example"]
tenants: tenants.toml
log-dir: ../logs
engine-flags: &common
  max_model_len: 8K
  enable-prefix-caching: false
  disable-log-stats: false
  enable-lora: true
  lora-modules: [one=./one, two=/two]
  kv-transfer-config: {kv_connector_extra_config: {lease_s: 60}}
prefill-flags:
  tp: 2
decode-flags: -tp 4 --max-num-seqs 9
"""


@pytest.fixture
def config(tmp_path):
    def config(text, encoding="utf-8"):
        (path := tmp_path / "fleet.yaml").write_bytes(text.encode(encoding))
        return "--config", path

    (tmp_path / "tenants.toml").write_text('[a]\nkey = "k"')
    return config


def bomb(items):
    levels = (f"  a{n + 1}: &a{n + 1} {items.replace('*', f'*a{n} ')}" for n in range(30))
    return "\n".join(["engine-flags:", "  a0: &a0 {x: 1}", *levels])


def values(options, flag):
    by_role = flags_by_role(options, ENGINES[options.engine].read_flags)
    return [flags.value(flag) for flags in by_role.values()]


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_a_file_sets_the_fleet_the_router_and_the_engines(config, tmp_path, encoding, end):
    options = options_of_up(*config(FLEET.replace("\n", end), encoding))
    assert (options.model, options.log_dir) == (f"{tmp_path}/model", tmp_path.parent / "logs")
    assert (options.prefill, options.decode, options.port) == (2, 1, 8100)
    settings = options.router.settings
    assert (settings.api_key, settings.overlap_tokens, settings.queue_timeout_s) == (
        "0123",
        None,
        10,
    )
    assert (settings.allowed_origins, settings.tenants[0].key) == (("https://a.example",), "k")
    assert options.engine_flags == [
        *("--max-model-len=8K", "--no-enable-prefix-caching", "--enable-lora"),
        *("--lora-modules", f"one={tmp_path}/one", "two=/two"),
        '--kv-transfer-config={"kv_connector_extra_config": {"lease_s": 60}}',
    ]
    assert values(options, "--tensor-parallel-size") == ["2", "4"]


def test_the_command_line_wins(config):
    words = ["org/m", "--port=1", "--overlap", "--prefill-flags=--max-model-len 5"]
    engines = ["--tensor-parallel-size", "8", "--max-model-len", "7"]
    options = options_of_up(*config(FLEET), *words, "--", *engines)
    assert (options.model, options.port, options.router.settings.overlap_tokens) == (
        "org/m",
        1,
        2048,
    )
    assert values(options, "--tensor-parallel-size") == ["8", "8"]
    assert values(options, "--max-model-len") == ["5", "7"]
    assert values(options, "--max-num-seqs") == [None, "9"]


def test_json_anchors_and_lists_work(config):
    text = json.dumps({"ray": True, "ray-bundle": {"CPU": 8}, "capture": 1, "layers": [2, "last"]})
    options = options_of_up(*config(text))
    assert (options.ray, options.layers) == (RayOptions("auto", '{"CPU": 8}'), "2,last")
    text = "engine: sglang\nprefill-flags: &a {tp: 2, seed: 1}\ndecode-flags: {<<: *a, tp: 4}"
    options = options_of_up(*config(text))
    assert (values(options, "--tp-size"), values(options, "--seed")) == (["2", "4"], ["1", "1"])


def test_a_mapping_that_overrides_an_anchor_can_be_used_twice(config):
    text = "prefill-flags: &a {tp: 2}\nengine-flags: {<<: *a, tp: 4}\ndecode-flags: {seed: 1}"
    assert values(options_of_up(*config(text)), "--tensor-parallel-size") == ["2", "4"]


@pytest.mark.parametrize(
    ("engine", "text", "words"),
    [
        ("vllm", "{x: {eps: 1e-5, n: '1e3', k: 1_0}}", ['--x={"eps": 1e-05, "n": "1e3", "k": 10}']),
        ("vllm", "{x: {on: no, d: 2024-01-01}}", ['--x={"on": false, "d": "2024-01-01"}']),
        ("vllm", "{no-enforce-eager: false}", ["--enforce-eager"]),
        ("vllm", "|\n  --a 1 \\\n  --b 2", ["--a", "1", "--b", "2"]),
        ("vllm", "--a 1 \\\n  --b 2", ["--a", "1", "--b", "2"]),
        ("sglang", "{allow-local-media-files: false, x: false}", ["--no-allow-local-media-files"]),
    ],
)
def test_the_engines_get_what_was_meant(config, engine, text, words):
    assert options_of_up(*config(f"engine-flags: {text}"), "--engine", engine).engine_flags == words


def test_the_router_takes_a_file_too(config, monkeypatch):
    monkeypatch.setattr("uvloop.run", lambda serving: serving.close())
    monkeypatch.setattr("kvferry.router.server.calm_garbage_collector", lambda: None)
    monkeypatch.setattr("kvferry.cli.router.log_requests_to", lambda _: None)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    pools = []
    monkeypatch.setattr(
        "kvferry.launch.RouterOptions.make_router", lambda _, pool, *__, **___: pools.append(pool)
    )
    text = "port: 0\nprefill: [http://127.0.0.1:1, http://127.0.0.1:2]\ndecode: http://127.0.0.1:3"
    assert run("router", *config(text), "--prefill", "http://127.0.0.1:4")[0] == 0
    assert [(one.role, one.url[-1]) for one in pools[0].engines] == [
        ("prefill", "4"),
        ("decode", "3"),
    ]
    assert "`engine-flags` is not a known key" in run("router", *config("engine-flags: {}"))[1]


def test_the_options_reach_a_ray_head_whole(config):
    words = ["--ray", "127.0.0.1:1", "--tls-cert", "cert.pem", "--queue-timeout", "inf"]
    options = options_of_up(*config(FLEET), *words)
    got = decode_on_head(encode_for_head(options))
    assert (got.ray.address, got.router.tls) == ("auto", (Path.cwd() / "cert.pem", None))
    settings = got.router.settings
    assert (settings.tenants[0].key, settings.queue_timeout_s) == ("k", float("inf"))
    assert replace(got, ray=options.ray, router=options.router) == options


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nprefil: 2", "line 2: `prefil` is not a known key. Did you mean `prefill`?"),
        ("tensor-parallel-size: 2", "An engine's flags go under `engine-flags`"),
        ("port: many", "line 1: `port`: "),
        ("decode: 0", "line 1: `decode`: "),
        ("prefill: {tp: 2}", "`prefill`: it must be one value"),
        ("demo: maybe", "`demo`: it must be true or false"),
        ("engine: tgi", "`engine`: 'tgi' is not one of"),
        ("policy: dice", "line 1: `policy`: "),
        ("allowed-origins: https://a", "`allowed-origins`: it must be a JSON list"),
        ("api-key:", "`api-key`: it has no value"),
        ("port: 1\nport: 2", "line 2: `port` is given twice"),
        ("resume: true\nno-resume: true", "line 2: `no-resume` sets what an earlier line"),
        ("engine-flags:\n  seed: 1\n  port: 1", "line 3: `port`: --port cannot be passed"),
        ("engine-flags:\n  config: a.yaml", "--config cannot be passed"),
        ("engine-flags: &a\n  x: *a", "contains itself"),
        (bomb("[*,*,*,*]"), "too long once its aliases are expanded"),
        (bomb("{<<: [*,*,*,*]}"), "too long once its aliases are expanded"),
        ("api-key: ${sesame}", "`api-key`: variables are not expanded"),
        ("api-key: !env sesame", "`api-key`: tags such as"),
        ("engine-flags: {x: !!bool sesame}", "`x`: it must be true or false"),
        ("engine-flags: {x: {a: 010}}", "`x`: quote a value such as 010"),
        ("engine-flags: {x: {a: 1, a: 2}}", "`x`: one of its keys is given twice"),
        (
            "engine: sglang\nengine-flags: {x: true}\ndecode-flags: {x: false}",
            "cannot be turned off",
        ),
        ("engine-flags:\n\tseed: 1", r"line 2: this is not YAML: found character '\t'"),
        ("port:\xa01\ndecode: 2", "no-break spaces"),
        ("engine-flags:\n\xa0\xa0seed: 1", "line 2: The file has no-break spaces"),
        ("# nothing", "is empty"),
        ("- port: 1", "line 1: expected lines such as"),
        ("[" * 5000, "nested too deeply"),
        ("api-key:sesame", "with a space after"),
        ("api-key: *sesame", "line 1: this is not YAML"),
        ("api-key: 'sesame\nport: 1", "in what begins on line 1"),
        ("api-key: sesame: x", "line 1: this is not YAML"),
        ("api-key sesame: x", "`api-key...` is not a known key"),
        ("port: 1\n  api-key:sesame", "`port`: its value runs on to the next line"),
        ('api-key: " sesame"', "has spaces"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistake_is_named_with_its_file_and_no_secret(config, text, message):
    words = config(text)
    code, output = run("up", *words)
    assert code == 1 and message in output and str(words[1]) in output and "sesame" not in output


def test_a_file_that_cannot_be_read_is_named(config, tmp_path):
    assert "is not text in UTF-8" in run("up", *config(FLEET, "cp1252"))[1]
    assert "No such file" in run("up", "--config", tmp_path / "missing.yaml")[1]
    assert "`engine-flags` in the file" in run("up", "--", "--config", "vllm.yaml")[1]
