"""Finds and undoes what code changes that is not interpreted, but really run."""

import functools
import itertools
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from types import (
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor

from loopfuse._plan.places import MISSING, get_place
from loopfuse._source.origins import is_library_code

# The walk takes the nearest objects first, and long containers last, so a data set costs little.
MOST_OBJECTS = 10_000
MOST_ENTRIES = 200_000  # of containers and namespaces, which are copied
LONG_CONTAINER = 1000
_OPAQUE = (ModuleType, str, bytes, int, float, type(None))
_CONTAINERS = (OrderedDict, dict, list, set, deque)
_IMPLICIT_NAMES = ("__call__", "forward", "_modules", "_buffers", "_parameters")


def names_in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in_code(constant)


def _base_of(container: Any) -> Any:
    """Its built-in class, whose methods show and change it as it really is."""
    return next(kind for kind in _CONTAINERS if issubclass(type(container), kind))


def contents_of(container: Any) -> list[Any]:
    base = _base_of(container)
    values = base.values(container) if isinstance(container, dict) else []
    return [*base.__iter__(container), *values]


def _differs(container: Any, contents: list[Any]) -> bool:
    now = contents_of(container)
    return len(now) != len(contents) or any(map(operator.is_not, now, contents))


def refill(container: Any, contents: list[Any]) -> None:
    """Give the container these contents again. If it still has them, it is not written to."""
    if not _differs(container, contents):
        return
    base = _base_of(container)
    base.clear(container)
    if isinstance(container, dict):
        count = len(contents) // 2
        for key, value in zip(contents[:count], contents[count:], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, contents)


def _entries(container: Any, contents: list[Any]) -> dict[Any, Any]:
    """By their keys if those are names, and else by their positions."""
    if not isinstance(container, dict):
        return dict(enumerate(contents))
    count = len(contents) // 2
    pairs = enumerate(zip(contents[:count], contents[count:], strict=True))
    return {key if type(key) is str else position: value for position, (key, value) in pairs}


def _held(holder: Any, name: str) -> Any:
    """Unlike `getattr`, it runs none of the holder's code."""
    if issubclass(type(holder), dict):
        return get_place(holder, name)
    if issubclass(type(holder), type):
        return vars(holder).get(name, MISSING)
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # the second is for an empty cell
        return MISSING


class Snapshot:
    """The variables, attributes and containers that a function can reach by the names in its code.

    Whatever it does not name may belong to another thread, and is left alone. The walk runs no code
    of the objects, which could change them or make new ones without end.
    """

    def __init__(self, function: Any, names: Iterable[str] = ()) -> None:
        self._names = {*_IMPLICIT_NAMES, *names}
        self.functions: set[CodeType] = set()  # the user's, that it may call
        self.tensors: list[Tensor] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._namespaces: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each with its copy
        self._places: list[tuple[Any, str, Any]] = []
        self._unnamed: dict[str, list[Any]] = defaultdict(list)  # until some code names them
        self._layouts: dict[int, list[str]] = {}  # see `_stored_names`
        self._entries = 0
        self._walk(function)

    def _walk(self, function: Any) -> None:
        seen = {id(function): function}
        near: deque[Any] = deque([function])
        long: deque[Any] = deque()
        while (near or long) and self._entries < MOST_ENTRIES:
            for value in itertools.islice(self._note((near or long).popleft()), MOST_OBJECTS):
                kind = type(value)
                if len(seen) >= MOST_OBJECTS:
                    break
                if issubclass(kind, _OPAQUE) or id(value) in seen:
                    continue
                seen[id(value)] = value
                if issubclass(kind, Tensor):
                    self.tensors.append(value)
                elif kind in _CONTAINERS and len(value) > LONG_CONTAINER:
                    long.append(value)
                else:
                    near.append(value)

    def _note_places(self, holder: Any, names: Iterable[str]) -> list[Any]:
        places = [(holder, name, _held(holder, name)) for name in names]
        self._places += places
        self._entries += len(places)
        return [value for _, _, value in places]

    def _named(self, members: dict[str, Any]) -> list[Any]:
        self._entries += len(members)
        for name in members.keys() - self._names:
            self._unnamed[name].append(members[name])
        return [value for name, value in members.items() if name in self._names]

    def _note_namespace(self, namespace: dict[str, Any]) -> list[Any]:
        self._namespaces.append((namespace, copy := dict(dict.items(namespace))))
        return self._named(copy)

    def _note_function(self, function: FunctionType) -> list[Any]:
        names = set() if is_library_code(function) else set(names_in_code(function.__code__))
        self._names |= names
        self.functions |= {function.__code__} if names else set()
        return [
            *self._note_places(function.__globals__, names),
            *self._note_namespace(vars(function)),
            function.__closure__,
            function.__defaults__,
            *(value for name in names for value in self._unnamed.pop(name, ())),
        ]

    def _stored_names(self, kind: type) -> list[str]:
        """The slots of its instances, and `__dict__` if they have one."""
        if id(kind) not in self._layouts:
            members: dict[str, Any] = {}
            for base in reversed(kind.__mro__):
                members.update(vars(base))
            slots = [name for name, m in members.items() if type(m) is MemberDescriptorType]
            has_dict = type(members.get("__dict__")) is GetSetDescriptorType
            has_slots = "__slots__" in members
            self._layouts[id(kind)] = [n for n in slots if has_slots or n == "__dict__"]
            self._layouts[id(kind)] += ["__dict__"] if has_dict else []
        return self._layouts[id(kind)]

    def _note_attributes(self, value: Any) -> list[Any]:
        names = self._stored_names(type(value))
        slots = [name for name in names if name != "__dict__"]
        found = self._named(dict(zip(slots, self._note_places(value, slots), strict=True)))
        if "__dict__" in names:
            found += self._note_namespace(object.__getattribute__(value, "__dict__"))
        return [type(value), *found]

    def _note(self, value: Any) -> Iterable[Any]:
        """Returns what it leads to."""
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            self._containers.append((value, contents := contents_of(value)))
            self._entries += len(contents)
            return contents
        if issubclass(kind, tuple):
            self._entries += min(tuple.__len__(value), MOST_OBJECTS)
            return tuple.__iter__(value)
        if kind is CellType:
            return self._note_places(value, ["cell_contents"])
        if kind is MethodType:
            return [value.__self__, value.__func__]
        if issubclass(kind, functools.partial):
            return [_held(value, name) for name in ("func", "args", "keywords")]
        if issubclass(kind, property | staticmethod | classmethod):
            return [_held(value, "fget" if issubclass(kind, property) else "__func__")]
        if kind is FunctionType:
            return self._note_function(value)
        if issubclass(kind, type):
            members = dict(vars(value))
            self._note_places(
                value, [n for n, x in members.items() if type(x) in (int, float, bool)]
            )
            return [*self._named(members), *value.__bases__]
        return self._note_attributes(value)

    def _changed_places(self) -> Iterator[tuple[Any, str, Any]]:
        """Each with the value that it had."""
        for holder, name, before in self._places:
            is_named = name in self._names or type(holder) is CellType
            if is_named and _held(holder, name) is not before:
                yield holder, name, before
        for namespace, copy in self._namespaces:
            for name in self._names.intersection([*dict.keys(namespace), *copy]):
                if (before := copy.get(name, MISSING)) is not get_place(namespace, name):
                    yield namespace, name, before

    def changes(self) -> Iterator[tuple[Any, str | int, Any]]:
        """Each value that is new where it is, after what holds it and its name or position."""
        for container, before in self._containers:
            if _differs(container, before):
                old, new = _entries(container, before), _entries(container, contents_of(container))
                yield from ((container, k, v) for k, v in new.items() if v is not old.get(k))
        for holder, name, _ in self._changed_places():
            yield holder, name, _held(holder, name)

    def restore(self) -> bool:
        """Whether anything had changed."""
        has_changed = False
        for container, before in self._containers:
            has_changed |= _differs(container, before)
            refill(container, before)
        for holder, name, before in self._changed_places():
            put_back(holder, name, before)
            has_changed = True
        return has_changed


def put_back(holder: Any, name: str, value: Any) -> None:
    is_namespace = isinstance(holder, dict)
    if value is MISSING:
        (operator.delitem if is_namespace else delattr)(holder, name)
    else:
        (operator.setitem if is_namespace else setattr)(holder, name, value)
