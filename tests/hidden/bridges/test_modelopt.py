"""The real ModelOpt, fed by a real capture engine. It numbers layers one lower than vLLM."""

import pytest
import torch

from kvferry import ConfigError
from kvferry.hidden import BadSample, CaptureError, Sample
from tests.hidden.reference import check_sample
from tests.support.models import LAYERS

pytestmark = pytest.mark.slow


def entry(question, answer):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return {"conversation_id": question, "messages": turns}


ENTRIES = [entry("Two and two?", "Four."), entry("Name a river.", "The Rhine runs to the sea.")]
UNFIT = {"conversation_id": "empty", "messages": []}


@pytest.fixture
def modelopt(trainers, capture):
    return lambda name, *args, **kwargs: trainers["modelopt"](
        name, capture.url, str(capture.model), *args, **kwargs
    )


def check_items(capture, items, entries, layers):
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(capture.model).apply_chat_template
    for item, one in zip(items, entries, strict=True):
        last = item["base_model_hidden_states"]
        states = torch.cat([item["aux_hidden_states"], last], 1).view(len(last), -1, last.shape[1])
        sample = Sample(item["input_ids"], states, (*layers, LAYERS))
        check_sample(capture.model, sample, tokenize(one["messages"])["input_ids"])
        assert item["base_hidden_prenorm"] is True


@pytest.mark.parametrize("kind", ["eagle", "dflash"])
@pytest.mark.long
def test_the_loss_is_that_of_running_the_whole_model(modelopt, kind):
    streamed, online = modelopt("losses", ENTRIES, kind, [0, 1])
    assert streamed > 1
    assert streamed == pytest.approx(online, rel=1e-5)


@pytest.mark.parametrize(
    ("layers", "shared"), [([1], False), ([1, LAYERS - 1], False), ([1, LAYERS - 1], True)]
)
def test_each_entry_gets_the_layers_of_the_draft(modelopt, capture, layers, shared):
    items, _ = modelopt("read", ENTRIES, layers, final_aux_is_base_hidden=shared)
    check_items(capture, items, ENTRIES, [layer + 1 for layer in layers])


@pytest.mark.parametrize(
    ("layers", "config", "message"),
    [
        ([0, 2], {}, "start it with --layers 1,3,4"),
        ([0, 1], {"final_aux_is_base_hidden": True}, "skips the last layer"),
        ([0, 1], {"base_hidden_prenorm": False}, "before the final norm"),
    ],
)
def test_settings_that_would_train_on_the_wrong_layers(modelopt, layers, config, message):
    with pytest.raises(ConfigError, match=message):
        modelopt("read", ENTRIES, layers, **config)


def test_no_other_entry_stands_in_for_one_that_fails(modelopt, dead_url):
    with pytest.raises(BadSample, match=r"entry 0: .* 'empty': missing conversation ID or"):
        modelopt("read", [UNFIT, *ENTRIES], [0, 1])
    with pytest.raises(CaptureError, match="entry 0: gave up"):
        modelopt("read", ENTRIES, [0, 1], server_urls=dead_url, request_timeout=0.2)


def test_unfit_entries_are_left_out_on_request(modelopt, capture):
    items, left_out = modelopt("read", [ENTRIES[0], UNFIT, ENTRIES[1]], [0, 1], skip_unfit=True)
    check_items(capture, items, ENTRIES, [1, 2])
    assert list(left_out) == [1]


@pytest.mark.parametrize("kind", ["eagle", "dflash"])
def test_the_launcher_trains_an_unedited_script(modelopt, kind):
    first, _, last = modelopt("launch", ENTRIES, kind, [0, 1])
    assert last < first
