"""Objects that differ from step to step: `layers[t]`, `table[t]`, `getattr(self, f"mean_{t}")`.

What the step reads through one is checked for every step, and its tensors become sequences.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import nn

from loopfuse._capture.tracing.world import World
from loopfuse._plan.scalars import Scalar, is_late, sources_of, varies


def member(owner: Any, name: str) -> Any:
    """An attribute that no code has a say in."""
    kind: Any = type(owner)
    if hasattr(kind, name) or kind.__getattribute__ is not object.__getattribute__:
        raise LookupError(name)
    own = getattr(owner, "__dict__", {})
    fallback = getattr(owner.__class__, "__getattr__", None)  # not a compiled model's own
    if name not in own and fallback is nn.Module.__getattr__:
        tables = (own["_parameters"], own["_buffers"], own["_modules"])
        own = next((table for table in tables if name in table), own)
    return own[name]


def can_pick(world: World, holder: Any, key: Any) -> bool:
    is_ahead = varies(key) and not is_late(key) and world.picks not in sources_of(key)
    return world.may_pick and is_ahead and world.is_outside(holder) and world.recorder.mask is None


def pick(world: World, holder: Any, key: Scalar, get: Callable[[Any, Any], Any]) -> Any:
    """`get` is `get_place` or `member`."""
    access = get.__name__ + "({parent}, {key})"
    read = world.add_read(world.outside[id(holder)], access, key, get(holder, key.value))
    world.picks.operands += (key,)
    read.seen = world.present(read)
    if type(read.real) is int or isinstance(read.real, float):
        read.seen = Scalar(read.real, True, operator.itemgetter(read.number), (world.picks,))
        world.scalars.append(read.seen)
    return read.seen
