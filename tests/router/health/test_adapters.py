"""Orders for LoRA adapters, behind several routers, and engines that fail to carry them out."""

import asyncio
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
from aiohttp import web

from kvferry.protocol import adapters, frames, journal
from kvferry.protocol.adapters import AdapterTable, version_in, versioned_path
from kvferry.protocol.messages import MAX_ADAPTER_ORDERS, AdapterOrder, StatusRequest
from kvferry.router import Engine, admin
from kvferry.router.backends.sglang.models import listed_name
from kvferry.router.health.monitor import EngineMonitor
from kvferry.router.health.probing import ProbeSchedule
from kvferry.router.workers.messages import EngineFacts
from kvferry.router.workers.mirror import Mirror, _facts
from tests.cli.running import run
from tests.router.health.cores import KEY, CoreRig
from tests.router.health.test_orders import start_peer
from tests.router.request.journal.test_moves import JournalStub, counted, failed_moves, text_of
from tests.router.scripts import chat_events
from tests.router.stubs import CHAT, Stub, answer, drop, stream, until


class AdapterStub(JournalStub):
    def __init__(self, host):
        super().__init__(host)
        self.adapters, self.refusal, self.loading = {}, None, False
        self.info, self.lists_models = answer(200, {}), True
        self.may_load = asyncio.Event()
        self.may_load.set()

    async def _list_models(self, _):
        if not self.lists_models:
            return web.json_response({}, status=500)
        cards = [{"id": name, "parent": "stub", "root": at} for name, at in self.adapters.items()]
        return web.json_response({"data": [{"id": one} for one in self.models] + cards})

    def adapter_version(self, model):
        return version_in(self.adapters.get(model, ""))

    async def behave(self, request):
        if request.path != adapters.PATH:
            return await super().behave(request)
        order, self.loading = msgspec.json.decode(await request.read(), type=AdapterOrder), True
        await self.may_load.wait()
        if self.refusal:
            return web.json_response({"error": {"message": self.refusal}}, status=400)
        self.adapters.pop(order.name, None)
        self.adapters |= {order.name: versioned_path(order)} if order.path else {}
        return web.json_response({})


class AdapterRig(CoreRig):
    def new_stub(self, host):
        return AdapterStub(host)

    async def lora(self, *words, url=None):
        return await asyncio.to_thread(run, "lora", *words, "--url", url or self.url)

    async def describe_all(self, **info):
        for stub in self.prefills + self.decodes:
            stub.info = answer(200, info)
        for engine in self.pool.engines:
            engine.mark_down("")  # So that it is asked again.
        await until(lambda: len(self.pool.ready()) == 3)

    def having(self, name):
        return {engine.url for engine in self.pool.engines if name in engine.models}


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", KEY.decode())
    async with AdapterRig() as rig:
        await rig.start(decode=2)
        await rig.heard_core(rig.decode)
        yield rig


async def test_an_engine_that_joins_is_ready_only_once_it_has_the_adapter(rig):
    said = "a is loaded from /x on 3 of 3 engines of stub.\n"
    assert await rig.lora("load", "a", "/x/") == await rig.lora("list") == (0, said)
    late = await rig.add_stub()
    late.may_load.clear()
    rig.pool.sync("test", {late.url: "decode"})
    await until(lambda: late.loading)
    assert len(rig.pool.ready()) == 3
    assert f"{late.url} follows once it is ready" in (await rig.lora("list"))[1]
    late.may_load.set()
    await until(lambda: len(rig.pool.ready("a")) == 4)
    assert late.adapters == rig.decode.adapters


async def test_a_new_router_learns_the_orders_and_its_own_reach_the_first(rig):
    await rig.lora("load", "a", "/x")
    peer = await start_peer(rig)  # It knows only one engine.
    assert "a is loaded from /x" in (await rig.lora("list", url=peer.url))[1]
    assert (await rig.lora("load", "a", "/y", url=peer.url))[0] == 0
    await until(lambda: rig.prefill.adapters == rig.decode.adapters)
    assert rig.prefill.adapters["a"].startswith("/y/")
    assert (await rig.lora("unload", "a", url=peer.url))[0] == 0
    await until(lambda: not rig.having("a"))


async def test_an_engine_that_restarts_gets_the_adapter_and_the_table_again(rig):
    await rig.lora("load", "a", "/x")
    await rig.decode.stop()
    await until(lambda: len(rig.pool.ready()) == 2)
    rig.decode.adapters.clear()
    core = rig.add_core(rig.decode)
    await rig.decode.restart()
    await until(lambda: len(rig.pool.ready()) == 3)
    assert rig.decode.adapters == rig.prefill.adapters
    await core.probes(3)
    assert "a is loaded" in (await rig.lora("list", url=(await start_peer(rig)).url))[1]


