"""A real prefill and decode engine beside a plain one, and SGLang's own router."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.ports import free_port
from tests.support.sglang import PYTHON
from tests.support.waiting import wait_until

ADMIN = {"SGLANG_ADMIN_API_KEY": "a key for tests"}


def manage(engine, path, content=None):
    """Call one of the routes for which an engine wants its admin key."""
    headers = {"Authorization": f"Bearer {ADMIN['SGLANG_ADMIN_API_KEY']}"}
    reply = engine.post(path, content, headers=headers)
    assert reply.status_code == 200, reply.text


def body(prompt, tokens=8, **sampling):
    params = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
    return {"input_ids": prompt, "sampling_params": params | sampling}


class Pair:
    def __init__(self, plain, prefill, decode):
        self.plain = plain and plain.wait_ready()
        self.prefill, self.decode = prefill.wait_ready(), decode.wait_ready()

    @classmethod
    def start(cls, engines, model, *flags, prefill=(), decode=(), **options):
        options["env"] = ADMIN | options.get("env", {})
        return cls(
            engines.start(model, None, *flags, **options),
            engines.start(model, "prefill", *flags, *prefill, **options),
            engines.start(model, "decode", *flags, *decode, **options),
        )

    def post_to_both(self, request, room=0):
        """The two replies, as a router would get them."""
        request = request | self.prefill.bootstrap_params | {"bootstrap_room": room}
        with ThreadPoolExecutor(2) as pool:
            engines = self.prefill, self.decode
            return list(pool.map(lambda engine: engine.post("/generate", request), engines))

    def ask(self, request, room=0):
        replies = self.post_to_both(request, room)
        assert [reply.status_code for reply in replies] == [200, 200], [r.text for r in replies]
        return replies[1].json()

    def expected(self, request):
        reply = self.plain.post("/generate", request)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def check(self, request, room=0, moved=None):
        """The plain engine's tokens, and by default the whole prompt's cache through kvferry."""
        with self.moving(len(request["input_ids"]) if moved is None else moved):
            answer = self.ask(request, room)
        assert answer["output_ids"] == self.expected(request)["output_ids"]
        return answer

    @contextlib.contextmanager
    def moving(self, tokens):
        before = self.decode.metric("kvferry_pulled_tokens_total")
        yield
        self.decode.wait_metric("kvferry_pulled_tokens_total", before + tokens, 5)
        self.prefill.wait_metric("kvferry_held_blocks", 0, 5)

    def assert_idle(self, flush_decode=True):
        """SGLang flushes only when no request is left, and stops if a page is then missing.

        With any backend, a flush hangs a decode engine that has PP on a CPU.
        """
        for engine in (self.prefill, self.decode):
            if flush_decode or engine is self.prefill:
                manage(engine, "/flush_cache?timeout=30")
            assert engine.get("/health").status_code == 200


@contextlib.contextmanager
def sglang_router(pair, log):
    port = free_port()
    command = [
        *(PYTHON, "-m", "sglang_router.launch_router", "--pd-disaggregation", "--disable-retries"),
        *("--prefill", pair.prefill.url, pair.prefill.bootstrap_port, "--decode", pair.decode.url),
        *("--host", "127.0.0.1", "--port", port, "--worker-startup-check-interval", 1),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
    ]

    def is_ready():
        assert process.poll() is None, log.read_text()
        with contextlib.suppress(httpx.TransportError):
            return client.get("/readiness").status_code == 200

    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            wait_until(is_ready, "SGLang's router", 60, 0.1)
            yield client
        finally:
            process.kill()
