import socket
from contextlib import ExitStack, closing

import pytest

from tests.hidden.bridges.process import Trainer


@pytest.fixture(scope="package")
def trainers(capture, tmp_path_factory):
    """The trainers' processes, by name. They load side by side."""
    with capture.holding_no_more(), ExitStack() as stack:
        yield {
            name: stack.enter_context(
                closing(Trainer(name, tmp_path_factory.mktemp(name), capture.secret))
            )
            for name in ("modelopt", "specforge", "speculators")
        }


@pytest.fixture
def dead_url():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"
