"""Runge-Kutta steps in PyTorch, as src/ode/step.cpp builds them.

They give second derivatives, and are what a GPU kernel is checked against.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._ode.field import Field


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
        stages = [self._slopes]

        def increments(weights: Sequence[float]) -> list[Tensor]:
            changes = [
                width * sum(k * w for k, w in zip(slopes, weights, strict=False) if w != 0)
                for slopes in zip(*stages, strict=True)
            ]
            is_still = tableau.is_adaptive and bool(start == end)  # see src/ode/step.cpp
            return [change.detach() for change in changes] if is_still else changes

        def advanced(weights: Sequence[float]) -> list[Tensor]:
            return [y + change for y, change in zip(before, increments(weights), strict=True)]

        for node, row in zip(tableau.nodes, tableau.rows, strict=True):
            time = end if node == 1 else start + (end - start) * node
            stages.append(self._evaluate(time, advanced(row), side if node == 1 else 0))
        self.states, self._slopes = advanced(tableau.solution), stages[-1]
        if self._scheme.cubic:
            self._slopes = self._evaluate(end, self.states)
        wholes, halves = increments(tableau.solution), increments(tableau.midpoint)
        return [
            self._polynomial(y, wholes[i], halves[i], stages[0][i] * width, self._slopes[i] * width)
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
