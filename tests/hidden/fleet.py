"""Real capture engines, with the flags that `kvferry up` gives them, and a router."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kvferry.launch.engines.flags import EngineFlags
from kvferry.launch.engines.vllm import capture_flags, choose_layers, read_config
from tests.launch.command import Command
from tests.support.engines import Engine, Engines
from tests.support.handoffs import connector
from tests.support.waiting import wait_until

SECRET = "the capture tests' own secret value"
ENV = {"KVFERRY_SECRET": SECRET}
CHUNK_TOKENS = 512
LEASE_S = 600  # No test of the shared engine can pass by waiting for it.


def start_capture(engines, model, *flags, layers=None, env=ENV, **settings):
    flags = ["--max-model-len", "4096", "--max-num-batched-tokens", CHUNK_TOKENS, *flags]
    config = read_config(str(model), None)
    own = capture_flags(config, choose_layers(config, layers), EngineFlags(list(map(str, flags))))
    return engines.start(model, *flags, *own, kv=connector(host="127.0.0.1", **settings), env=env)


@dataclass
class Capture:
    url: str
    model: Path
    engine: Engine
    engines: Engines
    secret: str = SECRET

    @contextmanager
    def holding_no_more(self):
        """An earlier test may have left the offer of a request that it sent itself."""
        held = lambda: self.engine.metric("kvferry_held_blocks")  # noqa: E731
        before = held()
        yield
        wait_until(lambda: held() <= before, "the engine to free its blocks", 5)

    def start_another(self, *flags, **settings):
        """The caller waits for it, and kills it."""
        return start_capture(self.engines, self.model, *flags, **settings)


@contextmanager
def router_before(engines, folder):
    folder.mkdir(exist_ok=True)
    urls = [engine.wait_ready().url for engine in engines]
    with Command(["router", "--capture", *urls, "--port", "0"], folder, env=ENV) as router:
        router.url = router.wait_for(r"serving at (\S+)/v1")[1]
        router.wait_for("(?s)" + ".*".join(["is ready"] * len(urls)))
        yield router


@contextmanager
def running_capture(engines, model, folder):
    started = start_capture(engines, model, lease_s=LEASE_S)
    with started as engine, router_before([engine], folder) as router:
        yield Capture(router.url, model, engine, engines)
