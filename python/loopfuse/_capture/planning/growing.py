"""A tensor that grows by `cat`. Its pieces are outputs, and the end that steps read is a carry."""

import functools

import torch
from torch import Tensor

from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.tracing.buffers import LONGEST_LAG
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.reads import Read
from loopfuse._errors import StepsDiffer
from loopfuse._plan import effects, sources
from loopfuse._plan.recording import Call, Ref, Role

_NO_END = 1 << 62  # PyTorch writes the end of `x[-3:]` as a larger number


def _reach(draft: Draft, tensor: int, dim: int, cat: Call) -> int | None:
    """How far from its end the step reads the tensor. None if it reads from the front."""
    sample = draft.recorder.sample(tensor)
    if id(sample) in draft.world.measured:
        return None
    if draft.interpreter.buffers.is_base(sample):
        return None
    rank, reaches = len(draft.recording.tensors[tensor].shape), [0]
    for call in draft.recording.calls:
        if call is cat or tensor not in call.operands():
            continue
        if call.name not in ("aten::select", "aten::slice") or call.arguments["dim"] % rank != dim:
            return None
        start = call.arguments.get("index", call.arguments.get("start"))
        end = call.arguments.get("end")
        if start is None or start >= 0 or (end is not None and 0 <= end < _NO_END):
            return None
        reaches.append(-start)
    return max(reaches)


def _is_long_enough(dim: int, length: int, tensor: Tensor) -> bool:
    return tensor.size(dim) >= length


def _starts_with(draft: Draft, cat: Call, tensor: int, dim: int) -> bool:
    """Whether it adds to the tensor, or to an earlier `cat` that does."""
    first = cat.arguments["tensors"][0].index
    earlier = next((call for call in draft.recording.calls if call.results == [first]), None)
    if earlier is None or earlier.name != "aten::cat":
        return bool(first == tensor)
    is_along = earlier.arguments["dim"] % len(draft.recording.tensors[first].shape) == dim
    return is_along and _starts_with(draft, earlier, tensor, dim)


def match_growing_cat(draft: Draft, read: Read, new: Tensor) -> bool:
    old, result = draft.index(read.seen), draft.index(new)
    whole = draft.recording.root(result)  # a cache may be cut to a limit that it has not reached
    cat = next((call for call in draft.recording.calls if call.results == [whole]), None)
    if cat is None or cat.name != "aten::cat" or not cat.grad_enabled:
        return False
    if draft.recording.tensors[whole].shape != new.shape:
        return False
    parts, dim = cat.arguments["tensors"], cat.arguments["dim"] % new.dim()
    if len(parts) < 2 or not _starts_with(draft, cat, old, dim) or Ref(old) in parts[1:]:
        return False
    is_edited = not draft.recording.edited_roots().isdisjoint((old, result))
    if read.seen.dim() != new.dim() or read.seen.dtype != new.dtype or is_edited:
        return False
    before, after = _reach(draft, old, dim, cat), _reach(draft, result, dim, cat)
    if before is None or after is None or parts[:-1] != [Ref(old)] or whole != result:
        return _give_history(draft, read, dim)
    # An output has its value at the step's end, but the `cat` took the piece as it was then.
    position = next(i for i, call in enumerate(draft.recording.calls) if call is cat)
    if draft.recording.root(parts[1].index) in draft.recording.edited_roots(position):
        return _give_history(draft, read, dim)
    length = max(before, after - (new.size(dim) - read.seen.size(dim)), int(after > 0))
    if length > read.real.size(dim) or length > LONGEST_LAG:
        return _give_history(draft, read, dim)
    if length > 0:
        _carry_tail(draft, read, new, dim, length)
    read.free_axes.add(dim)
    draft.grown[result] = effects.Grown(read.index, parts[1].index, dim)
    draft.uses[parts[1].index] += 1
    return True


def _give_history(draft: Draft, read: Read, dim: int) -> bool:
    """The other carries are matched first, since the step may need all histories at once."""
    hints = draft.world.hints
    hints.growing_tensors[read.path], hints.is_outdated = dim, True
    return True


def _carry_tail(draft: Draft, read: Read, new: Tensor, dim: int, length: int) -> None:
    tails = draft.world.hints.tails
    if tails.get(read.path) != (dim, length):
        tails[read.path] = dim, length
        raise RecordAgain
    old = draft.index(read.seen)
    draft.world.tests.append((read, functools.partial(_is_long_enough, dim, length), True))
    draft.sources[old] = Role.CARRY, sources.Tail(read.index, dim, length)
    following = draft.recorder.record(torch.ops.aten.slice.Tensor, new, dim, -length, None)
    draft.nexts[old] = draft.index(following)
    # Its variables may be views of the whole.
    draft.needs_last_step |= not draft.world.hints.is_exported


def guard_growing_tensors(draft: Draft) -> None:
    """Only their pieces and ends may be in the kernel."""
    cats = [
        call
        for call in draft.recording.calls
        if call.name == "aten::cat" and not draft.grown.keys().isdisjoint(call.results)
    ]
    wholes = {*draft.grown, *(call.arguments["tensors"][0].index for call in cats)}
    if not wholes.isdisjoint([*draft.stored, *draft.nexts.values()]):
        raise StepsDiffer(
            "the step keeps the whole of a tensor that grows",
            "store only the new piece, and join the pieces after the loop",
        )
    # The first step's views are of the user's own tensor.
    draft.needs_first_step |= not wholes.isdisjoint(map(draft.recording.root, draft.stored))
