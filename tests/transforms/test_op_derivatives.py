"""Each op's forward rule, second derivative and mapped form, on the recurrence."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

from op_cases import BATCH, CASES, STEPS, WIDTH, around, fused_scan, python_scan
from oracle import randn
from transforms import assert_transform_fuses

# Eager raises for these.
WITHOUT = {
    "jvp": {"attention", "cut_and_custom_gradients"},
    "vhp": {"attention", "cut_and_custom_gradients", "scattered_reductions"},
    "vmap_of_the_first": {"in_place", "cells", "cut_and_custom_gradients", "complex_numbers"},
}
# Results that are left out, by case.
LEFT_OUT = {
    # A scatter that multiplies is not derived, and `det` stays in PyTorch.
    "jvp": {"scattered_reductions": None, "determinants": [0]},
    "vmap_of_the_first": {"scattered_reductions": None, "determinants": [0]},
    "vhp": {
        "determinants": [0],
        "reductions": [5, 6],  # eager has NaN at a norm of zero
        "kinks": [0],  # there its rule for `prelu` at zero contradicts its own first derivative
        "activations": [2],  # and likewise for `softplus` exactly at its threshold
    },
}
IN_EVERY_RUN = {("jvp", "kinks"), ("jvp", "factors"), ("vhp", "losses")}


def with_floats(scan, function, left_out=()):
    loop = around(scan, lambda h, w: [y for i, y in enumerate(function(h, w)) if i not in left_out])

    def run(*xs):
        final, ys = loop(*xs)
        return final, *filter(torch.is_floating_point, ys)

    return run


def inputs(grad):
    torch.manual_seed(0)
    shapes = (BATCH, WIDTH), (STEPS, BATCH, WIDTH), (WIDTH, WIDTH)
    return tuple(randn(*shape, grad=grad) for shape in shapes)


def combinations():
    for name, without in WITHOUT.items():
        for function in CASES:
            left_out = LEFT_OUT[name].get(function.__name__, ())
            is_quick = (name, function.__name__) in IN_EVERY_RUN
            if function.__name__ not in without and left_out is not None:
                marks = () if is_quick else pytest.mark.large
                yield pytest.param(name, function, left_out, marks=marks)


@pytest.mark.parametrize(("name", "function", "left_out"), [*combinations()])
def test_matches_eager(name, function, left_out):
    eager, fused = (with_floats(scan, function, left_out) for scan in (python_scan, fused_scan))
    assert_transform_fuses(name, eager, fused, inputs(grad=False))


def smooth_primitives(h, w):
    positive, matrix = 1.5 + h.sin(), w @ w.T + 6 * torch.eye(WIDTH, dtype=h.dtype)
    lower = torch.linalg.cholesky(matrix + h.T @ h)
    return (
        positive.log() * positive.log2() - positive.log10() / positive.sqrt() + positive.log1p(),
        positive ** w[0] + torch.atan2(h, positive) + h.cos().exp() * (h / 4).expm1(),
        h.erf() * h.erfc() + h.sigmoid() * h.amax(1, True) + torch.maximum(h, w[1]).abs(),
        torch.linalg.solve_triangular(lower, h.T, upper=False) + torch.linalg.solve(matrix, h.T),
        h.gather(1, h.argsort(1)) * torch.cat([h[:, 2:], h.unfold(1, 3, 3).sum(2)], 1),
    )


@pytest.mark.large
def test_finite_differences_agree():
    fused = with_floats(fused_scan, smooth_primitives)

    def summed(*xs):  # so that one backward kernel serves
        return sum(y.sin().sum() for y in fused(*xs))

    assert gradcheck(summed, inputs(grad=True), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(summed, inputs(grad=True), check_fwd_over_rev=True, fast_mode=True)
