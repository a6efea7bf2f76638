import hashlib

import pytest


@pytest.fixture
def trace_id(request):
    return hashlib.md5(request.node.nodeid.encode()).hexdigest()
