"""Adapters that engines load when a request first names them."""

import pytest

from tests.router.stubs import QUICK_PROBES, Rig, answer, until

NOT_FOUND = answer(404, {"error": "no such model"})


class ResolvingRig(Rig):
    def new_stub(self, host):
        stub = super().new_stub(host)
        stub.info = answer(200, {"resolves_adapters": True})
        return stub

    async def list_models(self, stubs, models):
        for stub in stubs:
            stub.models = models
        await until(lambda: sum(one.models == models for one in self.pool.engines) == len(stubs))


@pytest.fixture
async def rig():
    async with ResolvingRig() as rig:
        await rig.start(2, 2, probing=QUICK_PROBES, policy="round-robin", engine_wait_s=0)
        yield rig


async def test_an_adapter_spreads_beyond_its_first_pair_and_outlives_it(rig):
    await rig.list_models([rig.prefill, rig.decode], ["stub", "tuned"])
    for _ in range(2):
        assert (await rig.ask(model="tuned"))[0] == 200
    assert [len(stub.bodies) for stub in rig.prefills + rig.decodes] == [1] * 4
    await rig.prefill.stop(), await rig.decode.stop()
    assert (await rig.ask(model="tuned"))[0] == 200 and len(rig.prefills[1].tickets) == 2


async def test_one_that_the_others_cannot_find_goes_to_those_that_list_it(rig):
    await rig.list_models([rig.prefill, rig.decode], ["stub", "tuned"])
    rig.prefills[1].behave = rig.decodes[1].behave = NOT_FOUND
    for path in ["/v1/completions"] * 3 + ["/tokenize"] * 2:
        assert (await rig.ask(path, model="tuned"))[0] == 200
    assert all("kv_transfer_params" in body for body in rig.decode.bodies[:3])
    assert not any(engine["failures"] for engine in (await rig.get("/status"))[1]["engines"])
    await rig.prefill.stop(), await rig.decode.stop()
    await until(lambda: len(rig.pool.ready()) == 2)
    assert (await rig.ask(model="tuned"))[0] == 503


async def test_a_new_name_is_tried_with_each_base_model(rig):
    await rig.list_models([rig.prefills[1], rig.decodes[1]], ["other"])
    rig.prefill.behave = rig.decode.behave = NOT_FOUND
    for _ in range(2):
        assert (await rig.ask(model="tuned"))[0] == 200
    rig.prefills[1].behave = rig.decodes[1].behave = NOT_FOUND
    assert await rig.ask(model="absent") == (404, b'{"error": "no such model"}')
