"""Streams in vLLM's shape, made from a script of what each token adds to the answer."""

import json
from itertools import pairwise

from tests.router.stubs import DONE

PROMPT = [5, 6, 7]


def event(chunk):
    return f"data: {json.dumps(chunk, separators=(',', ':'), ensure_ascii=False)}\n\n".encode()


def chat_events(scripts, name="a", rng=None, ids=True, prompt=PROMPT):
    """A script is a list of (token, channel, text). With `rng`, tokens share chunks at random."""
    head = {"id": f"chatcmpl-{name}", "created": len(name), "model": "stub"}
    opening = head | {"prompt_token_ids": prompt if ids else None}
    role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
    out = [opening | {"choices": [{"index": index} | role]} for index in range(len(scripts))]
    queues = [_choices(index, one, name, rng, ids) for index, one in enumerate(scripts)]
    while waiting := [queue for queue in queues if queue]:
        out.append(head | {"choices": [(rng.choice(waiting) if rng else waiting[0]).pop(0)]})
    count = sum(map(len, scripts))
    usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
    return [*map(event, [*out, head | {"choices": [], "usage": usage}]), DONE]


def _choices(index, script, name, rng, ids):
    edges = [at for at in range(1, len(script)) if rng is None or rng.random() < 0.6]
    choices, calls = [], set()
    for start, end in pairwise([0, *edges, len(script)]):
        delta, reason = {}, "stop" if end == len(script) else None
        for _, channel, text in script[start:end]:
            _add(delta, channel, text, calls, name)
        tokens = [token for token, *_ in script[start:end]] if ids else None
        if delta or reason or ids:
            fields = {"delta": delta, "logprobs": None, "finish_reason": reason}
            choices.append({"index": index} | fields | {"token_ids": tokens})
    return choices


def _add(delta, channel, text, calls, name):
    if isinstance(channel, int):
        call = {"index": channel, "function": {"arguments": text}}
        if channel not in calls:
            call |= {"id": f"call-{name}-{channel}", "type": "function"}
            call["function"]["name"] = "sail"
        calls.add(channel)
        delta.setdefault("tool_calls", []).append(call)
    elif channel:
        delta[channel] = delta.get(channel, "") + text


def words(text, first_token=100):
    return [(first_token + at, "content", letter) for at, letter in enumerate(text)]


def gathered(data):
    """All that a client has after these events. Whatever is repeated shows twice."""
    seen = {"ids": set(), "usage": [], "error": [], "done": data.count(DONE)}
    for part in data.replace(DONE, b"").split(b"\n\n")[:-1]:
        chunk = json.loads(part.removeprefix(b"data: "))
        if "error" in chunk:
            seen["error"].append(chunk["error"]["code"])
            continue
        seen["ids"].add((chunk["id"], chunk["created"]))
        seen["usage"] += [chunk["usage"]] if "usage" in chunk else []
        for choice in chunk["choices"]:
            for key, value in _parts(choice):
                if value:
                    key = f"{choice['index']} {key}"
                    seen[key] = seen.get(key, type(value)()) + value
    return seen


def _parts(choice):
    yield "finish", choice["finish_reason"]
    yield "tokens", choice.get("token_ids")
    yield from ((name, text) for name, text in choice["delta"].items() if name != "tool_calls")
    for call in choice["delta"].get("tool_calls", []):
        for name, text in [*call["function"].items(), ("has id", "id" in call and "yes")]:
            yield f"call {call['index']} {name}", text
