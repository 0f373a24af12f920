"""PyTorch's own layers and reparametrizations inside a step."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import loopfuse
from loopfuse._driver.policy import Policy
from oracle import (
    assert_fuses,
    assert_same,
    assert_same_use,
    fate_when_right,
    fusing,
    outcome,
    randn,
)
from step_cases import BATCH, WIDTH, Around, assert_native, host_calls, sequence


def normalized(self, h, x):
    return torch.tanh(x + self.norm(self.mix(h).view(self.shape)).view(h.shape))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm1d(WIDTH), (BATCH, WIDTH)),
        (nn.BatchNorm1d(2, momentum=None, affine=False), (BATCH, 2, 3)),
        (nn.BatchNorm2d(3, momentum=0.3), (BATCH, 3, 2, 1)),
        (nn.BatchNorm1d(WIDTH, track_running_stats=False), (BATCH, WIDTH)),
        (nn.InstanceNorm1d(2, affine=True, track_running_stats=True), (BATCH, 2, 3)),
        (nn.InstanceNorm1d(2), (BATCH, 2, 3)),
    ],
)
@pytest.mark.one_in(3)
def test_norms_leave_their_statistics_as_eager_does(norm, shape, is_training):
    assert_native(Around(normalized, norm=norm, shape=shape).train(is_training))


def test_batch_norm_that_also_runs_outside_the_loop():
    class Model(Around):
        def forward(self, xs):
            first = self.norm(xs[0])  # saves the statistics that the loop then updates
            return first, super().forward(xs)

    assert_native(Model(normalized, norm=nn.BatchNorm1d(WIDTH), shape=(BATCH, WIDTH)))


def attending(self, h, x):
    query, memory = h.view(BATCH, 1, WIDTH), torch.stack([h, x, self.mix(h)], 1)
    query, memory = (memory, memory) if self.is_self else (query, memory)
    if not self.attention.batch_first:
        memory = memory.transpose(0, 1)
        query = memory if self.is_self else query.transpose(0, 1)
    keys = memory[..., :4] if self.attention.kdim == 4 else memory
    y, weights = self.attention(query, keys, keys, **self.options)
    y = y.mean(1 if self.attention.batch_first else 0)
    return y if weights is None else y + weights.square().mean()


PADDING = torch.tensor([[False, False, True], [False, True, True]] * 2)
CAUSAL = torch.ones(3, 3, dtype=torch.bool).triu(1)


@pytest.mark.parametrize("mode", ["training", "inference"])
@pytest.mark.parametrize(
    ("settings", "options", "is_self"),
    [
        ({}, {}, False),
        ({"batch_first": True}, {"need_weights": False, "key_padding_mask": PADDING}, True),
        ({"batch_first": True}, {"average_attn_weights": False, "attn_mask": CAUSAL}, True),
        ({"bias": False}, {"attn_mask": CAUSAL, "is_causal": True, "need_weights": False}, True),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"key_padding_mask": PADDING}, False),
        ({"kdim": 4, "vdim": 4}, {"attn_mask": randn(8, 1, 3, grad=False)}, False),
    ],
)
@pytest.mark.one_in(5)
def test_multihead_attention(settings, options, is_self, mode):
    attention = nn.MultiheadAttention(WIDTH, 2, **settings)
    model = Around(attending, attention=attention, options=options, is_self=is_self)
    with torch.set_grad_enabled(mode == "training"):
        assert_native(model.train(mode == "training"), sequence(grad=mode == "training"))


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.one_in(2)
def test_attention_with_dropout(need_weights):
    attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.3)
    options = {"need_weights": need_weights}
    model, xs = Around(attending, attention=attention, options=options, is_self=True), sequence()
    assert_same_use(model, lambda each: outcome(each, (xs,)))
    assert host_calls(model, xs) == []


@pytest.mark.parametrize(
    "options",
    [
        {"enable_gqa": True},
        {"enable_gqa": True, "is_causal": True, "scale": 0.3},
        {"enable_gqa": True, "attn_mask": torch.tensor([[True, False, True], [False] * 3])},
        {"enable_gqa": True, "attn_mask": randn(4, 2, 3)},
    ],
)
@pytest.mark.one_in(4)
def test_grouped_queries(options):
    def step(self, h, x):
        query = torch.cat([h, x, h * x, h - x], 1).view(BATCH, 4, 2, 3)
        keys = torch.cat([self.mix(h), h, x], 1).view(BATCH, 2, 3, 3)
        return F.scaled_dot_product_attention(query, keys, keys.cos(), **options).sum(1).flatten(1)

    assert_native(Around(step))


def test_transformer_layer():
    def step(self, h, x):
        return self.layer(torch.stack([h, x], 1)).mean(1)

    model = Around(step, layer=nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True))
    assert_native(model)
    with torch.no_grad():
        assert_native(model.eval(), sequence(grad=False))


def cell(self, h, x):
    return torch.tanh(self.mix(h) + x)


def cached_cell(self, h, x):
    with parametrize.cached():
        return torch.tanh(self.mix(self.mix(h)) + x)


REPARAMETRIZATIONS = {
    "matrix_exp": parametrizations.orthogonal,
    "cayley": lambda m: parametrizations.orthogonal(m, orthogonal_map="cayley"),
    "householder": lambda m: parametrizations.orthogonal(m, orthogonal_map="householder"),
    "spectral_norm": parametrizations.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm_by_hook": nn.utils.spectral_norm,
    "weight_norm_by_hook": nn.utils.weight_norm,
}


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("how", ["training", "eval", "cached", "cached in the step"])
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
@pytest.mark.one_in(3)
def test_reparametrizations(name, how):
    def make():  # a weight that a hook has computed cannot be copied
        torch.manual_seed(0)
        model = Around(cached_cell if how == "cached in the step" else cell)
        REPARAMETRIZATIONS[name](model.mix)
        return model.train(how != "eval")

    eager, compiled, xs = make(), loopfuse.compile(make(), strict=True), sequence()
    around = parametrize.cached if how == "cached" else contextlib.nullcontext
    for _ in range(2):
        with around():
            expected = outcome(eager, (xs,))
        with around(), fusing(len(xs) - 2):
            assert_same(outcome(compiled, (xs,)), expected)
    with around():
        assert host_calls(compiled, xs) == []


def test_a_weight_that_every_step_has_is_computed_once():
    model = Around(cell)
    parametrizations.orthogonal(model.mix)
    compiled, xs = loopfuse.compile(model, strict=True), sequence()
    compiled(xs)
    with torch.profiler.profile() as profile:
        compiled(xs)
    assert [event.name for event in profile.events()].count("aten::linalg_matrix_exp") == 1


def test_forward_hooks_are_part_of_the_step():
    def scale(module, args, kwargs):
        return (args[0] * 0.5,), kwargs

    model = Around(cell)
    model.mix.register_forward_pre_hook(scale, with_kwargs=True)
    model.mix.register_forward_pre_hook(lambda module, args: args[0].sin())
    model.mix.register_forward_hook(lambda module, args, result: result - args[0])
    assert_native(model)


def test_multivariate_normal():
    def step(self, h, x):
        root = self.mix(h).view(BATCH, 2, 3)
        spread = root @ root.mT + torch.eye(2, dtype=h.dtype)
        normal = torch.distributions.MultivariateNormal(h[:, :2], spread)
        fixed = torch.distributions.MultivariateNormal(x[:, :2], precision_matrix=spread[0])
        score = normal.log_prob(x[:, :2]) + normal.entropy() + fixed.log_prob(h[:, 2:4])
        return torch.tanh(x + 0.1 * score[:, None] + normal.rsample().repeat(1, 3))

    model, xs = Around(step), sequence()
    assert_same_use(model, lambda each: outcome(each, (xs,)))
    assert host_calls(model, xs) == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("by_autocast", [True, False])
def test_halves_are_computed_in_float32(dtype, by_autocast):
    model = Around(lambda self, h, x: torch.tanh(self.mix(h) + self.mix(x)).to(h.dtype))
    xs = sequence()
    exact = outcome(model, (xs,))
    stored = torch.float32 if by_autocast else dtype
    model, xs = copy.deepcopy(model).to(stored), xs.detach().to(stored).requires_grad_()
    with torch.autocast("cpu", dtype, enabled=by_autocast):
        eager = outcome(model, (xs,))
        with fusing(len(xs)):
            fused = outcome(loopfuse.compile(model, strict=True), (xs,))
    for ours, theirs, right in zip(*map(torch.utils._pytree.tree_leaves, (fused, eager, exact))):
        assert ours.dtype == theirs.dtype
        assert (ours - right).norm() <= 1.5 * (theirs - right).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cast_to_a_half_type_rounds(dtype):
    edges = [
        0,
        1 + 2**-8,
        1 + 3 * 2**-8,
        1 + 2**-11,
        65504,
        65519,
        65520,
        6e-8,
        2e-8,
        3.4e38,
        1e-39,
    ]
    values = torch.tensor([*edges, torch.inf, torch.nan], dtype=torch.float64)
    xs = torch.stack([values, -values, values * 1.001, values * 0.77])
    _, rounded = loopfuse.scan(lambda _, x: (None, x.to(dtype).double()), None, xs, strict=True)
    torch.testing.assert_close(rounded, xs.to(dtype).double(), rtol=0, atol=0, equal_nan=True)
    assert_fuses(Around(lambda self, h, x: (self.mix(h) + x).to(dtype).double()), sequence())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "decide",
    [
        lambda x: x == 0.1,
        lambda x: x.clamp(max=0.1) >= 0.1,
        lambda x: (x * 1e6).isinf(),
        lambda x: (x / 0).nan_to_num(),
    ],
)
def test_decisions_about_halves_see_rounded_values(dtype, decide):
    xs = torch.tensor([0.1, 0.3, -1, 0, 0.001]).to(dtype).repeat(8, 1)
    _, answers = loopfuse.scan(lambda _, x: (None, decide(x)), None, xs, strict=True)
    assert_same(answers, decide(xs))


def test_a_cast_rounds_after_an_autocast_block():
    def step(self, h, x):
        with torch.autocast("cpu"):
            h = self.mix(h)
        return (h + x).half().double()

    assert_fuses(Around(step), sequence())


@pytest.mark.parametrize("batch_first", [False, True])
def test_the_state_attends_to_a_memory(batch_first):
    def loop(attend, h, memory):
        for _ in range(10):
            h = attend(h, memory, memory)[0].tanh()
        return h

    attend = nn.MultiheadAttention(4, 2, batch_first=batch_first).double()
    assert_fuses(loop, attend, randn(3, 3, 4), randn(3, 3, 4))


@pytest.mark.parametrize("is_causal", [False, True])
def test_an_encoder_layer_in_inference_reads_its_mask_as_eager_does(is_causal):
    @torch.no_grad()
    def loop(layer, h, mask):
        for _ in range(10):
            h = layer(h, src_mask=mask)
        return h

    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).double().eval()
    mask = torch.full((5, 5), -torch.inf if is_causal else -1.0).double().triu(1)
    with mock.patch.object(Policy, "wants_launch", return_value=True):
        assert fate_when_right(loop, layer, randn(3, 5, 4), mask)["fuses"] == is_causal
