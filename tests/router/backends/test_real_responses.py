"""Conversations by `previous_response_id` on real engines, beside one plain engine's."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import msgspec
import openai
import pytest

from kvferry.protocol import responses as wire
from tests.launch.command import Command
from tests.router.asking import TEXT, asking, cached_tokens, prompt_tokens
from tests.router.real_fleet import SECRET, Clients, drain, router_before
from tests.router.replies import comparable, differences
from tests.router.request.interrupted import cutting
from tests.router.request.journal.test_real_engines import EARLY, drained, generated
from tests.router.test_differential import RESPONSES_TOOLS
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

BLOCK = 128
PROOF = {wire.PROOF_HEADER: wire.proof(SECRET["KVFERRY_SECRET"].encode())}
CALL = {"tool_choice": "required"}


class Conversation:
    """One conversation, held through routers and with the plain engine."""

    def __init__(self, fleet, salt):
        self._fleet, self._salt = fleet, salt
        self.ours, self.theirs = [], []  # The responses so far.

    def next_turn(self, earlier, **fields):
        """It answers the last response's tool calls, and adds more than a block of text."""
        items = [{"role": "user", "content": f"Turn {len(earlier)}. {TEXT}"}]
        if earlier:
            fields["previous_response_id"] = earlier[-1].id
            calls = [one for one in earlier[-1].output if one.type == "function_call"]
            result = {"type": "function_call_output", "output": "Sailed."}
            items[:0] = [result | {"call_id": one.call_id} for one in calls]
        limit = {} if "tool_choice" in fields else {"max_output_tokens": 8}
        fields = RESPONSES_TOOLS | limit | fields
        return asking("responses", input=items, cache_salt=self._salt, **fields)

    def ask(self, clients, ignores_cache=False, **fields):
        return self.check(self.next_turn(self.ours, **fields)(clients), ignores_cache, **fields)

    def check(self, reply, ignores_cache=False, **fields):
        """The reply must be the plain engine's to the same turn."""
        compared = []
        right = self.next_turn(self.theirs, **fields)(self._fleet.direct)
        for one, responses in ((reply, self.ours), (right, self.theirs)):
            events = list(one) if fields.get("stream") else None
            responses.append(events[-1].response if events else one)
            compared.append(comparable(iter(events) if events else one))
        found = differences(*compared)
        found = [one for one in found if not (ignores_cache and "input_tokens_details" in one)]
        assert not found, "\n".join(["the router != one engine", *found])
        return compared[0]

    def check_stored(self, clients):
        for response in self.ours:
            assert same_answer(clients.openai.responses.retrieve(response.id), response)


def same_answer(stored, seen):
    """With its ids. What an engine has stored lacks the prefill engine's part of the usage."""
    fields = [one.to_dict(warnings=False) | {"usage": None} for one in (stored, seen)]
    assert not list(differences(*fields))
    return True


def call(engine, message, headers=PROOF):
    return engine.post(message.path, msgspec.to_builtins(message), headers=headers)


def stored_ids(engine):
    return call(engine, wire.ListResponses()).json()["ids"]


@contextmanager
def routed(fleet, decode, folder, *flags):
    with ExitStack() as stack:
        router = stack.enter_context(router_before(fleet.prefill.url, decode.url, folder, *flags))
        yield Clients(router.url, stack)


def ready_engines(clients):
    return sum(one["state"] == "ready" for one in clients.http.get("/status").json()["engines"])


def run_drain(clients, engine, folder, *flags):
    folder.mkdir()
    words = ["drain", engine.url, "--url", clients.url, "--linger", "0", *flags]
    with Command(words, folder, env=SECRET) as run:
        assert run.wait_exit() == 0, run.output
        return run.output


@pytest.fixture(scope="module")
def cut(fleet, tmp_path_factory):
    with cutting(fleet, [fleet.decode], tmp_path_factory.mktemp("cut")) as cut:
        yield cut


@pytest.mark.slow
def test_each_turn_is_handed_off_and_the_prefill_engine_stores_nothing(fleet):
    talk, before = Conversation(fleet, "handed off"), stored_ids(fleet.prefill)
    for fields in (CALL, {"stream": True}, CALL | {"stream": True}, {}):
        pulled = fleet.pulled_tokens
        reply = talk.ask(fleet.routed, **fields)
        assert fleet.pulled_tokens - pulled == prompt_tokens(reply) - 1 - cached_tokens(reply)
        assert (cached_tokens(reply) >= BLOCK) == (len(talk.ours) > 1)
    assert talk.ours[2].output[0].type == "function_call"
    talk.check_stored(fleet.routed)
    assert stored_ids(fleet.prefill) == before


