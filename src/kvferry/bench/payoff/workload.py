"""When requests arrive, and what they ask. No I/O."""

import random

_TOKEN_IDS = range(100, 1000)  # In every vocabulary.


def arrivals(count: int, rate: float, seed: str) -> list[float]:
    """A Poisson process, given that it has `count` arrivals in `count / rate` seconds."""
    chance = random.Random(seed)
    return sorted(chance.uniform(0, count / rate) for _ in range(count))


def new_request(model: str, prompt_tokens: int, output_tokens: int) -> dict[str, object]:
    """Unseeded: whichever side or run came second would find the prompt in a prefix cache."""
    return {
        "model": model,
        "prompt": random.Random().choices(_TOKEN_IDS, k=prompt_tokens),
        "max_tokens": output_tokens,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
