"""The route through which routers load and unload LoRA adapters.

vLLM's own routes need no secret, and replace an adapter either under its running requests or with a
gap in which it is unknown. Here running requests keep the old weights, and new ones get the new.
"""

import logging
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from kvferry.engines.vllm import patches
from kvferry.protocol import adapters, signatures
from kvferry.protocol.messages import AdapterOrder
from kvferry.transfer.secret import VARIABLE, load_secret

logger = logging.getLogger(__name__)


class AdapterRoute:
    """An order takes effect once, and never after a later one, however many routers send it."""

    def __init__(self) -> None:
        self._done = adapters.AdapterTable()

    async def answer(self, request: Request) -> Response:
        signature = request.headers.get(adapters.SIGNATURE_HEADER, "").encode("latin-1")
        signed = signatures.verify(load_secret().key, adapters.PATH, signature)
        if signed is None or not signed.covers(body := await request.body()):
            return _error(401, f"the router does not have the engine's {VARIABLE}")
        try:
            await self._obey(msgspec.json.decode(body, type=AdapterOrder), request.app.state)
        except Exception as error:  # A worker's comes as a plain Exception.
            return _error(400, str(error) or type(error).__name__)
        return JSONResponse({})

    async def _obey(self, order: AdapterOrder, state: Any) -> None:
        models, config = state.openai_serving_models, state.engine_client.vllm_config
        if config.lora_config is None:
            raise ValueError("it was started without --enable-lora")
        if patches.count_api_servers(config) > 1:
            raise ValueError("it has several API servers, so give it --api-server-count 1")
        if models.is_base_model(order.name):
            raise ValueError("that is a name of its base model")
        async with models.lora_resolver_lock[order.name]:
            if (known := self._done.get(order.model, order.name)) and known > order:
                raise ValueError("it has had a later order for this adapter")
            if not order.path:
                models.lora_requests.pop(order.name, None)
            elif known != order or order.name not in models.lora_requests:
                await patches.load_adapter(models, order.name, adapters.versioned_path(order))
            self._done.merge([order])
        logger.info("this engine has carried out %s", order)


def _error(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "code": status}}, status)
