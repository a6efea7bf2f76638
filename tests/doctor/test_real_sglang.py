"""The doctor on real SGLang engines. They need `make sglang`."""

import pytest

from tests.cli.running import between, doctor, run
from tests.engines.sglang.conftest import sglang_engines, sglang_zygote  # noqa: F401
from tests.engines.sglang.pair import ADMIN, manage
from tests.router.real_fleet import SECRET, router_before
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long

PULLED = "kvferry_pulled_bytes_total"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET["KVFERRY_SECRET"])


@pytest.fixture(scope="module")
def fleet(sglang_engines, models):  # noqa: F811
    started = [
        sglang_engines.start(models.llama(seed), role, "--served-model-name", "tiny", env=SECRET)
        for seed, role in ((0, "prefill"), (0, "decode"), (1, "decode"))
    ]
    return [engine.wait_ready() for engine in started]


def test_a_healthy_pair_hands_off_through_its_router(fleet, tmp_path):
    prefill, decode, _ = fleet
    with router_before(prefill.url, decode.url, tmp_path) as router:
        before, found = decode.metric(PULLED), doctor("--url", router.url)
    assert not found.troubles
    found.one("ok", "handoff", f"{int(decode.metric(PULLED) - before):,} bytes moved")
    found.one("ok", prefill.url, "SGLang 1.", "serves tiny")
    found.one("ok", "layouts")


def test_without_a_router_it_says_that_no_handoff_was_tested(fleet):
    prefill, decode, _ = fleet
    found = between(prefill, decode)
    assert found.troubles == [found.one("warn", "not tested", "kvferry router")]
    between(decode, prefill).one("fail", "--disaggregation-mode is decode, not prefill")


def test_other_weights_are_named_though_the_request_fails(fleet, tmp_path):
    prefill, _, odd = fleet
    with router_before(prefill.url, odd.url, tmp_path) as router:
        found = doctor("--url", router.url)
    found.one("fail", "layouts", "the identity of the weights is")
    found.one("fail", "failed with error binding", "weights")


def test_a_pair_that_cannot_work_shows_before_any_request(fleet, sglang_engines, models, tmp_path):  # noqa: F811
    _, decode, odd = fleet
    flags = "--served-model-name", "tiny", "--pp-size", 2
    prefill = sglang_engines.start(models.llama(), "prefill", *flags, env=SECRET | ADMIN)
    paged = sglang_engines.start(
        models.llama(), "decode", *flags[:2], "--page-size", 16, env=SECRET
    )
    between(prefill.wait_ready(), decode).one("ok", "layouts")
    between(prefill, odd).one("fail", "layouts", "the identity of the weights is")
    between(prefill, paged.wait_ready()).one(
        "fail", "page_size is '1' on prefill and '16' on decode"
    )
    with router_before(prefill.url, decode.url, tmp_path) as router:
        assert "no handoff" not in run("status", "--url", router.url)[1]
        manage(prefill, "/update_weights_from_disk", {"model_path": str(models.llama(1))})
        wait_until(
            lambda: "weight_version" in run("status", "--url", router.url)[1], "the mismatch"
        )
    assert prefill.metric("kvferry_offers_total") == 0
