"""How `odeint` calls a right-hand side or an event function, for the recorder."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse._plan.site import Variables
from loopfuse._run.complex_parts import as_complex


class OdeRecipe(NamedTuple):
    """The variables are `func`, `t` and the states, and for an event `signs`.

    An event's result is the least of the function's results times their signs.
    """

    states: int
    is_tuple: bool
    part_axes: tuple[int, ...]  # if the states stand for complex ones
    is_event: bool

    @property
    def arguments(self) -> Sequence[str]:
        return ["t", *(f"y{i}" for i in range(self.states))]

    @property
    def results(self) -> Sequence[str]:
        return self.arguments[:1] if self.is_event else self.arguments[1:]

    def __call__(self, call: Callable[..., Any], variables: Variables, _: None, /) -> None:
        time, *states = map(variables.load, self.arguments)
        # Views, on which the function may turn gradients on, and take them.
        given = [*map(as_complex, states, self.part_axes)] or [y.view_as(y) for y in states]
        packed = tuple(given) if self.is_tuple else given[0]
        result = call(variables.load("func"), time.view_as(time), packed)
        if self.is_event:
            time = call(operator.mul, result, variables.load("signs")).min().to(time.dtype)
        else:
            slopes = call(tuple, result) if self.is_tuple else [result]
            slopes = [_as_tensor(call, *pair) for pair in zip(slopes, given, strict=True)]
            fit = Tensor.reshape if self.is_tuple else Tensor.expand
            states = [call(fit, dy, y.shape) for dy, y in zip(slopes, given, strict=True)]
            states = [*map(_parts, states, given, self.part_axes)] or states
        # Clones make every argument a carry, even where the function returns it unchanged.
        for name, value in zip(self.arguments, [time, *states], strict=True):
            variables.store(name, value.clone())


def _as_tensor(call: Callable[..., Any], slope: Any, state: Tensor) -> Any:
    return slope if isinstance(slope, Tensor) else call(torch.full_like, state, slope)


def _parts(slope: Tensor, state: Tensor, axis: int) -> Tensor:
    slope = slope.to(state.dtype)
    return torch.stack([slope.real, slope.imag], axis)
