"""Python numbers that may differ between steps or calls: the index, counters, `t * dt`.

The recorder keeps each as an expression. A launch evaluates it for all steps at once, to learn
which steps take the recorded path, where they index, and what numbers they give to tensors.

A number that comes from a changing tensor is *late*: it is evaluated after the kernel. Text and
NumPy arrays that are made of such numbers are scalars too.
"""

import contextlib
import itertools
import numbers
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loopfuse._plan.generators import saved_states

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
    draws: "PythonDraws | None" = None  # if it is one of these

    @property
    def is_carried(self) -> bool:
        return self.varies and self.function is None and self.tensor is None


@dataclass(eq=False)
class PythonDraws:
    """The calls that a step makes of `random` and of NumPy's generators."""

    calls: list[tuple[Scalar, Any]] = field(default_factory=list)  # in order, each with its mask
    generators: dict[int, Any] = field(default_factory=dict)  # by identity


def value_of(item: Any) -> Any:
    return item.value if isinstance(item, Scalar) else item


def varies(item: Any) -> bool:
    return isinstance(item, Scalar) and item.varies


def sources_of(*items: Any) -> list[Scalar]:
    """The scalars that the items are computed from, at this step or earlier, and themselves."""
    found = list({item: None for item in items if isinstance(item, Scalar)})
    seen = set(found)
    for scalar in found:
        for source in (*scalar.operands, scalar.next):
            if isinstance(source, Scalar) and source not in seen:
                seen.add(source)
                found.append(source)
    return found


def is_late(item: Any) -> bool:
    return varies(item) and any(s.varies and s.tensor is not None for s in sources_of(item))


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_array(value: Any) -> bool:
    """Whether it is a NumPy array, without importing NumPy."""
    return type(value).__name__ == "ndarray" and type(value).__module__ == "numpy"


def kind_of(value: Any) -> Any:
    return (value.shape, value.dtype) if is_array(value) else type(value)


@dataclass
class Gather:
    """The function of a scalar that is a list, tuple or dict of others."""

    kind: type
    keys: Sequence[Any] | None

    def __call__(self, *parts: Any) -> Any:
        return self.kind(parts if self.keys is None else zip(self.keys, parts, strict=True))


def gathered(kind: type, parts: Sequence[Any], keys: Sequence[Any] | None = None) -> Scalar:
    gather = Gather(kind, keys)
    return Scalar(gather(*map(value_of, parts)), any(map(varies, parts)), gather, tuple(parts))


def choose(condition: Any, yes: Any, no: Any) -> Any:
    return yes if condition else no


