"""The Python objects around a step. Every read of one becomes a guard; no write reaches one.

Objects that the step creates are its own, and are read and written directly.
"""

import contextlib
import functools
import numbers
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import (
    CellType,
    FunctionType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.tracing import sparse
from loopfuse._capture.tracing.axes import Axes
from loopfuse._capture.tracing.hints import Hints, RecordAgain
from loopfuse._capture.tracing.histories import GrowingTensors
from loopfuse._capture.tracing.reads import PLACE, STACK_THEM, Read
from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._capture.tracing.selections import Selections
from loopfuse._errors import DependsOnValues, Line, PicksObject, Refusal, StepsDiffer
from loopfuse._plan import sources
from loopfuse._plan.extents import padded
from loopfuse._plan.places import (
    CONTAINERS,
    MISSING,
    Attribute,
    get_place,
    hides_places,
    is_constant,
    set_place,
)
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import (
    Condition,
    Gather,
    PythonDraws,
    Scalar,
    is_array,
    is_late,
    kind_of,
    value_of,
    varies,
)
from loopfuse._plan.symbolic import SYMBOLS, example_of
from loopfuse._plan.transforms import is_mapped

LONGEST_QUEUE = 64  # each element is a carry, which the kernel copies at every step
LONGEST_WAIT = 32  # steps in PyTorch while a deque fills, rather than a kernel for those
MOST_PICKED_BYTES = 64 << 10  # per step: a launch stacks them, which eager need not
USED_TOO_EARLY = DependsOnValues(
    "the step needs a Python number from a tensor that changes, before a kernel could give it",
    "express the choice with torch.where, or keep the number as a tensor",
)
_KEY = "[*{parent}][{key}]"
_MAXLEN = operator.attrgetter("maxlen")


@functools.lru_cache(maxsize=1024)
def _membership(key: Any) -> Callable[[Any], Any]:
    return lambda mapping: dict.__contains__(mapping, key)


def _is_hashed_by_identity(value: Any) -> bool:
    kind: Any = type(value)
    is_plain = kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
    return is_plain or kind.__hash__ is Tensor.__hash__


def _in_path(key: Any) -> Any:
    """Equal in every recording, though each may make its own tuple."""
    if type(key) is tuple:
        return tuple(map(_in_path, key))
    return key if is_constant(key) else id(key)


def _with_example(item: Any) -> Any:
    """What changes with the step is worked out for the example. An export then looks again."""
    is_symbol = isinstance(item, SYMBOLS)
    return Scalar(example_of(item), False, example_of, (item,)) if is_symbol else item


class Write(NamedTuple):
    holder: Any
    key: Any
    value: Any


class Merge(NamedTuple):
    """A new object stands for whichever of two the sides of a branch left."""

    objects: tuple[Any, Any, Any]  # the new one, and those two
    parts: list[Any]  # that each had then


class StillFilling(Refusal):
    """A deque is not full yet. Its steps will be alike once it is."""


def _is_filling(queue: deque[Any]) -> bool:
    return queue.maxlen is not None and len(queue) < queue.maxlen


class World:
    def __init__(self, recorder: Recorder, hints: Hints) -> None:
        self.recorder, self.hints = recorder, hints
        self.reads: list[Read] = []
        self.tests: list[tuple[Read, Callable[[Any], Any], Any]] = []  # test(value) == expected
        self.identities: list[tuple[Any, Any, bool]] = []  # answers to `a is b`
        self.scalars: list[Scalar] = []
        self.extracted: list[tuple[Scalar, Line]] = []  # numbers taken out of tensors
        self.late: list[Scalar] = []  # those of them that differ from step to step
        self.late_states: dict[Read, Tensor] = {}  # late numbers that are carried, as these
        self.written_arrays: list[Read] = []  # of NumPy; see interpreter/numpy_calls.py
        self.read_arrays: set[Read] = set()
        self.draws = PythonDraws()
        self.may_pick = False  # a short loop that picks objects is one over layers
        self.picks = Scalar(None, True, tuple)  # all that a step reads through them; see picks.py
        self._picked_bytes = 0
        self.reports: list[Any] = []  # calls such as `print`; see interpreter/text.py
        self.conditions: list[Condition] = []
        self.outside: dict[int, Read] = {}  # objects by identity, and tensors by their stand-in's
        self.places: dict[tuple[int, Any], Read] = {}
        self.writes: dict[tuple[int, Any], Write] = {}
        self.journal: list[Write] = []  # what each write replaced, to take back a branch
        self.fresh: dict[int, Any] = {}  # made on this side of a branch, so the other has none
        self.merges: list[Merge] = []
        self.queues: dict[int, Any] = {}  # the copy that the step edits, by the real one
        self.long_queues: set[int] = set()  # that are followed as lists that grow
        self.could_wait = False  # for one of them to fill, and then be copied
        self.asked: set[tuple[int, Any]] = set()  # places whose existence the step tested
        self._shown_keys: dict[int, Any] = {}
        self.is_in_backward = False  # of a custom Function
        self.backward_reads: list[tuple[int, Any]] = []  # the read of each holder, and the key
        self.measured: set[int] = set()  # objects whose length, keys or shape the step looked at
        self.axes = Axes(self)
        self.growing_tensors = GrowingTensors(self.axes)
        self.shrinking: dict[int, tuple[Tensor, int, Scalar]] = {}  # a state's whole, axis and size
        selections = Selections(self.axes)
        recorder.rewriters += [self.growing_tensors.rewrite_of, selections.rewrite_of]
        recorder.draw_for_selection = selections.draw_for
        recorder.fit_noise = self.axes.fit_noise

    def add_read(self, parent: Read | None, access: str, key: Any, real: Any) -> Read:
        step = _in_path(key)
        path = (*parent.path, step) if parent else (step,)
        is_picked = isinstance(key, Scalar) or (parent is not None and parent.is_picked)
        read = Read(len(self.reads), path, access, parent, key, real, is_picked=is_picked)
        self.reads.append(read)
        return read

    def root(self, access: str, holder: Any) -> None:
        """Make `holder` known: as an argument of the guard, or with "{key}" as itself."""
        if id(holder) not in self.outside:
            read = self.add_read(None, access, holder if access == "{key}" else access, holder)
            read.seen = holder
            self.outside[id(holder)] = read

    def is_outside(self, value: Any) -> bool:
        return id(value) in self.outside

    def made(self, value: Any) -> Any:
        """Note that the step has just made this object."""
        self.fresh[id(value)] = value
        if type(value).__dictoffset__:
            own = object.__getattribute__(value, "__dict__")
            self.fresh[id(own)] = own
        return value

    def may_edit(self, value: Any) -> bool:
        """Whether an edit of it needs neither to be put off nor to be taken back."""
        is_always = self.recorder.mask is None or id(value) in self.fresh
        return is_always and not self.is_outside(value)

    def read(self, holder: Any, key: Any) -> Any:
        if isinstance(holder, type | ModuleType):
            self.root("{key}", holder)
        if not self.is_outside(holder):
            return get_place(holder, key)
        if (id(holder), key) in self.writes:
            return self.writes[id(holder), key].value
        read = self.first_read(holder, key)
        if self.is_in_backward and isinstance(read.real, int | float | str | Tensor | None):
            self.backward_reads.append((self.outside[id(holder)].index, key))
        return read.seen

    def first_read(self, holder: Any, key: Any) -> Read:
        """The place as the step found it."""
        if (id(holder), key) not in self.places:
            access = PLACE
            if isinstance(key, Attribute) and key == "__dict__" and not hides_places(holder):
                access = "{parent}.__dict__"
            elif type(holder) in CONTAINERS:
                access = (
                    "{parent}.get({key}, MISSING)"
                    if isinstance(holder, dict)
                    else "{parent}[{key}]"
                )
            read = self.add_read(self.outside[id(holder)], access, key, get_place(holder, key))
            self.places[id(holder), key] = read
            read.seen = self.present(read)
        return self.places[id(holder), key]

    def present(self, read: Read) -> Any:
        """What the step is given for a value from outside."""
        real = read.real
        if read.path in self.hints.shared:
            first = next(r for r in self.reads if r.real is real and r.path in self.hints.shared)
            if first is not read:
                read.same_as = first
                return first.seen
        if isinstance(real, Tensor) and read.path in self.hints.growing_tensors:
            dim = self.hints.growing_tensors[read.path]
            return self.growing_tensors.present(real, read.index, dim, self.size_of(read, dim))
        if isinstance(real, Tensor) and read.path in self.hints.shrinking:
            return self._present_shrinking(read, *self.hints.shrinking[read.path])
        if isinstance(real, Tensor):
            self._note_picked_size(read)
            stand_in = self.recorder.add_input(self._visible_part(read))
            self.recorder.variables.add(self.recorder.index(stand_in))
            self.recorder.name(stand_in, read.label)
            self.outside[id(stand_in)] = read
            if sparse.is_sparse(real):
                with self.recorder.paused():
                    self.tests.append((read, sparse.count_entries, sparse.count_entries(real)))
            return stand_in
        if type(real) is int or isinstance(real, float):
            if read.is_picked:  # such as a layer's `eps`, which must be the same for all
                return real
            if read.path in self.hints.late_states:
                return self._present_late_state(read)
            return Scalar(real, read.path in self.hints.counters, read=read.index)
        if not is_constant(real):
            read.same_as = self.outside.get(id(real))
            read.is_picked |= read.same_as is not None and read.same_as.is_picked
            self.outside.setdefault(id(real), read)
            is_queue = type(real) is deque or read.path in self.hints.queues
            if is_queue and read.same_as is None:
                self._present_queue(read)
        return self.queues.get(id(real), real)

    def _present_late_state(self, read: Read) -> Scalar:
        """A number that one step takes from a tensor, and the next puts into one, as a token."""
        dtype = torch.int64 if type(read.real) is int else torch.float64
        first = Scalar(read.real, False, read=read.index)
        self.assume_it_fits(first)
        with self.recorder.outside_the_step():
            sample = torch.tensor(read.real, dtype=dtype)
        carry = self.axes.given(sample, Role.CARRY, sources.Number(first, dtype))
        self.recorder.name(carry, read.label)
        self.late_states[read] = carry
        self.late.append(Scalar(read.real, True, tensor=self.recorder.index(carry)))
        return self.late[-1]

    def size_of(self, read: Read, dim: int, varies: bool = True) -> Scalar:
        """The size of a tensor from outside, along an axis on which it may have any."""
        size = self.add_read(read, "{parent}.size({key})", dim, read.real.size(dim))
        size.seen = scalar = Scalar(example_of(size.real), varies, read=size.index)
        read.free_axes.update([dim] if varies else [])
        return scalar

    def step_number(self) -> Scalar:
        """Counted from the start of the launch."""
        step = Scalar(0, True)
        step.next = Scalar(1, True, operator.add, (step, 1))
        return step

    def _present_shrinking(self, read: Read, dim: int, size: int) -> Tensor:
        """The kernel carries all the rows that the state may have."""
        length = self.size_of(read, dim)
        # Between two steps at which the batch shrinks, the state only happens to be as long.
        is_apart = not self.hints.uses_whole_states
        axis = self.axes.of_interval(0, length, read.real, size, is_apart)
        with self.recorder.outside_the_step():
            sample = padded(read.real.detach(), dim, axis.whole)
        source = sources.Padded(sources.Variable(read.index), dim, axis.whole)
        whole = self.axes.given(sample, Role.CARRY, source)
        self.recorder.name(whole, read.label)
        state = self.axes.take(whole, dim, axis)
        self.recorder.freeze(state)
        self.shrinking[id(state)] = whole, dim, length
        return state

    def may_be_mapped(self, read: Read) -> bool:
        """Then Python cannot have its numbers, since they differ between the members of a vmap."""
        if not self.recorder.transforms.maps or not isinstance(read.real, Tensor):
            return self.recorder.transforms.maps
        self.tests.append((read, is_mapped, is_mapped(read.real)))
        return is_mapped(read.real)

    def _visible_part(self, read: Read) -> Any:
        """Of a tensor that grows, the step needs only the end; see planning/growing.py."""
        if read.path not in self.hints.tails:
            return read.real
        dim, length = self.hints.tails[read.path]
        with self.recorder.outside_the_step():
            return read.real.narrow(dim, -length, length)

    def _note_picked_size(self, read: Read) -> None:
        if not read.is_picked:
            return
        self._picked_bytes += read.real.numel() * read.real.element_size()
        if self._picked_bytes > MOST_PICKED_BYTES or sparse.is_sparse(read.real):
            reason = f"each step picks sparse tensors, or more than {MOST_PICKED_BYTES >> 10} KiB"
            raise PicksObject(reason, STACK_THEM)

    def _present_queue(self, read: Read) -> None:
        """The step edits a copy of a short queue. Any other is followed as a list that grows."""
        queue, path, hints = read.real, read.path, self.hints
        maxlen = self.test(queue, _MAXLEN) if type(queue) is deque else None
        is_long = max(len(queue), maxlen or 0) > LONGEST_QUEUE or path in hints.resized
        if not is_long and type(queue) is deque and self.test(queue, _is_filling):
            is_empty = not self.test(queue, bool)  # a history starts from an element
            if is_empty or hints.awaits_queues or (maxlen or 0) - len(queue) <= LONGEST_WAIT:
                raise StillFilling(f"`{read.label}` is not full", "fill it before the loop")
            is_long = self.could_wait = self.recorder.only_warns = True
        if is_long:
            self.long_queues.add(id(queue))
            hints.growing.add(path)
            return
        elements = [self.read(queue, key) for key in self.keys(queue)]
        self.queues[id(queue)] = deque(elements, maxlen) if type(queue) is deque else elements

    def close_queues(self) -> None:
        """Write what the step left in its copy of each queue to the places of the real one."""
        for identity, copy in self.queues.items():
            read = self.outside[identity]
            if len(copy) != len(read.real):
                self.hints.resized.add(read.path)
                raise RecordAgain
            for position, value in enumerate(copy):
                self.write(read.real, position, value)
            self.outside[id(copy)] = read

    def test(self, holder: Any, function: Callable[[Any], Any]) -> Any:
        """`function(holder)`, which must stay the same if the holder is from outside."""
        result = function(holder)
        if self.is_outside(holder):
            entry = self.outside[id(holder)], function, result
            if entry not in self.tests:
                self.tests.append(entry)
        return result

    def is_same(self, left: Any, right: Any) -> bool:
        """Whether two stand-ins, or two objects, are one object in eager."""
        first, second = (self.outside.get(id(side)) for side in (left, right))
        is_same = first is not None and second is not None and first.real is second.real
        self.identities.append((left, right, is_same))
        return is_same

    def pin(self, value: Any) -> None:
        """The recording holds only for this very object."""
        if self.is_outside(value):
            self.outside[id(value)].pinned = True

    def holds(self, holder: dict[Any, Any], key: Any) -> bool:
        """`key in holder`, without reading the value."""
        if (id(holder), key) in self.writes:
            return self.writes[id(holder), key].value is not MISSING
        self.asked.add((id(holder), key))
        return bool(self.test(holder, _membership(key)))

    def keys(self, holder: Any) -> list[Any]:
        """The keys of a dict, or the positions of a list or tuple."""
        self.measured.add(id(holder))
        if not isinstance(holder, dict):
            return list(range(self.test(holder, len)))
        if isinstance(type(holder).__iter__, FunctionType):
            raise Refusal(
                f"{type(holder).__name__} overrides how a dict is looked through",
                "copy it into a plain dict before the loop",
            )
        written = (key for (held, key) in self.writes if held == id(holder))
        added = [key for key in written if not isinstance(key, Attribute)]
        keys = dict.fromkeys([*self._first_keys(holder), *added])
        return [key for key in keys if not self._is_deleted(holder, key)]

    def _first_keys(self, holder: dict[Any, Any]) -> Iterable[Any]:
        if not self.is_outside(holder):
            return holder
        if all(map(is_constant, pytree.tree_leaves(list(holder)))):
            return list(self.test(holder, tuple))
        if not all(is_constant(key) or _is_hashed_by_identity(key) for key in holder):
            raise Refusal(
                "the step looks through a dict whose keys are objects",
                "make a list of its values before the loop",
            )
        self.test(holder, len)
        parent = self.outside[id(holder)]
        if any(read.parent is parent and read.access == _KEY for read in self.reads):
            return holder
        for position, key in enumerate(holder):
            read = self.add_read(parent, _KEY, position, key)
            read.path, read.pinned = (*parent.path, "keys()", position), True
            if isinstance(key, Tensor) or not is_constant(key):
                read.seen = self.present(read)
                self.as_key(read.seen)
        return holder

    def as_key(self, value: Any) -> Any:
        """The real object, if a dict may know it by its identity, or else MISSING."""
        read = self.outside.get(id(value))
        if read is None or read.is_picked or not _is_hashed_by_identity(read.real):
            return MISSING
        read.pinned = read.is_key = True
        self._shown_keys.setdefault(id(read.real), value)
        return read.real

    def shown(self, key: Any) -> Any:
        """The reverse of `as_key`."""
        if type(key) is tuple:
            return tuple(map(self.shown, key))
        return self._shown_keys.get(id(key), key)

    def _is_deleted(self, holder: Any, key: Any) -> bool:
        write = self.writes.get((id(holder), key))
        return write is not None and write.value is MISSING

    def referent(self, reference: Any) -> Any:
        """Of a weak reference from outside."""
        if (place := (id(reference), Attribute("()"))) not in self.places:
            read = self.add_read(self.outside[id(reference)], "{parent}()", "()", reference())
            self.places[place] = read
            read.seen = self.present(read)
        return self.places[place].seen

    def values_in_order(self, table: dict[Any, Any]) -> list[Any]:
        """For a dict whose keys do not matter, and which the step leaves alone."""
        if not self.is_outside(table):
            return list(table.values())
        self.measured.add(id(table))
        parent, access = self.outside[id(table)], "[*{parent}.values()][{key}]"
        reads = [self.add_read(parent, access, *pair) for pair in enumerate(table.values())]
        for read in reads:
            read.seen = self.present(read)
        return [read.seen for read in reads]

    def write(self, holder: Any, key: Any, value: Any) -> None:
        if isinstance(holder, type | ModuleType):
            raise Refusal(
                f"the step sets {key} on the class or module {holder.__name__}",
                "keep that value on an instance, or in a variable",
            )
        if self.is_outside(holder):
            previous = self.writes.get((id(holder), key))
            self.journal.append(Write(holder, key, previous))
            self.writes[id(holder), key] = Write(holder, key, value)
        else:
            if not self.may_edit(holder):
                self.journal.append(Write(holder, key, get_place(holder, key)))
            set_place(holder, key, value)

    @contextlib.contextmanager
    def overridden(self, holder: Any, key: Any, value: Any) -> Iterator[None]:
        """Have a place outside the step hold `value` for a while, and leave no write behind."""
        place, temporary = (id(holder), key), Write(holder, key, value)
        previous, self.writes[place] = self.writes.get(place), temporary
        try:
            yield
        finally:
            last = self.writes.pop(place)
            self.writes.update({} if previous is None else {place: previous})
        if last is not temporary:
            raise Refusal(f"the step assigns to `{key}` while it is replaced", "edit it in place")

    def take_back(self, mark: int) -> dict[tuple[int, Any], Write]:
        """Undo the writes since the journal had length `mark`, and return them."""
        undone: dict[tuple[int, Any], Write] = {}
        while len(self.journal) > mark:
            holder, key, previous = self.journal.pop()
            undone.setdefault((id(holder), key), Write(holder, key, self.read(holder, key)))
            if not self.is_outside(holder):
                if previous is MISSING and isinstance(holder, CellType):
                    del holder.cell_contents
                else:
                    set_place(holder, key, previous)
            elif previous is None:
                del self.writes[id(holder), key]
            else:
                self.writes[id(holder), key] = previous
        return undone

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Apply a pure function of numbers, keeping the expression if an operand has one."""
        if self.hints.is_exported and any(map(varies, operands)):
            operands = tuple(map(_with_example, operands))
        value = function(*map(value_of, operands))
        if not any(isinstance(operand, Scalar) for operand in operands) and not is_array(value):
            return value
        is_number = isinstance(value, numbers.Real) or type(value).__name__ == "bool"
        is_changing_text = isinstance(value, str) and any(map(varies, operands))
        if not (is_number or is_changing_text or is_array(value)):
            return function(*map(self.fix, operands))
        self.scalars.append(Scalar(value, any(map(varies, operands)), function, operands))
        return self.scalars[-1]

    def assume(self, item: Any, branch: Any = None) -> Any:
        """The item's value. The recording then holds only for steps where it is the same."""
        if not isinstance(item, Scalar):
            return item
        if isinstance(item.function, Gather):
            return item.function(*map(self.assume, item.operands))
        if is_array(item.value) or isinstance(item.value, list | Tensor):
            raise Refusal(
                "an array that the step makes is used where only a constant can be fused",
                "convert it with `torch.tensor`",
            )
        if item.read is not None and not item.varies:
            self.reads[item.read].pinned = True
        else:
            self.conditions.append(Condition(item, item.value, branch))
        return item.value

    def guesses(self) -> list[Condition]:
        """The conditions that only a kernel's results can confirm."""
        return [condition for condition in self.conditions if is_late(condition.scalar)]

    def assume_type(self, item: Scalar) -> type:
        """`max(0, t - 0.5)` is an int at some steps and a float at others."""
        self.assume(Scalar(kind_of(item.value), item.varies, kind_of, (item,)))
        return type(item.value)

    def assume_it_fits(self, item: Scalar) -> None:
        """Into a tensor: Python's integers do not wrap around."""
        if type(item.value) is int:
            fits = self.compute(operator.contains, range(-(2**63), 2**63), item)
            if not self.assume(fits):
                raise USED_TOO_EARLY.copy()

    def fix(self, item: Any) -> Any:
        """The value of a number that is used where only a constant will do."""
        if is_late(item) and not isinstance(item.value, bool):
            raise USED_TOO_EARLY.copy()
        if varies(item) and not isinstance(item.value, bool):
            raise StepsDiffer(
                "a number that changes with the step is used where only a constant can be fused",
                "use it in arithmetic, a comparison or an index",
            )
        return self.assume(item)

    def fix_key(self, item: Any) -> Any:
        """The value of a number that picks one of several objects."""
        if varies(item) and not is_late(item) and not isinstance(item.value, bool):
            raise PicksObject("each step picks a different object by its index", STACK_THEM)
        return self.fix(item)
