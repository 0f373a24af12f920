"""A kernel serves any strides. These are the steps whose results in eager depend on them."""

from torch import Tensor

from loopfuse._capture.planning.draft import Draft
from loopfuse._errors import Refusal
from loopfuse._plan.recording import operands_of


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


def guard_axis_order(draft: Draft) -> dict[int, list[int]]:
    """Random numbers fill a tensor in the order of its memory, which follows that of the inputs.

    Returns each unusual order that a last state must have, for the steps after a launch.
    """
    behind, orders = _behind_draws(draft), {}
    for old in behind & draft.nexts.keys():
        state = draft.recorder.sample(draft.nexts[old])
        if _axis_order(draft.recorder.sample(old)) != _axis_order(state):
            reason = "the step draws random numbers while the state changes its layout"
            raise Refusal(reason, "make the state `contiguous()` at each step", only_warns=True)
        if _axis_order(state):
            orders[draft.nexts[old]] = sorted(range(state.dim()), key=state.stride, reverse=True)
    for read in draft.world.reads if behind else []:
        if isinstance(read.real, Tensor) and read.real.dim() > 1:
            draft.world.tests.append((read, _axis_order, _axis_order(read.real)))
    return orders


def guard_strides(draft: Draft) -> None:
    """An edit of what `reshape` gave reaches its source only under some strides."""
    recorder, recording = draft.recorder, draft.recording
    if recording.edited_roots().isdisjoint(map(recording.root, recorder.layout_dependent)):
        return
    if any(recorder.strides(old) != recorder.strides(new) for old, new in draft.nexts.items()):
        raise Refusal(
            "the step edits a reshaped tensor in place while the state changes its layout",
            "compute a new tensor, in the place of the edit",
        )
    for read in draft.world.reads:
        if isinstance(read.real, Tensor):
            draft.world.tests.append((read, Tensor.stride, read.real.stride()))