class Evaluation:
    """The values of scalars over `steps` steps. An error in one of them ends the steps there."""

    def __init__(self, steps: int, leaf: Callable[[Scalar], Any]) -> None:
        self.steps = steps
        self._leaf = leaf
        self.known: dict[Scalar, Any] = {}
        self._resumptions: dict[int, contextlib.ExitStack] = {}  # of generators, after some steps

    def of(self, item: Any) -> Any:
        """A sequence with an entry per step if the item varies, or else its one value."""
        if not isinstance(item, Scalar):
            return item
        if item not in self.known:
            if item.draws is not None:
                self._foresee(item.draws)
            elif item.function is not None:
                self.known[item] = self._apply(item.function, item)
            else:
                self.known[item] = self._carried(item) if item.varies else self._leaf(item)
        return self.known[item]

    def supply(self, leaf: Scalar, values: Sequence[Any]) -> None:
        """Give a late leaf its value at each step."""
        self.known[leaf] = values

    def draw_for_real(self, draws: PythonDraws) -> None:
        """Leave the generators where the steps would."""
        if self.steps in self._resumptions:
            self._resumptions[self.steps].close()
            return
        for _ in itertools.islice(self._draw_steps(draws), self.steps):
            pass

    def per_step(self, item: Any) -> Sequence[Any]:
        values = self.of(item)
        if varies(item):
            return values[: self.steps]
        if is_array(values) and item.function is not None:  # each step makes its own
            return [item.function(*map(self.of, item.operands)) for _ in range(self.steps)]
        return [values] * self.steps

    def steps_taken(self, mask: Any) -> list[int]:
        return [step for step, is_taken in enumerate(self.taken(mask)) if is_taken]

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
        if (answer := _one_answer(function, operands, flags)) is not None:
            return [answer] * self.steps
        columns = [
            o if flag else itertools.repeat(o) for o, flag in zip(operands, flags, strict=True)
        ]
        return self._collect(map(function, *columns))

    def _carried(self, leaf: Scalar) -> Sequence[Any]:
        first, update = self._leaf(leaf), leaf.next
        adds = isinstance(update, Scalar) and update.function in (operator.add, operator.sub)
        if adds and update.operands[0] is leaf and leaf not in sources_of(update.operands[1]):
            amount = self.of(update.operands[1])
            if type(first) is int and type(amount) is int and amount != 0:
                stride = update.function(0, amount)
                return range(first, first + stride * self.steps, stride)
            amounts = amount if varies(update.operands[1]) else itertools.repeat(amount)
            return self._collect(itertools.accumulate(amounts, update.function, initial=first))
        if leaf not in sources_of(update) and not is_late(update):
            return self._collect([first, *self.per_step(update)])
        return self._collect(step.value(leaf) for step in self._steps(leaf))

    def _foresee(self, draws: PythonDraws) -> None:
        def drawn_rows() -> Iterator[list[Any]]:
            for count, row in enumerate(self._draw_steps(draws), start=1):
                if count >= self.steps - 1:  # PyTorch may have to run the last step
                    self._resumptions[count] = saved_states(draws.generators.values())
                yield row

        with saved_states(draws.generators.values()):
            rows = self._collect(drawn_rows())
        for position, (scalar, _) in enumerate(draws.calls):
            self.known[scalar] = [row[position] for row in rows]

    def _draw_steps(self, draws: PythonDraws) -> Iterator[list[Any]]:
        for step in self._steps(*itertools.chain(*draws.calls), is_drawing=True):
            yield [step.draw(scalar, mask) for scalar, mask in draws.calls]

    def _steps(self, *wanted: Any, is_drawing: bool = False) -> Iterator["_Step"]:
        carried = [scalar for scalar in sources_of(*wanted) if scalar.is_carried]
        step = _Step(self, 0, {leaf: self._leaf(leaf) for leaf in carried}, is_drawing)
        while True:
            yield step
            known = {leaf: step.value(leaf.next) for leaf in carried}
            step = _Step(self, step.number + 1, known, is_drawing)


@dataclass(slots=True)
class _Step:
    """The values of scalars at one step, for those that cannot be found for all steps at once."""

    whole: Evaluation
    number: int
    known: dict[Scalar, Any]
    is_drawing: bool

    def value(self, item: Any) -> Any:
        if not varies(item):
            return self.whole.of(item)
        if item not in self.known:
            if item.tensor is not None or (item.draws is not None and not self.is_drawing):
                self.known[item] = self.whole.of(item)[self.number]
            else:
                self.known[item] = item.function(*map(self.value, item.operands))
        return self.known[item]

    def draw(self, item: Scalar, mask: Any) -> Any:
        """A draw that the step does not make keeps its recorded value, which nothing then uses."""
        if mask is not None and not self.value(mask):
            self.known[item] = item.value
        return self.value(item)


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


def _one_answer(function: Any, operands: list[Any], flags: list[bool]) -> bool | None:
    """An order between evenly spaced numbers that holds at both ends holds at every step."""
    is_order = function in (operator.lt, operator.le, operator.gt, operator.ge)
    kinds = [range if flag else int for flag in flags]
    if not is_order or list(map(type, operands)) != kinds:
        return None
    steps = min(len(o) for o in operands if type(o) is range)
    ends = {
        function(*(o[step] if type(o) is range else o for o in operands))
        for step in ((0, steps - 1) if steps else ())
    }
    return ends.pop() if len(ends) == 1 else None


class Condition(NamedTuple):
    scalar: Scalar
    expected: Any
    branch: Any = None  # the `if` that it comes from
