"""A stand-in for the forward pass whose output is right only if the cache is.

A token's slot holds a hash of the head, the layer and every input up to that token. The next token
is a hash of what the request's blocks hold, whoever wrote it.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from vllm.v1.request import Request


@dataclass(frozen=True)
class Chunk:
    """One request's share of a step, noted at scheduling because the request moves on."""

    request: Request
    start: int
    stop: int
    blocks: list[int]
    samples: bool


class FakeModel:
    def __init__(self, folder: str, caches: list[dict[str, torch.Tensor]], heads: int) -> None:
        self._weights = _fingerprint(folder)
        self._caches, self._heads = caches, heads
        # Under async scheduling a step is planned before the scheduler knows its input token.
        self._sampled: dict[Request, dict[int, int]] = defaultdict(dict)

    def write(self, rank: int, name: str, chunk: Chunk) -> None:
        layer = _as_bytes(self._caches[rank][name])
        _, heads, block_size, content = layer.shape
        first = rank * self._heads // len(self._caches)
        for position, state in enumerate(self._states(chunk), chunk.start):
            value = hashlib.shake_128(name.encode() + state).digest((first + heads) * content)
            block, offset = divmod(position, block_size)
            rows = np.frombuffer(value, np.uint8).reshape(-1, content)
            layer[chunk.blocks[block], :, offset] = rows[first:]

    def sample(self, chunk: Chunk) -> list[int]:
        if not chunk.samples:
            return []
        digest = hashlib.sha256()
        for cache in self._caches:
            for tensor in cache.values():
                by_token = _as_bytes(tensor)[chunk.blocks].swapaxes(1, 2)
                digest.update(by_token.reshape(-1, *by_token.shape[2:])[: chunk.stop].tobytes())
        token = 100 + int.from_bytes(digest.digest()) % 40_000  # Never a special token.
        self._sampled[chunk.request][chunk.stop] = token
        return [token]

    def _states(self, chunk: Chunk) -> list[bytes]:
        request = chunk.request
        adapter = request.lora_request and _fingerprint(request.lora_request.lora_path)
        digest = hashlib.sha256(repr((self._weights, adapter, request.cache_salt)).encode())
        states = []
        for position in range(chunk.stop):
            digest.update(self._input(request, position))
            if position >= chunk.start:
                states.append(digest.digest())
        return states

    def _input(self, request: Request, position: int) -> bytes:
        for feature in request.mm_features:
            if 0 <= position - feature.mm_position.offset < feature.mm_position.length:
                return f"media {feature.identifier};".encode()
        if request.prompt_embeds is not None and position < len(request.prompt_embeds):
            return _as_bytes(request.prompt_embeds[position]).tobytes()
        known = position < request.num_tokens
        token = (request.all_token_ids if known else self._sampled[request])[position]
        return f"token {token};".encode()


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.view(torch.uint8).numpy()


def _fingerprint(folder: str) -> bytes:
    """Tells seeded checkpoints apart by the ends of their files, wherever they lie."""
    digest = hashlib.sha256()
    for path in sorted(Path(folder).glob("*.safetensors")):
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 4096))
            digest.update(file.read())
    return digest.digest()
