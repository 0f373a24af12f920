"""Lists, tuples and dicts: indexing, iteration and their methods."""

import collections
import operator
from types import FunctionType, SimpleNamespace
from typing import Any

from torch import Tensor

from loopfuse._capture.interpreter import indexing, numpy_calls, sets, slicing
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import (
    elements_of,
    items_of,
    iterate,
    key_of,
    keys_of,
    plain,
    printable,
    slice_parts,
)
from loopfuse._capture.interpreter.members import own_method, special_method
from loopfuse._capture.interpreter.values import DictView, require_number
from loopfuse._capture.tracing import picks
from loopfuse._capture.tracing.buffers import LONGEST_LAG, Buffer
from loopfuse._capture.tracing.compounds import native_base
from loopfuse._capture.tracing.function_filter import advice_on_unrecorded
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.recalls import ListPart, is_inside
from loopfuse._capture.tracing.world import LONGEST_QUEUE
from loopfuse._errors import Refusal
from loopfuse._plan.places import CONTAINERS, MISSING, Attribute, get_place, is_constant
from loopfuse._plan.recording import tensors_in
from loopfuse._plan.scalars import Scalar, gathered, is_array, is_integer, is_late, value_of, varies


def _is_container(value: Any) -> bool:
    return isinstance(value, CONTAINERS) and not is_constant(value)


def _position(interpreter: Interpreter, sequence: Any, key: Any) -> int:
    position = operator.index(interpreter.world.fix_key(key))
    if interpreter.buffers.growing(sequence) is not None and 0 <= position < len(sequence):
        return position
    positions = range(interpreter.world.test(sequence, len))
    if not -len(positions) <= position < len(positions):
        raise interpreter.foresee(IndexError(position))
    return positions[position]


def get_item(interpreter: Interpreter, holder: Any, key: Any, node: Any = None) -> Any:
    if isinstance(holder, Tensor):
        return indexing.get_item(interpreter, holder, key, node)
    key = interpreter.mirrors.of(key) or key if isinstance(key, Tensor) else key
    if is_array(value_of(holder)):
        return numpy_calls.compute(interpreter, operator.getitem, (holder, key))
    if isinstance(holder, range) and varies(key):
        return interpreter.world.compute(operator.getitem, holder, key)
    if is_constant(holder):
        return holder[
            interpreter.world.fix_key(key) if isinstance(key, Scalar) else plain(interpreter, key)
        ]
    item = interpreter.call(_method(interpreter, holder, "__getitem__"), key)
    axes = interpreter.world.axes
    return axes.as_shape(item) if id(holder) in axes.shapes and type(item) is tuple else item


def set_item(interpreter: Interpreter, holder: Any, key: Any, value: Any, node: Any = None) -> None:
    if isinstance(holder, Tensor):
        indexing.set_item(interpreter, holder, key, value, node)
    elif is_array(holder):
        numpy_calls.set_item(interpreter, holder, key, value)
    else:
        interpreter.call(_method(interpreter, holder, "__setitem__"), key, value)


def delete_item(interpreter: Interpreter, holder: Any, key: Any) -> None:
    if (method := own_method(interpreter, holder, "__delitem__")) is not MISSING:
        interpreter.call(method, key)
        return
    if not isinstance(holder, list | dict) or isinstance(key, slice):
        raise Refusal(
            f"the step deletes part of a {type(holder).__name__}",
            "assign None to that place instead",
        )
    call_method(interpreter, holder, "pop", (key,), {})


def contains(interpreter: Interpreter, holder: Any, item: Any) -> Any:
    if isinstance(holder, DictView):
        holder = list(iterate(interpreter, holder))
    if is_constant(holder) or (isinstance(holder, list | tuple | set) and varies(item)):
        return interpreter.world.compute(
            operator.contains,
            plain(interpreter, holder),
            require_number(item) if varies(item) else plain(interpreter, item),
        )
    return interpreter.call(_method(interpreter, holder, "__contains__"), item)


