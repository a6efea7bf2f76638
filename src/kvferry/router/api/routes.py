"""Every route that reaches an engine. An engine's administrative routes are not among them."""

from kvferry.router.api.endpoints import Api, Chat, Completions, Messages, Responses
from kvferry.router.api.generate import Generate

PLAIN = Api()

GENERATING: dict[str, Api] = {
    "/v1/completions": Completions(),
    "/v1/chat/completions": Chat(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
}

SGLANG_ONLY: dict[str, Api] = {"/generate": Generate()}

# These run on one engine.
WITH_JSON = (
    *("/tokenize", "/detokenize", "/v1/messages/count_tokens"),
    *("/v1/chat/completions/batch", "/cohere/v2/chat", "/generative_scoring"),
    *("/v1/embeddings", "/v2/embed", "/pooling", "/classify"),
    *("/score", "/v1/score", "/rerank", "/v1/rerank", "/v2/rerank"),
)

# The router cannot tell which engine these are for, so it asks until one does not answer 404.
_ID = "{id:[A-Za-z0-9_-]+}"
OPAQUE = (
    ("GET", "/version"),
    ("GET", "/tokenizer_info"),
    ("GET", f"/v1/responses/{_ID}"),
    ("POST", f"/v1/responses/{_ID}/cancel"),
    ("POST", "/v1/audio/transcriptions"),
    ("POST", "/v1/audio/translations"),
)