async def test_an_engine_that_keeps_old_weights_gets_no_requests_for_them(rig, monkeypatch):
    monkeypatch.setattr("kvferry.router.health.adapters.FIRST_RETRY_S", 0.01)
    await rig.lora("load", "a", "/x")
    rig.decode.refusal = "no such \x1b[2Jdirectory"
    code, output = await rig.lora("load", "a", "/y")
    assert code == 1 and "on 2 of 3 engines" in output
    assert rf"{rig.decode.url} has failed: no such \x1b[2Jdirectory" in output
    assert rig.having("a") == {rig.prefill.url, rig.decodes[1].url} and len(rig.pool.ready()) == 3
    assert "cannot load adapter 'a'" in await rig.faults()
    rig.decode.refusal = None
    await until(lambda: len(rig.having("a")) == 3)
    assert rig.decode.adapters == rig.prefill.adapters


@pytest.mark.parametrize("resolves", [True, False])
async def test_old_weights_are_withheld_even_if_no_engine_has_the_new(rig, resolves):
    await rig.describe_all(resolves_adapters=resolves)
    await rig.lora("load", "a", "/x")
    for stub in rig.decodes:
        stub.refusal = "no such directory"
    await rig.lora("load", "a", "/y")
    assert [engine.url for engine in rig.pool.ready("a")] == [rig.prefill.url]
    assert listed_name(rig.pool, "stub:a") == "a"  # As SGLang's clients name it.
    await rig.prefill.stop()
    rig.engine.models = []
    assert (await rig.ask(model="a"))[0] == 503
    assert (await rig.ask(model="stub"))[0] == 200


async def test_a_load_that_hangs_stops_neither_probes_nor_the_other_models(rig, monkeypatch):
    await rig.lora("load", "a", "/x")
    late, probes = await rig.add_stub(), []
    late.may_load.clear()
    late.health = lambda request: probes.append(late.loading) or answer(200, {})(request)
    rig.pool.sync("test", {late.url: "decode"})
    await until(lambda: sum(probes) > 3)
    assert len(rig.pool.ready()) == 3
    monkeypatch.setattr("kvferry.router.health.monitor.LOAD_TIMEOUT_S", 0)
    await until(lambda: len(rig.pool.ready()) == 4)
    assert len(rig.pool.ready("a")) == 3
    late.may_load.set()
    await until(lambda: len(rig.pool.ready("a")) == 4)


async def test_a_trial_that_ends_after_the_router_gave_up_is_not_served(rig, monkeypatch):
    monkeypatch.setattr("kvferry.router.health.adapters.ORDER_DELAY_S", 3600)
    await rig.lora("load", "a", "/x")

    async def load_and_drop(request):
        await rig.prefill.behave(request)
        await drop(request)

    rig.prefill.script.append(load_and_drop)
    code, output = await rig.lora("load", "a", "/y")
    assert code == 1 and "may still load it" in output
    await until(lambda: rig.having("a") == {stub.url for stub in rig.decodes})
    assert "a load that never completed" in (await rig.lora("list"))[1]
    assert (await rig.lora("load", "a", "/x"))[0] == 0 and len(rig.pool.ready("a")) == 3


async def test_weights_that_are_ahead_are_served_while_their_order_may_be_on_its_way(
    rig, monkeypatch
):
    await rig.lora("load", "a", "/x")
    replace_through_another_router(rig)
    await until(lambda: all(one.info.adapter_versions["a"] == 2**50 for one in rig.pool.engines))
    assert (await rig.ask(model="a"))[0] == 200
    monkeypatch.setattr("kvferry.router.health.adapters.ORDER_DELAY_S", 0)
    await until(lambda: not rig.having("a"))
    assert (await rig.ask(model="a"))[0] == 503


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("is_replaced", [True, False])
async def test_an_answer_is_resumed_only_with_the_weights_that_began_it(rig, streams, is_replaced):
    await rig.describe_all(journal=journal.VERSION)
    await rig.lora("load", "a", "/x")
    reached, may_fail = asyncio.Event(), asyncio.Event()

    async def fail_once(request):
        if not reached.is_set():
            reached.set()
            await may_fail.wait()
            await drop(request)

    for stub in rig.decodes:
        stub.faults[3] = fail_once
    asked = asyncio.create_task(rig.ask(model="a", max_tokens=6, stream=streams))
    await reached.wait()
    await rig.lora("load", "a" if is_replaced else "b", "/y")
    may_fail.set()
    body = (await asked)[1]
    assert (b"error" in body) == (streams and is_replaced) == (b"5 " not in body)
    replayed = sum(sum(stub.replayed) for stub in rig.prefills + rig.decodes)
    assert replayed == (0 if is_replaced else 3)


