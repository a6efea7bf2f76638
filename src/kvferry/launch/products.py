"""For each kind of engine: what inspects a machine for it, and what plans it there."""

from kvferry.launch.machine import inspect_for_sglang, inspect_machine
from kvferry.launch.plan import plan_engines
from kvferry.launch.sglang import plan_sglang

ENGINES = {"vllm": (inspect_machine, plan_engines), "sglang": (inspect_for_sglang, plan_sglang)}