def length(interpreter: Interpreter, holder: Any) -> Any:
    if isinstance(holder, DictView):
        return len(keys_of(interpreter, holder.mapping))
    if isinstance(holder, Tensor):
        interpreter.world.measured.add(id(holder))
        return interpreter.world.axes.real(holder.__len__())  # `len` would fix a free size
    if is_constant(holder):
        return len(holder)
    if is_array(holder):
        return interpreter.world.test(holder, len)
    return interpreter.call(_method(interpreter, holder, "__len__"))


def _method(interpreter: Interpreter, holder: Any, name: str) -> Any:
    if (method := special_method(interpreter, holder, name)) is MISSING:
        raise TypeError(f"{type(holder).__name__} has no {name}")
    return method


def _element(interpreter: Interpreter, sequence: Any, position: Any) -> Any:
    world, growing = interpreter.world, interpreter.buffers.growing(sequence)
    if growing is not None and world.outside[id(sequence)].path in world.hints.recalled:
        return interpreter.recalls.element(growing, position)
    if (ring := interpreter.recalls.of_buffer(sequence)) is not None:
        return ring.element(position)
    return interpreter.buffers.list_element(sequence, position)


def _set_element(interpreter: Interpreter, sequence: Any, position: Any, value: Any) -> None:
    interpreter.buffers.set_list_element(sequence, position, value)
    if (ring := interpreter.recalls.of_buffer(sequence)) is not None:
        ring.note_write()


def _comparable(interpreter: Interpreter, value: Any) -> Any:
    """In a form for which `==` runs none of the user's code, and no operation on tensors."""
    key = key_of(interpreter, value)
    if tensors_in(key):
        raise Refusal("the step looks for a tensor in a list", "compare with `is`, or with `==`")
    return key


def _require_built_in(sequence: Any, *names: str) -> None:
    """A guard or a launch calls these methods, and must not run a subclass's code again."""
    if any(isinstance(getattr(type(sequence), name, None), FunctionType) for name in names):
        raise Refusal(
            f"{type(sequence).__name__} overrides how a list is indexed or measured",
            "use a plain list in the loop",
            only_warns=True,
        )


def _sequence_method(
    interpreter: Interpreter, sequence: Any, name: str, args: tuple[Any, ...]
) -> Any:
    world, buffers = interpreter.world, interpreter.buffers
    grows = name in ("append", "insert") and world.is_outside(sequence)
    _require_built_in(sequence, "__len__")
    if grows or any(map(varies, args[:1])):
        _require_built_in(sequence, "__getitem__", "__setitem__", "__iter__")
    match name, args:
        case "__getitem__", [slice() as part]:
            growing, (start, stop, step) = buffers.growing(sequence), slice_parts(interpreter, part)
            if growing is not None and step is None:
                back = 0 if stop is not None or varies(start) else -world.fix(start or 0)
                if 0 < back <= min(LONGEST_LAG, value_of(growing.length)):
                    return [_element(interpreter, sequence, i) for i in range(-back, 0)]
                return ListPart(sequence, start, stop, growing.length)
            kind = list if isinstance(sequence, list) else tuple
            return kind(
                world.read(sequence, i)
                for i in keys_of(interpreter, sequence)[plain(interpreter, part)]
            )
        case "__getitem__", [key]:
            if buffers.moves(sequence, key):
                return _element(interpreter, sequence, key)
            return world.read(sequence, _position(interpreter, sequence, key))
        case "__setitem__", [key, value] if not isinstance(key, slice):
            if buffers.moves(sequence, key):
                return _set_element(interpreter, sequence, key, value)
            return world.write(sequence, _position(interpreter, sequence, key), value)
        case "__len__", []:
            growing = buffers.growing(sequence)
            world.measured.add(id(sequence))
            return world.test(sequence, len) if growing is None else growing.length
        case "__iter__", []:
            return elements_of(interpreter, sequence)
        case "append", [value] if world.is_outside(sequence):
            return buffers.append(sequence, value)
        case "insert", [0, value] if world.is_outside(sequence) and not buffers.is_touched(
            sequence
        ):
            return buffers.append(sequence, value, in_front=True)
        case "extend", [values]:
            for value in list(iterate(interpreter, values)):
                _sequence_method(interpreter, sequence, "append", (value,))
            return None
        case "copy", []:
            return world.made(list(elements_of(interpreter, sequence)))
        case "__contains__" | "index" | "count", [item, *bounds]:
            keys = _comparable(interpreter, tuple(elements_of(interpreter, sequence)))
            item = item if isinstance(item, Tensor) else _comparable(interpreter, item)
            return getattr(keys, name)(item, *plain(interpreter, bounds))
        case "remove", [item] if world.may_edit(sequence):
            list.pop(sequence, _sequence_method(interpreter, sequence, "index", (item,)))
            return None
        case "__setitem__", [slice() as part, values] if world.may_edit(sequence):
            new = list(iterate(interpreter, values))
            return list.__setitem__(sequence, plain(interpreter, part), new)
        case "append" | "insert" | "pop" | "reverse" | "clear", _:
            if world.may_edit(sequence):
                position = [world.fix(args[0])] if name in ("insert", "pop") and args else args[:1]
                return getattr(list, name)(sequence, *position, *args[1:])
            if name in ("insert", "pop") and buffers.mask is None and type(sequence) is list:
                world.hints.queues.add(world.outside[id(sequence)].path)
                raise RecordAgain
    raise Refusal(f"the step changes a list with `{name}`", "append to it, and index from its end")


