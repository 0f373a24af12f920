"""`loopfuse.compile`."""

import copy
import copyreg
import functools
import warnings
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, overload

from torch import nn

from loopfuse._driver.entry import CallWithHooks, LoopSearch, compile_function
from loopfuse._errors import FallbackWarning
from loopfuse._session import Options
from loopfuse._source.origins import (
    MODULE_CALL,
    is_compiled_function,
    is_scripted,
    user_place,
)
from loopfuse._twin import LinkedTwin, Twin, inherited_method

_Model = TypeVar("_Model", bound=Callable[..., Any])


def _methods_to_compile(kind: Any) -> dict[str, FunctionType]:
    members = {name: item for base in kind.__mro__[::-1] for name, item in vars(base).items()}
    methods = {}
    for name, member in members.items():
        if not isinstance(member, FunctionType) or member is MODULE_CALL:
            continue
        is_public = not name.startswith("_") and not hasattr(nn.Module, name)
        if is_public or name in ("forward", "__call__"):
            methods[name] = member
    return methods


def _compile_methods(
    kind: Any, methods: dict[str, FunctionType], options: Options, is_twin: bool
) -> None:
    search = LoopSearch(kind.__name__)
    for name, method in methods.items():
        if is_twin and name in vars(kind) and not is_compiled_function(vars(kind)[name]):
            continue  # the user has set it on the compiled model's class
        if is_twin or name not in vars(kind):
            method = functools.wraps(method, updated=())(inherited_method(kind, name))  # type: ignore[assignment]
        setattr(kind, name, compile_function(uncompiled(method), options, search))
    if kind._call_impl is nn.Module._call_impl:
        kind._call_impl = CallWithHooks(options, search)


@functools.cache
def _empty_subclass(base: Any, options: Options, is_linked: bool) -> type[nn.Module]:
    def reduce(self: nn.Module, protocol: int) -> Any:
        rebuild, arguments, *rest = uncompiled(self).__reduce_ex__(max(protocol, 2))
        if getattr(rebuild, "__name__", "") != "__newobj__":
            return _recompile, (rebuild, arguments, options.strict, options.memory), *rest
        return _restore, (base, options.strict, options.memory), *rest

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        return _twin_of(copy.deepcopy(uncompiled(self), memo), options)

    def get_item(self: Any, key: Any) -> nn.Module:
        item = base.__getitem__(self, key)
        return _twin_of(item, options) if isinstance(key, slice) else item

    namespace: dict[str, Any] = {
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
        "__doc__": base.__doc__,
        "__reduce_ex__": reduce,
        "_loopfuse_base": base,
        "_loopfuse_subclass": functools.partial(_subclass, options=options),
    }
    if hasattr(base, "__deepcopy__"):
        namespace["__deepcopy__"] = deepcopy
    if issubclass(base, nn.Sequential):
        namespace["__getitem__"] = get_item
    has_slots = base.__basicsize__ > nn.Module.__basicsize__  # only one base may have any
    return type(base)(
        base.__name__, (LinkedTwin if is_linked and not has_slots else Twin, base), namespace
    )


def _subclass(base: Any, options: Options, is_linked: bool = True) -> type[nn.Module]:
    """The one class for these, brought up to date with the methods that `base` has now."""
    kind = _empty_subclass(base, options, is_linked)
    _compile_methods(kind, _methods_to_compile(base), options, is_twin=True)
    return kind


# Pickles name these two functions and their arguments: they are part of the stored format.
def _restore(original: type[nn.Module], strict: bool, memory: str) -> nn.Module:
    return object.__new__(_subclass(original, Options(strict, memory)))


def _recompile(rebuild: Any, arguments: tuple[Any, ...], strict: bool, memory: str) -> Any:
    return compile(rebuild(*arguments), strict=strict, memory=memory)


def _as_class(module: nn.Module, kind: type[nn.Module]) -> nn.Module:
    other = object.__new__(kind)
    object.__setattr__(other, "__dict__", module.__dict__)
    for name in copyreg._slotnames(module.__class__):  # type: ignore[attr-defined]
        if hasattr(module, name):
            object.__setattr__(other, name, getattr(module, name))
    return other


def _twin_of(module: nn.Module, options: Options) -> nn.Module:
    try:
        kind = _subclass(type(module), options)
        twin = _as_class(module, kind)
    except Exception as error:  # a metaclass may forbid subclasses in any way
        message = (
            f"{type(module).__name__} runs in ordinary PyTorch, since loopfuse cannot derive a "
            f"class from it: {error}\nTo fuse it, compile a function that calls the module."
        )
        warnings.warn_explicit(message, FallbackWarning, *user_place().line)
        return module
    has_plain_forward = "forward" in vars(kind) and "forward" not in vars(module)
    if is_scripted(module) or not has_plain_forward:
        _compile_methods(
            kind, {"__call__": vars(kind).get("__call__", MODULE_CALL)}, options, is_twin=True
        )
    if isinstance(twin, LinkedTwin):
        object.__setattr__(twin, "_loopfuse_origin", module)
    return twin


def uncompiled(model: Any) -> Any:
    """The model as it was before `compile`, sharing all its state."""
    if is_compiled_function(model):
        return model.__wrapped__
    if not isinstance(model, Twin):
        return model
    origin = model._loopfuse_origin
    if origin is not None and vars(origin) is vars(model):
        return origin
    return _as_class(model, model.__class__)  # type: ignore[arg-type]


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
        _compile_methods(model, _methods_to_compile(model), options, is_twin=False)
        return model
    if isinstance(model, nn.Module):
        return _twin_of(uncompiled(model), options)
    if not callable(model):
        raise TypeError(
            f"loopfuse.compile takes a module or a function, not {type(model).__name__}"
        )
    name = getattr(model, "__qualname__", type(model).__name__)
    return compile_function(uncompiled(model), options, LoopSearch(name))
