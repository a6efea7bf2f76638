"""What a stub streams: vLLM's chat events, fixed by the request's tag and length."""

import functools
import random
import string

from kvferry.protocol import journal

MODEL = "stub"
DONE = b"data: [DONE]\n\n"
FIRST_TEXT = " 000"

_CHUNK = (
    b'data: {"id":"chatcmpl-%032x","object":"chat.completion.chunk","created":1700000000,'
    b'"model":"stub","choices":[{"index":0,"delta":%b,"logprobs":null,"finish_reason":%b'
)
_ROLE_EVENT = _CHUNK + b'}],"prompt_token_ids":%b}\n\n'
_TOKEN_EVENT = _CHUNK + b',"token_ids":%b}]}\n\n'


def _tokens(count):
    """Words of any length, and an emoji, for which Python widens the whole of a string."""
    rng = random.Random(0)
    words = [
        "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 7))) for _ in range(count)
    ]
    texts = [FIRST_TEXT, " \N{FERRY}\N{SHIP}", *(f" {word}" for word in words[2:])]
    return [(text, rng.randrange(150_000)) for text in texts]


_TOKENS = _tokens(4999)
_DELTAS = [b'{"content":"%b"}' % text.encode() for text, _ in _TOKENS]
_IDS = [b"[%d]" % id for _, id in _TOKENS]
_ENTRIES = [
    journal.encode(journal.Entry(0, [journal.Delta(0, text, [id])], 0, 0)) for text, id in _TOKENS
]


@functools.cache
def prompt_ids(tokens):
    return b"[%b]" % b",".join(_IDS[at % len(_IDS)][1:-1] for at in range(tokens))


def role_event(tag, prompt=b"null"):
    return _ROLE_EVENT % (tag, b'{"role":"assistant","content":""}', b"null", prompt)


def token_event(tag, index, tokens, has_ids=False):
    finish, at = b'"length"' if index == tokens - 1 else b"null", index % len(_TOKENS)
    return _TOKEN_EVENT % (tag, _DELTAS[at], finish, _IDS[at] if has_ids else b"null")


def entry(index):
    return _ENTRIES[index % len(_TOKENS)]


def stream(tag, tokens):
    events = [token_event(tag, index, tokens) for index in range(tokens)]
    return b"".join([role_event(tag), *events, DONE])
