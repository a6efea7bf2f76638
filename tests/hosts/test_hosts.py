import pytest

from tests.hosts.inside import TIMEOUT_S, run_inside


@pytest.mark.long
@pytest.mark.timeout(TIMEOUT_S)
def test_hosts_that_are_partitioned_and_healed(models, tmp_path):
    run_inside("tests/hosts/partitions.py", models, tmp_path)
