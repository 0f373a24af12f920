"""A case for each op that the core lowers.

A case is a function of a (4, 6) state and a (6, 6) weight that returns several results. They are
grouped because each case compiles its own kernels.
"""

import math

import torch
import torch.nn.functional as F

import loopfuse
from loopfuse._session import observed_by
from loopfuse._tools.explain import Collector

STEPS, BATCH, WIDTH = 3, 4, 6
CASES = []


def case(function):
    CASES.append(function)
    return function


def on_grid(h):
    """Rounds to halves but keeps the gradient, so that zeros, ties and bounds are hit exactly."""
    return (2 * h).round().detach() / 2 + (h - h.detach())


@case
def arithmetic(h, w):
    return (
        torch.add(h, w[0], alpha=2) - torch.rsub(h, 3) / (2 + h * h),
        h**3 + (h.abs() + 1) ** -2 + (h * h + 1) ** -0.5 + 2**h + (h * h + 1) ** w[1],
        torch.addcmul(h, h, w[0], value=0.5) + torch.addcdiv(h, h, w[1].exp()),
        torch.lerp(h, w[0], 0.7) + torch.lerp(h, w[1], h.sigmoid()),
        h % 0.7 + h.fmod(-0.7) + torch.remainder(h, w[0]),
        torch.div(h, 0.3, rounding_mode="floor") + torch.div(h, 0.3, rounding_mode="trunc"),
        h.floor() + h.ceil() + h.frac() + h.round(decimals=1) + h.sign(),
    )


@case
def integers_and_bools(h, w):
    n = (3 * h).long()
    return (
        n // 2 + n % -3 + n.abs() ** 2 + n.clamp(-1, 2),
        (n > 0.5) ^ (h < w[0]) | ~(n != 1),
        (h > 0) * (h < 1) + (h <= -1),
        (h > 0).sum(1) + h.argmax(1) + n.argmin(1),
        (h > 1).any(1) & (h > -1).all(1),
        torch.where(h > 0, n, h) + torch.heaviside(on_grid(h).detach(), w[0].detach()),
    )


@case
def elementary_functions(h, w):
    unit = 0.9 * h.tanh()
    return (
        h.sinh() + h.cosh() + unit.tan() + h.sin() * h.cos(),
        unit.asin() + 2 * unit.acos() + h.atan() + torch.atan2(h, w[0]),
        on_grid(h).asinh() + unit.atanh() + (h * h + 2).acosh(),
        h.exp2() + h.expm1() + (h * h).log1p() + (h * h + 1).log2() + (h * h + 1).log10(),
        h.erf() + 2 * h.erfc() + h.sigmoid().logit(0.3),
        torch.xlogy(on_grid(h), h.exp()) + torch.logaddexp(on_grid(h), on_grid(w[0])),
        h.masked_fill(h > 1, math.inf).masked_fill(h < -1, math.nan).nan_to_num(2, 3),
    )


@case
def activations(h, w):
    g = on_grid(h)
    return (
        F.gelu(h) + F.gelu(h, approximate="tanh") + F.silu(h) + F.mish(h),
        F.elu(1000 * g) + F.celu(g, 2) + F.selu(h),
        F.softplus(1000 * g) + F.softplus(g, 2, 1) + F.logsigmoid(g),
        F.glu(h),
        F.softmax(h, 1) + F.log_softmax(h.masked_fill(h < -9, -math.inf), -1),
    )


@case
def hard_activations(h, w):
    g = on_grid(h)
    return (F.hardswish(3 * g) + F.hardsigmoid(3 * g).detach(),)


@case
def kinks(h, w):
    g = on_grid(h)
    return (
        g.relu() + g.abs() + F.leaky_relu(g, 0.2) + F.prelu(g, w[0]),
        g.clamp(-0.5, 1) + g.clamp(min=0) + g.clamp(max=0.5),
        g.clamp(on_grid(w[0]), on_grid(w[1])),
        F.hardtanh(g) + F.relu6(6 * g) + F.threshold(g, 0.5, 2),
        F.hardshrink(g) + F.softshrink(g),
        torch.maximum(g, on_grid(w[0])) + torch.fmin(g, on_grid(w[1])),
    )


@case
def searches(h, w):
    g, edges = on_grid(h), torch.linspace(-1, 1, 5, dtype=h.dtype)
    return (
        h + torch.bucketize(g, edges) + torch.bucketize(g, edges, right=True),
        torch.searchsorted(edges, g.masked_fill(h > 1, math.nan), side="right"),
        torch.searchsorted(g.abs().cumsum(1), g.abs()[:, :2] + 1),
        torch.searchsorted(g[0].abs().cumsum(0), 1.5),
        torch.bucketize(g.masked_fill(h > 1, math.nan), torch.arange(77, dtype=h.dtype) / 32 - 1),
        torch.searchsorted(g.abs().repeat(1, 16).cumsum(1).round(), (9 * g).round(), right=True),
    )


