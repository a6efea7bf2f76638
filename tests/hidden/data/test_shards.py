"""Compressed files, tables, and folders of shards."""

import bz2
import gzip
import io
import json
import lzma
import multiprocessing
import os
import subprocess
import sys
import tarfile
from datetime import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kvferry import ConfigError
from kvferry.hidden import BadSample
from kvferry.hidden.data.files import RecordFile
from kvferry.hidden.data.records import parse
from kvferry.hidden.data.source import RecordSource
from tests.hidden.bridges.process import PACKAGES
from tests.hidden.data.shapes import SAILOR, TOOL_USE, TOOLS, USING_TOOLS, turn
from tests.support.isolation import ROOT, lacks

CLOCK = {"name": "clock", "parameters": {"properties": {"zone": {"type": "integer"}}}}
CLOCK_CALL = {"type": "function", "function": {"name": "clock", "arguments": {"zone": 1}}}
# In a table, each of these gets the others' columns, arguments and properties as nulls.
RECORDS = [
    {"messages": TOOL_USE, "tools": TOOLS},
    {
        "messages": [SAILOR[1], turn("assistant", "", tool_calls=[CLOCK_CALL])],
        "tools": [{"type": "function", "function": CLOCK}],
    },
    {"instruction": "Hi", "output": "Ahoy", "history": [["1", "2"]]},
    {"input_ids": [7, 8], "loss_mask": [0, 1]},
    {"text": "Zoë 🙂"},
]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def table(records):
    return pa.Table.from_struct_array(pa.array(records))


def parquet(records):
    pq.write_table(table(records), sink := io.BytesIO(), 2, write_page_checksum=True)
    return sink.getvalue()


def arrow(records, new=pa.ipc.new_stream):
    with new(sink := io.BytesIO(), table(records).schema) as writer:
        writer.write_table(table(records), 2)
    return sink.getvalue()


FORMATS = {
    "jsonl": lines,
    "jsonl.gz": lambda records: gzip.compress(lines(records)),
    "jsonl.bz2": lambda records: bz2.compress(lines(records)),
    "jsonl.xz": lambda records: lzma.compress(lines(records)),
    "jsonl.zst": lambda records: pa.compress(lines(records), "zstd", asbytes=True),
    "json.gz": lambda records: gzip.compress(json.dumps(records, indent=1).encode("utf-16")),
    "parquet": parquet,
    "arrow": arrow,
    "file.arrow": lambda records: arrow(records, pa.ipc.new_file),
}


def read(*paths):
    """As text, so that the order of keys counts too."""
    return repr(list(RecordSource(RecordFile(*paths))))


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.mark.parametrize("suffix", FORMATS)
def test_every_format_gives_the_same_records_as_a_file_a_folder_or_a_glob(tmp_path, suffix):
    encode, right = FORMATS[suffix], repr([parse(record) for record in RECORDS])
    first, second = f"data/part-9.{suffix}", f"data/part-10.{suffix}"
    write(tmp_path, {".whole": encode(RECORDS), "README.md": b"#", "dataset_infos.json": b"{}"})
    write(tmp_path, {first: encode(RECORDS[:3]), second: encode(RECORDS[3:])})
    assert read(tmp_path / ".whole") == right
    assert read(tmp_path) == read(tmp_path / "**/part-*") == right
    assert read(tmp_path / first, tmp_path / second) == right
    assert RecordFile(tmp_path).place(3).startswith(f"{tmp_path / second}, ")


@pytest.mark.parametrize("suffix", FORMATS)
def test_a_cut_shard_is_named(tmp_path, suffix):
    data = FORMATS[suffix](RECORDS)
    cuts = [2, 5, len(data) // 2, len(data) - 8, len(data) - 2] + [0] * (suffix != "jsonl")
    for size in cuts:
        write(tmp_path, {f"1.{suffix}": data, f"2.{suffix}": data[:size], f"3.{suffix}": data})
        with pytest.raises(ConfigError, match=f"2.{suffix} is cut short or damaged"):
            RecordFile(tmp_path)


@pytest.mark.parametrize("suffix", ["jsonl.gz", "jsonl.bz2", "jsonl.xz", "parquet"])
def test_a_shard_with_a_flipped_bit_is_named(tmp_path, suffix):
    data = bytearray(FORMATS[suffix]([{"text": "Ahoy there, sailor"}]))
    data[data.index(b"sailor") if suffix == "parquet" else len(data) // 2] ^= 1
    write(tmp_path, {f"1.{suffix}": data})
    with pytest.raises(ConfigError, match=f"1.{suffix} is cut short or damaged"):
        RecordFile(tmp_path)


def tar():
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("data.jsonl"))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"train-0.jsonl": b"", "test-0.jsonl": b""}, r"several splits.*-\*.jsonl'"),
        ({f"train_{one}-00000-of-00001.jsonl": b"" for one in ("sft", "gen")}, "several splits"),
        ({"en/0.jsonl": b"", "fr/0.jsonl": b""}, "several splits, subsets"),
        ({"a.jsonl": b"", "a.parquet": b""}, "or formats"),
        ({f"a-0000{n}-of-00003.jsonl": b"" for n in (0, 2)}, "lacks the shard a-00001-of-00003"),
        ({"dataset_dict.json": b"{}", "train/state.json": b"{}"}, "name one of them: .*train"),
        ({"state.json": b'{"_data_files": [{"filename": "0.arrow"}]}'}, "0.arrow: No such file"),
        ({"state.json": b"{"}, "cannot read .*state.json"),
        ({"a.csv": b""}, "holds no JSON Lines"),
        ({"a.parquet": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"a.json.gz": tar()}, "^[^ ]* is a tar archive"),
    ],
)
def test_a_folder_that_is_not_one_whole_set_is_refused(tmp_path, files, words):
    write(tmp_path, files)
    with pytest.raises(ConfigError, match=words):
        RecordFile(tmp_path)


