"""All that a chaos run must know of a kind of engine. `base` has the interface."""

from kvferry.bench.fault_injection.engines.base import EngineSetup
from kvferry.bench.fault_injection.engines.sglang import SglangSetup
from kvferry.bench.fault_injection.engines.vllm import VllmSetup

SETUPS: dict[str, type[EngineSetup]] = {"vllm": VllmSetup, "sglang": SglangSetup}
