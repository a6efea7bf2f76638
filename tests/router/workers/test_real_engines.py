"""Two workers before real engines, beside one plain engine that says what is right."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.router.asking import APIS, all_but_the_last, asking
from tests.router.real_fleet import ALWAYS_HAND_OFF, Clients, router_before
from tests.router.request.interrupted import cutting
from tests.router.request.journal import test_real_engines as journal

pytestmark = pytest.mark.long

WORKERS = ("--workers", "2")


@pytest.mark.parametrize("overlap_tokens", [0, 10**6])
def test_every_api_is_handed_off(fleet, tmp_path, overlap_tokens):
    flags = (ALWAYS_HAND_OFF, "--overlap-tokens", overlap_tokens, *WORKERS)
    with ExitStack() as stack:
        router = router_before(fleet.prefill.url, fleet.decode.url, tmp_path, *flags)
        routed = Clients(stack.enter_context(router).url, stack)
        for api in APIS:
            ask = asking(api, stream=True, cache_salt=f"workers {api} {overlap_tokens}")
            replace(fleet, routed=routed).compare(ask, all_but_the_last)
        status = routed.http.get("/status").json()
        assert (status["handoffs"], status["overlaps"]) == (4, 0 if overlap_tokens else 4)


def test_a_stored_response_is_followed_through_another_worker(fleet, tmp_path):
    with ExitStack() as stack:
        router = router_before(fleet.prefill.url, fleet.decode.url, tmp_path, *WORKERS)
        url = stack.enter_context(router).url
        texts = []
        for first, second in ((Clients(url, stack), Clients(url, stack)), (fleet.direct,) * 2):
            id = asking("responses")(first).id
            assert second.openai.responses.retrieve(id).id == id
            follows = asking("responses", input="And then?", previous_response_id=id)(second)
            texts.append((follows.output_text, follows.usage.input_tokens))
        assert texts[0] == texts[1]


def test_a_stream_is_resumed_and_moved(fleet, tmp_path):
    with cutting(fleet, [fleet.decode], tmp_path, *WORKERS) as cut:
        journal.test_a_stream_that_is_cut_goes_on_as_one_engines(cut, "responses required tool")
        journal.test_a_stream_that_is_moved_goes_on_as_one_engines(cut, "messages reasoning")
