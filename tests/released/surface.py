"""Lists the public names, one to a line. To add the new ones to those that must stay:

python -m tests.released.surface
"""

import enum
import importlib
import inspect
from pathlib import Path

import typer.main

from kvferry.cli.app import app
from kvferry.engines.sglang.settings import SglangSettings
from kvferry.engines.vllm.settings import VllmSettings
from kvferry.router import Pool, Router
from kvferry.transport import BUILT_IN

KEPT = Path(__file__).parent / "surface.txt"
MODULES = {
    "kvferry": None,
    "kvferry.hidden": None,
    "kvferry.layout": ["Cuts", "Place"],
    "kvferry.transport": ["Flow", "Site", "Transport", "Unsettled", "Wire"],
}


def commands():
    """By name, and those of a group too, as `lora load`."""
    found = dict(typer.main.get_command(app).commands)
    for name, group in list(found.items()):
        found |= {f"{name} {own}": one for own, one in getattr(group, "commands", {}).items()}
    return found


def surface():
    lines = {f"transport {name}" for name in BUILT_IN}
    for name, chosen in MODULES.items():
        module = importlib.import_module(name)
        for member in chosen or module.__all__:
            lines.update(_of(f"{name}.{member}", getattr(module, member)))
    for name, command in commands().items():
        flags = [flag for one in command.params for flag in (*one.opts, *one.secondary_opts)]
        lines.update([f"command {name}", *(f"command {name} {flag}" for flag in flags)])
    for route in Router(Pool([]), print).app.router.routes():
        if route.method != "HEAD" and "." not in route.resource.canonical:
            lines.add(f"route {route.method} {route.resource.canonical}")
    for engine, settings in (("vllm", VllmSettings), ("sglang", SglangSettings)):
        lines.update(f"setting {engine} {name}" for name in settings.__struct_fields__)
    return lines


def _of(name, thing):
    yield name
    if isinstance(thing, enum.EnumType):
        yield from (f"{name}.{one.name} = {one.value}" for one in thing)
    elif inspect.isclass(thing):
        for owner in (one for one in thing.__mro__ if one.__module__.startswith("kvferry")):
            for member, value in vars(owner).items():
                if member == "__init__" or not member.startswith("_"):
                    yield from _of(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        for at, one in enumerate(inspect.signature(thing).parameters.values()):
            place = "" if one.kind is one.KEYWORD_ONLY else f"{at}: "
            if one.name != "self":
                yield f"{name}({place}{one.name}{'' if one.default is one.empty else '='})"


if __name__ == "__main__":
    kept = KEPT.read_text().splitlines() if KEPT.exists() else []
    KEPT.write_text("".join(f"{line}\n" for line in sorted(surface().union(kept))))
