"""Starts and supervises engines behind a router: `kvferry up`.

up          the whole run, from checking the options to stopping the last process
options     what the user can set; `machine` finds this host's cores and GPUs
engines/    each engine's command line and environment, for vLLM and for SGLang
supervisor  restarts one engine when it exits, and finds the cause in its log
process     starts an engine on this host, under `reaper`; `ray/` does so on a Ray cluster
control     sends an order, such as a drain, to a running router
display     output to the terminal
demo        streams a short chat, and shows its handoff and the prefix that was reused
"""

from kvferry.launch.engines import ENGINES
from kvferry.launch.options import DEFAULT_MODEL, RayOptions, RouterOptions, UpOptions
from kvferry.launch.up import up

Options = UpOptions  # Its released name.

__all__ = ["DEFAULT_MODEL", "ENGINES", "Options", "RayOptions", "RouterOptions", "UpOptions", "up"]
