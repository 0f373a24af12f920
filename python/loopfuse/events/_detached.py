"""Tells a harmless `detach` or `no_grad` in a neuron from one that would cut a gradient.

The kernel ignores both. That agrees with PyTorch wherever a comparison cuts the same path anyway.
"""

from collections.abc import Iterable

from loopfuse._plan.recording import Call, Recording

# These give floats, but their gradient is zero.
_STEPS = {"sign", "heaviside", "floor", "ceil", "round", "trunc", "floor_divide"}


def _changed(call: Call) -> list[int]:
    return call.results if call.target is None else [call.target]


def _is_smooth(call: Call, recording: Recording) -> bool:
    name = call.name.removeprefix("aten::").removesuffix("_")
    ignores_values = name.endswith("_like") or name.startswith("new_")
    dtypes = (recording.tensors[tensor].dtype for tensor in _changed(call))
    is_inexact = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return is_inexact and not ignores_values and name not in _STEPS


def find_cut(recording: Recording, sources: Iterable[int], outputs: Iterable[int]) -> Call | None:
    """A call that stops a gradient which would otherwise pass from `outputs` to `sources`."""
    # By root, the tensors that follow the sources smoothly, and a cut on the way if there is one.
    cuts: dict[int, Call | None] = dict.fromkeys(map(recording.root, sources))
    # `detach` shares its operand's root, so its result and the views of that are kept apart.
    detached: dict[int, Call] = {}

    def cut_before(tensor: int) -> Call | None:
        return detached.get(tensor) or cuts.get(recording.root(tensor))

    for call in recording.calls:
        smooth = [tensor for tensor in call.operands() if recording.root(tensor) in cuts]
        if not smooth or not _is_smooth(call, recording):
            continue
        is_cut = call.name == "aten::detach" or not call.grad_enabled
        cut = call if is_cut else next(filter(None, map(cut_before, smooth)), None)
        for tensor in _changed(call):
            root = recording.root(tensor)
            if call.target is not None or root == tensor:
                cuts[root] = cut or cuts.get(root)
            elif cut is not None:
                detached[tensor] = cut
    return next(filter(None, map(cut_before, outputs)), None)
