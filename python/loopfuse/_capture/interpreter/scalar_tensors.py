"""Goes between Python numbers and 0-d tensors."""

from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._plan.scalars import Scalar


def as_tensor(interpreter: Interpreter, number: Any, dtype: torch.dtype) -> Tensor:
    """A 0-d input that holds the number, so that another value needs no other kernel."""
    if not isinstance(number, Scalar):
        return torch.full((), number, dtype=dtype)
    recorder = interpreter.recorder
    with recorder.paused():
        sample = torch.tensor(number.value, dtype=dtype)
    stand_in = recorder.add_input(sample)
    recorder.numbers[recorder.index(stand_in)] = number
    return stand_in


def numbers_to_tensors(interpreter: Interpreter, values: list[Any]) -> list[Any]:
    peers = [value for value in values if isinstance(value, Tensor)]
    if not peers:
        return values
    peer = next((tensor for tensor in peers if tensor.is_floating_point()), peers[0])

    def convert(number: Scalar) -> Any:
        if peer.is_floating_point():
            return as_tensor(interpreter, number, peer.dtype)
        interpreter.world.assume_type(number)
        dtype = torch.result_type(peer, number.value)
        if dtype.is_floating_point or dtype is torch.bool:
            return as_tensor(interpreter, number, dtype)
        # The number need not fit a narrow integer, but must not widen the result.
        return (
            as_tensor(interpreter, number, torch.int64)
            if peer.dim() or dtype is torch.int64
            else number
        )

    return [convert(value) if isinstance(value, Scalar) else value for value in values]


def number_in(interpreter: Interpreter, tensor: Tensor) -> Scalar:
    """`tensor.item()`. The plan refuses it later unless the tensor is the same at every step."""
    if (number := interpreter.buffers.as_number(tensor)) is not None:
        return number
    with interpreter.recorder.paused():
        value = tensor.item()
    scalar = Scalar(value, False, tensor=interpreter.recorder.index(tensor))
    interpreter.world.extracted.append((scalar, interpreter.recorder.line))
    return scalar
