"""Recorded traffic: when each request came, its lengths, and which prefixes it shares. No text.

trace        what every format is read into
files        finds a trace's files, and tells their format by their content
records      JSON records, with errors that name their line
hashed       Mooncake's format and kv-cache-tester's, which have a hash for each block of a prompt
azure        Azure's CSV
request_log  the router's own request log
"""

from kvferry.bench.traces.files import read_trace
from kvferry.bench.traces.trace import Prompt, Trace, TraceRequest

__all__ = ["Prompt", "Trace", "TraceRequest", "read_trace"]
