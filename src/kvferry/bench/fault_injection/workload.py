"""The requests of a chaos run, generated from its seed."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
MESSAGES, RESPONSES = "/v1/messages", "/v1/responses"
GENERATE = "/generate"  # SGLang's own.
# Each agent's API, and whether it streams.
AGENTS = ((MESSAGES, True), (RESPONSES, True), (CHAT, True), (RESPONSES, False))
# The reference engine answers each case once, which on a CPU is what limits their number.
MAX_CONVERSATIONS = 8
# The median prompt length, by the router's estimate. It overlaps the handoffs of longer prompts.
MEDIAN_TOKENS = 80

_SENTENCES = range(3, 12)
_BATCH_SIZE = 8  # On a CPU, more blocks than a small cache has.
_BATCH_SENTENCES = range(3, 6)
_MAX_TOKENS = range(16, 41)
_REQUESTS_PER_CONVERSATION = 6
# All conversations begin alike, for more than a CPU's block. Small caches soon evict a turn's own
# blocks, but some engine nearly always has this one.
_SYSTEM_SENTENCES = range(14, 15)
# The sentences that each turn adds. A decode engine may compute a short turn itself.
_TURNS = ((2, 1, 7), (4, 7, 1), (1, 5, 1), (5, 1, 4))
_AGENT_TURNS, _AGENT_MAX_TOKENS = 3, 80
_AGENT_TASK = "Write a long story about it."
_WHO = ("The pilot", "A fisherman", "The old captain", "Her brother", "A merchant", "The cook")
_DID = ("carried", "counted", "lost", "sold", "repaired", "found", "painted", "borrowed")
_WHAT = ("barrels", "lanterns", "maps", "ropes", "letters", "anchors", "baskets", "sails")
_WHERE = ("at the harbour", "on the island", "under the bridge", "near the mill", "in the fog")
_TASKS = ("Continue this story.", "Retell this in your own words.", "Explain what happened here.")
_SCHEMA = {
    "type": "object",
    "properties": {
        "who": {"type": "string"},
        "count": {"type": "integer"},
        "place": {"enum": ["harbour", "island", "bridge"]},
    },
    "required": ["who", "count", "place"],
    "additionalProperties": False,
}
# Of several tokens each, so that an engine holds text back while one may be forming.
_STOPS = ["the harbour", "the mill.", "and the"]
_PENALTIES = {"frequency_penalty": 0.8, "presence_penalty": 0.5, "repetition_penalty": 1.2}
_NAMED_SCHEMA = {"name": "x", "schema": _SCHEMA}
_Features = dict[str, dict[str, Any]]
_COMPLETION_FEATURES: _Features = {
    "plain": {},
    "schema": {"response_format": {"type": "json_schema", "json_schema": _NAMED_SCHEMA}},
    "stop": {"stop": _STOPS},
    "penalties": _PENALTIES,
    "logprobs": {"logprobs": 2},
    # vLLM refuses several choices at temperature 0. The best token alone is greedy too.
    "choices": {"n": 2, "temperature": 1, "top_k": 1},
}
_FEATURES: dict[str, _Features] = {
    COMPLETIONS: _COMPLETION_FEATURES,
    CHAT: _COMPLETION_FEATURES | {"logprobs": {"logprobs": True, "top_logprobs": 2}},
    MESSAGES: {
        "plain": {},
        "schema": {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
        "stop": {"stop_sequences": _STOPS},
    },
    RESPONSES: {
        "plain": {},
        "schema": {"text": {"format": {"type": "json_schema", **_NAMED_SCHEMA}}},
        "penalties": _PENALTIES,
    },
}
_GENERATE_FEATURES: _Features = {"plain": {}, "logprobs": {}, "penalties": _PENALTIES}
_PROMPT_FIELDS = {COMPLETIONS: "prompt", CHAT: "messages", MESSAGES: "messages", RESPONSES: "input"}
# Logprobs show a wrong cache most surely.
_CONVERSATIONS = (
    (CHAT, "logprobs", True),
    (COMPLETIONS, "logprobs", True),
    (MESSAGES, "plain", True),
    (CHAT, "logprobs", False),
    (RESPONSES, "plain", True),
    (CHAT, "logprobs", True),
    (COMPLETIONS, "plain", True),
    (CHAT, "plain", False),
)


@dataclass(frozen=True, eq=False)
class Case:
    """One request of the workload. It is sent many times, and must always get one answer."""

    feature: str
    path: str
    body: dict[str, Any]
    later_turns: tuple[str, ...] = ()  # What the user says next, if this is a conversation.
    previous: "Case | None" = None  # The turn before it.

    @property
    def streamed(self) -> bool:
        return bool(self.body["stream"])

    @property
    def is_agent(self) -> bool:
        return self.feature == "agent"

    @property
    def prompt(self) -> Any:
        return self.body[_PROMPT_FIELDS[self.path]]

    def next_turn(self, answer: str) -> "Case":
        said, *later = self.later_turns
        history: object
        if self.path == COMPLETIONS:
            history = f"{self.prompt}{answer}\n{said} Then"
        else:
            added = {"role": "assistant", "content": answer}, {"role": "user", "content": said}
            history = [*self.prompt, *added]
        body = self.body | {_PROMPT_FIELDS[self.path]: history}
        return Case(self.feature, self.path, body, tuple(later), self)


def make_cases(seed: int, requests: int) -> list[Case]:
    """Of a conversation only the first turn, since the others have the answers in them."""
    rng = random.Random(f"requests {seed}")
    kinds = [(path, feature) for path, features in _FEATURES.items() for feature in features]
    shapes = [(*kind, streamed) for kind in kinds for streamed in (True, False)]
    cases = [_case(rng, *shape) for shape in rng.sample(shapes, len(shapes))]
    cases += [_batch(rng, *one) for one in itertools.product((COMPLETIONS, CHAT), (False, True))]
    conversations = min(requests // _REQUESTS_PER_CONVERSATION, MAX_CONVERSATIONS)
    system = _story(rng, _SYSTEM_SENTENCES)
    return cases[:requests] + [_conversation(rng, at, system) for at in range(conversations)]


def make_generate_cases(seed: int) -> list[Case]:
    rng, cases = random.Random(f"generate {seed}"), []
    for feature, streamed in itertools.product(_GENERATE_FEATURES, (True, False)):
        sampling = {"temperature": 0, "max_new_tokens": rng.choice(_MAX_TOKENS)}
        body = {
            "text": f"{_story(rng, _SENTENCES)} Then",
            "sampling_params": sampling | _GENERATE_FEATURES[feature],
            "return_logprob": feature == "logprobs",
            "stream": streamed,
        }
        cases.append(Case(feature, GENERATE, body))
    return cases


def unstreamed(case: Case) -> Case:
    return replace(case, body=case.body | {"stream": False})


def make_agents(seed: int, shapes: Sequence[tuple[str, bool]] = AGENTS) -> list[Case]:
    """The conversations of a rolling restart, whose answers last long enough to be moved."""
    rng = random.Random(f"agents {seed}")
    return [_agent(rng, *shape) for shape in shapes]


def shuffled_forever(seed: int, cases: Sequence[Case]) -> Iterator[Case]:
    rng = random.Random(f"order {seed}")
    while True:
        yield from rng.sample(cases, len(cases))


def _case(
    rng: random.Random, path: str, feature: str, streamed: bool, sentences: range = _SENTENCES
) -> Case:
    story = _story(rng, sentences)
    text = f"{story} Then" if path == COMPLETIONS else f"{story}\n\n{rng.choice(_TASKS)}"
    body = _body(path, text, rng.choice(_MAX_TOKENS), streamed)
    return Case(feature, path, body | _FEATURES[path][feature])


def _body(path: str, text: str, max_tokens: int, streamed: bool) -> dict[str, Any]:
    body: dict[str, Any] = {
        _PROMPT_FIELDS[path]: text if path == COMPLETIONS else [{"role": "user", "content": text}],
        "max_output_tokens" if path == RESPONSES else "max_tokens": max_tokens,
        "temperature": 0,
        "stream": streamed,
    }
    if streamed and path in (COMPLETIONS, CHAT):
        body["stream_options"] = {"include_usage": True}
    return body


def _batch(rng: random.Random, path: str, streamed: bool) -> Case:
    """Many sequences in one handoff. A chat has only one prompt, so it gets many choices."""
    case = _case(rng, path, "choices" if path == CHAT else "plain", streamed, _BATCH_SENTENCES)
    prompts = [f"{_story(rng, _BATCH_SENTENCES)} Then" for _ in range(_BATCH_SIZE)]
    many = {"n": _BATCH_SIZE} if path == CHAT else {"prompt": prompts}
    return Case("batch", path, case.body | many | {"max_tokens": _MAX_TOKENS.start})


def _conversation(rng: random.Random, number: int, system: str) -> Case:
    first, *later = (range(count, count + 1) for count in _TURNS[number % len(_TURNS)])
    case = _case(rng, *_CONVERSATIONS[number], sentences=first)
    if case.path == COMPLETIONS:
        case.body["prompt"] = f"{system}\n{case.prompt}"
    elif case.path == MESSAGES:
        case.body["system"] = system
    else:
        case.prompt.insert(0, {"role": "system", "content": system})
    return Case("conversation", case.path, case.body, tuple(_story(rng, one) for one in later))


def _agent(rng: random.Random, path: str, streamed: bool) -> Case:
    """It has no long system prompt, so that two of them fit into a small cache."""
    first, *later = (f"{_sentence(rng)} {_AGENT_TASK}" for _ in range(_AGENT_TURNS))
    body = _body(path, first, _AGENT_MAX_TOKENS, streamed)
    if path != MESSAGES:  # It has no such field.
        body["ignore_eos"] = True
    return Case("agent", path, body, tuple(later))


def _story(rng: random.Random, sentences: range) -> str:
    return " ".join(_sentence(rng) for _ in range(rng.choice(sentences)))


def _sentence(rng: random.Random) -> str:
    who, did, what, where = map(rng.choice, (_WHO, _DID, _WHAT, _WHERE))
    return f"{who} {did} {rng.randrange(2, 100)} {what} {where}."
