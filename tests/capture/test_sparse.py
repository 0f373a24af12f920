"""Products with a sparse matrix."""

import pytest
import torch
import torch.nn.functional as F

import loopfuse
from oracle import assert_fuses, assert_same, fallbacks, fusing, randn
from step_cases import BATCH, WIDTH, assert_native, sequence

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

# Out of order, and with one entry twice.
PLACES = torch.tensor([[0, 3, 1, 5, 3, 2, 0], [1, 2, 1, 0, 2, 5, 4]])


def coo(values):
    return torch.sparse_coo_tensor(PLACES, values, (WIDTH, WIDTH))


def csr(values):
    starts, columns = torch.tensor([0, 2, 3, 3, 6, 6, 7]), torch.tensor([1, 4, 1, 0, 2, 3, 5])
    return torch.sparse_csr_tensor(starts, columns, values, (WIDTH, WIDTH))


PRODUCTS = {
    "sparse.mm": lambda w, h: torch.sparse.mm(w, h.T).T,
    "sparse.addmm": lambda w, h: torch.sparse.addmm(h.T, w, h.T, beta=0.5, alpha=2).T,
    "on the left": lambda w, h: (w @ h.T).T,
    "on the right": lambda w, h: h @ w,
    "linear": lambda w, h: F.linear(h, w),
    "by a vector": lambda w, h: h * torch.mv(w, h[0]),
}


@pytest.mark.parametrize("make", [coo, csr])
@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.one_in(3)
def test_values_learn(make, name):
    def loop(xs, values):
        h, w = xs[0], make(values)
        for x in xs:
            h = torch.tanh(PRODUCTS[name](w, h) + x)
        return h

    assert_native(loop, sequence(), randn(7))


def test_matrix_made_in_the_step():
    def loop(xs, values):
        h = xs[0]
        for x in xs:
            h = torch.tanh(torch.sparse.mm(coo(values.exp()), h.T).T + x)
        return h

    assert_native(loop, sequence(), randn(7))


def run(xs, w, product):
    h = xs[0]
    for x in xs:
        h = torch.tanh(product(w, h) + x)
    return h


def result_and_gradient(loop, w, name):
    result = loop(torch.ones(9, BATCH, WIDTH).double().cumsum(0).sin(), w, PRODUCTS[name])
    (gradient,) = torch.autograd.grad(result.sum(), w)
    return result, gradient.layout, gradient.to_dense()


@pytest.mark.parametrize("make", [coo, csr])
def test_sparse_parameter(make):
    w = make(randn(7, grad=False)).requires_grad_()
    with fusing(9):
        found = result_and_gradient(loopfuse.compile(run, strict=True), w, "sparse.mm")
    assert_same(found, result_and_gradient(run, w, "sparse.mm"))


def test_a_dense_gradient_stays_dense():
    w = coo(randn(7, grad=False)).requires_grad_()
    with fallbacks() as messages:
        found = result_and_gradient(loopfuse.compile(run), w, "on the left")
    assert_same(found, result_and_gradient(run, w, "on the left"))
    assert "torch.sparse.mm" in messages[0]


def test_another_number_of_entries():
    for share in (0.3, 0.7):
        w = randn(WIDTH, WIDTH, grad=False)
        assert_fuses(run, sequence(), (w * (w.abs() < share)).to_sparse(), PRODUCTS["on the left"])
