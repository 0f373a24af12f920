"""Small spiking networks, and a check of their gradients."""

import pytest
import torch

from loopfuse import events

TIGHT = {"rtol": 1e-12, "atol": 1e-13}


def doubles(values, grad=False):
    return torch.tensor(values, dtype=torch.float64, requires_grad=grad)


def small_network(scale, inputs=2, neurons=3, rows=2):
    torch.manual_seed(0)
    times = 20 * torch.rand(rows, 5, dtype=torch.float64)
    sources = torch.randint(inputs, (rows, 5))
    weight = scale * (0.5 + torch.rand(inputs + neurons, neurons, dtype=torch.float64))
    weight[inputs:] = 0.3 * (weight[inputs:] - 1.2 * scale)
    return times, sources, weight, 0.5 + 3 * torch.rand_like(weight)


def assert_matches_differences(run, leaves, step=1e-5, tolerance=1e-5):
    """Compares each leaf's gradient, along a random direction, with a central difference."""

    def loss():
        result = run()
        sampled = sum(samples.mean() for samples in result.samples.values())
        return (result.times[result.neurons >= 0] / 7).sin().sum() + sampled

    assert (run().neurons >= 0).sum() >= 3
    gradients = torch.autograd.grad(loss(), leaves)
    for position, (leaf, gradient) in enumerate(zip(leaves, gradients)):
        direction, original = torch.randn_like(leaf), leaf.detach().clone()
        direction *= original.abs().mean().clamp(0.02, 1)
        sides = []
        with torch.no_grad():
            for sign in (1, -1):
                leaf.copy_(original + sign * step * direction)
                sides.append(loss().item())
            leaf.copy_(original)
        expected = (sides[0] - sides[1]) / (2 * step)
        found = (gradient * direction).sum().item()
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance / 10), position


def check_gradients(neuron, scale, **options):
    times, sources, weight, delay = small_network(scale)
    sample_at = doubles([31.0, 9.0, 22.5])
    neuron.state = {name: doubles([value] * 3) for name, value in neuron.state.items()}
    leaves = [times, weight, delay, sample_at, *neuron.buffers(), *neuron.parameters()]
    leaves += [value for value in options.values() if isinstance(value, torch.Tensor)]
    leaves.append(next(iter(neuron.state.values())))
    for leaf in leaves:
        leaf.requires_grad_()

    def run():
        inputs = times, sources
        return events.simulate(neuron, inputs, weight, delay, 40, sample_at=sample_at, **options)

    assert_matches_differences(run, leaves)


def alone(neuron, t_end, **options):
    nothing = torch.zeros(1, 0, dtype=torch.float64), torch.zeros(1, 0, dtype=torch.long)
    mask = torch.tensor([[False]])
    return events.simulate(neuron, nothing, doubles([[0.0]]), None, t_end, mask=mask, **options)


def one_synapse(neuron, weight, t_end=100, at=0.0, **options):
    inputs = torch.as_tensor(at, dtype=torch.float64).reshape(1, 1), torch.tensor([[0]])
    weights = torch.stack([weight, doubles(0.0)])[:, None]
    return events.simulate(neuron, inputs, weights, None, t_end, **options)
