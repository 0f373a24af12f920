"""Filters out of a recording the calls of PyTorch that its ATen calls would misrepresent."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _get_current_dispatch_mode

from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._errors import Refusal
from loopfuse._plan.transforms import first_member

# The interpreter refuses these, but a function without source text is not interpreted.
_UNRECORDED = {
    Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.register_hook,
    Tensor.as_strided, torch.as_strided, Tensor.backward, torch.autograd.backward,
}  # fmt: skip
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_INDEXING = {Tensor.__getitem__, Tensor.__setitem__}
_READS = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__bool__}


def advice_on_unrecorded(name: str) -> str:
    if name in ("numpy", "from_numpy", "tolist", "__array__"):
        return "compute with PyTorch's functions, and convert the results after the loop"
    if name in ("retain_grad", "register_hook"):
        return f"append the tensor to a list, and call `{name}` on the elements after the loop"
    if name in ("backward", "grad"):
        return "take that derivative with `torch.autograd.grad`, and keep it in a variable"
    if name.startswith("as_strided"):
        return "use `unfold`, `view` or slicing"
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


def _gradients(recorder: Recorder, outputs: Any, inputs: Any, /, **options: Any) -> Any:
    """`torch.autograd.grad`, which hands a mode its inputs as a tuple."""
    derivatives = recorder.derivatives
    if not recorder.replayable:
        reason = "a custom Function takes a derivative itself"
        raise Refusal(reason, "write that derivative out with PyTorch's operations")
    derivatives.begin()
    targets = [
        derivatives.target(recorder.input_index(x), x, outputs, recorder.line) for x in inputs
    ]
    with recorder.setting(checking=True):
        return torch.autograd.grad(outputs, targets, **options)


def _with_one_member(recorder: Recorder, func: Any, args: Any) -> Any:
    """Stand-ins are cut from the user's tensors, which a `vmap` around the loop may have mapped."""
    is_outside = recorder.transforms.maps and not torch._C._are_functorch_transforms_active()
    if not is_outside or func.__name__ == "__get__":
        return args
    return pytree.tree_map_only(Tensor, first_member, args)


class FunctionFilter(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        recorder, kwargs = _get_current_dispatch_mode(), kwargs or {}
        if not isinstance(recorder, Recorder):
            return func(*args, **kwargs)
        if recorder.is_paused:
            return func(*_with_one_member(recorder, func, args), **kwargs)
        if func in _UNRECORDED:
            raise Refusal(
                f"`{func.__name__}` uses a tensor in a way that cannot be recorded",
                advice_on_unrecorded(func.__name__),
            )
        if _repacks(func, args, kwargs):
            raise Refusal("a tensor is made from a list of tensors", "use torch.stack")
        if func is torch.autograd.grad:
            return _gradients(recorder, *args, **kwargs)
        if func is one_hot and args and (classes := (*args, kwargs.get("num_classes", -1))[1]) > 0:
            # Whole, because its parts read the largest index to check it.
            return recorder.record(torch.ops.aten.one_hot.default, args[0], classes)
        if func is Tensor.requires_grad_:
            return recorder.derivatives.mark(recorder.input_index(args[0]), *args, **kwargs)
        return func(*args, **kwargs)
