"""The Python numbers of a step as tensors with an entry per step, computed ahead of the scan."""

import functools
import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.operators import both, either
from loopfuse._capture.interpreter.scalar_tensors import DTYPES, on_tensors
from loopfuse._capture.tracing.buffers import element_of_kind
from loopfuse._errors import Refusal
from loopfuse._export import tracer
from loopfuse._export.counters import Counters, fixed_value
from loopfuse._plan.recording import CPU
from loopfuse._plan.scalars import Scalar, is_array, sources_of, varies
from loopfuse._plan.symbolic import example_of

_ONLY_IN_PYTHON = Refusal(
    "a Python number that changes with the step is made in a way that only Python knows",
    "compute those numbers before the loop, as a tensor",
)
_MAY_OVERFLOW = Refusal(
    "a Python integer that changes with the step may grow beyond 64 bits",
    "compute those numbers before the loop, as a tensor",
)
LARGEST_INTEGER = 2**40  # that leaves room for a product with any step's number
_LOGIC = {
    both: torch.logical_and,
    operator.and_: torch.logical_and,
    either: torch.logical_or,
    operator.or_: torch.logical_or,
}


def dtype_of(number: Any) -> torch.dtype:
    number = example_of(number)
    if type(number).__name__ == "bool":  # NumPy has its own
        return torch.bool
    if not isinstance(number, numbers.Real):
        raise _ONLY_IN_PYTHON.copy()
    return DTYPES[int if isinstance(number, numbers.Integral) else float]


def constant(number: Any, dtype: torch.dtype | None = None) -> Tensor:
    """Of a number, or of a list or an array of numbers of one type."""
    if isinstance(number, list | tuple) or is_array(number):
        if len(kinds := set(map(dtype_of, number))) != 1:
            raise _ONLY_IN_PYTHON.copy()
        return torch.tensor(list(number), dtype=dtype or kinds.pop(), device=CPU)
    if type(number) is int and abs(number) > LARGEST_INTEGER:
        raise _MAY_OVERFLOW.copy()
    return torch.tensor(number, dtype=dtype or dtype_of(number), device=CPU)


def _apply(item: Scalar, operands: list[Tensor]) -> Tensor:
    function, kinds = item.function, [operand.dtype for operand in operands]
    dtype = functools.reduce(torch.promote_types, kinds, dtype_of(item.value))
    if function in _LOGIC and dtype is torch.bool:
        return _LOGIC[function](*operands)
    if function in (operator.pow, pow) and len(operands) == 2:
        may_be_fraction = varies(item.operands[1])
        return torch.pow(*(x.to(torch.float64 if may_be_fraction else dtype) for x in operands))
    if function is operator.pos:
        return operands[0]
    if (result := on_tensors(function, operands, dtype)) is None:
        raise _ONLY_IN_PYTHON.copy()
    return result


def _compounds(item: Scalar, given: list[Scalar]) -> bool:
    """Whether an integer that depends on its own past can grow faster than a sum of others."""
    own = [operand for operand in item.operands if varies(operand) and operand not in given]
    is_sum = item.function in (operator.add, operator.sub) and len(own) > 1
    is_product = item.function in (operator.mul, operator.pow, pow)
    return type(item.value) is int and (is_sum or is_product)


class Columns:
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self._known: dict[int, Tensor] = {}  # by the identity of each scalar

    @functools.cached_property
    def numbering(self) -> Tensor:
        return torch.arange(self._counters.steps, device=CPU)

    def of(self, item: Any) -> Tensor:
        column = self._value(item, self._known)
        return column if varies(item) else column.expand(self._counters.steps)

    def _value(self, item: Any, known: dict[int, Tensor]) -> Tensor:
        if id(item) in known:
            return known[id(item)]
        if not varies(item):
            return constant(fixed_value(item))
        if item.is_carried:
            self._carry(item)
        elif item.function is element_of_kind:
            table, at = (self._value(operand, known) for operand in item.operands[:2])
            known[id(item)] = table[at.reshape(-1)].reshape(at.shape)
        elif item.function is None or item.draws is not None:
            raise _ONLY_IN_PYTHON.copy()
        else:
            known[id(item)] = _apply(item, [self._value(x, known) for x in item.operands])
        return known[id(item)]

    def _carry(self, leaf: Scalar) -> None:
        counters = self._counters
        if (increment := counters.increment(leaf)) is not None:
            self._known[id(leaf)] = self.numbering * increment + counters.first(leaf)
            return
        # Others, such as `time += dt`, round at each step. They get a scan of their own.
        involved = [item for item in sources_of(leaf) if item.varies]
        carried = [x for x in involved if x.is_carried and counters.increment(x) is None]
        given = [item for item in involved if set(sources_of(item)).isdisjoint(carried)]
        if any(_compounds(item, given) for item in involved if item not in given):
            raise _MAY_OVERFLOW.copy()
        operands = (
            x for item in involved if item not in given for x in (*item.operands, item.next)
        )
        fixed = [x for x in operands if not (varies(x) or x is None or isinstance(x, type))]

        def step(states: list[Tensor], elements: list[Tensor], constants: list[Tensor]) -> Any:
            values = [*states, *elements[1:], *constants]
            known = dict(zip(map(id, [*carried, *given, *fixed]), values, strict=True))
            nexts = [self._value(item.next, known) for item in carried]
            if any(new.dtype != old.dtype for new, old in zip(nexts, states, strict=True)):
                raise _ONLY_IN_PYTHON.copy()
            return nexts, states

        _, columns = tracer.scan(
            step,
            [constant(counters.first(item)) for item in carried],
            [self.numbering, *map(self.of, given)],
            [constant(fixed_value(item)) for item in fixed],
        )
        self._known.update(zip(map(id, carried), columns, strict=True))
