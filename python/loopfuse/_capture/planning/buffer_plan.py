"""Turns the elements that a step used into per-step inputs, outputs and lagged carries."""

import ast
import itertools
import operator
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.planning import templates
from loopfuse._capture.planning.draft import Draft, describe_value
from loopfuse._capture.tracing.buffers import LONGEST_LAG, Buffer, Entry, parts_in
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.picks import member
from loopfuse._capture.tracing.world import World
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan import effects, sources
from loopfuse._plan.plan import Relation
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar
from loopfuse._plan.stretch import FIRST_HORIZON, Stretch, steps_in_turn
from loopfuse._plan.symbolic import example_of


def plan_buffer(draft: Draft, buffer: Buffer) -> None:
    entries, is_tensor = list(buffer.entries.values()), isinstance(buffer.base, Tensor)
    edited = draft.recording.edited_roots()
    for entry in entries:
        if is_tensor:
            entry.written = draft.recording.root(draft.index(entry.value)) in edited
        elif entry.found is not None and _is_edited(draft, entry):
            raise Refusal(
                "the step edits an element of a list in place",
                "write `items[t] = items[t] + y` for `items[t] += y`",
            )
    written = [entry for entry in entries if entry.written]
    if buffer.is_table and written:
        raise Refusal(
            "the step takes Python numbers from a list or tensor that it also writes",
            "take the numbers from a copy that the loop leaves alone",
        )
    base = _base_of(draft, buffer, written)
    for entry in entries:
        writer, lag = _find_writer(draft, buffer, base, entry, written)
        if writer is not None:
            _carry_through(draft, base, entry, writer, lag)
        elif entry.found is not None:
            like = None if is_tensor else sources.signature(entry.found)
            for number, leaf in enumerate(pytree.tree_leaves(entry.found)):
                source = sources.Elements(
                    base, entry.position, entry.mask, like, number, None, bool(written)
                )
                draft.sources[draft.index(leaf)] = Role.SEQUENCE, source
                draft.bounds.append(source)
    values = [(_template_for_each_step(draft, entry.value, is_tensor), entry) for entry in written]
    if isinstance(buffer.base, dict):
        assert base.read is not None
        each = [(value, entry.mask) for value, entry in values]
        draft.effects.append(effects.Insert(base.read, [e.position for e in written], each))
        return
    appended = [(value, entry.mask) for value, entry in values if entry.appended]
    if appended or buffer.front is not None:
        assert base.read is not None
        draft.effects.append(effects.Append(base.read, appended, *_growth(draft, buffer)))
    for value, entry in values:
        if not entry.appended:
            draft.effects.append(effects.Store(base, entry.position, entry.mask, value))


def _is_edited(draft: Draft, entry: Entry) -> bool:
    """Of a list or dict. The step has a copy of its containers, and stand-ins for its tensors."""
    if [*map(id, parts_in(entry.found))] != [*map(id, entry.parts)]:
        return True
    tensors = map(draft.index, pytree.tree_leaves(entry.found))
    return not draft.recording.edited_roots().isdisjoint(tensors)


def _copied_containers(buffer: Buffer) -> list[Any]:
    """The step's copies of the lists and dicts that are, or are in, its elements."""
    parts = (part for entry in buffer.entries.values() for part in entry.parts)
    return [part for part in parts if not isinstance(part, Tensor | tuple)]


def keeps_copied_container(draft: Draft) -> bool:
    """Whether one has a template so far, which would make another object."""
    buffers = draft.interpreter.buffers.all.values()
    return any(map(draft.templates.describes, itertools.chain(*map(_copied_containers, buffers))))


def _holds_any(items: Any, *objects: Any) -> bool:
    return not set(map(id, objects)).isdisjoint(map(id, parts_in(items)[1:]))


def guard_copied_containers(draft: Draft) -> None:
    """The step must not store one, nor change its original by another path."""
    world = draft.world
    if keeps_copied_container(draft):
        reason = "the step stores a list or dict that it takes from an element of another"
        raise Refusal(reason, "store a copy of it, or use a tuple", only_warns=True)
    for buffer in draft.interpreter.buffers.all.values():
        kinds = set(map(type, _copied_containers(buffer)))
        if changed := [read for read in draft.changed if type(read.real) in kinds]:
            reads = [world.outside[id(buffer.base)], *changed]
            objects = (Scalar(read.real, False, read=read.index) for read in reads)
            if world.assume(world.compute(_holds_any, *objects)):
                raise Refusal(
                    f"the step changes a list or dict that is also in `{reads[0].label}`",
                    "change a copy of it",
                    only_warns=True,
                )


