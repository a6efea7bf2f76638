"""SGLang answers under any model's name, so the router has to check names for it."""

from kvferry.router.api import sse
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Messages, Responses
from kvferry.router.api.errors import ApiError, model_not_found
from kvferry.router.api.generate import Generate
from kvferry.router.scheduling.pool import Pool


def listed_name(pool: Pool, model: str | None, lora_path: str = "") -> str | None:
    """SGLang takes an adapter from a model's name, `base:adapter`, or else from `lora_path`."""
    base, adapter = _split_name(pool, model)
    if not (adapter := adapter or lora_path):
        return base if base in pool.models else model
    if base not in pool.models:
        if len(bases := pool.base_models) != 1:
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
    if model is not None and model not in pool.models and len(pool.base_models) > 1:
        raise model_not_found(model)


def adapter_of(pool: Pool, body: Body) -> str | None:
    """Of a request that has passed `check_adapter`. No engine needs to list it now."""
    return _split_name(pool, body.model)[1] or lora_path_of(body) or None


def check_adapter(pool: Pool, body: Body) -> None:
    """Refuse a request whose adapter SGLang would ignore, and answer with the base model."""
    named = _named_adapter(pool, body.model)
    if isinstance(body.api, Responses) and (named or body.has("lora_path")):
        raise ApiError(400, "unsupported", "SGLang applies no LoRA adapter on /v1/responses.")
    reads_lora_path = body.has("lora_path") and not isinstance(body.api, Messages)
    if isinstance(body.api, Generate):
        if named and named != lora_path_of(body):
            message = "/generate would ignore the adapter in `model`, so name it in `lora_path`."
            raise ApiError(400, "invalid_body", message)
    elif named and named == body.model and not reads_lora_path:
        message = "SGLang would ignore the adapter, so write `model` as BASE_MODEL:ADAPTER."
        raise ApiError(400, "invalid_body", message)


def _named_adapter(pool: Pool, model: str | None) -> str | None:
    if model in pool.models:
        return None if model in pool.base_models else model
    return _split_name(pool, model)[1] or None
