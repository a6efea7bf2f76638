"""HiddenStateDataset on real engines."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from kvferry import ConfigError, UsageError
from kvferry.hidden import BadSample, CaptureError, HiddenStateDataset, Sample, collate
from tests.hidden.reference import check_sample
from tests.launch.command import Command
from tests.support.models import VOCAB, random_prompt
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

PROMPTS = [random_prompt(3 + seed % 5 * 4, seed) for seed in range(12)]
CHAT = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "I will look."},
    {"role": "tool", "content": "dry"},
    {"role": "assistant", "content": "No."},
]


@pytest.fixture
def dataset(capture):
    with ExitStack() as stack:

        def make(data, url=capture.url, **options):
            options = {"secret": capture.secret} | options
            return stack.enter_context(HiddenStateDataset(data, url, **options))

        yield make


def indices(batches):
    return [index for batch in batches for index in batch["index"].tolist()]


def test_ids_text_and_conversations_come_with_their_rows_and_masks(capture, dataset, tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(capture.model)
    data = [{"input_ids": [7, 8], "loss_mask": [0, 1]}, {"text": "Zoë's text"}, {"messages": CHAT}]
    (tmp_path / "data.json").write_text(json.dumps(data), "utf-16")
    chat_ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    for made in (dataset(tmp_path / "data.json"), dataset(data, tokenizer=tokenizer)):
        ids, text, chat = made
        check_sample(capture.model, ids, [7, 8])
        check_sample(capture.model, text, tokenizer.encode("Zoë's text"))
        check_sample(capture.model, chat, chat_ids)
        assert (ids.loss_mask.tolist(), text.loss_mask, chat.index) == ([False, True], None, 2)
        answers = tokenizer.decode(chat.token_ids[chat.loss_mask])
        assert answers == "I will look.<|im_end|>No.<|im_end|>"


def test_a_bad_record_raises_in_its_place(dataset):
    samples = iter(dataset([[7], [VOCAB + 1000], [8]]))
    assert next(samples).index == 0
    with pytest.raises(BadSample, match=r"^record 1: .*vocabulary"):
        next(samples)


def test_an_overlong_record_raises_unless_truncation_was_asked_for(capture, dataset):
    with pytest.raises(BadSample, match="record 0: it has 5000 tokens, the limit is 4096"):
        list(dataset([[7] * 5000]))
    record = {"input_ids": [7, 8, 9], "loss_mask": [0, 1, 1]}
    [cut] = dataset([record], max_tokens=2, truncate=True)
    check_sample(capture.model, cut, [7, 8])
    assert cut.loss_mask.tolist() == [False, True]


def test_a_conversation_with_no_answer_needs_the_mask_turned_off(dataset):
    with pytest.raises(BadSample, match="no turn of the assistant"):
        list(dataset([CHAT[:1]]))
    assert [one.loss_mask for one in dataset([CHAT[:1]], assistant_mask=False)] == [None]


def test_wrong_settings_fail_when_the_dataset_is_made(dataset, monkeypatch):
    with pytest.raises(ConfigError, match="KVFERRY_SECRET"):
        dataset(PROMPTS, secret="another secret, and long enough too")
    with pytest.raises(UsageError, match="indexable"):
        dataset(iter(PROMPTS))
    with pytest.warns(UserWarning, match="12 records do not divide among 5 ranks"):
        assert len(dataset(PROMPTS, rank=4, world_size=5)) == 2
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match="not initialized"):
        dataset(PROMPTS)


def test_a_resume_has_what_was_not_consumed_whatever_the_workers_had_fetched(dataset):
    first = dataset(PROMPTS, shuffle=True, seed=7)
    first.set_epoch(2)
    consumed = list(islice(DataLoader(first, 2, num_workers=2, collate_fn=collate), 4))[:3]
    for batch in consumed:
        first.mark_consumed(batch)
    state = json.loads(json.dumps(first.state_dict()))
    stored = json.loads((Path(__file__).parents[1] / "stored/dataset-state-1.json").read_text())
    stored["of"]["model_digest"] = first.source.model_digest
    assert state == stored

    second = dataset([{"input_ids": prompt} for prompt in PROMPTS], shuffle=True, seed=7)
    second.load_state_dict(state)
    second.set_epoch(second.epoch)
    rest = list(second)
    assert sorted(indices(consumed) + [one.index for one in rest]) == list(range(12))
    second.mark_consumed(rest)
    assert second.state_dict()["consumed"] == [[0, 12]]

    with pytest.raises(UsageError, match="the state has data_id"):
        dataset([*PROMPTS[:-1], [7]], shuffle=True, seed=7).load_state_dict(state)


def test_a_state_of_an_earlier_reading_loads_and_can_redo_its_stale_records(dataset):
    """kvferry 0.1 saved it after records 0 and 1, and had ignored the system prompt of 0."""
    stored = Path(__file__).parents[1] / "stored"
    data = dataset(stored / "capture-1-stale.jsonl")
    state = json.loads((stored / "dataset-state-1-stale.json").read_text())
    state["of"]["model_digest"] = data.source.model_digest
    with pytest.warns(UserWarning, match=r"starting with \[0\].*redo_stale=True"):
        assert data.load_state_dict(state) == [0]
    assert data.state_dict()["consumed"] == [[0, 2]]
    assert data.load_state_dict(state, redo_stale=True) == [0]
    assert (data.state_dict()["consumed"], next(iter(data)).index) == ([[1, 2]], 0)
    with pytest.raises(UsageError, match="the state has data_id"):
        dataset(PROMPTS[:6]).load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_persistent_workers_follow_the_epochs(capture, dataset, start, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(PROMPTS))
    data = dataset(tmp_path / "data.json", shuffle=True)
    options = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": start}
    loader, orders = DataLoader(data, batch_size=None, **options), []
    for epoch in range(2):
        data.set_epoch(epoch)
        samples = list(loader)
        for sample in samples:
            check_sample(capture.model, sample, PROMPTS[sample.index])
            data.mark_consumed(sample)
        orders.append([sample.index for sample in samples])
        assert sorted(orders[-1]) == list(range(12))
    assert orders[0] != orders[1]


RANK = """
import json, sys, torch.distributed as dist
from torch.utils.data import DataLoader
from kvferry.hidden import HiddenStateDataset, collate

