"""Gradients of a stochastic solve without storing its steps.

With the user's Brownian motion, backward solves the adjoint equation along it, as torchsde does.
Without one, it draws each segment's noise again and differentiates that segment's steps.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._run.complex_parts import as_real
from loopfuse._sde.arguments import Method
from loopfuse._sde.problem import Problem, Segment, knots_between
from loopfuse._solving.parameters import Routes
from loopfuse._solving.solver_loop import needs_gradient, require_plain_backward
from loopfuse._solving.system import System

Tensors = Sequence[Tensor]


class _Recomputation:
    """Keeps the states and the generator at the start of each segment."""

    def __init__(self, problem: Problem, routes: Routes) -> None:
        self.problem, self.routes = problem, routes
        self._starts: list[tuple[Segment, torch.Generator]] = []

    def forward(self) -> tuple[Tensor, Tensors, Tensors]:
        """The solution, the last states, and what backward needs."""
        problem = self.problem
        kept: list[Tensor] = []
        states: Tensors = [state.clone() for state in problem.states]
        parts = [states[0][None]]
        for segment in problem.segments():
            self._starts.append((segment, problem.noises.generator_now()))
            kept += states
            states, part = problem.advance(problem.system, segment, states)
            parts.append(part)
            problem.count(segment)
        return torch.cat(parts), states, kept

    def backward(
        self, system: System, kept: Tensors, given: Tensor, at_last: Tensors
    ) -> tuple[Tensors, Tensors]:
        """The gradients of the first states, and those of the wanted tensors."""
        pairs = zip(system.parameters, self.routes.wanted, strict=True)
        leaves = [tensor.detach().requires_grad_(is_wanted) for tensor, is_wanted in pairs]
        system, count = replace(system, parameters=leaves), len(at_last)
        totals = self.routes.zeros(leaves, given)
        at_parts = given[1:].split([len(segment.times) for segment, _ in self._starts])
        for number, (segment, generator) in reversed([*enumerate(self._starts)]):
            states = [s.detach().requires_grad_() for s in kept[number * count :][:count]]
            with torch.enable_grad():
                last, part = self.problem.advance(system, segment, states, generator.clone_state())
            found = _gradients(
                [*last, part], [*at_last, at_parts[number]], states + self.routes.among(leaves)
            )
            at_last = found[:count]
            totals = [a + as_real(b, 0) for a, b in zip(totals, found[count:], strict=True)]
        return [at_last[0] + given[0], *at_last[1:]], totals


def _gradients(results: Tensors, cotangents: Tensors, leaves: Tensors) -> Tensors:
    pairs = [pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad]
    results, cotangents = zip(*pairs, strict=True)
    return torch.autograd.grad(results, leaves, cotangents, materialize_grads=True)


class _AdjointEquation:
    """Solves it from each output time to the one before. Its methods are those above."""

    def __init__(self, problem: Problem, routes: Routes, method: "_core.sde.Method") -> None:
        self.problem, self.routes = problem, routes
        self._loop = problem.loop(method, False, routes.wanted)
        self._noises = replace(problem.noises, with_areas=False)
        self._count = len(problem.states) if method is Method.REVERSIBLE_HEUN else 1

    def forward(self) -> tuple[Tensor, Tensors, Tensors]:
        solution, last = self.problem.solve()
        return solution, last, [solution, *last[1 : self._count]]

    def backward(
        self, system: System, kept: Tensors, given: Tensor, at_last: Tensors
    ) -> tuple[Tensors, Tensors]:
        problem, count = self.problem, self._count
        solution, *extras = kept
        adjoints = [given[-1], *at_last[1:count]]
        totals = self.routes.zeros(system.parameters, given)
        clock = (-problem.times).flip(0).tolist()
        for done, (start, end) in enumerate(itertools.pairwise(clock)):
            states: Tensors = [solution[-1 - done], *extras, *adjoints]
            for knots in problem.split(knots_between(start, end, problem.dt, problem.times.dtype)):
                noise = self._noises.between(-knots)
                states, more = self._loop.advance(system, knots, noise, states)
                totals = [*map(torch.add, totals, more)]
            extras = [*states[1:count]]
            adjoints = [states[count] + given[-2 - done], *states[count + 1 :]]
        return [*adjoints, *map(torch.zeros_like, at_last[count:])], totals


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, way: _Recomputation | _AdjointEquation, *inputs: Tensor) -> Any:
        solution, last, kept = way.forward()
        params, tensors = inputs[len(last) :], way.problem.system.parameters
        ctx.way, ctx.cuts = way, (len(params), len(params) + len(tensors))
        ctx.save_for_backward(*params, *tensors, *kept)
        return solution, *last[1:]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        require_plain_backward("sdeint_adjoint", *gradients)
        way, saved, (first, second) = ctx.way, ctx.saved_tensors, ctx.cuts
        params, tensors, kept = saved[:first], saved[first:second], saved[second:]
        given, *at_extras = gradients
        system = replace(way.problem.system, parameters=list(tensors))
        at_last = [torch.zeros_like(given[0]), *at_extras]
        at_states, totals = way.backward(system, kept, given, at_last)
        return None, *at_states, *way.routes.gradients_of(params, tensors, totals)


def solve_with_adjoint(
    problem: Problem, method: "_core.sde.Method", params: Tensors
) -> tuple[Tensor, Tensors]:
    """The solution, and the method's extra states."""
    if not needs_gradient(*problem.states, *params):
        with torch.no_grad():
            solution, last = problem.solve()
        return solution, last[1:]
    routes = Routes(problem.system.parameters, params)
    has_path = problem.request.bm is not None
    way = _AdjointEquation(problem, routes, method) if has_path else _Recomputation(problem, routes)
    solution, *extras = _Solve.apply(way, *problem.states, *params)
    return solution, extras