@case
def reductions(h, w):
    g = on_grid(h)
    return (
        *g.max(1),
        g.amax(1) + g.amin(1) + g.min(1).values + g.max(),
        g.prod(1) + h.mean(1) + h.masked_fill(h == h.amin(), -math.inf).logsumexp(1),
        h.cumsum(1) + g.cumprod(1),
        h.var(1) + h.std(1, correction=0) + (0 * h).std(1),
        (g * (h[:, :1] > 0)).norm(dim=1) + g.norm(1, 1) + g.norm(3, 1) + g.norm(math.inf, 1),
    )


@case
def products(h, w):
    blocks = h.view(BATCH, 2, 3)
    return (
        torch.addmm(h, h, w, beta=0.5, alpha=2) + F.linear(h, w, w[0]),
        torch.baddbmm(blocks[..., :2], blocks, blocks.mT) + blocks @ w[:3, :2],
        h @ w[0] + torch.addmv(h[:, 0], h, w[1]) + h[0] @ h[1],
        torch.addr(w, h[0], h[1]) + torch.outer(h[2], h[3]) + h[0] @ w,
        torch.einsum("bi,bj->bij", h, h) + torch.einsum("...i,ij", h, w)[:, None],
        torch.einsum("bhi,hij,bhj->hb", blocks, w[:3].view(2, 3, 3), blocks),
        F.bilinear(h[:, :3], h[:, 3:], w.view(4, 3, 3)),
        torch.linalg.cross(blocks[:, 0], blocks[:, 1]),
    )


@case
def attention(h, w):
    x = h.view(BATCH, 1, 3, 2)
    return (
        F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True),
        F.scaled_dot_product_attention(x, x, x, attn_mask=w[:3, :3].detach() > 0),
    )


