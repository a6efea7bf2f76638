"""`kvferry router` before real SGLang engines, beside a plain one that says what is right."""

import json
from collections import defaultdict
from contextlib import contextmanager

import httpx

from tests.launch.command import Command
from tests.router.real_fleet import SECRET
from tests.support.waiting import wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, GENERATE = "/v1/messages", "/generate"
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}
PULLED = "kvferry_pulled_tokens_total"


def chat(text):
    return {"messages": [{"role": "user", "content": text}]}


def chunks_of(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def gist(chunks):
    """What must be alike in two answers, whole or streamed: each choice, and the usage."""
    texts, ends, usages = defaultdict(str), defaultdict(list), []
    for chunk in chunks:
        assert "choices" in chunk, chunk
        usages += [chunk["usage"]] if chunk.get("usage") else []
        for choice in chunk["choices"]:
            said = choice.get("delta") or choice.get("message") or {}
            texts[choice["index"]] += choice.get("text") or said.get("content") or ""
            ends[choice["index"]] += [choice["finish_reason"]] * bool(choice["finish_reason"])
    assert texts and all(texts.values())
    return {"texts": dict(texts), "ends": dict(ends), "usage": usages}


def gist_of(reply):
    assert reply.status_code == 200, reply.text
    is_stream = reply.text.startswith("data:")
    assert not is_stream or reply.text.endswith("data: [DONE]\n\n")
    return gist(chunks_of(reply.text.split("\n")) if is_stream else [reply.json()])


def sampled(**params):
    """The `sampling_params` of /generate."""
    return {"sampling_params": {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True} | params}


def generated(replies, is_incremental=False):
    """What must be alike in two answers of /generate, from its events or its whole replies."""
    answers = defaultdict(lambda: {"text": "", "output_ids": [], "logprob_ids": []})
    for reply in replies:
        meta, answer = reply["meta_info"], answers[reply.get("index")]
        reply = reply | {"logprob_ids": [one[1] for one in meta.get("output_token_logprobs", ())]}
        for name in ("text", "output_ids", "logprob_ids"):
            answer[name] = answer[name] + reply[name] if is_incremental else reply[name]
        names = "finish_reason", "prompt_tokens", "completion_tokens", "weight_versions"
        answer |= {name: meta.get(name) for name in (*names, "output_token_logprobs_length")}
    assert answers and all(answer["finish_reason"] for answer in answers.values())
    return dict(answers)


def generated_by(reply, is_incremental=False):
    assert reply.status_code == 200, reply.text
    if reply.text.startswith("data:"):
        assert reply.text.endswith("data: [DONE]\n\n") and reply.text.count("[DONE]") == 1
        return generated(chunks_of(reply.text.split("\n")), is_incremental)
    whole = reply.json()
    is_list = isinstance(whole, list)
    return generated([one | {"index": at} for at, one in enumerate(whole)] if is_list else [whole])


class Routed:
    def __init__(self, http, plain):
        self.http, self.plain = http, plain

    def status(self):
        return self.http.get("/status").json()

    def wait_states(self, *states):
        def shown():
            return tuple(engine["state"] for engine in self.status()["engines"])

        wait_until(lambda: shown() == states, f"the engines to be {states}", 60, 0.05)

    def generate(self, body, ignored=()):
        """Like `check`, for /generate."""
        answers = generated_by(self.http.post(GENERATE, json=body | dict(ignored)))
        assert answers == generated_by(self.plain.post(GENERATE, body))
        return answers

    def check(self, path, body, ignored=()):
        """The routed answer, which is the plain engine's. Only the router gets `ignored`."""
        answer = gist_of(self.http.post(path, json=body | dict(ignored)))
        assert answer == gist_of(self.plain.post(path, body))
        return answer


@contextmanager
def routed(plain, prefills, decodes, folder, *flags):
    words = ["router", "--port", 0, *flags, "--prefill", *(one.url for one in prefills)]
    with Command([*words, "--decode", *(one.url for one in decodes)], folder, SECRET) as command:
        url = command.wait_for(r"serving at (\S+)/v1")[1]
        with httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
            router = Routed(http, plain.wait_ready())
            router.wait_states(*["ready" for one in (*prefills, *decodes) if one.wait_ready()])
            yield router
