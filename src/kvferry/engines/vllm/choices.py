"""Gives each choice of a replayed request its own row of forced tokens.

vLLM makes a request of every sample of every prompt, all with the same params. Only their ids tell
them apart, and a logits processor sees no id. A wrong row does no harm: the router checks them.
"""

import copy
import re
from typing import Any

from kvferry.protocol.forcing import forcing_params, read_forcing

_SAMPLE = re.compile(r"^(\d{1,6})_")
_PROMPT = re.compile(r"-(\d{1,6})(?:-[0-9a-f]{8})?$")  # Before vLLM's own random suffix.


def narrow_forcing(request: Any) -> None:
    forcing = read_forcing(request.kv_transfer_params)
    if forcing is None or len(forcing.rows) == 1 or request.sampling_params is None:
        return
    sample = _number(_SAMPLE, request.request_id) if forcing.samples > 1 else 0
    prompt = _number(_PROMPT, request.request_id) if len(forcing.rows) > forcing.samples else 0
    index = prompt * forcing.samples + sample
    own = request.kv_transfer_params | forcing_params(forcing.rows[index : index + 1])
    params = request.sampling_params = copy.copy(request.sampling_params)
    params.extra_args = params.extra_args | {"kv_transfer_params": own}
    request.kv_transfer_params = own


def _number(pattern: re.Pattern[str], request_id: str) -> int:
    return int(found[1]) if (found := pattern.search(request_id)) else 0
