"""Objects that a step makes, carries and computes with, as research code writes them."""

import collections
import collections.abc
import contextlib
import copy
import dataclasses
import enum
import functools
import itertools
import operator
import threading
import typing
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import loopfuse
from loop_cases import cases
from oracle import assert_fuses, assert_same, fate_when_right, fusing, randn

STEPS = 30


class Fields(dict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self[name] = value


class Borrowing(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__


class OwnDict(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self


class Doubling(collections.OrderedDict):
    """Keeps each entry as an attribute too."""

    def __setitem__(self, name, value):
        super().__setitem__(name, value)
        setattr(self, name, 2 * value)


class Listed(list):
    def __init__(self, h):
        super().__init__([h])
        self.gain = 0.5

    def append(self, item):
        super().append(item * self.gain)

    @property
    def h(self):
        other = Listed(self[0])
        other.append(self[0])
        return other.pop() * self.gain


class Pair(collections.namedtuple("Pair", "h c")):
    def __new__(cls, h, c=None):
        return super().__new__(cls, h, h.cos() if c is None else c)

    def __add__(self, other):
        return Pair(self.h + other.h, self.c + other.c)

    def __rmul__(self, factor):
        return self._make(factor * part for part in self)

    def __neg__(self):
        return -1 * self


class Wrapped(collections.UserDict):
    @property
    def h(self):
        return sum(self.values()) + self.get("absent", 0)


class Table(collections.abc.MutableMapping):
    def __init__(self, **entries):
        self._entries = {}
        self.update(entries)

    def __getitem__(self, name):
        return self._entries[name]

    def __setitem__(self, name, value):
        self._entries[name] = value

    def __delitem__(self, name):
        del self._entries[name]

    def __iter__(self):
        yield from self._entries

    def __len__(self):
        return len(self._entries)

    @property
    def h(self):
        return dict(self)["h"] + dict(self.items())["h"] * {**self}["h"]


class Positive:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner):
        return getattr(instance, self.name).exp()

    def __set__(self, instance, value):
        setattr(instance, self.name, value - 1)


class Described:
    h = Positive()

    def __init__(self, h):
        self.h = h


class Cached:
    def __init__(self, h):
        self.raw = h

    @functools.cached_property
    def h(self):
        return self.raw.sin()


@pytest.mark.parametrize(
    "kind", [Fields, Borrowing, OwnDict, Doubling, Listed, Pair, Wrapped, Table, Described, Cached]
)
@pytest.mark.one_in(3)
def test_a_state_of_any_plain_class_is_carried_and_stored(kind):
    def loop(xs):
        state, states = kind(h=xs[0]), []
        for x in xs:
            state = kind(h=torch.tanh(state.h + x))
            states.append(kind(h=state.h + 1))
        assert all(type(each) is kind for each in (state, *states))
        return state.h, [each.h for each in states]

    assert_fuses(loop, randn(STEPS, 2, 3))


@pytest.mark.parametrize("kind", [Fields, Borrowing, OwnDict])
def test_an_attribute_that_is_an_entry_stays_one(kind):
    def loop(xs):
        kept, made = kind(h=xs[0]), kind(h=xs[0])
        for x in xs:
            kept.h = torch.tanh(kept["h"] + x)
            old, made = made, kind()
            made.h = old["h"].sin() + kept.h
        made.other = 1
        return dict(kept), dict(made), dict(vars(made))

    assert_fuses(loop, randn(STEPS, 2, 3))


LOCAL = threading.local()


@contextlib.contextmanager
def setting(gain):
    previous, LOCAL.gain = getattr(LOCAL, "gain", 1.0), gain
    try:
        with torch.no_grad():
            yield 2 * gain
    finally:
        LOCAL.gain = previous


class Scaling:
    def __init__(self, options):
        self.options = options

    def __enter__(self):
        self.options.gain *= 2
        return self

    def __exit__(self, *_):
        self.options.gain /= 2


class Defaults(dict):
    def __missing__(self, name):
        return len(name)


@dataclasses.dataclass
class Record:
    h: torch.Tensor
    gain: float = 0.5


KNOWN = {"a", "b"}


def step_with_operators(x, h):
    total = Pair(h) + 0.5 * -Pair(x)
    total += Pair(h, x)
    return total.h * total.c + total._asdict()["c"]


def step_with_a_generated_manager(x, h):
    with setting(0.25) as twice:
        y = LOCAL.gain * h + twice
    return y + x + h * LOCAL.gain


def step_with_a_manager(x, h):
    options = SimpleNamespace(gain=0.5)
    with Scaling(options) as scaling, torch.enable_grad():
        h = h * scaling.options.gain
    return h + options.gain * x


def step_with_a_generator_that_its_consumer_steers(x, h):
    box = [h]

    def parts():
        for count in itertools.count():
            if count == 3:
                return
            yield box[0] * count
        raise AssertionError

    for part in parts():
        box[0] = torch.tanh(part + x)
    return box[0] + next(parts())


def step_with_sets(x, h):
    terms, seen = {"a": x, "b": h, "c": x * h}, set()
    alias = seen
    for name in sorted(KNOWN & {name for name in terms}):
        seen.add(name)
    seen |= {"d"}
    return sum(terms[name] for name in terms if name in alias) / len(alias)


def step_with_defaults(x, h):
    groups = collections.defaultdict(list)
    groups["a"].append(x)
    groups["a"].append(h * Defaults()["four"])
    sums = collections.defaultdict(lambda: x)
    sums["b"] = sums["b"] + h
    return sum(groups["a"]) * ({"b": h} | dict(sums))["b"] * dict.fromkeys("ab", 0.1)["b"]


def step_with_copies(x, h):
    first = Record(h)
    second = copy.copy(first)
    second.h = x
    return first.h * vars(second)["h"] + sum(
        getattr(first, f.name) for f in dataclasses.fields(first)
    )


def step_with_keys(x, h):
    records = [Record(h, 0.5), Record(x, 0.25), Record(x * h, 0.75)]
    ordered = sorted(filter(lambda r: r.gain < 0.6, records), key=operator.attrgetter("gain"))
    best = max(records, key=lambda record: record.gain)
    return 2 * ordered[0].h + best.h + operator.itemgetter(1)(ordered).h


def step_with_trees(x, h):
    tree = pytree.tree_map(lambda a, b: a * b + a, {"p": (x, [h])}, {"p": (h, [x])})
    return sum(pytree.tree_leaves(tree))


def step_with_itertools(x, h):
    parts = itertools.chain.from_iterable(itertools.repeat((x, h), 2))
    sums = list(itertools.accumulate(itertools.islice(parts, 3)))
    pairs = itertools.zip_longest(sums, [h], fillvalue=x)
    return sum(a * b for a, b in itertools.pairwise(itertools.starmap(operator.mul, pairs)))


class Mode(enum.Enum):
    FAST = 2


class Named(typing.TypedDict):
    h: torch.Tensor


class Skip(Exception):
    pass


class Indexed:
    def __init__(self, *parts):
        self.parts = parts

    def __getitem__(self, position):
        return self.parts[position]


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)

    return wrapper


def step_with_small_classes(x, h):
    first, second = Indexed(x, Named(h=h)["h"])
    return doubled(lambda y: y * Mode(2).value)(first) + second * len("".join(c for c in "ab"))


def step_with_edits_of_its_own_containers(x, h):
    queue, gains, space = collections.deque([x], 2), [3, 1, 2], SimpleNamespace(a=x, b=h)
    queue.append(h)
    gains.remove(1)
    gains[:1] = [0.5]
    del space.a
    table = collections.OrderedDict(vars(space), c=x)
    table.move_to_end("b")
    return queue.popleft() * gains[1] + table.copy().popitem()[1] * gains[0]


def step_with_exceptions(x, h):
    try:
        raise Skip("always")
    except Skip as error:  # noqa: F841
        h = h + x
    with contextlib.suppress(IndexError, StopIteration):
        h = h * [0.5][next(iter([1]))]
    return h * next(iter(()), 0.5)


def step_with_extremes(x, h):
    return h * min(h.sum(), x.sum(), x.mean()) + max([x[0, 0], h[0, 0]]) + x


def step_with_an_extreme_that_is_nan(x, h):
    root = x[0, 0].detach().sqrt()
    return h * min(h.mean(), root) + max(root, h.sum()).isnan() + x


def step_with_an_extreme_of_unlike_kinds(x, h):
    return h * max(h.abs().sum() + 1, 1e-3) + x


@pytest.mark.parametrize("step", cases(globals(), "step_with_"))
@pytest.mark.one_in(2)
def test_a_step_fuses(step):
    def loop(xs, h):
        for x in xs:
            h = step(x, h).tanh()
        return h

    assert_fuses(loop, randn(STEPS, 2, 3), randn(2, 3))


def test_a_tie_gives_its_gradient_to_the_first():
    def loop(xs, now, end):
        for x in xs:
            now = min(now + x, end)
        return now

    xs, end = torch.ones(STEPS, dtype=torch.float64), torch.tensor(float(STEPS)).double()
    for limit in (end, end - 7):
        assert_fuses(
            loop, xs.requires_grad_(), (0 * end).requires_grad_(), limit.clone().requires_grad_()
        )


def test_each_thread_has_its_own_setting():
    local = threading.local()

    def loop(xs, gain):
        local.gain, local.h = gain, xs[0]
        for x in xs:
            local.h = torch.tanh(local.gain * local.h + x)
        return local.h

    compiled, xs = loopfuse.compile(loop, strict=True), randn(STEPS, 3)
    with fusing(2 * STEPS), ThreadPoolExecutor(1) as pool:
        first = compiled(xs, 0.5)
        second = pool.submit(compiled, xs, 2.0).result()
    assert local.h is first
    assert_same([first, second], [loop(xs, 0.5), loop(xs, 2.0)])


def test_a_set_from_outside_is_guarded():
    names = {"a"}

    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x if "b" in names else h - x * len(names))
        return h

    compiled, xs = loopfuse.compile(loop, strict=True), randn(STEPS, 3)
    for name in "cb":
        with fusing(STEPS):
            assert_same(compiled(xs), loop(xs))
        names.add(name)
    assert_same(compiled(xs), loop(xs))