def _long_queue_method(
    interpreter: Interpreter, queue: Buffer, name: str, args: tuple[Any, ...], is_used: bool
) -> Any:
    """In terms of the list that it is followed as; see tracing/buffers.py."""
    world, buffers, items = interpreter.world, interpreter.buffers, queue.base
    is_list = isinstance(items, list)
    match name, args:
        case "append" | "extend", _:
            return _sequence_method(interpreter, items, name, args)
        case "appendleft", [value]:
            return buffers.append(items, value, in_front=True)
        case "__len__", []:
            world.measured.add(id(items))
            front = buffers.front_of(queue)
            return (
                queue.length if front is None else world.compute(operator.sub, queue.length, front)
            )
        case "__getitem__", [slice() as part] if is_list and part.step is None:
            return part_of(interpreter, queue, *slice_parts(interpreter, part)[:2])
        case "__getitem__", [key] if is_integer(value_of(key)):
            return _element(interpreter, items, _position_in_queue(interpreter, queue, key))
        case "pop" | "popleft", _ if buffers.mask is None:
            if name == "popleft" or (is_list and [*map(world.fix, args)] == [0]):
                position = _position_in_queue(interpreter, queue, 0)
                # Reading it would have the kernel keep all the elements.
                first = _element(interpreter, items, position) if is_used else None
                buffers.drop_first(queue)
                return first
    raise Refusal(
        f"the step uses `{name}` of a queue that changes its length, or has over {LONGEST_QUEUE} "
        "elements",
        "add at its end and take from its front, outside any branch, and index or stack it",
    )


def _position_in_queue(interpreter: Interpreter, queue: Buffer, key: Any) -> Any:
    world = interpreter.world
    if not world.assume(world.compute(is_inside, key, length(interpreter, queue.base))):
        raise IndexError(value_of(key))
    if world.assume(world.compute(operator.lt, key, 0)):
        return key
    front = interpreter.buffers.front_of(queue)
    still = world.compute(operator.mul, world.step_number(), 0)  # each position must be per step
    return world.compute(operator.add, still if front is None else front, key)


def part_of(interpreter: Interpreter, queue: Buffer, start: Any = None, stop: Any = None) -> Any:
    """`queue[start:stop]`, for a list or a queue that grows."""
    world, front = interpreter.world, interpreter.buffers.front_of(queue)
    if front is None:
        return ListPart(queue.base, start, stop, queue.length)
    size = length(interpreter, queue.base)
    first, count = slicing.bounds_of(interpreter, slice(start, stop), size)
    start = world.compute(operator.add, front, first)
    return ListPart(queue.base, start, world.compute(operator.add, start, count), queue.length)


def long_queue(interpreter: Interpreter, value: Any) -> Buffer | None:
    is_long = id(value) in interpreter.world.long_queues
    return interpreter.buffers.growing(value) if is_long else None


def copy_of(interpreter: Interpreter, kind: type, values: Any = ()) -> Any:
    """`list(values)` or `tuple(values)`."""
    if (queue := long_queue(interpreter, values)) is not None:
        return part_of(interpreter, queue)
    copy = kind(iterate(interpreter, values))
    return interpreter.world.made(copy) if kind is list else copy


