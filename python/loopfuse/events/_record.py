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
from loopfuse.events._kernels import Signature, find_kernel
from loopfuse.events._neuron import Neuron

aten = torch.ops.aten

_RANGES = (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default)


class _NeuronRecorder(Recorder):
    """Notes each call's line, for errors and for the generated code."""

    def __init__(self) -> None:
        super().__init__(Line("", 0))
        self.captures_unknown = True
        self.file = ""  # of the method that is running
        self._detached: list[tuple[Tensor, int, Line]] = []

    def record(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code.co_filename != self.file:
            frame = frame.f_back
        if frame is not None:
            self.line = Line(self.file, frame.f_lineno)
        if not torch.is_grad_enabled():
            raise Refusal(
                "a custom autograd.Function or no_grad would make the gradients inexact",
                "use plain operations",
            )
        if op is aten._local_scalar_dense.default:
            raise Refusal("a tensor is read as a Python value", "use torch.where")
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Refusal("a neuron cannot draw random numbers", "give the noise as input spikes")
        if op is aten.detach.default and not self._is_fresh(args[0]):
            return self._detach(args[0])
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

    def _detach(self, tensor: Tensor) -> Tensor:
        """Autograd detaches too, so the result counts only if it is used, as a new parameter."""
        result = tensor.detach()
        self._detached.append((result, self.index(tensor), self.line))
        return result

    def refuse_detached(self, varying: list[int]) -> None:
        used = {id(tensor) for tensor in self.constants.values()}
        for result, source, line in self._detached:
            if id(result) in used and source in self.recording.dependents(varying):
                self.line = line
                raise Refusal(
                    "a state or weight is detached, so the gradients would be inexact",
                    "remove the `detach`",
                )


class _Methods:
    """Calls a neuron's methods on stand-ins, and lists the results as src/events/model.h says."""

    def __init__(self, neuron: Neuron, recorder: _NeuronRecorder, neurons: int) -> None:
        self.neuron, self.recorder = neuron, recorder
        shape = len(neuron.state) + 1, neurons
        blanks = torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")
        *states, self.weight = map(recorder.add_input, blanks)
        self.states = dict(zip(neuron.state, states, strict=True))
        for name, tensor in {"w": self.weight, **self.states}.items():
            recorder.name(tensor, name)

    def outputs(self) -> tuple[list[int], int]:
        """The tensors of the recording, and how many of them are conditions."""
        rates = self._changes("dynamics", self._call("dynamics"), dict.fromkeys(self.states, 0.0))
        arrival = self._changes("on_spike", self._call("on_spike", self.weight), self.states)
        firing = [self._condition("threshold", self._call("threshold"))]
        firing += self._changes("reset", self._call("reset"), self.states)
        outputs, switches = rates + arrival + firing, list(self._call("switches"))
        for switch in switches:
            if not isinstance(switch, tuple | list) or len(switch) != 2:
                raise TypeError(f"{self._name('switches')} must return (condition, changes) pairs")
            outputs.append(self._condition("switches", switch[0]))
            outputs += self._changes("switches", switch[1], self.states)
        return outputs, 1 + len(switches)

    def _name(self, method: str) -> str:
        return f"{type(self.neuron).__name__}.{method}"

    def _call(self, method: str, *arguments: Tensor) -> Any:
        function = getattr(self.neuron, method)
        self.recorder.file = function.__code__.co_filename if hasattr(function, "__code__") else ""
        x = SimpleNamespace(**self.states)
        with FunctionFilter(), self.recorder:
            result = function(x, *arguments)
        if self.recorder.edited_inputs() or any(
            vars(x)[k] is not v for k, v in self.states.items()
        ):
            raise Refusal(f"{method} edits a state or parameter in place", "return the new value")
        return result

    def _index(self, method: str, value: Any) -> int:
        if isinstance(value, int | float):
            with FunctionFilter(), self.recorder:
                value = torch.full((), value, dtype=torch.float64, device="cpu")
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{self._name(method)} must give tensors or numbers, not {type(value).__name__}"
            )
        return self.recorder.index(value)

    def _condition(self, method: str, value: Any) -> int:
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
        return [self._index(method, changes.get(name, old)) for name, old in defaults.items()]


