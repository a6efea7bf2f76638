"""The resources that each engine reserves on Ray, and the settings sent to its node. No I/O."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvferry.errors import ConfigError
from kvferry.launch.options import RouterOptions, UpOptions
from kvferry.router import Role

Bundle = dict[str, float]

_FORWARDED_PREFIXES = ("KVFERRY_", "VLLM_", "SGLANG_", "NCCL_", "UCX_", "HF_", "OTEL_")
_ROUTERS_KEYS = ("KVFERRY_API_KEY", "KVFERRY_ENGINE_KEY")  # A detached `up` has them as options.
# This machine's paths, cores and identity. Only the Hub's `_CACHE` variables are all paths.
_OF_THIS_HOST = re.compile(
    r".*_(HOST_IP|DIR|ROOT|PATH|THREADS_BIND)"
    r"|HF_(HOME|.*_CACHE)|(NCCL|UCX)_.*_FILE|NCCL_(HOME|HOSTID|COMM_ID)"
)
# Nodes usually name their network devices alike, but one that says otherwise knows best.
_NAMES_DEVICES = re.compile(r"(NCCL|UCX)_.*(IFNAME|HCA|DEVICES|GID_INDEX)")
_LEAST_AMOUNT, _MOST_AMOUNT = 1e-4, 1e14  # Ray counts ten-thousandths, in 64 bits.


@dataclass(frozen=True)
class LaunchRequest:
    """What an actor needs to start its engine.

    It is a call's argument, because Ray would show a runtime environment in command lines.
    """

    options: UpOptions = field(repr=False)  # For one engine.
    env: dict[str, str] = field(repr=False)
    bundle: Bundle


def make_request(
    options: UpOptions, role: Role, env: Mapping[str, str], bundle: Bundle
) -> LaunchRequest:
    prefill, decode, capture = (int(role == one) for one in ("prefill", "decode", "capture"))
    options = replace(options, prefill=prefill, decode=decode, capture=capture)
    # The router's keys are not for other nodes.
    return LaunchRequest(replace(options, router=RouterOptions()), forwarded(env), bundle)


def forwarded(env: Mapping[str, str]) -> dict[str, str]:
    """The variables that another node is sent. They hold secrets."""
    return {
        name: value
        for name, value in env.items()
        if name.startswith(_FORWARDED_PREFIXES)
        and not _OF_THIS_HOST.fullmatch(name)
        and name not in _ROUTERS_KEYS
    }


def node_environment(own: Mapping[str, str], sent: Mapping[str, str]) -> dict[str, str]:
    devices = {name: value for name, value in own.items() if _NAMES_DEVICES.fullmatch(name)}
    return {**own, **sent, **devices}


def read_bundle(text: str) -> Bundle:
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict) or not all(map(_is_amount, given.values())):
        raise ConfigError(f'--ray-bundle must be JSON like {{"CPU": 8}}, not {text!r}')
    if given.get("GPU", 0) % 1:
        raise ConfigError("--ray-bundle must ask for whole GPUs: engines on Ray cannot share one")
    return given


def _is_amount(value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return value == 0 or _LEAST_AMOUNT <= value <= _MOST_AMOUNT


def choose_bundle(ranks: int, given: Bundle, on_gpus: bool) -> Bundle:
    bundle = {"CPU": ranks, "GPU": ranks if on_gpus else 0, **given}
    if 0 < bundle["GPU"] < ranks:
        raise ConfigError(f"the parallel sizes need {ranks} GPUs, and --ray-bundle has fewer")
    if not any(bundle.values()):
        raise ConfigError("--ray-bundle leaves an engine no resource at all")
    return {name: amount for name, amount in bundle.items() if amount}


def describe(bundle: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())


def describe_each(bundles: Sequence[Bundle]) -> str:
    counts = Counter(map(describe, bundles))
    if len(counts) == 1:
        return f"each with {describe(bundles[0])}"
    return ", and ".join(f"{count} with {text}" for text, count in counts.items())


def explain_shortage(bundles: Sequence[Bundle], placed: int, nodes: list[Bundle]) -> str:
    """`nodes` has the resources of each, whether or not they are in use."""
    names = dict.fromkeys(name for bundle in bundles for name in bundle)
    total = describe({name: sum(node.get(name, 0) for node in nodes) for name in names})
    if (room := _count_room(bundles, nodes)) == len(bundles):
        cause = "Other work holds the rest; `ray status` shows how much is free."
    else:
        cause = f"Even with no other work it has room for {room}. Add nodes, or ask for less."
    return (
        f"the Ray cluster placed {placed} of {len(bundles)} engines, {describe_each(bundles)} on "
        f"one node. The cluster has {total} in all. {cause} "
        "If nodes are still being added, raise --ray-wait."
    )


def largest_first(bundles: Sequence[Bundle]) -> list[int]:
    """The order in which to place them, so that small ones do not take the room of large ones."""
    return sorted(range(len(bundles)), key=lambda at: -sum(bundles[at].values()))


def _count_room(bundles: Sequence[Bundle], nodes: list[Bundle]) -> int:
    free, room = [Counter(node) for node in nodes], 0
    for bundle in (bundles[at] for at in largest_first(bundles)):
        for node in free:
            if all(node[name] + 1e-9 >= amount for name, amount in bundle.items()):
                node.subtract(bundle)
                room += 1
                break
    return room
