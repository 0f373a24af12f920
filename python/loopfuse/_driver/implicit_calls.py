"""Resolves the methods that Python calls by itself: properties, operators and constructors.

Rewritten code does each `a.name`, `a[key]` and `a @ b` through an entry of a table. Each starts as
a `_Lookout`. Most never meet a method of the user's, and soon give way to the bare operation.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from types import FunctionType, WrapperDescriptorType
from typing import Any

from loopfuse._errors import Line
from loopfuse._rewrite.operations import Operation
from loopfuse._run.reports import caller_at
from loopfuse._source.definitions import definition_of
from loopfuse._source.origins import is_users_function

Call = Callable[..., Any]  # takes a function and its arguments, and calls it resolved

PLAIN_RUNS = 64  # of an operation, before it is left bare: enough for a loop over unlike layers

_ABSENT = object()
_resting: list["_Lookout"] = []


def _member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _ABSENT


def _read_property(call: Call, name: str, getter: Any, owner: Any) -> Any:
    try:
        return call(getter, owner)
    except AttributeError:
        if _member(type(owner), "__getattr__") is _ABSENT:
            raise
    return type(owner).__getattr__(owner, name)


def _read_cached(call: Call, name: str, getter: Any, owner: Any) -> Any:
    def fill(owner: Any) -> Any:
        value = vars(owner)[name] = call(getter, owner)
        return value

    if name in vars(owner):
        return vars(owner)[name]
    return _read_property(lambda function, owner: function(owner), name, fill, owner)


def _attribute_reader(call: Call, name: str, kind: type) -> Callable[..., Any] | None:
    if isinstance(_member(kind, "__getattribute__"), FunctionType):
        return None
    member = _member(kind, name)
    if type(member) is property and is_users_function(member.fget):
        return functools.partial(_read_property, call, name, member.fget)
    is_cached = type(member) is functools.cached_property and member.attrname == name
    if is_cached and kind.__dictoffset__ and is_users_function(member.func):
        return functools.partial(_read_cached, call, name, member.func)
    return None


def _apply_binary(call: Call, name: str, attempts: list[Any], left: Any, right: Any) -> Any:
    for method, is_reflected in attempts:
        result = call(method, right, left) if is_reflected else call(method, left, right)
        if result is not NotImplemented:
            return result
    kinds = f"{type(left).__name__!r} and {type(right).__name__!r}"
    raise TypeError(f"unsupported operand type(s) for {name}: {kinds}")


def _binary_applier(
    call: Call, operation: Operation, left: type, right: type
) -> Callable[..., Any] | None:
    own = _member(left, operation.name)
    other = _ABSENT if left is right else _member(right, operation.reflected)
    attempts = [(own, False), (other, True)]
    if left in right.__mro__ and other is not _member(left, operation.reflected):
        attempts.reverse()  # a subclass that overrides the method goes first
    attempts = [attempt for attempt in attempts if attempt[0] is not _ABSENT]
    methods = [method for method, _ in attempts]
    if not any(map(is_users_function, methods)):
        return None
    # Python asks a built-in sequence last, whichever side it is on.
    has_sequence = issubclass(left, Sequence) or issubclass(right, Sequence)
    followed = FunctionType if has_sequence else FunctionType | WrapperDescriptorType
    if not all(isinstance(method, followed) or _is_native_method(method) for method in methods):
        return None
    return functools.partial(_apply_binary, call, operation.name, attempts)


def _is_native_method(method: Any) -> bool:
    """Such as the operators of a tensor."""
    return type(method) is type(str.join)


def _resolved_version(
    call: Call, operation: Operation, kinds: tuple[type, ...]
) -> Callable[..., Any] | None:
    """For operands of these types. None if they have no method of the user's for it."""
    if operation.is_attribute:
        return _attribute_reader(call, operation.name, *kinds)
    if operation.reflected:
        return _binary_applier(call, operation, *kinds)
    method = _member(kinds[0], operation.name)
    return functools.partial(call, method) if is_users_function(method) else None


class _Lookout:
    def __init__(
        self, table: list[Any], operation: Operation, function: FunctionType, call: Call
    ) -> None:
        self._table, self._index = table, len(table)
        self._operation, self._call = operation, call
        # So that errors and warnings name the user's line.
        line = Line(function.__code__.co_filename, operation.line)
        self._at_line = caller_at(line, function.__code__.co_name, function.__globals__)
        self._plain_kinds: tuple[type, ...] = ()
        self._plain_runs = 0
        self._known: Any = None  # the latest types and members, if it has met any of the user's
        self._resolved: Callable[..., Any] | None = None  # for those

    def __call__(self, *operands: Any) -> Any:
        kinds = tuple(map(type, operands))
        if kinds != self._plain_kinds:
            if (resolved := self._version_for(kinds)) is not None:
                return resolved(*operands)
            self._plain_kinds = kinds
        self._plain_runs += 1
        if self._plain_runs == PLAIN_RUNS and self._resolved is None:
            self._table[self._index] = self._operation.function
            _resting.append(self)
        return self._at_line(self._operation.function, operands, {})

    def _version_for(self, kinds: tuple[type, ...]) -> Callable[..., Any] | None:
        operation = self._operation
        own = _member(kinds[0], operation.name)
        key = *kinds, own, operation.reflected and _member(kinds[1], operation.reflected)
        if self._known and all(map(operator.is_, key, self._known)):
            return self._resolved
        resolved = _resolved_version(self._call, operation, kinds)
        if resolved is not None:
            self._known, self._resolved = key, resolved
        return resolved

    def wake(self) -> None:
        self._table[self._index], self._plain_kinds, self._plain_runs = self, (), 0


def table_of(operations: list[Operation], function: FunctionType, call: Call) -> list[Any]:
    table: list[Any] = []
    for operation in operations:
        table.append(_Lookout(table, operation, function, call))
    return table


def look_again() -> None:
    """Another model may pass other objects through the same functions."""
    while _resting:
        _resting.pop().wake()


def _construct(call: Call, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """What `type.__call__` does."""
    instance = kind.__new__(kind, *args, **kwargs)
    if kind in type(instance).__mro__:
        result = call(type(instance).__init__, instance, *args, **kwargs)
        if result is not None:
            raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
    return instance


def constructor(call: Call, kind: Any) -> Any:
    initialiser = kind.__init__
    if definition_of(initialiser) is None:  # as that of a dataclass
        return kind
    is_followed = type(kind).__call__ is type.__call__ and is_users_function(initialiser)
    return functools.partial(_construct, call, kind) if is_followed else kind
