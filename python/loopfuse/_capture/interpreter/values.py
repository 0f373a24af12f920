"""Stand-ins for the objects that Python makes for a step, and which values count as numbers."""

import collections.abc
import numbers
from dataclasses import dataclass
from typing import Any

from loopfuse._errors import Refusal
from loopfuse._plan.scalars import Scalar
from loopfuse._plan.symbolic import SYMBOLS


@dataclass
class Bound:
    """A method with its receiver. A name stands for a method that is written in C."""

    function: Any
    receiver: Any


@dataclass
class Partial:
    """A functools.partial that the step made, whose function may be one of these classes."""

    func: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]


class Generator:
    """What a call of a generator function gives."""

    items: "collections.abc.Generator[Any, None, Any]"
    is_manager = False  # then it surely runs to its end

    def __iter__(self) -> "Generator":
        return self

    def __next__(self) -> Any:
        return next(self.items)


@dataclass
class Super:
    start: type
    receiver: Any


@dataclass
class DictView:
    """What `keys`, `values` or `items` gives: it shows later changes to the dict."""

    mapping: dict[Any, Any]
    kind: str


def is_number(value: Any) -> bool:
    is_numpys = type(value).__module__ == "numpy" and isinstance(value, numbers.Number)
    return is_numpys or isinstance(value, (Scalar, int, float, *SYMBOLS))


def require_number(value: Any) -> Any:
    if not is_number(value):
        raise Refusal(
            "a condition on the index is combined with one on other values",
            "test the index in an `if` of its own",
        )
    return value
