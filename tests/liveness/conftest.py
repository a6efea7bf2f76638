import pytest

from tests.liveness.cores import CoreRig


@pytest.fixture
async def rig():
    async with CoreRig() as rig:
        yield rig
