"""Values at which the last bit, or the smallest number, decides the result."""

import math

import pytest
import torch
import torch.nn.functional as F

import loopfuse
from oracle import assert_same, randn


def each_step(function, *xs):
    """Fused, and eager."""
    fused = loopfuse.scan(lambda _, x: (None, function(*x)), None, xs, strict=True)[1]
    eager = [function(*x) for x in zip(*xs, strict=True)]
    return fused, [torch.stack(column) for column in zip(*eager, strict=True)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logs_of_exact_powers(dtype):
    twos = torch.arange(-140, 120, dtype=dtype).exp2().view(-1, 13)
    tens = torch.tensor([10.0**n for n in range(10)] * 26, dtype=dtype).view(-1, 13)
    fused, eager = each_step(
        lambda a, b: [a.log2(), b.log10(), (b * 1.5).log10().ceil()], twos, tens
    )
    assert torch.equal(fused[0].flatten(), torch.arange(-140, 120, dtype=dtype))
    assert all(map(torch.equal, fused, eager))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32])
@pytest.mark.parametrize("number", [300, -56, 2**16 + 44, 2**40 + 44])
def test_numbers_overflow_beside_narrow_integers(dtype, number):
    held, wide = torch.tensor(number), torch.full((8,), number)

    def results(x):
        by_number = [x < number, x == number, x >= number, x // number, x % number, x / number]
        by_tensor = [x != held, torch.maximum(x, held), x.clamp(max=held), x < wide, x[0] < held]
        return by_number + by_tensor

    xs = torch.arange(-128, 128).view(-1, 8).to(dtype)
    assert_same(*each_step(results, xs))


@pytest.mark.parametrize(("dtype", "tiny"), [(torch.float32, 1e-45), (torch.float64, 5e-324)])
def test_denormal_numbers_are_not_zero(dtype, tiny):
    ones = torch.ones(16, 16, dtype=dtype)
    low = torch.finfo(dtype).tiny.__float__()

    def results(mask):
        small = mask * tiny
        faint = (mask * torch.tensor(low / 64, dtype=dtype).log()).exp()
        return [(mask + tiny).log(), small > 0, small.bool(), (small @ ones).log(), faint.log()]

    masks = (torch.arange(6 * 3 * 16).view(6, 3, 16) % 3).clamp(max=1).to(dtype)
    fused, eager = each_step(results, masks)
    assert fused[0].isfinite().all()
    torch.testing.assert_close(fused, eager)


def test_the_gradient_through_a_mask_by_a_denormal():
    def entropy(scores, mask):
        total = scores.new_zeros(2)
        for score in scores:
            log_p = F.log_softmax(score + (mask + 1e-45).log(), -1)
            total = total - (log_p.exp() * log_p).sum(-1)
        return total

    scores, mask = torch.randn(20, 2, 4, requires_grad=True), torch.tensor([1.0, 1, 0, 1])
    fused, eager = (
        torch.autograd.grad(loop(scores, mask).sum(), scores)
        for loop in (loopfuse.compile(entropy, strict=True), entropy)
    )
    torch.testing.assert_close(fused, eager)


def test_kernels_flush_denormals_if_pytorch_is_told_to():
    xs = torch.full((6, 4), 1e-30)
    assert torch.set_flush_denormal(True)
    try:
        fused, eager = each_step(lambda x: [x * 1e-10], xs)
    finally:
        torch.set_flush_denormal(False)
    assert not fused[0].any()
    assert not eager[0].any()


LONG_SUMS = {
    "first axis": ((1_000_000, 4), lambda x, w: x.mean(0)),
    "wide rows": ((20_000, 64), lambda x, w: x.mean(0)),
    "everything": ((1_000_003,), lambda x, w: x.mean()),
    "norm": ((2, 1_000_000), lambda x, w: x.norm(dim=1, keepdim=True) / 1000),
    "dot": ((1_000_000,), lambda x, w: x.dot(x).sqrt() / 1000),
    "gradient only": ((1_000_000, 2), lambda x, w: x),
}


@pytest.mark.parametrize(("shape", "reduce"), LONG_SUMS.values(), ids=LONG_SUMS)
def test_float32_sums_of_a_million_terms(shape, reduce):
    def relax(x, w):
        for _ in range(6):
            x = w * x + 0.5 * reduce(x, w)
        return x

    def results(loop, dtype):
        w = torch.tensor(0.5, dtype=dtype, requires_grad=True)
        x = loop(torch.full(shape, 0.1).to(dtype), w)
        return x.double(), torch.autograd.grad(x.sum(), w)[0].double()

    fused = results(loopfuse.compile(relax, strict=True), torch.float32)
    torch.testing.assert_close(fused, results(relax, torch.float64), rtol=1e-5, atol=0)


def test_gradients_of_log2_and_log10():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = (2 + h * h).log2() - (1 + x * x).log10()
        return h

    xs = randn(9, 3, 4)
    fused = loopfuse.compile(loop, strict=True)
    assert_same(*(torch.autograd.grad(f(xs).sum(), xs) for f in (fused, loop)))


def test_hyperbolic_functions_up_to_where_they_overflow():
    near = torch.tensor([[710.0, -710.0, 0.5, -1e-9, 1.0, 30.0]] * 4, dtype=torch.float64)
    huge = torch.tensor([[1e308, 1e20, 1.5, 1.0, 2.0**28, 3.0]] * 4, dtype=torch.float64)
    fused, eager = each_step(lambda a, b: [a.sinh(), a.cosh(), b.acosh()], near, huge)
    torch.testing.assert_close(fused, eager, rtol=1e-14, atol=0)


def test_sign_has_a_gradient_of_zero():
    x = randn(5, 3)
    (signs,), _ = each_step(lambda a: [a.sign()], x)
    assert torch.equal(torch.autograd.grad(signs.sum(), x)[0], torch.zeros_like(x))


EXTREMES = [0.0, -0.0, 1e-300, 0.5, 1, -1, 2, -2, 3, -3, -7.5, 40, -40, 709, -709, 1e300, -1e300]


@pytest.mark.parametrize(
    "function",
    [torch.sinh, torch.cosh, torch.acosh, F.elu, F.hardswish, F.hardsigmoid, torch.lgamma]
    + [torch.digamma, torch.erfinv, torch.special.log_ndtr],
)
def test_values_and_finite_gradients_at_extremes(function):
    xs = torch.tensor([[*EXTREMES, torch.inf, -torch.inf, torch.nan]] * 2, dtype=torch.float64)
    (fused,), (eager,) = each_step(lambda x: [function(x)], xs.requires_grad_())
    assert_same(fused, eager)
    ours, theirs = (torch.autograd.grad(y, xs, torch.ones_like(y))[0] for y in (fused, eager))
    is_compared = theirs.isfinite() & ~xs.isnan()
    torch.testing.assert_close(ours[is_compared], theirs[is_compared], rtol=1e-10, atol=1e-10)


def test_hyperbolic_slopes_next_to_overflow():
    xs = torch.full((2, 1), 710.2, dtype=torch.float64, requires_grad=True)
    fused, _ = each_step(lambda x: [x.sinh(), x.cosh()], xs)
    for y in fused:
        (slope,) = torch.autograd.grad(y.sum(), xs, retain_graph=True)
        assert slope[0].item() == pytest.approx(math.cosh(710.2), rel=1e-12)


@pytest.mark.parametrize("width", [5, 40, 200])
def test_ties_go_where_eagers_do(width):
    xs = torch.randint(0, 3, (3, 4, width)).double()
    xs[1, 0, ::3] = torch.nan

    def indices(x):
        ranked = [x.sort(), x.sort(descending=True), x.median(1), x.cummax(1), x.topk(1), x.topk(3)]
        return [each.indices for each in (*ranked, x.topk(4, largest=False, sorted=False))]

    assert_same(*each_step(indices, xs))


@pytest.mark.parametrize("divisor", [0.1, -0.1, 1e-30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_remainders_at_every_magnitude(dtype, divisor):
    """One number at a time: in eager's vectors, a quotient that overflows gives NaN."""
    limits = torch.finfo(dtype)
    exponents = torch.linspace(math.log2(limits.tiny), math.log2(limits.max) - 0.01, 64)
    xs = torch.stack([exponents.to(dtype).exp2(), -exponents.to(dtype).exp2()])
    fused, _ = each_step(lambda x: [x % divisor, x.fmod(divisor)], xs)
    for ours, function in zip(fused, (torch.remainder, torch.fmod), strict=True):
        assert ours.flatten().tolist() == [function(x, divisor).item() for x in xs.flatten()]


def test_the_gradient_of_clamp_at_nan():
    def clamps(x, bound):
        by_numbers = [x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(1)]
        return [*by_numbers, x.clamp(-bound.abs(), bound.abs()), x.clamp(min=bound)]

    xs, bounds = randn(6, 8, grad=False), randn(6, 8, grad=False)
    xs[:, 1] = bounds[:, 2] = math.nan
    leaves = xs.requires_grad_(), bounds.requires_grad_()
    for fused, eager in zip(*each_step(clamps, *leaves), strict=True):
        found, wanted = (
            torch.autograd.grad(y.sum(), leaves, retain_graph=True, materialize_grads=True)
            for y in (fused, eager)
        )
        assert_same(found, wanted)
