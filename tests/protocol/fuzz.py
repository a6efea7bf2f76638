"""A coverage-guided run over the parsers: `python -m tests.protocol.fuzz [libFuzzer flags]`."""

import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["kvferry.protocol", "kvferry.layout", "tests.protocol"]):
    from tests.protocol import parsers, samples

# The first two are the cap on memory: of the whole process, and of one allocation.
FLAGS = ["-rss_limit_mb=512", "-malloc_limit_mb=64", "-max_len=8192", "-seed=1", "-runs=3000000"]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        seeds = [*map(msgspec.msgpack.encode, (*samples.MESSAGES, samples.TICKET, parsers.LAYOUT))]
        seeds += [parsers.framed(seeds[0]) * 2, parsers.SIGNER.sign(samples.TICKET).encode()]
        for index, seed in enumerate(seeds):
            Path(corpus, str(index)).write_bytes(seed)
        atheris.Setup([sys.argv[0], *FLAGS, *sys.argv[1:], corpus], parsers.try_everywhere)
        atheris.Fuzz()
