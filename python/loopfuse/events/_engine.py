"""The event engine of the core, joined to PyTorch's autograd."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from loopfuse import _core


@dataclass
class Job:
    """What a run needs that has no gradient."""

    neuron: _core.CompiledNeuron
    inputs: int
    neurons: int
    sources: Tensor
    positions: Tensor | None
    t_end: float
    rtol: float
    atol: float
    max_spikes: int


class Arrays(NamedTuple):
    """The rest, or its gradients: contiguous and in float64."""

    times: Tensor
    weights: Tensor  # (synapses, numbers)
    delays: Tensor | None
    parameters: Tensor | None  # (1 or batch, 1 or neurons, parameters)
    initial: Tensor  # (1 or batch, 1 or neurons, states)
    sample_times: Tensor


def run(job: Job, arrays: Arrays) -> tuple[Tensor, Tensor, Tensor, _core.Simulation]:
    """The spikes' times and neurons, the samples, and the simulation that gave them."""
    if any(a is not None and forward_ad.unpack_dual(a).tangent is not None for a in arrays):
        raise RuntimeError("loopfuse.events has no forward-mode derivatives")
    learns = torch.is_grad_enabled() and any(a is not None and a.requires_grad for a in arrays)
    rows = len(arrays.times)
    samples = arrays.times.new_empty(rows, len(arrays.sample_times), job.neurons, job.neuron.states)
    simulation = _core.Simulation(job, arrays, samples, learns, torch.get_num_threads())
    times = arrays.times.new_empty(rows, simulation.most_spikes())
    neurons = torch.empty_like(times, dtype=torch.int64)
    simulation.copy_spikes(times, neurons)
    if learns:
        times, samples = _Differentiable.apply(_Outcome(simulation, times, samples), *arrays)
    return times, neurons, samples, simulation


@dataclass
class _Outcome:
    simulation: _core.Simulation
    times: Tensor
    samples: Tensor


class _Differentiable(torch.autograd.Function):
    """Makes the results of a finished simulation depend on its arrays."""

    @staticmethod
    def forward(ctx: Any, outcome: _Outcome, *arrays: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        ctx.shapes = [None if array is None else array.shape for array in arrays]
        ctx.simulation = outcome.simulation
        return outcome.times, outcome.samples

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("loopfuse.events has no second derivatives: leave out create_graph")
        if ctx.simulation is None:
            raise RuntimeError("backward has freed this simulation's tape: pass retain_graph=True")
        zeros: list[Any] = [
            None if shape is None else torch.zeros(shape, dtype=torch.float64, device="cpu")
            for shape in ctx.shapes
        ]
        found = Arrays(*zeros)
        if not Arrays(*ctx.needs_input_grad[1:]).parameters:
            found = found._replace(parameters=None)  # which spares most of the work
        spikes, samples = (
            None if gradient is None else gradient.contiguous() for gradient in given
        )
        ctx.simulation.backward(spikes, samples, found, torch.get_num_threads())
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            ctx.simulation = None
        return None, *found
