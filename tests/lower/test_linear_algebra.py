"""Matrices of all the sizes that kernels factorise, and those that cannot be factorised."""

import pytest
import torch

import loopfuse
from oracle import assert_fuses, assert_same, fallbacks, randn
from small_models import line_of
from step_cases import assert_native, host_calls


def filtering(xs, mix):
    state, scores = xs[0], []
    for x in xs:
        spread = state @ state.mT / len(mix) + torch.eye(len(mix), dtype=x.dtype)
        root = torch.linalg.cholesky(spread)
        state = torch.cholesky_solve(x, root) + torch.linalg.solve(4 * spread + mix, x)
        scores.append(torch.linalg.slogdet(spread + mix).logabsdet)
    return state, torch.stack(scores)


@pytest.mark.parametrize(("side", "columns"), [(1, 1), (3, 19), (17, 2), (32, 32), (64, 5)])
def test_sizes(side, columns):
    assert_native(filtering, randn(5, 3, side, columns), randn(side, side, grad=False) / side)


def test_a_large_matrix_is_a_host_call():
    args = randn(4, 2, 65, 2), randn(65, 65, grad=False) / 65
    assert_fuses(filtering, *args)
    assert "aten::linalg_cholesky_ex" in host_calls(filtering, *args)


def test_float32_is_as_accurate_as_eager():
    args = randn(20, 3, 12, 4, grad=False), randn(12, 12, grad=False) / 12
    singles = [arg.float() for arg in args]
    fused = loopfuse.compile(filtering, strict=True)(*singles)
    for ours, theirs, exact in zip(fused, filtering(*singles), filtering(*args), strict=True):
        assert (ours - exact).norm() < 3 * (theirs - exact).norm()


def each_matrix(function, matrices, log):
    total = matrices[0] * 0
    for matrix in matrices:
        total = total + function(matrix + 0 * total)
        log.append(total)
    return total


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (torch.linalg.inv, [[1, 2], [2, 4]]),
        (lambda a: torch.linalg.solve(a, a), [[0.1, 0.3], [0.1, 0.3]]),
        (torch.linalg.cholesky, [[1, 2], [2, 1]]),
        (torch.linalg.cholesky, [[torch.nan, 0], [0, 1]]),
        (lambda a: (torch.linalg.cholesky(a), a)[1], [[0, 0], [0, 1]]),
    ],
)
def test_a_bad_matrix_raises_what_eager_raises(function, bad):
    matrices = torch.eye(2, dtype=torch.float64).repeat(9, 3, 1, 1)
    matrices[6, 1] = torch.tensor(bad)
    errors, logs = [], ([], [])
    for loop, log in zip((each_matrix, loopfuse.compile(each_matrix, strict=True)), logs):
        with pytest.raises(torch.linalg.LinAlgError) as caught:
            loop(function, matrices, log)
        errors.append(str(caught.value))
        assert line_of(each_matrix, "function(") - 1 in [entry.lineno for entry in caught.traceback]
    assert errors[0] == errors[1]
    assert_same(*logs)


def test_a_status_that_the_step_reads_is_eagers():
    def status(a):
        return torch.linalg.cholesky_ex(a).info

    matrices = torch.eye(2, dtype=torch.float64).repeat(30, 1, 1)
    matrices[6, 1, 1] = -1
    with fallbacks() as messages:
        total = loopfuse.compile(each_matrix)(status, matrices, [])
    assert torch.equal(total, torch.full((2, 2), 2.0).double())
    assert "singular or indefinite" in messages[0]


def test_a_badly_scaled_matrix_is_no_fault():
    matrices = torch.diag(torch.tensor([1e-30, 1e30], dtype=torch.float64)).repeat(9, 1, 1)
    for function in (torch.linalg.inv, torch.linalg.cholesky):
        assert_fuses(each_matrix, function, matrices, [])
