"""A kernel serves any strides. These are the steps whose results in eager depend on them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.planning.draft import Draft
from loopfuse._errors import Refusal
from loopfuse._plan.draws import alignment_of
from loopfuse._plan.recording import operands_of

_LAYOUT_CHANGES = Refusal(
    "the step draws random numbers while the state changes its layout",
    "make the state `contiguous()` at each step",
    only_warns=True,
)


def _guard_tensors(draft: Draft, layout: Callable[[Tensor], Any]) -> None:
    """Call it before any refusal, which then does not hold for a later step of another layout."""
    for read in draft.world.reads:
        if isinstance(read.real, Tensor) and read.real.layout is torch.strided:
            draft.world.tests.append((read, layout, layout(read.real)))


def _axis_order(tensor: Tensor) -> list[int]:
    """Its axes in the order of memory. Empty if that is the usual one."""
    if tensor.is_contiguous():
        return []
    strides = tensor.stride()
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1 and strides[axis] > 0]
    order = sorted(axes, key=lambda axis: -strides[axis])
    return [] if order == axes else order


def _behind_draws(draft: Draft) -> set[int]:
    """The tensors that draws fill, and all that those come from, in this step or earlier ones."""
    behind: set[int] = set()
    new = set(draft.recorder.filled)
    while new:
        behind |= new | operands_of(draft.recording.calls_needed_for(new))
        new = {draft.nexts[carry] for carry in behind & draft.nexts.keys()} - behind
    return behind


def _guard_axis_order(draft: Draft) -> set[int]:
    """Random numbers fill a tensor in the order of its memory, which follows that of the inputs."""
    behind, sample = _behind_draws(draft), draft.recorder.sample
    if behind:
        _guard_tensors(draft, _axis_order)
    carries = behind & draft.nexts.keys()
    if any(_axis_order(sample(old)) != _axis_order(sample(draft.nexts[old])) for old in carries):
        raise _LAYOUT_CHANGES.copy()
    return carries


def _guard_alignment(draft: Draft) -> None:
    """Where a GPU's dropout reads an input, or a view of one; see `alignment_of`."""
    recorder = draft.recorder
    inputs = recorder.inputs & set(map(draft.recording.root, recorder.dropped))
    if inputs:
        _guard_tensors(draft, alignment_of)
    for old in inputs & draft.nexts.keys():
        first, later = (alignment_of(recorder.sample(i)) for i in (old, draft.nexts[old]))
        if first != later or later == 0:  # a launch would leave it without its gaps
            raise _LAYOUT_CHANGES.copy()


def _guard_strides(draft: Draft) -> set[int]:
    """An edit of what `reshape` gave reaches its source only under some strides."""
    recorder, recording = draft.recorder, draft.recording
    if recording.edited_roots().isdisjoint(map(recording.root, recorder.layout_dependent)):
        return set()
    _guard_tensors(draft, Tensor.stride)
    for old, new in draft.nexts.items():
        has_gaps = alignment_of(recorder.sample(new)) == 0
        if has_gaps or recorder.strides(old) != recorder.strides(new):
            raise Refusal(
                "the step edits a reshaped tensor in place while the state changes its layout",
                "compute a new tensor, in the place of the edit",
            )
    return set(draft.nexts)


def plan_layouts(draft: Draft) -> dict[int, list[int]]:
    """Returns each unusual order of axes that a last state must have, for the steps after it."""
    carries = _guard_strides(draft) | _guard_axis_order(draft)
    _guard_alignment(draft)
    states = {draft.nexts[old]: draft.recorder.sample(draft.nexts[old]) for old in carries}
    return {
        tensor: sorted(range(state.dim()), key=state.stride, reverse=True)
        for tensor, state in states.items()
        if _axis_order(state)
    }