def test_the_suggested_glob_takes_every_shard_and_a_glob_names_a_missing_one(tmp_path, caplog):
    names = ["test-00000-of-00001-f7d", "train-00000-of-00002-a3e", "train-00001-of-00002-0b1"]
    write(tmp_path, {f"{name}.jsonl": b"%d" % number for number, name in enumerate(names)})
    with pytest.raises(ConfigError) as refused:
        RecordFile(tmp_path)
    assert list(RecordFile(pattern := str(refused.value).split("'")[-2])) == [1, 2]
    assert not caplog.messages
    (tmp_path / f"{names[1]}.jsonl").unlink()
    assert list(RecordFile(pattern)) == [2]
    assert "train-00000-of-00002" in caplog.text


def test_samples_may_be_saved_inside_the_folder_of_shards(tmp_path):
    write(tmp_path, {"a.jsonl": b"1", "out/kvferry-capture.json": b"{}"})
    assert list(RecordFile(tmp_path)) == [1]


def test_files_that_give_no_records_are_named(tmp_path, caplog):
    write(tmp_path, {"1.jsonl": b'"a"', "2.jsonl": b"", "3.jsonl.part": b'"b"'})
    assert list(RecordFile(tmp_path)) == ["a"]
    assert "not read: ['3.jsonl.part']" in caplog.text
    assert "2.jsonl' holds no records" in caplog.text
    with pytest.raises(ConfigError, match="no file matches"):
        RecordFile(tmp_path / "*.parquet")


def test_values_that_json_lacks_spoil_only_a_record_that_uses_them(tmp_path):
    call = {"name": "remind", "arguments": {"on": datetime(2024, 5, 1)}}
    rows = table([{"messages": SAILOR}, {"messages": [turn("assistant", "", tool_calls=[call])]}])
    rows = rows.append_column("at", pa.array([1, 2], pa.timestamp("ns")))
    pq.write_table(rows.append_column("hash", pa.array([b"\xff"] * 2)), tmp_path / "data")
    source = RecordSource(RecordFile(tmp_path / "data"))
    assert source[0] == parse(SAILOR)
    assert source.place(1).endswith("data, row 2 (record 1)")
    with pytest.raises(BadSample, match=r"datetime.*store such values as strings"):
        source[1]


def test_unused_fields_are_named_once(caplog):
    turns = [SAILOR[1], SAILOR[2] | {"score": 1, "empty": None}]
    list(RecordSource([{"id": 1, "messages": turns}] * 3 + [{"text": "a", "id": 2, "\x1b": 1}] * 2))
    assert caplog.messages == [
        "These fields are not used, first in record 0: 'id', 'messages.score'",
        "These fields are not used, first in record 3: '\\x1b'",
    ]
    caplog.clear()
    list(RecordSource([record for record, *_ in USING_TOOLS.values()]))
    assert caplog.messages == []


def test_a_spawned_worker_shares_the_copy(tmp_path):
    write(tmp_path, {"a.jsonl.gz": gzip.compress(b"0\n7\n")})
    file = RecordFile(tmp_path)
    (tmp_path / "a.jsonl.gz").unlink()
    code = "raise SystemExit(file[1])"
    worker = multiprocessing.get_context("spawn").Process(target=exec, args=(code, {"file": file}))
    worker.start()
    worker.join()
    assert worker.exitcode == 7


def test_only_tables_need_pyarrow(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "kvferry.hidden.data.tables", raising=False)
    write(tmp_path, {"a": gzip.compress(b'"a"'), "b": b"PAR1"})
    assert list(RecordFile(tmp_path / "a")) == ["a"]
    with pytest.raises(ConfigError, match="pip install pyarrow"):
        RecordFile(tmp_path / "b")


WITH_DATASETS = """
import json, sys
from datasets import Dataset
from kvferry.hidden.data.files import RecordFile
from kvferry.hidden.data.records import parse
from kvferry.hidden.data.source import RecordSource

for records, options in json.load(sys.stdin):
    names = {name: None for record in records for name in record}
    data = Dataset.from_list([names | record for record in records], **options)
    data.save_to_disk("saved", num_shards=2)
    data.to_parquet("data.parquet")
    right = [parse(record) for record in records]
    for values in [RecordFile("saved"), RecordFile("data.parquet"), data]:
        assert list(RecordSource(values)) == right, (values, list(RecordSource(values)), right)
"""


@pytest.mark.slow
def test_what_datasets_saves_or_holds_gives_the_same_records(tmp_path):
    if not PACKAGES.is_dir():
        lacks("the trainers' packages")
    mixed = [USING_TOOLS["anthropic"][0], {"messages": [turn("user", "42"), SAILOR[2]]}, RECORDS[1]]
    cases = [(RECORDS, {}), (mixed, {"on_mixed_types": "use_json"})]
    path = os.pathsep.join([str(ROOT / "src"), str(PACKAGES)])
    subprocess.run(
        [sys.executable, "-c", WITH_DATASETS],
        input=json.dumps(cases).encode(),
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
        check=True,
    )
