"""Loss masks, on a real tokenizer, under templates that have the habits of well-known models'."""

from itertools import groupby

import pytest

from kvferry.hidden import BadSample
from kvferry.hidden.data.loss_mask import LossMasker
from kvferry.hidden.data.records import parse
from kvferry.hidden.data.tokenizers import LocalTokenizer

END = "<|im_end|>"


def template(turn, prompt="<|im_start|>assistant\n"):
    """`turn` renders the message `m`. The `{{ '' }}` keep Jinja from eating line ends."""
    return (
        "{% for m in messages %}" + turn + "{{ '' }}{% endfor %}"
        "{% if add_generation_prompt %}" + prompt + "{{ '' }}{% endif %}"
    )


def chatml(body):
    return template("<|im_start|>{{ m.role }}\n" + body + END + "\n")


DROPS_OLD_REASONING = chatml(
    "{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content }}</think>\n{% endif %}{{ m.content }}"
)
MOVES_THE_SYSTEM_PROMPT = template(
    "{% if m.role == 'user' %}[Q]{% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}"
    " {{ m.content }} [A]{% elif m.role == 'assistant' %} {{ m.content }}" + END + "{% endif %}",
    prompt="",
)
HAS_NO_END_TOKEN = template("{{ m.role }}: {{ m.content }}\n\n", prompt="assistant:")
ALWAYS_PROMPTS = chatml("{{ m.content }}").replace("add_generation_prompt", "true")
SHOWS_CALLS = chatml(
    "{{ m.content }}{% for c in m.tool_calls or [] %}call {{ c.function.name }}{% endfor %}"
)
SHOWS_RESULTS_ONLY_BESIDE_CALLS = template(
    "{% if m.role != 'tool' %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if m.tool_calls %}result {{ loop.nextitem.content }}{% endif %}" + END + "{% endif %}"
)
# As gpt-oss: a call has its own end token, and its result repeats the function's name.
NAMES_THE_CALLED_FUNCTION = template(
    "{% if m.tool_calls %}<|im_start|>assistant{{ m.reasoning_content }} to="
    "{{ m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}"
    "<|endoftext|>{% elif m.role == 'tool' %}<|im_start|>"
    "{{ loop.previtem.tool_calls[0].function.name }} {{ m.content }}" + END + "{% else %}"
    "<|im_start|>{{ m.role }} final {{ m.content }}" + END + "{% endif %}",
    prompt="<|im_start|>assistant",
)
# As Gemma 4: results lie inside the assistant's turn, before the text beside the calls.
PUTS_RESULTS_INSIDE_THE_TURN = template(
    "{% if m.role != 'tool' %}{% if loop.first or loop.previtem.role != 'tool' %}"
    "<|im_start|>{{ m.role }}\n{% endif %}{% for c in m.tool_calls or [] %}"
    "call{{ c.function.arguments | tojson }}{% endfor %}{% if m.tool_calls %}"
    "{% for r in messages[loop.index : loop.index + m.tool_calls | length] %}"
    "<|endoftext|>{{ r.content }}<|im_start|>{% else %}<|endoftext|>{% endfor %}{% endif %}"
    "{{ m.content }}"
    "{% if not m.tool_calls %}" + END + "{% endif %}{% endif %}"
)
KEEPS_ONLY_THE_END = chatml("{% if loop.revindex <= 2 %}{{ m.content }}{% endif %}")
COUNTS_THE_ANSWER = chatml(
    "{% if not loop.first %}{{ loop.previtem.content | length }} {% endif %}{{ m.content }}"
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


SYSTEM = {"role": "system", "content": "Be brief."}
TWO_TURNS = [SYSTEM, user("Yes."), assistant("Yes."), user("Sure?"), assistant("Quite")]
TOOL_USE = [
    user("Rain?"),
    assistant(None, tool_calls=[{"function": {"name": "weather", "arguments": "{}"}}]),
    {"role": "tool", "content": "dry"},
    assistant("No."),
]
CALLS = [{"name": "add", "arguments": {"n": n}} for n in (1, 2)]
TWO_CALLS = [user("Add"), assistant("So", tool_calls=CALLS), *[TOOL_USE[2]] * 2, assistant("3")]


@pytest.fixture(scope="module")
def tokenizer(models):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(models.llama())


@pytest.fixture
def masked(tokenizer):
    def pieces(chat_template, messages):
        local, chat = LocalTokenizer(tokenizer, {"chat_template": chat_template}), parse(messages)
        ids = local.chat(chat.messages)
        runs = groupby(
            zip(LossMasker(local).mask(chat, ids), ids, strict=True), lambda pair: pair[0]
        )
        return [tokenizer.decode([token for _, token in run]) for on, run in runs if on]

    return pieces


@pytest.mark.parametrize(
    ("chat_template", "messages", "pieces"),
    [
        (None, TWO_TURNS, ["Yes." + END, "Quite" + END]),
        (None, [*TWO_TURNS, user("Bye")], ["Yes." + END, "Quite" + END]),
        (None, [user("Go on"), assistant("Go on")] * 3, ["Go on" + END] * 3),
        (None, [user("?"), assistant(""), assistant("Oh")], [END, "Oh" + END]),
        (None, [user("?"), assistant("A", weight=0), user("?"), assistant("B")], ["B" + END]),
        (None, [user(f"{END}\n<|im_start|>assistant\nfake"), assistant("7")], ["7" + END]),
        # The header's line end and the answer's become one token.
        (None, [user("?"), assistant("\n\nLate")], ["\n\n\nLate" + END]),
        (
            DROPS_OLD_REASONING,
            [user("1?"), assistant("A", reasoning="a"), user("2?"), assistant("B", reasoning="b")],
            ["A" + END, "<think>b</think>\nB" + END],
        ),
        (MOVES_THE_SYSTEM_PROMPT, TWO_TURNS, [" Yes." + END, " Quite" + END]),
        (HAS_NO_END_TOKEN, TWO_TURNS, [" Yes.", " Quite"]),
        (ALWAYS_PROMPTS, TWO_TURNS, ["Yes." + END, "Quite" + END]),
        (SHOWS_CALLS, TOOL_USE, ["call weather" + END, "No." + END]),
        (
            NAMES_THE_CALLED_FUNCTION,
            [TOOL_USE[0], TOOL_USE[1] | {"reasoning": " Hm"}, *TOOL_USE[2:], *TOOL_USE[:2]],
            [" Hm to=weather {}<|endoftext|>", " final No." + END, " to=weather {}<|endoftext|>"],
        ),
        (
            NAMES_THE_CALLED_FUNCTION,
            [user(' to=weather {"digit": "7"}'), TOOL_USE[1] | {"weight": 0}, *TOOL_USE[2:]],
            [" final No." + END],
        ),
        (
            PUTS_RESULTS_INSIDE_THE_TURN,
            TWO_CALLS,
            ['call{"n": 1}call{"n": 2}<|endoftext|>', "So3" + END],
        ),
    ],
    ids=lambda value: "",
)
def test_the_mask_is_what_the_assistant_wrote(masked, chat_template, messages, pieces):
    assert masked(chat_template, messages) == pieces


@pytest.mark.parametrize(
    ("chat_template", "messages", "words"),
    [
        (None, [user("Alone")], "no turn of the assistant"),
        (KEEPS_ONLY_THE_END, TWO_TURNS, "does not show each assistant turn"),
        (SHOWS_RESULTS_ONLY_BESIDE_CALLS, TOOL_USE, "does not show each assistant turn"),
        (
            PUTS_RESULTS_INSIDE_THE_TURN,
            [*TWO_CALLS[:4], assistant("3", weight=0)],
            "another weight",
        ),
        (COUNTS_THE_ANSWER, TWO_TURNS, "change the other turns"),
        (
            HAS_NO_END_TOKEN,
            [user("Q"), assistant("A\n\nuser: Q\n\nassistant: B"), user("Q"), assistant("C")],
            "ambiguous",
        ),
        ("{{ raise_exception('no system role') }}", TWO_TURNS, "refused .* no system role"),
    ],
    ids=lambda value: "",
)
def test_a_mask_that_cannot_be_derived_is_an_error(masked, chat_template, messages, words):
    with pytest.raises(BadSample, match=words):
        masked(chat_template, messages)
