"""`kvferry bench`: a chaos test of a local fleet, and a benchmark of a running one.

fault_injection  `--chaos`: injects faults into a fleet under load, and checks every answer
compare          `--url`: disaggregated against aggregated serving, on the same engines
sizing           `--trace` and `--find-split`: how much traffic, with how many prefill engines?
traces           reads recorded traffic
client           the streaming HTTP client of them all
output           their tables and files
ports            reserves consecutive loopback ports

The chaos test keeps a fixed number of requests in flight, so that faults always meet work. The
others share a load generator that sends on time, so that queueing shows in the TTFT.
"""

from kvferry.bench.fault_injection.plan import FAULT_KINDS as KINDS
from kvferry.bench.fault_injection.plan import ChaosOptions as Options
from kvferry.bench.fault_injection.run import chaos

__all__ = ["KINDS", "Options", "chaos"]
