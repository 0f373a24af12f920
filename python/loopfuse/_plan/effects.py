"""What a step does to Python objects and to the user's tensors, and the values that it leaves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from loopfuse._errors import Line
from loopfuse._plan.scalars import Scalar
from loopfuse._plan.sources import Base, Picked


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


@dataclass(frozen=True, eq=False)
class Outside:
    """An object that the guard read."""

    read: int


@dataclass(frozen=True, eq=False)
class Computed:
    scalar: Scalar


@dataclass(frozen=True, eq=False)
class Result:
    tensor: int


@dataclass(frozen=True, eq=False)
class Built:
    """A container or a plain object that the step made."""

    build: Callable[[Sequence[Any]], Any]
    parts: Sequence["Template"]


@dataclass(frozen=True, eq=False)
class Grown:
    """`out = torch.cat([out, piece], dim)`."""

    read: int
    piece: int
    dim: int


@dataclass(frozen=True, eq=False)
class Part:
    """A tensor whose size changes. It is the leading corner of `whole`."""

    tensor: int
    whole: int
    shape: Sequence[Any]  # of numbers and scalars


Template = Fixed | Outside | Computed | Result | Built | Grown | Part  # how to make a value again


@dataclass(frozen=True)
class Assign:
    holder: int
    key: Any
    value: Template


@dataclass(frozen=True)
class Overwrite:
    """A tensor that every step edits in place."""

    read: int
    tensor: int
    is_tracked: bool = True  # false if gradients are off during each edit
    is_statistic: bool = False  # BatchNorm's edits do not spoil what autograd has saved


@dataclass(frozen=True)
class OverwriteEach:
    """A tensor that each step picks, and edits in place with gradients off."""

    source: Picked
    tensor: int
    is_statistic: bool


@dataclass(frozen=True)
class Store:
    """`out[t] = h`, for a tensor or a list."""

    base: Base
    position: Any
    mask: Any
    value: Template


@dataclass(frozen=True)
class Append:
    read: int
    values: Sequence[tuple[Template, Any]]  # each with its mask
    in_front: bool
    copied_to: str  # the variable that gets a longer copy, if the list itself is to stay
    longest: Any = None  # for a queue, which then drops all but that many from its front


@dataclass(frozen=True)
class Insert:
    """`states[t] = h`, for a dict. It has all of a step's keys, since their order shows."""

    read: int
    keys: Sequence[Any]
    values: Sequence[tuple[Template, Any]]  # each with its mask


@dataclass(frozen=True)
class Report:
    """A call such as `print`. Its arguments are constants and scalars."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    mask: Any
    line: Line
    function_name: str  # of the caller


Effect = Assign | Overwrite | OverwriteEach | Store | Append | Insert
