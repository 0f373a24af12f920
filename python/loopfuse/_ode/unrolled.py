"""A fixed-step solve as plain operations of PyTorch.

A solve of a few steps is quicker so than a launch. One inside a step that is being recorded becomes
part of that step.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.arguments import TABLEAUS
from loopfuse._ode.reference import Stages
from loopfuse._solving.arguments import OWN_OPTIONS

States = Sequence[Tensor]


class FixedSteps(NamedTuple):
    tableau: "_core.ode.Tableau"
    step_size: Any  # or None, for a step from each time to the next


def fixed_steps_of(method: Any, options: Mapping[str, Any]) -> FixedSteps | None:
    """None unless the method has fixed steps, and no option but their size."""
    tableau = TABLEAUS.get(method) if isinstance(method, str) else None
    if tableau is None or tableau.is_adaptive or options.keys() - {"step_size", *OWN_OPTIONS}:
        return None
    return FixedSteps(tableau, options.get("step_size"))


def are_plain(states: Sequence[Any], t: Any) -> bool:
    """Whether they are valid by their types alone, and need no conversion."""
    if not states or not all(isinstance(tensor, Tensor) for tensor in (t, *states)):
        return False
    is_inexact = states[0].is_floating_point() or states[0].is_complex()
    has_times = t.is_floating_point() and t.dim() == 1 and len(t) > 1
    return is_inexact and has_times and len({state.dtype for state in states}) == 1


class Unrolled:
    def __init__(
        self,
        call: Callable[..., Any],
        func: Any,
        tableau: "_core.ode.Tableau",
        is_tuple: bool,
    ) -> None:
        """`call` takes a function and its arguments."""
        self._call, self._func, self._tableau, self._is_tuple = call, func, tableau, is_tuple

    def _slopes(self, time: Tensor, states: States) -> States:
        call, time = self._call, time.to(states[0].device, states[0].real.dtype)
        if not self._is_tuple:
            return [call(self._func, time, states[0])]
        slopes = call(tuple, call(self._func, time, tuple(states)))
        return [k.reshape(y.shape) for k, y in zip(slopes, states, strict=True)]

    def step(self, start: Tensor, end: Tensor, states: States) -> tuple[Tensor, ...]:
        width = end - start

        def slopes_at(node: float, point: States) -> States:
            return self._slopes(end if node == 1 else start + width * node, point)

        stages = Stages(slopes_at, self._tableau, states, self._slopes(start, states), width)
        return tuple(stages.advanced(self._tableau.solution))

    def packed(self, history: Sequence[States]) -> Any:
        """The states at each time, as `odeint` returns them."""
        solution = [
            torch.stack(column).to(column[0].dtype) for column in zip(*history, strict=True)
        ]
        return tuple(solution) if self._is_tuple else solution[0]


def at_times(t: Tensor, knots: Sequence[Tensor], history: Sequence[States]) -> list[States]:
    """From the states at the knots, which begin and end as `t` does. The last may repeat."""
    grid, between = torch.stack(list(knots)), t[1:]
    is_before = (between[:, None] - grid[1:]) * (t[-1] - t[0]) > 0
    steps = is_before.sum(1).clamp(max=len(knots) - 2)  # a guessed bound may have been too low
    start, end = grid.index_select(0, steps), grid.index_select(0, steps + 1)
    # A time at a knot takes the state there as it is, with no slope.
    fractions = torch.where(between == end, 1, (between - start) / (end - start))
    columns = map(functools.partial(_between, steps, fractions), zip(*history, strict=True))
    return [history[0], *zip(*columns, strict=True)]


def _between(steps: Tensor, fractions: Tensor, column: States) -> Sequence[Tensor]:
    values = torch.stack(list(column))
    before, after = (values.index_select(0, i.to(values.device)) for i in (steps, steps + 1))
    fractions = fractions.to(values.device, values.real.dtype).view(-1, *[1] * column[0].dim())
    return (before + fractions * (after - before)).unbind()
