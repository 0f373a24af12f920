"""`loopfuse.compile`."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, overload

import torch
from torch import nn

from loopfuse._rewrite.hooks import call_with_options
from loopfuse._rewrite.origins import is_compiled_function
from loopfuse._session import Options, current

_Model = TypeVar("_Model", bound=Callable[..., Any])

_call_outside_dynamo = torch._disable_dynamo(call_with_options)


def is_disabled() -> bool:
    observer = current.observer
    wants_eager = observer is not None and observer.wants_eager
    return wants_eager or os.environ.get("LOOPFUSE_DISABLE", "") not in ("", "0")


def run_compiled(options: Options, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_disabled():
        return function(*args, **kwargs)
    # torch.compile must not trace the driver, but importing Dynamo to say so takes seconds.
    call = _call_outside_dynamo if "torch._dynamo" in sys.modules else call_with_options
    return call(options, function, *args, **kwargs)


def _compile_function(function: Any, options: Options) -> Any:
    function = uncompiled(function)

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return run_compiled(options, function, *args, **kwargs)

    return compiled


def _subclass(original: Any, options: Options) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> Any:
        rebuild, arguments, *rest = uncompiled(self).__reduce_ex__(max(protocol, 2))
        if getattr(rebuild, "__name__", "") != "__newobj__":
            return _recompile, (rebuild, arguments, options.strict, options.memory), *rest
        return _restore, (original, options.strict, options.memory), *rest

    namespace: dict[str, Any] = {
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
        "__reduce_ex__": reduce,
        "_loopfuse_original": original,
    }
    for name in dir(original):
        is_public = not name.startswith("_") and not hasattr(nn.Module, name)
        overrides_call = name == "__call__" and original.__call__ is not nn.Module.__call__
        member = inspect.getattr_static(original, name, None)
        if (is_public or overrides_call or name == "forward") and isinstance(member, FunctionType):
            namespace[name] = _compile_function(member, options)
    return type(original)(original.__name__, (original,), namespace)


_compiled_class: Callable[[Any, Options], type[nn.Module]] = functools.cache(_subclass)


# Pickles name these two functions and their arguments: they are part of the stored format.
def _restore(original: type[nn.Module], strict: bool, memory: str) -> nn.Module:
    return object.__new__(_compiled_class(original, Options(strict, memory)))


def _recompile(rebuild: Any, arguments: tuple[Any, ...], strict: bool, memory: str) -> Any:
    return compile(rebuild(*arguments), strict=strict, memory=memory)


def _as_class(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    twin = object.__new__(kind)
    object.__setattr__(twin, "__dict__", module.__dict__)
    return twin


def uncompiled(model: Any) -> Any:
    """The model as it was before `compile`, sharing all its state."""
    if is_compiled_function(model):
        return model.__wrapped__
    original = vars(type(model)).get("_loopfuse_original")
    return model if original is None else _as_class(model, original)


@overload
def compile(model: _Model, strict: bool = False, memory: str = "auto") -> _Model: ...
@overload
def compile(*, strict: bool = False, memory: str = "auto") -> Callable[[_Model], _Model]: ...
def compile(model: Any = None, strict: bool = False, memory: str = "auto") -> Any:
    """Return a version of `model` whose time loops run as fused kernels. Also a decorator.

    Args:
        model: A module, a module class or a function. A compiled module shares the original's
            parameters and attributes, and all its public methods fuse. The original stays eager.
        strict: Raise CaptureError for a loop that cannot be fused, instead of running it in
            PyTorch with a FallbackWarning. Also fuses loops that would be faster left alone.
        memory: "auto", or "low" to store O(√T) states and recompute the rest in backward.

    Raises:
        TypeError: `model` cannot be called.
        ValueError: `memory` is neither "auto" nor "low".
    """
    options = Options(bool(strict), memory)
    if model is None:
        return functools.partial(compile, strict=strict, memory=memory)
    if isinstance(model, type) and issubclass(model, nn.Module):
        methods = vars(_compiled_class(model, options))
        for name in filter(lambda name: is_compiled_function(methods[name]), methods):
            setattr(model, name, methods[name])
        return model
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("TorchScript hides its loops: compile the module that was scripted")
    if isinstance(model, nn.Module):
        return _as_class(model, _compiled_class(type(uncompiled(model)), options))
    if not callable(model):
        raise TypeError(
            f"loopfuse.compile takes a module or a function, not {type(model).__name__}"
        )
    return _compile_function(model, options)
