"""Seeded requests that are odd but legal, as bytes, and what must be alike in their replies."""

import json

from kvferry.router.api import sse
from tests.router.raw_http import request
from tests.router.replies import comparable
from tests.support.models import random_prompt

TOKENS, GENERATE = "/inference/v1/generate", "/generate"
HALF = "\ud83d"
TEXTS = ["Ahoy", "é ⛴ 😀", "\0 \x7f \u2028", '"\\', "NaN, ", "data: [DONE]\n\n", "\ufeff"]
VALUES = [HALF, f"\\{HALF}\ude00\ude00", float("nan"), -float("inf"), 10**30, -0.0, None, [], {}]
HEADERS = [
    ("Accept", "text/html"),
    ("Accept-Encoding", "gzip, br"),
    ("Authorization", "Bearer " + "k" * 12_000),
    ("Connection", "close"),
    ("Content-Encoding", "identity"),
    ("Cookie", "a=" + "b" * 9000),
    ("Expect", "100-continue"),
    ("If-None-Match", "*"),
    ("Origin", "https://chat.example"),
    ("Range", "bytes=0-1"),
    ("TE", "trailers"),
    ("traceparent", "no trace"),
    ("X-Empty", ""),
    ("x_odd!name", "é\tb"),
    ("X-Request-Id", "a b/c"),
]
TYPES = ["application/json", "Application/JSON", "application/json; charset=latin-1"]
ENCODINGS = ["utf-8"] * 4 + ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "utf-32-le"]
QUERIES = ["", "", "?", "?api-version=2024-02-01", "?a=%FF&a=+&stream=true", "?beta=true"]


def fields_for(rng, path):
    # Shorter than a block, so no engine caches it. A tokenizer refuses half a character.
    text = "".join(rng.choices(TEXTS, k=2)) + HALF * (rng.random() < 0.05)
    messages, limit = [{"role": "user", "content": text}], rng.choice([2, 2.0, "2"])
    stream = rng.choice([True, False, False, 1, 0, "true", "no"])
    greedy = {"temperature": rng.choice([0, -0.0, "0"]), "stream": stream}
    return {"model": "tiny"} | {
        "/v1/completions": greedy | {"prompt": text, "max_tokens": limit},
        "/v1/chat/completions": greedy | {"messages": messages, "max_tokens": limit},
        "/v1/responses": greedy | {"input": text, "max_output_tokens": limit, "store": False},
        "/v1/messages": greedy | {"messages": messages, "max_tokens": limit},
        TOKENS: {
            "token_ids": random_prompt(9, rng.randrange(99)),
            "sampling_params": {"temperature": 0, "max_tokens": limit},
            "stream": stream,
        },
        GENERATE: {
            "text": text,
            "sampling_params": {"temperature": 0, "max_new_tokens": 2},
            "stream": stream,
        },
        "/tokenize": {"prompt": text},
        "/v1/messages/count_tokens": {"messages": messages},
    }[path]


def odd_body(rng, fields):
    pairs = list(fields.items())
    rng.shuffle(pairs)
    if rng.random() < 0.3:  # Of two fields with one name, the last counts.
        pairs.insert(0, (rng.choice(pairs)[0], rng.choice(VALUES)))
    for name in rng.sample(["user", "unknown", "", "é😀", "seed", "stop"], rng.randrange(3)):
        pairs.append((name, rng.choice(VALUES if name not in ("seed", "stop") else [None, {}])))

    def written(value):
        text = json.dumps(value, ensure_ascii=rng.random() < 0.6)
        return rng.choice(["", "", " ", "\r\n\t"]) + text + rng.choice(["", "", " "])

    def escaped(name):
        return written(name).replace("m", "\\u006d" if rng.random() < 0.3 else "m")

    text = "{" + ",".join(f"{escaped(name)}:{written(value)}" for name, value in pairs) + "}\n"
    return text.encode(rng.choice(ENCODINGS), "surrogatepass")


def odd_request(rng, native=TOKENS):
    """`native` is the route that only one kind of engine has."""
    headers, query = rng.sample(HEADERS, rng.randrange(4)), rng.choice(QUERIES)
    paths = ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", native]
    if rng.random() < 0.2:
        method = rng.choice(["GET", "GET", "HEAD", "OPTIONS", "DELETE"])
        path = rng.choice(["/v1/models", "/version", "/v1/responses/a", "/absent", *paths[:2]])
        has_slash = method == "GET" and path not in paths and rng.random() < 0.3
        return request(method, path + "/" * has_slash + query, headers)
    path = rng.choice([*paths, "/tokenize", "/v1/messages/count_tokens"])
    body = odd_body(rng, fields_for(rng, path))
    target = rng.choice([path] * 7 + [f"{path}/", path.replace("e", "%65"), f"http://a{path}"])
    headers.append((rng.choice(["Content-Type", "content-TYPE"]), rng.choice(TYPES)))
    if rng.random() < 0.1:
        return request("POST", target + query, headers, body, version="1.0")
    return request("POST", target + query, headers, body, rng.choice([None, None, 1, 7]))


def outcome(reply):
    """The router words its own errors in its own way."""
    if reply.status == 307:
        return [307, reply.headers["location"].removeprefix("http://a").rstrip("?")]
    if reply.status in (404, 405) or not reply.body:
        return [reply.status]
    if (kind := reply.headers["content-type"]).startswith("text/event-stream"):
        events = [json.loads(one) for one in sse.payloads(reply.body) if one != b"[DONE]"]
        return [reply.status, kind, comparable(iter(events)), reply.body.endswith(sse.DONE)]
    return [reply.status, kind, comparable(reply.json())]
