"""examples/resonant_network.py learns what it says."""

import pytest
import torch

import resonant_network as example


def test_a_few_steps_lower_the_loss_and_move_the_delays():
    torch.manual_seed(0)
    network, labels = example.Network(), torch.arange(example.CUES)
    before = example.sweep_loss(network(labels), labels)
    delay = network.delay.detach().clone()
    example.train(network, steps=20)
    assert example.sweep_loss(network(labels), labels) < 0.7 * before
    assert (network.delay - delay).abs().max() > 0.1


@pytest.mark.large
def test_the_recurrent_synapses_learn_to_carry_both_sweeps():
    torch.manual_seed(0)
    network = example.Network()
    assert example.score(network)[0] < 0.2
    example.train(network, steps=400)
    hits, strays = example.score(network)
    assert hits > 0.99
    assert strays < 0.5
    with torch.no_grad():
        network.weight[example.INPUTS :] = 0
    assert example.score(network)[0] < 0.3
