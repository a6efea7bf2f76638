"""Who may call. Each refusal comes before any engine is asked."""

import hashlib
import hmac
from collections.abc import Sequence

from aiohttp import web

from kvferry.router.api.errors import ApiError
from kvferry.router.tenants import Tenant


def control_token(secret: bytes) -> str:
    """Stands in for the secret over HTTP. Whoever overhears it still cannot read a cache."""
    return hmac.digest(secret, b"kvferry control", "sha256").hex()


class ApiKeys:
    """Tells tenants apart. Without any key, everyone is the one default tenant."""

    def __init__(self, api_key: str | None, tenants: Sequence[Tenant]) -> None:
        self._default = Tenant("default", api_key, highest_priority=None)
        self.tenants = (self._default, *tenants)
        keyed = [one for one in self.tenants if one.key is not None]
        self._tenants = {_digest(str(one.key).encode()): one for one in keyed}

    def identify(self, request: web.Request) -> Tenant:
        if not self._tenants:
            return self._default
        for key in _given(request):
            if tenant := self._tenants.get(_digest(key)):
                return tenant
        raise _wrong_key()

    def check_operator(self, request: web.Request) -> None:
        """For /status and /metrics. If the router has a key of its own, a tenant's will not do."""
        if self.identify(request) is not self._default and self._default.key is not None:
            raise _wrong_key()


def check_control(request: web.Request, secret: bytes | None) -> None:
    keys = () if secret is None else (secret, control_token(secret).encode())
    if not any(hmac.compare_digest(one, key) for one in _given(request) for key in keys):
        raise ApiError(401, "invalid_secret", "This route needs the router's KVFERRY_SECRET.")


def _wrong_key() -> ApiError:
    return ApiError(401, "invalid_api_key", "The API key is missing or wrong.")


def _given(request: web.Request) -> list[bytes]:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    # Anthropic's clients send their key in a header of its own.
    given = [token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")]
    return [one.encode(errors="surrogateescape") for one in given]


def _digest(key: bytes) -> bytes:
    """Keys are looked up by digest, so that the time taken tells nothing about them."""
    return hashlib.sha256(key).digest()
