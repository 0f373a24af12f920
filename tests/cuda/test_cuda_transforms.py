"""Derived loops on a GPU, where each is first checked against the CPU's kernel."""

import pytest

import loopfuse
import workloads
from oracle import randn
from transforms import as_function, assert_transform_fuses

pytest_plugins = ["cuda_fixtures"]
LARGE = [
    "penalty",
    "jacrev",
    "jvp_of_grad",
    "backward_of_vmap",
    "per_sample_gradients",
    "vectorized_hessian",
]


@pytest.mark.parametrize(
    "name", ["jacfwd", "grad", *(pytest.param(n, marks=pytest.mark.large) for n in LARGE)]
)
def test_a_gated_cell(name, device):
    model, xs = workloads.LSTM(5).double(), randn(6, 3, 5)
    eager, tensors = as_function(model, xs)
    compiled, _ = as_function(loopfuse.compile(model, strict=True), xs)
    assert_transform_fuses(name, eager, compiled, tensors)
