"""`kvferry capture` on a real engine."""

import gzip
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kvferry.cli import main
from kvferry.hidden import Sample
from kvferry.hidden.export.folder import MANIFEST, open_folder
from tests.hidden.data.shapes import PLAIN, WITH_TOOLS
from tests.hidden.data.test_shards import FORMATS
from tests.hidden.reference import check_sample
from tests.launch.command import Command
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

STORED = Path(__file__).parents[1] / "stored"
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
IDS = [json.dumps({"input_ids": ids}) for ids in ([7, 8], [9, 10, 11])]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(capture, tmp_path, out, capsys, monkeypatch):
    """Runs the command in this process, and returns its status and all that it printed."""
    monkeypatch.setenv("KVFERRY_SECRET", capture.secret)

    def command(lines, *flags, encoding="utf-8", line_end="\n"):
        file = lines if isinstance(lines, Path) else tmp_path / "data.jsonl"
        if file is not lines:
            file.write_bytes(line_end.join(lines).encode(encoding))
        capsys.readouterr()  # Transformers shows its progress when the reference loads.
        with pytest.raises(SystemExit) as ended:
            main(["capture", str(file), "--url", capture.url, "--out", str(out), *flags])
        return ended.value.code, "".join(capsys.readouterr())

    return command


def check_file(capture, out, index, token_ids):
    tensors = load_file(out / f"hs_{index}.safetensors")
    layers = json.loads((out / MANIFEST).read_text())["source"]["layer_ids"]
    sample = Sample(tensors["token_ids"], tensors["hidden_states"], tuple(layers))
    check_sample(capture.model, sample, token_ids)
    return tensors


def snapshot(out):
    return {path.name: (path.stat().st_ino, path.read_bytes()) for path in out.glob("hs_*")}


def test_bad_records_are_reported_by_line_and_a_rerun_captures_them(capture, run, out):
    long, chat = json.dumps({"input_ids": [7] * 61}), json.dumps({"conversations": SHAREGPT})
    lines = [IDS[0], "", '{"text": "cut', long, chat, '{"\\u001b[2J": 1}']
    status, output = run(lines, "--max-tokens", "60")
    assert status == 3
    assert "line 3 (record 1): not JSON" in output
    assert "line 4 (record 2): it has 61 tokens, the limit is 60" in output
    assert "line 6 (record 4): the record has no messages" in output
    assert "has 2 of 5 records: 2 new" in output
    assert "\x1b" not in output
    assert sorted(os.listdir(out)) == ["hs_0.safetensors", "hs_3.safetensors", MANIFEST]
    assert set(check_file(capture, out, 0, [7, 8])) == {"hidden_states", "token_ids"}
    assert load_file(out / "hs_3.safetensors")["loss_mask"].tolist()[-4:] == [0, 1, 1, 0]
    assert (out / "hs_0.safetensors").stat().st_mode == (out / MANIFEST).stat().st_mode

    before = snapshot(out)
    repaired = [IDS[0], IDS[1], long, chat]
    flags = ("--max-tokens", "60", "--truncate")
    status, output = run(repaired, *flags, encoding="utf-16", line_end="\r\n\r\n")
    assert (status, output) == (
        0,
        f"{out} has 4 of 4 records: 2 new (63 tokens), 2 from before, 0 bad.\n",
    )
    assert before.items() <= snapshot(out).items()
    check_file(capture, out, 2, [7] * 60)

    status, output = run(repaired, "--max-tokens", "61", "--truncate")
    assert status == 1
    assert "truncated_to 60, not 61" in output


def test_a_folder_of_anything_else_is_refused_and_left_alone(run, out):
    assert run(IDS)[0] == 0
    before, manifest = snapshot(out), json.loads((out / MANIFEST).read_text())

    def source(**change):
        return {"source": manifest["source"] | change}

    for lines, flags, change, words in [
        (IDS[::-1], [], {}, "other input: hs_0.safetensors"),
        (IDS[:1], [], {}, "other input: hs_1.safetensors"),
        (IDS, ["--max-tokens", "2", "--truncate"], {}, "a sample of 3 tokens"),
        (IDS, ["--no-assistant-mask"], {}, "assistant_mask True, not False"),
        (IDS, [], source(model_digest="other"), "model_digest 'other'"),
        (IDS, [], source(layer_ids=[0, 1]), "layer_ids (0, 1)"),
        (IDS, [], {"version": 2, "source": None}, "has format 2"),
        (IDS, [], {"source": None}, "damaged"),
    ]:
        (out / MANIFEST).write_text(text := json.dumps(manifest | change))
        status, output = run(lines, *flags)
        assert status == 1
        assert words in output
        assert (snapshot(out), (out / MANIFEST).read_text()) == (before, text)
    (out / MANIFEST).unlink()
    assert f"holds samples but no {MANIFEST}" in run(IDS)[1]


