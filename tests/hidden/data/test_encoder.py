"""Each shape of record gives the token ids and the mask of Transformers' own rendering."""

import json
from types import SimpleNamespace

import pytest

from kvferry.hidden import BadSample, HiddenStateClient
from kvferry.hidden.data.encoder import RecordEncoder
from kvferry.hidden.data.records import parse
from kvferry.hidden.data.turns import with_call_ids
from tests.hidden.data.shapes import (
    CALL,
    END,
    PLAIN,
    SAILOR,
    THOUGHTFUL,
    TOOL_USE,
    TOOLS,
    TWO_ROUNDS,
    USING_TOOLS,
    WEATHER,
    WITH_TOOLS,
    shared,
    turn,
)

SHAPES = PLAIN | USING_TOOLS
STRICT = USING_TOOLS["sharegpt with tools"][0] | {"chat_template_kwargs": {"strict": True}}


@pytest.fixture(scope="module")
def tokenizer(models):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(models.llama())


@pytest.fixture
def local(tokenizer):
    def encoder(chat_template=WITH_TOOLS, **options):
        no_engine = SimpleNamespace(info=lambda: SimpleNamespace(max_tokens=4096))
        options["chat_template_kwargs"] = {"chat_template": chat_template}
        return RecordEncoder(no_engine, tokenizer=tokenizer, **options)

    return encoder


@pytest.fixture
def remote(capture):
    with HiddenStateClient(capture.url, secret=capture.secret) as client:
        yield RecordEncoder(client)


def check_with_tools(encoder, tokenizer, record, messages, tools, **options):
    right = tokenizer.apply_chat_template(
        messages, tools, chat_template=WITH_TOOLS, return_assistant_tokens_mask=True, **options
    )
    tokens = encoder.encode(parse(record))
    assert (tokens.ids, tokens.loss_mask) == (right["input_ids"], right["assistant_masks"])


def trained_text(tokenizer, tokens):
    return tokenizer.decode([id for id, on in zip(tokens.ids, tokens.loss_mask, strict=True) if on])


@pytest.mark.parametrize("shape", SHAPES)
def test_a_template_with_tools_renders_every_shape(local, tokenizer, shape):
    check_with_tools(local(), tokenizer, *SHAPES[shape])


@pytest.mark.slow
def test_an_engine_renders_tools_as_transformers_does(capture, tokenizer, tmp_path):
    (tmp_path / "template").write_text(WITH_TOOLS)
    # vLLM's own handling of tools would drop `return`, and add a null description.
    unusual = [{"function": {"return": {"type": "string"}, "name": "now"}, "type": "function"}]
    with (
        capture.start_another("--chat-template", tmp_path / "template") as engine,
        HiddenStateClient(engine.wait_ready().url, secret=capture.secret) as client,
    ):
        encoder = RecordEncoder(client)
        for shape in [*SHAPES.values(), ({"messages": SAILOR, "tools": unusual}, SAILOR, unusual)]:
            check_with_tools(encoder, tokenizer, *shape)
        record = {"messages": SAILOR, "chat_template_kwargs": {"suffix": "!"}}
        check_with_tools(encoder, tokenizer, record, SAILOR, None, suffix="!")
        check_with_tools(encoder, tokenizer, STRICT, TOOL_USE, TOOLS)


def test_a_template_may_insist_on_the_call_and_the_id_of_each_result(local, tokenizer):
    check_with_tools(local(), tokenizer, STRICT, TOOL_USE, TOOLS)


def test_results_without_ids_are_paired_with_calls_in_order():
    calls = turn("assistant", "", tool_calls=[CALL | {"id": "a"}, CALL, CALL])
    results = [turn("tool", "", tool_call_id="a"), turn("tool", ""), turn("tool", "")]
    first, *rest = with_call_ids(parse([calls, *results]).messages)
    ids = ["a", "call00000", "call00001"]
    assert [call["id"] for call in first["tool_calls"]] == ids
    assert [result["tool_call_id"] for result in rest] == ids


def test_a_template_without_tools_renders_the_rest_and_refuses_tools(local, remote, tokenizer):
    for encoder in (local(None), remote):
        for record, messages, _ in PLAIN.values():
            tokens = encoder.encode(parse(record))
            assert tokens.ids == tokenizer.apply_chat_template(messages)["input_ids"]
            answers = [one["content"] + END for one in messages if one["role"] == "assistant"]
            assert trained_text(tokenizer, tokens) == "".join(answers)
        for record, *_ in USING_TOOLS.values():
            with pytest.raises(BadSample, match=r"record's tools and tool calls.*--chat-template"):
                encoder.encode(parse(record))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("if tools", "if false"), "record's tools\\."),
        (("tools | tojson", "tools[0] | tojson"), "record's tools\\."),
        (("m.tool_calls or []", "(m.tool_calls or [])[:1]"), "record's tool calls\\."),
        (("{{ c.function.arguments | tojson }}", ""), "record's tool calls\\."),
        (("in messages", "in messages if m.role != 'system'"), "record's system prompt\\."),
        (("in messages", "in messages if m.role != 'tool'"), "record's tool results\\."),
    ],
)
def test_what_a_template_leaves_out_is_named_even_without_a_mask(local, change, words):
    calls = turn("assistant", "", tool_calls=[CALL, CALL])
    record = {"messages": [*SAILOR[:2], calls, *TOOL_USE[2:]], "tools": [WEATHER, {"name": "now"}]}
    encoder = local(WITH_TOOLS.replace(*change), assistant_mask=False)
    assert encoder.encode(parse(SAILOR[1:])).ids  # Its verdict is not the next record's.
    for _ in range(2):
        with pytest.raises(BadSample, match=words):
            encoder.encode(parse(record))