def _deque_method(interpreter: Interpreter, queue: Any, name: str, args: tuple[Any, ...]) -> Any:
    """The step works on its own copy of a deque, so the real methods can run."""
    if type(queue) is collections.deque:
        match name, args:
            case "__len__" | "__iter__" | "__getitem__", _:
                return getattr(queue, name)(*map(interpreter.world.fix, args))
            case "append" | "appendleft" | "pop" | "popleft", _ if interpreter.buffers.mask is None:
                return getattr(queue, name)(*args)
            case "rotate" | "__setitem__", [number, *value] if interpreter.buffers.mask is None:
                return getattr(queue, name)(interpreter.world.fix(number), *value)
    raise Refusal(
        f"`{name}` of a {type(queue).__name__} cannot be followed here",
        "use a plain deque's `append`, `pop` and indexing, outside any branch",
    )


def _moving_key(interpreter: Interpreter, key: Any) -> Scalar | None:
    """The key as one scalar, if it is another at each step."""
    if type(key) is not tuple or interpreter.world.is_outside(key):
        return key if varies(key) else None
    moving = [_moving_key(interpreter, part) for part in key]
    if not any(moving):
        return None
    pairs = zip(moving, key, strict=True)
    return gathered(tuple, [scalar or printable(interpreter, part) for scalar, part in pairs])


def _by_moving_key(
    interpreter: Interpreter, mapping: Any, name: str, key: Scalar, args: tuple[Any, ...]
) -> Any:
    """MISSING if it cannot be followed."""
    world, buffers = interpreter.world, interpreter.buffers
    if not world.is_outside(mapping) or is_late(key):
        return MISSING
    is_plain = type(mapping) in (dict, collections.OrderedDict, collections.defaultdict)
    if name == "__setitem__" and is_plain:
        buffers.set_keyed_element(mapping, key, *args)
        return None
    if name not in ("__getitem__", "get"):
        return MISSING
    if is_plain and (value := buffers.keyed_element(mapping, key)) is not MISSING:
        return value
    can_pick = picks.can_pick(world, mapping, key) and get_place(mapping, key.value) is not MISSING
    return picks.pick(world, mapping, key, get_place) if can_pick else MISSING


def _dict_base(mapping: Any) -> Any:
    """The class whose methods edit it, and run no code of a subclass."""
    if not isinstance(mapping, collections.OrderedDict):
        return dict
    kind: Any = type(mapping)
    if kind.__getitem__ is not dict.__getitem__ or isinstance(kind.__delitem__, FunctionType):
        raise Refusal(f"the step takes from a {kind.__name__}", "use a plain dict")
    return collections.OrderedDict


def _store(interpreter: Interpreter, mapping: Any, key: Any, value: Any) -> None:
    """Of the built-in dicts, only an OrderedDict has its methods ask a subclass."""
    if isinstance(mapping, collections.OrderedDict):
        set_item(interpreter, mapping, interpreter.world.shown(key), value)
    else:
        interpreter.world.write(mapping, key, value)


def initialise(interpreter: Interpreter, holder: Any, args: tuple[Any, ...], kwargs: Any) -> None:
    """What the `__init__` of a built-in class does."""
    if isinstance(holder, collections.defaultdict) and args:
        interpreter.world.write(holder, Attribute("default_factory"), args[0])
        args = args[1:]
    if isinstance(holder, SimpleNamespace):
        holder = interpreter.world.read(holder, Attribute("__dict__"))
    if isinstance(holder, dict):
        _dict_method(interpreter, holder, "update", args, kwargs)
    elif isinstance(holder, list):
        list.__init__(holder, *([*iterate(interpreter, values)] for values in args))
    elif args or kwargs:
        if native_base(type(holder)) not in (object, tuple):
            raise unknown_call(f"{type(holder).__name__}.__init__")
        object.__init__(holder, *args, **kwargs)  # which raises, unless `__new__` has taken them


