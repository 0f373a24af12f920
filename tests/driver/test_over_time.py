"""State that the loop's own text does not show, and loops that only look as if they had some."""

import pytest
import torch
from torch import nn

import loopfuse
from loop_cases import cases
from loopfuse._capture.tracing.snapshot import Snapshot
from oracle import assert_same, fallbacks, fusing, randn

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def unfusable(x):
    return x.as_strided(x.shape, (0,) * x.dim()).tanh()


def state_read_by_a_helper(xs):
    history = [xs[0]]

    def step(x):
        return unfusable(x + history[-1])

    for x in xs:
        history.append(step(x))
    return history[-1]


def state_that_changes_rarely(xs):
    memory = {"slow": xs[0]}
    for t, x in enumerate(xs):
        if unfusable(x).max() < 100 and t % 30 == 29:
            memory["slow"] = unfusable(memory["slow"] + x)
    return memory["slow"]


def state_edited_through_data(xs):
    w, ys = nn.Parameter(torch.eye(3, dtype=xs.dtype)), []
    for x in xs:
        ys.append(torch.tanh(x @ w))
        w.data += 0.01 * x.T @ ys[-1]
    return w.data


def state_from_the_second_run_on(xs):
    def run(h):
        for x in xs:
            y = x if h is None else x + h
            if unfusable(y).max() < 100 and h is not None:
                h = y.tanh()
        return y

    return run(run(None))


def state_over_characters(xs):
    h = xs[0]
    for character in "a recurrence over text" * 2:
        h = torch.tanh(h + ord(character))
    return h


def state_through_a_few_modules(xs):
    h, cells = xs[0], [nn.Tanh(), nn.Softsign()]
    for choice in [0, 1, 1] * 12:
        h = cells[choice](h + 1)
    return h


def state_for_an_unknown_number_of_steps(xs):
    h, t, cells = xs[0], 0, [nn.Tanh(), nn.Softsign()]
    while t < 200:
        h = cells[t % 2](h + 1)
        t += 1
    return h


def state_in_a_dict_comprehension(xs):
    h = xs[0]
    return {t: (h := torch.tanh(h + x)) for t, x in enumerate(xs)}


def state_in_an_object_over_names(xs):
    memory = {"h": xs[0]}
    for _name, x in {f"frame {t}": x for t, x in enumerate(xs)}.items():
        memory["h"] = torch.tanh(memory["h"] + x)
    return memory["h"]


def state_edited_over_names(xs):
    h = xs[0].clone()
    for _name, x in {f"frame {t}": x for t, x in enumerate(xs)}.items():
        h.add_(x).tanh_()
    return h


def filling(xs):
    with torch.no_grad():  # which keeps it in TorchScript
        out = xs.clone()
    for t in range(1, xs.size(0)):
        out[t] = torch.tanh(out[t - 1] + xs[t])
    return out


def state_in_a_buffer_of_torchscript(xs):
    return torch.jit.script(filling)(xs)


@pytest.mark.parametrize("loop", cases(globals(), "state_"))
def test_it_is_reported(loop):
    xs = randn(100, 2, 3, grad=False)
    with fallbacks() as messages:
        assert_same(loopfuse.compile(loop)(xs), loop(xs))
    assert messages


def none_in_an_extreme(items):
    best = items[0].sum()
    for item in items:
        best = torch.maximum(best, item.sum())
    return best


def none_in_branches_that_assign_or_raise(items):
    results = {}
    for index, (name, item) in enumerate({f"p{i}": x for i, x in enumerate(items)}.items()):
        if len(item) > 0:
            mean = item.mean(0)
        else:
            raise ValueError(name)
        results[name] = mean * index
    return results


def none_in_padding(items):
    out = items[0].new_zeros(len(items), 20, 3)
    for i, item in enumerate(items):
        out[i][: len(item)] = item
    return out


def none_in_lags(items):
    x = items[-1]
    y = torch.zeros_like(x)
    for k in range(1, 10):
        y[k:] = y[k:] + x[:-k]
    return y


