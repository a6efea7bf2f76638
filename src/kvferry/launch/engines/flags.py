"""The engine flags after `--`, parsed as the engine's own parser does."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvferry.errors import ConfigError

_VLLM_ALIASES = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-pcp": "--prefill-context-parallel-size",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
}
_LOOPBACK_HTTP = "engines serve plain HTTP on loopback, behind the router"
# The flags that `up` must set itself, each with the reason.
RESERVED_FLAGS = {
    "--port": "each engine gets a free port; for the router's, put --port before `--`",
    "--host": "engines listen on loopback; for the router's address, put --host before `--`",
    "--model": "name the model before `--`",
    "--config": "`up` must see the flags to fit its defaults to them, so list them after `--`, or "
    "under `engine-flags` in the file of `up --config`",
    "--device-ids": "`up` divides the GPUs; choose them with CUDA_VISIBLE_DEVICES",
    "--uds": _LOOPBACK_HTTP,
    "--headless": _LOOPBACK_HTTP,
    "--grpc": _LOOPBACK_HTTP,
    "--ssl-keyfile": _LOOPBACK_HTTP,
    "--ssl-certfile": _LOOPBACK_HTTP,
}
# vLLM's other switches have a form with `--no-`. Of SGLang's, only those below have one.
_VLLM_ONLY_ON = (
    *("disable-log-stats", "aggregate-engine-logging", "headless", "grpc"),
    "data-parallel-multi-port-external-lb",
)
SGLANG_NEGATABLE = (
    *("allow-local-media-files", "allow-private-media-hosts", "dcp-replicate-q-proj", "dllm-fdfo"),
    *("enable-decoder-swa-bounded-replay", "enable-dsa-fused-indexer", "enable-tf32-matmul"),
    *("enable-flashmla-prefill-token-packing", "enable-fused-qk-norm-rope", "lora-strict-loading"),
    *("enable-megamoe-for-layernorm-sp", "enable-tp-lm-head-all-to-all", "mm-enable-dp-encoder"),
    *(
        "experts-shared-outer-loras",
        "ple-offload-embedding",
        "speculative-enable-w4a4-mxfp4-megamoe",
    ),
)
_FLAG = re.compile(r"--?[A-Za-z]")  # Not a negative number.


@dataclass
class _Flag:
    name: str
    keys: list[str]  # Of `--name.a.b value`, which sets one key of a JSON flag.
    values: list[str]
    words: list[str] = field(default_factory=list)


class EngineFlags:
    """A list of engine flags, by their full names. A reserved flag raises ConfigError."""

    def __init__(
        self,
        words: Sequence[str],
        aliases: Mapping[str, str] = _VLLM_ALIASES,
        reserved: Mapping[str, str] = RESERVED_FLAGS,
    ) -> None:
        self._flags: list[_Flag] = []
        for word in words:
            if _FLAG.match(word):
                self._flags.append(_read_flag(word, aliases))
            elif self._flags:
                self._flags[-1].values.append(word)
            else:
                raise ConfigError(f"{word!r} is not an engine flag: name the model before `--`")
            self._flags[-1].words.append(word)
        for flag in self._flags:
            if reason := reserved.get(flag.name):
                raise ConfigError(f"{flag.name} cannot be passed to the engines: {reason}")

    @property
    def names(self) -> list[str]:
        return [flag.name for flag in self._flags]

    def has(self, name: str) -> bool:
        return any(name in (one, _plain(one)) for one in self.names)

    def is_on(self, name: str) -> bool:
        """Whether the last use of a switch, if there is one, turns it on."""
        uses = (one for one in reversed(self.names) if _plain(one) == name)
        return next(uses, None) == name

    def also_in(self, other: "EngineFlags") -> list[str]:
        """The words of those flags that `other` has too."""
        return self.words(*(name for name in self.names if not other.has(_plain(name))))

    def missing(self, defaults: Mapping[str, str | None]) -> list[str]:
        """The words of the defaults that the user has not replaced."""
        return [
            name if value is None else f"{name}={value}"
            for name, value in defaults.items()
            if not self.has(name)
        ]

    def value(self, name: str) -> str | None:
        """The first value of the flag's last use."""
        return next(iter(self.values(name)), None)

    def values(self, name: str) -> list[str]:
        """The values of the flag's last use."""
        uses = [flag.values for flag in self._flags if flag.name == name and flag.values]
        return uses[-1] if uses else []

    def count(self, name: str, default: int = 1) -> int:
        text = self.value(name)
        if text is None:
            return default
        if not text.isdecimal() or int(text) < 1:
            raise ConfigError(f"{name} must be a positive whole number, not {text!r}")
        return int(text)

    def json_object(self, name: str) -> dict[str, Any]:
        """All uses of a JSON flag, whole or dotted, as one object."""
        result: dict[str, Any] = {}
        for flag in self._flags:
            if flag.name == name:
                result = merged(result, _read_object(flag))
        return result

    def words(self, *without: str) -> list[str]:
        """The command line again, without the named flags."""
        return [word for flag in self._flags if flag.name not in without for word in flag.words]


def spell_flag(engine: str, key: str, value: bool | list[str]) -> list[str]:
    """The words for one key of an engine's YAML file."""
    flag = f"-{key}" if engine == "vllm" and f"-{key}" in _VLLM_ALIASES else f"--{key}"
    if value is False:
        plain = key.removeprefix("no-")
        can_negate = plain not in _VLLM_ONLY_ON if engine == "vllm" else plain in SGLANG_NEGATABLE
        return [f"--no-{key}" if key == plain else f"--{plain}"] if can_negate else []
    if value is True:
        return [flag]
    return [f"{flag}={value[0]}"] if len(value) == 1 else [flag, *value] if value else []


def merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in over.items():
        nested = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if nested else value
    return result


def _plain(name: str) -> str:
    return name.replace("--no-", "--", 1)


def _read_flag(word: str, aliases: Mapping[str, str]) -> _Flag:
    head, equals, value = word.partition("=")
    name, *keys = head.split(".")
    name = name.replace("_", "-")
    return _Flag(aliases.get(name, name), keys, [value] if equals else [])


def _read_object(flag: _Flag) -> dict[str, Any]:
    if len(flag.values) != 1:
        raise ConfigError(f"{flag.name} takes one value; quote JSON in the shell")
    value: Any
    try:
        value = json.loads(flag.values[0])
    except ValueError:
        value = flag.values[0]
    for key in reversed(flag.keys):
        value = {key: value}
    if not isinstance(value, dict):
        raise ConfigError(f"{flag.name} must be a JSON object, not {flag.values[0]!r}")
    return value