@case
def rearranging(h, w):
    return (
        torch.cat([h[:, 1::2], h[:, :0], h[:, -2:], *h.split([1, 5], 1)], 1),
        torch.stack(h.chunk(3, 1), 2).permute(0, 2, 1).flatten(1),
        h.roll(2, 1) + h.flip(1) + h[:, :2].repeat(1, 3) + h[:, :3].repeat_interleave(2, 1),
        sum(F.pad(h, (2, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")),
        F.pad(h, (-1, 2), value=0.5),
        h.unfold(1, 3, 2),
    )


@case
def matrices(h, w):
    eye = torch.eye(BATCH, WIDTH, dtype=h.dtype)
    line = torch.linspace(0, 1, WIDTH, dtype=h.dtype) + torch.arange(2, 14, 2)
    return (
        h.tril(1) + 2 * h.triu(-1) + eye * h + line * h + torch.full_like(h, 2),
        h.diagonal(1) + h[:, :4].trace(),
        torch.diag_embed(h, -1),
    )


@case
def in_place(h, w):
    a = h * 2
    left = a[:, :3]
    a[:, 1::2] = h[:, :3].sin()
    left.mul_(w[0, :3])
    a.t()[5] += 1
    a.view(BATCH, 2, 3)[:, 1].tanh_()
    b = h.clone()
    b[b > 0.5] = 0
    b[b[:, 0] < 0] = w[1]
    b.diagonal().zero_()
    c = torch.zeros_like(h)
    c[:, 0] = h[:, 1]
    return a, left, b.unsqueeze_(1), c.add_(h).clamp_(-1, 1)


@case
def reading_by_index(h, w):
    best = h.argmax(1)
    return (
        h.gather(1, best[:, None]),
        w.index_select(0, best) + w[best - WIDTH] + F.embedding(best, w, padding_idx=2),
        h[torch.arange(BATCH), best],
        h[:, best],
    )


@case
def writing_by_index(h, w):
    best = h.argmax(1, keepdim=True)
    columns = torch.arange(1, WIDTH, 3)
    stored = h.clone()
    stored[torch.arange(BATCH), best[:, 0]] = w[0, :BATCH]
    return (
        h.scatter(1, best, 2.0) + h.scatter(1, best, h[:, :1]) + h.scatter_add(1, best, h[:, 1:2]),
        h.index_add(1, columns, h[:, :2], alpha=2) + h.index_copy(1, columns, h[:, 2:4]),
        h.index_fill(1, columns, 3) + h.index_fill(1, columns, w[0, 0]),
        h.select_scatter(h[:, 0], 1, -1) + h.slice_scatter(h[:, :2], 1, 1, 5, 2),
        stored,
    )


@case
def norms(h, w):
    mean, variance = w[2].detach(), w[3].detach().exp()
    return (
        F.layer_norm(h, (WIDTH,), w[0], w[1]) + F.rms_norm(h, (WIDTH,), w[0]),
        F.group_norm(h, 2, w[0], w[1]) + F.normalize(h),
        F.batch_norm(h, mean, variance, w[0], w[1]),
        F.batch_norm(h, None, None, training=True),
    )


@case
def losses(h, w):
    target = w[:BATCH]
    labels = h.argmin(1)
    return (
        F.mse_loss(h, target) + F.l1_loss(h, target, reduction="sum"),
        F.smooth_l1_loss(h, target, beta=0.5) + F.huber_loss(h, target, delta=0.5),
        F.cross_entropy(h, labels, weight=w[0].detach().exp(), ignore_index=2, reduction="none"),
        F.cross_entropy(h, labels),
        F.binary_cross_entropy(h.sigmoid(), target.sigmoid(), reduction="none"),
        F.binary_cross_entropy_with_logits(on_grid(h), target.sigmoid()),
    )


def image_of(h, w):
    return (h[:, :, None] * w[0]).sin().view(BATCH, 2, 3, 6)


@case
def convolutions(h, w):
    image = image_of(h, w)
    return (
        F.conv1d(h.view(BATCH, 2, 3), w.view(6, 2, 3), w[0], padding=1),
        F.conv2d(image, w.view(6, 1, 2, 3), stride=(1, 2), padding=1, dilation=(2, 1), groups=2),
        F.conv_transpose2d(image, w.view(2, 3, 2, 3), stride=2, padding=1, output_padding=1),
    )


@case
def pooling(h, w):
    image = image_of(h, w)
    return (
        *F.max_pool2d(on_grid(image), 3, 2, 1, ceil_mode=True, return_indices=True),
        F.avg_pool2d(image, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(image, 3, 2, 1, count_include_pad=False),
        F.adaptive_avg_pool2d(image, (1, 3)),
        F.max_pool1d(h[:, None], 2) + F.avg_pool1d(h[:, None], 2),
    )


@case
def cells(h, w):
    def weights(gates):
        stacked = torch.cat([w.roll(i, 1) for i in range(gates)])
        return stacked, stacked.sin(), stacked[:, 0], stacked[:, 1]

    return (
        *torch.lstm_cell(h, (h.sin(), h.cos()), *weights(4)),
        torch.gru_cell(h, h.sin(), *weights(3)),
        torch.rnn_relu_cell(h, h.sin(), *weights(1)),
    )


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v, threshold):
        ctx.save_for_backward(v - threshold)
        return (v > threshold).to(v.dtype)

    @staticmethod
    def backward(ctx, grad):
        (excess,) = ctx.saved_tensors
        grad = grad.clone()
        grad[excess.abs() > 1] = 0
        return grad, -grad


@case
def cut_and_custom_gradients(h, w):
    with torch.no_grad():
        scale = h.abs().amax(1, keepdim=True).add_(1)
    return Spike.apply(h, w[0]), h * h.detach(), h / scale


def regular(h):
    """A batch of 2 by 2 matrices, whose rows need swapping."""
    return h[:, :4].view(BATCH, 2, 2).tanh() + 3 * torch.eye(2, dtype=h.dtype).flip(0)


def definite(h):
    return h.T @ h + torch.eye(WIDTH, dtype=h.dtype)


@case
def solves(h, w):
    sides, wide = h.view(BATCH, 2, 3), definite(h) + w
    return (
        torch.linalg.solve(regular(h), sides) + torch.linalg.solve(regular(h)[0], sides),
        torch.linalg.solve(regular(h), h[:, 4:]),
        torch.linalg.solve(wide, h, left=False) + torch.linalg.solve(w, h.T).T,
        torch.linalg.inv(regular(h)),
    )


@case
def factors(h, w):
    lower = torch.linalg.cholesky(definite(h))
    upper = torch.linalg.cholesky(definite(w), upper=True)
    full = w + 9 * torch.eye(WIDTH, dtype=h.dtype)
    return (
        torch.cholesky_solve(h.T, lower) + torch.cholesky_solve(h.T, upper, upper=True),
        torch.cholesky_solve(h[..., None], full),
        torch.linalg.solve_triangular(full * lower[0, 0], h, upper=True, left=False),
        torch.linalg.solve_triangular(w, h[..., None], upper=False, unitriangular=True),
    )


@case
def determinants(h, w):
    singular = torch.stack([h[:, :2], h[:, :2]], 1)
    return (
        torch.linalg.det(regular(h)) + torch.linalg.det(singular),
        *torch.linalg.slogdet(h.T @ h / 9 + w),
        torch.logdet(definite(h)),
    )


@case
def complex_numbers(h, w):
    z, pole = torch.complex(h, h.flip(1)), torch.polar(w[0], w[1])
    results = (
        (z * pole + h - 0.5j).exp() / (2 + z.conj() ** 2),
        z @ torch.complex(w, w.T) + z @ w.to(z.dtype) + torch.vdot(z[0], z[1]),
        z.log() * z.sgn() + z.abs() * z.angle() + z.conj().imag,
        torch.where(h > 0, z, pole).roll(1, 1).cumsum(0).mean(0) / torch.linalg.vector_norm(z),
        torch.view_as_complex(h.view(BATCH, 3, 2)).to(torch.complex128).reciprocal(),
    )
    return (*map(torch.view_as_real, results), z.real)


@case
def ordering(h, w):
    tied = on_grid(h)
    return (
        *tied.sort(dim=1, descending=True, stable=True),
        *h.topk(3),
        *h.topk(2, dim=0, largest=False),
        h.argsort(0),
        *h.median(1),
        tied.median(),
        *tied.cummax(1),
        *tied.cummin(0),
        h.logcumsumexp(1),
    )


@case
def special_functions(h, w):
    return (
        (4 * h).lgamma() + (h * h + 12).lgamma(),
        (h.abs() + 0.1).digamma() + (0.4 * h.tanh() - 2.5).digamma(),
        (0.99 * h.tanh()).erfinv(),
        torch.special.log_ndtr(15 * h) / 100,
    )


@case
def scattered_reductions(h, w):
    index, tied = (h.detach().abs() * 3).long() % WIDTH, on_grid(h)
    base = on_grid(w[:BATCH])
    return (
        *[
            base.scatter_reduce(1, index, tied, kind, include_self=includes)
            for kind in ("sum", "prod", "mean", "amax")
            for includes in (True, False)
        ],
        base.scatter_reduce(1, index, tied, "amin"),
        w.scatter_add(1, index[:3, :2], h[:3, :2]),
        w.scatter(0, index[:1, :4], h[:1, :4]),
    )


@case
def resampling(h, w):
    image = h.view(1, 2, 3, 4)
    return (
        F.interpolate(image, scale_factor=2),
        F.interpolate(image, size=(5, 3), mode="nearest-exact"),
        F.interpolate(h[:, None], scale_factor=1.5, mode="linear"),
        F.interpolate(image, size=(2, 7), mode="bilinear", align_corners=True),
        F.interpolate(image[None], size=(3, 2, 5), mode="trilinear"),
        F.pixel_unshuffle(F.pixel_shuffle(h.view(4, 3, 2), 2).sin(), 2),
        F.unfold(image, 2, dilation=(1, 2), padding=1, stride=(2, 1)),
    )


def with_host_calls(h, w):
    spectrum = torch.fft.rfft(h) * torch.fft.rfft(w[0])
    return torch.fft.irfft(spectrum), torch.linalg.svdvals(h), h.kthvalue(2).indices


def python_scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, tuple(torch.stack(column) for column in zip(*ys, strict=True))


def fused_scan(step, carry, xs):
    return loopfuse.scan(step, carry, xs, strict=True)


def around(scan, function):
    """A loop with the case on its recurrence, as a function of a state, inputs and a weight."""

    def loop(initial, xs, w):
        def step(h, x):
            results = tuple(function(h + x, w))
            # Every result feeds the carry, so that none can be left to PyTorch.
            feedback = sum(y.to(h.dtype).mean() for y in results)
            return torch.tanh(h + x + torch.atan(feedback)), results

        return scan(step, initial, xs)

    return loop


def values_and_gradients(scan, function):
    generator = torch.Generator(torch.get_default_device()).manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator)

    leaves = draw(BATCH, WIDTH), draw(STEPS, BATCH, WIDTH), draw(WIDTH, WIDTH)
    final, ys = around(scan, function)(*(leaf.requires_grad_() for leaf in leaves))
    loss = sum((y * draw(*y.shape)).sum() for y in (final, *ys) if y.is_floating_point())
    return final, ys, torch.autograd.grad(loss, leaves, materialize_grads=True)


def check_case(function, host_calls=0):
    collector = Collector()
    with observed_by(collector):
        found = values_and_gradients(fused_scan, function)
    (loop,) = collector.loops.values()
    assert loop.fused, loop.reason
    assert len(loop.host_calls) == host_calls, loop.host_calls
    expected = values_and_gradients(python_scan, function)
    torch.testing.assert_close(found, expected, rtol=1e-10, atol=1e-10)
