"""A sample of PyTorch's OpInfo database. `make op-sweep` takes all of it."""

import random

import pytest

from op_sweep import HOST_CALL, NATIVE, REFUSED, check_op, differentiable_ops

REFUSALS = {"nn.functional.triplet_margin_with_distance_loss"}  # it is given a module to call


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(differentiable_ops()), 16))
@pytest.mark.one_in(2)
def test_a_seeded_sample_is_right(name):
    verdict, why = check_op(name, samples=2)
    assert verdict in ((REFUSED,) if name in REFUSALS else (NATIVE, HOST_CALL)), why


@pytest.mark.parametrize(
    ("name", "expected"),
    [("topk", NATIVE), ("msort", NATIVE), ("median", NATIVE), ("linalg.eigvalsh", HOST_CALL)],
)
def test_verdicts(name, expected):
    assert check_op(name)[0] == expected