def test_an_instance_that_is_counted_or_shared_is_so_as_in_eager():
    def loop(xs):
        registry = SimpleNamespace(count=0, only=None)

        class Counted(dict):
            def __new__(cls, **entries):
                registry.count += 1
                return super().__new__(cls)

        state = Counted(h=xs[0])
        for x in xs:
            state = Counted(h=torch.tanh(state["h"] + x))
        return state["h"], registry.count

    assert_fuses(loop, randn(STEPS, 3))


class Caching(dict):
    """Computes each derived value once."""

    def __missing__(self, name):
        self[name] = self["h"].sin() * len(self)
        return self[name]


def holds_a_state_that_caches(xs):
    state = {"inner": Caching(h=xs[0])}
    first = state["inner"]
    for x in xs:
        inner = state["inner"]
        h = x + 0.05 * inner["wave"] + 0.02 * inner["other"] * inner["wave"]
        state = {"inner": Caching(h=h.tanh() * len(inner))}
    return dict(first), dict(state["inner"])


def holds_old_states_that_have_cached(xs):
    state, states = Caching(h=xs[0]), []
    for x in xs:
        states.append(state)
        state = Caching(h=torch.tanh(state["wave"] + x))
    return [dict(each) for each in (*states, state)]


def holds_counters_under_tuples(xs):
    table = {("a", "b"): SimpleNamespace(count=0, h=xs[0])}
    for x in xs:
        entry = table["a", "b"]
        entry.count += 1
        entry.h = torch.tanh(entry.h + x / entry.count)
    return vars(table["a", "b"])


