"""Runge-Kutta steps in PyTorch, as src/ode/step.cpp builds them.

A GPU kernel is checked against them. They also serve where a kernel cannot, or would not pay.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._solving.field import Field


def _nudged(time: Tensor, side: float) -> Tensor:
    if side == 0:
        return time
    fixed = time.detach()
    return time + (fixed.nextafter(torch.full_like(fixed, side * math.inf)) - fixed)


def polynomial_at(coefficients: Sequence[Tensor], fraction: Tensor) -> Tensor:
    value = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        value = value * fraction.to(value.dtype) + coefficient
    return value


def _increment(slopes: Sequence[Tensor], weights: Sequence[float], width: Tensor) -> Tensor | None:
    terms = [k if w == 1 else k * w for k, w in zip(slopes, weights, strict=False) if w != 0]
    return width * functools.reduce(torch.add, terms) if terms else None


class Stages:
    """Of one step from `states`. `slopes_at` takes a place in the step, from 0 to 1, and states."""

    def __init__(
        self,
        slopes_at: Callable[[float, Sequence[Tensor]], Sequence[Tensor]],
        tableau: "_core.ode.Tableau",
        states: Sequence[Tensor],
        first: Sequence[Tensor],
        width: Tensor,
    ) -> None:
        self._states, self._width, self.slopes = states, width, [first]
        for node, row in zip(tableau.nodes, tableau.rows, strict=True):
            self.slopes.append(slopes_at(node, self.advanced(row)))

    def increments(self, weights: Sequence[float]) -> list[Any]:
        return [_increment(own, weights, self._width) for own in zip(*self.slopes, strict=True)]

    def advanced(self, weights: Sequence[float]) -> list[Tensor]:
        return [*map(torch.add, self._states, self.increments(weights))]


class Scheme(NamedTuple):
    """How one step is taken, and interpolated."""

    tableau: "_core.ode.Tableau"
    cubic: bool
    perturb: bool


class Stepper:
    """Takes `states` through steps. An adaptive method must begin with one that has no width."""

    def __init__(
        self,
        field: Field,
        scheme: Scheme,
        direction: Tensor,
        states: Sequence[Tensor],
        parameters: Sequence[Tensor],
    ) -> None:
        self._field, self._scheme, self._parameters = field, scheme, parameters
        self._dtype = states[0].dtype
        self._direction = direction.to(self._dtype)
        self.states = list(states)
        self._slopes = [torch.zeros_like(state) for state in states]

    def _evaluate(self, time: Tensor, states: Sequence[Tensor], side: float = 0) -> list[Tensor]:
        time = _nudged(time.to(self._dtype), side) * self._direction
        return self._field.evaluate(time, states, self._parameters)

    def step(self, start: Tensor, end: Tensor, side: float = 0) -> list[Tensor]:
        """Returns each state's polynomial, as (1, terms, elements)."""
        tableau, before = self._scheme.tableau, self.states
        width = (end - start).to(self._dtype) * self._direction
        if not tableau.is_adaptive:
            side = -1 if self._scheme.perturb else 0
            self._slopes = self._evaluate(start, before, -side)
        is_still = tableau.is_adaptive and bool(start == end)  # see src/ode/step.cpp

        def slopes_at(node: float, states: Sequence[Tensor]) -> list[Tensor]:
            time = end if node == 1 else start + (end - start) * node
            return self._evaluate(time, before if is_still else states, side if node == 1 else 0)

        stages = Stages(slopes_at, tableau, before, self._slopes, width)
        self.states = before if is_still else stages.advanced(tableau.solution)
        first, self._slopes = self._slopes, [*stages.slopes[-1]]
        if self._scheme.cubic:
            self._slopes = self._evaluate(end, self.states)
        wholes, halves = stages.increments(tableau.solution), stages.increments(tableau.midpoint)
        if is_still:
            wholes = halves = [*map(torch.zeros_like, before)]
        return [
            self._polynomial(y, wholes[i], halves[i], first[i] * width, self._slopes[i] * width)
            for i, y in enumerate(before)
        ]

    def _polynomial(
        self, state: Tensor, whole: Tensor, half: Tensor, first: Tensor, last: Tensor
    ) -> Tensor:
        if self._scheme.tableau.is_adaptive:
            terms = [
                first,
                last - 4 * first - 5 * whole + 16 * half,
                5 * first - 3 * last + 14 * whole - 32 * half,
                2 * (last - first) - 8 * whole + 16 * half,
            ]
        elif self._scheme.cubic:
            terms = [first, 3 * whole - 2 * first - last, first + last - 2 * whole]
        else:
            terms = [whole]
        return torch.stack([state, *terms]).reshape(1, 1 + len(terms), -1)
