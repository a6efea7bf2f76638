"""Runs inside an engine's workers, and is called through /collective_rpc."""


class Probe:
    def spoil_cache(self):
        for layer in self.model_runner.kv_caches:
            layer.neg_()

    def declared_traits(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group()._worker.rank.sender._cache.layout.traits