def guard_lasting_views(draft: Draft, buffer: Buffer) -> None:
    """An element that outlasts its step is a view in eager, so no later step may write to it."""
    leaving = (*draft.carried, *draft.stored)
    lasting = {memory for index in leaving for memory in draft.recorder.memories(index)}
    if not lasting.isdisjoint(draft.interpreter.buffers.window_copies):
        raise Refusal("the step keeps a window of a tensor that it fills", "keep a clone")
    for view, writer in itertools.product(buffer.entries.values(), repeat=2):
        is_kept = draft.recording.root(draft.index(view.value)) in lasting
        if is_kept and writer.written and _relate(draft, draft.bases[buffer], writer, view) != 0:
            reason = "the step keeps a view of an element that a later step overwrites"
            raise Refusal(reason, "keep a clone")


def _relate(draft: Draft, base: sources.Base, later: Entry, earlier: Entry) -> int | None:
    """How many steps after `earlier` the other entry reaches an element. Launches check it."""
    first = later.position, later.mask
    relation = Relation(
        base, first, first if later is earlier else (earlier.position, earlier.mask)
    )
    values = [example_of(read.real) for read in draft.world.reads]
    steps = min(max(draft.steps, 2), FIRST_HORIZON)
    lag = Stretch(draft.invariants, values, steps).lag(relation)
    draft.relations.append(relation._replace(lag=lag))
    return lag


def _growth(draft: Draft, buffer: Buffer) -> tuple[bool, str, Any]:
    (in_front, copied_to), *others = buffer.growth
    read = draft.world.outside[id(buffer.base)]
    is_read = buffer.is_indexed or draft.interpreter.buffers.is_touched(buffer.base)
    has_twin = any(other.same_as is read for other in draft.world.reads)
    if others or (in_front and is_read) or (copied_to and has_twin):
        raise Refusal(f"`{read.label}` grows in a way that cannot be followed", "append to it")
    if buffer.front is None:
        return in_front, copied_to, getattr(buffer.base, "maxlen", None)
    return in_front, copied_to, draft.world.compute(operator.sub, buffer.length, buffer.front)


def _size_as_ring(draft: Draft, buffer: Buffer) -> int:
    """Zero if it is better off as a carry, or cannot have a history."""
    base = buffer.base
    if isinstance(base, Tensor):
        is_long = base.size(buffer.dim) > LONGEST_LAG
        return base.size(buffer.dim) if is_long and draft.is_invariant(draft.index(base)) else 0
    has_tensors = type(base) is list and all(type(item) is Tensor for item in base)
    return len(base) if has_tensors else 0


def _may_have_history(draft: Draft, buffer: Buffer) -> bool:
    """If so, the next recording gives it one."""
    hints, read = draft.world.hints, draft.world.outside.get(id(buffer.base))
    if read is None or read.path in hints.recalled | hints.no_history:
        return False
    if buffer.length is not None:
        hints.recalled.add(read.path)
        return True
    if (recalled := draft.interpreter.recalls.of_buffer(buffer.base)) is not None:
        recalled.give_up()
    written = [slot for slot, entry in buffer.entries.items() if entry.written]
    if len(written) != 1 or (size := _size_as_ring(draft, buffer)) == 0:
        return False
    position = buffer.entries[written[0]].position
    values = [read.real for read in draft.world.reads]
    stretch = Stretch(draft.invariants, values, min(draft.steps, FIRST_HORIZON))
    slots = stretch.scalars.per_step(position)
    if steps_in_turn(slots, size, is_ring=True) < len(slots):
        return False
    hints.buffers[read.path] = buffer.dim, written[0]
    return True


def gather_instead(draft: Draft, buffer: Buffer, reason: str, advice: str) -> BaseException:
    """Index the buffer at run time, as a value of the step, if that has not been tried."""
    hints, windows = draft.world.hints, draft.interpreter.buffers.short_windows
    if not windows <= hints.split_windows:
        hints.split_windows |= windows
        return RecordAgain()
    if _may_have_history(draft, buffer):
        return RecordAgain()
    subscripts = {node for node in buffer.subscripts if isinstance(node, ast.expr)}
    if not subscripts or subscripts <= hints.gathered:
        return Refusal(reason, advice)
    hints.gathered |= subscripts
    return RecordAgain()


def _is_looked_through(world: World, mapping: dict[Any, Any]) -> bool:
    """Whether the step sees more of it than the entries that it indexes."""
    has_asked = any(held == id(mapping) for held, _ in world.asked)
    # Any dict may be the one in which an object keeps its attributes.
    picks_attributes = any(read.access.startswith(member.__name__) for read in world.reads)
    return has_asked or picks_attributes or id(mapping) in world.measured


