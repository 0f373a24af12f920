"""Finds the rewritten twin of each thing that compiled code calls. It runs before every call."""

import functools
import inspect
import itertools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch._library.custom_ops import CustomOpDef
from torch.autograd.function import FunctionMeta
from torch.utils.checkpoint import checkpoint

from loopfuse._capture.record import TOO_DEEP
from loopfuse._driver import (
    callbacks,
    custom_functions,
    hooks,
    idle,
    implicit_calls,
    scripted,
    unseen,
)
from loopfuse._driver.loops import OFFER, enter_for, enter_while
from loopfuse._errors import Line, Place, Refusal
from loopfuse._export import tracer
from loopfuse._export.versions import KEEPING_FREE
from loopfuse._plan.places import get_place
from loopfuse._plan.symbolic import is_exporting
from loopfuse._reports import note_detour, report
from loopfuse._rewrite import functional, unreachable
from loopfuse._rewrite.transform import (
    HOOKS,
    OPERATIONS,
    SITES,
    can_rewrite,
    reads_own_variables,
    rewrite_code,
)
from loopfuse._run.pending import Pending
from loopfuse._run.reports import unless_made
from loopfuse._session import Options, current
from loopfuse._source.definitions import definition_of
from loopfuse._source.origins import (
    MODULE_CALL,
    has_hooks,
    is_compiled_function,
    is_custom_apply,
    is_library_code,
)

Function = Callable[..., Any]

# The parts of libraries that stand between a call and the user's code.
_GO_BETWEENS = {
    functional.__name__: set(vars(functional)),
    "loopfuse._twin": {"inherited"},
    "torch.nn.modules.container": {"forward"},
    "torch.nn.modules.module": {"_wrapped_call_impl", "_call_impl", "inner"},
    "torch.nn.parallel.distributed": {"forward", "_run_ddp_forward"},
    "torch.utils._contextlib": {"decorate_context"},
}
_DETOURS = {  # likewise; see `note_detour`
    functional.__name__: {"reduce", "_fold"},
    "threading": {"run"},
    "torch._functorch.functional_call": {"functional_call"},
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": {"forward"},
    "torch.optim.swa_utils": {"forward"},
    "torch.utils.checkpoint": {"checkpoint_sequential", "forward"},
    "torch.nn.parallel.data_parallel": {"forward"},
    "torch.nn.utils.stateless": {"_functional_call"},
}
_REPORTING = ("logging", "tqdm", "torch.utils.tensorboard")  # see interpreter/text.py


def _unchanged(function: Function) -> Function:
    return function


def _reporting(place: Place | None, refusal: Refusal) -> Callable[[Function], Function]:
    """For code that cannot be rewritten: a loop in it is reported when it is called."""
    if place is None:
        return _unchanged
    unseen.reported_otherwise.add(place.line)

    def convert(function: Function) -> Function:
        report(place, refusal)
        return function

    return convert


def _not_rewritten(code: CodeType, refusal: Refusal) -> Callable[[Function], Function]:
    place, refusal = (
        Place(Line(code.co_filename, code.co_firstlineno), code.co_name),
        refusal.copy(),
    )
    refusal.only_warns = unreachable.is_generator(code) or not unreachable.has_for(code)
    return _reporting(place if unreachable.has_loop(code) else None, refusal)


