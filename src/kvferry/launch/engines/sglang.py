"""The command line and environment of each SGLang engine."""

import importlib.util
import itertools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import msgspec

from kvferry.engines.sglang.settings import VARIABLE as SETTINGS_VARIABLE
from kvferry.engines.sglang.settings import SglangSettings
from kvferry.errors import ConfigError
from kvferry.launch.engines.base import (
    COMMON_ENV,
    EnginePlan,
    Placement,
    flags_by_role,
    place_on_gpus,
)
from kvferry.launch.engines.flags import RESERVED_FLAGS, EngineFlags
from kvferry.launch.machine import ENGINE_HOST, Machine, count_cores, find_gpus, package_version
from kvferry.launch.options import UpOptions
from kvferry.router import Role

_ALIASES = {
    **dict.fromkeys(("--tp", "--tensor-parallel-size"), "--tp-size"),
    **dict.fromkeys(("--pp", "--pipeline-parallel-size"), "--pp-size"),
    **dict.fromkeys(("--dp", "--data-parallel-size"), "--dp-size"),
    "--attention-context-parallel-size": "--attn-cp-size",
    "--decode-context-parallel-size": "--dcp-size",
}
# Each kind of context parallelism serves one phase, and no engine can have both.
_ONLY_FOR: dict[str, Role] = {
    **dict.fromkeys(("--attn-cp-size", "--enable-prefill-cp"), "prefill"),
    **dict.fromkeys(("--cp-strategy", "--cp-kv-layout"), "prefill"),
    **dict.fromkeys(("--dcp-size", "--dcp-comm-backend", "--dcp-replicate-q-proj"), "decode"),
}
_RESERVED = RESERVED_FLAGS | {
    "--model-path": RESERVED_FLAGS["--model"],
    "--base-gpu-id": RESERVED_FLAGS["--device-ids"],
    "--gpu-id-step": RESERVED_FLAGS["--device-ids"],
    "--nnodes": "each engine that `up` starts runs on one host",
    "--grpc-mode": RESERVED_FLAGS["--grpc"],
    "--disaggregation-mode": "each engine gets its own; use --prefill and --decode",
    "--disaggregation-bootstrap-port": "each engine gets a free port",
    "--disaggregation-transfer-backend": "`up` runs kvferry's; see --transport",
}
_ENV = {"SGLANG_HOST_IP": ENGINE_HOST, **COMMON_ENV}
_GPU_SHARE_FLAG = "--mem-fraction-static"
_GPU_FRACTION = 0.8  # For weights and cache. Activations and graphs come on top.
_ENTRY = "import runpy; runpy.run_module('sglang.launch_server', run_name='__main__')"
# Else the ranks rendezvous at a port on every address. The file ends with its process.
# Some builds of Python, such as conda-forge's, lack `os.memfd_create`.
_FILE_RENDEZVOUS = (
    "import ctypes, os; os.environ.setdefault('SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE', "
    "'file:///proc/%d/fd/%d' % (os.getpid(), ctypes.CDLL(None).memfd_create(b'ranks', 1))); "
)
_COMMON_FLAGS = {"--disaggregation-transfer-backend": "kvferry", "--enable-metrics": None}
_QUIET = ["--uvicorn-access-log-exclude-prefixes", "/health", "/ready", "/metrics", "/v1/models"]
# These need none of SGLang's compiled kernels.
_ON_CPU = {
    "--device": "cpu",
    "--dtype": "float32",
    "--attention-backend": "torch_native",
    "--sampling-backend": "pytorch",
    "--disable-overlap-schedule": None,
    "--sleep-on-idle": None,  # Or each scheduler spins on a core that the others need.
    "--max-total-tokens": "16384",
}
_DECODE_ON_CPU = {"--disaggregation-decode-retraction-backup": "cpu_tensor"}


@dataclass(frozen=True)
class SglangPlan(EnginePlan):
    """How to start one SGLang engine. Its second port is the bootstrap server's."""

    kind_name: ClassVar[str] = "SGLang"
    ports: ClassVar[int] = 2

    def command(self, port: int, *more_ports: int) -> list[str]:
        bootstrap = [f"--disaggregation-bootstrap-port={one}" for one in more_ports]
        replicas = read_flags(self.flags, reserved={}).count("--dp-size")
        entry = _FILE_RENDEZVOUS + _ENTRY if replicas == 1 else _ENTRY  # Replicas would share it.
        return self._python(entry, port, *bootstrap)


def inspect_machine(env: Mapping[str, str]) -> Machine:
    if importlib.util.find_spec("sglang") is None:
        raise ConfigError(
            f"SGLang is not installed for {sys.executable}. "
            "Install kvferry in SGLang's environment, and run `kvferry up` from there."
        )
    on_cpu = env.get("SGLANG_USE_CPU_ENGINE") == "1" or "cpu" in package_version("torch")
    return Machine(count_cores(), () if on_cpu else find_gpus(env))


