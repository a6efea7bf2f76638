"""Start and supervise a fleet: `kvferry up`.

up          the order of things, from the checks to the last process's end
plan        each engine's command and environment, from the options and the machine. No I/O
sglang      the same for SGLang engines
products    the two of them, by name
flags       the user's engine flags, read as the engine reads them
machine     what this host has
supervisor  keeps one engine running
lives       starts and ends its processes on this machine
ray         the same on a Ray cluster
keeper      the process above each engine, which outlives `up` to leave nothing behind
logs        reads from an engine's log how far it is, or why it ended
display     the terminal
demo        one request, and what was handed off for it
"""

from kvferry.launch.plan import DEFAULT_MODEL, Options, RayOptions
from kvferry.launch.products import ENGINES
from kvferry.launch.up import up

__all__ = ["DEFAULT_MODEL", "ENGINES", "Options", "RayOptions", "up"]
