"""Filters out of a recording the calls of PyTorch that its ATen calls would misrepresent."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode

from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._errors import Refusal

# The interpreter refuses these, but a function without source text is not interpreted.
_UNRECORDED = {
    Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.register_hook,
    Tensor.requires_grad_, Tensor.backward, torch.autograd.grad, torch.autograd.backward,
}  # fmt: skip
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_READS = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}
# Their parts read a status to raise an error. Whole, they can run in PyTorch before the loop.
_CHECKED = {
    torch.inverse: "inverse",
    Tensor.inverse: "inverse",
    torch.linalg.inv: "linalg_inv",
    torch.linalg.solve: "linalg_solve",
    torch.linalg.cholesky: "linalg_cholesky",
}


def advice_on_unrecorded(name: str) -> str:
    if name in ("numpy", "from_numpy", "tolist", "__array__"):
        return "compute with PyTorch's functions, and convert the results after the loop"
    if name in ("retain_grad", "register_hook"):
        return f"append the tensor to a list, and call `{name}` on the elements after the loop"
    if name in ("backward", "grad", "requires_grad_"):
        return "write that derivative out as a formula, or take it after the loop"
    if name in ("equal", "allclose"):
        return "compare elementwise, and choose with torch.where"
    return f"call `{name}` before or after the loop"


def _holds_tensors(argument: Any) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(argument))


def _repacks(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call copies values from a list of tensors, out of the recorder's sight."""
    if func in _READS:  # `torch.Tensor([...])` shows only as these, with the recorder switched off
        return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    if func in _CONSTRUCTORS:
        candidates = [*args, *kwargs.values()]
    elif func in _INDEXING and isinstance(args[1], tuple):
        candidates = list(args[1])
    else:
        return False
    return any(isinstance(each, list | tuple) and _holds_tensors(each) for each in candidates)


def _record_whole(
    recorder: Recorder, function: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]
) -> Tensor:
    def call(operands: list[Any], **keywords: Any) -> Tensor:
        return function(*operands, **keywords)

    described = {name: recorder.refs(x) for name, x in {"operands": args, **kwargs}.items()}
    with recorder.paused():
        result = function(*args, **kwargs)
    recorder.add_call(f"aten::{_CHECKED[function]}", described, [recorder.register(result)], call)
    return result


class FunctionFilter(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recorder, kwargs = _get_current_dispatch_mode(), kwargs or {}
        if not isinstance(recorder, Recorder) or recorder.is_paused:
            return func(*args, **kwargs)
        if func in _UNRECORDED:
            raise Refusal(
                f"`{func.__name__}` uses a tensor in a way that cannot be recorded",
                advice_on_unrecorded(func.__name__),
            )
        if _repacks(func, args, kwargs):
            raise Refusal("a tensor is made from a list of tensors", "use torch.stack")
        if func in _CHECKED and "out" not in kwargs:
            return _record_whole(recorder, func, args, kwargs)
        return func(*args, **kwargs)
