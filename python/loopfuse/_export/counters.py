"""The integers of a step as formulas in the step's number, for loops of any length.

A launch evaluates a plan's conditions at every step. An export has to prove them instead.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch

from loopfuse._capture.interpreter.operators import both, either
from loopfuse._export.tracer import any_count, by_additions, off_the_record, surely
from loopfuse._plan.scalars import Condition, Scalar, varies
from loopfuse._plan.symbolic import example_of, is_free

_INTEGERS = (int, bool, torch.SymInt, torch.SymBool)
_ON_SYMBOLS: dict[Any, Callable[..., Any]] = {
    getattr(operator, name): getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "pos", "and_", "or_")
}
_ON_SYMBOLS |= {test: test for test in (operator.lt, operator.le, operator.gt, operator.ge)}
_ON_SYMBOLS |= {
    operator.eq: operator.eq,
    operator.ne: operator.ne,
    operator.not_: lambda value: torch.sym_not(_truth(value)),
    operator.index: operator.pos,
    int: operator.pos,
    bool: lambda value: _truth(value),
    both: operator.and_,
    either: operator.or_,
    min: torch.sym_min,
    max: torch.sym_max,
}


class NoFormula(Exception):
    """The scalar is no integer, or is made in a way that symbols cannot follow."""


def _truth(value: Any) -> Any:
    return value if isinstance(value, bool | torch.SymBool) else value != 0


def fixed_value(item: Any) -> Any:
    """Of an item that is the same at every step."""
    if not isinstance(item, Scalar):
        return by_additions(item)
    return by_additions(item.operands[0] if item.function is example_of else item.value)


class Counters:
    def __init__(self, values: list[Any], steps: Any) -> None:
        """`values` are what the plan's guard reads."""
        self._values, self.steps = values, steps
        self._increments: dict[Scalar, int | None] = {}

    def first(self, leaf: Scalar) -> Any:
        return 0 if leaf.read is None else by_additions(self._values[leaf.read])

    def at(self, item: Any, step: Any, given: dict[Scalar, Any] | None = None) -> Any:
        """Raises NoFormula."""
        if given and item in given:
            value = given[item]
        elif not varies(item):
            value = fixed_value(item)
        elif item.is_carried and (increment := self.increment(item)) is not None:
            value = self.first(item) + step * increment
        elif item.function in _ON_SYMBOLS:
            operands = [self.at(operand, step, given) for operand in item.operands]
            try:
                value = _ON_SYMBOLS[item.function](*operands)
            except (TypeError, AttributeError, ArithmeticError):
                raise NoFormula from None
        else:
            raise NoFormula
        if not isinstance(value, _INTEGERS):
            raise NoFormula
        return value

    def increment(self, leaf: Scalar) -> int | None:
        """What each step adds to a carried integer, if that is one number."""
        if leaf not in self._increments:
            self._increments[leaf] = None  # and so it stays, if it depends on itself otherwise
            if type(leaf.value) is int:
                self._increments[leaf] = self._constant(
                    lambda step, now: self.at(leaf.next, step, {leaf: now}) - now
                )
        return self._increments[leaf]

    def stride(self, item: Any) -> int | None:
        """Likewise for any integer."""
        return self._constant(lambda step, _: self.at(item, step + 1) - self.at(item, step))

    def gap(self, later: Any, earlier: Any) -> int | None:
        """Their difference, if that is one number."""
        return self._constant(lambda step, _: self.at(later, step) - self.at(earlier, step))

    def _constant(self, formula: Callable[[Any, Any], Any]) -> int | None:
        """It is given any step's number, and any integer."""
        with off_the_record():
            try:
                value = formula(any_count(), any_count() - any_count())
            except (NoFormula, TypeError):
                return None
            return None if is_free(value) else int(value)

    def always_holds(self, condition: Condition) -> bool:
        """Counting from the first step proves lower bounds, and from the last, upper ones."""
        with off_the_record():
            count = any_count()
            try:
                values = [self.at(condition.scalar, at) for at in (count, self.steps - 1 - count)]
            except NoFormula:
                return False
            if type(condition.expected) is bool:
                claims = [value if condition.expected else torch.sym_not(value) for value in values]
            else:
                claims = [value == condition.expected for value in values]
            return any(map(surely, claims))
