import pytest

from fuzz import report
from fuzz_cases import generate


@pytest.mark.parametrize("seed", range(20))
def test_random_cell(seed):
    assert report(*generate(seed)) is None