def _dict_method(
    interpreter: Interpreter, mapping: Any, name: str, args: tuple[Any, ...], kwargs: Any
) -> Any:
    world = interpreter.world
    if args and name != "update" and (moving := _moving_key(interpreter, args[0])) is not None:
        interpreter.recorder.only_warns |= not is_integer(moving.value)
        if (value := _by_moving_key(interpreter, mapping, name, moving, args[1:])) is not MISSING:
            return value
        if name == "__setitem__" or type(get_place(mapping, moving.value)) is Tensor:
            raise Refusal(
                "the step keeps tensors in a dict by a key that changes, and cannot be followed",
                "use a list, or a plain dict that the step only indexes",
            )
    match name, args:
        case "__getitem__", [key]:
            if (value := world.read(mapping, key_of(interpreter, key))) is not MISSING:
                return value
            if (missing := own_method(interpreter, mapping, "__missing__")) is not MISSING:
                return interpreter.call(missing, key)
            if isinstance(mapping, collections.defaultdict):
                factory = world.read(mapping, Attribute("default_factory"))
                if factory is not None:
                    value = interpreter.call(factory)
                    set_item(interpreter, mapping, key, value)
                    return value
            raise KeyError(key)
        case "get" | "setdefault", [key, *default]:
            if (value := world.read(mapping, key_of(interpreter, key))) is not MISSING:
                return value
            value = default[0] if default else None
            if name == "setdefault":
                _store(interpreter, mapping, key_of(interpreter, key), value)
            return value
        case "__setitem__", [key, value]:
            return world.write(mapping, key_of(interpreter, key), value)
        case "__contains__", [key]:
            return world.holds(mapping, key_of(interpreter, key))
        case "__len__", []:
            return len(keys_of(interpreter, mapping))
        case "__iter__", []:
            return map(world.shown, keys_of(interpreter, mapping))
        case "keys" | "values" | "items", []:
            return DictView(mapping, name)
        case "copy", [] if type(mapping) is collections.OrderedDict:
            return world.made(collections.OrderedDict(items_of(interpreter, mapping)))
        case "copy", [] if not isinstance(
            mapping, collections.OrderedDict | collections.defaultdict
        ):
            return world.made(dict(items_of(interpreter, mapping)))
        case "update", _:
            for key, value in [*(items_of(interpreter, args[0]) if args else []), *kwargs.items()]:
                _store(interpreter, mapping, key, value)
            return None
        case "pop" | "__delitem__" | "move_to_end", [key, *rest] if world.may_edit(mapping):
            rest = plain(interpreter, rest) if name == "move_to_end" else rest
            method = getattr(_dict_base(mapping), name)
            return method(mapping, key_of(interpreter, key), *rest, **plain(interpreter, kwargs))
        case "clear", [] if world.may_edit(mapping):
            return _dict_base(mapping).clear(mapping)
        case "popitem", [] if world.may_edit(mapping) and not kwargs:
            key, value = _dict_base(mapping).popitem(mapping)
            return world.shown(key), value
    raise Refusal(f"the step changes a dict with `{name}`", "assign to its keys instead")


def unknown_call(name: str) -> Refusal:
    owner = name.partition(".")[0]
    if owner in ("Logger", "tqdm", "SummaryWriter", "TextIOWrapper"):
        advice = "append the values to a list, and log them after the loop"
    elif owner.endswith("Random"):
        advice = "draw the numbers with `torch.rand`, or into a list before the loop"
    elif owner in ("grad", "backward"):
        advice = advice_on_unrecorded(owner)
    else:
        advice = "move that call out of the loop"
    return Refusal(f"the step calls `{name}`, which may have side effects", advice)


def call_method(
    interpreter: Interpreter,
    holder: Any,
    name: str,
    args: tuple[Any, ...],
    kwargs: Any,
    is_used: bool = True,
) -> Any:
    if isinstance(holder, dict):
        return _dict_method(interpreter, holder, name, args, kwargs)
    if type(holder) is set and not kwargs:
        return sets.call_method(interpreter, holder, name, args)
    if (queue := long_queue(interpreter, holder)) is not None and not kwargs:
        return _long_queue_method(interpreter, queue, name, args, is_used)
    if isinstance(holder, collections.deque) and not kwargs:
        return _deque_method(interpreter, holder, name, args)
    if _is_container(holder) and not kwargs:
        return _sequence_method(interpreter, holder, name, args)
    raise unknown_call(f"{type(holder).__name__}.{name}")
