"""Paths of the compiler that only large shapes take."""

import pytest
import torch
import torch.nn.functional as F

from oracle import assert_fuses, randn


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def unroll(step):
    def run(xs, h, *weights):
        hs = []
        for x in xs:
            h = step(x, h, *weights)
            hs.append(h)
        return torch.stack(hs)

    return run


def test_gates_of_unequal_widths():
    def step(x, h, weight, bias):
        a, b, c = (h @ weight * x + bias).sigmoid().split([16, 32, 16], 1)
        return torch.cat([a, c], 1) * b + 0.5 * h

    assert_fuses(unroll(step), randn(5, 3, 1), randn(3, 32), randn(32, 64), randn(64), calls=1)


def test_rows_along_a_wide_last_axis():
    def step(x, h, decay, gain):
        return (decay * h.flip(0) + gain * x).tanh()

    arguments = randn(5, 2, 1000), randn(2, 1000), randn(1000), randn(2, 1)
    assert_fuses(unroll(step), *arguments, calls=1)


def test_large_states_that_swap_are_recomputed():
    def run(xs, a, b):
        for x in xs:
            a, b = (a * b + x).sin(), a
        return a, b

    assert_fuses(run, randn(11, 2, 1), randn(2, 12_301), randn(2, 12_301), calls=1)


def test_a_team_reduces_both_axes():
    def step(x, h, weight):
        return (x + h * weight).softmax(1) * 20 - h.mean(0) + h.amax(1, keepdim=True).sin()

    assert_fuses(unroll(step), randn(5, 1003, 37), randn(1003, 37), randn(37), calls=1)


@pytest.mark.parametrize(
    ("convolve", "image", "filters", "settings"),
    [
        (F.conv1d, (2, 12, 131), (12, 6, 3), {"padding": 2, "dilation": 2, "groups": 2}),
        (F.conv2d, (1, 13, 21, 19), (13, 13, 3, 3), {"padding": 1}),
        (F.conv2d, (2, 6, 9, 13), (6, 2, 3, 1), {"padding": "same", "groups": 3}),
        (F.conv3d, (1, 5, 4, 5, 6), (5, 5, 3, 3, 3), {"padding": 1}),
        (F.conv_transpose2d, (1, 6, 9, 9), (6, 6, 3, 3), {"padding": 5, "stride": 2}),
    ],
)
def test_convolutions_of_many_pixels(convolve, image, filters, settings):
    def step(x, h, weight):
        return (x + convolve(h, weight / 8, **settings)).tanh()

    assert_fuses(unroll(step), randn(5, *image), randn(*image), randn(*filters), calls=1)


def test_a_product_of_repeated_windows():
    def step(x, h, weight):
        windows = h.unfold(1, 3, 1).mT.repeat_interleave(2, -1).flatten(0, 1)
        return (x + (weight / 8 @ windows)[:, :66]).tanh()

    assert_fuses(unroll(step), randn(5, 6, 66), randn(6, 66), randn(6, 18), calls=1)


def narrow_rows(xs, weight, gain):
    h, outputs = xs[0], []
    for x in xs:
        first, *_ = h.unbind(1)
        h = torch.tanh(gain * (h @ weight) + x) - 0.1 * first[:, None] * h.sum(1, keepdim=True)
        outputs.append(h)
    return torch.stack(outputs)


@pytest.mark.parametrize(("batch", "width"), [(1024, 1), (1025, 3), (1031, 2)])
def test_many_narrow_rows(batch, width):
    assert_fuses(narrow_rows, randn(6, batch, width), randn(width, width), randn(width))
