import hashlib

import pytest

from tests.support.otlp import Collector


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("collector")) as collector:
        yield collector


@pytest.fixture
def trace_id(request):
    return hashlib.md5(request.node.nodeid.encode()).hexdigest()
