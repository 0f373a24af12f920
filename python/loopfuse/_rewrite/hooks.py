"""What rewritten code calls. `resolve` runs before each of its calls, so it must be quick."""

import dis
import functools
import inspect
import sys
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from loopfuse._capture.record import TOO_DEEP
from loopfuse._errors import Line, Refusal
from loopfuse._launch.driver import OFFER, WhileDriver, enter_for, report_fallback
from loopfuse._launch.pending import Pending
from loopfuse._launch.streams import Stream, lazy_version
from loopfuse._rewrite.origins import SUSPENDS, has_hooks, is_library_code
from loopfuse._rewrite.source import definition_of
from loopfuse._rewrite.transform import HOOKS, SITES, rewrite_code
from loopfuse._session import Options, current

__all__ = ["OFFER", "Pending", "WhileDriver", "enter_for", "lazily", "resolve"]

Function = Callable[..., Any]

# The parts of PyTorch that stand between a call and the user's code.
_GO_BETWEENS = {
    "torch.nn.modules.container": {"forward"},
    "torch.nn.modules.module": {"_wrapped_call_impl", "_call_impl", "inner"},
    "torch.nn.parallel.distributed": {"forward", "_run_ddp_forward"},
    "torch.utils._contextlib": {"decorate_context"},
}
_NO_SOURCE = Refusal(
    "its source text is missing, or has changed since it was imported",
    "define it in a file or a notebook cell, or write the loop with loopfuse.scan",
)


def _unchanged(function: Function) -> Function:
    return function


def _not_rewritten(code: CodeType, refusal: Refusal) -> Callable[[Function], Function]:
    """For code that cannot be rewritten: one that loops is reported when it is called."""
    if not any(instruction.opname == "FOR_ITER" for instruction in dis.get_instructions(code)):
        return _unchanged
    warned: list[bool] = []

    def report(function: Function) -> Function:
        line = Line(code.co_filename, code.co_firstlineno)
        report_fallback(code.co_name, line, refusal, quietly=bool(warned))
        warned.extend([True] if current.observer is None else [])
        return function

    return report


def _converter(function: FunctionType) -> Callable[[Any], Function]:
    """What turns a function with this code into its rewritten twin."""
    code = function.__code__
    go_between = code.co_name in _GO_BETWEENS.get(function.__globals__.get("__name__", ""), ())
    if code.co_flags & SUSPENDS or (is_library_code(function) and not go_between):
        return _unchanged
    try:
        if (definition := definition_of(function)) is None:
            return _unchanged if go_between else _not_rewritten(code, _NO_SOURCE)
        result = rewrite_code(code, definition)
    except RecursionError:
        return _not_rewritten(code, Refusal(TOO_DEEP))
    if result is None:
        return _unchanged
    rewritten, sites = result
    ours = {HOOKS: CellType(sys.modules[__name__]), SITES: CellType(sites)}
    cells = [ours.get(name) or code.co_freevars.index(name) for name in rewritten.co_freevars]
    fixed = None if any(isinstance(cell, int) for cell in cells) else tuple(cells)

    def convert(original: Any) -> Function:
        closure: Any = fixed
        if closure is None:
            closure = tuple(original.__closure__[c] if isinstance(c, int) else c for c in cells)
        twin = FunctionType(rewritten, original.__globals__, None, original.__defaults__, closure)
        twin.__kwdefaults__ = original.__kwdefaults__
        return twin

    return convert


_converters: dict[int, tuple[CodeType, Callable[[Any], Function]]] = {}


def _resolve_function(function: FunctionType) -> Function:
    entry = _converters.get(id(function.__code__))
    if entry is None:
        entry = _converters[id(function.__code__)] = function.__code__, _converter(function)
    return entry[1](function)


def _resolve_method(method: MethodType) -> Function:
    function = resolve(method.__func__)
    return method if function is method.__func__ else MethodType(function, method.__self__)


def _resolve_object(callee: Any) -> Function:
    return resolve(callee.__call__)


def _resolve_module(module: nn.Module) -> Function:
    if has_hooks(module) or module._compiled_call_impl is not None or torch._C._get_tracing_state():
        return _resolve_object(module)
    return resolve(module.forward)


def _resolve_partial(partial: functools.partial[Any]) -> Function:
    return functools.partial(resolve(partial.func), *partial.args, **partial.keywords)


_resolvers: dict[type, Callable[[Any], Function] | None] = {
    FunctionType: _resolve_function,
    MethodType: _resolve_method,
    functools.partial: _resolve_partial,
}


def _resolver_for(kind: type) -> Callable[[Any], Function] | None:
    call = inspect.getattr_static(kind, "__call__", None)
    if call is nn.Module.__call__:
        is_layer = kind.__module__.startswith("torch.") and kind.__module__ not in _GO_BETWEENS
        return None if is_layer else _resolve_module
    return (
        _resolve_object if isinstance(call, FunctionType) and not issubclass(kind, type) else None
    )


def resolve(callee: Any) -> Any:
    """The callee, or a twin of it that fuses its loops."""
    try:
        resolver = _resolvers[type(callee)]
    except KeyError:
        resolver = _resolvers[type(callee)] = _resolver_for(type(callee))
    return callee if resolver is None else resolver(callee)


def call_with_options(options: Options, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous, current.options = current.options, options
    try:
        return resolve(function)(*args, **kwargs)
    finally:
        current.options = previous


def _checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
    # Backward calls the function again, outside any compiled call.
    return checkpoint(
        functools.partial(call_with_options, current.options, function), *args, **kwargs
    )


_converters[id(checkpoint.__code__)] = (
    checkpoint.__code__,
    lambda function: _checkpoint if function is checkpoint else function,  # a decorator's code
)


def lazily(callee: Any) -> Any:
    """`resolve` for a loop's header, where `zip`, `unbind` and the like give a Stream."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (stream := lazy_version(callee, args, kwargs)) is not None:
            return stream
        real = [arg.realise() if isinstance(arg, Stream) else arg for arg in args]
        return resolve(callee)(*real, **kwargs)

    return callee if callee is range or callee is super else call
