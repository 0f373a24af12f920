"""What to write in the place of an operation that keeps a step out of a kernel."""

from loopfuse._errors import DependsOnValues, Refusal, StepsDiffer
from loopfuse._plan.recording import Call, Recording

# The first entry with a word in the core's reason.
_BY_WORD = {
    ("no elements", "empty"): "leave the empty tensor out of the step",
    ("edited in place", "`out` tensors"): "compute a new tensor, in the place of the edit",
    ("uint8 mask",): "make the mask a bool tensor",
    ("integer constant",): "compute it in floating point",
    (
        "dtype sparse",
    ): "make the sparse matrix before the loop, and only multiply by it in the step",
    ("sparse",): "leave out that option, or look all steps up before the loop",
    ("dtype",): "use float32, complex64 or int64 in the place of that dtype",
    ("no operation",): "apply the step's operations to the whole sequence at once, without a loop",
}


def refusal_of(recording: Recording, reason: str, position: int) -> Refusal:
    """From the arguments of `_core.Unsupported`."""
    fitting = (advice for words, advice in _BY_WORD.items() if any(w in reason for w in words))
    advice = next(fitting, "keep the shapes and dtypes of the step's tensors fixed")
    if "axis" in reason and (extents := recording.extents()):
        line = None if position < 0 else recording.calls[position].line
        if any(extent.is_selection for extent in extents):
            return DependsOnValues(reason, "keep all entries, and mask them with torch.where", line)
        return StepsDiffer(reason, "keep that axis fixed, and mask the entries to come", line)
    if position < 0:
        return Refusal(reason, advice)
    call = recording.calls[position]
    return Refusal(f"{call.name} cannot be fused: {reason}", advice, call.line)


def costly_host_calls(calls: list[Call]) -> Refusal:
    names = ", ".join(dict.fromkeys(call.name for call in calls))
    has_draws = any(call.name.startswith("random::") for call in calls)
    otherwise = (
        "draw the numbers before the loop"
        if has_draws
        else "apply that operation only to the inputs or to the outputs"
    )
    return Refusal(
        f"PyTorch has to run {names} at each step, and the rest of the step is too little to gain",
        f"pass `strict=True`, or {otherwise}",
        calls[0].line,
    )
