"""Python numbers that may differ between steps or calls: the index, counters, `t * dt`.

The recorder keeps each as an expression. A launch evaluates it for all steps at once, to learn
which steps take the recorded path, where they index, and what numbers they give to tensors.
"""

import contextlib
import itertools
import numbers
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

# PyTorch runs the step that has one of these, and raises or handles it as the user wrote.
_ERRORS = (ArithmeticError, LookupError, TypeError, ValueError)


@dataclass(eq=False, slots=True)
class Scalar:
    value: Any  # in the recorded step
    varies: bool  # from step to step
    function: Callable[..., Any] | None = None
    operands: tuple[Any, ...] = ()
    read: int | None = None  # for a leaf: which value read from outside the step it starts as
    tensor: int | None = None  # for a leaf: which tensor it is the number in
    next: Any = None  # for a carried leaf: what the following step sees


def value_of(item: Any) -> Any:
    return item.value if isinstance(item, Scalar) else item


def varies(item: Any) -> bool:
    return isinstance(item, Scalar) and item.varies


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array, without importing NumPy."""
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"


def choose(condition: Any, yes: Any, no: Any) -> Any:
    return yes if condition else no


class Evaluation:
    """The values of scalars over `steps` steps. An error in one of them ends the steps there."""

    def __init__(self, steps: int, leaf: Callable[[Scalar], Any]) -> None:
        self.steps = steps
        self._leaf = leaf
        self._known: dict[Scalar, Any] = {}

    def of(self, item: Any) -> Any:
        """A sequence with an entry per step if the item varies, or else its one value."""
        if not isinstance(item, Scalar):
            return item
        if item not in self._known:
            if item.function is not None:
                self._known[item] = self._apply(item.function, item)
            else:
                self._known[item] = self._carried(item) if item.varies else self._leaf(item)
        return self._known[item]

    def per_step(self, item: Any) -> Sequence[Any]:
        values = self.of(item)
        return values[: self.steps] if varies(item) else [values] * self.steps

    def taken(self, mask: Any) -> Sequence[Any]:
        """Whether each step takes a branch. With no mask, all do."""
        return self.per_step(True if mask is None else mask)

    def last(self, item: Any) -> Any:
        return self.of(item)[self.steps - 1] if varies(item) else self.of(item)

    def require(self, item: Scalar, expected: Any) -> None:
        """End the steps where the item stops being `expected`."""
        values = self.of(item) if item.varies else [self.of(item)] * min(self.steps, 1)
        if values.count(expected) < len(values):
            self.end_at(next(i for i, value in enumerate(values) if value != expected))

    def end_at(self, step: int) -> None:
        self.steps = min(self.steps, step)

    def _collect(self, values: Any) -> list[Any]:
        collected: list[Any] = []
        with contextlib.suppress(*_ERRORS):
            collected.extend(itertools.islice(values, self.steps))
        self.end_at(len(collected))
        return collected

    def _apply(self, function: Callable[..., Any], item: Scalar) -> Any:
        operands = [self.of(operand) for operand in item.operands]
        if not item.varies:
            try:
                return function(*operands)
            except _ERRORS:
                self.end_at(0)
                return None
        flags = [varies(operand) for operand in item.operands]
        if (line := _as_range(function, operands, flags, self.steps)) is not None:
            return line
        columns = [
            o if flag else itertools.repeat(o) for o, flag in zip(operands, flags, strict=True)
        ]
        return self._collect(map(function, *columns))

    def _carried(self, leaf: Scalar) -> Sequence[Any]:
        first, update = self._leaf(leaf), leaf.next
        adds = isinstance(update, Scalar) and update.function in (operator.add, operator.sub)
        if adds and update.operands[0] is leaf and not varies(update.operands[1]):
            amount = self.of(update.operands[1])
            if type(first) is int and type(amount) is int and amount != 0:
                stride = update.function(0, amount)
                return range(first, first + stride * self.steps, stride)
            return self._collect(
                itertools.accumulate(itertools.repeat(amount), update.function, initial=first)
            )
        return self._collect(self._step_by_step(leaf))

    def _step_by_step(self, wanted: Scalar) -> Any:
        leaves = [wanted]
        for leaf in leaves:
            leaves.extend(_carried_leaves(leaf.next, set()) - set(leaves))
        state = {leaf: self._leaf(leaf) for leaf in leaves}

        def evaluate(item: Any) -> Any:
            if not varies(item):
                return self.of(item)
            if item not in state:
                state[item] = item.function(*map(evaluate, item.operands))
            return state[item]

        while True:
            yield state[wanted]
            state = {leaf: evaluate(leaf.next) for leaf in leaves}


def _carried_leaves(item: Any, seen: set[Scalar]) -> set[Scalar]:
    if not varies(item) or item in seen:
        return set()
    seen.add(item)
    if item.function is None:
        return {item}
    return set().union(*(_carried_leaves(operand, seen) for operand in item.operands))


def _as_range(function: Any, operands: list[Any], flags: list[bool], steps: int) -> range | None:
    """Index arithmetic that stays evenly spaced costs nothing per step."""
    is_linear = function in (operator.add, operator.sub, operator.neg) or (
        function is operator.mul and not all(flags)
    )
    kinds = [range if flag else int for flag in flags]
    if not is_linear or list(map(type, operands)) != kinds:
        return None
    first = function(*(o.start if type(o) is range else o for o in operands))
    second = function(*(o.start + o.step if type(o) is range else o for o in operands))
    return (
        range(first, first + (second - first) * steps, second - first) if second != first else None
    )


class Condition(NamedTuple):
    scalar: Scalar
    expected: Any
    branch: Any = None  # the `if` that it comes from