def replace_through_another_router(rig):
    for stub in rig.prefills + rig.decodes:
        stub.adapters["a"] = versioned_path(AdapterOrder(2**50, "stub", "a", "/x"))


@pytest.fixture
async def unaware(rig, monkeypatch):
    """A router with journals, whose probes no longer tell of the adapter `a`."""
    await rig.describe_all(journal=journal.VERSION)
    await rig.lora("load", "a", "/x")
    monkeypatch.setattr(EngineMonitor, "_take_models", lambda *_: None)
    return rig


def after_three_tokens(rig, act):
    async def once(request):
        await rig.lora("list")  # By its end, the router has read the first tokens.
        for stub in rig.decodes:
            stub.faults.pop(3)
        await act(request)

    for stub in rig.decodes:
        stub.faults[3] = once


@pytest.mark.parametrize("streams", [True, False])
async def test_an_answer_is_not_resumed_with_weights_of_which_no_probe_has_told(unaware, streams):
    async def replace_and_fail(request):
        replace_through_another_router(unaware)
        await drop(request)

    after_three_tokens(unaware, replace_and_fail)
    body = (await unaware.ask(model="a", max_tokens=6, stream=streams))[1]
    assert (b"error" in body) == streams == (b"5 " not in body)
    replayed = [count for stub in unaware.prefills + unaware.decodes for count in stub.replayed]
    assert replayed == [0] * (1 if streams else 2)


async def test_an_answer_that_began_with_such_weights_is_resumed(unaware):
    replace_through_another_router(unaware)
    after_three_tokens(unaware, drop)
    assert text_of(await unaware.ask(model="a", max_tokens=6, stream=True)) == counted(range(6))


@pytest.mark.parametrize("lagging", [0, 1])
async def test_engines_that_lag_behind_a_replacement_use_up_no_attempts(unaware, lagging):
    async def fail_where_one_other_lags(request):
        others = [one for one in unaware.decodes + unaware.prefills if not one.active]
        others[lagging].adapters = old
        await drop(request)

    old = dict(unaware.decode.adapters)
    replace_through_another_router(unaware)
    after_three_tokens(unaware, fail_where_one_other_lags)
    unaware.router._fleet.settings = replace(unaware.router._fleet.settings, max_attempts=1)
    assert text_of(await unaware.ask(model="a", max_tokens=6, stream=True)) == counted(range(6))


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("is_replaced_first", [True, False])
async def test_a_replacement_during_a_drain_costs_no_answer(unaware, streams, is_replaced_first):
    """It stays on its engine, or has moved and keeps the weights that it got there."""
    rig, may_go_on = unaware, asyncio.Event()

    async def replace_now(_):
        replace_through_another_router(rig)

    async def drain(_):
        (source,) = (one for one in rig.decodes if one.active)
        source.pauses_at[4] = may_go_on
        next(one for one in rig.pool.engines if one.url == source.url).draining = True
        if is_replaced_first:
            await replace_now(None)
        for stub in rig.prefills + rig.decodes:
            stub.faults["cutover"] = replace_now

    after_three_tokens(rig, drain)
    asked = asyncio.create_task(rig.ask(model="a", max_tokens=6, stream=streams))
    if is_replaced_first:
        await asyncio.wait_for(failed_moves(rig), 10)
        may_go_on.set()
    assert text_of(await asked) == counted(range(6))
    assert (await rig.metrics()).get(("moves_total", "ok"), 0) == (not is_replaced_first)


@pytest.mark.parametrize("change", [None, "replaced", "untold"])
async def test_without_a_journal_the_router_asks_for_the_weights(rig, monkeypatch, change):
    monkeypatch.setattr("kvferry.router.request.retry.NOTICE_S", 0)
    await rig.lora("load", "a", "/x")
    monkeypatch.setattr(EngineMonitor, "_take_models", lambda *_: None)
    events = chat_events([[(at, "content", letter) for at, letter in enumerate("ferry")]])

    async def begin_and_fail(request):
        for stub in rig.prefills + rig.decodes:
            stub.behave = partial(answering, stream(*events), stub)
        await stream(*events[:3], change_and_drop)(request)

    async def change_and_drop(request):
        await until(lambda: rig.router._telemetry.scaling._histograms["ttft"])
        if change == "replaced":
            replace_through_another_router(rig)
        for stub in rig.prefills + rig.decodes:
            stub.lists_models = change != "untold"
        await drop(request)

    async def answering(act, stub, request):
        is_prefill = not (await request.json()).get("stream")
        return await (Stub.behave(stub, request) if is_prefill else act(request))

    for stub in rig.decodes:
        stub.behave = begin_and_fail
    body = (await rig.ask(CHAT, model="a", stream=True))[1]
    assert (b"stream_cut" in body) == bool(change) == (b'"y"' not in body)


