"""A compiled module follows what becomes of the original's class, and wrapping never raises."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import loopfuse
from oracle import assert_same, fusing, outcome, randn

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def make_class():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(randn(4, 4, grad=False) / 4)  # not chaotic

        def cell(self, x, h):
            return torch.tanh(x + h @ self.weight)

        def forward(self, xs):
            h = xs[0]
            for x in xs:
                h = self.cell(x, h)
            return h

    return Model


def assert_alike(compiled, model):
    xs = randn(20, 3, 4)
    with fusing(20):
        assert_same(outcome(compiled, [xs]), outcome(model, [xs]))


def other_cell(self, x, h):
    return torch.sin(x - h @ self.weight)


@pytest.mark.parametrize("name", ["cell", "forward", "__call__"])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_method_replaced_on_the_class(name, is_nested):
    kind = make_class()
    model = nn.Sequential(kind()) if is_nested else kind()
    compiled = loopfuse.compile(model, strict=True)
    assert_alike(compiled, model)
    old = getattr(kind, name)
    setattr(kind, name, lambda self, *args: 2 * old(self, *args))
    assert_alike(compiled, model)


def test_a_method_replaced_on_the_base_of_a_decorated_class():
    base = make_class()
    compiled = loopfuse.compile(type("Derived", (base,), {}))()
    model = base()
    model.weight = compiled.weight
    assert_alike(compiled, model)
    base.cell = other_cell
    assert_alike(compiled, model)


def test_the_class_itself_is_replaced():
    model = make_class()()
    compiled = loopfuse.compile(model, strict=True)
    assert_alike(compiled, model)
    model.__class__ = type("Other", (type(model),), {"cell": other_cell})
    assert_alike(compiled, model)


class Halved(nn.Module):
    def forward(self, weight):
        return weight / 2


@pytest.mark.parametrize("adds", [0, 1])
@pytest.mark.parametrize("removes", [0, 1])
def test_a_parametrization_is_added_and_removed_through_either(adds, removes):
    model = make_class()()
    both = model, loopfuse.compile(model, strict=True)
    assert_alike(both[1], model)
    weight = model.weight.detach().clone()
    parametrize.register_parametrization(both[adds], "weight", Halved())
    assert torch.equal(both[1 - adds].weight, weight / 2)
    assert_alike(both[1], model)
    assert_alike(copy.deepcopy(both[1]), model)
    parametrize.remove_parametrizations(both[removes], "weight")
    assert isinstance(both[1 - removes].weight, nn.Parameter)
    assert_alike(both[1], model)


def test_a_loop_in_a_parametrized_submodule_fuses():
    model = nn.Sequential(parametrizations.weight_norm(make_class()()))
    assert_alike(loopfuse.compile(model, strict=True), model)


def test_unusual_classes_can_be_wrapped():
    class Registered(make_class()):
        def __init_subclass__(cls, name):
            raise AssertionError(name)

    class Slotted(make_class()):
        __slots__ = ("gain",)

        def cell(self, x, h):
            return self.gain * super().cell(x, h)

    slotted = Slotted()
    slotted.gain = 0.5
    for model in (Registered(), slotted):
        assert_alike(loopfuse.compile(model, strict=True), model)


def test_a_class_that_forbids_subclasses_is_left_with_a_warning():
    class Final(type):
        def __init__(cls, name, bases, namespace):
            if isinstance(bases[-1], Final):
                raise TypeError("it is final")

    model = Final("Sealed", (make_class(),), {})()
    with pytest.warns(loopfuse.FallbackWarning, match="compile a function that calls"):
        assert loopfuse.compile(model) is model
    xs = randn(20, 3, 4)
    with fusing(20):
        loopfuse.compile(lambda xs: model(xs))(xs)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.feed, self.gates = nn.Linear(4, 12), nn.Linear(4, 12)

    def forward(self, x, h, gain: float = 0.5):
        keep, add, drop = torch.sigmoid(self.feed(x) + self.gates(h)).chunk(3, 1)
        return keep * h + gain * add - drop


def gated(x, h, gain: float = 0.5):
    return torch.sigmoid(x + h) * h + gain * torch.tanh(x * h)


@pytest.mark.parametrize("kind", ["module", "function", "traced"])
def test_a_scripted_cell_that_has_run(kind):
    xs = randn(20, 3, 4)
    cell = {
        "module": lambda: torch.jit.script(Gated().double()),
        "function": lambda: torch.jit.script(gated),
        "traced": lambda: torch.jit.trace(Gated().double(), (xs[0], xs[1])),
    }[kind]()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = cell

        def forward(self, xs):
            h = xs[0]
            for x in xs:
                h = self.cell(x, h=h)
            return h

    model = Model()
    for _ in range(3):
        outcome(model, [xs])
    assert_alike(loopfuse.compile(model, strict=True), model)


def test_a_scripted_module_can_be_wrapped(tmp_path):
    scripted, x = torch.jit.script(Gated()), torch.randn(3, 4)
    compiled = loopfuse.compile(scripted, strict=True)
    assert torch.equal(compiled(x, x), scripted(x, x))
    assert compiled.state_dict().keys() == scripted.state_dict().keys()
    torch.jit.save(compiled, tmp_path / "cell.pt")
    assert torch.equal(copy.deepcopy(compiled)(x, x), torch.jit.load(tmp_path / "cell.pt")(x, x))


def test_an_inherited_method_is_overridden_later():
    class Derived(make_class()):
        pass

    model = Derived()
    compiled = loopfuse.compile(model)
    assert_alike(compiled, model)
    Derived.cell = other_cell
    assert_alike(compiled, model)


def test_a_method_set_on_the_compiled_class_outlasts_another_compile():
    kind, xs = make_class(), randn(20, 3, 4)
    compiled = loopfuse.compile(kind())
    type(compiled).cell = other_cell
    expected = compiled(xs)
    loopfuse.compile(kind())
    assert_same(compiled(xs), expected)


def test_a_lazy_module_changes_its_class_in_its_first_call():
    lazy, x = nn.LazyLinear(3), torch.randn(2, 5)
    assert_same(loopfuse.compile(lazy)(x), lazy(x))


def test_a_slice_of_a_compiled_sequential_fuses():
    model = nn.Sequential(make_class()(), nn.Tanh(), nn.ReLU())
    assert_alike(loopfuse.compile(model)[:2], model[:2])


def test_a_class_derived_from_the_compiled_one():
    model = make_class()()
    compiled = loopfuse.compile(model)
    compiled.__class__ = type("Mixed", (type("Mixin", (), {}), type(compiled)), {})
    assert_alike(compiled, model)


def test_a_forward_that_is_no_plain_method():
    class Chosen(make_class()):
        _run = make_class().forward

        def __init__(self):
            super().__init__()
            self.forward = self._run

    class Partial(make_class()):
        forward = functools.partialmethod(make_class().forward)

    for model in Chosen(), Partial():
        assert_alike(loopfuse.compile(model), model)
