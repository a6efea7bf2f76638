"""Sends an operator's order to a router's control routes."""

import os
import time
from typing import Any

import msgspec

from kvferry.errors import ConfigError
from kvferry.launch.display import printable
from kvferry.protocol import signatures
from kvferry.router.guards import control_token
from kvferry.transfer.secret import is_loopback, load_secret
from kvferry.utils.http import HttpResponse, NoResponse, request
from kvferry.utils.procfs import listener_owners
from kvferry.utils.urls import base_url, split_url


async def send_order(router: str, path: str, body: object, timeout_s: float) -> Any:
    """Return the router's reply, or raise ConfigError."""
    try:
        response = await _post(base_url(router) + path, path, body, timeout_s)
        reply = msgspec.json.decode(response.body)
        if response.status != 200:
            raise ValueError(reply["error"]["message"])
    except (NoResponse, ValueError, LookupError, TypeError) as error:
        reason = printable(str(error))
        raise ConfigError(f"the request to the router at {router} failed: {reason}") from None
    return reply


async def _post(url: str, path: str, body: object, timeout_s: float) -> HttpResponse:
    """The key file controls all of the user's local fleets, so no stranger may get its token."""
    secret = load_secret()
    key = token = control_token(secret.key)
    if secret.loopback_only:
        key = signatures.sign(secret.key, path, msgspec.json.encode(body), time.time())
    response = await request(url, body, key=key, timeout_s=timeout_s, follow_redirects=True)
    # A router of the first release knows no signatures.
    if key != token and response.status == 401 and _is_released(response) and _is_users_own(url):
        return await request(url, body, key=token, timeout_s=timeout_s)
    return response


def _is_released(refusal: HttpResponse) -> bool:
    return b'"invalid_secret"' in refusal.body


def _is_users_own(url: str) -> bool:
    """Whether a process of this user listens there, which could read the key file anyway."""
    parts = split_url(url)
    return is_loopback(parts.hostname or "") and listener_owners(parts.port or 0) == {os.getuid()}