def none_in_functional_layers(items):
    x, weights = items[0], [items[0].new_ones(3 + i, 4 + i) for i in range(5)]
    for w in weights:
        x = torch.tanh(x @ w)
    return x


def none_in_a_data_loader(items):
    total = 0
    for batch in torch.utils.data.DataLoader(items, batch_size=1):
        total += batch.sum()
    return total


def none_in_tables_by_name(items):
    named = {f"item {i}": item.clone() for i, item in enumerate(items)}
    table, total = {"inner": {}}, torch.zeros(())
    for name, item in named.items():
        table["inner"][name] = item.exp() * len(table)
    for name in named:
        named[name] = named[name].tanh()
    for name, item in named.items():
        item.mul_(table["inner"][name])
        total = total + item.sum()
    return total


def none_in_lists_by_key(items):
    out = {"rows": []}
    for item in set(range(len(items))):
        out["rows"].append(items[item].sum())
    return out


class Endless:
    """Each read makes a new object, and leaves a trace."""

    __slots__ = ("inner",)
    reads = []

    def __getattr__(self, name):
        self.reads.append(name)
        return Endless()


def none_in_objects_without_end(items):
    endless, ring = Endless(), []
    ring += [ring, ring]
    Endless.reads.clear()
    for _ in set(range(10)):
        ring = ring[0] if endless is not None else endless.inner
    return Endless.reads[:]


@pytest.mark.parametrize("loop", cases(globals(), "none_"))
def test_it_is_not_reported(loop):
    items = [randn(length, 3, grad=False) for length in range(3, 15)]
    assert_same(loopfuse.compile(loop, strict=True)(items), loop(items))


def test_a_break_counts_only_the_steps_that_ran():
    def loop(h):
        for t in range(100_000):
            h = h * 0.5
            if unfusable(h).max() < 2**-20:
                break

    before = loopfuse.stats().eager_steps
    with pytest.warns(loopfuse.FallbackWarning, match="as_strided"):
        loopfuse.compile(loop)(torch.ones(3))
    assert loopfuse.stats().eager_steps - before == 21


def test_many_layers_only_warn_when_strict():
    def deep(x, layers):
        for layer in layers:
            x = layer(x)
        return x

    with pytest.warns(loopfuse.FallbackWarning, match="picks a different object"):
        loopfuse.compile(deep, strict=True)(randn(3), [nn.Tanh(), nn.ELU()] * 50)


def test_writing_through_locals_is_left_to_python():
    def model(x):
        locals().update(gain=2)
        return locals().get("gain", 0) * x

    x = randn(3)
    assert_same(loopfuse.compile(model)(x), model(x))


def test_the_probe_copies_only_so_much():
    rows = [[0.0] * 500 for _ in range(5000)]
    near = torch.zeros(1)
    snapshot = Snapshot([rows, [[near]]])
    assert snapshot.tensors == [near]
    rows[-1].append(near)
    assert not list(snapshot.changes())


def resetting(xs, resets):
    h = xs[0]
    for x, reset in zip(xs, resets, strict=True):
        if reset.any():
            h = unfusable(h)
        h = torch.tanh(h + x)
    return h


@pytest.mark.parametrize("steps", [[9], [1, 2, 4, 5, 7, 8, 9]])
def test_a_wrong_guess_that_ends_no_loop_does_not_hold_back_the_next_run(steps):
    compiled, xs, resets = loopfuse.compile(resetting), randn(11, 40, 3), torch.zeros(11)
    resets[steps] = 1
    with fallbacks():
        compiled(xs, resets)
    with fusing(11):
        assert_same(compiled(xs, 0 * resets), resetting(xs, 0 * resets))


def test_a_loop_that_ends_early_is_counted_and_explained():
    def settle(h):
        for _ in range(100):
            h = torch.tanh(0.1 * h.sin() + 0.1 * h.cos() * h)
            if h.abs().max() < 1e-5:
                break
        return h

    compiled, h = loopfuse.compile(settle), torch.ones(3)
    compiled(h)
    before = loopfuse.stats()
    compiled(h)
    assert loopfuse.stats().eager_steps > before.eager_steps
    assert loopfuse.explain(compiled, h).loops
