"""The ATen calls that are recorded as other calls."""

import functools
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table

from loopfuse._capture.tracing import halves, normalization, sparse
from loopfuse._capture.tracing.protocol import Recorder
from loopfuse._errors import Refusal

aten = torch.ops.aten

# PyTorch turns these options off when no gradient is needed, as none is for the recorded step. The
# steps that it stands for cannot be differentiated without them.
_FOR_BACKWARD = {
    "aten::_linalg_svd": "compute_uv",
    "aten::_linalg_eigh": "compute_v",
}


def rewrite_of(recorder: Recorder, op: Any, arguments: dict[str, Any]) -> Callable[[], Any] | None:
    """What to run under the recorder in the place of the call, if anything."""
    name = op._schema.name
    if sparse.is_product(name, arguments):
        return functools.partial(sparse.multiply, recorder, name, arguments)
    if name == "aten::_linalg_check_errors":
        return functools.partial(_check_status, recorder, op, arguments)
    if name == "aten::_to_copy" and not isinstance(arguments["self"], Tensor):  # from a `jvp` rule
        options = {key: arguments[key] for key in ("dtype", "device")}
        return functools.partial(torch.full, (), arguments["self"], **options)
    if (rounding := halves.rewrite_of(recorder, op, arguments)) is not None:
        return rounding
    if recorder.tracks_grad and name in _FOR_BACKWARD and not arguments[_FOR_BACKWARD[name]]:
        return functools.partial(_by_keyword, op, arguments | {_FOR_BACKWARD[name]: True})
    if recorder.tracks_grad and name == "aten::_linalg_eigvals":
        return lambda: torch.linalg.eig(arguments["self"]).eigenvalues
    if recorder.tracks_grad and name == "aten::_embedding_bag_forward_only":
        return functools.partial(_by_keyword, aten._embedding_bag.default, arguments)
    if name == "aten::equal" and arguments["self"].shape == arguments["other"].shape:
        return lambda: bool((arguments["self"] == arguments["other"]).all())
    if name == "aten::flip" and arguments["self"].dim() == 0:  # on which `vmap` fails
        return functools.partial(torch.clone, arguments["self"])
    if name == "aten::as_strided":
        return functools.partial(_by_strides, recorder, arguments)
    if recorder.differentiates and _has_plain_formula(op):
        return functools.partial(_by_keyword, op, arguments, decomposition_table[op])
    return normalization.rewrite_of(recorder, name, arguments)


def _by_keyword(op: Any, arguments: dict[str, Any], function: Any = None) -> Any:
    parameters = op._schema.arguments
    positional = [arguments[p.name] for p in parameters if not p.kwarg_only]
    keywords = {p.name: arguments[p.name] for p in parameters if p.kwarg_only}
    return (function or op)(*positional, **keywords)


def _has_plain_formula(op: Any) -> bool:
    """Whether it is the backward of another op, and PyTorch can write it in everyday ones."""
    is_backward = op._schema.name.endswith(("_backward", "_backward_data"))
    formula = decomposition_table.get(op) if is_backward and not op._schema.is_mutable else None
    return formula is not None and formula.__module__ == "torch._decomp.decompositions"


def _check_status(recorder: Recorder, op: Any, arguments: dict[str, Any]) -> None:
    """A failed factorisation is then like a failed assertion."""
    with recorder.paused():
        _by_keyword(op, arguments)
    recorder.check(arguments["info"] == 0)


def _by_strides(recorder: Recorder, arguments: dict[str, Any]) -> Tensor:
    """PyTorch's own functions make windows so. Where they lie does not depend on the layout."""
    source, size, stride = arguments["self"], arguments["size"], arguments["stride"]
    offset = arguments["storage_offset"]
    start = 0 if offset is None else offset - source.storage_offset()
    end = start + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
    if not source.is_contiguous() or start < 0 or end >= source.numel():
        raise Refusal("a view is made by strides of scattered memory", "make the tensor contiguous")
    if (view := _as_plain_view(source, start, size, stride)) is not None:
        return view
    places = torch.full([], start, device=source.device)
    for count, step in zip(size, stride, strict=True):
        places = places[..., None] + step * torch.arange(count, device=source.device)
    windows = source.flatten()[places]
    recorder.note_copy(windows, source)
    return windows


def _as_plain_view(source: Tensor, start: int, size: list[int], stride: list[int]) -> Tensor | None:
    """The same elements by slices and transposes, if those can reach them. Such a view can be
    edited, as it is by the backward of an in-place edit of a view."""
    axes = sorted((i for i, n in enumerate(size) if n != 1), key=lambda i: -stride[i])
    # Each stride becomes that of one axis of the source. A last axis has what lies between.
    strides = [source.numel(), *(stride[i] for i in axes), 1]
    if 0 in size or any(inner == 0 or outer % inner for outer, inner in pairwise(strides)):
        return None
    shape = [outer // inner for outer, inner in pairwise(strides)]
    firsts = [start % outer // inner for outer, inner in pairwise(strides)]
    counts = [*(size[i] for i in axes), 1]
    if any(first + n > whole for first, n, whole in zip(firsts, counts, shape, strict=True)):
        return None
    box = tuple(slice(first, first + n) for first, n in zip(firsts, counts, strict=True))
    in_order = sorted(range(len(axes)), key=axes.__getitem__)
    return source.view(shape)[box].squeeze(-1).permute(in_order).view(size)
