"""Records a neuron's methods, and finds or builds their kernel."""

import sys
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._capture.tracing.function_filter import FunctionFilter
from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._errors import CaptureError, Line, Refusal
from loopfuse._plan.recording import Input, Role
from loopfuse.events._detached import find_cut
from loopfuse.events._kernels import Signature, find_kernel
from loopfuse.events._neuron import Neuron
from loopfuse.events._tables import Population

aten = torch.ops.aten

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default)


class _NeuronRecorder(Recorder):
    """Notes each call's line, for errors and for the generated code."""

    def __init__(self) -> None:
        super().__init__(Line("", 0))
        self.captures_unknown = True
        self.file = ""  # of the method that is running

    def record(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename != self.file:
            frame = frame.f_back
        if frame is not None:
            self.line = Line(self.file, frame.f_lineno)
        if not torch._C._is_fwd_grad_enabled():  # which `no_grad` leaves on
            raise Refusal(
                "a custom autograd.Function or inference_mode would make the gradients inexact",
                "use plain operations",
            )
        if op is aten._local_scalar_dense.default:
            raise Refusal("a tensor is read as a Python value", "use torch.where")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Refusal("a neuron cannot draw random numbers", "give the noise as input spikes")
        if op is aten.detach.default and self._is_parameter(args[0]):
            return args[0].detach()  # if it is used, it becomes a parameter that does not learn
        if op in _RANGES:
            return op(*args, **kwargs)  # a value per neuron, and so a parameter like any other
        return super().record(op, *args, **kwargs)

    def _is_fresh(self, tensor: Tensor) -> bool:
        """Whether a factory has just made it: PyTorch detaches those before it returns them."""
        if not self.recording.calls or self.recording.calls[-1].results != [self.index(tensor)]:
            return False
        call = self.recording.calls[-1]
        takes_type = call.name.endswith("_like") or call.name.startswith("aten::new_")
        return takes_type or not list(call.operands())

    def _is_parameter(self, tensor: Tensor) -> bool:
        """Whether it is one, or is computed from parameters alone."""
        index = self.index(tensor)
        varying = self.inputs - self.constants.keys()
        return not self._is_fresh(tensor) and index not in self.recording.dependents(varying)

    def refuse_cuts(self, varying: list[int], outputs: list[int]) -> None:
        learnt = [index for index, tensor in self.constants.items() if tensor.requires_grad]
        if cut := find_cut(self.recording, varying + learnt, outputs):
            self.line = cut.line
            raise Refusal(
                "a value is detached or computed under no_grad, so the gradients would be inexact",
                "detach only comparisons and parameters",
            )


class _NeuronFilter(FunctionFilter):
    """Shows the recorder a `detach_`, which never reaches the dispatcher."""

    def __init__(self, recorder: _NeuronRecorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (Tensor.detach_, torch.detach_):
            self.recorder.alias(args[0], args[0].detach())
        return super().__torch_function__(func, types, args, kwargs)


class _Methods:
    """Calls a neuron's methods on stand-ins, and lists the results as src/events/model.h says."""

    def __init__(
        self,
        neuron: Neuron,
        recorder: _NeuronRecorder,
        population: Population,
        initial: dict[str, Tensor],
        weights: Tensor,
    ) -> None:
        self.neuron, self.recorder, self.population = neuron, recorder, population
        self.states = {name: self._stand_in(value.is_complex()) for name, value in initial.items()}
        self.weight = self._stand_in(weights.is_complex(), *weights.shape[1:])
        for name, tensor in {"w": self.weight, **self.states}.items():
            recorder.name(tensor, name)

    def outputs(self) -> tuple[list[int], int]:
        """The tensors of the recording, and how many of them are conditions."""
        rates = self._changes("dynamics", self._call("dynamics"), dict.fromkeys(self.states, 0.0))
        arrival = self._changes("on_spike", self._on_spike(), self.states)
        firing = [self._condition("threshold", self._call("threshold"))]
        firing += self._changes("reset", self._call("reset"), self.states)
        outputs, switches = rates + arrival + firing, list(self._call("switches"))
        for switch in switches:
            if not isinstance(switch, tuple | list) or len(switch) != 2:
                raise TypeError(f"{self._name('switches')} must return (condition, changes) pairs")
            outputs.append(self._condition("switches", switch[0]))
            outputs += self._changes("switches", switch[1], self.states)
        return outputs, 1 + len(switches)

    def _on_spike(self) -> Any:
        try:
            return self._call("on_spike", self.weight)
        except (RuntimeError, ValueError) as error:
            is_about_shapes = "must match the size" in str(error) or "to unpack" in str(error)
            if self.weight.dim() == 1 or not is_about_shapes:
                raise
            raise Refusal(
                f"on_spike fails for a `w` of shape {tuple(self.weight.shape)} ({error})",
                "a synapse's numbers are `w[..., 0]`, `w[..., 1]` and so on",
            ) from error

    def _stand_in(self, is_complex: bool, *numbers: int) -> Tensor:
        dtype = torch.complex128 if is_complex else torch.float64
        shape = self.population.neurons, *numbers
        return self.recorder.add_input(torch.full(shape, torch.nan, dtype=dtype, device="cpu"))

    def _name(self, method: str) -> str:
        return f"{type(self.neuron).__name__}.{method}"

    def _call(self, method: str, *arguments: Tensor) -> Any:
        function = getattr(self.neuron, method)
        self.recorder.file = function.__code__.co_filename if hasattr(function, "__code__") else ""
        x = SimpleNamespace(**self.states)
        with _NeuronFilter(self.recorder), self.recorder:
            result = function(x, *arguments)
        if self.recorder.edited_inputs() or any(
            vars(x)[k] is not v for k, v in self.states.items()
        ):
            raise Refusal(f"{method} edits a state or parameter in place", "return the new value")
        return result

    def _index(self, method: str, value: Any, state: str | None = None) -> int:
        """Of a condition, or of a state's rate or new value."""
        if isinstance(value, int | float | complex):
            dtype = torch.complex128 if isinstance(value, complex) else torch.float64
            with FunctionFilter(), self.recorder:
                value = torch.full((), value, dtype=dtype, device="cpu")
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{self._name(method)} must give tensors or numbers, not {type(value).__name__}"
            )
        self.recorder.index(value)  # so that a parameter of the wrong shape can be named
        is_column = value.shape == (self.population.neurons, 1)  # the core tells what it is along
        if not (self.population.fits(value) or is_column):
            raise Refusal(
                f"{method} gives a value of shape {tuple(value.shape)}, not one element per neuron",
                "index a synapse's numbers as `w[..., 0]`, and keep the neurons on the last axis",
            )
        is_complex = state is not None and self.states[state].is_complex()
        if value.is_complex() and not is_complex:
            raise TypeError(
                f"{self._name(method)} gives a complex value for the real state {state!r}. Take "
                "its `.real` or `.imag`, or give the state a complex initial value, such as 0j"
            )
        if is_complex and not value.is_complex():
            with FunctionFilter(), self.recorder:
                value = value.to(torch.complex128)
        return self.recorder.index(value)

    def _condition(self, method: str, value: Any) -> int:
        if isinstance(value, complex) or (isinstance(value, Tensor) and value.is_complex()):
            raise TypeError(f"{self._name(method)} must give a real condition, not a complex one")
        if isinstance(value, Tensor) and not value.is_floating_point():
            raise TypeError(
                f"{self._name(method)} must give a condition that rises through zero, such as "
                "`x.v - 1`, not a comparison"
            )
        return self._index(method, value)

    def _changes(self, method: str, changes: Any, defaults: Mapping[str, Any]) -> list[int]:
        if not isinstance(changes, Mapping):
            raise TypeError(f"{self._name(method)} must give a dict, not {type(changes).__name__}")
        if unknown := [name for name in changes if name not in defaults]:
            raise ValueError(
                f"{self._name(method)} sets {unknown[0]!r}, but the states are {list(defaults)}"
            )
        return [self._index(method, changes.get(name, old), name) for name, old in defaults.items()]


def _held_states(neuron: Neuron) -> list[int] | None:
    if neuron.held is None:
        return None
    names = list(neuron.state)
    held = [neuron.held] if isinstance(neuron.held, str) else neuron.held
    if unknown := [name for name in held if name not in names]:
        raise ValueError(f"`held` names {unknown[0]!r}, but the states are {names}")
    return [names.index(name) for name in held]


def _parameters(neuron: Neuron, recorder: Recorder, population: Population) -> dict[str, Tensor]:
    named = [*vars(neuron).items(), *neuron.named_parameters(), *neuron.named_buffers()]
    names = {id(value): name for name, value in named}
    parameters = {}
    for position, tensor in enumerate(recorder.constants.values()):
        recorder.name(tensor, names.get(id(tensor), ""))
        name = f"{type(neuron).__name__}.{names.get(id(tensor), f'<tensor {position}>')}"
        population.check(name, tensor)
        parameters[name] = tensor
    return parameters


def record(
    neuron: Neuron,
    population: Population,
    initial: dict[str, Tensor],
    weights: Tensor,
    refractory: Tensor | None,
) -> tuple[_core.CompiledNeuron, dict[str, Tensor]]:
    """The neuron's kernel, and the parameters that it reads, by name and in its order.

    The methods run on every call, so the kernel follows any change to the neuron. Of the `initial`
    states and the list of `weights`, only the types and the numbers per synapse matter.
    """
    with torch.inference_mode(False), torch.enable_grad():
        recorder = _NeuronRecorder()
        try:
            methods = _Methods(neuron, recorder, population, initial, weights)
            varying = list(map(recorder.index, (*methods.states.values(), methods.weight)))
            outputs, conditions = methods.outputs()
            parameters = _parameters(neuron, recorder, population)
            recorder.refuse_cuts(varying, outputs)
            inputs = [Input(index, Role.SEQUENCE) for index in varying]
            inputs += [Input(index, Role.INVARIANT) for index in recorder.constants]
            if refractory is not None:
                inputs.append(Input(recorder.index(recorder.add_input(refractory)), Role.INVARIANT))
                parameters["refractory"] = refractory
            is_complex = [recorder.sample(port.tensor).is_complex() for port in inputs]
            signature = Signature(
                len(initial), conditions, is_complex, refractory is not None, _held_states(neuron)
            )
            kernel, numbers = find_kernel(recorder.recording, inputs, outputs, signature)
            return kernel, numbers | parameters
        except RuntimeError as error:
            _parameters(neuron, recorder, population)  # a wrong shape explains itself better
            if "is ambiguous" not in str(error):
                raise
            reason = "`if` cannot branch on a tensor here; use torch.where"
            raise _failure(neuron, Line(recorder.file, recorder.line.number), reason) from error
        except Refusal as refusal:
            _parameters(neuron, recorder, population)
            raise _failure(neuron, recorder.line, f"{refusal.reason}; {refusal.advice}") from None
        except _core.Unsupported as unsupported:
            reason, call = unsupported.args
            line = recorder.recording.calls[call].line if call >= 0 else Line("", 0)
            raise _failure(neuron, line, reason) from None


def _failure(neuron: Neuron, line: Line, reason: str) -> CaptureError:
    place = f"{line.file}:{line.number}: " if line.number else ""
    return CaptureError(f"{place}{type(neuron).__name__} cannot be compiled: {reason}")
