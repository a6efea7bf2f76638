"""Engines and routers of different versions exchange journals, so their bytes are pinned."""

import base64
import math

import msgspec

from kvferry.protocol import journal
from kvferry.protocol.journal import Delta, Entry, Reply


def test_an_entry_has_its_fields_in_their_pinned_places():
    logprobs = [{7: (-math.inf, 1, "a")}]
    entry = Entry(1, [Delta(2, "a\n\n", [7], logprobs, "stop", "end")], 128, 0, [None], (130, 1), 9)
    block = journal.encode(entry)
    assert block.startswith(b":+") and block.index(b"\n") == len(block) - 2
    delta = [2, "a\n\n", [7], [{7: [-math.inf, 1, "a"]}], "stop", "end"]
    fields = msgspec.msgpack.decode(base64.b64decode(block[2:]))
    assert fields == [1, [delta], 128, 0, [None], [130, 1], 9]
    assert journal.decode_entry(block) == entry


def test_a_later_version_may_add_fields_at_the_end():
    fields = [0, [[0, "a", [7], None, None, None, "new"]], 0, 0, None, None, 0, "new"]
    block = b":+" + base64.b64encode(msgspec.msgpack.encode(fields))
    assert journal.decode_entry(block) == Entry(0, [Delta(0, "a", [7])], 0, 0)


def test_the_other_blocks_and_names_are_pinned():
    assert journal.encode(Reply(200, {"a": "b"}, b"{}")) == b":reply k8zIgaFhoWLEAnt9\n\n"
    assert (journal.PREPARE, journal.READY, journal.FAILED) == (b":prepare", b":ready", b":failed ")
    assert journal.encode_ready(journal.LastBlock(100, 128)) == b":ready 100 128\n\n"
    hints = (b":ready 100 128", b":ready", b":ready 1 0", b":ready x")
    assert [journal.decode_ready(one) for one in hints] == [(100, 128), None, None, None]
    assert (journal.HEADER, journal.INFO_PATH) == ("x-kvferry-journal", "/kvferry")