def restore(name, run, out):
    assert run(IDS[:1])[0] == 0
    digest = json.loads((out / MANIFEST).read_text())["source"]["model_digest"]
    shutil.rmtree(out)
    shutil.copytree(STORED / name, out)
    manifest = json.loads((out / MANIFEST).read_text())
    manifest["source"]["model_digest"] = digest  # The test model's files may be written otherwise.
    (out / MANIFEST).write_text(json.dumps(manifest))


def test_a_stored_folder_of_format_1_is_resumed_and_repaired(capture, run, out):
    restore("capture-1", run, out)
    (out / "hs_1.safetensors").write_bytes((out / "hs_0.safetensors").read_bytes()[:-1])

    status, output = run([*(STORED / "capture-1.jsonl").read_text().splitlines(), IDS[1]])
    assert status == 0
    assert "1 new (3 tokens), 1 from before" in output
    assert check_file(capture, out, 0, [7, 8])["loss_mask"].tolist() == [False, True]
    check_file(capture, out, 1, [9, 10, 11])


def test_stale_samples_are_named_and_only_they_are_redone(capture, run, out):
    """kvferry 0.1 made the folder. It refused record 4, and misread records 0, 2 and 3."""
    restore("capture-1-stale", run, out)
    before, data = snapshot(out), STORED / "capture-1-stale.jsonl"
    status, output = run(data)
    assert status == 4
    assert "(record 0): hs_0.safetensors is stale: the record now gives other tokens" in output
    assert "hs_2.safetensors is stale: the record is now refused, because the chat" in output
    assert "hs_3.safetensors is stale: the record now gives another loss mask" in output
    assert "left as they are: 3. Add --redo-stale" in output
    assert "has 3 of 6 records: 1 new" in output
    assert before.items() < snapshot(out).items()

    before = snapshot(out)
    status, output = run(data, "--redo-stale")
    assert status == 3
    assert "Its stale sample is now hs_2.safetensors.stale" in output
    after = snapshot(out)
    assert after["hs_2.safetensors.stale"] == before["hs_2.safetensors"]
    assert [n for n in range(6) if after.get(f := f"hs_{n}.safetensors") != before[f]] == [0, 2, 3]
    from transformers import AutoTokenizer

    sailor = AutoTokenizer.from_pretrained(capture.model).apply_chat_template(PLAIN["sharegpt"][1])
    check_file(capture, out, 0, sailor["input_ids"])
    assert check_file(capture, out, 3, [7, 8])["loss_mask"].tolist() == [False, True]

    status, output = run(data)
    assert (status, snapshot(out)) == (3, after)
    assert "0 new (0 tokens), 5 from before, 1 bad" in output


@pytest.mark.long
def test_another_chat_template_makes_stale_the_samples_that_it_changes(capture, run, out, tmp_path):
    """The model's own template adds a system prompt where there is none, and this one does not."""
    (tmp_path / "template").write_text(WITH_TOOLS)
    lines = [json.dumps(PLAIN["sharegpt"][0]), json.dumps(SHAREGPT), IDS[0]]
    assert run(lines)[0] == 0
    before = snapshot(out)
    with capture.start_another("--chat-template", tmp_path / "template") as engine:
        other = ("--url", engine.wait_ready().url)
        status, output = run(lines, *other)
        assert (status, snapshot(out), output.count("is stale")) == (4, before, 1)
        assert "hs_1.safetensors is stale: the record now gives other tokens" in output
        assert "3 of 3 records: 1 new" in run(lines, *other, "--redo-stale")[1]
        assert run(lines, *other)[0] == 0
    assert "hs_1.safetensors is stale" in run(lines)[1]


def test_a_sample_that_names_another_chat_template_is_compared_with_its_record(run, out):
    lines = [json.dumps(SHAREGPT)] * 2
    assert run(lines)[0] == 0
    for index in range(2):
        with safe_open(path := out / f"hs_{index}.safetensors", "pt") as file:
            metadata = file.metadata()
        metadata["kvferry_template"] += "other"
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        tensors["token_ids"][0] += index
        save_file(tensors, path, metadata)
    status, output = run(lines)
    assert (status, output.count("is stale")) == (4, 1)
    assert "hs_1.safetensors is stale: the record now gives other tokens" in output


def test_a_folder_of_format_1_is_not_taken_for_stale_when_the_input_is_other(run, out):
    restore("capture-1-stale", run, out)
    before, text = snapshot(out), (STORED / "capture-1-stale.jsonl").read_text()
    status, output = run(text.replace("Ahoy", "Avast").splitlines(), "--redo-stale")
    assert (status, snapshot(out)) == (1, before)
    assert "other input: hs_0.safetensors" in output


