"""The kinds of engine that `up` can start, by the name that --engine takes."""

from kvferry.launch.engines import sglang, vllm
from kvferry.launch.engines.base import EngineKind

ENGINES = {
    "vllm": EngineKind(vllm.inspect_machine, vllm.plan_engines, vllm.chosen_transport),
    "sglang": EngineKind(sglang.inspect_machine, sglang.plan_engines, sglang.chosen_transport),
}
