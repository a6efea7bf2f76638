"""A running fleet through its router, beside the same engines undivided: `kvferry bench --url`.

run        the order of things, from the warm-up to the files
options    what a user can set
workload   the seeded arrivals, and prompts that no engine has seen. No I/O
target     the router's engines, and what they have pulled
load       one side's round; `client` times each of its streams
figures    percentiles, goodput and the verdict. No I/O
table      the figures as text; `plot` draws them
"""

from kvferry.bench.payoff.options import DEFAULT_PLOT, REQUESTS_PER_ENGINE, Options
from kvferry.bench.payoff.run import compare

__all__ = ["DEFAULT_PLOT", "REQUESTS_PER_ENGINE", "Options", "compare"]
