"""Lists, tuples and dicts: indexing, iteration and their methods."""

import collections
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loopfuse._capture import objects, operators, tensors
from loopfuse._capture.scalars import Scalar, is_array, varies
from loopfuse._capture.world import CONTAINERS, MISSING, RecordAgain, is_constant
from loopfuse._errors import Refusal

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter

LONGEST_CONTAINER = 512
_DEFAULT_FACTORY = operator.attrgetter("default_factory")


@dataclass
class DictView:
    """What `keys`, `values` or `items` gives: it shows later changes to the dict."""

    mapping: dict[Any, Any]
    kind: str

    def follow(self, run: "Interpreter") -> Iterator[Any]:
        for key in _keys(run, self.mapping):
            if self.kind == "keys":
                yield key
            else:
                value = run.world.read(self.mapping, key)
                yield value if self.kind == "values" else (key, value)


def _is_container(value: Any) -> bool:
    return isinstance(value, CONTAINERS) and not is_constant(value)


def _keys(run: "Interpreter", holder: Any) -> list[Any]:
    if run.buffers.growing(holder) is not None:
        raise Refusal(
            "each step goes through the whole of a list that grows",
            "keep a running total, or use only the last few elements",
        )
    if len(holder) > LONGEST_CONTAINER:
        raise Refusal(
            "each step goes through a long list", "stack the list into a tensor before the loop"
        )
    return run.world.keys(holder)


def items(run: "Interpreter", mapping: Any) -> list[tuple[Any, Any]]:
    if not isinstance(mapping, dict):
        pairs = (iterate(run, pair) for pair in iterate(run, mapping))
        return [(dict_key(run, key), value) for key, value in pairs]
    return [(key, run.world.read(mapping, key)) for key in _keys(run, mapping)]


def _follow(run: "Interpreter", sequence: Any) -> Iterator[Any]:
    position = 0
    while position < len(_keys(run, sequence)):
        yield run.world.read(sequence, position)
        position += 1


def iterate(run: "Interpreter", iterable: Any) -> Iterator[Any]:
    if isinstance(iterable, Tensor):
        run.world.measured.add(id(iterable))
        return iter(iterable)
    if is_constant(iterable):
        return iter(iterable)
    if isinstance(iterable, DictView):
        return iterable.follow(run)
    if isinstance(iterable, Iterator):
        if run.world.is_outside(iterable):
            raise Refusal(
                "the step advances an iterator from outside", "loop over it, or index a tensor"
            )
        return iterable
    method = objects.special_method(run, iterable, "__iter__")
    if method is MISSING:
        raise Refusal(
            f"iterating over a {type(iterable).__name__} cannot be followed",
            "make a list of it before the loop",
        )
    return iterate(run, run.call(method))


def group_starred(values: list[Any], is_starred: list[bool]) -> None:
    """Gather into one list the values that the starred one of several targets takes."""
    if any(is_starred) and len(values) >= len(is_starred) - 1:
        start = is_starred.index(True)
        end = start + len(values) - len(is_starred) + 1
        values[start:end] = [values[start:end]]


def plain(run: "Interpreter", value: Any) -> Any:
    """The value in a form that is safe to hand to code that is not interpreted."""
    if isinstance(value, Tensor) or is_constant(value):
        return value
    if isinstance(value, Scalar):
        return run.world.fix(value)
    if isinstance(value, slice):
        return slice(*(plain(run, part) for part in slice_parts(run, value)))
    if isinstance(value, dict):
        return {key: plain(run, item) for key, item in items(run, value)}
    if isinstance(value, list | tuple):
        parts = [plain(run, part) for part in _follow(run, value)]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, torch.Generator) and run.world.is_outside(value):
        run.world.pin(value)
        return value
    if isinstance(value, torch.distributions.Distribution) and not run.world.is_outside(value):
        return value
    raise Refusal(
        f"a {type(value).__name__} is passed to code that cannot be followed",
        "convert it to a tensor or a number before the loop",
    )


def slice_parts(run: "Interpreter", value: slice) -> list[Any]:
    return [run.world.read(value, name) for name in ("start", "stop", "step")]


def printable(run: "Interpreter", value: Any) -> Any:
    """A constant to make text of. Text made from the index names one layer of several."""
    if isinstance(value, tuple) and not is_constant(value):
        return tuple(printable(run, part) for part in _follow(run, value))
    if not is_constant(value := run.world.fix_key(value)):
        raise Refusal(
            f"the step makes text of a {type(value).__name__}",
            "collect the values in a list, and format them after the loop",
        )
    return value


