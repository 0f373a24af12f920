"""Plans for the Python values that come out of a kernel, and bounds their memory."""

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.planning import templates
from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.tracing.buffers import Entry
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.world import USED_TOO_EARLY
from loopfuse._errors import DependsOnValues, Refusal
from loopfuse._plan.effects import Append
from loopfuse._plan.plan import LateValues
from loopfuse._plan.recording import CPU
from loopfuse._plan.scalars import Scalar, is_array, is_late, sources_of, value_of

MOST_PASSING_BYTES = 4 << 20  # writing them takes several times as long as starting a launch
MOST_PASSING_BYTES_ON_GPU = 256 << 20  # likewise, at its speed
FEWEST_BOUNDED_STEPS = 16  # so that a large state is not copied in and out at every step
STEPS_BETWEEN_REPORTS = 1024  # a user who prints wants to see progress


def _is_only_read(draft: Draft, entry: Entry) -> bool:
    if entry.written or entry.found is None:
        return False
    roots = (draft.recording.root(draft.index(leaf)) for leaf in pytree.tree_leaves(entry.found))
    return draft.recording.edited_roots().isdisjoint(roots)


def _carry_in_kernel(draft: Draft, needed: list[Scalar]) -> None:
    """Record again, if some of those numbers are late only because an earlier step's were."""
    world, sources = draft.world, set(sources_of(*needed))
    states = {
        read.path
        for read in world.reads
        if isinstance(read.seen, Scalar) and read.seen in sources and read.seen.is_carried
        if is_late(read.seen) and type(read.real) in (int, float)
    }
    if states - world.hints.late_states:
        world.hints.late_states |= states
        raise RecordAgain


def guard_written_arrays(draft: Draft) -> None:
    """Those are written after the kernel, so nothing in the step may read their memory."""
    world = draft.world
    for written in dict.fromkeys(world.written_arrays):
        for read in world.reads:
            could_be_it = is_array(read.real) or isinstance(read.real, Tensor)
            is_only_written = read in world.written_arrays and read not in world.read_arrays
            if not could_be_it or is_only_written or read.is_second_name:
                continue
            pair = (Scalar(each.real, False, read=each.index) for each in (written, read))
            if world.assume(world.compute(_may_overlap, *pair)):
                raise Refusal(
                    "the step writes into a NumPy array whose memory it also reads",
                    "keep what it reads back in a tensor",
                )


def _may_overlap(array: Any, other: Any) -> bool:
    if isinstance(other, Tensor):
        has_memory = other.is_cpu and torch._C._has_storage(other)
        if not has_memory or other.untyped_storage().resizable():  # then NumPy has never seen it
            return False
        other = torch.empty(0, dtype=torch.uint8, device=CPU).set_(other.untyped_storage()).numpy()
    return bool(sys.modules["numpy"].may_share_memory(array, other))


def plan_late_values(draft: Draft) -> None:
    """Whatever a launch needs before its kernel must not be late."""
    world, recorder = draft.world, draft.recorder
    if not world.late:
        return
    masks = [] if world.hints.hosts_draws else [draw.mask for draw in recorder.draws.values()]
    if any(map(is_late, masks)) and all(info.device == CPU for info in draft.recording.tensors):
        world.hints.hosts_draws = True
        raise RecordAgain
    early = [*recorder.numbers.values(), *masks]
    early += [each for call in world.draws.calls for each in call]
    for buffer in draft.interpreter.buffers.all.values():
        for entry in buffer.entries.values():
            if entry.appended and not buffer.is_indexed:
                continue
            if is_late(entry.mask) and _is_only_read(draft, entry):
                entry.mask = None  # reading it at every step does no harm
            early += [entry.position, entry.mask]
    if needed := list(filter(is_late, early)):
        _carry_in_kernel(draft, needed)
        raise USED_TOO_EARLY.copy()
    draws_on_gpu = not all(draw.sample.is_cpu for draw in recorder.draws.values())
    if world.guesses() and recorder.turns and draws_on_gpu:
        # A step that was guessed wrongly may have an invalid rate, and a GPU would not recover.
        raise DependsOnValues(
            "the step branches on a tensor that changes, and draws by a tensor on a GPU",
            "express the choice with torch.where",
        )
    draft.uses.update(leaf.tensor for leaf in world.late if leaf.tensor is not None)


def guard_lent_tensors(draft: Draft) -> None:
    """`numpy()` shares the tensor's memory in eager, but gives a copy here."""
    root = draft.recording.root
    lent = set(map(root, draft.recorder.lent))
    lasting = {*draft.recording.edited_roots(), *map(root, draft.stored)}
    if not lent.isdisjoint(lasting | (draft.recorder.inputs - draft.nexts.keys())):
        raise Refusal(
            "the step shares a tensor with NumPy, and also keeps or edits it",
            "convert a copy",
        )
    draft.needs_last_step |= not lent.isdisjoint(map(root, draft.carried))


def late_values(draft: Draft) -> LateValues | None:
    world = draft.world
    if not world.late:
        return None
    return LateValues(world.late, world.guesses(), list(filter(is_late, world.scalars)))


def most_steps(draft: Draft) -> int:
    """Of one launch. It holds some values for all its steps, which eager drops after each."""
    world = draft.world
    passing = {*draft.recorder.draws, *(check.tensor for check in draft.checks)}
    passing.update(leaf.tensor for leaf in world.late if leaf.tensor is not None)
    rings = [each for each in draft.interpreter.recalls.buffers.values() if each.is_ring]
    passing.update(draft.index(ring.history.added[0]) for ring in rings)
    appends = [effect for effect in draft.effects if isinstance(effect, Append)]
    for append in appends:
        for template, mask in append.values:
            is_kept = mask is None and append.longest is None
            passing.update(() if is_kept else templates.results_in(template))
    infos = [draft.recording.tensors[tensor] for tensor in passing]
    size = sum(math.prod(info.shape) * info.kernel_dtype.itemsize for info in infos)
    scalars = [*world.scalars, *(scalar for scalar, _ in world.draws.calls)]
    size += sum(s.value.nbytes for s in scalars if s.varies and is_array(s.value))
    # A launch copies each ring and queue, so it takes at least a turn of it.
    turns = [*(ring.slots for ring in rings), *(append.longest for append in appends)]
    fewest = max([FEWEST_BOUNDED_STEPS, *(value_of(turn) or 0 for turn in turns)])
    is_on_gpu = any(info.device != CPU for info in infos)
    most_bytes = MOST_PASSING_BYTES_ON_GPU if is_on_gpu else MOST_PASSING_BYTES
    by_memory = max(most_bytes // size, fewest) if size else sys.maxsize
    return min(by_memory, STEPS_BETWEEN_REPORTS) if world.reports else by_memory
