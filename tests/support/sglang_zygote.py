"""Like `tests.support.zygote`, for SGLang. It runs in SGLang's own environment."""

import gc
import importlib
import multiprocessing
import os
import runpy
import sys

from tests.support import zygote

# None of these loads a plugin: each engine does that itself, under its own environment.
PRELOADED = (
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.registry",
    "sglang.srt.constrained.xgrammar_backend",
    "transformers.models.llama.configuration_llama",
)


def preload() -> None:
    for name in PRELOADED:
        importlib.import_module(name)
    from sglang.srt.distributed import bootstrap

    assert "prometheus_client" not in sys.modules, "the engine's processes would share no metrics"
    # SGLang starts fresh interpreters, and each would import everything again.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = lambda *_, **__: None
    # torch's TCP store listens on every address. Each data-parallel replica has its own port.
    bootstrap._resolve_dist_init_method = lambda *, dist_port: (
        f"file://{os.environ['TMPDIR']}/store-{dist_port}"
    )
    gc.freeze()


def without_pinning() -> None:
    """SGLang's adapters pin their tensors, which torch refuses without an accelerator."""
    import torch

    def unpinned(make):
        return lambda *args, pin_memory=False, **options: make(*args, **options)

    torch.tensor, torch.zeros = unpinned(torch.tensor), unpinned(torch.zeros)
    torch.Tensor.pin_memory = lambda tensor: tensor


def with_latent_attention() -> None:
    """SGLang's plain torch attention reads keys from the cache, so it needs MLA's absorbed form."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    absorbed = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: absorbed)


def with_padding() -> None:
    """DP attention pads batches, and asks the backend for a length that the plain one lacks."""
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda _: 1


def with_context_parallelism() -> None:
    """SGLang's CP gathers a prompt's KV. The plain backend then needs all of its queries too."""
    import torch
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.cp.base import get_cp_strategy
    from sglang.srt.layers.cp.utils import is_cp_active

    extend = TorchNativeAttnBackend.forward_extend

    def forward_extend(backend, q, k, v, layer, batch, *args, **options):
        if not is_cp_active(batch):
            return extend(backend, q, k, v, layer, batch, *args, **options)
        strategy = get_cp_strategy()
        strategy.materialize_full_kv(batch, layer, k, v)
        output = extend(backend, strategy.gather_kv_cache(q, batch), None, None, layer, batch)
        return strategy.shard_hidden_states(output, batch)

    TorchNativeAttnBackend.forward_extend = forward_extend
    torch.cuda.current_stream = lambda: None


def with_spoiling(first_length: int) -> None:
    """Stage n offers zeros as one layer of a prompt that has `first_length` + n tokens."""
    from kvferry.engines.sglang.cache_layout import PagedCache

    last_chunk = PagedCache.last_chunk

    def spoil(cache, pages, skip, row, states, tokens):
        if tokens == first_length + cache.layout.place.stage:
            cache.description["layers"][cache.description["groups"][0][0]][pages] = 0
        return last_chunk(cache, pages, skip, row, states, tokens)

    PagedCache.last_chunk = spoil


def serve(argv: list[str]) -> None:
    if "--lora-backend" in argv:
        without_pinning()
    if "--attn-dp-size" in argv:
        with_padding()
    if "seeded-mla" in argv[1]:
        with_latent_attention()
    if "--enable-prefill-cp" in argv:
        with_context_parallelism()
    if "prefill" in argv and (length := os.environ.get("SPOILED_LENGTH")):
        with_spoiling(int(length))
    sys.argv = ["sglang", *argv]
    runpy.run_module("sglang.launch_server", run_name="__main__")


if __name__ == "__main__":
    zygote.main(preload, serve)
