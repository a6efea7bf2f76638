"""The plugin's settings: JSON in one variable, since SGLang has no flag for a backend's own."""

import os
from typing import Annotated, Any

import msgspec

from kvferry.errors import ConfigError
from kvferry.transfer import arguments
from kvferry.transport import read_choice

VARIABLE = "KVFERRY_SGLANG"
_TIMEOUT_VARIABLES = {
    "bootstrap_timeout_s": "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT",
    "waiting_timeout_s": "SGLANG_DISAGGREGATION_WAITING_TIMEOUT",
}
_SGLANG_TIMEOUT_S = 300.0  # SGLang's default for both

Text = Annotated[str, msgspec.Meta(min_length=1)]
Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]


class SglangSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The keys of the JSON object in KVFERRY_SGLANG."""

    transport: str = "auto"
    trusted_network: bool = False
    quarantine_share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.25
    host: Text | None = None
    port: Port | None = None
    advertised_host: Text | None = None
    advertised_port: Port | None = None
    status_port: Port | None = None
    probe_port: Port | None = None
    prefill_hosts: tuple[Text, ...] | None = None
    meet_timeout_s: float = 60.0
    lease_s: float = arguments.LEASE_S
    max_hold_s: float = arguments.MAX_HOLD_S
    bootstrap_timeout_s: float | None = None
    waiting_timeout_s: float | None = None
    step_timeout_s: float = 120.0
    weights_id: Text | None = None
    untested_version: Text | None = None
    force_device_path: bool = False  # stage a CPU cache as if it were a GPU's, for tests


def read_settings() -> SglangSettings:
    try:
        given = msgspec.json.decode(os.environ.get(VARIABLE) or "{}", type=dict[str, Any])
        settings = msgspec.convert(given, SglangSettings)
    except (msgspec.DecodeError, UnicodeError) as error:
        known = ", ".join(SglangSettings.__struct_fields__)
        raise ConfigError(f"{VARIABLE}: {error} (it is a JSON object with: {known})") from None
    read_choice(settings.transport)
    for name, seconds in given.items():
        if name.endswith("_s") and seconds is not None:
            arguments.check_seconds(f"{VARIABLE}: {name}", seconds, ConfigError)
    return msgspec.convert(_from_sglang_timeouts(given) | given, SglangSettings)


def _from_sglang_timeouts(given: dict[str, Any]) -> dict[str, float]:
    """SGLang's two time-outs if they are set, and limits of ours that do not cut them short."""
    found = {
        name: seconds
        for name, variable in _TIMEOUT_VARIABLES.items()
        if (seconds := given.get(name) or _read_seconds(variable))
    }
    if found:
        both_s = sum(found.get(name, _SGLANG_TIMEOUT_S) for name in _TIMEOUT_VARIABLES)
        found["max_hold_s"] = min(both_s, arguments.MAX_SECONDS)
    if "bootstrap_timeout_s" in found:
        found["meet_timeout_s"] = found["bootstrap_timeout_s"]
    return found


def _read_seconds(variable: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    try:
        # SGLang's users write a huge number for "never".
        seconds = min(float(text), arguments.MAX_SECONDS)
    except ValueError:
        raise ConfigError(f"{variable} must be a number of seconds, not {text!r:.80}") from None
    return arguments.check_seconds(variable, seconds, ConfigError)
