"""HTTP as bytes, for what a client library would correct or refuse to send."""

import asyncio
import json
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

JSON = ("Content-Type", "application/json")


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes

    def json(self):
        assert self.headers["content-type"].startswith("application/json"), self
        return json.loads(self.body)


def request(method, target, headers=(), body=None, chunk_bytes=None, version="1.1"):
    lines = [f"{method} {target} HTTP/{version}", "Host: a", *map(": ".join, headers)]
    if body is not None and chunk_bytes:
        lines.append("Transfer-Encoding: chunked")
        chunks = [body[at : at + chunk_bytes] for at in range(0, len(body), chunk_bytes)]
        body = b"".join(b"%X;a=b\r\n%b\r\n" % (len(one), one) for one in chunks) + b"0\r\n\r\n"
    elif body is not None:
        lines.append(f"Content-Length: {len(body)}")
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape") + (body or b"")


async def exchange(url, data):
    """The final reply to one request, read by a strict parser to its proper end."""
    address, parser = urlsplit(url), h11.Connection(h11.CLIENT, 1 << 20)
    method = "HEAD" if data.startswith(b"HEAD ") else "GET"
    parser.send(h11.Request(method=method, target="/", headers=[("Host", "a")]))
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    body = b""
    try:
        writer.write(data)
        async with asyncio.timeout(60):
            while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    parser.receive_data(await reader.read(1 << 16))
                elif isinstance(event, h11.Response):
                    head = event
                elif isinstance(event, h11.Data):
                    body += event.data
    finally:
        writer.close()
    headers = {name.decode(): value.decode(errors="replace") for name, value in head.headers}
    return Reply(head.status_code, headers, body)
