import pytest

from fuzz import check


@pytest.mark.parametrize("seed", range(40))
def test_random_cell(seed):
    assert check(seed) is None