def _held_states(neuron: Neuron) -> list[int] | None:
    if neuron.held is None:
        return None
    names = list(neuron.state)
    held = [neuron.held] if isinstance(neuron.held, str) else neuron.held
    if unknown := [name for name in held if name not in names]:
        raise ValueError(f"`held` names {unknown[0]!r}, but the states are {names}")
    return [names.index(name) for name in held]


def check_per_neuron(name: str, value: Tensor, neurons: int) -> None:
    if value.shape not in ((), (1,), (neurons,)):
        raise ValueError(
            f"{name} must be a scalar or hold one value for each of the {neurons} neurons, "
            f"but its shape is {tuple(value.shape)}"
        )


def _parameters(neuron: Neuron, recorder: Recorder, neurons: int) -> dict[str, Tensor]:
    named = [*vars(neuron).items(), *neuron.named_parameters(), *neuron.named_buffers()]
    names = {id(value): name for name, value in named}
    parameters = {}
    for position, tensor in enumerate(recorder.constants.values()):
        recorder.name(tensor, names.get(id(tensor), ""))
        name = f"{type(neuron).__name__}.{names.get(id(tensor), f'<tensor {position}>')}"
        check_per_neuron(name, tensor, neurons)
        parameters[name] = tensor
    return parameters


def record(
    neuron: Neuron, neurons: int, refractory: Tensor | None
) -> tuple[_core.CompiledNeuron, dict[str, Tensor]]:
    """The neuron's kernel, and the parameters that it reads, by name and in its order.

    The methods run on every call, so the kernel follows any change to the neuron.
    """
    if not isinstance(neuron.state, Mapping) or not neuron.state:
        raise ValueError(f"{type(neuron).__name__}.state must map names to initial values")
    with torch.inference_mode(False), torch.enable_grad():
        recorder = _NeuronRecorder()
        try:
            methods = _Methods(neuron, recorder, neurons)
            outputs, conditions = methods.outputs()
            parameters = _parameters(neuron, recorder, neurons)
            varying = list(map(recorder.index, (*methods.states.values(), methods.weight)))
            recorder.refuse_detached(varying)
            inputs = [Input(index, Role.SEQUENCE) for index in varying]
            inputs += [Input(index, Role.INVARIANT) for index in recorder.constants]
            if refractory is not None:
                inputs.append(Input(recorder.index(recorder.add_input(refractory)), Role.INVARIANT))
                parameters["refractory"] = refractory
            signature = Signature(
                len(neuron.state), conditions, neurons, refractory is not None, _held_states(neuron)
            )
            kernel, numbers = find_kernel(recorder.recording, inputs, outputs, signature)
            return kernel, numbers | parameters
        except RuntimeError as error:
            _parameters(neuron, recorder, neurons)  # one of the wrong shape explains itself better
            if "is ambiguous" not in str(error):
                raise
            reason = "`if` cannot branch on a tensor here; use torch.where"
            raise _failure(neuron, Line(recorder.file, recorder.line.number), reason) from error
        except Refusal as refusal:
            raise _failure(neuron, recorder.line, f"{refusal.reason}; {refusal.advice}") from None
        except _core.Unsupported as unsupported:
            reason, call = unsupported.args
            line = recorder.recording.calls[call].line if call >= 0 else Line("", 0)
            raise _failure(neuron, line, reason) from None


def _failure(neuron: Neuron, line: Line, reason: str) -> CaptureError:
    place = f"{line.file}:{line.number}: " if line.number else ""
    return CaptureError(f"{place}{type(neuron).__name__} cannot be compiled: {reason}")
