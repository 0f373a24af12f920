"""Complex tensors at the ports of a loop. Their operations are among the op cases."""

import pytest
import torch

import loopfuse
from oracle import assert_same, fusing


def rotating(xs, h, pole):
    out, states = torch.zeros_like(xs), []
    for t, x in enumerate(xs):
        h = pole * h + x
        h[:, :2] *= 0.5j
        states.append(h.conj())
        out[t] = h * h.abs()
    return h, torch.stack(states, 1), out


@pytest.mark.parametrize("memory", ["auto", "low"])
@pytest.mark.parametrize("arrange", [lambda z: z, torch.conj, lambda z: z.mT.contiguous().mT])
def test_states_sequences_and_weights(arrange, memory):
    shapes = (9, 3, 20), (3, 20), (1, 20)
    leaves = [torch.randn(shape, dtype=torch.complex128, requires_grad=True) for shape in shapes]

    def outcome(loop):
        results = loop(arrange(leaves[0]), arrange(leaves[1]), arrange(leaves[2] / 2))
        loss = sum((result.conj() * (1 + 2j)).sin().imag.clamp(-9, 9).sum() for result in results)
        return results, torch.autograd.grad(loss, leaves)

    with fusing(8):
        found = outcome(loopfuse.compile(rotating, strict=True, memory=memory))
    assert_same(found, outcome(rotating))


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_magnitudes_near_the_ends_of_the_range(dtype):
    limits = torch.finfo(dtype)
    sizes = torch.tensor([0, limits.tiny * 8, 1, limits.max / 8], dtype=dtype)
    xs = torch.stack([sizes * (3 + 4j), sizes * -1j, sizes * (-1 + 1j)])

    def results(z):
        return z.abs(), z.sgn(), z.angle(), (z + 1j * limits.tiny) / (2 * z + 1j * limits.tiny)

    _, found = loopfuse.scan(lambda _, z: (None, results(z)), None, xs, strict=True)
    torch.testing.assert_close(found, results(xs), rtol=4 * limits.eps, atol=0)


def test_a_complex_weight_in_an_ode():
    torchdiffeq = pytest.importorskip("torchdiffeq")
    pole = torch.randn(4, dtype=torch.complex128, requires_grad=True)
    y0, times = torch.ones(3, 4).double(), torch.linspace(0, 1, 5).double()

    def solve(solver, **options):
        ys = solver(lambda t, y: (pole * y).exp().imag.tanh(), y0, times, method="rk4", **options)
        return ys, torch.autograd.grad(ys.sin().sum(), pole)

    assert_same(solve(loopfuse.odeint, options={"strict": True}), solve(torchdiffeq.odeint))