@pytest.mark.slow
def test_only_a_router_can_read_or_lend_a_response(fleet):
    first = asking("responses", input="Where to?")(fleet.routed)
    export = wire.ExportResponses([first.id])
    for headers in ({}, {wire.PROOF_HEADER: wire.proof(b"another secret")}):
        assert call(fleet.decode, export, headers).status_code == 401
    assert fleet.routed.http.post(export.path, json={}, headers=PROOF).status_code == 404
    assert "`ids`" in fleet.decode.post(export.path, {}, headers=PROOF).text

    (stored,) = call(fleet.decode, export).json()["responses"]
    body = {"model": "tiny", "input": "And?", "previous_response_id": first.id, "store": False}

    def lend(lent, headers, length=None):
        data = msgspec.json.encode(lent)
        headers = headers | {wire.LENT_HEADER: length or str(len(data))}
        return httpx.post(
            f"{fleet.prefill.url}/v1/responses",
            content=data + msgspec.json.encode(body | {"max_output_tokens": 1}),
            headers=headers | {"content-type": "application/json"},
            timeout=60,
        )

    assert lend(stored, PROOF).status_code == 200
    assert fleet.prefill.get(f"/v1/responses/{first.id}").status_code == 404
    assert "without proof" in lend(stored, {}).text
    assert "its length" in lend(stored, PROOF, str(1 << 40)).text
    assert "cannot be read" in lend(stored | {"response": {}}, PROOF).text


@pytest.mark.slow
def test_a_new_router_finds_the_conversation_and_its_cache(fleet, tmp_path):
    """The decode engine computes the second turn alone, so the prefill engine must fetch it."""
    talk, fetched = Conversation(fleet, "fetched"), "kvferry_fetched_bytes_total"
    talk.ask(fleet.routed)
    with routed(fleet, fleet.decode, tmp_path / "first", "--min-handoff-tokens", "9999") as clients:
        talk.ask(clients, **CALL)
    before = fleet.prefill.metric(fetched)
    with routed(fleet, fleet.decode, tmp_path / "second", "--no-local-prefill") as clients:
        reply = talk.ask(clients)
    assert cached_tokens(reply) > talk.ours[1].usage.input_tokens - BLOCK
    assert fleet.prefill.metric(fetched) > before


@pytest.mark.slow
def test_a_turn_that_is_cut_goes_on_and_is_stored_as_the_client_saw_it(cut):
    talk, resumes, fields = (
        Conversation(cut.fleet, "cut"),
        cut.total("resumes"),
        CALL | {"stream": True},
    )
    talk.ask(cut.clients)
    talk.check(cut.ask(talk.next_turn(talk.ours, **fields), EARLY["responses"]), **fields)
    assert cut.total("resumes") == resumes + 1
    talk.check_stored(cut.clients)
    talk.ask(cut.clients)


@pytest.mark.slow
def test_a_turn_that_is_moved_leaves_only_the_response_that_the_client_saw(cut):
    """The source has long finished its own sample, behind a proxy that holds it back."""
    fleet, cuts, moves = cut.fleet, cut.cuts, cut.total("moves")
    talk = Conversation(fleet, "moved")
    talk.ask(cut.clients)
    ask = talk.next_turn(talk.ours, stream=True, temperature=2, max_output_tokens=24)
    while cuts.reached.acquire(blocking=False):
        pass
    cuts.stalls, known = True, len(stored_ids(fleet.decode))
    cuts.may_close.clear()
    try:
        with ThreadPoolExecutor(1) as pool:
            events = pool.submit(cut.ask, ask, EARLY["responses"])
            assert cuts.reached.acquire(timeout=60)
            wait_until(lambda: len(stored_ids(fleet.decode)) > known, "the source's own response")
            with drained(cut):
                cuts.may_close.set()
                seen = events.result()[-1].response
    finally:
        cuts.stalls = False
    assert cut.total("moves") == moves + 1
    assert seen.usage.input_tokens > talk.ours[0].usage.total_tokens
    assert fleet.decode.get(f"/v1/responses/{seen.id}").status_code == 404
    assert same_answer(cut.clients.openai.responses.retrieve(seen.id), seen)
    after = talk.next_turn([seen])(cut.clients)
    assert after.usage.input_tokens > seen.usage.input_tokens + BLOCK


