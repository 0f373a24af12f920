"""`loopfuse.events.simulate`, which checks its arguments, and its result."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Complex
from typing import Any

import torch
from torch import Tensor

from loopfuse.events import _engine
from loopfuse.events._neuron import Neuron, Value
from loopfuse.events._record import record
from loopfuse.events._synapses import list_synapses
from loopfuse.events._tables import Population, read_table, real_parts, table

# The default budget, which is meant to end a runaway network within seconds.
_MOST_SPIKES = 1_000_000
_MOST_ARRIVALS = 50_000_000


@dataclass(frozen=True)
class Run:
    """What a batch of networks did."""

    times: Tensor  #: (batch, k): the spikes in time order, padded with inf
    neurons: Tensor  #: (batch, k): who sent each, padded with -1
    samples: dict[str, Tensor]  #: for each state, (batch, samples, neurons)
    _count: int  # of neurons
    _arrivals: int  # how many times a spike reached a synapse, in the whole batch
    _tape_bytes: int

    def first_spikes(self) -> Tensor:
        """(batch, neurons): each neuron's first spike time, or inf if it stayed silent."""
        rows, width = self.times.shape
        order = torch.arange(width, device="cpu").expand(rows, width)
        first = self.neurons.new_full((rows, self._count + 1), width)
        first.scatter_reduce_(1, self.neurons + 1, order, "amin")
        return torch.nn.functional.pad(self.times, (0, 1), value=math.inf).gather(1, first[:, 1:])


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array_interface__")


def _tensor(
    name: str, value: Any, takes_numbers: bool = False, takes_complex: bool = False
) -> Tensor:
    if takes_numbers and (isinstance(value, Complex | list | tuple) or _is_array(value)):
        is_complex = torch.tensor(value, device="cpu").is_complex()
        dtype = torch.complex128 if is_complex else torch.float64
        value = torch.tensor(value, dtype=dtype, device="cpu")
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.is_complex() and not takes_complex:
        raise TypeError(f"{name} must be real, not {value.dtype}")
    if value.device.type != "cpu":
        raise ValueError(f"the event engine runs on the CPU, but {name} is on {value.device}")
    return value


def _doubles(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64).resolve_neg().contiguous()


