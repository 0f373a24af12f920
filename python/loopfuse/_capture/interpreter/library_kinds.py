"""Tells which kind of library code a function or a class is, by where it comes from."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# Python modules of PyTorch whose functions touch nothing but their arguments.
_PURE_MODULES = (
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "torch.nn.modules.utils",
    "torch.masked._ops",
    "torch.sparse",
    "torch._lowrank",
)
_OPERATOR_MODULES = (
    "torch._C._nn",
    "torch._C._linalg",
    "torch._C._special",
    "torch._C._fft",
    "torch._C._sparse",
)
_STATELESS_LAYERS = ("activation", "flatten", "pooling", "padding", "loss", "dropout")
# Library code that is interpreted like the user's.
_INTERPRETED = (
    "torch.nn.modules.",
    "torch.nn.utils.parametrize",
    "torch.nn.utils.parametrizations",
    "torch.nn.utils.weight_norm",
    "torch.nn.utils.spectral_norm",
    "torch.nn.utils.prune",
    "torch.amp.autocast_mode",
    "torch.distributions.",
    "torch.utils._pytree",
    "collections",
    "dataclasses",
    "loopfuse._interpolate",
    "loopfuse._scan",
    "loopfuse._twin",
)


def is_torch_operator(function: Any) -> bool:
    if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return True
    if not isinstance(function, BuiltinFunctionType):
        return False
    return (
        function.__qualname__.startswith("_VariableFunctionsClass.")
        or function.__module__ in _OPERATOR_MODULES
    )


def is_torch_function(function: FunctionType) -> bool:
    module = function.__module__ or ""
    if module == "einops.einops":
        return True
    is_dispatcher = function.__qualname__.startswith("boolean_dispatch.")
    return is_dispatcher or (
        module in _PURE_MODULES and function.__globals__["__name__"].startswith("torch.")
    )


def is_interpreted(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_INTERPRETED)


def is_tensor_class(kind: type) -> bool:
    return kind is Tensor or type(kind) is type(torch.FloatTensor)


def is_torch_value_class(kind: type) -> bool:
    is_layer = kind.__module__.removeprefix("torch.nn.modules.") in _STATELESS_LAYERS
    has_weights = kind in (nn.PReLU, nn.MultiheadAttention)
    return is_tensor_class(kind) or (is_layer and not has_weights)


def is_generated_init(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename == "<string>"
