import pytest

from fuzz import Rejected, report
from fuzz_cases import generate


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.large) for n in range(6, 20))]
)
def test_random_cell(seed):
    try:
        assert report(*generate(seed)) is None
    except Rejected as rejected:
        pytest.skip(f"eager rejects it: {rejected.__cause__}")
