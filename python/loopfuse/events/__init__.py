"""Event-driven spiking networks, with exact gradients for weights, delays and parameters."""

from loopfuse.events._neuron import Neuron
from loopfuse.events._neurons import LIF, QIF, AdEx, Izhikevich, Resonant
from loopfuse.events._simulate import simulate

__all__ = ["LIF", "QIF", "AdEx", "Izhikevich", "Neuron", "Resonant", "simulate"]
