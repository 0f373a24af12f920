"""What to write in the place of an operation that the core cannot put on the recurrence."""

import torch

from loopfuse._errors import Refusal
from loopfuse._plan.recording import HALVES, Call, Recording, operands_of, results_of

# The first entry with a word in the core's reason.
_BY_WORD = {
    ("sort", "topk", "median", "kthvalue"): (
        "take `max` or `min` instead, or collect the values and order them after the loop"
    ),
    ("linalg", "inverse", "cholesky", "triangular_solve"): (
        "factorise or invert the matrix before the loop, or write a small system out as formulas"
    ),
    ("fft",): "write the transform as a product with a fixed matrix",
    ("no elements", "empty"): "leave the empty tensor out of the step",
    ("edited in place", "`out` tensors"): "compute a new tensor, in the place of the edit",
    ("uint8 mask",): "make the mask a bool tensor",
    ("integers", "integer constant"): "compute it in floating point",
    ("sparse", "scale_grad_by_freq"): "leave out that option, or look all steps up before the loop",
    ("no operation",): "apply the step's operations to the whole sequence at once, without a loop",
    ("no axes",): "give the tensor an axis with `unsqueeze(0)`",
}


def refusal_of(recording: Recording, reason: str, position: int) -> Refusal:
    """From the arguments of `_core.Unsupported`."""
    calls = recording.calls
    dtypes = {recording.tensors[tensor].dtype for tensor in operands_of(calls) | results_of(calls)}
    if position < 0:
        return Refusal(reason, _advice_on(reason, None, dtypes))
    call = calls[position]
    reason = f"{call.name} cannot be fused: {reason}"
    return Refusal(reason, _advice_on(reason, call, dtypes), call.line)


def _advice_on(reason: str, call: Call | None, dtypes: set[torch.dtype]) -> str:
    """`dtypes` are those of the step's tensors."""
    is_about_types = "dtype" in reason or "float16" in reason or "complex" in reason
    if is_about_types and not dtypes.isdisjoint(HALVES):
        if torch.is_autocast_enabled("cpu"):
            return (
                'run the loop inside `with torch.autocast("cpu", enabled=False):`, '
                "and give it float32 tensors"
            )
        return "convert the loop's tensors and weights with `.float()`"
    if is_about_types and any(dtype.is_complex for dtype in dtypes):
        return "keep the real and the imaginary part as two real tensors"
    for words, advice in _BY_WORD.items():
        if any(word in reason for word in words):
            return advice
    name = "it" if call is None else f"`{call.name.removeprefix('aten::')}`"
    return f"apply {name} only to the inputs or to the outputs, or write it with other operations"
