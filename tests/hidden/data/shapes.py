"""Records in each published shape, with what each means to Transformers, and chat templates."""

import json

END = "<|im_end|>"

# Marks the assistant's text, so that Transformers computes a mask of its own.
WITH_TOOLS = """\
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
{%- if strict and m.role == 'tool' and m.tool_call_id != loop.previtem.tool_calls[0].id %}
{{- raise_exception('a result without its call') }}{% endif %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}{% generation %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
{{- m.content }}
{%- for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}
{%- endfor %}<|im_end|>{% endgeneration %}
{%- else %}{{ m.content }}{{ suffix }}<|im_end|>{% endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Look outside.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": WEATHER}]
CALL = {"name": "weather", "arguments": {"city": "Tromsø"}}
SAILOR = [turn("system", "Be a sailor."), turn("user", "Hi"), turn("assistant", "Ahoy")]
TWO_ROUNDS = [*SAILOR, turn("user", "Add\n1 and 2"), turn("assistant", "3")]
TOOL_USE = [
    turn("user", "Rain?"),
    turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    turn("tool", '{"mm": 0}'),
    turn("assistant", "No."),
]
THOUGHTFUL = [TOOL_USE[0], TOOL_USE[1] | {"reasoning_content": "Look."}, *TOOL_USE[2:]]

# name: (record, messages, tools)
PLAIN = {
    "sharegpt": (
        {"system": "Be a sailor.", "conversations": [shared("human", "Hi"), shared("gpt", "Ahoy")]},
        SAILOR,
        None,
    ),
    "alpaca": (
        {"instruction": "Add", "input": "1 and 2", "output": "3"}
        | {"system": "Be a sailor.", "history": [["Hi", "Ahoy"]]},
        TWO_ROUNDS,
        None,
    ),
    "alpaca without input": (
        {"instruction": "Hi", "input": "", "output": "Ahoy", "system": ""},
        SAILOR[1:],
        None,
    ),
    "open orca": (
        {"system_prompt": "Be a sailor.", "question": "Hi", "response": "Ahoy"},
        SAILOR,
        None,
    ),
    "prompt and completion": ({"prompt": SAILOR[:2], "completion": SAILOR[2:]}, SAILOR, None),
    "messages in a string": ({"messages": json.dumps(SAILOR)}, SAILOR, None),
}
USING_TOOLS = {
    "openai": ({"messages": TOOL_USE, "tools": TOOLS}, TOOL_USE, TOOLS),
    "openai's functions": (
        {
            "messages": [
                TOOL_USE[0],
                turn("assistant", None, function_call=CALL | {"arguments": '{"city": "Tromsø"}'}),
                turn("function", {"mm": 0}),
                TOOL_USE[3],
            ],
            "functions": [WEATHER | {"parameters": json.dumps(SCHEMA)}],
        },
        TOOL_USE,
        TOOLS,
    ),
    "sharegpt with tools": (
        {
            "conversations": [
                shared("human", "Rain?"),
                shared("function_call", json.dumps(CALL)),
                shared("observation", '{"mm": 0}'),
                shared("gpt", "No."),
            ],
            "tools": json.dumps([WEATHER]),
        },
        TOOL_USE,
        TOOLS,
    ),
    "llama-factory's blocks": (
        {
            "messages": [
                turn("user", [{"type": "text", "value": "Rain?"}], loss_weight=0.0),
                turn(
                    "assistant",
                    [
                        {"type": "reasoning", "value": "Look."},
                        {"type": "tool_call", "value": json.dumps(CALL)},
                    ],
                    loss_weight=1.0,
                ),
                *TOOL_USE[2:],
            ],
            "tools": json.dumps(TOOLS),
        },
        THOUGHTFUL,
        TOOLS,
    ),
    "anthropic": (
        {
            "system": [{"type": "text", "text": "Be a sailor.", "cache_control": {"type": "x"}}],
            "messages": [
                turn("user", [{"type": "text", "text": "Rain?"}]),
                turn(
                    "assistant",
                    [
                        {"type": "thinking", "thinking": "Look.", "signature": "abc"},
                        {"type": "tool_use", "id": "1", "name": "weather"}
                        | {"input": CALL["arguments"]},
                    ],
                ),
                turn("user", [{"type": "tool_result", "tool_use_id": "1", "content": '{"mm": 0}'}]),
                turn("assistant", [{"type": "text", "text": "No."}]),
            ],
            "tools": [{"name": "weather", "description": "Look outside.", "input_schema": SCHEMA}],
        },
        [SAILOR[0], *THOUGHTFUL],
        TOOLS,
    ),
}
