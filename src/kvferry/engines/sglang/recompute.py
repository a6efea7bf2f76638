"""Asks a prefill engine again for a request that decode has retracted without a copy."""

import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

from kvferry.engines.sglang.handoffs import Handoff
from kvferry.errors import Failure, TransferError

_askers = ThreadPoolExecutor(16, "kvferry-recompute")


def ask(handoff: Handoff, host: str, body: dict[str, Any], timeout_s: float) -> None:
    """It waits for the lobby's greeting, so no prompt goes to a host that lacks the secret."""
    if handoff.visit is not None:
        handoff.visit.when_greeted(
            lambda port: _askers.submit(_post, handoff, host, port, body, timeout_s)
        )


def _post(handoff: Handoff, host: str, port: int, body: dict[str, Any], timeout_s: float) -> None:
    if handoff.error is not None:
        return
    try:
        with closing(http.client.HTTPConnection(host, port, timeout_s)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/generate", json.dumps(body), headers)
            reply = connection.getresponse()
            problem = reply.status >= 400 and f"status {reply.status}: {reply.read(300)!r}"
    except (OSError, http.client.HTTPException) as error:
        problem = repr(error)
    # Once the two have met, the handoff itself tells how it ends.
    if problem and handoff.visit is not None and handoff.visit.ticket is None:
        detail = f"the prefill engine did not take the retracted request: {problem}"
        handoff.fail(TransferError(Failure.UNREACHABLE, detail))
