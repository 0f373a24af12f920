"""Compiles everything that a recording read into one function that reads it all again."""

from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.world import Read, World
from loopfuse._plan.places import MISSING, get_place, is_constant
from loopfuse._plan.plan import Guard
from loopfuse._plan.scalars import Scalar

_FRAME = """
def guard(variables, items):
    try:
        {body}
    except LookupError:
        return None
"""


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        p in (None, s) for s, p in zip(shape, pattern, strict=True)
    )


class _Source:
    """Python source in which every object, the user's names included, is a numbered constant."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"MISSING": MISSING, "get_place": get_place, "fits": _fits}

    def name(self, value: Any) -> str:
        name = f"k{len(self.constants)}"
        self.constants[name] = value
        return name

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")


def _expectation(read: Read, source: _Source, is_loose: bool) -> str:
    value, real = f"v{read.index}", read.real
    same_type = f"type({value}) is {source.name(type(real))}"
    if is_loose and (isinstance(read.seen, Scalar) or isinstance(real, torch.Size | range)):
        return same_type
    if isinstance(real, Tensor):
        free = range(real.dim()) if is_loose else read.free_axes
        pattern = tuple(None if axis in free else n for axis, n in enumerate(real.shape))
        shape = "fits({}.shape, {})" if free else "{}.shape == {}"
        dtype, layout = source.name(real.dtype), source.name(real.layout)
        place = (
            f"{value}.is_cpu" if real.is_cpu else f"{value}.device == {source.name(real.device)}"
        )
        return (
            f"{same_type} and {value}.dtype is {dtype} and {place} and "
            f"{value}.layout is {layout} and not {value}.is_neg() and "
            + shape.format(value, source.name(pattern))
        )
    if isinstance(read.seen, Scalar) and not read.pinned:
        return same_type
    if isinstance(real, float):
        return f"{same_type} and {value}.hex() == {source.name(real.hex())}"  # tells 0.0 from -0.0
    if is_constant(real):
        return f"{value} is {source.name(real)} or {same_type} and {value} == {source.name(real)}"
    if read.pinned:
        return f"{value} is {source.name(real)}"
    return same_type if read.same_as is None else f"{value} is v{read.same_as.index}"


def compile_guard(world: World, edited: list[Read], is_loose: bool = False) -> Guard:
    """`edited` are the objects that the step changes: no other path may lead to them.

    A loose guard lets any size and any number pass.
    """
    source = _Source()
    for read in world.reads:
        parent = f"v{read.parent.index}" if read.parent else ""
        source.lines.append(
            f"v{read.index} = {read.access.format(parent=parent, key=source.name(read.key))}"
        )
        if read.parent is not None:
            source.require(_expectation(read, source, is_loose))
    for read, test, expected in world.tests:
        if not (is_loose and test is len):
            source.require(f"{source.name(test)}(v{read.index}) == {source.name(expected)}")
    for left, right, is_same in world.identities:
        if world.is_outside(left) and world.is_outside(right):
            first, second = (world.outside[id(side)].index for side in (left, right))
            source.require(f"(v{first} is v{second}) is {is_same}")
    objects = [read for read in world.outside.values() if not isinstance(read.real, Tensor)]
    for read in edited:
        for other in objects:
            if other is not read and type(other.real) is type(read.real):
                source.require(f"v{read.index} is not v{other.index}")
    values = ", ".join(f"v{read.index}" for read in world.reads)
    body = "\n        ".join([*source.lines, f"return [{values}]"])
    text = _FRAME.format(body=body)
    exec(compile(text, "<loopfuse guard>", "exec"), source.constants)
    guard: Guard = source.constants["guard"]
    return guard