def detour(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call that the user's source does not spell out."""
    return resolve(function)(*args, **kwargs)


note_detour(detour.__code__)
_WITH_CALLBACKS = callbacks.versions(detour)


def _resolving(function: Function) -> Function:
    """For library code to call in the place of `function`."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return detour(function, *args, **kwargs)

    return functools.update_wrapper(wrapper, function, updated=())


def _with_closure(code: CodeType, original: Any, closure: Any) -> Function:
    twin = FunctionType(code, original.__globals__, None, original.__defaults__, closure)
    twin.__kwdefaults__ = original.__kwdefaults__
    return twin


def _see_through(function: Any) -> Function:
    """A version of a library's function that fuses the loops in the user's code that it calls."""
    if function is checkpoint:
        return _checkpoint
    if id(function) in _WITH_CALLBACKS:
        return _WITH_CALLBACKS[id(function)]
    wrapped = vars(function).get("__wrapped__")
    if wrapped is MODULE_CALL and is_exporting():  # which replaces `Module.__call__`
        return lambda *args, **kwargs: tracer.call_module(resolve(MODULE_CALL), *args, **kwargs)
    innermost = None if wrapped is None else inspect.unwrap(wrapped)
    if wrapped is None or (isinstance(innermost, FunctionType) and is_library_code(innermost)):
        return function
    # It comes from a decorator, such as a context manager.
    closure = tuple(
        CellType(_resolving(wrapped)) if get_place(cell, "cell_contents") is wrapped else cell
        for cell in function.__closure__ or ()
    )
    return _with_closure(function.__code__, function, closure)


def _converter(function: FunctionType) -> Callable[[Any], Function]:
    """What turns a function with this code into its rewritten twin."""
    code, module = function.__code__, str(function.__globals__.get("__name__"))
    is_detour = code.co_name in _DETOURS.get(module, ())
    is_go_between = is_detour or code.co_name in _GO_BETWEENS.get(module, ())
    if is_compiled_function(function):
        return _unchanged
    if module.startswith(_REPORTING) and is_library_code(function):
        return unless_made
    if is_library_code(function) and not is_go_between:
        may_call_user = (
            code.co_freevars or function is checkpoint or id(function) in _WITH_CALLBACKS
        )
        return _see_through if may_call_user else _unchanged
    try:
        if (definition := definition_of(function)) is None:
            return _unchanged if is_go_between else _not_rewritten(code, unreachable.NO_SOURCE)
        if not can_rewrite(definition):
            return _reporting(unreachable.recurrence_in(function), unreachable.EDITS_VARIABLES)
        result = rewrite_code(code, definition, is_users=not is_go_between)
    except RecursionError:
        return _not_rewritten(code, TOO_DEEP)
    if result is None:
        return _unchanged
    rewritten, tables = result
    if is_detour or unreachable.is_generator(code) or reads_own_variables(definition):
        note_detour(rewritten)
    operations = implicit_calls.table_of(tables.operations, function, detour)
    ours = {
        HOOKS: CellType(_HOOKS),
        SITES: CellType(tables.sites),
        OPERATIONS: CellType(operations),
    }
    cells = [ours.get(name) or code.co_freevars.index(name) for name in rewritten.co_freevars]
    fixed = None if any(isinstance(cell, int) for cell in cells) else tuple(cells)

    def convert(original: Any) -> Function:
        closure: Any = fixed
        if closure is None:
            closure = tuple(original.__closure__[c] if isinstance(c, int) else c for c in cells)
        return _with_closure(rewritten, original, closure)

    return convert


_converters: dict[int, tuple[CodeType, Callable[[Any], Function]]] = {}


def _resolve_function(function: FunctionType) -> Function:
    entry = _converters.get(id(function.__code__))
    if entry is None:
        entry = _converters[id(function.__code__)] = function.__code__, _converter(function)
    return entry[1](function)


def _is_plain_apply(method: Any) -> bool:
    """Of a custom Function with no metaclass of its own."""
    return type(method.__self__) is FunctionMeta and is_custom_apply(method)


def _resolve_custom_apply(apply: Any) -> Function:
    return custom_functions.fusing_apply(_detour_with_options, apply.__self__) or apply


def _resolve_method(method: MethodType) -> Function:
    if _is_plain_apply(method):
        return _resolve_custom_apply(method)
    function = resolve(method.__func__)
    return method if function is method.__func__ else MethodType(function, method.__self__)


# All that the next function may change.
_BUILTINS_THAT_CALL = {"apply", "isinstance", "len", "print", "reduce", "sorted", "sum"}


def _resolve_builtin(function: BuiltinFunctionType) -> Function:
    if function is len or function is isinstance or function is sum:
        return KEEPING_FREE[function] if is_exporting() else function
    if _is_plain_apply(function):  # from PyTorch 2.14, `apply` is native
        return _resolve_custom_apply(function)
    if function is print:
        return unless_made(function)
    if function is functools.reduce:
        return resolve(functional.reduce)
    return _WITH_CALLBACKS[id(function)] if function is sorted else function


def _resolve_class(kind: Any) -> Function:
    if type(kind.__init__) is FunctionType:
        return implicit_calls.constructor(detour, kind)
    if type(kind) is type and kind in KEEPING_FREE and is_exporting():
        return KEEPING_FREE[kind]
    if kind is itertools.accumulate:
        return resolve(functional.accumulate)
    return _WITH_CALLBACKS.get(id(kind), kind)


def _resolve_object(callee: Any) -> Function:
    return resolve(callee.__call__)


def _resolve_module(module: nn.Module) -> Function:
    is_plain = type(module).__call__ is MODULE_CALL and module._compiled_call_impl is None
    if not is_plain or has_hooks(module) or torch._C._get_tracing_state():
        return _resolve_object(module)
    return resolve(module.forward)


def _resolve_layer(layer: nn.Module) -> Function:
    """One of PyTorch's own, whose only loops can be in what the user has attached to it."""
    if has_hooks(layer) or "forward" in vars(layer):
        return functools.partial(detour, layer.__call__)
    is_plain = type(layer).__call__ is MODULE_CALL and layer._compiled_call_impl is None
    return layer.forward if is_plain and not torch._C._get_tracing_state() else layer


def _resolve_partial(partial: functools.partial[Any]) -> Function:
    return functools.partial(resolve(partial.func), *partial.args, **partial.keywords)


@functools.cache
def _operator_converter(name: str) -> Callable[[Function], Function]:
    return _reporting(unreachable.recurrence_in_operator(name), unreachable.IN_OPERATOR)


_resolvers: dict[type, Callable[[Any], Function] | None] = {
    FunctionType: _resolve_function,
    MethodType: _resolve_method,
    BuiltinFunctionType: _resolve_builtin,
    functools.partial: _resolve_partial,
    torch.jit.ScriptFunction: functools.partial(scripted.fusing, detour),
    torch.ScriptMethod: functools.partial(scripted.fusing, detour),
    CustomOpDef: lambda op: _operator_converter(op._qualname)(op),
    torch._ops.OpOverload: lambda op: _operator_converter(op._schema.name)(op),
    torch._ops.OpOverloadPacket: lambda op: _operator_converter(op._qualified_op_name)(op),
}


def _resolver_for(kind: type) -> Callable[[Any], Function] | None:
    if issubclass(kind, nn.Module):
        forward = inspect.getattr_static(kind, "forward")
        is_layer = (
            kind.__module__.startswith("torch.nn.modules.")
            and kind.__module__ not in _GO_BETWEENS
            and isinstance(forward, FunctionType)
            and is_library_code(forward)
        )
        return _resolve_layer if is_layer else _resolve_module
    if issubclass(kind, type):
        return _resolve_class
    call = inspect.getattr_static(kind, "__call__", None)
    return _resolve_object if isinstance(call, FunctionType) else None


def resolve(callee: Any) -> Any:
    """The callee, or a twin of it that fuses its loops."""
    if type(callee) is BuiltinFunctionType and callee.__name__ not in _BUILTINS_THAT_CALL:
        return callee  # as most are
    try:
        resolver = _resolvers[type(callee)]
    except KeyError:
        resolver = _resolvers[type(callee)] = _resolver_for(type(callee))
    if resolver is None or (idle.by_frame and idle.is_idle_call(sys._getframe(1))):
        return callee
    return resolver(callee)


def call_with_options(options: Options, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    previous = current.options, current.is_compiled
    current.calls += not current.is_compiled
    current.options, current.is_compiled = options, True
    try:
        return resolve(function)(*args, **kwargs)
    finally:
        current.options, current.is_compiled = previous


def _detour_with_options(options: Options, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return call_with_options(options, detour, function, *args, **kwargs)


def _checkpoint(function: Function, *args: Any, **kwargs: Any) -> Any:
    # Backward calls the function again, outside any compiled call.
    return checkpoint(
        functools.partial(call_with_options, current.options, function), *args, **kwargs
    )


# All that rewritten code calls.
_HOOKS = SimpleNamespace(
    OFFER=OFFER,
    Pending=Pending,
    enter_for=enter_for,
    enter_while=enter_while,
    lazily=functools.partial(hooks.lazily, resolve),
    lazily_in_export=functools.partial(hooks.lazily_in_export, resolve),
    consuming=functools.partial(hooks.consuming, resolve),
    drained=functools.partial(hooks.drained, resolve),
    resolve=resolve,
    started=hooks.started,
    by_length=hooks.by_length,
    by_source=hooks.by_source,
    unzipped=functools.partial(hooks.unzipped, resolve),
    comprehension_items=hooks.comprehension_items,
    without_our_names=hooks.without_our_names,
)
