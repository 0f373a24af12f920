"""Decides, for each thing that a step calls, whether to run it, interpret it or refuse it."""

import ast
import contextlib
import enum
import functools
import typing
import weakref
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor, nn
from torch._library.custom_ops import CustomOpDef
from torch.nn.utils import parametrize

from loopfuse._capture.interpreter import (
    containers,
    custom_function,
    distributions,
    layers,
    library,
    library_kinds,
    literals,
    managers,
    numpy_calls,
    objects,
    tensors,
    text,
    torchscript,
    transforms,
)
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import items_of, iterate, plain, printable
from loopfuse._capture.interpreter.members import special_method
from loopfuse._capture.interpreter.values import Bound, Partial
from loopfuse._capture.tracing.compounds import native_base
from loopfuse._capture.tracing.scope import Closure, Scope
from loopfuse._capture.tracing.snapshot import Snapshot
from loopfuse._errors import Refusal
from loopfuse._plan.generators import is_generator
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.scalars import is_array, value_of
from loopfuse._source import names
from loopfuse._source.definitions import Definition, definition_of
from loopfuse._source.origins import (
    MODULE_CALL,
    has_hooks,
    has_outer_hooks,
    is_compiled_function,
    is_custom_apply,
    is_library_code,
    is_scripted,
    is_users_function,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_GRAD_MODES = (torch.no_grad, torch.enable_grad)


def call(
    interpreter: Interpreter, function: Any, args: Args, kwargs: Kwargs, node: Any = None
) -> Any:
    if isinstance(function, Bound):
        if isinstance(function.function, str):
            return _call_builtin_method(
                interpreter, function.receiver, function.function, args, kwargs, node
            )
        return call(interpreter, function.function, (function.receiver, *args), kwargs, node)
    if isinstance(function, Closure):
        scope = function.scope
        inner = Scope(interpreter.world, scope.file, scope.module, parent=scope)
        return _run(
            interpreter,
            function.definition,
            inner,
            function.defaults,
            function.keyword_defaults,
            args,
            kwargs,
        )
    if isinstance(function, MethodType | BuiltinFunctionType) and is_generator(function.__self__):
        interpreter.world.pin(function)  # as `random.random`
        return numpy_calls.draw(interpreter, function.__self__, function.__name__, args, kwargs)
    if (handler := library.handler_for(function)) is not None:
        interpreter.world.pin(function)
        if (result := handler(interpreter, *args, **kwargs)) is not NotImplemented:
            return result
    if isinstance(function, CustomOpDef):
        interpreter.world.pin(function)
        return tensors.call_native(interpreter, function, args, kwargs)
    if isinstance(function, FunctionType):
        return _call_function(interpreter, function, args, kwargs, node)
    if isinstance(function, type):
        return _construct(interpreter, function, args, kwargs)
    if library_kinds.is_torch_operator(function):
        return tensors.call_torch(
            interpreter, function, function.__name__.partition(".")[0], args, kwargs, node
        )
    if isinstance(function, MethodType):
        if function.__func__ is getattr(torch.autograd.Function.apply, "__func__", None):
            return call(
                interpreter,
                Bound("apply", interpreter.world.read(function, "__self__")),
                args,
                kwargs,
            )
        inner, receiver = (
            interpreter.world.read(function, name) for name in ("__func__", "__self__")
        )
        return call(interpreter, inner, (receiver, *args), kwargs, node)
    if isinstance(function, BuiltinFunctionType) and is_custom_apply(function):
        interpreter.world.pin(function)
        return call(interpreter, Bound("apply", function.__self__), args, kwargs)
    if isinstance(function, BuiltinFunctionType) and not is_constant(function):
        name = interpreter.world.read(function, "__name__")
        return _call_builtin_method(
            interpreter, interpreter.world.read(function, "__self__"), name, args, kwargs, node
        )
    if isinstance(function, MethodDescriptorType | WrapperDescriptorType) and args:
        return _call_builtin_method(interpreter, args[0], function.__name__, args[1:], kwargs, node)
    if isinstance(function, functools.partial | Partial):
        inner, first, keywords = (
            interpreter.world.read(function, n) for n in ("func", "args", "keywords")
        )
        merged = dict(items_of(interpreter, keywords)) | kwargs
        return call(interpreter, inner, (*iterate(interpreter, first), *args), merged, node)
    if type(function) is weakref.ref and interpreter.world.is_outside(function):
        return interpreter.world.referent(function)
    if is_scripted(function) and not isinstance(function, nn.Module):
        return torchscript.call(interpreter, function, args, kwargs)
    method = MISSING if is_constant(function) else special_method(interpreter, function, "__call__")
    if method is MISSING or isinstance(method.function, str):
        raise containers.unknown_call(getattr(function, "__name__", type(function).__name__))
    return call(interpreter, method, args, kwargs, node)


def _call_builtin_method(
    interpreter: Interpreter, receiver: Any, name: str, args: Args, kwargs: Kwargs, node: Any
) -> Any:
    if isinstance(receiver, Tensor):
        return tensors.call_torch(
            interpreter, getattr(Tensor, name), name, (receiver, *args), kwargs, node
        )
    if is_generator(receiver):
        return numpy_calls.draw(interpreter, receiver, name, args, kwargs)
    if is_array(value_of(receiver)) and name in numpy_calls.PURE:
        return numpy_calls.call_method(interpreter, receiver, name, args, kwargs)
    if text.is_reporting_method(receiver, name):
        interpreter.world.pin(receiver)
        return text.report(interpreter, getattr(receiver, name), args, kwargs)
    if isinstance(receiver, str) and name == "join" and args and isinstance(args[0], Iterator):
        args = (tuple(iterate(interpreter, args[0])),)
    if isinstance(receiver, str) and name == "format":
        return text.compute(interpreter, receiver.format, args, kwargs)
    if isinstance(receiver, type) and issubclass(receiver, torch.autograd.Function) and not kwargs:
        return custom_function.apply(interpreter, receiver, args)
    if isinstance(receiver, custom_function.FunctionContext) and name != "__setattr__":
        return receiver.perform(name, args)
    if name == "__getattribute__" and not is_constant(value_of(receiver)):
        return objects.get_directly(interpreter, receiver, printable(interpreter, *args))
    if name == "__setattr__":
        return objects.set_directly(interpreter, receiver, *args)
    if name == "__delattr__":
        return objects.delete_directly(interpreter, receiver, *args)
    if name == "__init__" and interpreter.world.may_edit(receiver):
        return containers.initialise(interpreter, receiver, args, kwargs)
    if isinstance(receiver, str | int | float | torch.Size | range | frozenset):
        arguments = [printable(interpreter, tuple(a) if isinstance(a, list) else a) for a in args]
        return getattr(receiver, name)(*arguments, **plain(interpreter, kwargs))
    is_used = node not in interpreter.unused
    return containers.call_method(interpreter, receiver, name, args, kwargs, is_used)


def _call_function(
    interpreter: Interpreter, function: FunctionType, args: Args, kwargs: Kwargs, node: Any
) -> Any:
    world = interpreter.world
    if function is MODULE_CALL:
        world.pin(function)
        if world.test(args[0], has_hooks):
            if world.test(args[0], has_outer_hooks) or is_scripted(args[0]):
                raise Refusal(
                    f"a hook is registered on the {type(args[0]).__name__} module",
                    "remove the hook, or make it a forward hook of one unscripted module",
                )
            return layers.call_with_hooks(interpreter, args[0], args[1:], kwargs)
        if is_scripted(args[0]) and is_scripted(args[0].forward):
            return torchscript.call(interpreter, args[0], args[1:], kwargs)
        return call(
            interpreter, objects.attribute(interpreter, args[0], "forward"), args[1:], kwargs
        )
    if function is parametrize.cached:
        world.pin(function)
        return managers.Harmless(layers.caching_parametrizations, (interpreter,), {})
    if transforms.is_transform(function):
        return transforms.call(interpreter, function, args, kwargs)
    if library_kinds.is_torch_function(function):
        world.pin(function)
        # The library reads values only to validate them.
        with interpreter.recorder.setting(checking=True):
            return tensors.call_torch(interpreter, function, function.__name__, args, kwargs, node)
    if distributions.can_run(world, function, args, kwargs):
        world.pin(function)
        with interpreter.recorder.setting(checking=True), custom_function.intercepted(interpreter):
            return tensors.call_native(interpreter, function, args, kwargs)
    if distributions.is_theirs(function):
        with distributions.only_warning():
            return _interpret(interpreter, function, args, kwargs)
    return _interpret(interpreter, function, args, kwargs)


def _interpret(interpreter: Interpreter, function: FunctionType, args: Args, kwargs: Kwargs) -> Any:
    world = interpreter.world
    if not world.is_outside(function):
        world.root("{key}", function)
    world.test(function, _code_of)
    closure = world.read(function, "__closure__")
    free = function.__code__.co_freevars
    cells = {name: world.read(closure, position) for position, name in enumerate(free)}
    if is_compiled_function(function):
        return call(interpreter, world.read(cells["function"], "cell_contents"), args, kwargs)
    if is_library_code(function) and (manager := _decorating_manager(function, cells)) is not None:
        world.pin(function)
        with manager:
            if torch.is_grad_enabled() and not interpreter.recorder.tracks_grad:
                interpreter.recorder.derivatives.begin()
            return call(interpreter, world.read(cells["func"], "cell_contents"), args, kwargs)
    is_library = is_library_code(function)
    if function.__code__ is managers.MAKES_MANAGER:
        items = call(interpreter, world.read(cells["func"], "cell_contents"), args, kwargs)
        return managers.of_generator(items)
    definition = definition_of(function)
    if isinstance(definition, ast.AsyncFunctionDef):
        definition = None
    if definition is None or (is_library and not library_kinds.is_interpreted(function)):
        if interpreter.trusts_hidden_code and definition is None and not is_library:
            return _call_hidden(interpreter, function, args, kwargs)
        raise containers.unknown_call(function.__qualname__)
    file = "" if is_library else function.__code__.co_filename
    scope = Scope(world, file, function.__globals__, cells=cells)
    defaults = world.read(function, "__defaults__") or ()
    keywords = (
        world.read(function, "__kwdefaults__") if function.__code__.co_kwonlyargcount else None
    )
    return _run(interpreter, definition, scope, defaults, keywords or {}, args, kwargs)


def _decorating_manager(function: FunctionType, cells: dict[str, Any]) -> Any:
    """What to enter for a function that a harmless context manager has decorated, or None."""
    if function.__code__.co_name == "decorate_context":
        manager: Any = getattr(cells["ctx_factory"].cell_contents, "__self__", None)
        return manager.clone() if type(manager) in _GRAD_MODES else None
    is_from_contextlib = function.__globals__ is vars(contextlib) and "self" in cells
    if is_from_contextlib and type(cells["self"].cell_contents) in managers.NO_EFFECT:
        return contextlib.nullcontext()
    return None


def _code_of(function: FunctionType) -> tuple[int, int]:
    return id(function.__code__), id(function.__globals__)


def _call_hidden(interpreter: Interpreter, function: Any, args: Args, kwargs: Kwargs) -> Any:
    """Run a function without source for real, and undo what it is seen to change."""
    interpreter.ran_hidden_code = True
    values, keywords = library.exposed(interpreter, (args, kwargs))
    snapshot = Snapshot((function, *filter(interpreter.world.is_outside, values)))
    try:
        with (
            interpreter.recorder.setting(captures_unknown=True),
            custom_function.intercepted(interpreter),
        ):
            result = function(*values, **keywords)
            torch.utils._pytree.tree_map_only(Tensor, interpreter.recorder.index, result)
    finally:
        has_effects = snapshot.restore()
    if has_effects:
        raise Refusal(
            "the function has no source text, and changes something outside itself",
            "define it in a file, or remove its counters and logs",
        )
    return result


@functools.lru_cache(maxsize=4096)
def _own_names(definition: Definition) -> frozenset[str]:
    body = definition.body if isinstance(definition.body, list) else [definition.body]
    parameters = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
    outer = names.declared(body, ast.Global) | names.declared(body, ast.Nonlocal)
    return frozenset((parameters | names.assigned_in(body)) - outer)


def _bind(
    interpreter: Interpreter,
    spec: ast.arguments,
    defaults: Any,
    keyword_defaults: Any,
    args: Args,
    kwargs: Kwargs,
) -> dict[str, Any]:
    positional = [parameter.arg for parameter in (*spec.posonlyargs, *spec.args)]
    bound, kwargs = dict(zip(positional, args, strict=False)), dict(kwargs)
    for position, name in list(enumerate(positional))[len(args) :]:
        if name in kwargs and position >= len(spec.posonlyargs):
            bound[name] = kwargs.pop(name)
        else:
            bound[name] = containers.get_item(interpreter, defaults, position - len(positional))
    for parameter in spec.kwonlyargs:
        name = parameter.arg
        bound[name] = (
            kwargs.pop(name)
            if name in kwargs
            else containers.get_item(interpreter, keyword_defaults, name)
        )
    has_extra = (len(args) > len(positional) and not spec.vararg) or (kwargs and not spec.kwarg)
    if has_extra or any(parameter.arg in kwargs for parameter in spec.args):
        raise TypeError("the arguments do not fit the function")
    if spec.vararg:
        bound[spec.vararg.arg] = args[len(positional) :]
    if spec.kwarg:
        bound[spec.kwarg.arg] = interpreter.world.made(kwargs)
    return bound


def _run(
    interpreter: Interpreter,
    definition: Definition,
    scope: Scope,
    defaults: Any,
    keyword_defaults: Any,
    args: Args,
    kwargs: Kwargs,
) -> Any:
    scope.own = _own_names(definition)
    bound = _bind(interpreter, definition.args, defaults, keyword_defaults, args, kwargs)
    scope.variables = interpreter.world.made(bound)
    scope.first = next(iter(scope.variables), "")
    if isinstance(definition, ast.Lambda):
        return interpreter.evaluate(definition.body, scope)
    if names.yields(definition):
        return interpreter.generator(definition.body, scope)
    with interpreter.recorder.setting(function_name=definition.name):
        return interpreter.run_body(definition.body, scope)


def _construct(interpreter: Interpreter, kind: type, args: Args, kwargs: Kwargs) -> Any:
    if kind in (*_GRAD_MODES, *managers.NO_EFFECT, torch.set_grad_enabled, contextlib.suppress):
        return managers.Harmless(kind, plain(interpreter, args), {})
    if kind in managers.AUTOCASTS:
        return managers.Harmless(kind, plain(interpreter, args), plain(interpreter, kwargs))
    if library_kinds.is_tensor_class(kind) and len(args) == 1 and is_array(value_of(args[0])):
        return tensors.fill(interpreter, kind, args, kwargs, 0)
    if (
        library_kinds.is_tensor_class(kind)
        and len(args) == 1
        and literals.is_computed(interpreter, args[0])
    ):
        return literals.make(interpreter, kind, args, kwargs, 0)
    is_native = distributions.can_run(interpreter.world, kind, args, kwargs)
    if is_native or library_kinds.is_torch_value_class(kind):
        with interpreter.recorder.setting(checking=True):
            return tensors.call_native(interpreter, kind, args, kwargs)
    if issubclass(kind, BaseException) and not is_users_function(kind.__init__):
        return native_base(kind).__new__(kind)
    if issubclass(kind, enum.Enum) and len(args) == 1 and not kwargs:
        return kind(printable(interpreter, args[0]))
    if typing.is_typeddict(kind):
        kind = dict
    if type(kind).__call__ is not type.__call__:
        raise containers.unknown_call(kind.__name__)
    maker = next(base for base in kind.__mro__ if "__new__" in vars(base))
    if maker is native_base(kind):
        instance = library.allocate(interpreter, kind, *args[: issubclass(kind, tuple)])
    else:
        new = objects.attribute(interpreter, kind, "__new__")
        if not isinstance(instance := call(interpreter, new, (kind, *args), kwargs), kind):
            return instance
    initialiser = special_method(interpreter, instance, "__init__")
    if library_kinds.is_generated_init(initialiser.function):
        library.initialise_dataclass(interpreter, instance, args, kwargs)
    else:
        call(interpreter, initialiser, args, kwargs)
    return instance
