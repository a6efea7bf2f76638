"""Peak memory and speed of reading training records, at two sizes of each format.

python -m benchmarks.records [--records 20000]

Each measurement is a new process that opens the data and parses every record in a scattered
order. The larger data has ten times the records. Parquet and Arrow are single files, and Parquet
has a single row group, which is its worst case.
"""

import argparse
import gzip
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.report import row, table

FORMATS = ("jsonl", "json", "jsonl.gz", "parquet", "arrow")
STRIDE = 7919  # A prime, so the order visits each record once and takes no memory.


def write(folder, count):
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng = random.Random(0)
    records = [
        {"messages": [{"role": role, "content": rng.randbytes(250).hex()} for role in roles]}
        for roles in [("user", "assistant")] * count
    ]
    lines = "\n".join(map(json.dumps, records)).encode()
    (folder / "data.jsonl").write_bytes(lines)
    (folder / "data.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    (folder / "data.json").write_text(json.dumps(records))
    rows = pa.Table.from_pylist(records)
    pq.write_table(rows, folder / "data.parquet", row_group_size=count)
    with pa.ipc.new_stream(folder / "data.arrow", rows.schema) as writer:
        writer.write_table(rows, 1000)  # As `datasets` does.


def measure(path):
    from kvferry.hidden.data.files import RecordFile
    from kvferry.hidden.data.source import RecordSource

    source = RecordSource(RecordFile(path))
    opened_s = time.process_time()
    for step in range(len(source)):
        assert len(source[step * STRIDE % len(source)].messages) == 2
    # getrusage would report the parent's peak, which survives exec.
    peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(json.dumps([len(source), peak_kib / 1024, opened_s]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=20_000)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure)
    counts, results = (options.records, 10 * options.records), {name: [] for name in FORMATS}
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), count)
            for name in FORMATS:
                command = [
                    sys.executable,
                    "-m",
                    __spec__.name,
                    "--measure",
                    f"{folder}/data.{name}",
                ]
                read, *figures = json.loads(subprocess.check_output(command))
                assert read == count
                results[name].append(figures)
    table("Format", *(f"Peak RSS, {count:,} records" for count in counts), "CPU time to open those")
    for name, ((small, _), (large, opened_s)) in results.items():
        row(f"`.{name}`", f"{small:.1f} MiB", f"{large:.1f} MiB", f"{opened_s:.1f} s")
    return None


if __name__ == "__main__":
    main()
