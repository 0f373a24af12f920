"""Spares a launch the Python arithmetic that an earlier launch of its plan has done."""

from collections.abc import Container
from typing import Any

from loopfuse._plan.scalars import Evaluation, Scalar, sources_of
from loopfuse._plan.stretch import FIRST_HORIZON

_PLAIN = (bool, int, float)


def _is_plain(scalar: Scalar) -> bool:
    """Whether it is a number that follows from numbers alone: no table, tensor or draw."""
    return all(
        type(source.value) in _PLAIN
        and source.tensor is None
        and source.draws is None
        and all(isinstance(operand, (Scalar, *_PLAIN)) for operand in source.operands)
        for source in sources_of(scalar)
    )


class KnownNumbers:
    """The plain scalars of a stretch that held for all the steps that it was asked about."""

    def __init__(self, scalars: Evaluation, values: list[Any]) -> None:
        self.steps = scalars.steps
        plain = {scalar: column for scalar, column in scalars.known.items() if _is_plain(scalar)}
        self.checked: Container[Scalar] = frozenset(plain)  # as conditions, and for errors
        self.columns = {
            scalar: column
            for scalar, column in plain.items()
            if not isinstance(column, list) or len(column) <= FIRST_HORIZON
        }
        self._reads = [leaf.read for leaf in sources_of(*plain) if leaf.read is not None]
        self._numbers = self._numbers_in(values)

    def _numbers_in(self, values: list[Any]) -> str:
        """As text, which tells 0.0 from -0.0."""
        return repr([values[read] for read in self._reads])

    def hold_for(self, values: list[Any], steps: int) -> bool:
        return steps == self.steps and self._numbers_in(values) == self._numbers
