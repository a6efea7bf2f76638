"""A client's own request id, which SGLang must never get bare.

When a request is closed, SGLang aborts all whose ids begin with its id. So the id gets a suffix
that no other request has, and the replies lose it again.
"""

import secrets

from kvferry.router.api import sse
from kvferry.router.api.body import Body
from kvferry.router.api.endpoints import Responses
from kvferry.router.api.errors import ApiError
from kvferry.router.api.large_body import LARGE_BYTES
from kvferry.router.upstream.reply import UpstreamReply
from kvferry.router.upstream.tap import Outlet, Tap


def with_id_suffix(body: Body) -> tuple[Body, str]:
    """The body for SGLang and its id's suffix, which is empty if it has no id."""
    name = "request_id" if isinstance(body.api, Responses) else "rid"
    if (raw := body.raw(name)) == b"null":
        return body, ""
    if len(raw) > LARGE_BYTES:
        raise ApiError(413, "body_too_large", f"`{name}` is over {LARGE_BYTES} bytes.")
    suffix = f"-{secrets.token_hex(16)}"
    for one in sse.decoded_whole(raw, str):
        return body.changed({name: one + suffix}), suffix
    for several in sse.decoded_whole(raw, list[str]):
        return body.changed({name: [one + suffix for one in several]}), suffix
    raise ApiError(400, "invalid_body", f"`{name}` must be a string or a list of strings.")


class SglangReply(UpstreamReply):
    """A reply that can show the id as the client gave it."""

    _suffix = b""

    def hide(self, suffix: str) -> None:
        """In the head, and in all that is yet to be read."""
        self._suffix = suffix.encode()
        self.head = self._without_suffix(self.head)

    async def _read_whole_events(self) -> bytes:
        return self._without_suffix(await super()._read_whole_events())

    def _new_tap(self, outlet: Outlet, marks: tuple[bytes, ...]) -> Tap | None:
        return None if self._suffix else super()._new_tap(outlet, marks)

    def _without_suffix(self, data: bytes) -> bytes:
        return data.replace(self._suffix, b"") if self._suffix else data


def hide_id_suffix(reply: UpstreamReply, suffix: str) -> None:
    """For the reply to a request whose `new_reply` makes a SglangReply."""
    if suffix:
        assert isinstance(reply, SglangReply)
        reply.hide(suffix)