def test_formats_give_the_same_samples_and_a_cut_shard_loses_none(run, out, tmp_path):
    records = [PLAIN["sharegpt"][0], PLAIN["alpaca"][0], {"prompt": "A", "completion": " b"}]
    samples = []
    for suffix in ("jsonl", "parquet", "jsonl.gz"):
        shutil.rmtree(out, ignore_errors=True)
        (folder := tmp_path / suffix).mkdir()
        (folder / f"0.{suffix}").write_bytes(FORMATS[suffix](records))
        assert run(folder)[0] == 0
        saved = [load_file(out / f"hs_{index}.safetensors") for index in range(3)]
        samples.append([(one["token_ids"].tolist(), one["loss_mask"].tolist()) for one in saved])
    assert samples[0] == samples[1] == samples[2]

    before, more = snapshot(out), gzip.compress(IDS[0].encode())
    (folder / "1.jsonl.gz").write_bytes(more[:-3])
    status, output = run(folder)
    assert (status, snapshot(out)) == (1, before)
    assert f"{folder / '1.jsonl.gz'} is cut short or damaged" in output
    (folder / "1.jsonl.gz").write_bytes(more)
    assert "1 new (2 tokens), 3 from before" in run(folder)[1]


def test_a_dry_run_shows_the_mask_and_writes_nothing(run, out, tmp_path):
    hostile = {"prompt": "\x1b[2J\r\x9b\u202e\n  loss | é", "completion": "\n🙂", "\x07": 1}
    lines = [json.dumps(PLAIN["sharegpt"][0]), json.dumps(hostile), "{", "never read"]
    status, output = run(lines, "--dry-run")
    assert (status, out.exists()) == (3, False)
    assert output.replace(f"{tmp_path}/", "").splitlines() == [
        "data.jsonl, line 1 (record 0): 23 tokens, 3 in the loss mask",
        r"       | <|im_start|>system\n",
        r"       | Be a sailor.<|im_end|>\n",
        r"       | <|im_start|>user\n",
        r"       | Hi<|im_end|>\n",
        r"       | <|im_start|>assistant\n",
        r"  loss | Ahoy<|im_end|>",
        r"       | \n",
        "",
        "data.jsonl, line 2 (record 1): 16 tokens, 3 in the loss mask",
        r"       | \x1b[2J\r\x9b\u202e\n",
        r"       |   loss | é",
        r"  loss | \n",
        r"  loss | 🙂",
        "",
        "data.jsonl, line 3 (record 2): not JSON: Expecting property name enclosed in double "
        "quotes (column 2)",
        "",
        "Bad records: 1 of these 3.",
        r"These fields are not used, first in record 1: '\x07'",
    ]
    assert run(lines, "--dry-run", "--show", "1")[0] == 0
    assert run(lines, "--show", "1")[0] == 2


def test_what_stops_a_run_is_named(run, out):
    assert run(["", " "]) == (1, f"kvferry: {out.parent / 'data.jsonl'} holds no records\n")
    out.touch()
    assert run(IDS) == (1, f"kvferry: {out} is not a folder\n")
    out.unlink()
    with open_folder(out):
        assert run(IDS) == (1, f"kvferry: another capture is writing to {out}\n")


def test_the_command_line_loads_without_torch():
    code = "import sys, kvferry.cli; print({'torch', 'safetensors'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.slow
def test_a_full_disk_leaves_no_partial_file(capture, tmp_path, out):
    (tmp_path / "data").write_text("\n".join([IDS[0], json.dumps([7] * 100)]))
    words = ["capture", "data", "--url", capture.url, "--out", out]
    limited = ("prlimit", "--fsize=100000", sys.executable, "-m", "kvferry")
    env = {"KVFERRY_SECRET": capture.secret}
    with Command([*words, "--transport", "tcp"], tmp_path, env, limited) as command:
        assert command.wait_exit() == 1
        assert f"kvferry: cannot write to {out}" in command.output
    assert sorted(os.listdir(out)) == ["hs_0.safetensors", MANIFEST]


@pytest.mark.long
def test_ctrl_c_on_a_terminal_is_clean_and_a_rerun_finishes(capture, run, tmp_path, out):
    prompts = [random_prompt(8, seed) for seed in range(80)]
    lines = [json.dumps({"input_ids": prompt}) for prompt in prompts]
    (tmp_path / "data").write_text("\n".join(lines))
    words = ["capture", "data", "--url", capture.url, "--out", out, "--concurrency", 1]
    screen, terminal = pty.openpty()
    os.set_blocking(screen, False)
    shown = bytearray()

    def shows(text):
        with suppress(BlockingIOError):
            shown.extend(os.read(screen, 1 << 16))
        return text in shown

    with (
        open(screen, "rb"),
        open(terminal, "wb"),
        Command(words, tmp_path, {"TERM": "xterm"}, stderr=terminal) as command,
    ):
        wait_until(lambda: shows(b"tokens/s"), "the progress bar", 60)
        command.process.send_signal(signal.SIGINT)
        assert command.wait_exit(10) == 130
        wait_until(lambda: shows(b"Interrupted."), "the last words")
    assert b"Traceback" not in shown
    done = len(snapshot(out))
    assert 0 < done < 80
    assert len(os.listdir(out)) == done + 1

    status, output = run(lines)
    assert status == 0
    assert f"{done} from before" in output
    for index, prompt in enumerate(prompts):
        check_file(capture, out, index, prompt)
