"""Writes normalization layers out, where their single ATen call would hide something.

BatchNorm's call edits its running statistics without saying so. And the means and scales that these
calls return have no gradient, so a backward inside the step could not be differentiated again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.protocol import Recorder

# Each with the number of empty tensors that end its results.
_BATCH_NORMS = {
    "aten::native_batch_norm": 0,
    "aten::_native_batch_norm_legit": 0,
    "aten::_batch_norm_with_update": 1,
    "aten::cudnn_batch_norm": 1,
}


def rewrite_of(recorder: Recorder, name: str, given: dict[str, Any]) -> Callable[[], Any] | None:
    if name in _BATCH_NORMS and given.get("training", True):
        return functools.partial(_batch_norm, recorder, given, _BATCH_NORMS[name])
    if name == "aten::_native_batch_norm_legit":  # which edits nothing when not training
        return functools.partial(torch.native_batch_norm, **given)
    if recorder.differentiates and name == "aten::native_layer_norm":
        return functools.partial(_layer_norm, **given)
    if recorder.differentiates and name == "aten::native_group_norm":
        return functools.partial(_group_norm, given)
    return None


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.var_mean(wide, list(axes), correction=0, keepdim=True)


def _standardized(x: Tensor, axes: Sequence[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = _moments(x, axes)
    scale = torch.rsqrt(variance + epsilon)
    return (x - mean) * scale, mean, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.reshape(shape)
    return x if bias is None else x + bias.reshape(shape)


def _per_channel(unit: Tensor, given: dict[str, Any]) -> Tensor:
    shape = [-1] + [1] * (unit.dim() - 2)
    return _affine(unit, given["weight"], given["bias"], shape).to(given["input"].dtype)


def _all_but_channels(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def update_statistics(
    recorder: Recorder, x: Tensor, running: Sequence[Tensor | None], momentum: float | Tensor
) -> None:
    """`running` has the mean, then the variance."""
    variance, mean = _moments(x, _all_but_channels(x))
    count = x.numel() // x.size(1)
    with torch.no_grad():
        for statistic, value in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if statistic is not None:
                recorder.statistics.add(recorder.recording.root(recorder.index(statistic)))
                statistic.copy_(momentum * value.flatten() + (1 - momentum) * statistic)


def _batch_norm(recorder: Recorder, given: dict[str, Any], spare: int) -> tuple[Tensor, ...]:
    x, epsilon = given["input"], given.get("eps", given.get("epsilon", 0))
    running = given.get("running_mean"), given.get("running_var")
    if any(statistic is not None for statistic in running):
        momentum = given.get("momentum", given.get("exponential_average_factor", 0))
        update_statistics(recorder, x, running, momentum)
    unit, mean, scale = _standardized(x, _all_but_channels(x), epsilon)
    empty = [x.new_empty(0, dtype=torch.uint8) for _ in range(spare)]
    saved = [each if recorder.differentiates else each.detach() for each in (mean, scale)]
    return _per_channel(unit, given), *(each.flatten().clone() for each in saved), *empty


def _layer_norm(
    input: Tensor,
    normalized_shape: list[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, ...]:
    unit, mean, scale = _standardized(input, range(-len(normalized_shape), 0), eps)
    return _affine(unit, weight, bias, normalized_shape).to(input.dtype), mean, scale


def _group_norm(given: dict[str, Any]) -> tuple[Tensor, ...]:
    x = given["input"]
    unit, mean, scale = _standardized(x.reshape(given["N"], given["group"], -1), [2], given["eps"])
    return _per_channel(unit.reshape(x.shape).clone(), given), mean[..., 0], scale[..., 0]
