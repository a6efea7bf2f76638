"""Clients that check every answer while their adapter is replaced and decode engines drain."""

import json
import random
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from threading import Event

import httpx

from tests.cli.running import run
from tests.router.real_fleet import drain
from tests.support.models import random_prompt
from tests.support.waiting import wait_until

SEEDS = range(3)  # Of the adapters, which take turns under the name `tuned`.
PROMPTS = [random_prompt(100 + 40 * seed, seed) for seed in range(6)]

_CLIENTS, _MIN_ROUNDS = 6, 12


def ask(url, model, prompt, stream=False):
    body = {"model": model, "prompt": prompt, "temperature": 0, "max_tokens": 60, "stream": stream}
    return httpx.post(f"{url}/v1/completions", json=body | {"ignore_eos": True}, timeout=300)


def text_of(reply):
    assert reply.status_code == 200 and '"error"' not in reply.text, reply.text[-500:]
    events = [one.removeprefix("data: ") for one in reply.text.split("\n\n") if "{" in one]
    return "".join(json.loads(one)["choices"][0]["text"] for one in events)


class Replacements:
    """`plain` has each adapter under its seed. Clients put `prefix` before an adapter's name."""

    def __init__(self, routers, plain, models, prefix=""):
        self._routers, self._models = routers, models
        self._name, self._stop = f"{prefix}tuned", Event()
        self._right = [
            [text_of(ask(plain.url, f"{prefix}{seed}", one)) for one in PROMPTS] for seed in SEEDS
        ]
        assert len({text for texts in self._right for text in texts}) == len(SEEDS) * len(PROMPTS)
        self._begun, self._returned, self._answers = [], [], []

    def total(self, name):
        return sum(httpx.get(f"{url}/status").json()[name] for url in self._routers)

    def run(self, decodes, has_seen_all):
        self._load(self._routers[0], 0)
        for url in self._routers:
            wait_until(lambda url=url: "tuned" in httpx.get(f"{url}/status").text, "the adapter")
        with ThreadPoolExecutor(_CLIENTS) as pool:
            clients = [pool.submit(self._keep_asking, number) for number in range(_CLIENTS)]
            try:
                for number in count(1):
                    router, engine = self._routers[number % 2], decodes[number // 2 % 2]
                    self._wait_for_answers(6, clients)
                    drain(router, engine)
                    self._load(router, number % len(SEEDS))
                    self._wait_for_answers(4, clients)
                    drain(router, engine, draining=False)
                    if number >= _MIN_ROUNDS and has_seen_all():
                        break
            finally:
                self._stop.set()
        for client in clients:
            client.result()

    def _load(self, router, seed):
        self._begun.append(seed)
        code, output = run("lora", "load", "tuned", self._models.lora(seed), "--url", router)
        assert code == 0 and "on 3 of 3 engines" in output, output
        self._returned.append(seed)

    def _keep_asking(self, number):
        """An answer may have the weights of the last load before it, or of any during it."""
        rng = random.Random(number)
        while not self._stop.is_set():
            at, first = rng.randrange(len(PROMPTS)), len(self._returned) - 1
            reply = ask(rng.choice(self._routers), self._name, PROMPTS[at], rng.random() < 0.5)
            seeds = self._begun[first:]
            assert text_of(reply) in [self._right[seed][at] for seed in seeds], (at, seeds)
            self._answers.append(at)

    def _wait_for_answers(self, more, clients):
        wanted = len(self._answers) + more
        wait_until(
            lambda: len(self._answers) >= wanted or any(map(Future.done, clients)), "answers", 300
        )
        for ended in filter(Future.done, clients):
            ended.result()
