"""What the load generator takes for overload."""

import asyncio
import json

import pytest

from kvferry.bench.compare.load import OpenLoopLoad, completion
from kvferry.router.api.errors import overloaded, stream_cut
from kvferry.utils.http import open_session
from tests.bench.compare.test_run import LAST, TOKEN, usage
from tests.router.stubs import DONE, Rig, stream

REQUEST = completion("stub", b"[1,2,3]", 2)


async def send(act, *timeouts_s):
    async with Rig() as rig, open_session() as session:
        await rig.start()
        rig.decode.script.append(act)
        [timing] = await OpenLoopLoad(session, [rig.decode.url], *timeouts_s).send([0], [REQUEST])
    return timing


@pytest.mark.parametrize(
    ("error", "is_overload"), [(overloaded("", "queue_timeout"), True), (stream_cut(), False)]
)
async def test_a_refusal_that_follows_a_keep_alive(error, is_overload):
    event = b"data: %b\n\n" % json.dumps({"error": error.fields()}).encode()
    timing = await send(stream(b": keep-alive\n\n", event, DONE), 60)
    assert error.code in timing.failure and timing.is_overload == is_overload


async def test_an_answer_gets_time_for_each_token():
    slow = stream(TOKEN, lambda _: asyncio.sleep(0.02), LAST, usage(2), DONE)
    assert (await send(slow, 0.01, 30)).failure is None
