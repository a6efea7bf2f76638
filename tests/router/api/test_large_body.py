"""A large body gives what a small one would, wherever the windows' edges fall."""

import base64
import json
import random

import pytest

from kvferry.router.api import body, large_body
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Chat, Completions, Messages
from kvferry.router.api.errors import ApiError

TEXTS = ["a", "é⛴", '"', "\\", "\\\\", '\\"', ",", ":", "{", "}", "[", "]", " ", "\n"]


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(large_body, "_WINDOW_BYTES", 7)
    for module in (large_body, body):
        monkeypatch.setattr(module, "LARGE_BYTES", 100)
    monkeypatch.setattr(body, "_MAX_COPIED_BYTES", 100)


def random_value(rng, depth=0):
    def text():
        return "".join(rng.choices(TEXTS, k=rng.randint(0, 8)))

    count = rng.randint(0, 4)
    match rng.randrange(5 if depth < 3 else 3):
        case 3:
            return [random_value(rng, depth + 1) for _ in range(count)]
        case 4:
            return {text(): random_value(rng, depth + 1) for _ in range(count)}
        case kind:
            return (text(), rng.randrange(99), None)[kind]


def joined(payload):
    return json.loads(payload if isinstance(payload, bytes) else b"".join(payload))


@pytest.mark.parametrize("seed", range(60))
async def test_it_reads_as_json_does(small_windows, seed):
    rng = random.Random(seed)
    fields = {f"{rng.choice(TEXTS)}{at}": random_value(rng) for at in range(rng.randint(0, 5))}
    fields["prompt"] = ["".join(rng.choices(TEXTS, k=60)) for _ in range(rng.randint(2, 9))]
    text = json.dumps(fields, indent=rng.choice([None, 9]), ensure_ascii=rng.random() < 0.5)
    data = f" \n{text}\r\n".encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32-le"]))
    parsed = await Body.parse(bytearray(data), Completions())
    assert isinstance(parsed.encoded({}), list) and joined(parsed.encoded({})) == fields
    assert parsed.prompts == len(fields["prompt"])
    assert joined(parsed.encoded({"prompt": 1, "n": 2})) == fields | {"prompt": 1, "n": 2}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"[%b]", "must be a JSON object"),
        (b'{"a":%b', "not one whole object"),
        (b'{"a":%b]', "not one whole object"),
        (b'{"a":%b}{}', "not one whole object"),
        (b'{"a":%b} x', "not one whole object"),
        (b'{"a":%b,}', "not one whole object"),
        (b'{"a":%b "kv_transfer_params":{}}', "not one whole object"),
        (b'{"a":%b,"b":tru}', "not valid JSON"),
        (b'{"a":%b,"b":"\xff"}', "not valid JSON"),
        (b'{"a":%b,"b":' + b"[" * 128 + b"]" * 128 + b"}", "nested too deeply"),
        (b'{"a":%b' + b',"b":1' * 4096 + b"}", "4096 fields"),
        (b'{"model":%b}', "`model` is over"),
    ],
    ids=range(12),
)
async def test_a_malformed_one_is_refused_with_the_cause(small_windows, text, cause):
    with pytest.raises(ApiError, match=cause):
        await Body.parse(bytearray(text % (b'"%b"' % (b"x" * 200))), Completions())


async def test_a_clients_transfer_params_are_dropped(small_windows):
    data = b'{"a":"%b","kv_transfer_\\u0070arams":{"ticket":"x"}}' % (b"x" * 200)
    assert joined((await Body.parse(bytearray(data), Chat())).encoded({})).keys() == {"a"}


@pytest.mark.parametrize("mebibytes", [1, 8])
@pytest.mark.parametrize(
    ("api", "part"),
    [
        (Chat(), '{"type": "image_url", "image_url": {"url": "data:image/png;base64,%s"}}'),
        (Messages(), '{"source": {"type": "base64", "media_type": "image/png", "data": "%s"}}'),
    ],
)
async def test_an_image_does_not_count_as_text(api, part, mebibytes):
    image = base64.b64encode(random.Random(0).randbytes(mebibytes * 3 << 18)).decode()
    data = f'{{"messages": [{{"content": ["{"word " * 80}", {part % image}]}}]}}'
    tokens = (await Body.parse(bytearray(data.encode()), api)).tokens
    assert tokens == pytest.approx(1024 * mebibytes + 100, rel=0.1)
