"""The vector maths, in ulp and at special values, for each instruction set."""

import math
import os
import shutil
import subprocess
import sys

import numpy
import pytest
import torch

import loopfuse

FUNCTIONS = [
    "exp",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "tanh",
    "sigmoid",
    "sin",
    "cos",
    "sqrt",
    "erf",
    "floor",
    "round",
]
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.5,
    math.inf,
    -math.inf,
    math.nan,
    1e-30,
    -1e-30,
    88.5,
    89.0,
    709.5,
    1e30,
    -1e30,
]
MOST_ULP = 4


def fused(xs):
    def step(carry, x):
        return carry, [getattr(x, name)() for name in FUNCTIONS]

    return dict(zip(FUNCTIONS, loopfuse.scan(step, None, xs, strict=True)[1], strict=True))


def assert_accurate(dtype):
    generator = torch.Generator().manual_seed(0)
    scales = torch.logspace(-12, 2.8, 400, dtype=torch.float64)[:, None]
    xs = (scales * torch.randn(400, 501, generator=generator, dtype=torch.float64)).to(dtype)
    xs[0, : len(SPECIAL)] = torch.tensor(SPECIAL, dtype=dtype)
    limits = torch.finfo(dtype)
    for name, actual in fused(xs).items():
        exact = getattr(xs.double(), name)()
        rounded = exact.to(dtype)
        is_special = ~rounded.isfinite() | (xs == 0)
        torch.testing.assert_close(
            actual[is_special], rounded[is_special], rtol=0, atol=0, equal_nan=True
        )
        assert torch.equal(actual[xs == 0].signbit(), rounded[xs == 0].signbit()), name
        # PyTorch's sigmoid, too, gives zero where the exponential in it overflows.
        finest = limits.tiny * (1 if name == "sigmoid" else limits.eps)
        ulp = (limits.eps * 2 ** exact.abs().log2().floor()).clamp(min=finest)
        error = ((actual - exact).abs() / ulp)[~is_special]
        assert error.max() <= MOST_ULP, (name, error.max(), xs[~is_special][error.argmax()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_accuracy(dtype):
    assert_accurate(dtype)


def assert_accurate_powers():
    generator = torch.Generator().manual_seed(0)
    bases = (8 * torch.randn(100, 256, generator=generator)).exp()
    exponents = 1.5 * torch.randn(100, 256, generator=generator)
    special = torch.tensor(SPECIAL)
    # Each special base has a vector to itself, since one negative lane changes the method for all.
    bases[0], exponents[0] = special.repeat_interleave(16), special.repeat(16)
    actual = loopfuse.scan(lambda _, x: (None, x[0] ** x[1]), None, (bases, exponents), strict=True)
    exact = (bases.double() ** exponents.double()).float()
    limits = torch.finfo(torch.float32)
    torch.testing.assert_close(actual[1], exact, rtol=limits.eps, atol=limits.tiny, equal_nan=True)


def test_powers():
    assert_accurate_powers()


def assert_accurate_pairs(dtype):
    """Functions of two numbers, and of large angles."""
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 100, 256, generator=generator, dtype=torch.float64)
    a, b = (a * (2 * b.flip(0)).exp()).to(dtype), b.to(dtype)
    special = torch.tensor(SPECIAL, dtype=dtype)
    a[0], b[0] = special.repeat_interleave(16), special.repeat(16)
    a[1] = b[1] * torch.arange(256)

    def functions(a, b):
        return a.atan2(b), a.abs() ** b, (a * 4096).sin(), (a * 4096).cos()

    def step(_, x):
        return None, (*functions(*x), x[0].fmod(x[1]))

    *rounded, remainder = loopfuse.scan(step, None, (a, b), strict=True)[1]
    limits = torch.finfo(dtype)
    for actual, exact in zip(rounded, functions(a.double(), b.double()), strict=True):
        wanted, rtol = exact.to(dtype), 3 * limits.eps
        torch.testing.assert_close(actual, wanted, rtol=rtol, atol=limits.tiny, equal_nan=True)
    with numpy.errstate(invalid="ignore"):
        wanted = torch.from_numpy(numpy.fmod(a.numpy(), b.numpy()))
    torch.testing.assert_close(remainder, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_pairs(dtype):
    assert_accurate_pairs(dtype)


def test_flushing_denormal_gradients_ends_with_backward():
    weight = torch.ones(20, 20, requires_grad=True)
    last, _ = loopfuse.scan(
        lambda h, _: ((h @ weight).tanh(), None), weight, length=30, strict=True
    )
    last.sum().backward()
    assert torch.tensor([1e-38]) / 100 > 0


PORTABILITY = """
import torch, oracle, test_math, workloads
test_math.assert_accurate(torch.float32)
test_math.assert_accurate(torch.float64)
test_math.assert_accurate_powers()
test_math.assert_accurate_pairs(torch.float32)
oracle.assert_fuses(workloads.LayerNormLSTM(37).double(), oracle.randn(9, 15, 37), calls=1)
oracle.assert_fuses(workloads.RecurrentLIF(7).double(), oracle.randn(9, 1, 7), calls=1)
"""


@pytest.mark.parametrize(
    "variables",
    [{"ATEN_CPU_CAPABILITY": "avx2"}, {"ATEN_CPU_CAPABILITY": "default"}, {"CXX": "clang++"}],
    ids=str,
)
def test_other_instruction_sets_and_compilers(variables):
    if "CXX" in variables and not shutil.which(variables["CXX"]):
        pytest.skip("clang++ is not installed")
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", PORTABILITY], env=environment, check=True)
