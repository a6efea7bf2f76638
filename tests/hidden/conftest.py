import itertools
from contextlib import ExitStack

import pytest


@pytest.fixture(scope="package")
def capture(engines, models, tmp_path_factory):
    """A capture engine for the tiny model, behind a router."""
    from tests.hidden.fleet import running_capture

    with running_capture(engines, models.llama(), tmp_path_factory.mktemp("capture")) as fleet:
        yield fleet


@pytest.fixture
def capture_router(tmp_path):
    """Starts a router before the engines that it is given, and returns its command, with `url`."""
    from tests.hidden.fleet import router_before

    numbers = itertools.count()
    with ExitStack() as stack:
        yield lambda *engines: stack.enter_context(
            router_before(engines, tmp_path / f"router-{next(numbers)}")
        )
