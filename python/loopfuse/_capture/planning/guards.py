"""Compiles everything that a recording read into one function that reads it all again."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.picks import member
from loopfuse._capture.tracing.reads import PLACE, Read
from loopfuse._capture.tracing.world import World
from loopfuse._plan.places import MISSING, get_place, is_constant, quick_reader
from loopfuse._plan.plan import Guard, Particulars
from loopfuse._plan.scalars import Scalar, sources_of

_FRAME = """
def guard({parameters}):
    try:
        {body}
    except (LookupError, AttributeError, ValueError):  # a place is gone, or a cell is empty
        return None
"""


def _fits(shape: tuple[int, ...], pattern: tuple[int | None, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        p in (None, s) for s, p in zip(shape, pattern, strict=True)
    )


class _Source:
    """Python source in which every object, the user's names included, is a numbered constant."""

    def __init__(self, is_loose: bool) -> None:
        self.is_loose = is_loose
        self.lines: list[str] = []
        self.keys: dict[Scalar, str] = {}  # the parameter for each that picks an object
        self.constants: dict[str, Any] = {
            "MISSING": MISSING,
            "get_place": get_place,
            "fits": _fits,
            "member": member,
        }

    def name(self, value: Any) -> str:
        name = f"k{len(self.constants)}"
        self.constants[name] = value
        return name

    def require(self, condition: str) -> None:
        self.lines.append(f"if not ({condition}): return None")

    def key(self, key: Any) -> str:
        if isinstance(key, Scalar):
            return self.keys.setdefault(key, f"key{len(self.keys)}")
        return self.name(key)

    def function(self, parameters: list[str], result: str) -> Callable[..., Any]:
        body = "\n        ".join([*self.lines, f"return {result}"])
        text = _FRAME.format(parameters=", ".join(parameters), body=body)
        exec(compile(text, "<loopfuse guard>", "exec"), self.constants)
        function: Callable[..., Any] = self.constants["guard"]
        return function


def _expectation(read: Read, source: _Source) -> str:
    value, real, is_loose = f"v{read.number}", read.real, source.is_loose
    same_type = f"type({value}) is {source.name(type(real))}"
    if is_loose and (isinstance(read.seen, Scalar) or isinstance(real, torch.Size | range)):
        return same_type
    if read.is_second_name and read.same_as is not None:
        return f"{value} is v{read.same_as.number}"
    if isinstance(real, Tensor) and read.pinned and not is_loose:
        same_type = f"{value} is {source.name(real)}"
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
    return same_type if read.same_as is None else f"{value} is v{read.same_as.number}"


def _quickest_access(read: Read, source: _Source) -> str:
    """The guard has already checked the type of the holder."""
    if read.access != PLACE or read.parent is None or read.real is MISSING:
        return read.access
    return source.name(quick_reader(read.parent.real, read.key)) + "({parent}, {key})"


def _add_lines(source: _Source, world: World, edited: list[Read], is_picked: bool) -> None:
    """Those about the picked values, or those about all others."""

    def require(condition: str, *reads: Read) -> None:
        if any(read.is_picked for read in reads) == is_picked:
            source.require(condition)

    for read in world.reads:
        if read.is_picked == is_picked:
            parent = "" if read.parent is None else f"v{read.parent.number}"
            key = source.key(read.key)
            access = _quickest_access(read, source).format(parent=parent, key=key)
            source.lines.append(f"v{read.number} = {access}")
            if read.parent is not None:
                source.require(_expectation(read, source))
    for read, test, expected in world.tests:
        if read.is_picked == is_picked and not (source.is_loose and test is len):
            source.require(f"{source.name(test)}(v{read.number}) == {source.name(expected)}")
    for left, right, is_same in world.identities:
        if world.is_outside(left) and world.is_outside(right):
            first, second = (world.outside[id(side)] for side in (left, right))
            require(f"(v{first.number} is v{second.number}) is {is_same}", first, second)
    objects = [read for read in world.outside.values() if not isinstance(read.real, Tensor)]
    for read, other in itertools.product(edited, objects):
        if other is not read and type(other.real) is type(read.real):
            require(f"v{read.number} is not v{other.number}", read, other)


def compile_guard(world: World, edited: list[Read], is_loose: bool = False) -> Guard:
    """`edited` are the objects that the step changes: no other path may lead to them.

    A loose guard lets any size and any number pass.
    """
    source = _Source(is_loose)
    _add_lines(source, world, edited, is_picked=False)
    # A launch would take a second name of a tensor for another one that shares its memory.
    values = ", ".join(
        "None" if read.is_picked or read.is_second_name else f"v{read.number}"
        for read in world.reads
    )
    return source.function(["variables", "items"], f"[{values}]")


def particulars_of(world: World) -> Particulars:
    """The numbers and shapes among what the guard and the conditions insist on."""
    assumed = [condition.scalar for condition in world.conditions if not condition.scalar.varies]
    behind_assumed = {scalar.read for scalar in sources_of(*assumed)}
    numbers, shapes, weights = {}, {}, []
    for read in world.reads:
        name = "the loop's item" if read.path[0] == "items" else f"`{read.label}`"
        if isinstance(read.real, torch.nn.Parameter):
            weights.append(tuple(read.real.shape))
        elif isinstance(read.real, Tensor) and not read.real.is_nested:
            sizes = enumerate(read.real.shape)
            shapes[name] = tuple(size for axis, size in sizes if axis not in read.free_axes)
        elif isinstance(read.seen, Scalar) and (read.pinned or read.number in behind_assumed):
            is_size = read.parent is not None and isinstance(read.parent.real, Tensor)
            numbers.update({} if is_size else {name: read.real})
    operations = frozenset(call.name for call in world.recorder.recording.calls)
    # A size of one often needs a kernel of its own, once.
    ranks = tuple(tuple(size == 1 for size in shape) for shape in shapes.values())
    return Particulars(numbers, shapes, (operations, ranks, tuple(weights)))


def compile_picks(world: World, edited: list[Read]) -> None:
    """Make `world.picks` give each step's picked values by their numbers, if they pass."""
    source = _Source(is_loose=False)
    _add_lines(source, world, edited, is_picked=True)
    fixed = [read for read in world.reads if not read.is_picked]
    wanted = [r for r in world.reads if r.is_picked and isinstance(r.seen, Tensor | Scalar)]
    values = ", ".join(f"{read.number}: v{read.number}" for read in wanted)
    parameters = [*source.keys.values(), *(f"v{read.number}" for read in fixed)]
    guard = source.function(parameters, f"{{{values}}}")
    # The step's own writes come after its kernel, too late for another step to pick them.
    written = {key for _, key in world.writes if isinstance(key, str)}

    def checked(*operands: Any) -> Any:
        if not written.isdisjoint(operands[: len(source.keys)]):
            raise LookupError
        if (picked := guard(*operands)) is None:
            raise LookupError
        return picked

    world.picks.function = checked
    world.picks.operands = (*source.keys, *(Scalar(None, False, read=r.index) for r in fixed))
