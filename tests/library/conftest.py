import pytest

from tests.library.ends import Ends


@pytest.fixture(params=["tcp", "shm"])
def ends(request):
    with Ends(request.param) as ends:
        yield ends


@pytest.fixture
def tcp():
    with Ends("tcp") as ends:
        yield ends
