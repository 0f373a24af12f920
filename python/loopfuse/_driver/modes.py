"""The global state of PyTorch that a recording depends on."""

from typing import Any

import torch
from torch._C import _functorch
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from loopfuse._errors import Refusal
from loopfuse._plan.symbolic import is_exporting
from loopfuse._plan.transforms import active_transforms
from loopfuse._reports import ANOMALY_MODE


def refuse_anomaly_mode() -> None:
    if torch.is_anomaly_enabled() and torch.is_grad_enabled():
        raise ANOMALY_MODE.copy()


def modes_in_brief() -> tuple[Any, ...]:
    """Changes whenever a mode that can keep a loop from fusing comes or goes."""
    return (
        torch.is_grad_enabled(),
        torch.is_anomaly_enabled(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._are_functorch_transforms_active(),
        torch._C._is_any_autocast_enabled(),
        torch._C._is_tracing(),
        forward_ad._current_level,
    )


def current_modes() -> tuple[Any, ...]:
    """A key for plans. Refuses states in which something else must see every operation."""
    if is_exporting():
        raise Refusal(
            "only a `for` loop that counts its steps beforehand can become a scan",
            "write a `for` statement over a range or a tensor",
        )
    if torch._C._len_torch_dispatch_stack() or torch._C._get_tracing_state():
        raise Refusal(
            "a tracer or a dispatch mode is active", "call the model outside the tracer or the mode"
        )
    for level in _functorch.get_interpreter_stack() or ():
        if level.key() == _functorch.TransformType.Functionalize:
            raise Refusal("`functionalize` is not fused", "call the model outside it")
        is_map = level.key() == _functorch.TransformType.Vmap
        if is_map and _functorch.CVmapInterpreterPtr(level).batchSize() == 0:
            raise Refusal("vmap runs over no members", "leave out that call")
    devices = []
    for mode in _get_current_function_mode_stack():
        if not isinstance(mode, DeviceContext):
            raise Refusal(
                f"the function mode {type(mode).__name__} is active",
                "call the model outside that mode",
            )
        devices.append(mode.device)
    autocast = [
        (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
    ]
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        autocast,
        devices,
        active_transforms(),
    )
