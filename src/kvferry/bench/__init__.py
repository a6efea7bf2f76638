"""Steady load on a real local fleet while its parts are broken: `kvferry bench --chaos`.

chaos      the order of things, from the checks to the report
options    what a user can set
workload   the seeded requests; `schedule` has the seeded faults. No I/O
fleet      the engines, their proxies and the router; `plans` has their flags
member     one engine in all its lives; `processes` signals it, and `readings` reads its metrics
proxy      stands before a sender, to cut or corrupt a transfer; `ports` reserves theirs
load       keeps requests under way, each through `client`
conductor  applies the faults, one after another
answers    what a client got, and how that differs from a plain engine's. No I/O
report     the figures and the verdict; `table` shows them, and `logs` has the files
"""

from kvferry.bench.chaos import chaos
from kvferry.bench.options import Options
from kvferry.bench.schedule import KINDS

__all__ = ["KINDS", "Options", "chaos"]
