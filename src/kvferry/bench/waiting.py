"""Wait for a state that raises no event."""

import asyncio
import time
from collections.abc import Callable

_POLL_S = 0.01


async def until(condition: Callable[[], object], timeout_s: float) -> bool:
    """Nothing else runs between a true condition and the caller's next line."""
    deadline_s = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() >= deadline_s:
            return False
        await asyncio.sleep(_POLL_S)
    return True
