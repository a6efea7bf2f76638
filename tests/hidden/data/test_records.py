import numpy as np
import pytest
import torch

from kvferry.hidden import BadSample
from kvferry.hidden.data.first_reading import first_digest
from kvferry.hidden.data.records import Chat, Text, Tokens, digest, parse

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CHAT = Chat(MESSAGES, None, [True])
MASKED = Tokens([5, 6], [False, True])


@pytest.mark.parametrize(
    ("value", "record"),
    [
        ([5, 6], Tokens([5, 6])),
        ((np.int32(5), 6.0), Tokens([5, 6])),
        (torch.tensor([5, 6]), Tokens([5, 6])),
        ({"input_ids": np.array([5, 6]), "text": "ignored"}, Tokens([5, 6])),
        ({"input_ids": [5, 6], "loss_mask": torch.tensor([0.0, 1.0])}, MASKED),
        ({"input_ids": [5, 6], "assistant_masks": [0, 1]}, MASKED),
        ({"input_ids": [5, 6], "labels": [-100, 6]}, MASKED),
        ({"input_ids": [0, 5, 6], "loss_mask": [0, 0, 1], "attention_mask": [0, 1, 1]}, MASKED),
        ({"input_ids": [5, 6], "completion_mask": [0, 1], "assistant_masks": [1, 1]}, MASKED),
        ("Hi", Text("Hi")),
        ({"text": "Hi", "instruction": "Say", "output": "Hi"}, Text("Hi")),
        ({"instruction": "Hi", "input": float("nan"), "output": "Hello", "images": []}, CHAT),
        ({"query": "Hi", "response": "Hello"}, CHAT),
        ({"input": MESSAGES[:1], "output": "Hello"}, CHAT),
        ({"text": "", "instruction": "Hi", "output": "Hello"}, CHAT),
        (
            [{"role": "tool", "content": [{"type": "cafe"}]}],
            Chat([{"role": "tool", "content": '[{"type": "cafe"}]'}], None, []),
        ),
        ({"prompt": MESSAGES[:1], "completion": "Hello", "label": True}, CHAT),
        ({"conversation": {"role": ["user", "assistant"], "content": ["Hi", "Hello"]}}, CHAT),
        ({"messages": MESSAGES, "chosen": MESSAGES, "rejected": MESSAGES}, CHAT),
        ({"input_ids": None, "messages": None, "text": "Hi"}, Text("Hi")),
        (MESSAGES, CHAT),
        ([MESSAGES[0], MESSAGES[1] | {"thinking": True, "weight": ""}], CHAT),
        ({"messages": [turn | {"tool_calls": None} for turn in MESSAGES], "tools": "[]"}, CHAT),
        (
            {
                "conversations": [
                    {"from": "Human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            CHAT,
        ),
        ([{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, MESSAGES[1]], CHAT),
        ([MESSAGES[0], MESSAGES[1] | {"weight": 0}], Chat(MESSAGES, None, [False])),
    ],
)
def test_each_form_gives_the_same_record(value, record):
    assert parse(value) == record
    assert digest(parse(value)) == digest(record)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (7, "not 7"),
        ([], "no token ids"),
        ("", "empty"),
        ("\ud83d", "surrogate"),
        ({"prompt": "Hi"}, r"fields are \['prompt'\]"),
        ({"text": 7}, "must be a string"),
        ({"input_ids": "5 6"}, "must be a list"),
        ([[5, 6]], "whole numbers"),
        ([5, True], "whole numbers"),
        ([5.5], "whole numbers"),
        ([-1], "no token id"),
        ([10**30], "no token id"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "1 entries for 2 tokens"),
        ({"input_ids": [5], "loss_mask": [0.5]}, "only 0 and 1"),
        ({"messages": []}, "empty"),
        ({"messages": ["Hi"]}, "turn 1: a turn is an object"),
        ([MESSAGES[0], {"role": "\x1b[2J", "content": ""}], r"turn 2: the role is '\\x1b"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "media"),
        ([{"role": "tool", "content": [{"type": "image", "source": {}}]}], "media"),
        ([{"role": "assistant", "tool_calls": [{}]}], "names no function"),
        ([{"role": "assistant", "tool_calls": [{"name": "f", "arguments": "[1]"}]}], "an object"),
        ([{"from": "function_call", "value": "f(1)"}], "function_call turn must be JSON"),
        ([{"from": "function", "value": "{}"}], "ambiguous"),
        ([MESSAGES[1] | {"weight": "0"}], "a weight or flag"),
        ([MESSAGES[1] | {"reasoning": "a", "thinking": "b"}], "two different texts"),
        ([{"role": "assistant", "content": [{"type": "server_tool_use"}]}], "'server_tool_use'"),
        ({"messages": MESSAGES, "tools": [{"type": "bash_1", "name": "bash"}]}, "its provider"),
        ({"messages": MESSAGES, "images": ["a.png"]}, "media"),
        ({"messages": MESSAGES, "kto_tag": False}, "an answer to avoid"),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": ""}}, "may not set"),
        ({"messages": [{"role": "system", "content": "a"}], "system": "b"}, "differs from"),
        ({"messages": MESSAGES[:1], "chosen": "a", "rejected": "b"}, "preference pair"),
        ({"prompt": "Hi", "chosen": "a", "rejected": "b"}, "preference pair"),
        ({"prompt": "Hi", "completions": ["a"], "labels": [True]}, "labelled steps"),
        ({"prompt": "Hi", "completion": "a", "label": False}, "an answer to avoid"),
        ({"prompt": "Hi", "completion": "a", "system": "b"}, "no place for system"),
        ({"prompt": MESSAGES, "completion": MESSAGES[1:]}, "ends in the assistant's turn"),
        ({"instruction": "Hi", "output": "a", "history": ["b"]}, "pairs"),
        ({"segments": [{"text": "a"}]}, "label"),
    ],
)
def test_a_malformed_record_is_refused_with_the_reason(value, words):
    with pytest.raises(BadSample, match=words):
        parse(value)


def test_a_mask_of_nan_was_a_bad_record_in_the_first_reading():
    """Or the `data_id` in a state of kvferry 0.1 would not be recognized."""
    record = {"input_ids": [5, 6], "loss_mask": float("nan")}
    assert (parse(record), first_digest(record)) == (Tokens([5, 6]), None)
