"""After two calls, new sizes and new numbers need no new kernels."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loopfuse
from loopfuse._driver import history, rebuilds
from oracle import assert_same, fallbacks, fusing, outcome, randn


def kernel_sources(monkeypatch):
    """Builds depend on what the cache holds, so this gathers the text of each kernel instead."""
    sources = set()
    forward = loopfuse._run.core_loop.CoreLoop.forward

    def noting(self, variant, *args, **kwargs):
        sources.add(variant.source(False, False))
        sources.update([variant.source(True, False)] if variant.needed else [])
        return forward(self, variant, *args, **kwargs)

    monkeypatch.setattr(loopfuse._run.core_loop.CoreLoop, "forward", noting)
    return sources


@pytest.fixture
def kernels_after_two_calls(monkeypatch):
    """Compares each call with eager, and counts the kernels that the first two did not use."""
    sources = kernel_sources(monkeypatch)

    def count(model, calls, **options):
        compiled = loopfuse.compile(copy.deepcopy(model), strict=True, **options)
        counts = []
        for number, args in enumerate(calls):
            torch.manual_seed(number)
            expected = outcome(model, args)
            torch.manual_seed(number)
            with fusing():
                assert_same(outcome(compiled, args), expected)
            counts.append(len(sources))
        return counts[-1] - counts[1]

    return count


def attend(source, mask):
    h = source.mean(1)
    for _ in range(8):
        scores = (source @ h[..., None]).masked_fill(~mask[..., None], -torch.inf)
        h = torch.tanh(h + (scores.softmax(1) * source).sum(1))
    return h


def attend_with_coverage(source, mask):
    h, coverage, weights = source.mean(1), torch.zeros_like(source[..., 0]), []
    for _ in range(8):
        scores = torch.einsum("bnd,bd->bn", source, h) / source.size(1) ** 0.5 - coverage
        weights.append(scores.log_softmax(-1).exp() * mask)
        coverage = coverage + weights[-1] / source.size(1)
        h = torch.tanh(torch.bmm(weights[-1].unsqueeze(1), source).squeeze(1) + source[:, -1])
    return h, torch.stack(weights)


def attend_with_heads(source, mask):
    batch, length, width = source.shape
    h = source.mean(1)
    for _ in range(8):
        keys = torch.tanh(source + h[:, None]).view(batch, length, 2, 3).transpose(1, 2)
        query = h.view(batch, 2, 1, 3)
        h = F.scaled_dot_product_attention(query, keys, keys, mask[:, None, None])
        h = h.reshape(batch, width)
    return h


def point_at_one(source, mask):
    h = source.mean(1)
    for _ in range(8):
        best = (source * h[:, None]).sum(-1).argmax(1)
        h = torch.tanh(source[torch.arange(len(h)), best] - h + source.var(1, unbiased=False))
    return h


def attend_to_source_and_history(source, mask):
    states = [source.mean(1)]
    for _ in range(10):
        h, past = states[-1], torch.stack(states, 1)
        own = ((past @ h[..., None]).softmax(1) * past).sum(1)
        states.append(torch.tanh(own + ((source @ h[..., None]).softmax(1) * source).sum(1)))
    return states[-1]


def attend_by_location(source, mask):
    filters = source.new_tensor([0.3, -0.2, 0.5, 0.1, 0.4]).expand(6, 2, 5).cumsum(0)
    h = source.mean(1)
    weights = total = torch.zeros_like(source[..., 0])
    for _ in range(8):
        features = F.conv1d(torch.stack([weights, total], 1), filters, padding=2).mT
        weights = torch.tanh(source + features + h[:, None]).sum(-1).softmax(1)
        h, total = (weights[..., None] * source).sum(1).tanh(), total + weights
    return h, total


def attend_forwards(source, mask):
    h, weights = source.mean(1), mask.double()
    for _ in range(8):
        moved = F.pad(weights[:, :-1], (1, 0)) + 0.1 * weights.roll(-1, 1)
        weights = (weights + moved) * torch.tanh(source + h[:, None]).sum(-1).softmax(1)
        weights = weights / weights.sum(1, keepdim=True)
        h = (weights[..., None] * source).sum(1).tanh()
    return h, weights


def attend_with_a_sentinel(source, mask):
    h = source.mean(1)
    for _ in range(8):
        scores = torch.cat([(source * h[:, None]).sum(-1), h[:, :1], h[:, 1:3]], 1).softmax(1)
        h = ((scores[:, :-3, None] * source).sum(1) + scores[:, -1:] * h).tanh()
    return h


def sources_of(sizes):
    for batch, length in sizes:
        mask = torch.rand(batch, length) < 0.7
        mask[:, 0] = True
        yield randn(batch, length, 6), mask


@pytest.mark.parametrize(
    "model",
    [
        attend,
        attend_with_coverage,
        attend_with_heads,
        point_at_one,
        attend_to_source_and_history,
        attend_by_location,
        attend_forwards,
        attend_with_a_sentinel,
    ],
)
@pytest.mark.one_in(3)
def test_source_of_any_length(model, kernels_after_two_calls):
    # For one entry, einsum takes other ops, and a shift leaves nothing.
    shortest = 2 if model in (attend_with_coverage, attend_forwards) else 1
    lengths = [10, 11, 13, 4, 6, shortest, 2, 53, 101, 300, 10]
    assert kernels_after_two_calls(model, sources_of((4, n) for n in lengths)) == 0


@pytest.mark.parametrize(
    "sizes",
    [
        [(4, 10), (5, 12), (3, 7), (8, 8), (6, 33)],
        [(1, 10), (1, 12), (1, 7), (1, 40)],
        [(4, 1), (4, 5), (4, 9), (4, 4)],
    ],
)
@pytest.mark.parametrize("memory", ["auto", "low"])
def test_batches_and_lengths_together(sizes, memory, kernels_after_two_calls):
    loopfuse._driver.history._histories.clear()
    assert kernels_after_two_calls(attend, sources_of(sizes), memory=memory) == 0


def test_rows_that_interact(kernels_after_two_calls):
    def flock(x):
        for _ in range(8):
            x = x + 0.1 * (torch.tanh(x[None] - x[:, None]).mean(1) - x.mean(0))
        return x

    assert kernels_after_two_calls(flock, [(randn(n, 3),) for n in (5, 6, 3, 20, 1)]) == 0


def test_second_batch_size_needs_no_kernel(monkeypatch):
    sources = kernel_sources(monkeypatch)

    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.GRUCell(3, 8).double()

        def forward(self, xs, h):
            for x in xs:
                h = self.cell(x, h)
            return h

    compiled = loopfuse.compile(Cell(), strict=True)
    for batch in (4, 7, 3, 9):
        outcome(compiled, (randn(6, batch, 3), randn(batch, 8)))
    assert len(sources) == 2


USES_OF_A_NUMBER = {
    "temperature": lambda h, v: F.gumbel_softmax(h, tau=v),
    "dropout": lambda h, v: F.dropout(h, v),
    "bounds": lambda h, v: h.clamp(-v, v) + F.hardtanh(h, -v, 2 * v),
    "exponent": lambda h, v: (h.abs() + 0.1).pow(1 + v) + torch.pow(v, h),
    "slopes": lambda h, v: F.leaky_relu(h, v) + F.elu(h, v) + F.celu(h.detach(), v),
    "thresholds": lambda h, v: F.softplus(h, v) + F.threshold(h, v, -v) + F.softshrink(h, v),
    "scales": lambda h, v: torch.add(h, h.sin(), alpha=v) + torch.addcmul(h, h, h, value=v),
    "product": lambda h, v: torch.addmm(h, h, h.t() @ h, beta=v, alpha=v / 9),
    "fills": lambda h, v: h.masked_fill(h > 0.5, v) + F.pad(h[:, 1:], (0, 1), value=v),
    "epsilons": lambda h, v: F.layer_norm(h, [4], eps=v) + F.normalize(h, eps=v),
    "logit": lambda h, v: torch.logit(h.sigmoid(), eps=v / 3) + torch.nan_to_num(h, nan=v),
    "losses": lambda h, v: (
        F.huber_loss(h, h.flip(0), delta=v) + F.smooth_l1_loss(h, -h, reduction="none", beta=v)
    ),
    "attention": lambda h, v: F.scaled_dot_product_attention(h, h, h, scale=v),
    "mixture": lambda h, v: torch.lerp(h, h.cos(), v),
}


@pytest.mark.parametrize("first", range(4))
def test_any_float(first, kernels_after_two_calls):
    def run(xs, value, functions):
        h = xs[0]
        for x in xs:
            h = torch.tanh(0.5 * h + sum(function(h + x, value) for function in functions) / 4)
        return h

    xs = randn(6, 3, 4)
    uses = list(USES_OF_A_NUMBER.values())[first::4]
    calls = [(xs, value, uses) for value in (0.9, 0.8, 0.5, 0.25, 0.123, 0.9)]
    assert kernels_after_two_calls(run, calls) == 0


def test_schedules_through_integers_and_one_after_another(kernels_after_two_calls):
    def run(xs, slope, bound):
        h = xs[0]
        for x in xs:
            h = F.hardtanh(F.leaky_relu(h + x, slope), -bound, bound)
        return h

    xs = randn(6, 3, 4)
    values = [(1, 1.3), (0.9, 1.3), (0.8, 1.3), (0.8, 1.2), (2, 1.1), (0, 0.3)]
    assert kernels_after_two_calls(run, [(xs, *pair) for pair in values]) == 0


def test_beta_of_zero_still_ignores_nan(kernels_after_two_calls):
    def run(h, bias, beta):
        for _ in range(6):
            h = torch.addmm(bias, h, h.t() @ h, beta=beta).tanh()
        return h

    h, bias = randn(3, 4), randn(4)
    calls = [(h, bias, 0.7), (h, bias, 0.6), (h, (bias * torch.nan).detach().requires_grad_(), 0.0)]
    assert kernels_after_two_calls(run, calls) == 0


def test_number_that_a_rule_must_know_leaves_the_others_free(kernels_after_two_calls):
    def run(h, shift, slope):
        for _ in range(6):
            h = F.leaky_relu(h.cumsum(shift), slope).tanh()
        return h

    h = randn(3, 4)
    calls = [(h, 0, 0.1), (h, 1, 0.2), (h, 1, 0.3), (h, 1, 0.4)]
    assert kernels_after_two_calls(run, calls) == 0


@pytest.mark.parametrize(
    "step",
    [
        lambda h: h + h.roll(1, 1),
        lambda h: F.pad(h[:, 1:] - h[:, :-1], (1, 0)),
        lambda h: h + h[:, :5].sum(1, keepdim=True),
        lambda h: h + h[:, -5:].mean(1, keepdim=True),
        lambda h: h + h[:, h.size(1) // 2, None],
        lambda h: h.roll(5, 1) + h.sin().cos().exp().tanh().erf().sigmoid().square().exp().sin(),
        lambda h: h.sort(1).values + h.flip(1),
        lambda h: h.cumsum(1) / h.size(1) + h[:, ::2].sum(1, keepdim=True),
        lambda h: h + F.conv1d(h[:, None], h.new_ones(1, 1, 3), padding=1)[:, 0],
        lambda h: h + torch.linspace(0, 1, h.size(1), dtype=h.dtype) + h.std(1, keepdim=True),
    ],
)
@pytest.mark.large
def test_steps_that_cut_the_axis_are_right_at_every_length(step, kernels_after_two_calls):
    def run(h, function):
        for _ in range(5):
            h = function(h).tanh()
        return h

    kernels_after_two_calls(run, [(randn(2, n), step) for n in (10, 12, 3, 7)])


def test_strided_window_that_needs_its_padding_at_only_one_of_two_lengths(kernels_after_two_calls):
    def run(source):
        h = source.mean(1)
        for _ in range(5):
            scores = (source + h[:, None]).tanh().square().sum(-1)[:, None]
            h = (h + F.avg_pool1d(scores, 3, stride=2, padding=1).sum(-1)).tanh()
        return h

    kernels_after_two_calls(run, [(randn(2, n, 6),) for n in (10, 9)])


def test_mean_whose_count_float32_cannot_hold_at_the_probes(monkeypatch):
    def run(source, h):
        for _ in range(4):
            h = h + (source * h)[:, :3000].mean()
        return h

    sources = kernel_sources(monkeypatch)
    compiled = loopfuse.compile(run, strict=True)
    for length in (3, 4, 5):
        source, h = torch.rand(length, 3001), torch.rand(3001)
        torch.testing.assert_close(compiled(source, h), run(source, h))
    assert len(sources) == 2


def test_a_zero_beside_a_single_row(kernels_after_two_calls):
    def run(xs, table, task):
        h = xs[0]
        for x in xs:
            h = torch.tanh(x + h * table[task])
        return h

    table = randn(5, 4)
    kernels_after_two_calls(run, [(randn(9, 3, 4), table, 0), (randn(9, 1, 4), table, 1)])


@pytest.mark.parametrize(
    "use", [lambda h, n: h.roll(n, 1), lambda h, n: h + h[:, -n:].sum(1, keepdim=True)]
)
@pytest.mark.parametrize("width", [9, 40])  # the first divides the growth of a probe
def test_length_of_a_source_as_a_shift_or_a_bound(use, width, kernels_after_two_calls):
    def run(h, source, function):
        for _ in range(6):
            h = function(h, source.size(1)) + (source * h[:, None]).tanh().mean(1)
        return h

    h = randn(2, width)
    kernels_after_two_calls(run, [(h, randn(2, n, width), use) for n in (3, 4, 7)])


def test_float_of_a_differential_equation(monkeypatch):
    sources = kernel_sources(monkeypatch)
    y0, t = randn(3, 4), torch.linspace(0, 1, 5).double()
    counts = []
    for slope in (0.1, 0.2, 0.3, 0.4):

        def field(_, y, slope=slope):
            return -F.leaky_relu(y, slope)

        with fusing():
            solution = loopfuse.odeint(field, y0, t, method="rk4", options={"step_size": 0.01})
        rates = torch.where(y0 > 0, 1.0, y0.new_tensor(slope)) * t[:, None, None]
        torch.testing.assert_close(solution, y0 * (-rates).exp(), rtol=1e-8, atol=1e-8)
        (gradient,) = torch.autograd.grad(solution[-1].sum(), y0)
        torch.testing.assert_close(gradient, (-rates[-1]).exp(), rtol=1e-8, atol=1e-8)
        counts.append(len(sources))
    assert counts[1] == counts[-1]


def test_many_batch_sizes_are_recorded_once_each(monkeypatch):
    def run(h):
        for _ in range(5):
            h = torch.tanh(h @ torch.eye(3, dtype=h.dtype) + 1)
        return h

    compiled, sizes = loopfuse.compile(run, strict=True), range(2, 60)
    for batch in sizes:
        compiled(randn(batch, 3, grad=False))
    monkeypatch.setattr(history, "record", None)
    with fusing(5 * len(sizes)):
        for batch in sizes:
            compiled(randn(batch, 3, grad=False))


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path))


def test_warning_names_the_number_and_later_builds_are_put_off(empty_cache, monkeypatch):
    monkeypatch.setattr(rebuilds, "TOO_MANY_BUILDS", rebuilds.MANY_BUILDS)

    def run(h, shift):
        for _ in range(200):
            h = torch.tanh(0.731 * h + h.roll(shift, 1))
        return h

    compiled, h = loopfuse.compile(run), randn(3, 23, grad=False)
    with fallbacks() as messages:
        for shift in range(1, rebuilds.MANY_BUILDS + 1):
            compiled(h, shift)
        builds = loopfuse.stats().compiles
        for shift in range(10, 14):
            assert_same(compiled(h, shift), run(h, shift))
    assert loopfuse.stats().compiles == builds
    assert len(messages) == 1
    assert "`shift` changes (1, 2, 3, 4, 5)" in messages[0]
    with fusing(), warnings.catch_warnings(action="error"):
        for _ in range(rebuilds.CALLS_PER_BUILD // 600):
            compiled(h, 10)


def test_warning_names_the_shape_and_does_not_raise_under_strict(empty_cache):
    def run(field):
        for _ in range(6):
            field = torch.tanh(0.732 * field + field.roll(1, 1))
        return field

    compiled = loopfuse.compile(run, strict=True)
    with fallbacks() as messages, fusing(6 * 6):
        for length in range(11, 17):
            compiled(randn(3, length, grad=False))
    assert len(messages) == 1
    assert "the shape of `field` changes ([3, 11], [3, 12]" in messages[0]


def test_layers_that_share_a_loop_give_no_warning(empty_cache):
    def layer(h, shift):
        for _ in range(6):
            h = torch.tanh(0.733 * h + h.roll(shift, 1))
        return h

    def run(h):
        return [layer(h, shift) for shift in range(1, 7)]

    with fallbacks() as messages, fusing(6 * 6):
        loopfuse.compile(run, strict=True)(randn(3, 23, grad=False))
    assert not messages
