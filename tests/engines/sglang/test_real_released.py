"""SGLang engines with the released kvferry and with today's hand off to each other."""

import contextlib

import pytest

from tests.engines.sglang.pair import Pair, body
from tests.released.test_mixed_peers import released  # noqa: F401
from tests.support.models import random_prompt
from tests.support.sglang import SGLangEngines, SGLangZygote

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def released_zygote(released, private_home, tmp_path_factory):  # noqa: F811
    class ReleasedZygote(SGLangZygote):
        env = SGLangZygote.env | {"PYTHONPATH": str(released)}

    with contextlib.closing(ReleasedZygote(tmp_path_factory.mktemp("zygote"))) as zygote:
        yield zygote


@pytest.fixture
def released_engines(released_zygote, tmp_path):
    with contextlib.closing(SGLangEngines(released_zygote, tmp_path)) as engines:
        yield engines


@pytest.mark.parametrize(("kind", "page_size"), [("llama", 16), ("swa", 1)])
def test_both_ways(own_sglang_engines, released_engines, models, kind, page_size):
    """With larger pages, SGLang's plain torch attention misreads a decode engine's window."""
    model = models.llama() if kind == "llama" else models.seeded(kind)
    flags = "--chunked-prefill-size", 128, "--page-size", page_size
    plain = own_sglang_engines.start(model, None, *flags)
    new, old = (
        [engines.start(model, role, *flags) for role in ("prefill", "decode")]
        for engines in (own_sglang_engines, released_engines)
    )
    for prefill, decode in ((new[0], old[1]), (old[0], new[1])):
        pair = Pair(plain, prefill, decode)
        for length in (5, 300):
            pair.check(body(random_prompt(length)))
    quarantine = [
        "kvferry_quarantined_blocks" in one.get("/metrics").text for one in (new[1], old[1])
    ]
    assert quarantine == [True, False], "only today's code has this metric"
