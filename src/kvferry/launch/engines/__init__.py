"""The kinds of engine that `up` can start, by the name that --engine takes."""

from kvferry.launch.engines import sglang, vllm
from kvferry.launch.engines.base import EngineKind

ENGINES = {
    name: EngineKind(one.inspect_machine, one.plan_engines, one.chosen_transport, one.read_flags)
    for name, one in (("vllm", vllm), ("sglang", sglang))
}
