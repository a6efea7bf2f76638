"""SGLang answers under any model's name, so the router has to check names for it."""

from collections.abc import Iterable

from kvferry.router.api import sse
from kvferry.router.api.body import Body
from kvferry.router.api.errors import model_not_found
from kvferry.router.health.engine import Engine
from kvferry.router.scheduling.pool import Pool


def listed_name(pool: Pool, model: str | None, lora_path: str = "") -> str | None:
    """SGLang takes an adapter from a model's name, `base:adapter`, or else from `lora_path`."""
    base, adapter = _split_name(pool, model)
    if not (adapter := adapter or lora_path):
        return base if base in pool.models else model
    if base not in pool.models:
        if len(bases := base_models(pool.engines)) != 1:
            return model
        (base,) = bases
    # An engine may also load one that it does not list, if it has evicted it.
    having = pool.ready(adapter) if adapter in pool.models else ()
    can_serve = {engine.role for engine in having} >= {"prefill", "decode"}
    needs_them = can_serve or adapter in pool.withheld
    return adapter if needs_them and all(base in engine.models for engine in having) else base


def lora_path_of(body: Body) -> str:
    """A batch's list is split before its prompts are routed."""
    return next(sse.decoded_whole(body.raw("lora_path"), str), "") if body.has("lora_path") else ""


def _split_name(pool: Pool, model: str | None) -> tuple[str | None, str]:
    """A served name may hold a colon itself, as `s3://bucket/model` does."""
    if model is None or model in pool.models:
        return model, ""
    served = (name for name in pool.models if name and model.startswith(f"{name}:"))
    base = max(served, key=len, default=model.partition(":")[0])
    return base.strip(), model[len(base) + 1 :].strip()


def check_model(pool: Pool, model: str | None) -> None:
    """Any name will do only if the fleet has just one model."""
    if model is not None and model not in pool.models and len(base_models(pool.engines)) > 1:
        raise model_not_found(model)


def named_adapter(pool: Pool, model: str | None) -> str | None:
    if model in pool.models:
        return None if model in base_models(pool.engines) else model
    return _split_name(pool, model)[1] or None


def base_models(engines: Iterable[Engine]) -> set[str]:
    """An engine lists its base model first, and then its adapters."""
    return {engine.models[0] for engine in engines if engine.models}