url, store, rank = sys.argv[1:]
dist.init_process_group("gloo", f"file://{store}", rank=int(rank), world_size=2)
data = HiddenStateDataset([[n] * 3 for n in range(100, 113)], url, shuffle=True, uneven="exact")
loader = DataLoader(data, 2, num_workers=2, collate_fn=collate)
print("got", json.dumps([n for batch in loader for n in batch["input_ids"][:, 0].tolist()]))
dist.barrier()
"""


@pytest.mark.slow
def test_ranks_and_their_workers_get_each_sample_once(capture, tmp_path):
    env = {"KVFERRY_SECRET": capture.secret, "GLOO_SOCKET_IFNAME": "lo"}
    with ExitStack() as stack:
        ranks = []
        for rank in range(2):
            (folder := tmp_path / str(rank)).mkdir()
            words, program = [capture.url, tmp_path / "store", rank], (sys.executable, "-c", RANK)
            ranks.append(stack.enter_context(Command(words, folder, env, program)))
        got = [json.loads(rank.wait_for(r"got (\[.*\])")[1]) for rank in ranks]
        assert [rank.wait_exit() for rank in ranks] == [0, 0]
    assert [len(share) for share in got] == [7, 6]
    assert sorted(got[0] + got[1]) == list(range(100, 113))


@pytest.mark.slow
def test_an_engine_killed_in_mid_epoch_costs_no_sample(capture, capture_router, dataset):
    prompts = [random_prompt(20 + seed, seed) for seed in range(60)]
    with ThreadPoolExecutor() as pool, capture.start_another() as doomed:
        router = capture_router(capture.engine, doomed)
        data = dataset(prompts, router.url, shuffle=True)
        alone = dataset(prompts[:1], doomed.url, timeout_s=2)
        batches = iter(DataLoader(data, 2, num_workers=2, collate_fn=collate))
        arrived = list(islice(batches, 6))
        # Frozen first, so that it is sure to die with samples of the epoch in hand.
        doomed.send_signal(signal.SIGSTOP)
        rest = pool.submit(list, batches)
        wait_until(
            lambda: any(one["outstanding"] for one in router.engines() if one["url"] == doomed.url),
            "a request to wait on the frozen engine",
        )
        doomed.kill()
        arrived += rest.result()
    assert sorted(indices(arrived)) == list(range(60))
    for batch in arrived:
        for row, index in enumerate(batch["index"].tolist()):
            real = batch["attention_mask"][row]
            rows = batch["input_ids"][row, real], batch["hidden_states"][row, real]
            check_sample(capture.model, Sample(*rows, data.source.layer_ids), prompts[index])
    with pytest.raises(CaptureError, match="gave up"):
        list(alone)
