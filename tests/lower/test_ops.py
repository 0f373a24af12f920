"""Each op, on the recurrence, against eager: values and gradients in float64."""

import pytest
import torch

import loopfuse
from op_cases import CASES, check_case, fused_scan, values_and_gradients


@pytest.mark.parametrize("function", CASES)
def test_matches_eager(function):
    check_case(function)


def edit_through_detach(h, w):
    h = h * 2
    h.detach().clamp_(min=0)
    return (h,)


def test_an_edit_through_detach():
    check_case(edit_through_detach)


def edit_through_strides(h, w):
    h = h * 2
    h.as_strided((2,), (1,)).zero_()
    return (h,)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (edit_through_strides, "cannot be recorded"),
        (lambda h, w: (h.detach().to(torch.float8_e5m2).double(),), "float8_e5m2"),
    ],
)
def test_refuses_what_it_cannot_reproduce(function, reason):
    with pytest.raises(loopfuse.CaptureError, match=reason):
        values_and_gradients(fused_scan, function)
