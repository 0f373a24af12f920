"""Loops, as people write them, stay loops under `torch.export`."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.export import Dim

import loopfuse
from exported_loops import LOOPS, WIDTH, Cell, run
from exporting import EXAMPLE, OTHERS, assert_like_eager, exported, in_onnx_runtime, scans_in
from oracle import mostly_large

# Their first step is written out, and a scan needs at least one more.
NEED_TWO_STEPS = {
    "stacked_layers",
    "from_the_second_step",
    "filled_backwards",
    "edits_the_state_that_it_drops",
}


def inputs(steps, rows):
    return torch.randn(steps, rows, WIDTH, dtype=torch.float64)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    "name",
    mostly_large(
        LOOPS,
        quick=[
            "both_directions",
            "lists_in_a_dict",
            "branches_on_the_step",
            "functional_scan",
        ],
    ),
)
def test_any_length_and_batch(name):
    model = Cell(LOOPS[name]).double()
    program = exported(model, inputs(*EXAMPLE))
    assert scans_in(program) > 0
    torch.export.save(program, io.BytesIO())
    for shape in [*OTHERS, (1 + (name in NEED_TWO_STEPS), 1)]:
        assert_like_eager(program.module(), model, inputs(*shape))


@pytest.mark.parametrize("name", mostly_large(LOOPS, quick=[]))
def test_in_onnx_runtime(name):
    model = Cell(LOOPS[name]).eval()
    runtime = in_onnx_runtime(torch.onnx.export(exported(model, inputs(*EXAMPLE).float())))
    for shape in OTHERS:
        assert_like_eager(
            runtime, copy.deepcopy(model).double(), inputs(*shape).float(), tolerance=2e-5
        )


def stacked(cell, xs):
    return torch.stack(run(cell, xs, range(len(xs))))


def test_size_does_not_depend_on_the_length_and_survives_saving():
    model = Cell(stacked).double()
    short, long = (exported(model, inputs(steps, 3)) for steps in (2, 500))
    assert len(short.graph.nodes) == len(long.graph.nodes)
    torch.export.save(short, file := io.BytesIO())
    assert_like_eager(torch.export.load(file).module(), model, inputs(20, 4))


def test_a_gradient_raises():
    program = exported(Cell(stacked).double(), inputs(*EXAMPLE))
    with pytest.raises(RuntimeError, match="derivative for aten::copy"):
        program.module()(inputs(5, 2)).sum().backward()


def test_a_fixed_length_keeps_its_gradients_or_becomes_a_scan():
    model, xs = Cell(stacked).double(), inputs(20, 3).requires_grad_()
    with pytest.warns(loopfuse.FallbackWarning, match="torch.no_grad"):
        program = exported(model, xs, axes={})
    gradients = [torch.autograd.grad(each(xs).sum(), xs) for each in (program.module(), model)]
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        program = exported(model, xs, axes={1: Dim("batch")})
    assert scans_in(program) == 1
    assert_like_eager(program.module(), model, inputs(20, 5))


class Nested(nn.Module):
    """A module with a hook, which stands under two names, holds the loop."""

    def __init__(self):
        super().__init__()
        self.inner = self.again = Cell(stacked)
        self.inner.register_forward_hook(lambda module, args, result: 2 * result)

    def forward(self, xs):
        for _ in range(20):
            if xs.size(2) > WIDTH:
                break
            xs = self.again(xs)
            return self.inner(xs)


def test_loops_in_submodules():
    model = Nested().double()
    program = exported(model, inputs(*EXAMPLE))
    assert scans_in(program) == 2
    scan = next(node for node in program.graph.nodes if node.name == "scan")
    assert len(scan.meta["nn_module_stack"]) == 2
    assert_like_eager(program.module(), model, inputs(9, 2))


def test_running_statistics_are_updated():
    def normalised(cell, xs):
        h = xs[0]
        for x in xs:
            h = cell.norm(cell.step(x, h))
        return h

    model = Cell(normalised)
    model.norm = nn.BatchNorm1d(WIDTH)
    module = copy.deepcopy(exported(model.double(), inputs(*EXAMPLE)).module())
    assert_like_eager(module, model, inputs(9, 6), tolerance=1e-10)
    torch.testing.assert_close(dict(module.named_buffers()), dict(model.named_buffers()))


def test_each_step_draws_its_own_noise():
    def walk(cell, xs):
        h = torch.zeros_like(xs[0])
        for x in xs:
            h = h + torch.randn_like(h) * nn.functional.dropout(torch.ones_like(x), 0.5)
        return h

    ends = exported(Cell(walk), inputs(*EXAMPLE)).module()(inputs(50, 2000))
    assert ends.var().item() == pytest.approx(50 * 2, rel=0.1)


def test_a_failed_factorisation_raises():
    def factorised(cell, xs):
        h = torch.eye(WIDTH, dtype=xs.dtype)
        for x in xs:
            h = torch.linalg.cholesky(h @ h.T + x.mean() * torch.eye(WIDTH))
        return h

    module = exported(Cell(factorised), inputs(*EXAMPLE)).module()
    assert_like_eager(module, Cell(factorised), inputs(5, 2).abs())
    with pytest.raises(RuntimeError, match="an operand is invalid"):
        module(-100 * inputs(5, 2).abs())


def edits_a_viewed_state(cell, xs):
    h, out = xs[0], []
    for x in xs:
        h = cell.step(x, h)
        out.append(h.unsqueeze(0))
    h += 1
    return torch.cat(out)


def edits_each_element(cell, xs):
    out = [xs[0] * 1] + run(cell, xs, range(len(xs)))
    for h in out:
        h.clamp_(min=0)
    return torch.stack(out)


def edits_what_was_reversed(cell, xs):
    out = run(cell, xs, range(len(xs)))
    backwards = out[::-1]
    out[-1].zero_()
    return torch.stack(backwards)


def edits_what_was_listed(cell, xs):
    xs, out = xs.clone(), []
    for x in xs:
        out.append(x)
    xs.mul_(2)
    return torch.stack(out)


EDITS = [edits_a_viewed_state, edits_each_element, edits_what_was_reversed, edits_what_was_listed]


@pytest.mark.parametrize("loop", mostly_large(EDITS, quick=[edits_each_element]))
def test_an_edit_that_a_copy_would_miss_raises(loop):
    with pytest.raises(RuntimeError, match="edited in place after it"):
        exported(Cell(loop).double(), inputs(*EXAMPLE))


@pytest.mark.large
def test_a_model_that_has_run_and_keeps_its_list():
    def keeping(cell, xs):
        h, cell.kept = xs[0], []
        for x in xs:
            cell.kept.append(h := cell.step(x, h))
        return torch.stack(cell.kept)

    model = Cell(keeping).double()
    with torch.no_grad():
        model(inputs(4, 2))
    assert_like_eager(exported(model, inputs(*EXAMPLE)).module(), model, inputs(9, 2))


@pytest.mark.large
def test_onnx_is_told_of_a_condition_that_it_cannot_check():
    def doubles_long_runs(cell, xs):
        return stacked(cell, xs) * (2 if len(xs) > 20 else 1)

    model, example = loopfuse.compile(Cell(doubles_long_runs).eval()), inputs(*EXAMPLE).float()
    with pytest.warns(loopfuse.FallbackWarning, match="where length <= 20"):
        torch.onnx.export(model, (example,), dynamic_shapes=({0: Dim("time")},))


@pytest.mark.parametrize("name", mostly_large(["layers_in_the_step", "stacked_layers"], quick=[]))
def test_a_model_that_shares_a_layer(name):
    model = Cell(LOOPS[name]).double()
    model.layers[1] = model.layers[0]
    assert_like_eager(exported(model, inputs(*EXAMPLE)).module(), model, inputs(9, 2))
