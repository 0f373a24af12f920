"""The adjoint method: backward solves a second equation instead of storing the steps."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._ode.arguments import Tolerance, has_entries, smallest
from loopfuse._ode.fallback import solve_adjoint_unfused
from loopfuse._ode.grid import Output, even_grid, run_grid
from loopfuse._ode.problem import AdjointRequest, Problem, refuse_callbacks
from loopfuse._ode.search import Search
from loopfuse._solving.field import AdjointField
from loopfuse._solving.parameters import Routes
from loopfuse._solving.solver_loop import needs_gradient, require_plain_backward, spans_between
from loopfuse._solving.system import System

GLOBAL_ERROR = 10  # tolerances: about what the errors of a solve's steps add up to


class Adjoint:
    """Solves the equation of an `AdjointField` from each output time to the one before."""

    def __init__(self, problem: Problem, request: AdjointRequest) -> None:
        refuse_callbacks(problem.request.func, "_adjoint")
        self.captured, self.direction = problem.captured, problem.direction
        self.count, self.line = len(problem.states), problem.request.caller.line
        options = dict(request.options)
        self.is_seminorm = options.get("norm") == "seminorm"
        if self.is_seminorm:
            del options["norm"]
        if "grid_constructor" in options:
            raise Refusal("grid_constructor is not fused in the adjoint", "use step_size")
        for own, given in (
            (problem.request.rtol, request.rtol),
            (problem.request.atol, request.atol),
        ):
            if given is not own and has_entries(given):
                raise Refusal("adjoint tolerances for each tensor are not fused", "give numbers")
        method = problem.read_method(request.method, request.rtol, request.atol, options)
        self.routes = Routes(self.captured.parameters, request.params)
        self.wanted = self.routes.wanted
        self.request = replace(request, rtol=smallest(method.rtol), atol=smallest(method.atol))
        self.method = replace(
            method, rtol=self._extended(method.rtol), atol=self._extended(method.atol)
        )

    def _extended(self, tolerances: list[Tolerance]) -> list[Tolerance]:
        return [*tolerances, *tolerances, *[smallest(tolerances)] * (1 + sum(self.wanted))]

    def _solve_back(
        self, system: System, states: list[Tensor], span: Tensor, goal: list[Tensor]
    ) -> list[Tensor]:
        """`goal` are the field's states at the end of the span, as forward found them."""

        def slopes(time: Tensor, states: Sequence[Tensor]) -> list[Tensor]:
            self.captured.count(1)
            return system.field.evaluate(time, states, system.parameters)

        try:
            return self._solve_fused(system, states, span, goal)
        except _core.BuildError as error:
            times = (span * system.direction).to(states[0].device)
            return solve_adjoint_unfused(slopes, states, times, self.request, self.line, str(error))

    def _has_arrived(
        self, search: Search, first: list[Tensor], span: Tensor, goal: list[Tensor]
    ) -> bool:
        """Whether it is at the end within the tolerances, in both its time and its states.

        If forward began at the edge of the field's domain, as at the zero of a square root, the
        error of the way back may bring it there a little early, and then no step can go on.
        """
        rtol, atol = GLOBAL_ERROR * self.request.rtol, GLOBAL_ERROR * self.request.atol
        start, end = span.tolist()
        return end - search.time <= rtol * (end - start) and all(
            bool(((now - last).abs() <= atol + rtol * torch.maximum(y.abs(), last.abs())).all())
            for now, last, y in zip(search.states, goal, first, strict=False)
        )

    def _solve_fused(
        self, system: System, states: list[Tensor], span: Tensor, goal: list[Tensor]
    ) -> list[Tensor]:
        method = self.method
        if method.tableau.is_adaptive:
            measured = 2 * self.count + 1 if self.is_seminorm else None
            search = Search(system, method, states, span, Output.STATES, None, measured)
            try:
                for _ in search:
                    pass
            except RuntimeError:
                if not self._has_arrived(search, states, span, goal):
                    raise
            self.captured.count(search.evaluations)
            return list(search.states)
        knots = span if method.step_size is None else even_grid(span, method.step_size)
        last = run_grid(system, method, states, spans_between(knots), Output.NOTHING)[0]
        self.captured.count((len(knots) - 1) * method.tableau.evaluations + method.cubic)
        return list(last)

    def integrate(
        self,
        t: Tensor,
        solution: Sequence[Tensor],
        given: Sequence[Tensor],
        tensors: list[Tensor],
        wants_time: bool,
    ) -> tuple[Tensor | None, list[Tensor], list[Tensor]]:
        """The gradients of the times, of the first states and of the wanted tensors."""
        count, like = self.count, solution[0]
        field = self.captured.field()
        adjoint_field = field.cached(AdjointField, self.wanted)
        system = System(self.captured.origin, adjoint_field, tensors, -self.direction)
        clock = (t * system.direction).flip(0)
        adjoints = [gradient[-1] for gradient in given]
        by_start = like.new_zeros(())
        totals = self.routes.zeros(tensors, like)
        by_time = torch.zeros_like(t)
        for done, i in enumerate(range(len(t) - 1, 0, -1)):
            states = [values[i] for values in solution]
            if wants_time:
                slopes = field.evaluate(t[i].to(like), states, tensors)
                self.captured.count(1)
                by_end = sum((k * g[i]).sum() for k, g in zip(slopes, given, strict=True))
                by_time[i], by_start = by_end, by_start - by_end
            augmented = [*states, *adjoints, by_start, *totals]
            goal = [values[i - 1] for values in solution]
            augmented = self._solve_back(system, augmented, clock[done : done + 2], goal)
            by_start, *totals = augmented[2 * count :]
            adjoints = [a + g[i - 1] for a, g in zip(augmented[count:], given, strict=False)]
        by_time[0] = by_start
        return by_time if wants_time else None, adjoints, totals


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, problem: Problem, adjoint: Adjoint, t: Tensor, *inputs: Tensor
    ) -> tuple[Tensor | None, ...]:
        event_time, solution = problem.solve()
        ctx.adjoint, ctx.has_event = adjoint, event_time is not None
        if event_time is not None:
            t = torch.stack([t[0], event_time])
        ctx.save_for_backward(t, *solution, *inputs[adjoint.count :], *problem.system.parameters)
        return event_time, *solution

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        require_plain_backward("odeint_adjoint", *gradients)
        adjoint: Adjoint = ctx.adjoint
        t, *saved = ctx.saved_tensors
        split = len(saved) - len(adjoint.wanted)
        solution, params = saved[: adjoint.count], saved[adjoint.count : split]
        by_time, by_state, totals = adjoint.integrate(
            t, solution, gradients[1:], saved[split:], ctx.needs_input_grad[2]
        )
        if by_time is not None and ctx.has_event:
            by_time[1] = 0  # that time only gave the direction
        by_param = adjoint.routes.gradients_of(params, saved[split:], totals)
        return None, None, by_time, *by_state, *by_param


def solve_with_adjoint(
    problem: Problem, request: AdjointRequest
) -> tuple[Tensor | None, list[Tensor]]:
    inputs = [problem.t, *problem.states, *request.params]
    if not needs_gradient(*inputs):
        with torch.no_grad():
            return problem.solve()
    adjoint = Adjoint(problem, request)
    if not adjoint.method.tableau.is_explicit:
        # Backwards in time, a stiff equation blows up. So this differentiates its steps instead.
        if request.rtol is not problem.request.rtol or request.atol is not problem.request.atol:
            message = f"with {request.method}, adjoint_rtol and adjoint_atol have no effect"
            warnings.warn_explicit(message, UserWarning, *adjoint.line)
        pairs = zip(problem.system.parameters, adjoint.wanted, strict=True)
        parameters = [tensor if is_wanted else tensor.detach() for tensor, is_wanted in pairs]
        problem.system = replace(problem.system, parameters=parameters, saves_memory=True)
        return problem.solve()
    event_time, *solution = _Solve.apply(problem, adjoint, *inputs)
    return event_time, solution