def _input_spikes(inputs: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(inputs, tuple | list) or len(inputs) != 2:
        raise TypeError("inputs must be a pair of tensors, (times, sources)")
    times, sources = _tensor("times", inputs[0]), _tensor("sources", inputs[1])
    if times.dim() != 2 or times.shape != sources.shape:
        raise ValueError(
            "times and sources must both have the shape (batch, n), "
            f"not {tuple(times.shape)} and {tuple(sources.shape)}"
        )
    if sources.numel() and (sources.is_floating_point() or sources.dtype == torch.bool):
        raise TypeError(f"sources must hold integers, not {sources.dtype}")
    return times, sources.to(torch.int64).contiguous()


def _weight(weight: Any) -> Tensor:
    if isinstance(weight, tuple | list) and all(isinstance(each, Tensor) for each in weight):
        raise TypeError(
            "weight must be one tensor; to give each synapse several numbers, "
            "join them with torch.stack(..., dim=-1)"
        )
    matrix = _tensor("weight", weight, takes_complex=True)
    shape = matrix.shape
    if len(shape) not in (2, 3) or 0 in shape or shape[1] > shape[0]:
        raise ValueError(
            "weight must have the shape (inputs + neurons, neurons), or "
            f"(inputs + neurons, neurons, numbers), not {tuple(shape)}"
        )
    return matrix


def _sample_times(sample_at: Any, t_end: float) -> Tensor:
    times = _tensor("sample_at", [] if sample_at is None else sample_at, takes_numbers=True)
    if times.dim() != 1:
        raise ValueError(f"sample_at must have one axis, but its shape is {tuple(times.shape)}")
    if not len(times):
        return _doubles(times)
    if not ((times >= 0) & (times <= t_end)).all():
        raise ValueError(f"sample_at must lie between 0 and t_end, which is {t_end}")
    # In float32, t_end itself may have been rounded up. Adding zero removes a minus zero.
    times = _doubles(times)
    return times - (times.detach() - t_end).clamp(min=0) + 0.0


def _refractory_period(refractory: Value | None, population: Population) -> Tensor | None:
    if refractory is None:
        return None
    period = _tensor("refractory", refractory, takes_numbers=True)
    population.check("refractory", period)
    if not ((period >= 0) & period.isfinite()).all():
        raise ValueError("refractory must be finite and not negative")
    return period


def _initial_states(neuron: Neuron, population: Population) -> dict[str, Tensor]:
    if not isinstance(neuron.state, Mapping) or not neuron.state:
        raise ValueError(f"{type(neuron).__name__}.state must map names to initial values")
    initial = {}
    for state, value in neuron.state.items():
        name = f"the initial value of {state!r}"
        initial[state] = _tensor(name, value, takes_numbers=True, takes_complex=True)
        population.check(name, initial[state])
    return initial


def _initial_table(initial: dict[str, Tensor], states: int) -> Tensor:
    """The kernel's own states, which come last, start at zero."""
    own = table({f"the initial value of {state!r}": value for state, value in initial.items()})
    return torch.nn.functional.pad(own, (0, states - own.shape[-1]))


def _weight_table(weights: Tensor) -> Tensor:
    """A row for each synapse, with its real parts before any imaginary ones."""
    rows = weights if weights.dim() == 2 else weights[:, None]
    return torch.cat(real_parts(rows), dim=1) if rows.is_complex() else rows


def simulate(
    neuron: Neuron,
    inputs: tuple[Tensor, Tensor],
    weight: Tensor,
    delay: Value | None,
    t_end: float,
    *,
    mask: Tensor | None = None,
    sample_at: Tensor | list[float] | None = None,
    refractory: Value | None = None,
    max_spikes: int | None = None,
    rtol: float = 1e-8,
    atol: float = 1e-10,
) -> Run:
    """Run a batch of spiking networks from time 0 to `t_end`, event by event.

    Args:
        neuron: The model that every neuron follows. Its parameters and initial states may differ
            by neuron and by trial.
        inputs: The times and sources of the input spikes, each (batch, n), in any order. An
            infinite time is padding.
        weight: (inputs + neurons, neurons), inputs first; dense or sparse. A zero is a synapse.
            It may be complex, and a third axis gives each synapse several numbers.
        delay: (inputs + neurons, neurons), or one delay for all synapses, or None.
        t_end: When to stop. Events at that very time still happen.
        mask: False where a dense `weight` has no synapse.
        sample_at: Times at which to read every state, after any events at those times.
        refractory: For how long after a spike a neuron cannot fire, and `neuron.held` stand still.
        max_spikes: The budget for each row of the batch. By default it is a million, or as many
            as cause 50 million arrivals if that is fewer.
        rtol: The relative tolerance for a neuron that is not affine.
        atol: The absolute one.

    Returns:
        `.times`, `.neurons`, `.first_spikes()` and `.samples`. Times and samples have gradients.

    Raises:
        TypeError, ValueError: An argument has the wrong type, shape or range.
        CaptureError: The neuron does something that cannot be compiled.
        RuntimeError: The spike budget is spent, or a neuron's state is no longer finite.
    """
    if not isinstance(neuron, Neuron):
        raise TypeError(f"neuron must be a loopfuse.events.Neuron, not {type(neuron).__name__}")
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError("loopfuse.events does not support torch.func transforms")
    times, sources = _input_spikes(inputs)
    weight = _weight(weight)
    if isinstance(t_end, Tensor) and t_end.requires_grad:
        raise ValueError("t_end has no gradient; use sample_at, which has")
    t_end, (senders, neurons) = float(t_end), weight.shape[:2]
    if not 0 <= t_end < math.inf:
        raise ValueError(f"t_end must be finite and not negative, not {t_end}")
    if not (1e-14 <= rtol < 1 and 0 < atol < math.inf):
        raise ValueError(f"rtol must be in [1e-14, 1) and atol positive, not {rtol} and {atol}")
    if max_spikes is not None and not 0 <= max_spikes <= 2**30:
        raise ValueError(f"max_spikes must be between 0 and 2**30, not {max_spikes}")
    positions, weights, delays = list_synapses(
        weight,
        None if delay is None else _tensor("delay", delay, takes_numbers=True),
        None if mask is None else _tensor("mask", mask),
    )
    if max_spikes is None:
        max_spikes = min(_MOST_SPIKES, _MOST_ARRIVALS * senders // max(len(weights), 1))

    population = Population(len(times), neurons)
    initial = _initial_states(neuron, population)
    period = _refractory_period(refractory, population)
    kernel, parameters = record(neuron, population, initial, weights, period)
    job = _engine.Job(
        kernel, senders - neurons, neurons, sources, positions, t_end, rtol, atol, int(max_spikes)
    )
    arrays = _engine.Arrays(
        times=_doubles(times),
        weights=_doubles(_weight_table(weights)),
        delays=None if delays is None else _doubles(delays),
        parameters=_doubles(table(parameters)),
        initial=_doubles(_initial_table(initial, kernel.states)),
        sample_times=_sample_times(sample_at, t_end),
    )
    spike_times, spike_neurons, samples, simulation = _engine.run(job, arrays)

    is_double = times.dtype == torch.float64 or weight.dtype in (torch.float64, torch.complex128)
    dtype = torch.float64 if is_double else torch.float32
    named = {} if sample_at is None else read_table(samples.to(dtype), like=initial)
    return Run(
        spike_times.to(dtype),
        spike_neurons,
        named,
        neurons,
        simulation.arrivals(),
        simulation.tape_bytes(),
    )
