"""Loops in code that Python or a library calls, and the user's source does not."""

import asyncio
import dataclasses
import functools
import heapq
import itertools
import sys
import threading
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import loopfuse
from loop_cases import cases
from loopfuse._driver.implicit_calls import PLAIN_RUNS
from oracle import assert_fuses, assert_same, fallbacks, fusing, randn

needs_tracing = pytest.mark.skipif(sys.gettrace() is not None, reason="another tool is tracing")


def plain(x, h):
    return torch.tanh(0.5 * h + x)


def by_strides(x, h):
    return (h + x).as_strided(x.shape, (0, 1)).tanh()


def unroll(cell, xs):
    h = xs[0]
    for x in xs:
        h = cell(x, h)
    return h


class Filter:
    def __init__(self, cell, xs=None):
        self.cell, self.xs = cell, xs

    @property
    def last(self):
        return unroll(self.cell, self.xs)

    @functools.cached_property
    def cached(self):
        return unroll(self.cell, self.xs)

    def __matmul__(self, xs):
        return unroll(self.cell, xs)

    def __rmul__(self, xs):
        return unroll(self.cell, xs)

    def __getitem__(self, part):
        return unroll(self.cell, self.xs[part])

    def __neg__(self):
        return -unroll(self.cell, self.xs)


class Trajectory:
    def __init__(self, cell, xs):
        self.last = xs[0]
        for x in xs:
            self.last = cell(x, self.last)


class Solved(nn.Module):
    def __init__(self, cell, xs):
        super().__init__()
        self.last = unroll(cell, xs)


def reaches_a_property(cell, xs):
    return Filter(cell, xs).last


def reaches_a_cached_property(cell, xs):
    holder = Filter(cell, xs)
    return holder.cached, holder.cached is holder.cached


def reaches_a_constructor(cell, xs):
    return Trajectory(cell, xs).last


def reaches_the_constructor_of_a_module(cell, xs):
    return Solved(cell, xs=xs).last


def reaches_an_operator(cell, xs):
    return Filter(cell) @ xs


def reaches_a_reflected_operator(cell, xs):
    return xs * Filter(cell)


def reaches_an_index(cell, xs):
    return Filter(cell, xs)[1:]


def reaches_a_hook(cell, xs):
    layer = nn.Tanh()
    layer.register_forward_hook(lambda _, inputs, output: unroll(cell, output))
    return layer(xs)


def reaches_a_pre_hook(cell, xs):
    layer = nn.Tanh()
    layer.register_forward_pre_hook(lambda _, inputs: unroll(cell, *inputs))
    return nn.Sequential(layer)(xs)


def reaches_through_map(cell, xs):
    return [*map(functools.partial(unroll, cell), [xs, -xs])]


def reaches_through_starmap(cell, xs):
    return list(itertools.starmap(unroll, [(cell, xs)]))


def reaches_through_sorted(cell, xs):
    return sorted([xs, -xs], key=lambda xs: unroll(cell, xs).sum().item())


def reaches_through_tree_map(cell, xs):
    return pytree.tree_map(lambda xs: unroll(cell, xs), {"a": xs})


def reaches_a_coroutine(cell, xs):
    async def solve():
        await asyncio.sleep(0)
        h = xs[0]
        for x in xs:
            h = cell(x, h)
        return [await asyncio.sleep(0, h * k) for k in range(2)]

    return asyncio.run(solve())


def reaches_a_thread(cell, xs):
    results = []
    thread = threading.Thread(target=lambda: results.append(unroll(cell, xs)))
    thread.start()
    thread.join()
    return results, "run" in vars(thread)


def reaches_a_subclass_of_thread(cell, xs):
    class Worker(threading.Thread):
        def run(self):
            self.result = unroll(cell, xs)

    worker = Worker()
    worker.start()
    worker.join()
    return worker.result


