"""Where each input of a step comes from. A `read` is a position among what the guard reads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._plan.scalars import Scalar
from loopfuse._plan.symbolic import PLAIN_TENSORS


@dataclass(frozen=True)
class Variable:
    read: int
    is_edited: bool = False  # then the kernel gets a copy, since the original is overwritten


@dataclass(frozen=True)
class Tail:
    """The end of a tensor that grows."""

    read: int
    dim: int
    length: int


@dataclass(frozen=True)
class Constant:
    tensor: Tensor


@dataclass(frozen=True)
class Number:
    scalar: Scalar
    dtype: torch.dtype


@dataclass(frozen=True)
class Noise:
    tensor: int


@dataclass(frozen=True, eq=False)
class Base:
    """A tensor or list that is indexed by the step: read by the guard, or computed from such."""

    read: int | None
    tensor: int | None
    dim: int


@dataclass(frozen=True)
class Elements:
    """One entry of a base per step, or only that of the step `lag` before the first."""

    base: Base
    position: Any
    mask: Any
    like: tuple[Any, ...] | None = None  # of list elements: their structure, shapes and dtypes
    leaf: int = 0
    lag: int | None = None
    is_edited: bool = False


@dataclass(frozen=True)
class Picked:
    """A tensor of an object that each step picks. `picks` has a step's values, by their reads."""

    picks: Scalar
    read: int


@dataclass(frozen=True)
class Largest:
    """The largest value that a number has in a launch."""

    scalar: Any


@dataclass(frozen=True)
class Interval:
    """For each step, a mask of the positions from `start` up to `stop`."""

    start: Any
    stop: Any
    size: int


@dataclass(frozen=True)
class Positions:
    """For each step, `count` positions from `start` on, of which none is beyond `last`."""

    start: Any
    count: int
    last: int


@dataclass(frozen=True)
class Padded:
    """What a history or a state that shrinks starts from, followed by zeros."""

    entries: "Variable | Joined | Written"
    dim: int
    size: int | Largest


@dataclass(frozen=True)
class Joined:
    """The elements of a list, stacked or concatenated."""

    read: int
    like: tuple[Any, ...]  # the signature of each
    stacks: bool


@dataclass(frozen=True)
class Written:
    """The slots of a buffer that steps write one after another, from the oldest to the newest."""

    base: Base
    position: Scalar
    is_ring: bool  # if not, the slots from the first write on are left out
    like: Any = None  # the signature of each element, if the buffer is a list


@dataclass(frozen=True)
class UnequalElements:
    """One tensor of a list per step, each followed by zeros along an axis on which they differ."""

    base: Base
    position: Scalar
    dim: int
    size: int


Source = (
    Variable
    | Tail
    | Constant
    | Number
    | Noise
    | Elements
    | Picked
    | Largest
    | Interval
    | Positions
    | Padded
    | UnequalElements
)


def is_users(source: Source) -> bool:
    """Whether the user holds its tensors."""
    return isinstance(source, Variable | Tail | Constant | Elements | Picked)


def signature(element: Any) -> tuple[Any, ...]:
    if type(element) in PLAIN_TENSORS:
        return element.shape, element.dtype, element.device, element.layout
    leaves, structure = pytree.tree_flatten(element)
    return structure, *(signature(leaf) if type(leaf) in PLAIN_TENSORS else None for leaf in leaves)


def is_fresh_view(source: Source | None) -> bool:
    """Whether each step makes its own view of a sequence."""
    return isinstance(source, Elements) and source.like is None and source.lag is None