def dict_key(run: "Interpreter", key: Any) -> Any:
    return printable(run, key)


def _position(run: "Interpreter", sequence: Any, key: Any) -> int:
    position = operator.index(run.world.fix_key(key))
    if run.buffers.growing(sequence) is not None and 0 <= position < len(sequence):
        return position
    return range(run.world.test(sequence, len))[position]


def get_item(run: "Interpreter", holder: Any, key: Any, node: Any = None) -> Any:
    if isinstance(holder, Tensor):
        return tensors.get_item(run, holder, key, node)
    key = run.buffers.as_number(key) or key if isinstance(key, Tensor) else key
    if is_array(holder) and run.world.is_outside(holder) and isinstance(key, Scalar | int):
        return run.buffers.look_up(holder, key)
    if isinstance(holder, range) and varies(key):
        return run.world.compute(operator.getitem, holder, key)
    if is_constant(holder):
        return holder[run.world.fix_key(key) if isinstance(key, Scalar) else plain(run, key)]
    return run.call(_method(run, holder, "__getitem__"), key)


def set_item(run: "Interpreter", holder: Any, key: Any, value: Any, node: Any = None) -> None:
    if isinstance(holder, Tensor):
        tensors.set_item(run, holder, key, value, node)
    else:
        run.call(_method(run, holder, "__setitem__"), key, value)


def delete_item(run: "Interpreter", holder: Any, key: Any) -> None:
    if type(holder) not in (list, dict) or isinstance(key, slice):
        raise Refusal(
            f"the step deletes part of a {type(holder).__name__}",
            "assign None to that place instead",
        )
    call_method(run, holder, "pop", (key,), {})


def contains(run: "Interpreter", holder: Any, item: Any) -> Any:
    if isinstance(holder, DictView):
        holder = list(holder.follow(run))
    if is_constant(holder) or (isinstance(holder, list | tuple) and varies(item)):
        return run.world.compute(
            operator.contains,
            plain(run, holder),
            operators.number(item) if varies(item) else plain(run, item),
        )
    return run.call(_method(run, holder, "__contains__"), item)


def length(run: "Interpreter", holder: Any) -> Any:
    if isinstance(holder, DictView):
        return len(_keys(run, holder.mapping))
    if isinstance(holder, Tensor) or is_constant(holder):
        run.world.measured.add(id(holder))
        return len(holder)
    if is_array(holder):
        return run.world.test(holder, len)
    return run.call(_method(run, holder, "__len__"))


def _method(run: "Interpreter", holder: Any, name: str) -> Any:
    if (method := objects.special_method(run, holder, name)) is MISSING:
        raise TypeError(f"{type(holder).__name__} has no {name}")
    return method


def _sequence_method(run: "Interpreter", sequence: Any, name: str, args: tuple[Any, ...]) -> Any:
    world, buffers = run.world, run.buffers
    match name, args:
        case "__getitem__", [slice() as part]:
            growing, (start, stop, step) = buffers.growing(sequence), slice_parts(run, part)
            if growing is not None and stop is None and step is None and world.fix(start or 0) < 0:
                return [buffers.list_element(sequence, i) for i in range(world.fix(start), 0)]
            kind = list if isinstance(sequence, list) else tuple
            return kind(world.read(sequence, i) for i in _keys(run, sequence)[plain(run, part)])
        case "__getitem__", [key]:
            if buffers.moves(sequence, key):
                return buffers.list_element(sequence, key)
            return world.read(sequence, _position(run, sequence, key))
        case "__setitem__", [key, value] if not isinstance(key, slice):
            if buffers.moves(sequence, key):
                return buffers.set_list_element(sequence, key, value)
            return world.write(sequence, _position(run, sequence, key), value)
        case "__len__", []:
            growing = buffers.growing(sequence)
            world.measured.add(id(sequence))
            return world.test(sequence, len) if growing is None else growing.length
        case "__iter__", []:
            return _follow(run, sequence)
        case "append", [value] if world.is_outside(sequence):
            return buffers.append(sequence, value)
        case "insert", [0, value] if world.is_outside(sequence) and not buffers.is_touched(
            sequence
        ):
            return buffers.append(sequence, value, in_front=True)
        case "extend", [values]:
            for value in list(iterate(run, values)):
                _sequence_method(run, sequence, "append", (value,))
            return None
        case "copy", []:
            return list(_follow(run, sequence))
        case "__contains__" | "index" | "count", _:
            return getattr(printable(run, tuple(_follow(run, sequence))), name)(*plain(run, args))
        case "append" | "insert" | "pop" | "reverse" | "clear", _:
            if not world.is_outside(sequence) and (buffers.mask is None):
                position = [world.fix(args[0])] if name in ("insert", "pop") and args else args[:1]
                return getattr(sequence, name)(*position, *args[1:])
            if name in ("insert", "pop") and buffers.mask is None:
                world.hints.queues.add(world.outside[id(sequence)].path)
                raise RecordAgain
    raise Refusal(f"the step changes a list with `{name}`", "append to it, and index from its end")