async def test_no_request_waits_for_an_adapter_that_is_being_unloaded(rig):
    await rig.lora("load", "a", "/x")
    rig.decode.may_load.clear()
    rig.decode.loading = False
    unloading = asyncio.create_task(rig.lora("unload", "a"))
    await until(lambda: rig.decode.loading)
    (engine,) = (one for one in rig.pool.engines if one.url == rig.decode.url)
    assert "a" in engine.models and "a" not in engine.info.adapter_versions
    rig.decode.may_load.set()
    assert (await unloading)[0] == 0


async def test_a_router_lists_an_order_that_its_probes_have_yet_to_bring(rig, monkeypatch):
    monkeypatch.setattr(ProbeSchedule, "core_s", lambda _: 3600)
    peer = await start_peer(rig)
    await rig.lora("load", "a", "/x")
    said = "a is loaded from /x on 1 of 1 engines of stub.\n"
    assert await rig.lora("list", url=peer.url) == (0, said)


async def test_an_order_that_cannot_work_changes_nothing(rig, monkeypatch):
    await rig.lora("load", "a", "/x")
    before = await rig.lora("list")
    rig.prefill.refusal = rig.decode.refusal = "no such directory"
    for words, message in (
        (("load", "a", "/typo"), "Nothing has changed, because prefill engine"),
        (("load", "stub", "/x"), "the name of a base model"),
        (("load", "a\n", "/x"), "printable"),
        (("load", "b", "/" + "x" * 2000), "too long"),
        (("load", "b", "/x", "--model", "other"), "as one of: stub."),
        (("unload", "b"), "No engine has an adapter of this name"),
    ):
        code, output = await rig.lora(*words)
        assert code == 1 and message in output
    assert await rig.lora("list") == before and len(rig.having("a")) == 3
    async with rig.http.post(admin.ADAPTERS_PATH, json={}) as response:
        assert response.status == 401


async def test_only_the_engines_of_its_base_model_get_an_adapter(rig):
    other = rig.decodes[1]
    other.models = ["other", "alias"]
    await until(lambda: rig.having("alias"))
    assert "as one of: other, stub." in (await rig.lora("load", "a", "/x"))[1]
    assert (await rig.lora("load", "a", "/x", "--model", "alias"))[0] == 0
    assert rig.having("a") == {other.url}
    assert (await rig.lora("unload", "alias", "--model", "other"))[0] == 1
    assert "already serve" in (await rig.lora("load", "alias", "/x", "--model", "stub"))[1]


def test_tables_end_up_equal_and_fit_in_a_frame():
    rng = random.Random(0)
    path = "/" + "p" * (adapters.MAX_ORDER_BYTES - 30)
    orders = [AdapterOrder(at, "m", f"n{at % 700}", path * (at % 7 < 2)) for at in range(2100)]
    tables = AdapterTable(), AdapterTable()
    for table in tables:
        for _ in range(3):
            table.merge(rng.sample(orders, 500))
    tables[0].merge(orders)
    for _ in range(2):
        tables[1].merge(tables[0])
        tables[0].merge(tables[1])
    assert tables[0].digest == tables[1].digest and len(list(tables[0])) == MAX_ADAPTER_ORDERS
    assert {one for one in orders[-700:] if one.path} <= set(tables[1])
    assert tables[0].for_peer(tables[1].digest).orders == ()
    tables[0].merge(AdapterOrder(9000, "m", f"o{at}", path) for at in range(MAX_ADAPTER_ORDERS))
    full = StatusRequest(adapters=tables[0].for_peer(b""))
    assert len(frames.encode(full)) < frames.MAX_FRAME_BYTES - (64 << 10)


def test_a_versioned_path_is_the_same_directory(tmp_path):
    for version in (1, 2, 5, 1_798_000_000_000, 2**53):
        path = versioned_path(AdapterOrder(version, "m", "a", str(tmp_path)))
        assert tmp_path.samefile(path) and version_in(path) == version
    assert version_in("/a.") == version_in("org/name") == version_in("/a/") == 0


def test_workers_know_what_is_withheld_and_which_version_an_engine_has():
    engine = Engine("http://127.0.0.1:9", "decode")
    engine.update(adapter_versions={"a": 5, "b": None}, withheld=frozenset("c"))
    facts = msgspec.msgpack.decode(msgspec.msgpack.encode(_facts(engine)), type=EngineFacts)
    mirror, copy = Mirror(lambda _: None, iter(())), Engine(engine.url, "decode")
    mirror.probers = [SimpleNamespace(kind=engine.info.kind)]
    mirror._take_facts(copy, facts)
    assert copy.info == engine.info
