"""Tells which calls of `torch.distributions` can simply run. The others are interpreted.

Its code is pure, but it caches in its objects and calls their methods, which may be the user's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from loopfuse._capture.tracing.world import World
from loopfuse._errors import Refusal
from loopfuse._plan.places import is_constant
from loopfuse._plan.scalars import Scalar


def is_theirs(definition: Any) -> bool:
    """Of a function or a class."""
    return str(definition.__module__).startswith("torch.distributions")


def is_closed(world: World, value: Any) -> bool:
    """Whether it leads only to tensors, constants, and library objects that the step has made."""
    pending, seen = [value], set()
    while pending:
        if isinstance(part := pending.pop(), Tensor) or is_constant(part) or id(part) in seen:
            continue
        seen.add(id(part))
        if world.is_outside(part):
            return False
        if type(part) is dict or isinstance(part, list | tuple):
            pending += part.values() if type(part) is dict else part
        elif is_theirs(type(part)) and not world.is_outside(vars(part)):
            pending += vars(part).values()
        else:
            return False
    return True


def can_run(world: World, callee: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """A number that is an argument itself is fixed for the call."""
    values = [value for value in (*args, *kwargs.values()) if not isinstance(value, Scalar)]
    return is_theirs(callee) and is_closed(world, values)


@contextlib.contextmanager
def only_warning() -> Iterator[None]:
    """The first release ran their code for the user's subclasses too, and so refused none."""
    try:
        yield
    except Refusal as refusal:
        refusal.only_warns = True
        raise
