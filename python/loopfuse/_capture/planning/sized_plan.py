"""Plans for histories, and for axes whose length changes; see tracing/axes.py."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.tracing.axes import differs
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.histories import History
from loopfuse._capture.tracing.reads import Read
from loopfuse._capture.tracing.recalls import UNLIKE_ELEMENTS
from loopfuse._errors import Refusal
from loopfuse._plan import effects
from loopfuse._plan.extents import factor_of, resized
from loopfuse._plan.recording import Call, Recording, map_nested
from loopfuse._plan.scalars import is_late


def _carry(draft: Draft, history: History) -> None:
    history.room.operands = (history.length,)
    draft.nexts[draft.index(history.first)] = draft.index(history.array)


def _guard_elements(draft: Draft, items: Any, added: list[tuple[Tensor, int]]) -> None:
    """A history has copies of a list's elements, which would miss an edit in place."""
    draft.indexed_lists.append(draft.world.outside[id(items)].index)
    for element, made_calls in added:
        edited = draft.recording.edited_roots(made_calls) | draft.edited
        if draft.recording.root(draft.index(element)) in edited:
            raise Refusal(
                "the step edits an element of a list that it also reads back",
                "write `x = x + y` for `x += y`",
            )


def close_histories(draft: Draft) -> None:
    """Each history takes what the step has added, and becomes a carry."""
    recalls = draft.interpreter.recalls
    for joined in recalls.lists.values():
        _carry(draft, joined.catch_up(is_step_over=True))
        _guard_elements(draft, joined.items, joined.early)
        if not joined.history.added:
            raise UNLIKE_ELEMENTS.copy()
    for buffer in recalls.buffers.values():
        if not buffer.has_written:
            buffer.give_up()
        _carry(draft, buffer.history)
        if isinstance(buffer.base, list):
            _guard_elements(draft, buffer.base, [(buffer.newest_element, 0)])
    for growing in draft.world.growing_tensors.all:
        _carry(draft, growing.history)


def match_changing_size(draft: Draft, read: Read, new: Tensor) -> bool:
    """Whether a tensor that the step replaces with one of another size can be carried."""
    world, axes = draft.world, draft.world.axes
    for growing in world.growing_tensors.all:
        if growing.first is read.seen and growing.is_latest(new) and growing.history.added:
            added, dim = growing.history.added, growing.history.dim
            with torch.set_grad_enabled(draft.recorder.tracks_grad):
                piece = draft.index(draft.recorder.record(torch.ops.aten.cat.default, added, dim))
            draft.grown[draft.index(new)] = effects.Grown(read.index, piece, dim)
            draft.uses[piece] += 1
            growing.first_length.next = growing.history.length
            return True
    old, changing = read.seen, axes.leading_axes(new)
    if len(changing) != 1 or (old.dim(), old.dtype) != (new.dim(), new.dtype):
        return False
    ((dim, axis),) = changing.items()
    if any(old.size(other) != new.size(other) for other in range(old.dim()) if other != dim):
        return False
    axes.use_selections()
    if axis.mask is None or read.path in world.hints.growing_tensors:
        return False
    if world.hints.shrinking.get(read.path) != (dim, axis.whole):
        world.hints.shrinking[read.path] = dim, axis.whole
        raise RecordAgain
    whole, _, length = world.shrinking[id(old)]
    part = draft.templates.of(new)
    assert isinstance(part, effects.Part)
    if draft.recording.tensors[part.whole].shape != whole.shape:
        return False
    draft.nexts[draft.index(whole)], length.next = part.whole, axis.length
    draft.needs_last_step = True  # the user's last state is then an ordinary tensor
    return True


def _integers_of(recording: Recording, call: Call) -> Iterator[int]:
    found: list[Any] = []
    map_nested(found.append, list(call.arguments.values()))
    for tensor in (*call.operands(), *call.results):
        found += recording.tensors[tensor].shape
    yield from (value for value in map(factor_of, found) if type(value) is int and value != 0)


def mark_sized_calls(draft: Draft) -> None:
    """Tell each call its extents. It may be called again, once more calls have been added."""
    extents = draft.world.axes.extents()
    for call in draft.recording.calls if extents else []:
        numbers = set(_integers_of(draft.recording, call))
        call.extents = [e for e in extents if any(number % e.witness == 0 for number in numbers)]


def _may_lose_axis(call: Call, shape: tuple[int, ...], witness: int) -> bool:
    if not call.name.startswith("aten::squeeze"):
        return False
    dims = call.arguments.get("dim", range(len(shape)))
    return any(shape[dim] == witness for dim in ([dims] if type(dims) is int else dims))


def guard_sizes(draft: Draft) -> None:
    world, axes, recording = draft.world, draft.world.axes, draft.recording
    if not axes.all:
        return
    mark_sized_calls(draft)
    if draft.interpreter.ran_hidden_code or any(
        axes.has_sized_shape(draft.recorder.sample(leaf.tensor or 0)) for leaf in world.late
    ):
        raise differs("a tensor that Python code looks at")
    for call in recording.calls:
        for extent in call.extents:
            shapes = [recording.tensors[tensor].shape for tensor in call.operands()]
            if shapes and _may_lose_axis(call, shapes[0], extent.witness):
                length = axes.all[extent.witness].length
                if not world.assume(world.compute(operator.ne, length, 1)) or is_late(length):
                    raise differs("a tensor that the step squeezes")
    # A state that shrinks may be a view of itself, since PyTorch runs its last step.
    carried = [i for i in draft.carried if not axes.has_sized_shape(draft.recorder.sample(i))]
    parts = [part.tensor for part in draft.templates.parts.values() if part.whole in draft.stored]
    lasting = {m for i in (*carried, *draft.stored, *parts) for m in draft.recorder.memories(i)}
    if not lasting.isdisjoint(axes.views):
        raise Refusal(
            "the step keeps a slice that moves, or an element that it reads far back",
            "keep a clone",
        )


def integers_of(recording: Recording) -> set[int]:
    return {number for call in recording.calls for number in _integers_of(recording, call)}


def agree(first: Recording, second: Recording) -> bool:
    """Whether two recordings of a step differ in nothing but their witnesses."""
    extents = [sorted(each.extents(), key=lambda e: e.tensor) for each in (first, second)]
    if len(extents[0]) != len(extents[1]) or len(first.calls) != len(second.calls):
        return False
    sizes = {old.witness: new.witness for old, new in zip(*extents, strict=True)}

    def described(recording: Recording, sizes: dict[int, int]) -> str:
        shapes = [resized(info.shape, sizes) for info in recording.tensors]
        calls = [(c.name, resized([*c.arguments.values()], sizes)) for c in recording.calls]
        return repr((shapes, calls))

    return described(first, sizes) == described(second, {})