def read_flags(words: Sequence[str], reserved: Mapping[str, str] = _RESERVED) -> EngineFlags:
    return EngineFlags(words, _ALIASES, reserved)


def read_settings(env: Mapping[str, str]) -> dict[str, Any]:
    """Those that are given. An engine would refuse a bad one too, but only after its imports."""
    try:
        given = msgspec.json.decode(env.get(SETTINGS_VARIABLE) or "{}", type=dict[str, Any])
        msgspec.convert(given, SglangSettings)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(
            f"{SETTINGS_VARIABLE} must be a JSON object of settings: {error}"
        ) from None
    return given


def chosen_transport(options: UpOptions, env: Mapping[str, str]) -> tuple[str, bool]:
    settings = _settings(options, env)
    return settings["transport"], settings.get("trusted_network", False)


def plan_engines(options: UpOptions, machine: Machine, env: Mapping[str, str]) -> list[EnginePlan]:
    if options.capture:
        raise ConfigError("--capture needs vLLM: SGLang engines cannot capture hidden states")
    engines, users = options.engine_roles, _flags_by_role(options)
    ranks = [_count_ranks(users[role]) for role in engines.values()]
    if machine.gpus:
        placements = place_on_gpus(ranks, machine.gpus, {**_ENV, **env}, _share_gpu)
    else:
        threads = max(1, machine.cores // sum(ranks))
        placements = [
            _place_on_cpu(sum(ranks[:index]), count, threads, env)
            for index, count in enumerate(ranks)
        ]
    settings = json.dumps({"host": machine.host} | _settings(options, env))
    plans: list[EnginePlan] = []
    for (name, role), placed, count in zip(engines.items(), placements, ranks, strict=True):
        flags = _flags(options, role, placed, users[role])
        variables = placed.env | {SETTINGS_VARIABLE: settings}
        plans.append(SglangPlan(name, role, flags, variables, placed.wave, machine.host, count))
    return plans


def _flags_by_role(options: UpOptions) -> dict[Role, EngineFlags]:
    """Of the flags for all engines, a role does not get those that only the other can use."""
    shared, users = read_flags(options.engine_flags), {}
    for role in set(options.engine_roles.values()):
        words = shared.words(*(flag for flag, owner in _ONLY_FOR.items() if owner != role))
        users[role] = flags_by_role(replace(options, engine_flags=words), read_flags)[role]
    return users


def _count_ranks(user: EngineFlags) -> int:
    # DP attention, context and expert parallelism divide the TP group, and so add no ranks.
    return user.count("--tp-size") * user.count("--pp-size") * user.count("--dp-size")


def _flags(options: UpOptions, role: Role, placement: Placement, user: EngineFlags) -> list[str]:
    defaults = {"--model-path": options.model, "--disaggregation-mode": role, **_COMMON_FLAGS}
    defaults.update(placement.defaults)
    if role == "decode" and placement.defaults is _ON_CPU:
        defaults.update(_DECODE_ON_CPU)
    if endpoint := options.otlp_traces_endpoint:
        defaults.update({"--enable-trace": None, "--otlp-traces-endpoint": endpoint})
    # The user's come later, so that they also win in a spelling that `has` does not know.
    return [*_QUIET, *user.missing(defaults), *user.words()]


def _settings(options: UpOptions, env: Mapping[str, str]) -> dict[str, Any]:
    """The plugin's settings. The user's own win."""
    trust = {"trusted_network": True} if options.trusted_network else {}
    return {"transport": options.transport, **trust, **read_settings(env)}


def _place_on_cpu(first_rank: int, ranks: int, threads: int, env: Mapping[str, str]) -> Placement:
    variables = {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": str(threads)}
    variables["TORCHDYNAMO_DISABLE"] = "1"
    if ranks > 1:  # Unless it is given each rank's cores, SGLang wants a NUMA node for each.
        cores = itertools.cycle(map(str, sorted(os.sched_getaffinity(0))))
        own = itertools.islice(cores, first_rank * threads, None)
        variables["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(
            ",".join(itertools.islice(own, threads)) for _ in range(ranks)
        )
    return Placement(_ON_CPU, {**_ENV, **variables, **env})


def _share_gpu(part: float, taken: float) -> dict[str, str]:
    # SGLang takes its fraction of what is free, which is what earlier waves have left.
    return {_GPU_SHARE_FLAG: f"{_GPU_FRACTION * part / (1 - _GPU_FRACTION * taken):.3g}"}