def holds_a_long_log_that_no_step_reads(xs):
    h, log = xs[0], [[] for _ in range(70)]
    for x in xs:
        h = torch.tanh(h + x)
        log.append(torch.empty_like(h).copy_(h))
        log.pop(0)
    return log


def holds_elements_that_were_edited_before_they_were_added(xs):
    history = [xs[0]]
    for x in xs:
        history.append((history[-1] + x).tanh().clone().mul_(0.5))
        history.append(torch.stack(history).mean(0))
    return history


@pytest.mark.parametrize("loop", cases(globals(), "holds_"))
def test_a_loop_fuses(loop):
    assert_fuses(loop, randn(STEPS, 2, 3))


class Counting:
    def __init__(self, log, limit):
        self.log, self.count, self.limit = log, 0, limit

    def __iter__(self):
        return self

    def __next__(self):
        if self.count == self.limit:
            raise StopIteration
        self.count += 1
        self.log.append(self.count)
        return self.count


def holds_iterators_with_effects(xs):
    h, log = xs[0], []
    outer = Counting([], STEPS - 1)
    for x in xs:
        h = torch.tanh(h + x * sum(Counting(log, 2)) / next(outer, 7))
    return h, log, outer.log


def holds_a_weak_reference(xs):
    state = Record(xs[0])
    reference = weakref.ref(state)
    for x in xs:
        reference().h = torch.tanh(state.h + x * reference().gain)
    return state.h


