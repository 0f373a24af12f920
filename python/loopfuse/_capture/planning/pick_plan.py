"""Turns the tensors of objects that each step picks into per-step inputs."""

from torch import Tensor

from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.tracing.reads import STACK_THEM, Read
from loopfuse._errors import PicksObject
from loopfuse._plan import effects, sources
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Scalar

UNLIKE_OBJECTS = PicksObject(
    "each step picks a different object, and they are not alike", STACK_THEM
)


def plan_picks(draft: Draft) -> None:
    world = draft.world
    if any(world.outside[holder].is_picked for holder, _ in world.writes):
        raise PicksObject("the step changes an object that it picks by its index", STACK_THEM)
    for read in world.reads:
        if isinstance(read.key, Scalar) and _is_changed(draft, read):
            raise PicksObject("the step changes a container that it picks objects from", STACK_THEM)
        if read.is_picked and isinstance(read.seen, Tensor):
            tensor = draft.index(read.seen)
            source = sources.Picked(world.picks, read.number)
            draft.sources[tensor] = Role.SEQUENCE, source
            if tensor in draft.edited:
                _plan_edit(draft, tensor, source)
    kinds = {type(source) for role, source in draft.sources.values() if role is Role.SEQUENCE}
    if kinds == {sources.Picked}:  # a stack of layers, which fusing does not speed up
        raise PicksObject("each step picks a different object, and takes no data", STACK_THEM)


def _is_changed(draft: Draft, read: Read) -> bool:
    assert read.parent is not None
    holder = id(read.parent.real)
    buffer = draft.interpreter.buffers.all.get((holder, 0))
    has_stores = buffer is not None and any(entry.written for entry in buffer.entries.values())
    return has_stores or any(held == holder for held, _ in draft.world.writes)


def _plan_edit(draft: Draft, tensor: int, source: sources.Picked) -> None:
    """Of the statistics that a BatchNorm keeps for each step, say."""
    dtype = draft.recording.tensors[tensor].dtype
    is_tracked = any(call.grad_enabled for call in draft.recording.edits_of(tensor))
    is_statistic = tensor in draft.recorder.statistics
    if is_tracked and draft.recorder.tracks_grad and (dtype.is_floating_point or dtype.is_complex):
        raise PicksObject("the step edits a picked tensor with gradients on", STACK_THEM)
    if any(tensor in draft.recorder.memories(kept) for kept in (*draft.carried, *draft.stored)):
        raise PicksObject("the step edits a picked tensor, and also keeps it", STACK_THEM)
    draft.uses[tensor] += 1
    draft.effects.append(effects.OverwriteEach(source, tensor, is_statistic))
