"""Finds what a loop carries, and refuses a step that the next one would not repeat.

The next step does the same if every place that this one both read and wrote holds the same kind
of value afterwards. The tensors and numbers in those places are the carries.
"""

from typing import Any

from torch import Tensor

from loopfuse._capture.planning import templates
from loopfuse._capture.planning.draft import Draft, describe_value
from loopfuse._capture.planning.growing import match_growing_cat
from loopfuse._capture.planning.sized_plan import match_changing_size
from loopfuse._capture.tracing.axes import differs
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.world import Read
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan import effects, sources
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar, value_of


def find_carries(draft: Draft) -> list[tuple[Any, Any, Any, bool]]:
    """Each write that matters: its holder, key and value, and whether it is carried."""
    world, kept, counters = draft.world, [], len(draft.world.hints.counters)
    for place, (holder, key, value) in list(world.writes.items()):
        read = world.places.get(place)
        is_new = isinstance(holder, dict) and (key not in holder or value is MISSING)
        if is_new and (id(holder) in world.measured or place in world.asked):
            raise Refusal(f"the step adds the key {key!r} to a dict", "add the key before the loop")
        if holder is not draft.scope.variables:
            draft.changed.append(world.outside[id(holder)])
        if read is not None and id(holder) not in draft.replaced:
            _match(draft, read, value)
        if read is not None or not draft.scope.is_temporary(holder, key):
            kept.append((holder, key, value, read is not None))
    for buffer in draft.interpreter.buffers.all.values():
        if buffer.first_length is not None:
            buffer.first_length.next = buffer.length
        if buffer.first_front is not None:
            buffer.first_front.next = buffer.front
    for read in world.reads:
        if isinstance(read.seen, Scalar) and read.seen.varies and read.seen.next is None:
            read.seen.next = read.seen
    if len(world.hints.counters) > counters or world.hints.is_outdated:
        raise RecordAgain
    for index in draft.edited & draft.sources.keys():
        if index not in draft.nexts:
            draft.nexts[index] = index
        if draft.nexts[index] == index:
            source = draft.sources[index][1]
            assert isinstance(source, sources.Variable)
            is_tracked = any(call.grad_enabled for call in draft.recording.edits_of(index))
            is_statistic = index in draft.recorder.statistics
            draft.effects.append(effects.Overwrite(source.read, index, is_tracked, is_statistic))
    return [
        (holder, key, value, is_carried and id(holder) not in draft.replaced)
        for holder, key, value, is_carried in kept
    ]


def _match(draft: Draft, read: Read, new: Any) -> None:
    """Require the value that a place now holds to be like the one that it was read as."""
    old = read.seen
    if old is new:
        return
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        axes = draft.world.axes
        if axes.has_sized_shape(old) or axes.has_sized_shape(new):
            if match_changing_size(draft, read, new):
                return
            raise differs(f"`{read.label}`")
        if (old.shape, old.dtype) == (new.shape, new.dtype):
            draft.nexts[draft.index(old)] = draft.index(new)
            draft.carried.append(draft.index(new))
            return
        if match_growing_cat(draft, read, new):
            return
    elif isinstance(old, Scalar) and type(value_of(new)) is type(old.value):
        draft.world.hints.counters.add(read.path)
        old.next = new
        return
    elif is_constant(old):
        if type(old) is type(value_of(new)) and old == draft.world.assume(new):
            return
    elif (
        type(old) is type(new)
        and not draft.world.is_outside(new)
        and _match_parts(draft, read, new)
    ):
        return
    before, after = describe_value(old), describe_value(new)
    if before == after:
        raise StepsDiffer(
            f"`{read.label}` is {before} that cannot be carried from step to step",
            "carry tensors and numbers, in variables or in a container that each step makes anew",
        )
    raise StepsDiffer(
        f"`{read.label}` changes from {before} to {after}, but a value "
        "that is carried between steps must keep its type and shape",
        "keep its shape fixed, or append to a list and join it after the loop",
    )


def _keeps_its_places(draft: Draft, old: Any, places: list[tuple[Any, Any]]) -> bool:
    """A launch has only the first of the containers, so steps may use just its fixed places."""
    holders = [old, getattr(old, "__dict__", None)]
    known = {(id(holder), key) for holder, key in places}
    return not any(map(draft.interpreter.buffers.is_base, holders)) and all(
        place in known and write.value is not MISSING
        for place, write in draft.world.writes.items()
        if place[0] in map(id, holders)
    )


def _match_parts(draft: Draft, read: Read, new: Any) -> bool:
    world, old = draft.world, read.real
    if not isinstance(old, tuple):
        draft.changed.append(read)
    has_twin = any(other.same_as is world.outside[id(old)] for other in world.reads)
    before, after = templates.places_of(world, old), templates.places_of(world, new)
    if (
        has_twin
        or before is None
        or after is None
        or [k for _, k in before] != [k for _, k in after]
    ):
        return False
    if not _keeps_its_places(draft, old, before):
        raise StepsDiffer(
            f"the step replaces `{read.label}`, and also adds to it or indexes it by the step",
            "use only its fixed elements, and put all of them into the new one",
            only_warns=True,
        )
    draft.templates.carried.add(id(old))
    for (old_holder, key), (new_holder, _) in zip(before, after, strict=True):
        if (id(old_holder), key) in world.writes:
            draft.needs_first_step = True
            draft.replaced.add(id(old_holder))
        part = world.first_read(old_holder, key)
        if world.is_outside(part.seen) and isinstance(part.seen, Tensor):
            index = draft.index(part.seen)
            draft.sources[index] = (
                Role.INVARIANT,
                sources.Variable(part.index, index in draft.edited),
            )
        _match(draft, part, world.read(new_holder, key))
    return True
