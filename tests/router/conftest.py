import pytest

from tests.router.stubs import Rig


@pytest.fixture
async def rig():
    async with Rig() as rig:
        yield rig