@pytest.mark.long
def test_a_conversation_outlives_a_drained_engine(fleet, tmp_path):
    talk, long = Conversation(fleet, "drained"), {"max_output_tokens": 200}
    with (
        fleet.start_another() as doomed,
        routed(fleet, doomed.wait_ready(), tmp_path) as clients,
        ThreadPoolExecutor(1) as pool,
    ):
        talk.ask(clients, **CALL)
        began = generated(doomed)
        running = pool.submit(talk.ask, clients, **long)
        wait_until(lambda: generated(doomed) > began, "the second turn")
        body = {"url": doomed.url, "draining": True, "move": False}
        clients.http.post(
            "/control/engine", json=body, headers={"x-api-key": SECRET["KVFERRY_SECRET"]}
        )
        assert len(stored_ids(doomed)) == 1, "it was to finish during the drain"
        said = run_drain(clients, doomed, tmp_path / "drain", "--no-move")
        doomed.kill()
        running.result()
        assert said.strip() == "The engine is drained and can be stopped."
        talk.check_stored(clients)
    talk.ask(fleet.routed, ignores_cache=True, **CALL)
    talk.ask(fleet.routed, ignores_cache=True)


@pytest.mark.long
def test_a_conversation_outlives_an_idle_engine_that_gets_sigterm(fleet, tmp_path):
    talk = Conversation(fleet, "terminated")
    with (
        fleet.start_another("--shutdown-timeout", "100") as doomed,
        routed(fleet, doomed.wait_ready(), tmp_path) as clients,
    ):
        talk.ask(clients)
        os.kill(doomed.pid, signal.SIGTERM)
        wait_until(lambda: not doomed.alive, "the engine to stop", 30)
        talk.check_stored(clients)
        talk.ask(clients, ignores_cache=True)


@pytest.mark.long
def test_turns_stay_with_their_cache_and_outlive_its_engine(fleet, tmp_path):
    talk, fields = Conversation(fleet, "killed"), {"stream": True}
    with fleet.start_another() as doomed:
        with routed(fleet, doomed.wait_ready(), tmp_path / "first") as clients:
            for _ in range(3):
                talk.ask(clients)
        for turn in range(2):  # A new router would else begin with its first decode engine.
            with routed(fleet, fleet.decode, tmp_path / str(turn), "--decode", doomed.url) as new:
                wait_until(lambda: ready_engines(new) == 3, "all engines")
                assert cached_tokens(talk.ask(new)) >= BLOCK
                assert talk.ours[-1].id in stored_ids(doomed)
                assert new.http.get("/status").json()["handoffs"] == 0
        with cutting(fleet, [doomed], tmp_path / "cut") as cut, ThreadPoolExecutor(1) as pool:
            cut.cuts.may_close.clear()
            events = pool.submit(cut.ask, talk.next_turn(talk.ours, **fields), EARLY["responses"])
            assert cut.cuts.reached.acquire(timeout=60)
            doomed.kill()
            cut.cuts.may_close.set()
            talk.check(events.result(), ignores_cache=True, **fields)
            talk.ask(cut.clients, ignores_cache=True)


@pytest.mark.long
def test_drain_says_what_will_be_lost(fleet, tmp_path):
    with (
        fleet.start_another("--shutdown-timeout", "100") as doomed,
        routed(fleet, doomed.wait_ready(), tmp_path) as clients,
    ):
        events = list(asking("responses", background=True, stream=True)(clients))
        said = run_drain(clients, doomed, tmp_path / "first")
        assert "streamed background responses (1) were copied without their events" in said
        assert events[-1].response.id in stored_ids(fleet.prefill)
        drain(clients.url, doomed, False)
        kept = asking("responses")(clients)
        try:
            drain(clients.url, fleet.prefill)
            said = run_drain(clients, doomed, tmp_path / "second")
            assert ") could not be copied, because no other engine of its model" in said
            os.kill(doomed.pid, signal.SIGTERM)  # With nowhere to copy to, it does not wait.
            wait_until(lambda: not doomed.alive, "the engine to stop", 30)
        finally:
            drain(clients.url, fleet.prefill, False)
        with pytest.raises(openai.NotFoundError):
            clients.openai.responses.retrieve(kept.id)
