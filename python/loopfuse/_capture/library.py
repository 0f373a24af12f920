"""The table of library code that a step may call. Most coverage work is a new row here."""

import collections
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import typing
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, FunctionType, SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from loopfuse._capture import containers, objects, operators, tensors
from loopfuse._capture.scalars import Scalar
from loopfuse._capture.scope import Closure
from loopfuse._capture.world import MISSING, is_constant
from loopfuse._errors import Refusal

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter

Handler = Callable[..., Any]

# Python modules of PyTorch whose functions touch nothing but their arguments.
_PURE_MODULES = (
    "torch.nn.functional",
    "torch.functional",
    "torch._tensor",
    "torch.nn.modules.utils",
)
_OPERATOR_MODULES = ("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
_PURE_FUNCTIONS = (
    torch.get_default_dtype, torch.is_grad_enabled, torch.jit.is_scripting, torch.jit.is_tracing,
    torch.compiler.is_compiling, torch.cuda.is_available, torch._C._get_tracing_state,
    torch.backends.mha.get_fastpath_enabled, torch.is_autocast_enabled,
    torch.overrides.has_torch_function,
    torch.finfo, torch.iinfo, torch.device, torch.Size, divmod, sorted,
)  # fmt: skip
_NUMPY_MATHS = ("prod", "clip")  # besides its ufuncs
_STATELESS_LAYERS = ("activation", "flatten", "pooling", "padding", "loss", "dropout")
# Library code that is interpreted like the user's.
_INTERPRETED = (
    "torch.nn.modules.",
    "torch.nn.utils.parametrize",
    "torch.nn.utils.parametrizations",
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


def is_torch_function(run: "Interpreter", function: FunctionType, args: tuple[Any, ...]) -> bool:
    module = function.__module__ or ""
    if module.startswith("torch.distributions"):
        return not any(run.world.is_outside(arg) and not isinstance(arg, Tensor) for arg in args)
    if module == "einops.einops":
        return True
    is_dispatcher = function.__qualname__.startswith("boolean_dispatch.")
    return is_dispatcher or (
        module in _PURE_MODULES and function.__globals__["__name__"].startswith("torch.")
    )


def is_interpreted(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_INTERPRETED)


def is_torch_value_class(kind: type) -> bool:
    module = kind.__module__
    is_layer = module.removeprefix("torch.nn.modules.") in _STATELESS_LAYERS
    has_weights = kind in (nn.PReLU, nn.MultiheadAttention)
    if kind is Tensor or type(kind) is type(torch.FloatTensor):
        return True
    return module.startswith("torch.distributions.") or (is_layer and not has_weights)


def is_generated_init(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__code__.co_filename == "<string>"


def initialise_dataclass(run: "Interpreter", instance: Any, args: Any, kwargs: Any) -> None:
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
            value = run.call(field.default_factory)
        elif field.default is not dataclasses.MISSING and is_constant(field.default):
            value = field.default
        else:
            raise Refusal(
                f"the default of the field `{field.name}` cannot be followed",
                "pass that field explicitly",
            )
        (objects.set_directly if is_frozen else objects.set_attribute)(
            run, instance, field.name, value
        )
    if (finish := objects.special_method(run, instance, "__post_init__")) is not MISSING:
        run.call(finish, *given.values())


def exposed(run: "Interpreter", value: Any) -> Any:
    """The value for a function without source: real objects, but stand-ins for tensors."""
    if isinstance(value, dict):
        return type(value)((key, exposed(run, item)) for key, item in containers.items(run, value))
    if isinstance(value, list | tuple) and not is_constant(value):
        parts = [exposed(run, part) for part in containers.iterate(run, value)]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if pytree.tree_is_leaf(value) and dataclasses.is_dataclass(value):
        raise Refusal(
            "a step without source text cannot carry a dataclass", "carry a tuple or a dict"
        )
    return run.world.fix(value)


def _type(run: "Interpreter", value: Any) -> type:
    if isinstance(value, objects.Bound | Closure):
        return FunctionType
    if isinstance(value, Scalar):
        return run.world.assume_type(value)
    read = run.world.outside.get(id(value))
    return type(value if read is None else read.real)


def _isinstance(run: "Interpreter", value: Any, kinds: Any) -> bool:
    if isinstance(kinds, UnionType):
        kinds = kinds.__args__
    if isinstance(kinds, tuple):
        return any(_isinstance(run, value, kind) for kind in containers.iterate(run, kinds))
    judge = next(c for c in type(kinds).__mro__ if "__instancecheck__" in vars(c))
    if judge.__module__ in ("builtins", "abc", "typing") or kinds is nn.Parameter:
        return issubclass(_type(run, value), kinds)
    if kinds is torch.autograd.Variable or judge is type(torch.FloatTensor):
        return isinstance(value, kinds)
    raise Refusal(
        f"{judge.__name__} has its own answer to `isinstance`", "make that test before the loop"
    )


def _getattr(run: "Interpreter", owner: Any, name: str, default: Any = MISSING) -> Any:
    try:
        return objects.attribute(run, owner, name)
    except AttributeError:
        if default is MISSING:
            raise
        return default


def _hasattr(run: "Interpreter", owner: Any, name: str) -> bool:
    absent = object()
    return _getattr(run, owner, name, absent) is not absent


def _numeric(function: Callable[..., Any], of_tensor: Callable[..., Any] | None = None) -> Handler:
    """A function of numbers. A tensor counts as its one element, unless `of_tensor` takes it."""

    def handler(run: "Interpreter", *args: Any, **kwargs: Any) -> Any:
        if of_tensor is not None and isinstance(args[0], Tensor):
            return of_tensor(*args)
        numbers = [tensors.number_in(run, arg) if isinstance(arg, Tensor) else arg for arg in args]
        if kwargs or not all(map(operators.is_number, numbers)):
            return tensors.call_native(run, function, args, kwargs)
        return run.world.compute(function, *numbers)

    return handler


def _extreme(function: Callable[..., Any]) -> Handler:
    def handler(run: "Interpreter", *args: Any) -> Any:
        values = list(containers.iterate(run, args[0])) if len(args) == 1 else args
        if all(map(operators.is_number, values)) and len(values) > 1:
            return run.world.compute(function, *values)
        return function(containers.plain(run, values))

    return handler


def _reduce(run: "Interpreter", function: Any, values: Any, *start: Any) -> Any:
    return functools.reduce(
        functools.partial(run.call, function), containers.iterate(run, values), *start
    )


def _sum(run: "Interpreter", values: Any, start: Any = 0) -> Any:
    terms = list(containers.iterate(run, values))
    if all(map(operators.is_number, [*terms, start])):
        return run.world.compute(_builtin_sum, start, *terms)
    return _reduce(run, operator.add, terms, start)


def _builtin_sum(start: Any, *terms: Any) -> Any:
    return sum(terms, start)


def _reversed(run: "Interpreter", sequence: Any) -> Any:
    if isinstance(sequence, Tensor):
        return sequence.flip(0)
    return reversed(list(containers.iterate(run, sequence)))


def _iterators(run: "Interpreter", iterables: tuple[Any, ...]) -> list[Iterator[Any]]:
    return [containers.iterate(run, iterable) for iterable in iterables]


def _mapping(kind: type) -> Handler:
    return lambda run, pairs=(), **kwargs: kind(containers.items(run, pairs), **kwargs)


def _replace(run: "Interpreter", instance: Any, /, **changes: Any) -> Any:
    is_tuple = isinstance(instance, tuple)
    fields = (
        instance._fields if is_tuple else [f.name for f in dataclasses.fields(instance) if f.init]
    )
    kept = {name: objects.attribute(run, instance, name) for name in fields if name not in changes}
    return run.call(type(instance), **kept, **changes)


def _range(run: "Interpreter", *bounds: Any) -> Any:
    numbers = [tensors.number_in(run, b) if isinstance(b, Tensor) else b for b in bounds]
    if len(numbers) == 2 and isinstance(numbers[0], Scalar) and numbers[0].varies:
        count = run.world.assume(run.world.compute(operator.sub, numbers[1], numbers[0]))
        return [run.world.compute(operator.add, numbers[0], i) for i in range(count)]
    return range(*map(run.world.fix, numbers))


def _recurrent_layer(run: "Interpreter", layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """nn.LSTM, nn.GRU or nn.RNN inside a step, unrolled into its cells."""
    get = functools.partial(objects.attribute, run, layer)
    settings = (
        "mode",
        "num_layers",
        "hidden_size",
        "batch_first",
        "bidirectional",
        "proj_size",
        "bias",
    )
    mode, depth, width, batch_first, two_ways, projects, has_bias = containers.plain(
        run, [*map(get, settings)]
    )
    if two_ways or projects or not isinstance(input, Tensor) or input.dim() != 3:
        raise Refusal(
            f"this form of {type(layer).__name__} is not fused inside a loop",
            "give it a batch, one direction and no projection, or use its cell",
        )
    xs = input.unbind(int(batch_first))
    zeros = input.new_zeros(depth, xs[0].size(0), width)
    states = (
        [zeros] * (1 + (mode == "LSTM"))
        if hx is None
        else pytree.tree_leaves(containers.plain(run, hx))
    )
    if any(state.shape != zeros.shape for state in states):
        raise RuntimeError("the hidden state has the wrong shape")
    cell, finals = getattr(torch, f"{mode.lower()}_cell"), []
    for level in range(depth):
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if has_bias else 2]
        weights = [get(f"{kind}_l{level}") for kind in kinds]
        state, outputs = [part[level] for part in states], []
        if level > 0 and (rate := run.world.fix(get("dropout"))) > 0 and get("training"):
            xs = torch.dropout(torch.stack(xs), rate, True).unbind()  # in one draw, as PyTorch does
        for x in xs:
            state = pytree.tree_leaves(cell(x, state if mode == "LSTM" else state[0], *weights))
            outputs.append(state[0])
        xs = tuple(outputs)
        finals.append(state)
    last = tuple(torch.stack(parts) for parts in zip(*finals, strict=True))
    return torch.stack(xs, int(batch_first)), last if mode == "LSTM" else last[0]


def _members(run: "Interpreter", module: nn.Module, table: str) -> list[Any]:
    entries = containers.items(run, objects.attribute(run, module, table))
    return list({id(member): member for _, member in entries if member is not None}.values())


def _parameters(run: "Interpreter", module: nn.Module) -> Iterator[Any]:
    """The first parameter, which is all that `next(self.parameters()).device` asks for."""
    pending = [module]
    while pending and not (own := _members(run, pending[0], "_parameters")):
        pending[:1] = _members(run, pending[0], "_modules")
    if pending:
        yield own[0]
        raise Refusal(
            "each step goes through all the parameters of a module",
            "compute what needs them before the loop",
        )


def _native(function: Any) -> Handler:
    return lambda run, *args, **kwargs: tensors.call_native(run, function, args, kwargs)


@functools.cache
def _handlers() -> dict[Any, Handler]:
    table: dict[Any, Handler] = {function: _native(function) for function in _PURE_FUNCTIONS}
    table |= {f: _numeric(f) for f in vars(math).values() if isinstance(f, BuiltinFunctionType)}
    table |= {f: _numeric(f) for f in (int, float, round, pow, operator.index)}
    for name in ("add", "sub", "mul", "truediv", "matmul"):
        table[getattr(operator, name)] = lambda run, a, b, name=name: operators.binary(
            run, name, a, b
        )
    table |= objects.MODULE_METHODS
    return table | {
        abs: _numeric(abs, torch.abs),
        min: _extreme(min),
        max: _extreme(max),
        sum: _sum,
        bool: operators.condition,
        any: lambda run, values: any(map(run.truth, containers.iterate(run, values))),
        all: lambda run, values: all(map(run.truth, containers.iterate(run, values))),
        len: containers.length,
        str: lambda run, value: str(containers.printable(run, value)),
        range: _range,
        slice: lambda run, *parts: slice(*parts),
        iter: containers.iterate,
        next: lambda run, values, *default: next(containers.iterate(run, values), *default),
        zip: lambda run, *parts, strict=False: zip(*_iterators(run, parts), strict=strict),
        map: lambda run, f, *parts: map(functools.partial(run.call, f), *_iterators(run, parts)),
        enumerate: lambda run, values, start=0: enumerate(
            containers.iterate(run, values), run.world.fix(start)
        ),
        reversed: _reversed,
        list: lambda run, values=(): list(containers.iterate(run, values)),
        tuple: lambda run, values=(): tuple(containers.iterate(run, values)),
        dict: _mapping(dict),
        collections.OrderedDict: _mapping(collections.OrderedDict),
        SimpleNamespace: lambda run, **fields: SimpleNamespace(**fields),
        type: _type,
        isinstance: _isinstance,
        torch.is_tensor: lambda run, value: isinstance(value, Tensor),
        callable: lambda run, value: isinstance(value, objects.Bound | Closure) or callable(value),
        getattr: _getattr,
        hasattr: _hasattr,
        setattr: objects.set_attribute,
        super: lambda run, start, receiver: objects.Super(start, receiver),
        functools.partial: lambda run, f, *args, **kwargs: objects.Partial(f, args, kwargs),
        functools.reduce: _reduce,
        dataclasses.replace: _replace,
        typing.cast: lambda run, kind, value: value,
        torch.jit.annotate: lambda run, kind, value: value,
        torch._assert: lambda run, holds, message: _assert(run, holds),
        torch.autograd.Variable: _variable,
        itertools.chain: lambda run, *parts: itertools.chain(*_iterators(run, parts)),
        itertools.product: lambda run, *parts: itertools.product(*_iterators(run, parts)),
        nn.Module.children: lambda run, module: iter(_members(run, module, "_modules")),
        nn.Module.parameters: _parameters,
        nn.LSTM.forward: _recurrent_layer,
        nn.GRU.forward: _recurrent_layer,
        nn.RNN.forward: _recurrent_layer,
    }


def _variable(run: "Interpreter", tensor: Tensor, requires_grad: bool = False) -> Tensor:
    if requires_grad:
        raise Refusal(
            "the step makes a tensor that requires a gradient",
            "leave out `requires_grad`, or make the tensor before the loop",
        )
    return tensor.detach()


def _assert(run: "Interpreter", holds: Any) -> None:
    with run.recorder.setting(checking=True):
        if not run.truth(holds):
            raise AssertionError


def handler_for(function: Any) -> Handler | None:
    if type(function).__name__ == "ufunc":  # NumPy's maths, on numbers only
        return _numeric(function, _refuse_numpy)
    if type(function).__name__ == "_ArrayFunctionDispatcher" and function.__name__ in _NUMPY_MATHS:
        return _numeric(function, _refuse_numpy)
    if not isinstance(function, type | FunctionType | BuiltinFunctionType):
        return None
    if (
        isinstance(function, FunctionType)
        and function.__module__ == "collections"
        and function.__name__ == "_replace"
    ):
        return _replace
    return _handlers().get(function)


def _refuse_numpy(*args: Any) -> None:
    raise Refusal("the step hands a tensor to NumPy", "use the PyTorch function")
