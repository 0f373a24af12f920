"""The table of library code that a step may call. Most coverage work is a new row here."""

import collections
import contextlib
import copy
import dataclasses
import functools
import inspect
import itertools
import math
import operator
import typing
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import BuiltinFunctionType, FunctionType, MethodType, UnionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from loopfuse._capture.interpreter import (
    branches,
    checkpoints,
    containers,
    copies,
    custom_rules,
    managers,
    numpy_calls,
    objects,
    operators,
    sets,
    tensors,
    text,
)
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import (
    advance,
    items_of,
    iterate,
    key_of,
    plain,
    printable,
    require_fixed,
)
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
from loopfuse._capture.tracing.compounds import is_plain_class, native_base
from loopfuse._capture.tracing.scope import Closure
from loopfuse._errors import Refusal
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.scalars import Scalar

Handler = Callable[..., Any]

_PURE_FUNCTIONS = (
    torch.get_default_dtype, torch.jit.is_scripting, torch.jit.is_tracing,
    torch._C._is_tracing,
    torch.compiler.is_compiling, torch.compiler.is_exporting,
    torch.cuda.is_available, torch._C._get_tracing_state,
    torch.backends.mha.get_fastpath_enabled, torch.is_autocast_enabled, torch.get_autocast_dtype,
    torch._C._dynamo.eval_frame.get_eval_frame_callback,
    torch.overrides.has_torch_function, torch.autograd.grad,
    torch.finfo, torch.iinfo, torch.device, torch.Size, divmod, issubclass,
)  # fmt: skip

# These change nothing that a program can see, and a kernel has no need of them between its steps.
_HOUSEKEEPING = (
    torch.cuda.empty_cache, torch.cuda.synchronize, torch.nn.RNNBase.flatten_parameters,
    torch.cuda.nvtx.mark, torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop,
)  # fmt: skip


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
    if isinstance(value, Bound) and isinstance(value.function, FunctionType):
        return MethodType
    if isinstance(value, Bound | Closure):
        return FunctionType
    if isinstance(value, Scalar):
        return interpreter.world.assume_type(value)
    read = interpreter.world.outside.get(id(value))
    return interpreter.world.axes.type_of(value if read is None else read.real)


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


def _extreme(function: Callable[..., Any], beats: Callable[[Any, Any], Any]) -> Handler:
    def handler(interpreter: Interpreter, *args: Any, key: Any = None, **default: Any) -> Any:
        values = list(iterate(interpreter, args[0])) if len(args) == 1 else args
        if not values:
            return function((), **default)
        if key is None and all(map(is_number, values)) and len(values) > 1:
            return interpreter.world.compute(function, *values)
        ranks = values if key is None else [interpreter.call(key, value) for value in values]
        best, best_rank = values[0], ranks[0]
        for value, rank in zip(values[1:], ranks[1:], strict=True):
            is_better = operators.compare(interpreter, beats, rank, best_rank)
            is_better = operators.condition(interpreter, is_better)
            best = branches.either(interpreter, is_better, value, best)
            best_rank = (
                best if key is None else branches.either(interpreter, is_better, rank, best_rank)
            )
        return best

    return handler


def _sorted(interpreter: Interpreter, values: Any, key: Any = None, reverse: Any = False) -> Any:
    items = list(iterate(interpreter, values))
    ranks = plain(interpreter, items if key is None else [interpreter.call(key, x) for x in items])
    order = sorted(range(len(items)), key=ranks.__getitem__, reverse=interpreter.truth(reverse))
    return interpreter.world.made([items[position] for position in order])


def allocate(interpreter: Interpreter, kind: Any, *args: Any, **kwargs: Any) -> Any:
    """What the `__new__` of a built-in class does."""
    if not is_plain_class(kind):
        raise containers.unknown_call(kind.__name__)
    items = [tuple(iterate(interpreter, values)) for values in args if issubclass(kind, tuple)]
    return interpreter.world.made(native_base(kind).__new__(kind, *items))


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