def reaches_a_pool(cell, xs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(unroll, cell, xs).result(), list(pool.map(unroll, [cell], [xs]))


@pytest.mark.parametrize("model", cases(globals(), "reaches_"))
def test_it_fuses(model):
    assert_fuses(functools.partial(model, plain), randn(30, 2, 3))


@pytest.mark.parametrize("model", cases(globals(), "reaches_"))
def test_it_is_reported_otherwise_and_strict_only_warns(model):
    xs, before = randn(30, 2, 3), loopfuse.stats().eager_steps
    with fallbacks() as messages:
        assert_same(loopfuse.compile(model, strict=True)(by_strides, xs), model(by_strides, xs))
    (message,) = messages
    assert "as_strided" in message
    assert loopfuse.stats().eager_steps - before >= 29
    (report,) = loopfuse.explain(model, by_strides, xs).loops
    assert report.reason in message


def test_a_hook_on_the_compiled_module_itself():
    class Model(nn.Module):
        def forward(self, xs):
            return 2 * xs

    model = Model()
    model.register_forward_hook(lambda _, inputs, output: unroll(plain, output))
    assert_fuses(model, randn(30, 2, 3))


def test_an_operation_that_has_only_met_tensors_is_looked_at_again_for_another_model():
    def product(a, b):
        return a @ b

    xs, compiled = randn(30, 2, 3), loopfuse.compile(product)
    with fallbacks():
        for _ in range(2 * PLAIN_RUNS):
            compiled(xs, xs.mT)
    with fusing(30):
        loopfuse.compile(product)(Filter(plain), xs)


class Base:
    def __add__(self, other):
        return "add" if isinstance(other, Base) else NotImplemented

    def __radd__(self, other):
        return NotImplemented if other is None else "radd"

    @property
    def broken(self):
        return self.missing


class Derived(Base):
    def __radd__(self, other):
        return "derived"


class Lenient(Base):
    def __getattr__(self, name):
        if name == "missing":
            raise AttributeError(name)
        return name


class Replaced:
    def __new__(cls, value):
        return value if value else super().__new__(cls)

    def __init__(self, value):
        return str(value)  # noqa: PLE0101


def matches(value):
    match value:
        case torch.float32 | 1 + 2j | nn.Linear():
            return True


@pytest.mark.parametrize(
    "expression",
    [
        lambda: Base() + Base(),
        lambda: Base() + Derived(),
        lambda: Base() + Lenient(),
        lambda: Base() + 1,
        lambda: Base() + [1],
        lambda: 1 + Base(),
        lambda: [1] + Base(),
        lambda: None + Base(),
        lambda: torch.ones(1) + Base(),
        lambda: "%s" % Lenient().broken,  # noqa: UP031
        lambda: Base().broken,
        lambda: Replaced(3),
        lambda: Replaced(0),
        lambda: matches(torch.float32),
        lambda: list(map(lambda x: x + 1)),
    ],
)
def test_python_s_rules_hold(expression):
    def outcome(function):
        try:
            return function()
        except (TypeError, AttributeError) as error:
            return type(error)

    assert outcome(loopfuse.compile(expression)) == outcome(expression)


def test_an_operation_raises_and_warns_at_the_users_line():
    def model(x):
        return x.T @ x

    line = (__file__, model.__code__.co_firstlineno + 1)
    with warnings.catch_warnings(record=True) as caught, pytest.raises(RuntimeError) as raised:
        warnings.simplefilter("always")
        loopfuse.compile(model)(torch.ones(2, 3, 4))
    assert all((warning.filename, warning.lineno) == line for warning in caught)
    assert tuple(traceback.extract_tb(raised.tb)[-1])[:2] == line


@dataclasses.dataclass
class Late:
    xs: torch.Tensor

    def __post_init__(self):
        self.last = self.xs[0]
        for x in self.xs:
            self.last = plain(x, self.last)


def unseen_in_an_operator(xs):
    return -Filter(plain, xs)


def unseen_in_a_dataclass(xs):
    return Late(xs).last


def unseen_behind_a_library(xs):
    return heapq.nsmallest(1, [xs], key=lambda xs: unroll(plain, xs).sum().item())


def unseen_behind_a_cache(xs):
    @functools.cache
    def solve():
        h, t = xs[0], 0
        while True:
            h, t = plain(xs[t], h), t + 1
            if t == len(xs):
                return h

    return solve()


def unseen_in_an_iterator(xs):
    class States:
        def __iter__(self):
            h = xs[0]
            for x in xs:
                h = plain(x, h)
                yield h

    return max(States(), key=torch.sum)


def unseen_in_async_for(xs):
    async def items():
        for x in xs.unbind():
            yield x

    async def solve():
        h = xs[0]
        async for x in items():
            h = plain(x, h)
        return h

    return asyncio.run(solve())


def unseen_in_a_map_of_two(xs):
    states = [xs[0]]

    def step(a, b):
        states[0] = plain(a * b, states[0])

    list(map(step, xs, xs))
    return states


def unseen_in_tail_recursion(xs):
    def rest(xs, h):
        return rest(xs[1:], plain(xs[0], h)) if len(xs) else h

    return rest(xs, xs[0])


def unseen_in_recursion(xs):
    def state(t):
        return plain(xs[t], state(t - 1)) if t >= 0 else xs[0]

    return state(len(xs) - 1)


@needs_tracing
@pytest.mark.parametrize("model", cases(globals(), "unseen_"))
def test_a_loop_that_is_not_reached_is_reported(model):
    xs, before = randn(30, 2, 3), loopfuse.stats().eager_steps
    with fallbacks() as messages:
        assert_same(loopfuse.compile(model, strict=True)(xs), model(xs))
    (message,) = messages
    assert loopfuse.stats().eager_steps - before >= 29
    (report,) = loopfuse.explain(model, xs).loops
    assert report.file == __file__
    assert report.reason in message
    assert sys.gettrace() is None


def test_the_advice_for_such_a_loop_works():
    class Mended(Filter):
        def __neg__(self):
            return -loopfuse.compile(unroll)(self.cell, self.xs)

    with fusing(30):
        loopfuse.compile(lambda xs: -Mended(plain, xs))(randn(30, 2, 3))


LAYERS = nn.ModuleList(nn.Linear(3, 3, dtype=torch.float64) for _ in range(24))


class Timeless:
    def __init__(self, xs):
        self.xs = xs

    def __neg__(self):
        x, total, parts = self.xs, 0, []
        for layer in LAYERS:
            x = layer(x)
        for row in x:
            total = total + row.sum()
            parts.append(row.max())
        count = 0
        for i in range(100):
            count = (3 * count + i) % 7
        return total, parts, count


def silent_over_layers_instances_and_numbers(xs):
    return -Timeless(xs)


def silent_in_a_map(xs):
    return list(map(lambda a, b: a * b, xs, xs))


def silent_in_recursion_over_layers(xs):
    def through(layers, x):
        return through(layers[1:], layers[0](x)) if layers else x

    return through(LAYERS, xs)


def silent_in_recursion_over_a_tree(xs):
    def total(xs):
        return xs[0] if len(xs) == 1 else total(xs[:1]) + total(xs[1:])

    return total(xs)


def silent_in_recursion_without_tensors(xs):
    def count(n):
        return n and 1 + count(n - 1)

    return count(len(xs))


@pytest.mark.parametrize("model", cases(globals(), "silent_"))
def test_what_is_not_over_time_is_not_reported(model):
    xs = randn(30, 2, 3)
    assert_same(loopfuse.compile(model, strict=True)(xs), model(xs))
    assert loopfuse.explain(model, xs).loops == []


def test_another_trace_function_stays():
    def trace(*_):
        return None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        assert loopfuse.compile(sys.gettrace)() is trace
    finally:
        sys.settrace(previous)
