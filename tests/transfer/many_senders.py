"""A process with many senders' ports. It prints their endpoints, then each notice that arrives."""

import asyncio
import functools
import json
import os
import resource
import sys

from kvferry.protocol import frames, handshake
from kvferry.protocol.ids import new_id


async def serve(key, epoch, reader, writer):
    async def receive():
        return frames.FrameParser().feed(await reader.readexactly(frames.MIN_FRAME_BYTES))

    try:
        writer.write(frames.encode(challenge := handshake.challenge(os.urandom(16))))
        writer.write(frames.encode(handshake.welcome(key, challenge, await receive(), epoch, b"")))
        while True:
            print(epoch, (await receive()).handoff, flush=True)
    except (asyncio.IncompleteReadError, OSError):
        writer.close()


async def main(key, count):
    endpoints, servers = [], []
    for epoch in (new_id() for _ in range(count)):
        servers.append(
            await asyncio.start_server(functools.partial(serve, key, epoch), "127.0.0.1")
        )
        endpoints.append([*servers[-1].sockets[0].getsockname(), epoch])
    print(json.dumps(endpoints), flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)


if __name__ == "__main__":
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    asyncio.run(main(sys.argv[1].encode(), int(sys.argv[2])))
