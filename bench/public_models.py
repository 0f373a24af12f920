"""Recurrent models from packages on PyPI, built as their manuals show and otherwise untouched."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

STEPS, BATCH, WIDTH = 100, 16, 32


class Model(NamedTuple):
    package: str
    name: str
    build: Callable[[], nn.Module]
    batch_first: bool = False


class Stepped(nn.Module):
    """The loop that a package's manual asks its users to write around a neuron."""

    def __init__(self, neuron: nn.Module, start: Callable[[Any], Any]) -> None:
        super().__init__()
        self.feed, self.neuron, self.start = nn.Linear(WIDTH, WIDTH), neuron, start

    def forward(self, xs: Tensor) -> Tensor:
        state = self.start(self.neuron)
        state = state if isinstance(state, tuple) else (state,)
        spikes = []
        for step in range(xs.size(0)):
            spike, *state = self.neuron(self.feed(xs[step]), *state)
            spikes.append(spike)
        return torch.stack(spikes)


class Stateful(nn.Module):
    """The same, for a neuron that holds its own state."""

    def __init__(self, neuron: nn.Module) -> None:
        super().__init__()
        self.feed, self.neuron = nn.Linear(WIDTH, WIDTH), neuron

    def forward(self, xs: Tensor) -> Tensor:
        self.neuron.reset()
        return torch.stack([self.neuron(self.feed(x)) for x in xs])


class Reset(nn.Module):
    """A layer that keeps its state between calls, made to start afresh."""

    def __init__(self, layer: nn.Module, method: str) -> None:
        super().__init__()
        self.layer, self.method = layer, method

    def forward(self, xs: Tensor) -> Any:
        getattr(self.layer, self.method)()
        return self.layer(xs)


def _ncps() -> Iterator[Model]:
    layers, wirings = map(importlib.import_module, ("ncps.torch", "ncps.wirings"))
    for mode in ("default", "pure", "no_gate"):
        yield Model(
            "ncps", f"CfC {mode}", functools.partial(layers.CfC, WIDTH, WIDTH, mode=mode), True
        )
    yield Model(
        "ncps", "CfC mixed memory", lambda: layers.CfC(WIDTH, WIDTH, mixed_memory=True), True
    )
    yield Model("ncps", "CfC wired", lambda: layers.CfC(WIDTH, wirings.AutoNCP(WIDTH, 4)), True)
    yield Model("ncps", "LTC", lambda: layers.LTC(WIDTH, wirings.AutoNCP(WIDTH, 4)), True)


def _snntorch() -> Iterator[Model]:
    snn = importlib.import_module("snntorch")
    neurons = {
        "Leaky": lambda: snn.Leaky(0.9, learn_beta=True),
        "Leaky, reset to zero": lambda: snn.Leaky(0.9, reset_mechanism="zero"),
        "Synaptic": lambda: snn.Synaptic(0.8, 0.9),
        "Alpha": lambda: snn.Alpha(0.9, 0.8),
        "Lapicque": lambda: snn.Lapicque(beta=0.9),
        "RLeaky": lambda: snn.RLeaky(0.9, linear_features=WIDTH),
        "RSynaptic": lambda: snn.RSynaptic(0.8, 0.9, linear_features=WIDTH),
        "SLSTM": lambda: snn.SLSTM(WIDTH, WIDTH, threshold=0.05),
    }
    for name, neuron in neurons.items():
        yield Model(
            "snntorch", name, lambda neuron=neuron: Stepped(neuron(), lambda n: n.reset_mem())
        )


def _norse() -> Iterator[Model]:
    norse = importlib.import_module("norse.torch")
    for name in ("LIF", "LI", "IAF", "LIFEx", "LIFAdEx", "LSNN"):
        yield Model("norse", name, getattr(norse, name))
    for name in ("LIFRecurrent", "LIFExRecurrent", "LIFAdExRecurrent", "LSNNRecurrent"):
        yield Model("norse", name, functools.partial(getattr(norse, name), WIDTH, WIDTH))


def _spikingjelly() -> Iterator[Model]:
    neuron = importlib.import_module("spikingjelly.activation_based.neuron")
    for name in ("IF", "LIF", "ParametricLIF", "QIF", "EIF", "Izhikevich", "KLIF"):
        node = getattr(neuron, f"{name}Node")
        yield Model("spikingjelly", f"{name}Node", lambda node=node: Stateful(node()))
        yield Model(
            "spikingjelly",
            f"{name}Node, multi-step",
            lambda node=node: Reset(node(step_mode="m"), "reset"),
        )


def _sinabs() -> Iterator[Model]:
    layers = importlib.import_module("sinabs.layers")
    neurons = {
        "LIF": lambda: layers.LIF(tau_mem=10.0, tau_syn=5.0),
        "IAF": layers.IAF,
        "ALIF": lambda: layers.ALIF(tau_mem=10.0, tau_adapt=20.0),
        "ExpLeak": lambda: layers.ExpLeak(tau_mem=10.0),
        "LIFRecurrent": lambda: layers.LIFRecurrent(10.0, nn.Linear(WIDTH, WIDTH)),
    }
    for name, neuron in neurons.items():
        yield Model("sinabs", name, lambda neuron=neuron: Reset(neuron(), "reset_states"), True)


def _torchrecurrent() -> Iterator[Model]:
    package = importlib.import_module("torchrecurrent")
    for name in dir(package):
        if hasattr(package, f"{name}Cell"):
            yield Model(
                "torchrecurrent", name, functools.partial(getattr(package, name), WIDTH, WIDTH)
            )


def _others() -> Iterator[Model]:
    fields, spiking, dnc = map(importlib.import_module, ("neuralfields", "pytorch_spiking", "dnc"))
    yield Model("neuralfields", "NeuralField", lambda: fields.NeuralField(WIDTH, WIDTH), True)
    yield Model("pytorch-spiking", "Lowpass", lambda: spiking.Lowpass(0.01, WIDTH), True)
    yield Model("dnc", "DNC", lambda: dnc.DNC(WIDTH, WIDTH, nr_cells=5, cell_size=8), True)


def models() -> Iterator[Model]:
    for source in (_ncps, _snntorch, _norse, _spikingjelly, _sinabs, _torchrecurrent, _others):
        yield from source()
