"""SGLang answers under any model's name, so the router has to check names for it."""

from collections.abc import Iterable, Sequence

from kvferry.router.api.errors import model_not_found
from kvferry.router.health.engine import Engine
from kvferry.router.scheduling.pool import Pool


def listed_name(pool: Pool, model: str | None) -> str | None:
    """SGLang names an adapter as `base:adapter`."""
    base, _, adapter = (model or "").partition(":")
    if model in pool.models or base not in pool.models:
        return model
    # An engine may also load one that it does not list, if it has evicted it.
    having = pool.ready(adapter) if adapter in pool.models else ()
    can_serve = {engine.role for engine in having} >= {"prefill", "decode"}
    needs_them = can_serve or adapter in pool.withheld
    return adapter if needs_them and all(base in engine.models for engine in having) else base


def check_model(pool: Pool, model: str | None) -> None:
    """Any name will do only if the fleet has just one model."""
    if model is not None and model not in pool.models and len(base_models(pool.engines)) > 1:
        raise model_not_found(model)


def named_adapter(engines: Sequence[Engine], model: str | None) -> str | None:
    """An engine lists its base model first, and then its adapters."""
    if model is None or model in base_models(engines):
        return None
    if any(model in engine.models for engine in engines):
        return model
    return model.partition(":")[2].strip() or None


def base_models(engines: Iterable[Engine]) -> set[str]:
    return {engine.models[0] for engine in engines if engine.models}
