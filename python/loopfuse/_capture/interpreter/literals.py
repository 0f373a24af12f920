"""Tensors that a step writes out as nested lists, with tensors or changing numbers in them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import elements_of, plain
from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._errors import Refusal
from loopfuse._plan.scalars import Scalar, value_of, varies


def _nested(interpreter: Interpreter, data: Any, leaf: Callable[[Any], Any]) -> Any:
    if type(data) not in (list, tuple):
        return leaf(data)
    return [_nested(interpreter, part, leaf) for part in elements_of(interpreter, data)]


def _leaves(interpreter: Interpreter, data: Any) -> Iterator[Any]:
    if type(data) not in (list, tuple):
        yield data
        return
    for part in elements_of(interpreter, data):
        yield from _leaves(interpreter, part)


def is_computed(interpreter: Interpreter, data: Any) -> bool:
    """Whether it is a list whose numbers are not known as the step is recorded."""
    is_list = type(data) in (list, tuple)
    return is_list and any(isinstance(x, Tensor) or varies(x) for x in _leaves(interpreter, data))


def _is_taken_whole(leaf: Any, dtype: torch.dtype) -> bool:
    """Whether PyTorch converts it at every step, and does not raise for some values."""
    if isinstance(leaf, Tensor):
        is_float, is_real = leaf.is_floating_point(), leaf.numel() == 1 and not leaf.is_complex()
    else:
        is_float, is_real = (
            isinstance(value_of(leaf), float),
            isinstance(value_of(leaf), int | float),
        )
    return is_real and (dtype.is_floating_point or (dtype is torch.int64 and not is_float))


def make(
    interpreter: Interpreter, function: Any, args: tuple[Any, ...], kwargs: Any, position: int
) -> Tensor:
    """`args[position]` is the list. PyTorch takes only the numbers of its tensors: no gradients."""
    data = args[position]
    before, after = plain(interpreter, args[:position]), plain(interpreter, args[position + 1 :])
    options = plain(interpreter, kwargs)
    sample = _nested(interpreter, data, value_of)
    with interpreter.recorder.paused():  # only its shape and kind are used
        shaped = function(*before, sample, *after, **options)
    leaves = list(_leaves(interpreter, data))
    if len(leaves) != shaped.numel() or not all(_is_taken_whole(x, shaped.dtype) for x in leaves):
        raise Refusal("a tensor is made from a list of tensors or arrays", "use torch.stack")

    def element(leaf: Any) -> Tensor:
        if isinstance(leaf, Scalar):
            interpreter.world.assume_type(leaf)
        if not isinstance(leaf, Tensor):
            leaf = as_tensor(interpreter, leaf, shaped.dtype)
        converted: Tensor = leaf.detach().reshape(()).to(shaped.device, shaped.dtype)
        return converted

    result = torch.stack([element(leaf) for leaf in leaves]).reshape(shaped.shape).clone()
    return result.requires_grad_() if shaped.requires_grad else result
