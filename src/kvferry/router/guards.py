"""Who may call. Each refusal comes before any engine is asked."""

import hashlib
import hmac
import time
from collections.abc import Collection, Iterator, Sequence

import msgspec
from aiohttp import web

from kvferry.protocol import signatures
from kvferry.router.api.errors import ApiError
from kvferry.router.settings import Settings
from kvferry.router.tenants import Tenant
from kvferry.utils.urls import base_url

MAX_SIGNATURE_AGE_S = 30

_METHODS = ("GET", "HEAD", "OPTIONS", "POST", "PUT")
_SAFELISTED_HEADERS = ("accept", "accept-language", "content-language", "content-type")
_PREFLIGHT_HEADERS = ("Access-Control-Request-Method", "Access-Control-Request-Headers")
_PREFLIGHT_MAX_AGE_S = 600

_Subject = tuple[str, str]  # What an order is about, such as one engine's role.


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


class Cors:
    """Which pages of other origins may call. The settings mean what vLLM's do."""

    def __init__(self, settings: Settings, closed_paths: Collection[str]) -> None:
        self._closed_paths = closed_paths
        self._origins, self._credentials = settings.allowed_origins, settings.allow_credentials
        self._methods = _METHODS if "*" in settings.allowed_methods else settings.allowed_methods
        self._headers = {*_SAFELISTED_HEADERS, *map(str.lower, settings.allowed_headers)}

    def preflight(self, request: web.Request) -> web.Response | None:
        """None if the request is none. A browser sends no key with it."""
        method, names = (request.headers.get(name, "") for name in _PREFLIGHT_HEADERS)
        if not (request.method == "OPTIONS" and method and "Origin" in request.headers):
            return None
        if request.path in self._closed_paths:
            raise ApiError(400, "cors_refused", "No page of another origin may call this route.")
        asked = {name.strip().lower() for name in names.split(",")} - {""}
        for flag, is_allowed in (
            ("origins", self._allowed_origin(request) is not None),
            ("methods", method in self._methods),
            ("headers", _is_plain(names) and ("*" in self._headers or asked <= self._headers)),
        ):
            if not is_allowed:
                message = f"The router's --allowed-{flag} do not allow this request."
                raise ApiError(400, "cors_refused", message)
        headers = {
            "Access-Control-Allow-Methods": ", ".join(self._methods),
            "Access-Control-Allow-Headers": names,
            "Access-Control-Max-Age": str(_PREFLIGHT_MAX_AGE_S),
            "Vary": ", ".join(_PREFLIGHT_HEADERS),
        }
        return web.Response(text="OK", headers=headers)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        """To errors too, or a page could not read them."""
        response.headers.add("Vary", "Origin")
        if (origin := self._allowed_origin(request)) and request.path not in self._closed_paths:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id"
            if self._credentials:
                response.headers["Access-Control-Allow-Credentials"] = "true"

    def _allowed_origin(self, request: web.Request) -> str | None:
        if not (origin := request.headers.get("Origin")) or not _is_plain(origin):
            return None
        if "*" in self._origins:
            return origin if self._credentials else "*"  # With credentials, browsers refuse "*".
        return origin if origin in self._origins else None


class _Change(msgspec.Struct):
    """What the bodies of both control routes can set."""

    url: str = ""
    draining: bool | None = None
    role: str | None = None
    name: str | None = None
    path: str | None = None

    def values(self) -> Iterator[tuple[_Subject, object]]:
        if self.name is not None:
            yield ("adapter", self.name), self.path
        for kind, value in (("drain", self.draining), ("role", self.role)):
            if value is not None:
                yield (kind, base_url(self.url)), value


class RecentOrders:
    """Keeps whoever has overheard a signed order from undoing a later one with it."""

    def __init__(self) -> None:
        self._last: dict[_Subject, tuple[float, object]] = {}

    def admit(self, body: bytes, signed_s: float | None) -> None:
        """Note an order, or raise ApiError. One that came with the secret counts from now."""
        given_s = time.time() if signed_s is None else signed_s
        _check_age(given_s)  # Again, since its body may have been held back.
        try:
            values = dict(msgspec.json.decode(body, type=_Change).values())
        except (ValueError, RecursionError):
            return  # Its route says what is wrong.
        self._last = {key: last for key, last in self._last.items() if _is_recent(last[0])}
        for subject, value in values.items():
            last_s, last_value = self._last.get(subject, (given_s, value))
            if signed_s is not None and last_s > given_s and last_value != value:
                raise ApiError(409, "superseded", "The router has had a later order about this.")
        for subject, value in values.items():
            last_s, _ = self._last.get(subject, (given_s, value))
            self._last[subject] = max(last_s, given_s), value


def check_content_type(request: web.Request) -> None:
    """Any page may post a form or plain text with no preflight. Other clients send no Origin."""
    if "Origin" in request.headers and request.content_type.lower() != "application/json":
        message = "A request that has an Origin needs the Content-Type application/json."
        raise ApiError(400, "invalid_content_type", message)


def check_control(request: web.Request, secret: bytes | None) -> signatures.Signed | None:
    """Return the request's signature, if it has one in place of the secret or its token."""
    keys = () if secret is None else (secret, control_token(secret).encode())
    given = _given(request)
    if any(hmac.compare_digest(one, key) for one in given for key in keys):
        return None
    if secret is None or not given[0].startswith(signatures.PREFIX.encode()):
        raise ApiError(401, "invalid_secret", "This route needs the router's KVFERRY_SECRET.")
    if (signed := signatures.verify(secret, request.path, given[0])) is None:
        raise _wrong_signature("The router does not use your key file. Set its KVFERRY_SECRET.")
    _check_age(signed.time_s)
    return signed


def _is_recent(time_s: float) -> bool:
    return abs(time.time() - time_s) <= MAX_SIGNATURE_AGE_S


def _check_age(signed_s: float) -> None:
    if not _is_recent(signed_s):
        raise _wrong_signature(f"The order was not signed in the last {MAX_SIGNATURE_AGE_S} s.")


def check_signed_body(signed: signatures.Signed | None, body: bytes) -> None:
    if signed is not None and not signed.covers(body):
        raise _wrong_signature("The signature is that of another order.")


def _is_plain(text: str) -> bool:
    return text.isascii() and text.isprintable()


def _wrong_signature(message: str) -> ApiError:
    return ApiError(401, "invalid_signature", message)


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