def _lazy(function: Any, roles: str) -> Handler:
    """Each argument is an iterable, a number or any value. The last role is that of the rest."""

    def handler(interpreter: Interpreter, *args: Any, **kwargs: Any) -> Any:
        convert = {"i": iterate, "n": plain, "v": lambda _, value: value}
        pairs = zip(roles.ljust(len(args), roles[-1]), args, strict=False)
        named = {
            k: v if k in ("object", "fillvalue") else plain(interpreter, v)
            for k, v in kwargs.items()
        }
        return function(*(convert[role](interpreter, arg) for role, arg in pairs), **named)

    return handler


def _accumulate(
    interpreter: Interpreter, values: Any, func: Any = None, *, initial: Any = None
) -> Any:
    step = functools.partial(interpreter.call, operator.add if func is None else func)
    return itertools.accumulate(iterate(interpreter, values), step, initial=initial)


def _get(getter: Any, interpreter: Interpreter, owner: Any) -> Any:
    """A call of an `attrgetter` or an `itemgetter`."""
    kind, keys = getter.__reduce__()
    if kind is operator.itemgetter:
        parts = [containers.get_item(interpreter, owner, plain(interpreter, k)) for k in keys]
    else:
        get = functools.partial(_getattr, interpreter)
        parts = [functools.reduce(get, name.split("."), owner) for name in keys]
    return parts[0] if len(parts) == 1 else tuple(parts)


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
    require_fixed(*numbers)
    return range(*map(interpreter.world.fix, numbers))


def _text(function: Any, interpreter: Interpreter, value: Any) -> Any:
    return text.compute(interpreter, function, [value])


def _deque(interpreter: Interpreter, iterable: Any = (), maxlen: Any = None) -> Any:
    items = iterate(interpreter, iterable)
    return interpreter.world.made(collections.deque(items, interpreter.world.fix(maxlen)))


def _update_wrapper(interpreter: Interpreter, wrapper: Any, wrapped: Any) -> Any:
    """A step cannot look at the name of a function that it has defined."""
    return wrapper if isinstance(wrapper, Closure) else NotImplemented


def _native(function: Any) -> Handler:
    return lambda interpreter, *args, **kwargs: tensors.call_native(
        interpreter, function, args, kwargs
    )


