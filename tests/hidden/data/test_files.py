import json
import os
import pickle
import tracemalloc

import pytest

from kvferry import ConfigError
from kvferry.hidden import BadSample
from kvferry.hidden.data import json_text
from kvferry.hidden.data.files import RecordFile

RECORDS = [{"text": 'Zoë said "],\u2028" 🙂'}, {"input_ids": [1, 2, 3]}, {"text": "日本語\n"}]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "no last line end": "\n".join(LINES),
    "blank lines": "\n \n" + "\n\t\n".join(LINES) + "\n\n",
    "joined files": "\n\ufeff".join(LINES),
    "array": json.dumps(RECORDS, ensure_ascii=False),
    "indented array": json.dumps(RECORDS, ensure_ascii=False, indent=2),
    "indented objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
}


@pytest.fixture
def written(tmp_path):
    def write(data):
        (tmp_path / "data").write_bytes(data.encode() if isinstance(data, str) else data)
        return RecordFile(tmp_path / "data")

    return write


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_gives_the_same_records_however_it_was_saved(written, monkeypatch, layout):
    monkeypatch.setattr(json_text, "_CHUNK_CHARS", 16)  # So that records straddle the reads.
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le"):
        for mark in ("", "\ufeff"):
            for line_end in ("\n", "\r\n", "\r"):
                text = mark + LAYOUTS[layout].replace("\n", line_end)
                assert list(written(text.encode(encoding))) == RECORDS, (encoding, mark, line_end)


@pytest.mark.parametrize("text", ['[\n"a\tb",,\n[1] 23,\n]\x1a', '\xa0"a\tb"\n[1]\n23\n\x1a'])
def test_json_that_is_sloppy_but_clear_is_read(written, text):
    assert list(written(text)) == ["a\tb", [1], 23]


def test_lines_of_lists_are_not_taken_for_one_array(written):
    assert list(written("[1, 2]\n[3]\n")) == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "cut', "not JSON"),
        ('{"text": "Zoë"}'.encode("cp1252"), "save the file as UTF-8"),
        (b'{"text": "' + b"x" * 9000 + b'"}', "more than 4,000 characters"),
        (b'{"text": ' + b"[" * 3000 + b"}", "nested too deeply|not JSON"),
    ],
    ids=["cut", "cp1252", "long", "deep"],
)
def test_a_bad_line_spoils_only_itself(written, monkeypatch, line, words):
    monkeypatch.setattr(json_text, "MAX_RECORD_CHARS", 4000)
    file = written(b"\r\n".join([line, b"", b'"good"', line, b'"last"']))
    assert (len(file), file[1], file[3]) == (4, "good", "last")
    assert file.place(2).endswith("data, line 4 (record 2)")
    with pytest.raises(BadSample, match=words):
        file[2]


def test_an_arrays_records_know_their_lines(written):
    file = written(LAYOUTS["indented array"].replace("\n", "\r\n"))
    assert [file.place(index).split(", ")[1] for index in range(3)] == [
        "line 2 (record 0)",
        "line 5 (record 1)",
        "line 12 (record 2)",
    ]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ('[\n{"text": "a"},\n{"text":\n oops}\n]', "line 4: not JSON"),
        ('// exported\n[\n"a"\n]', "line 1: .* comes before the array"),
        ('[\n{"text": "a"},\n', "ends inside the array"),
        ('[\n{"text": "a"}\n]\n{}', "line 4: .* more after the end"),
        ('"a"\n"b"'.encode("utf-16")[:-1], "cut short"),
        (b"PK\x03\x04", "a zip archive"),
    ],
)
def test_a_file_that_cannot_be_cut_into_records_is_refused(written, data, words):
    with pytest.raises(ConfigError, match=words):
        written(data)


def test_a_path_that_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        RecordFile(tmp_path / "missing")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ConfigError, match="not a regular file"):
        RecordFile(tmp_path / "pipe")


def test_a_file_that_changes_is_noticed(written):
    file = pickle.loads(pickle.dumps(written('"a"\n"b"\n')))
    written('"a"\n"c"\n')
    assert file[0] == "a"
    with pytest.raises(ConfigError, match="changed while it was in use"):
        file[1]
    with pytest.raises(ConfigError, match="changed while it was in use"):
        pickle.loads(pickle.dumps(file))


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
def test_a_file_is_not_held_in_memory(tmp_path, monkeypatch, form):
    monkeypatch.setattr(json_text, "_CHUNK_CHARS", 1 << 14)
    records = [json.dumps({"text": "x" * 10_000})] * 400
    (tmp_path / "data").write_text(form.format(("," if "[" in form else "\n").join(records)))
    tracemalloc.start()
    try:
        assert len(RecordFile(tmp_path / "data")) == 400
        assert tracemalloc.get_traced_memory()[1] < 400_000
    finally:
        tracemalloc.stop()
