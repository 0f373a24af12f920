"""One call of a solver, checked and recorded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Place, Refusal
from loopfuse._ode.adaptive import dense_solution, solve_adaptive
from loopfuse._ode.arguments import Method, check_states, read_method
from loopfuse._ode.events import solve_until_event
from loopfuse._ode.grid import even_grid, solve_at_knots, solve_between_knots
from loopfuse._ode.recipe import OdeRecipe
from loopfuse._run import gpu
from loopfuse._run.complex_parts import as_complex, as_real
from loopfuse._solving.arguments import direction_of, fusable_states
from loopfuse._solving.capture import Captured

CALLBACKS = ("callback_step", "callback_accept_step", "callback_reject_step")


@dataclass
class Request:
    """The arguments of `odeint`, as they were given."""

    caller: Place
    func: Callable[..., Any]
    y0: Any
    t: Tensor
    rtol: Any
    atol: Any
    method: str | None
    options: Mapping[str, Any]
    event_fn: Callable[..., Any] | None
    is_dense: bool = False  # whether the result is a function of time


@dataclass
class AdjointRequest:
    """The further arguments of `odeint_adjoint`, with their defaults filled in."""

    rtol: Any
    atol: Any
    method: str | None
    options: Mapping[str, Any]
    params: Sequence[Tensor]


def refuse_callbacks(func: Any, suffix: str = "") -> None:
    for name in CALLBACKS:
        if hasattr(func, name + suffix):
            raise Refusal(
                f"the function has a {name + suffix}, and a kernel cannot call Python",
                "remove the callback, and read the solution afterwards",
            )


class Problem:
    """Raises Refusal if the solve cannot be fused. Nothing has happened by then."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.is_tuple = isinstance(request.y0, tuple)
        self.direction = direction_of(request.t, may_be_endless=request.event_fn is not None)
        self.states = self._given = fusable_states(check_states(request.y0), request.t)
        self.t = request.t.cpu()  # where steps are planned, whichever device takes them
        self.device = self.states[0].device
        self.part_axes: tuple[int, ...] = ()
        if self.states[0].is_complex():
            # After the batch, which must stay first, and before an axis for vectors to run along.
            has_rows = request.options.get("per_sample")
            self.part_axes = tuple(int(y.dim() > (0 if has_rows else 1)) for y in self._given)
            self.states = [*map(as_real, self._given, self.part_axes)]
        self.method = self.read_method(request.method, request.rtol, request.atol, request.options)
        refuse_callbacks(request.func)
        if request.event_fn is not None:
            self._check_event()
        rows = self._count_rows() if self.method.per_sample else 0
        self._start = self.t[0].to(self.states[0])
        self.captured = self._capture(request.func)
        self.system = self.captured.system(self.direction, rows)

    def read_method(self, name: str | None, rtol: Any, atol: Any, options: Any) -> Method:
        """Its tolerances fit `states`."""
        line = self.request.caller.line
        method = read_method(name, rtol, atol, options, self._given, self.is_tuple, line)
        for tolerances in (method.rtol, method.atol):
            for i, axis in enumerate(self.part_axes):
                if isinstance(tolerance := tolerances[i], Tensor):
                    tolerances[i] = tolerance.unsqueeze(axis)
        return method

    def _check_event(self) -> None:
        if len(self.t) != 2:
            raise ValueError(f"with event_fn, t must hold 2 times, not {len(self.t)}")
        if self.method.per_sample:
            raise ValueError("an event stops the whole batch, so per_sample cannot go with it")
        if not self.method.tableau.is_adaptive and self.method.step_size is None:
            raise ValueError("with event_fn, a fixed-step method needs the option step_size")

    def _count_rows(self) -> int:
        sizes = {state.shape[:1] for state in self._given}
        if len(sizes) > 1 or () in sizes:
            shapes = [tuple(state.shape) for state in self._given]
            raise ValueError(
                f"per_sample needs the batch as the first axis of y0, but got {shapes}"
            )
        if gpu.is_gpu(self.device):
            raise Refusal("per_sample is not fused on a GPU", "leave out that option")
        rows = len(self.states[0])
        return rows if rows > 1 else 0

    def _capture(self, function: Callable[..., Any], signs: Tensor | None = None) -> Captured:
        recipe = OdeRecipe(len(self.states), self.is_tuple, self.part_axes, signs is not None)
        tensors = dict(zip(recipe.arguments, [self._start, *self.states], strict=True))
        return Captured(self.request.caller, recipe, tensors, {"func": function, "signs": signs})

    def packed(self, tensors: Sequence[Tensor], time_axes: int = 1) -> Any:
        """In the form of `y0`."""
        axes = [time_axes + axis for axis in self.part_axes]
        tensors = [*map(as_complex, tensors, axes)] or tensors
        return tuple(tensors) if self.is_tuple else tensors[0]

    def solve(self) -> tuple[Tensor | None, list[Tensor]]:
        """The time of the event, on the CPU, if one was asked for; and the solution."""
        times = self.t if self.direction > 0 else -self.t
        if self.request.event_fn is not None:
            return self._solve_until(self.request.event_fn, times[0])
        if times.numel() == 1:
            return None, [state[None].clone() for state in self.states]
        if self.method.tableau.is_adaptive:
            solution, evaluations = solve_adaptive(self.system, self.method, self.states, times)
        else:
            solution, evaluations = self._solve_fixed(times)
        self.captured.count(evaluations)
        return None, solution

    def solve_densely(self) -> Callable[[Any], Any]:
        if not self.method.tableau.is_adaptive:
            raise ValueError(f"odeint_dense needs an adaptive method, not {self.request.method}")
        times = self.t.double() * self.direction
        dense, evaluations = dense_solution(self.system, self.method, self.states, times)
        self.captured.count(evaluations)
        first, last = sorted(self.t.tolist())

        def solution(t: Any) -> Any:
            t = torch.as_tensor(t, dtype=torch.float64).cpu()
            if not ((first <= t.to(self.t.dtype)) & (t.to(self.t.dtype) <= last)).all():
                raise ValueError(f"the solution is known from t = {first:g} to {last:g} only")
            clock = t * self.direction
            clock = clock - clock.detach() + clock.detach().clamp(*times.tolist())  # for rounding
            return self.packed(dense.at(clock, self.states), t.dim())

        return solution

    def _solve_fixed(self, times: Tensor) -> tuple[list[Tensor], int]:
        system, method = self.system, self.method
        if method.step_size is None and method.grid_constructor is None:
            knots, solution = times, solve_at_knots(system, method, self.states, times)
        else:
            knots = self._grid(times)
            solution = solve_between_knots(system, method, self.states, knots, times)
        for_output = len(times) - 1 if method.cubic else 0
        return solution, (len(knots) - 1) * method.tableau.evaluations + for_output

    def _grid(self, times: Tensor) -> Tensor:
        if self.method.step_size is not None:
            return even_grid(times, self.method.step_size)
        request = self.request
        grid: Tensor = self.method.grid_constructor(request.func, request.y0, request.t)
        grid = grid.cpu()
        if grid.dim() != 1 or len(grid) < 2 or grid[0] != self.t[0] or grid[-1] != self.t[-1]:
            raise ValueError("grid_constructor must return times that run from t[0] to t[-1]")
        grid = grid.to(torch.promote_types(grid.dtype, times.dtype)) * self.direction
        if not (grid.diff() >= 0).all():
            raise ValueError("the times from grid_constructor must not turn back")
        return grid

    def _solve_until(
        self, event_fn: Callable[..., Any], start: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        with torch.no_grad():
            first = event_fn(self.t[0].to(self.device), self.packed(self.states, 0))
        if not isinstance(first, Tensor):
            raise TypeError(f"event_fn must return a tensor, not a {type(first).__name__}")
        if first.isnan().any():
            raise RuntimeError(f"event_fn is NaN at the start, t = {self._start:g}")
        if not first.all():
            return self.t[0].clone(), [torch.stack([y, y]) for y in self.states]
        captured = self._capture(event_fn, first.detach().sign())
        event = captured.system(self.direction)
        end, solution, evaluations, checks = solve_until_event(
            self.system, event, self.method, self.states, start
        )
        self.captured.count(evaluations)
        captured.count(checks)
        return (end * self.direction).to(self.t.dtype), solution
