"""`kvferry up` and `kvferry router` take the same router options, and each reaches the router."""

import dataclasses

import pytest
import typer.main

from kvferry import launch
from kvferry.cli.app import app
from kvferry.cli.router_flags import RouterFlags
from kvferry.launch.up import _with_router_settings
from kvferry.router import Settings
from tests.cli.running import options_of_up, run

COMMANDS = typer.main.get_command(app).commands
OWN = {"prefill", "decode", "capture", "config"}  # They mean something else to `up`.


def test_up_has_each_of_the_routers_options():
    def spellings(command):
        params = [one for one in COMMANDS[command].params if one.name not in OWN]
        return {(*one.opts, *one.secondary_opts, one.help) for one in params}

    assert spellings("router") <= spellings("up")
    assert len(spellings("router")) == len(dataclasses.fields(RouterFlags))


def test_each_setting_has_a_flag_with_its_default():
    assert RouterFlags().options() == launch.RouterOptions()
    flags = {one.name for one in dataclasses.fields(RouterFlags)}
    settings = {one.name.removesuffix("_s") for one in dataclasses.fields(Settings)}
    assert settings - flags == {"secret", "loopback_only"}


def test_the_flags_of_up_reach_its_router():
    words = "--policy round-robin --no-overlap --queue-timeout 7 --silence-timeout 9 --workers 3"
    options = options_of_up(*words.split(), "--drain-timeout=4", '--allowed-origins=["*"]')
    wanted = Settings("round-robin", overlap_tokens=None, queue_timeout_s=7, allowed_origins=("*",))
    assert options.router.settings == wanted
    assert (options.router.probing.silence_s, options.router.grace_s) == (9, 4)
    assert options.router_workers == options_of_up("--router-workers=3").router_workers == 3


def test_the_router_takes_the_engines_values_unless_it_has_its_own():
    engines = ["--allowed_origins", '["https://a"]', "--sse-keep-alive-interval=5"]
    engines += ["--allow-credentials", "--otlp-traces-endpoint", "http://127.0.0.1:1"]
    assert options_of_up("--", *engines).router.settings == Settings(
        allowed_origins=("https://a",),
        sse_keep_alive_interval_s=5,
        allow_credentials=True,
        otlp_traces_endpoint="http://127.0.0.1:1",
    )
    own = options_of_up("--sse-keep-alive-interval=0", "--", *engines, "--no-allow-credentials")
    settings = own.router.settings
    assert (settings.sse_keep_alive_interval_s, settings.allow_credentials) == (0, False)


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        ("-- --api-key e", (None, None)),
        ("--api-key r -- --api-key e", ("r", "e")),
        ("--engine sglang -- --api-key e", ("e", "e")),
        ("--engine sglang --api-key r -- --api-key e", ("r", "e")),
    ],
)
def test_the_engines_key_is_used_only_by_a_router_that_asks_for_a_key(words, keys):
    settings = _with_router_settings(options_of_up(*words.split())).router.settings
    assert (settings.api_key, settings.engine_key) == keys


@pytest.mark.parametrize("words", [[], ["--", "--api-key=e"]])
@pytest.mark.parametrize(("own", "sent"), [("", None), ("r", "e")])
def test_a_key_in_the_environment_does_not_open_guarded_engines(monkeypatch, words, own, sent):
    monkeypatch.setenv("KVFERRY_API_KEY", own)
    monkeypatch.setenv("KVFERRY_ENGINE_KEY", "for the doctor")
    monkeypatch.setenv("VLLM_API_KEY", "overridden" if words else "e")
    assert _with_router_settings(options_of_up(*words)).router.settings.engine_key == sent


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--allowed-origins", "https://a"], "must be a JSON list"),
        (["--tls-key", "key.pem"], "it needs --tls-cert"),
        (["--tls-cert", "missing.pem"], "cannot load the TLS certificate"),
        (["--decode-flags", "--chat-template 'a"], "--decode-flags: No closing quotation"),
        (["--decode-flags", "4", "--", "-tp"], "'4' is not an engine flag"),
        (["--decode-flags", "--port 1"], "--port cannot be passed to the engines"),
        (["--decode-flags", "--api-key a"], "the same --api-key"),
        (["--capture-flags", "-tp 2"], "it needs --capture"),
    ],
)
def test_mistakes_are_named(words, message):
    code, output = run("up", *words)
    assert code != 0 and message in output
