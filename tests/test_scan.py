import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import loopfuse
from oracle import assert_fuses, assert_same, outcome, randn
from workloads import SurrogateSpike


def plain_scan(step, carry, xs, reverse=False, length=None):
    steps = range(length or len(pytree.tree_leaves(xs)[0]))
    ys = {}
    for t in reversed(steps) if reverse else steps:
        carry, ys[t] = step(carry, pytree.tree_map_only(torch.Tensor, lambda x, t=t: x[t], xs))
    trees = (ys[t] for t in steps)
    return carry, pytree.tree_map(lambda *y: None if y[0] is None else torch.stack(y), *trees)


def assert_scans(make_step, init, xs, weight, **options):
    def run(scan, **extra):
        return outcome(
            lambda i, x, w: scan(make_step(w), i, x, **options, **extra), [init, xs, weight]
        )

    before = loopfuse.stats()
    for _ in range(2):
        assert_same(run(loopfuse.scan, strict=True), run(plain_scan))
    assert loopfuse.stats().fused_steps > before.fused_steps
    assert loopfuse.stats().eager_steps == before.eager_steps


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("steps", [1, 2, 11])
def test_trees(reverse, steps):
    def make_step(w):
        def step(carry, x):
            h = torch.tanh(carry["h"] @ w + x[0]) * x[1]["gain"]
            return {"h": h, "sum": carry["sum"] + h.sum(1)}, (h, None, {"x": x[0]})

        return step

    xs = randn(steps, 3, 4), {"gain": randn(steps), "none": None}
    assert_scans(make_step, {"h": randn(3, 4), "sum": randn(3)}, xs, randn(4, 4), reverse=reverse)


def test_without_inputs_or_outputs():
    assert_scans(
        lambda w: lambda h, _: ((h @ w).sin(), None), randn(3, 4), None, randn(4, 4), length=7
    )


def test_without_a_carry():
    assert_scans(lambda w: lambda _, x: (None, x @ w), None, randn(7, 3, 4), randn(4, 4))


def test_a_step_without_source():
    scope = {"Spike": SurrogateSpike, "layer": nn.Linear(4, 4).double()}
    make_step = eval("lambda w: lambda h, x: (layer(h) @ w * 0.5 + Spike.apply(h + x), h)", scope)
    assert_scans(make_step, randn(3, 4), randn(7, 3, 4), randn(4, 4))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
@pytest.mark.parametrize("function", [SurrogateSpike, Reversed])
def test_a_stored_apply_in_a_step_without_source_keeps_its_backward(function):
    step = eval("lambda h, x: ((0.5 * h + apply(h + x)).sin(), h)", {"apply": function.apply})
    init, xs = randn(3, 4), randn(40, 3, 4)
    results = [scan(step, init, xs)[0] for scan in (loopfuse.scan, plain_scan)]
    assert_same(*(torch.autograd.grad(last.sum(), [init, xs]) for last in results))


def test_a_bound_that_changes_has_eagers_gradient_on_it():
    def run(xs):
        return torch.stack([xs[t].clamp(min=t / 2, max=3) for t in range(len(xs))])

    xs = torch.arange(8.0, dtype=torch.float64).div(2).repeat(6, 1).requires_grad_()
    assert_fuses(run, xs)


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
@pytest.mark.parametrize("term", ["x.tolist()", "(log.append(1), len(log))[1]"])
def test_a_step_without_source_that_hides_a_value_stays_right(term):
    logs, xs = ([], []), torch.arange(9.0)
    step, eager_step = (eval(f"lambda h, x: (h * 0.5 + {term}, h)", {"log": log}) for log in logs)
    actual = loopfuse.scan(step, torch.zeros(()), xs)
    assert_same(actual, plain_scan(eager_step, torch.zeros(()), xs))
    assert logs[0] == logs[1]


def test_a_backward_that_does_not_build_warns_once_and_is_right(monkeypatch):
    def step(h, x):
        return (h * x).sin().expm1(), h

    init, xs = randn(3, 43), randn(9, 3, 43)
    last, _ = loopfuse.scan(step, init, xs, strict=True)
    monkeypatch.setenv("CXX", "false")
    with pytest.warns(loopfuse.FallbackWarning, match="backward") as warned:
        gradients = [torch.autograd.grad(last.sum(), xs, retain_graph=True) for _ in range(2)]
    assert len(warned) == 1
    assert_same(gradients, [torch.autograd.grad(plain_scan(step, init, xs)[0].sum(), xs)] * 2)


def test_falls_back_with_a_warning():
    def step(h, x):
        return (h + x).as_strided(h.shape, (0, 1)), h

    init, xs = randn(3, 4), randn(9, 3, 4)
    with pytest.warns(loopfuse.FallbackWarning, match="as_strided"):
        assert_same(loopfuse.scan(step, init, xs), plain_scan(step, init, xs))
    with pytest.raises(loopfuse.CaptureError):
        loopfuse.scan(step, init, xs[:2], strict=True)


@pytest.mark.parametrize(
    ("xs", "length", "error", "message"),
    [
        (None, None, ValueError, "needs `length`"),
        ((torch.zeros(3), torch.zeros(4)), None, ValueError, r"\[3, 4\]"),
        (torch.zeros(3), 5, ValueError, r"\[3, 5\]"),
        (torch.zeros(()), None, ValueError, "0-d"),
        ("abc", None, TypeError, "holds a str"),
    ],
)
def test_bad_inputs(xs, length, error, message):
    with pytest.raises(error, match=message):
        loopfuse.scan(lambda h, x: (h, h), torch.zeros(2), xs, length=length)


@pytest.mark.parametrize("rows", [2, 3])
def test_a_step_must_return_a_pair(rows):
    with pytest.raises(TypeError, match="pair"):
        loopfuse.scan(lambda h, x: h + x, torch.zeros(rows, 4), torch.zeros(30, rows, 4))