def _base_of(draft: Draft, buffer: Buffer, written: list[Entry]) -> sources.Base:
    read = draft.world.outside.get(id(buffer.base))
    if not isinstance(buffer.base, Tensor):
        assert read is not None
        constant_places = [key for held, key in draft.world.places if held == id(buffer.base)]
        is_set = any(held == id(buffer.base) for held, _ in draft.world.writes)
        is_overwritten = not all(entry.appended for entry in written)
        if (
            written
            and isinstance(buffer.base, dict)
            and _is_looked_through(draft.world, buffer.base)
        ):
            raise Refusal(
                f"the step writes to `{read.label}` by its index, and also looks through it",
                "append the values to a list, and read only its tensors back",
            )
        if is_set or (constant_places and is_overwritten):
            raise Refusal(
                f"`{read.label}` is used both at fixed and at moving positions",
                "put the fixed elements into variables before the loop",
            )
        if written or buffer.front is not None:
            draft.changed.append(read)
        if any(entry.found is not None for entry in buffer.entries.values()):
            draft.indexed_lists.append(read.index)
        return sources.Base(read.index, None, 0)
    index = draft.index(buffer.base)
    if not draft.is_invariant(index):
        if buffer.is_table:
            raise Refusal(
                "the step takes Python numbers from a tensor that it also changes",
                "take the numbers from a clone that the loop leaves alone",
            )
        raise gather_instead(
            draft,
            buffer,
            "a tensor that changes is indexed by the step",
            "index it by a tensor, with `index_select`",
        )
    if written:
        root = draft.recording.root(index)
        peers = [
            b
            for b in draft.interpreter.buffers.all.values()
            if isinstance(b.base, Tensor) and b is not buffer
        ]
        if root not in draft.recorder.inputs or any(
            draft.recording.root(draft.index(b.base)) == root for b in peers
        ):
            raise gather_instead(
                draft,
                buffer,
                "a tensor is written through several views",
                "index the tensor itself at each write",
            )
    if read is not None and id(buffer.base) not in draft.world.measured:
        read.free_axes.add(buffer.dim)
    draft.bases[buffer] = sources.Base(None if read is None else read.index, index, buffer.dim)
    return draft.bases[buffer]


def _find_writer(
    draft: Draft, buffer: Buffer, base: sources.Base, entry: Entry, written: list[Entry]
) -> tuple[Entry | None, int]:
    """The entry whose earlier write this one reads, and how many steps earlier."""
    found: tuple[Entry | None, int] = None, 0
    for other in written:
        if (entry.appended and other.appended) or (other is entry and entry.found is None):
            continue
        lag = _relate(draft, base, entry, other)
        if lag is None or (lag > 0 and entry.written):
            reason = "the step reads back what it wrote in an irregular pattern"
            raise gather_instead(
                draft, buffer, reason, "keep the values in a tensor, and index that"
            )
        if lag > LONGEST_LAG:
            reason = f"the step reads what it wrote more than {LONGEST_LAG} steps before"
            advice = "keep the last values in a tensor `ring`, and use `ring[t % lag]`"
            raise gather_instead(draft, buffer, reason, advice)
        found = (other, lag) if lag > 0 else found
    return found


def _carry_through(draft: Draft, base: sources.Base, entry: Entry, writer: Entry, lag: int) -> None:
    """Pass a written element along a chain of carries to the step that reads it."""
    found, value = entry.found, writer.value
    like = sources.signature(found)
    if (draft.world.is_outside(value) and not isinstance(value, Tensor)) or sources.signature(
        value
    ) != like:
        raise StepsDiffer(
            "the elements of a list change in type or shape",
            "start the list with elements of the shape and dtype that the step adds",
        )
    pairs = zip(pytree.tree_leaves(found), pytree.tree_leaves(value), strict=True)
    for number, (leaf, newest) in enumerate(pairs):
        newer = draft.index(newest)
        for age in range(1, lag + 1):
            index = draft.index(leaf if age == lag else draft.recorder.add_input(leaf))
            is_list = base.tensor is None
            # Keys cannot be counted backwards, but the reader's first steps have the same ones.
            is_keyed = is_list and isinstance(draft.world.reads[base.read or 0].real, dict)
            position, back = (entry.position, age - lag) if is_keyed else (writer.position, age)
            source = sources.Elements(base, position, None, like if is_list else None, number, back)
            draft.sources[index], draft.nexts[index] = (Role.CARRY, source), newer
            draft.bounds.append(source)
            newer = index


def _template_for_each_step(draft: Draft, value: Any, is_copied: bool) -> effects.Template:
    template = draft.templates.of(value)
    if template is None and isinstance(value, Tensor):
        raise StepsDiffer(
            "the step stores the entries that a mask or a moving slice has selected",
            "store the whole tensor and the mask, and select after the loop",
        )
    if template is None:
        raise Refusal(
            f"the step stores {describe_value(value)}, which cannot be rebuilt for every step",
            "store its tensors instead, and build it after the loop",
        )
    indices = templates.results_in(template)
    if templates.holds_growing_tensor(template):
        raise Refusal(
            "the step stores a tensor that grows",
            "store only the new piece, and join the pieces after the loop",
        )
    draft.needs_first_step |= draft.templates.has_rebuilt_carried  # it stores the user's own
    draft.uses.update(indices)
    draft.stored += [] if is_copied else indices
    draft.stored_values.append(value)
    return template
