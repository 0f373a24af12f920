"""A compiled module among the rest of PyTorch."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import loopfuse
from oracle import assert_fuses, assert_same, outcome, randn
from small_models import Stateful
from workloads import GRU, LSTM, RecurrentLIF


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fused_steps():
    return loopfuse.stats().fused_steps


def pair(kind=LSTM):
    model = kind(6).double()
    return model, loopfuse.compile(model, strict=True), randn(12, 3, 6)


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.LSTMCell(6, 6), nn.GRUCell(6, 6), nn.RNNCell(6, 6)])
        self.gains = nn.ParameterList(nn.Parameter(torch.rand(6)) for _ in range(3))
        self.layer = nn.LSTM(6, 6, 2)
        self.head = nn.Sequential(nn.LayerNorm(6), nn.GELU(), nn.Linear(6, 2))

    def forward(self, xs):
        states, inner, ys = [None] * 3, None, []
        for x in xs:
            for i, cell in enumerate(self.cells):
                states[i] = cell(x, states[i])
                x = (states[i][0] if i == 0 else states[i]) * self.gains[i]
            y, inner = self.layer(x[None], inner)
            ys.append(self.head(y[0]))
        return torch.stack(ys)


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = torch.jit.script(nn.Sequential(nn.Linear(6, 6), nn.Tanh()))

    def forward(self, xs):
        h = xs[0]
        for x in xs:
            h = self.cell(h + x)
        return h


class Noisy(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.mix, self.drop = nn.Linear(width, width), nn.Dropout(0.25)

    def forward(self, xs):
        h, ys = xs[0], []
        for x in xs:
            h = torch.tanh(self.mix(self.drop(h)) + x + 0.1 * torch.randn_like(h))
            h = torch.distributions.Normal(h, F.softplus(h)).rsample()
            ys.append(h)
        return torch.stack(ys)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", [Cells, Stateful, Scripted])
def test_fuses(kind):
    assert_fuses(kind().double(), randn(12, 3, 6), calls=3)


def test_shares_everything_and_leaves_the_original_eager():
    model = Stateful().double()
    compiled = loopfuse.compile(model, strict=True)
    assert isinstance(compiled, Stateful)
    assert compiled.state_dict().keys() == model.state_dict().keys()
    assert compiled.mix.weight is model.mix.weight
    assert not compiled.eval().training
    assert not model.training
    before = fused_steps()
    model(randn(12, 3, 6))
    assert fused_steps() == before
    compiled.simulate(randn(12, 3, 6))
    assert fused_steps() == before + 12
    assert model.calls == 24


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_copy_stays_fused_with_its_own_weights(duplicate):
    model, compiled, xs = pair()
    twin, expected = duplicate(compiled), model(xs)
    with torch.no_grad():
        model.ih.weight.zero_()
    before = fused_steps()
    assert_same(twin(xs), expected)
    assert fused_steps() == before + len(xs)


def test_opens_a_pickle_of_the_first_format():
    stored = (
        b"\x80\x02cloopfuse._compile\n_restore\nctorch.nn.modules.linear\nIdentity\n"
        b"\x88X\x03\x00\x00\x00low\x87R"
        + pickle.dumps(vars(nn.Identity()), protocol=2)[2:-1]
        + b"b."
    )
    model = pickle.loads(stored)
    assert isinstance(model, nn.Identity)
    assert model(3) == 3
    assert model.__reduce_ex__(2)[1] == (nn.Identity, True, "low")


def test_trains_like_eager():
    model, _, xs = pair(GRU)
    models = [model, loopfuse.compile(copy.deepcopy(model), strict=True)]
    for each in models:
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            each(xs).pow(2).mean().backward()
            optimizer.step()
    assert_same(*(list(each.parameters()) for each in models))


def test_follows_dtype_and_frozen_parameters():
    model, compiled, xs = pair()
    compiled(xs)
    model.hh.requires_grad_(False)
    assert_same(outcome(compiled, [xs]), outcome(model, [xs]))
    assert compiled.to(torch.float32)(xs.float()).dtype == torch.float32


def test_a_changed_float_compiles_nothing():
    @loopfuse.compile(strict=True)
    def decay(xs, rate):
        h = xs[0]
        for x in xs:
            h = rate * h + x
        return h

    xs = randn(12, 3, 6)
    decay(xs, 0.5)
    before = loopfuse.stats().compiles
    assert_same(decay(xs, 0.3), decay.__wrapped__(xs, 0.3))
    assert loopfuse.stats().compiles == before


def test_backward_twice_with_retain_graph():
    model, compiled, xs = pair()
    loss = compiled(xs).sum()
    expected = torch.autograd.grad(model(xs).sum(), xs)
    assert_same(torch.autograd.grad(loss, xs, retain_graph=True), expected)
    assert_same(torch.autograd.grad(loss, xs), expected)


@pytest.mark.parametrize("kind", [LSTM, GRU, RecurrentLIF])
def test_gradient_penalty(kind):
    def penalised(model, xs):
        (slope,) = torch.autograd.grad(model(xs).pow(2).sum(), xs, create_graph=True)
        return torch.autograd.grad(slope.pow(2).sum(), [xs, *model.parameters()])

    model, compiled, xs = pair(kind)
    assert_same(penalised(compiled, xs), penalised(model, xs))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_checkpoint(reentrant, inside):
    model, compiled, xs = pair()

    def run(module):
        return checkpoint(module, xs, use_reentrant=reentrant)

    before = loopfuse.stats()
    (loopfuse.compile(run, strict=True)(model) if inside else run(compiled)).sum().backward()
    assert fused_steps() > before.fused_steps
    assert loopfuse.stats().eager_steps == before.eager_steps
    assert_same(xs.grad, torch.autograd.grad(model(xs).sum(), xs)[0])


def test_func_grad():
    def gradient(module, xs):
        def loss(parameters):
            return torch.func.functional_call(module, parameters, (xs,)).pow(2).sum()

        return torch.func.grad(loss)({name: p.detach() for name, p in module.named_parameters()})

    model, compiled, xs = pair()
    assert_same(gradient(compiled, xs.detach()), gradient(model, xs.detach()))


@pytest.mark.filterwarnings("ignore::loopfuse.FallbackWarning")
def test_vmap_and_jacobians():
    model, _, xs = pair()
    compiled = loopfuse.compile(model)
    assert_same(
        torch.vmap(compiled)(torch.stack([xs, -xs])), torch.vmap(model)(torch.stack([xs, -xs]))
    )
    assert_same(torch.func.jacrev(compiled)(xs), torch.func.jacrev(model)(xs))


def test_autocast_gets_a_plan_of_its_own():
    def loop(xs, w):
        h, states = xs[0] @ w, []
        for x in xs:
            h = torch.tanh(h @ w + x @ w)
            states.append(h @ w)
        return torch.stack(states)

    xs, w, compiled = torch.randn(12, 3, 6), torch.eye(6), loopfuse.compile(loop, strict=True)
    assert compiled(xs, w).dtype == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled(xs, w).dtype == loop(xs, w).dtype == torch.bfloat16


def test_inside_torch_compile():
    model, compiled, xs = pair()
    outer = torch.compile(lambda xs: compiled(xs * 2).sin(), backend="aot_eager")
    before = fused_steps()
    assert_same(outcome(outer, [xs]), outcome(lambda xs: model(xs * 2).sin(), [xs]))
    assert fused_steps() == before + len(xs)


def test_noise_follows_the_seed_and_matches_eager_draw_for_draw():
    compiled, xs = loopfuse.compile(Noisy().double(), strict=True), randn(12, 3, 6)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(compiled(xs))
    assert torch.equal(runs[0], runs[1])
    assert not torch.equal(runs[0], runs[2])
    for mode in (compiled.train, compiled.eval):
        report = loopfuse.verify(mode(), xs)
        assert all(loop.fused for loop in report.loops)
        assert max(d.absolute for d in (report.outputs | report.gradients).values()) < 1e-10


def test_draws_have_the_right_distribution():
    @loopfuse.compile(strict=True)
    def draws(h):
        rows = []
        for _ in range(400):
            h = h * 1
            picks = torch.multinomial(torch.stack([h, 1 - h], 1), 1)[:, 0]
            samples = [
                F.dropout(h, 0.25) == 0,
                torch.bernoulli(h),
                picks,
                torch.normal(h, 2.0) ** 2,
            ]
            rows.append(torch.stack([sample.double() for sample in samples]))
        return torch.stack(rows)

    samples = draws(torch.full((500,), 0.3, dtype=torch.float64))
    expected = torch.tensor([0.25, 0.3, 0.7, 4.09], dtype=torch.float64)
    torch.testing.assert_close(samples.mean((0, 2)), expected, rtol=0.02, atol=0)
    assert not torch.equal(samples[0], samples[1])


def test_a_model_without_a_time_loop_is_silent():
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(9))).double()
    xs = randn(3, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(loopfuse.compile(model, strict=True)(xs), model(xs))
