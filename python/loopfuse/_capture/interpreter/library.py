"""The table of library code that a step may call. Most coverage work is a new row here."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import typing
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, SimpleNamespace, UnionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from loopfuse._capture.interpreter import containers, numpy_calls, objects, operators, tensors, text
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import items_of, iterate, plain, printable
from loopfuse._capture.interpreter.layers import (
    averaging_batch_norm,
    call_with_members,
    check_encoder_masks,
    members_of,
    modules_of,
    parameters_of,
    recurrent_layer,
)
from loopfuse._capture.interpreter.members import refuse_list_part, special_method
from loopfuse._capture.interpreter.scalar_tensors import number_in
from loopfuse._capture.interpreter.values import Bound, Partial, Super, is_number
from loopfuse._capture.tracing import picks
from loopfuse._capture.tracing.scope import Closure
from loopfuse._errors import Refusal
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.scalars import Scalar

Handler = Callable[..., Any]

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
_PURE_FUNCTIONS = (
    torch.get_default_dtype, torch.is_grad_enabled, torch.jit.is_scripting, torch.jit.is_tracing,
    torch.compiler.is_compiling, torch.cuda.is_available, torch._C._get_tracing_state,
    torch.backends.mha.get_fastpath_enabled, torch.is_autocast_enabled,
    torch.overrides.has_torch_function, torch.autograd.grad,
    torch.finfo, torch.iinfo, torch.device, torch.Size, divmod, sorted, issubclass,
)  # fmt: skip
_STATELESS_LAYERS = ("activation", "flatten", "pooling", "padding", "loss", "dropout")
# Library code that is interpreted like the user's.
_INTERPRETED = (
    "torch.nn.modules.",
    "torch.nn.utils.parametrize",
    "torch.nn.utils.parametrizations",
    "torch.nn.utils.weight_norm",
    "torch.nn.utils.spectral_norm",
    "torch.nn.utils.prune",
    "torch.distributions.",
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


def initialise_dataclass(interpreter: Interpreter, instance: Any, args: Any, kwargs: Any) -> None:
    if not dataclasses.is_dataclass(instance):
        raise Refusal(
            f"the source of {type(instance).__name__}.__init__ is missing",
            "define the class in a file, or use a tuple",
        )
    given = inspect.signature(type(instance)).bind(*args, **kwargs).arguments
    is_frozen = instance.__dataclass_params__.frozen  # type: ignore[union-attr]
    for field in dataclasses.fields(instance):
        if field.name in given:
            value = given.pop(field.name)
        elif field.default_factory is not dataclasses.MISSING:
            value = interpreter.call(field.default_factory)
        elif field.default is not dataclasses.MISSING and is_constant(field.default):
            value = field.default
        else:
            raise Refusal(
                f"the default of the field `{field.name}` cannot be followed",
                "pass that field explicitly",
            )
        (objects.set_directly if is_frozen else objects.set_attribute)(
            interpreter, instance, field.name, value
        )
    if (finish := special_method(interpreter, instance, "__post_init__")) is not MISSING:
        interpreter.call(finish, *given.values())


def exposed(interpreter: Interpreter, value: Any) -> Any:
    """The value for a function without source: real objects, but stand-ins for tensors."""
    if isinstance(value, dict):
        return type(value)(
            (key, exposed(interpreter, item)) for key, item in items_of(interpreter, value)
        )
    if isinstance(value, list | tuple) and not is_constant(value):
        parts = [exposed(interpreter, part) for part in iterate(interpreter, value)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if pytree.tree_is_leaf(value) and dataclasses.is_dataclass(value) and not is_number(value):
        raise Refusal(
            "a step without source text cannot carry a dataclass", "carry a tuple or a dict"
        )
    return interpreter.world.fix(value)


def _type(interpreter: Interpreter, value: Any) -> type:
    refuse_list_part(value)
    if isinstance(value, Bound | Closure):
        return FunctionType
    if isinstance(value, Scalar):
        return interpreter.world.assume_type(value)
    read = interpreter.world.outside.get(id(value))
    return type(value if read is None else read.real)


def _isinstance(interpreter: Interpreter, value: Any, kinds: Any) -> bool:
    if isinstance(kinds, UnionType):
        kinds = kinds.__args__
    if isinstance(kinds, tuple):
        return any(_isinstance(interpreter, value, kind) for kind in iterate(interpreter, kinds))
    judge = next(c for c in type(kinds).__mro__ if "__instancecheck__" in vars(c))
    if judge.__module__ in ("builtins", "abc", "typing") or kinds is nn.Parameter:
        return issubclass(_type(interpreter, value), kinds)
    if kinds is torch.autograd.Variable or judge is type(torch.FloatTensor):
        return isinstance(value, kinds)
    raise Refusal(
        f"{judge.__name__} has its own answer to `isinstance`", "make that test before the loop"
    )


def _getattr(interpreter: Interpreter, owner: Any, name: Any, default: Any = MISSING) -> Any:
    if not isinstance(owner, Tensor) and picks.can_pick(interpreter.world, owner, name):
        with contextlib.suppress(LookupError):
            return picks.pick(interpreter.world, owner, name, picks.member)
    try:
        return objects.attribute(interpreter, owner, printable(interpreter, name))
    except AttributeError:
        if default is MISSING:
            raise
        return default


def _hasattr(interpreter: Interpreter, owner: Any, name: str) -> bool:
    absent = object()
    return _getattr(interpreter, owner, name, absent) is not absent


def _numeric(function: Callable[..., Any], of_tensor: Callable[..., Any] | None = None) -> Handler:
    """A function of numbers. A tensor counts as its one element, unless `of_tensor` takes it."""

    def handler(interpreter: Interpreter, *args: Any, **kwargs: Any) -> Any:
        if of_tensor is not None and isinstance(args[0], Tensor):
            return of_tensor(*args)
        numbers = [number_in(interpreter, arg) if isinstance(arg, Tensor) else arg for arg in args]
        if kwargs or not all(map(is_number, numbers)):
            return tensors.call_native(interpreter, function, args, kwargs)
        return interpreter.world.compute(function, *numbers)

    return handler


def _extreme(function: Callable[..., Any]) -> Handler:
    def handler(interpreter: Interpreter, *args: Any) -> Any:
        values = list(iterate(interpreter, args[0])) if len(args) == 1 else args
        if all(map(is_number, values)) and len(values) > 1:
            return interpreter.world.compute(function, *values)
        return function(plain(interpreter, values))

    return handler


def _reduce(interpreter: Interpreter, function: Any, values: Any, *start: Any) -> Any:
    return functools.reduce(
        functools.partial(interpreter.call, function), iterate(interpreter, values), *start
    )


def _sum(interpreter: Interpreter, values: Any, start: Any = 0) -> Any:
    terms = list(iterate(interpreter, values))
    if all(map(is_number, [*terms, start])):
        return interpreter.world.compute(_builtin_sum, start, *terms)
    return _reduce(interpreter, operator.add, terms, start)


def _builtin_sum(start: Any, *terms: Any) -> Any:
    return sum(terms, start)


def _reversed(interpreter: Interpreter, sequence: Any) -> Any:
    if isinstance(sequence, Tensor):
        return sequence.flip(0)
    return reversed(list(iterate(interpreter, sequence)))


def _iterators(interpreter: Interpreter, iterables: tuple[Any, ...]) -> list[Iterator[Any]]:
    return [iterate(interpreter, iterable) for iterable in iterables]


def _mapping(kind: type) -> Handler:
    return lambda interpreter, pairs=(), **kwargs: interpreter.world.made(
        kind(items_of(interpreter, pairs), **kwargs)
    )


def _replace(interpreter: Interpreter, instance: Any, /, **changes: Any) -> Any:
    is_tuple = isinstance(instance, tuple)
    fields = (
        instance._fields if is_tuple else [f.name for f in dataclasses.fields(instance) if f.init]
    )
    kept = {
        name: objects.attribute(interpreter, instance, name)
        for name in fields
        if name not in changes
    }
    return interpreter.call(type(instance), **kept, **changes)


def _range(interpreter: Interpreter, *bounds: Any) -> Any:
    numbers = [number_in(interpreter, b) if isinstance(b, Tensor) else b for b in bounds]
    if len(numbers) == 2 and isinstance(numbers[0], Scalar) and numbers[0].varies:
        count = interpreter.world.assume(
            interpreter.world.compute(operator.sub, numbers[1], numbers[0])
        )
        return [interpreter.world.compute(operator.add, numbers[0], i) for i in range(count)]
    return range(*map(interpreter.world.fix, numbers))


def _native(function: Any) -> Handler:
    return lambda interpreter, *args, **kwargs: tensors.call_native(
        interpreter, function, args, kwargs
    )


@functools.cache
def _handlers() -> dict[Any, Handler]:
    table: dict[Any, Handler] = {function: _native(function) for function in _PURE_FUNCTIONS}
    table |= {f: _numeric(f) for f in vars(math).values() if isinstance(f, BuiltinFunctionType)}
    table |= {f: _numeric(f) for f in (int, float, round, pow, operator.index)}
    for name in ("add", "sub", "mul", "truediv", "matmul"):
        table[getattr(operator, name)] = lambda interpreter, a, b, name=name: operators.binary(
            interpreter, name, a, b
        )
    table |= objects.MODULE_METHODS
    return table | {
        abs: _numeric(abs, torch.abs),
        min: _extreme(min),
        max: _extreme(max),
        sum: _sum,
        bool: operators.condition,
        any: lambda interpreter, values: any(map(interpreter.truth, iterate(interpreter, values))),
        all: lambda interpreter, values: all(map(interpreter.truth, iterate(interpreter, values))),
        len: containers.length,
        str: lambda interpreter, value: text.compute(interpreter, str, [value]),
        range: _range,
        slice: lambda interpreter, *parts: slice(*parts),
        iter: iterate,
        next: lambda interpreter, values, *default: next(iterate(interpreter, values), *default),
        zip: lambda interpreter, *parts, strict=False: zip(
            *_iterators(interpreter, parts), strict=strict
        ),
        map: lambda interpreter, f, *parts: map(
            functools.partial(interpreter.call, f), *_iterators(interpreter, parts)
        ),
        enumerate: lambda interpreter, values, start=0: enumerate(
            iterate(interpreter, values), interpreter.world.fix(start)
        ),
        reversed: _reversed,
        list: lambda interpreter, *values: containers.copy_of(interpreter, list, *values),
        tuple: lambda interpreter, *values: containers.copy_of(interpreter, tuple, *values),
        dict: _mapping(dict),
        collections.OrderedDict: _mapping(collections.OrderedDict),
        SimpleNamespace: lambda interpreter, **fields: interpreter.world.made(
            SimpleNamespace(**fields)
        ),
        type: _type,
        isinstance: _isinstance,
        torch.is_tensor: lambda interpreter, value: isinstance(value, Tensor),
        callable: lambda interpreter, value: isinstance(value, Bound | Closure) or callable(value),
        getattr: _getattr,
        hasattr: _hasattr,
        setattr: objects.set_attribute,
        super: lambda interpreter, start, receiver: Super(start, receiver),
        functools.partial: lambda interpreter, f, *args, **kwargs: Partial(f, args, kwargs),
        functools.reduce: _reduce,
        dataclasses.replace: _replace,
        typing.cast: lambda interpreter, kind, value: value,
        torch.jit.annotate: lambda interpreter, kind, value: value,
        torch._assert: lambda interpreter, holds, message: _assert(interpreter, holds),
        torch.autograd.Variable: _variable,
        itertools.chain: lambda interpreter, *parts: itertools.chain(
            *_iterators(interpreter, parts)
        ),
        itertools.product: lambda interpreter, *parts: itertools.product(
            *_iterators(interpreter, parts)
        ),
        nn.Module.children: lambda interpreter, module: iter(
            members_of(interpreter, module, "_modules")
        ),
        nn.Module.parameters: parameters_of,
        nn.Module.modules: modules_of,
        nn.BatchNorm1d.forward: averaging_batch_norm,
        nn.TransformerEncoderLayer.forward: check_encoder_masks,
        torch.func.functional_call: call_with_members,
        id: _identity,
        object.__new__: lambda interpreter, kind: interpreter.world.made(object.__new__(kind)),
        nn.LSTM.forward: recurrent_layer,
        nn.GRU.forward: recurrent_layer,
        nn.RNN.forward: recurrent_layer,
    }


def _variable(
    interpreter: Interpreter, tensor: Tensor, requires_grad: bool = False, volatile: bool = False
) -> Tensor:
    if volatile:  # which has no effect but PyTorch's warning
        with interpreter.recorder.outside_the_step():
            torch.autograd.Variable(torch.empty(0), requires_grad=requires_grad, volatile=True)
    return tensor.detach().requires_grad_() if requires_grad else tensor.detach()


def _identity(interpreter: Interpreter, value: Any) -> int:
    if isinstance(value, Tensor) or not interpreter.world.is_outside(value):
        raise containers.unknown_call("id")
    interpreter.world.pin(value)
    return id(value)


def _assert(interpreter: Interpreter, holds: Any) -> None:
    with interpreter.recorder.setting(checking=True):
        if not interpreter.truth(holds):
            raise AssertionError


def handler_for(function: Any) -> Handler | None:
    if numpy_calls.is_pure_function(function):
        return lambda interpreter, *args, **kwargs: numpy_calls.compute(
            interpreter, function, args, kwargs
        )
    if text.is_reporting_function(function):
        return lambda interpreter, *args, **kwargs: text.report(interpreter, function, args, kwargs)
    if not isinstance(function, type | FunctionType | BuiltinFunctionType):
        return None
    if (
        isinstance(function, FunctionType)
        and function.__module__ == "collections"
        and function.__name__ == "_replace"
    ):
        return _replace
    return _handlers().get(function)
