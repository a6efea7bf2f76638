"""SGLang engines with the probes that `over_wires` needs, each switched on by a variable."""

import contextlib
import os
from pathlib import Path

from tests.support import sglang_zygote, zygote
from tests.support.one_sided import freeze_senders

FREEZE = "TEST_FREEZE_FILE"  # The next read freezes the process whose id is written there.
NO_QUARANTINE = "TEST_NO_QUARANTINE"
OVERLAP = "TEST_OVERLAP"


def serve(argv):
    if path := os.environ.get(FREEZE):
        freeze_senders(lambda: _take(Path(path)))
    if os.environ.get(NO_QUARANTINE):
        _release_at_once()
    if os.environ.get(OVERLAP):
        argv.remove("--disable-overlap-schedule")
    sglang_zygote.serve(argv)


def _release_at_once():
    from kvferry.engines.sglang.handoff import DecodeHandoff
    from kvferry.transfer import Receiver

    def finish_unless_stuck(handoff, finish=DecodeHandoff._finish):
        if handoff.error is None:
            finish(handoff)

    DecodeHandoff.is_quiet, DecodeHandoff._finish = True, finish_unless_stuck
    Receiver._check_unused = lambda *_: None


def _take(path):
    with contextlib.suppress(FileNotFoundError):
        text = path.read_text()
        path.unlink()
        return text


if __name__ == "__main__":
    zygote.main(sglang_zygote.preload, serve)
