"""Finds what a loop carries, and refuses a step that the next one would not repeat.

The next step does the same if every place that this one both read and wrote holds the same kind
of value afterwards. The tensors and numbers in those places are the carries.
"""

from typing import Any

from torch import Tensor

from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._capture.planning.draft import Draft, describe_value
from loopfuse._capture.planning.growing import match_growing_cat
from loopfuse._capture.planning.sized_plan import match_changing_size
from loopfuse._capture.tracing.axes import differs
from loopfuse._capture.tracing.compounds import form_of, places_of
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.reads import Read
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan import effects, sources
from loopfuse._plan.places import MISSING, Attribute, get_place, is_constant
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar, value_of


def find_carries(draft: Draft) -> list[tuple[Any, Any, Any, bool]]:
    """Each write that matters: its holder, key and value, and whether it is carried."""
    world, kept, counters = draft.world, [], len(draft.world.hints.counters)
    # Outer places come first, since they tell which inner containers are left behind.
    writes = list(world.writes.items())
    for place, (holder, _, value) in sorted(writes, key=lambda w: len(world.outside[w[0][0]].path)):
        if (read := world.places.get(place)) is not None and id(holder) not in draft.replaced:
            _match(draft, read, value)
    for place, (holder, key, value) in writes:
        if holder is not draft.scope.variables:
            draft.changed.append(world.outside[id(holder)])
        if place in world.places or not draft.scope.is_temporary(holder, key):
            kept.append((holder, key, value, place in world.places))
    _guard_new_keys(draft)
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


def _guard_new_keys(draft: Draft) -> None:
    """The next step would see them, unless it gets another dict."""
    world = draft.world
    for place, (holder, key, value) in world.writes.items():
        if not isinstance(holder, dict) or id(holder) in draft.replaced:
            continue
        is_new = get_place(holder, key) is MISSING or value is MISSING
        if is_new and (id(holder) in world.measured or place in world.asked):
            raise Refusal(f"the step adds the key {key!r} to a dict", "add the key before the loop")


def _match(draft: Draft, read: Read, new: Any) -> None:
    """Require the value that a place now holds to be like the one that it was read as."""
    old = read.seen
    if old is new:
        return
    if draft.world.is_outside(old) and draft.world.outside[id(old)].is_key:
        raise Refusal(
            f"the step uses `{read.label}` as a key, and replaces it", "use its name as the key"
        )
    if read.path in draft.world.hints.shared:
        raise Refusal(
            f"the step replaces `{read.label}`, which has a second name and is edited in place",
            "clone it before the loop, or write `x = x + y` for `x += y`",
        )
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
        if (carry := draft.world.late_states.get(read)) is None:
            old.next = new
            return
        with draft.recorder:
            following = as_tensor(draft.interpreter, new, carry.dtype).clone()
        draft.nexts[draft.index(carry)] = draft.index(following)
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


def _keeps_its_places(draft: Draft, holders: list[Any]) -> bool:
    """A launch has only the first of the containers, so steps may use just its fixed places."""
    writes = (write for place, write in draft.world.writes.items() if place[0] in map(id, holders))
    is_indexed = any(map(draft.interpreter.buffers.is_base, holders))
    return not is_indexed and all(write.value is not MISSING for write in writes)


def _match_parts(draft: Draft, read: Read, new: Any) -> bool:
    world, old = draft.world, read.real
    if not isinstance(old, tuple):
        draft.changed.append(read)
    before, after = places_of(world, old), places_of(world, new)
    if before is not None:  # as the step found it
        before = [
            (h, key)
            for h, key in before
            if isinstance(key, Attribute) or get_place(h, key) is not MISSING
        ]
    first = world.outside[id(old)]
    # A dict that is its own `__dict__` is reached twice, but so is the next one.
    has_twin = any(other.same_as is first and other.parent is not first for other in world.reads)
    if has_twin or before is None or after is None or form_of(old, before) != form_of(new, after):
        return False
    holders = [old, get_place(old, Attribute("__dict__"))]
    if not _keeps_its_places(draft, holders):
        raise StepsDiffer(
            f"the step replaces `{read.label}`, and also adds to it or indexes it by the step",
            "use only its fixed elements, and put all of them into the new one",
            only_warns=True,
        )
    draft.templates.carried.add(id(old))
    if edited := {holder for holder, _ in world.writes}.intersection(map(id, holders)):
        draft.needs_first_step = True
        draft.replaced |= edited
    for (old_holder, key), (new_holder, _) in zip(before, after, strict=True):
        part = world.first_read(old_holder, key)
        if world.is_outside(part.seen) and isinstance(part.seen, Tensor):
            index = draft.index(part.seen)
            draft.sources[index] = (
                Role.INVARIANT,
                sources.Variable(world.outside[id(part.seen)].index, index in draft.edited),
            )
        _match(draft, part, world.read(new_holder, key))
    return True
