"""Finds or builds the kernel of a recorded neuron.

Python floats are compiled in at first. One that is then seen to change becomes a parameter, so that
annealing it does not compile at every step.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._plan.recording import Call, Input, Recording, Ref, Role, TensorInfo

# The arguments for which these ops take a tensor as readily as a number.
_TAKE_TENSORS = {
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge"), ("other",)),
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max"), ("min", "max")),
    **dict.fromkeys(("full", "full_like", "new_full"), ("fill_value",)),
    "scalar_tensor": ("s",),
    "remainder": ("other",),
    "pow": ("self", "exponent"),
}
_MOST_REMEMBERED = 256  # recordings: far more than a program has kinds of neuron

_kernels: dict[str, _core.CompiledNeuron] = {}
# For each recording without its floats: their first values, or None for those that have changed.
_floats: dict[str, list[complex | None]] = {}


class Signature(NamedTuple):
    """See src/events/model.h."""

    states: int
    conditions: int
    is_complex: list[bool]
    is_refractory: bool
    held: list[int] | None


def _remember(table: dict[str, Any], key: str, value: Any) -> None:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


def _changing_floats(recording: Recording, outputs: list[int]) -> list[tuple[Call, str]]:
    """Each call and argument whose float has differed between recordings of the same code."""
    places = [
        (call, name)
        for call in recording.calls
        for name in _TAKE_TENSORS.get(call.name.removeprefix("aten::").removesuffix("_"), ())
        if isinstance(call.arguments.get(name), float | complex)
    ]
    code = [(call.name, call.line) for call in recording.calls]
    key = repr((code, outputs, [(call.results, name) for call, name in places]))
    values = [call.arguments[name] for call, name in places]
    earlier = _floats.get(key, values)
    steady = [old if old == new else None for old, new in zip(earlier, values, strict=True)]
    _remember(_floats, key, steady)
    return [place for place, value in zip(places, steady, strict=True) if value is None]


def _make_input(recording: Recording, call: Call, name: str) -> tuple[Input, Tensor]:
    """Puts a new input in the place of a float, rounded as the call would round it."""
    dtypes = [recording.tensors[index].dtype for index in (*call.operands(), *call.results)]
    is_double = torch.float64 in dtypes or torch.complex128 in dtypes
    dtype = torch.float64 if is_double else torch.float32
    if isinstance(call.arguments[name], complex):
        dtype = dtype.to_complex()
    value = torch.tensor(call.arguments[name], dtype=dtype, device="cpu")
    index = len(recording.tensors)
    recording.tensors.append(TensorInfo(dtype, (), index))
    call.arguments[name] = Ref(index)
    return Input(index, Role.INVARIANT), value


def find_kernel(
    recording: Recording, inputs: list[Input], outputs: list[int], signature: Signature
) -> tuple[_core.CompiledNeuron, dict[str, Tensor]]:
    """The kernel, and the floats that it reads ahead of the recording's own parameters."""
    numbers: dict[str, Tensor] = {}
    for call, name in _changing_floats(recording, outputs):
        port, value = _make_input(recording, call, name)
        position = signature.states + 1 + len(numbers)
        inputs.insert(position, port)
        signature.is_complex.insert(position, value.is_complex())
        numbers[f"number {len(numbers)}, on line {call.line.number},"] = value
    description = recording.for_core(inputs, outputs)
    key = repr((description, signature))
    kernel = _kernels.get(key)
    if kernel is None:
        kernel = _core.CompiledNeuron(_core.lower(description), *signature)
        _remember(_kernels, key, kernel)
    return kernel, numbers