def test_reasoning_that_a_template_leaves_out_is_named_once(local, caplog):
    record = parse({"messages": THOUGHTFUL, "tools": TOOLS})
    local().encode(record)
    assert not caplog.messages
    encoder = local(WITH_TOOLS.replace("if m.reasoning_content", "if false"))
    assert encoder.encode(record) == encoder.encode(parse({"messages": TOOL_USE, "tools": TOOLS}))
    encoder.encode(record)
    assert caplog.messages == ["The chat template leaves out the reasoning in some turns."]
    encoder.encode(parse([SAILOR[1], SAILOR[2] | {"reasoning": "Hm."}]))
    assert "reasoning of the last answer, so it is not trained on" in caplog.messages[1]


def test_content_in_an_argument_that_the_template_ignores_is_named_once(local, caplog):
    encoder, options = local(), {"suffix": "!", "xml_tools": ["<a/>"], "think": True, "none": ""}
    for _ in range(2):
        encoder.encode(parse({"messages": SAILOR, "chat_template_kwargs": options}))
    assert caplog.messages == ["The chat template ignores 'xml_tools' in chat_template_kwargs."]


def test_a_records_template_arguments_apply_to_it_alone(local, tokenizer):
    encoder = local()
    for options in ({"suffix": "!"}, {}, {"suffix": "?"}):
        record = {"messages": SAILOR, "chat_template_kwargs": options}
        check_with_tools(encoder, tokenizer, record, SAILOR, None, **options)


@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"prompt": TWO_ROUNDS[:4], "completion": TWO_ROUNDS[4:]}, "3" + END),
        ([*SAILOR[:2], SAILOR[2] | {"train": False}, *TWO_ROUNDS[3:]], "3" + END),
        ([SAILOR[1], turn("assistant", [{"text": t, "train": True} for t in "AB"])], "AB" + END),
        (
            [SAILOR[1], shared("function_call", f"<think>Hm</think>\n{json.dumps([CALL] * 2)}")],
            "<think>Hm</think>" + '<call>weather{"city": "Tromsø"}' * 2 + END,
        ),
        (
            [SAILOR[1], shared("function_call", f"So <tool_call>{json.dumps(CALL)}</tool_call>")],
            'So<call>weather{"city": "Tromsø"}' + END,
        ),
    ],
)
def test_the_mask_follows_the_records_own_marks(local, tokenizer, record, text):
    assert trained_text(tokenizer, local().encode(parse(record))) == text


@pytest.mark.parametrize(
    ("turns", "words"),
    [
        ([SAILOR[1], SAILOR[2] | {"weight": 0.5}], "the weight 0.5"),
        ([SAILOR[1] | {"train": True}, SAILOR[2]], "training on a user turn"),
        ([SAILOR[1], SAILOR[2] | {"train_detail": [{"train": False}]}], "a part of a turn"),
        ([SAILOR[1], turn("assistant", [{"text": "A", "train": False}, "B"])], "a part of a turn"),
    ],
)
def test_marks_that_a_mask_cannot_follow_need_it_turned_off(local, turns, words):
    with pytest.raises(BadSample, match=f"{words}.*input_ids with a loss_mask"):
        local().encode(parse(turns))
    assert local(assistant_mask=False).encode(parse(turns)).loss_mask is None


def test_plain_completions_and_segments_get_no_template(local, remote, tokenizer):
    segments = [{"text": "The sky is bl", "label": False}, {"text": "ue." + END, "label": True}]
    for encoder in (local(), remote):
        for prompt, text in [("The sky is", " blue."), ("The sky is bl", " blue."), ("", None)]:
            whole = "The sky is blue."
            tokens = encoder.encode(parse({"prompt": prompt, "completion": whole[len(prompt) :]}))
            assert tokens.ids == tokenizer.encode(whole)
            assert trained_text(tokenizer, tokens) == (text or whole)
        tokens = encoder.encode(parse({"segments": segments}))
        assert tokens.ids == [id for one in segments for id in tokenizer.encode(one["text"])]
        assert trained_text(tokenizer, tokens) == "ue." + END