class Plastic(nn.Module):
    """Keeps a trace for each parameter and a gain for each layer, as an optimizer would."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3, dtype=torch.float64) for _ in range(2))

    def forward(self, xs):
        h, gains = xs[0], dict(zip(self.layers, (0.5, 2.0), strict=True))
        traces = {p: torch.zeros_like(p) for p in self.parameters()}
        for x in xs:
            for layer, gain in gains.items():
                h = torch.tanh(gain * layer(h) + x * (layer in [self.layers[0]]))
            for name, p in self.named_parameters():
                traces[p] = 0.5 * traces[p] + p * h.mean() * len(name)
            h = h + 0.01 * sum((p * trace).mean() for p, trace in traces.items())
        return h, list(traces.values())


def test_objects_and_parameters_are_keys():
    assert_fuses(Plastic(), randn(STEPS, 2, 3))


def test_another_key_gives_another_entry():
    def loop(xs, key, table):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h * table[key] + x)
        return h

    compiled, xs = loopfuse.compile(loop, strict=True), randn(STEPS, 3)
    table = {randn(3): 0.5, randn(3): 2.0, Skip(): 1.0, Skip(): -1.0}
    for key in table:
        with fusing(STEPS):
            assert_same(compiled(xs, key, table), loop(xs, key, table))


def refused_for_an_edit_of_an_extreme(xs):
    h, floor = xs[0, 0].detach().clone(), torch.zeros((), dtype=xs.dtype)
    for x in xs.detach():
        larger = max(h + x[0], floor)
        larger += 0.1
        h = 0.5 * larger
    return h, floor


def refused_for_a_cache_in_a_state_that_is_also_stored(xs):
    state, states = Caching(h=xs[0]), []
    for x in xs:
        state = Caching(h=torch.tanh(state["wave"] + x))
        states.append(state)
    return [dict(each) for each in states]


def refused_for_an_edit_that_shows_under_the_last_name(xs):
    total, last, h = xs[0].clone(), xs[1], xs[0]
    for x in xs:
        total += x
        h = torch.tanh(h + last)
        last = total
        total = total[...]
    return h, total


def refused_for_a_key_that_is_carried(xs):
    h = xs[0]
    table = {h: 2.0}
    for x in xs:
        h = torch.tanh(h * table.get(h, 0.5) + x)
    return h


def refused_for_an_error_at_some_steps(xs):
    h = xs[0]
    for t, x in enumerate(xs):
        try:
            if t % 2:
                h = h * {}["absent"]
            h = h + 1
        except KeyError:
            h = h - x
        h = torch.tanh(h + x)
    return h


def refused_for_a_list_that_changes_what_it_is_given(xs):
    class Doubled(list):
        def __setitem__(self, position, value):
            super().__setitem__(position, 2 * value)

    h, out = xs[0], Doubled([None] * len(xs))
    for t, x in enumerate(xs):
        out[t] = h = torch.tanh(h + x)
    return list(out)


def refused_for_a_proxy(xs):
    h, record = xs[0], Record(xs[0])
    proxy = weakref.proxy(record)
    for x in xs:
        h = torch.tanh(h * getattr(proxy, "gain", 1.0) + x)
    return h


def refused_for_a_set_that_grows(xs):
    h, seen = xs[0], set()
    for x in xs:
        h = torch.tanh(h + x * len(seen))
        seen.add("a" * len(seen))
    return h, len(seen)


def refused_for_a_generator_that_is_dropped(xs):
    h, ends = xs[0], []

    def first(x):
        try:
            yield x
        finally:
            ends.append(1)

    for x in xs:
        h = torch.tanh(h + next(first(x)))
    return h, ends


def refused_for_an_error_that_a_manager_sees(xs):
    h, options = xs[0], SimpleNamespace(gain=0.5)
    for x in xs:
        try:
            with Scaling(options):
                h = h * {}["absent"]
        except KeyError:
            h = torch.tanh(options.gain * h + x)
    return h, options.gain


def refused_for_a_generator_that_outlasts_its_step(xs):
    def twice(x):
        yield x
        yield 2 * x

    h, parts = xs[0], twice(xs[0])
    for x in xs:
        h = torch.tanh(h + next(parts))
        parts = twice(x + h)
        h = h + next(parts)
    return h, list(parts)


@pytest.mark.parametrize("loop", cases(globals(), "refused_for_"))
def test_what_cannot_be_followed_runs_in_pytorch(loop):
    assert fate_when_right(loop, randn(STEPS, 3))["warns"]