@functools.cache
def _handlers() -> dict[Any, Handler]:
    table: dict[Any, Handler] = {function: _native(function) for function in _PURE_FUNCTIONS}
    table |= {f: _numeric(f) for f in vars(math).values() if isinstance(f, BuiltinFunctionType)}
    table |= {f: _numeric(f) for f in (int, float, round, pow, operator.index)}
    table |= {f: functools.partial(_text, f) for f in (str, repr, ord, chr)}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        table[getattr(operator, name)] = lambda interpreter, a, b, name=name: operators.compare(
            interpreter, getattr(operator, name), a, b
        )
    for name in operators.BINARY.values():
        table[getattr(operator, f"__{name}__")] = lambda interpreter, a, b, name=name: (
            operators.binary(interpreter, name, a, b)
        )
    table |= {vars(base)["__new__"]: allocate for base in (object, tuple, list, dict)}
    table |= objects.MODULE_METHODS
    table |= dict.fromkeys(_HOUSEKEEPING, lambda *args, **kwargs: None)
    return table | {
        abs: _numeric(abs, torch.abs),
        min: _extreme(min, operator.lt),
        max: _extreme(max, operator.gt),
        sorted: _sorted,
        checkpoint: checkpoints.call,
        torch.cuda.nvtx.range: lambda *args, **kwargs: managers.Harmless(nullcontext, (), {}),
        torch.is_grad_enabled: custom_rules.is_grad_enabled,
        sum: _sum,
        bool: operators.condition,
        any: lambda interpreter, values: any(map(interpreter.truth, iterate(interpreter, values))),
        all: lambda interpreter, values: all(map(interpreter.truth, iterate(interpreter, values))),
        len: containers.length,
        range: _range,
        slice: lambda interpreter, *parts: slice(*parts),
        iter: iterate,
        next: advance,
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
        functools.wraps: lambda interpreter, f: Partial(
            functools.update_wrapper, (), {"wrapped": f}
        ),
        functools.update_wrapper: _update_wrapper,
        collections.deque: _deque,
        operator.getitem: containers.get_item,
        delattr: objects.delete_attribute,
        dataclasses.replace: _replace,
        typing.cast: lambda interpreter, kind, value: value,
        torch.jit.annotate: lambda interpreter, kind, value: value,
        torch._assert: lambda interpreter, holds, message: _assert(interpreter, holds),
        torch.autograd.Variable: _variable,
        itertools.chain: _lazy(itertools.chain, "i"),
        itertools.chain.from_iterable: lambda interpreter, parts: (
            item for part in iterate(interpreter, parts) for item in iterate(interpreter, part)
        ),
        itertools.product: _lazy(itertools.product, "i"),
        itertools.zip_longest: _lazy(itertools.zip_longest, "i"),
        itertools.pairwise: _lazy(itertools.pairwise, "i"),
        itertools.combinations: _lazy(itertools.combinations, "in"),
        itertools.permutations: _lazy(itertools.permutations, "in"),
        itertools.islice: _lazy(itertools.islice, "in"),
        itertools.repeat: _lazy(itertools.repeat, "vn"),
        itertools.count: _lazy(itertools.count, "n"),
        itertools.accumulate: _accumulate,
        itertools.starmap: lambda interpreter, function, rows: (
            interpreter.call(function, *iterate(interpreter, row))
            for row in iterate(interpreter, rows)
        ),
        dict.fromkeys: lambda interpreter, keys, value=None: interpreter.world.made(
            {key_of(interpreter, key): value for key in iterate(interpreter, keys)}
        ),
        operator.attrgetter: _native(operator.attrgetter),
        operator.itemgetter: _native(operator.itemgetter),
        nn.Module.children: lambda interpreter, module: iter(
            members_of(interpreter, module, "_modules")
        ),
        nn.Module.parameters: parameters_of,
        nn.Module.modules: modules_of,
        nn.BatchNorm1d.forward: averaging_batch_norm,
        nn.TransformerEncoderLayer.forward: check_encoder_masks,
        torch.func.functional_call: call_with_members,
        id: _identity,
        copy.copy: copies.shallow,
        copy.deepcopy: copies.deep,
        vars: lambda interpreter, owner: objects.attribute(interpreter, owner, "__dict__"),
        set: sets.make,
        frozenset: lambda interpreter, *values: frozenset(sets.make(interpreter, *values)),
        filter: lambda interpreter, test, values: (
            value
            for value in iterate(interpreter, values)
            if interpreter.truth(value if test is None else interpreter.call(test, value))
        ),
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


# Of functions in higher layers or in optional packages, by their modules and names.
NAMED_HANDLERS: dict[tuple[str, str], Handler] = {
    # An export puts a proxy in the place of each module, if one is shared.
    ("torch.fx.experimental.proxy_tensor", "__getattr__"): objects.MODULE_METHODS[
        nn.Module.__getattr__
    ],
}


def handler_for(function: Any) -> Handler | None:
    if isinstance(function, FunctionType) and (
        named := NAMED_HANDLERS.get((function.__globals__.get("__name__", ""), function.__name__))
    ):
        return named
    if numpy_calls.is_pure_function(function):
        return lambda interpreter, *args, **kwargs: numpy_calls.compute(
            interpreter, function, args, kwargs
        )
    if text.is_reporting_function(function):
        return lambda interpreter, *args, **kwargs: text.report(interpreter, function, args, kwargs)
    if isinstance(function, operator.attrgetter | operator.itemgetter):
        return functools.partial(_get, function)
    if not isinstance(function, type | FunctionType | BuiltinFunctionType):
        return None
    if (
        isinstance(function, FunctionType)
        and function.__module__ == "collections"
        and function.__name__ == "_replace"
    ):
        return _replace
    if str(getattr(function, "__module__", "")).startswith("namedtuple_"):  # a generated `__new__`
        return lambda interpreter, /, *args, **kwargs: interpreter.world.made(
            function(*args, **kwargs)
        )
    return _handlers().get(function)