def _deque_method(run: "Interpreter", queue: Any, name: str, args: tuple[Any, ...]) -> Any:
    """The step works on its own copy of a deque, so the real methods can run."""
    if type(queue) is collections.deque:
        match name, args:
            case "__len__" | "__iter__" | "__getitem__", _:
                return getattr(queue, name)(*map(run.world.fix, args))
            case "append" | "appendleft" | "pop" | "popleft", _ if run.buffers.mask is None:
                return getattr(queue, name)(*args)
            case "rotate" | "__setitem__", [number, *value] if run.buffers.mask is None:
                return getattr(queue, name)(run.world.fix(number), *value)
    raise Refusal(
        f"`{name}` of a {type(queue).__name__} cannot be followed here",
        "use a plain deque's `append`, `pop` and indexing, outside any branch",
    )


def _dict_method(
    run: "Interpreter", mapping: Any, name: str, args: tuple[Any, ...], kwargs: Any
) -> Any:
    world = run.world
    if args and varies(args[0]) and type(mapping.get(args[0].value)) is Tensor:
        raise Refusal("the step keeps tensors in a dict by their index", "use a list")
    match name, args:
        case "__getitem__", [key]:
            if (value := world.read(mapping, dict_key(run, key))) is not MISSING:
                return value
            if isinstance(mapping, collections.defaultdict):
                factory = world.test(mapping, _DEFAULT_FACTORY)
                if not isinstance(factory, type):
                    raise Refusal(
                        "the step reads a missing key of a defaultdict",
                        "add the key before the loop",
                    )
                return _dict_method(run, mapping, "setdefault", (key, run.call(factory)), {})
            if hasattr(mapping, "__missing__"):
                raise Refusal(
                    f"the step reads a missing key of a {type(mapping).__name__}",
                    "add the key before the loop",
                )
            raise KeyError(key)
        case "get" | "setdefault", [key, *default]:
            if (value := world.read(mapping, dict_key(run, key))) is not MISSING:
                return value
            value = default[0] if default else None
            if name == "setdefault":
                world.write(mapping, dict_key(run, key), value)
            return value
        case "__setitem__", [key, value]:
            if varies(key):
                raise Refusal("the step adds a key to a dict for each index", "append to a list")
            return world.write(mapping, dict_key(run, key), value)
        case "__contains__", [key]:
            return world.holds(mapping, dict_key(run, key))
        case "__len__", []:
            return len(_keys(run, mapping))
        case "__iter__", []:
            return iter(_keys(run, mapping))
        case "keys" | "values" | "items", []:
            return DictView(mapping, name)
        case "copy", [] if type(mapping) is dict:
            return dict(items(run, mapping))
        case "update", _:
            for key, value in [*(items(run, args[0]) if args else []), *kwargs.items()]:
                world.write(mapping, key, value)
            return None
        case "pop", [key, *default] if not world.is_outside(mapping) and run.buffers.mask is None:
            return mapping.pop(dict_key(run, key), *default)
    raise Refusal(f"the step changes a dict with `{name}`", "assign to its keys instead")


def unknown_call(name: str) -> Refusal:
    owner = name.partition(".")[0]
    if owner in ("print", "Logger", "tqdm", "SummaryWriter", "TextIOWrapper"):
        advice = "append the values to a list, and log them after the loop"
    elif owner in ("Random", "RandomState", "Generator"):
        advice = "draw the numbers with `torch.rand`, or into a list before the loop"
    else:
        advice = "move that call out of the loop"
    return Refusal(f"the step calls `{name}`, which may have side effects", advice)


def call_method(
    run: "Interpreter", holder: Any, name: str, args: tuple[Any, ...], kwargs: Any
) -> Any:
    if isinstance(holder, dict):
        return _dict_method(run, holder, name, args, kwargs)
    if isinstance(holder, collections.deque) and not kwargs:
        return _deque_method(run, holder, name, args)
    if _is_container(holder) and not kwargs:
        return _sequence_method(run, holder, name, args)
    raise unknown_call(f"{type(holder).__name__}.{name}")
