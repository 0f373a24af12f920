"""How a recorded call runs in PyTorch on a GPU, where that must differ from eager's way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.recording import CPU, map_nested, tensors_in
from loopfuse._reports import while_capturing

Function = Callable[..., Any]

_INDEX_ARGUMENTS = ("index", "indices", "offsets", "repeats", "target", "targets")
_INDEX_TYPES = (torch.int32, torch.int64)
_CHECK_ALL_VALUES = ("aten::binary_cross_entropy", "aten::one_hot")
_FLASH_ATTENTION = "aten::_scaled_dot_product_flash_attention"
_ATTENTIONS = (
    _FLASH_ATTENTION,
    "aten::_scaled_dot_product_efficient_attention",
    "aten::_scaled_dot_product_cudnn_attention",
)


def _may_assert(name: str, arguments: dict[str, Any]) -> bool:
    if name in _CHECK_ALL_VALUES:
        return True
    indices = (tensor for key in _INDEX_ARGUMENTS for tensor in tensors_in(arguments.get(key)))
    return name.startswith("aten::") and any(index.dtype in _INDEX_TYPES for index in indices)


@dataclass
class Rehearsed:
    """A call that is tried on the CPU first. A bad index only raises there, but would cost the
    process its GPU.

    Valid programs have such indices where eager never goes and we do: on the other side of a
    branch, and past a `break`.
    """

    name: str
    function: Function

    def _on_cpu(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point() and self.name not in _CHECK_ALL_VALUES:
            return torch.empty_like(value, device=CPU)  # only its shape matters
        return value.detach().to(CPU, copy=True)

    def __call__(self, /, **arguments: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            raise while_capturing("checking the step's indices would wait for the GPU")
        on_cpu = {key: map_nested(self._on_cpu, value) for key, value in arguments.items()}
        with torch.no_grad():
            self.function(**on_cpu)
        return self.function(**arguments)


def _attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
    """PyTorch chose a kernel for the recorded step. A replay may need one for other dtypes."""
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        options.get("attn_bias"),
        is_causal=options["is_causal"],
        scale=options["scale"],
        enable_gqa=query.size(-3) != key.size(-3),
    )


def guarded(name: str, function: Function, arguments: dict[str, Any]) -> Function:
    """`function` takes the arguments by name."""
    is_on_gpu = any(t.is_cuda for value in arguments.values() for t in tensors_in(value))
    if is_on_gpu and _may_assert(name, arguments):
        return Rehearsed(name, function)
    return function


def for_replay(name: str, function: Function, arguments: dict[str, Any]) -> Function:
    if name not in _ATTENTIONS:
        return function
    # This kernel alone aligns a causal mask with the last key.
    is_square = arguments["query"].size(-2) == arguments["key"].size(-2)
    is_unusual = name == _FLASH_ATTENTION and arguments["is_causal"] and not is_square
    return function if is_unusual else _attend
