"""The lines that a random cell is made of.

A template takes tensors `a` and `b`, axes `d` and `e` of `a`, a small count `k` and a size `n`.
One that PyTorch rejects for the chosen operands is drawn again.
"""

import math

import torch
import torch.nn.functional as F


def templates(text):
    return text.strip().replace("\n", "; ").split("; ")


ELEMENTWISE = templates("""
{a} + {b}; {a} - {b}; {a} * {b}; {a} / ({b} * {b} + 1); 0.5 * {a} + t / 8; {a}.tanh()
{a}.sigmoid(); {a}.sin(); ({a} * {a} + 1).log(); {a}.tanh().exp(); F.softplus({a}); F.gelu({a})
{a}.detach(); {a} ** 2; {a} * (t % 3); {a} * weight(*{a}.shape[{d}:]); {a} + weight(); {a}.erf()
({a} * {a} + 0.5) ** {b}.tanh(); {a}.clone().mul_({b}.detach()); {a}.expand_as({b})
({a}.sin() if t % 2 else {a} * 0.5); {a} + weight(*{a}.shape[:{d}], *[1] * ({a}.dim() - {d}))
{a} * mask; torch.where(mask, {a}, {b}); {a} + counts; {a} * (counts // 2 % 3); {a} * singles
({a} * singles.mul(2).floor()).masked_fill(~mask | (counts < 0), 0.5)
""")

# Rounding to float32 would move a few elements across each threshold.
THRESHOLDS = templates("""
torch.where({a} > 0.123, {a}, {b}); {a} * ({b} < 0.321); torch.maximum({a}, {b} + 0.017)
{a}.clamp(-1.9, 2.1); ({a} > 0.2).long().cumsum({d}) * 0.25 + {a}; {a}.detach().float() * {b}
{a} * (({a} > 0.123) ^ ({b} < 0.321)).float(); {a} + ({b} > 0.123).sum({d}, keepdim=True)
{a} * ({b} > 1.7).any({d}, keepdim=True); {a} + ({b} > 0.123).int() * 3 // 2
{a}.gather({d}, ({a} > 0.123).long() % {a}.size({d})); {a}.amax({d}, keepdim=True) + {b}
{a}.scatter_add({d}, ({a} > 0.123).long() % {a}.size({d}), {a})
""")

# In one dtype, whatever the case's, so that both of its precisions get the same numbers.
DRAWS = templates("""
{a} + 0.1 * torch.randn({a}.shape); {a} * torch.rand({a}.shape[{d}:]); F.dropout({a}, 0.25)
{a} * torch.randint(1, 3, ()); ({a} + torch.rand(1) if t % 2 else {a})
""")

REDUCTIONS = templates("""
{a}.sum({d}); {a}.mean({d}, keepdim=True); {a}.sum(); {a}.logsumexp({d}); {a}.softmax({d})
{a}.var({d}, correction=0); F.layer_norm({a}, {a}.shape[-1:], eps=0.1); {a}.mean(({d}, {e}))
{a} - {a}.mean({d}, keepdim=True); ({a} * {b}).mean({d}, keepdim=True)
{a}.mean({d}) + {a}.mean({e})
{a}.unsqueeze(-1) * weight({k}); {a}.mean(-1, keepdim=True) * {b}.mean(-2, keepdim=True)
""")

MOVES = templates("""
{a}.transpose({d}, {e}); {a}.flatten({d}); {a}.unsqueeze({d}); {a}.squeeze({d}); {a}.flip({d})
{a}.roll({k}, {d}); {a}.narrow({d}, 1, {k}); {a}.select({d}, {k}); {a}[..., ::2]; {a}[1::{k}]
{a}.reshape(-1, {k}); {a}.reshape({b}.shape); {a}.repeat_interleave({k}, {d}); {a}.cumsum({d})
torch.cat([{a}, {b}], {d}); torch.stack([{a}, {b}], {d}); {a}.chunk({k}, {d})[-1]
F.pad({a}, ({k}, 1)); {a}.index_select({d}, torch.tensor([0, {k}, 0])); edited({a}, {d}, {b})
torch.cat([{a}.narrow({d}, 0, 0), {a}], {d}); {a}.unfold({d}, {k}, 1)
""")

PRODUCTS = templates("""
{a} @ {b}; {a} @ {b}.mT; {a}.mT @ {b}; {a} @ weight({n}, {a}.size(-1)).T
{a} @ weight({a}.size(-1), {n}); weight({n}, {a}.size(-2)) @ {a}
F.linear({a}, weight({n}, {a}.size(-1)), weight({n}))
F.linear(torch.cat([{a}, {b}], -1), weight({n}, {a}.size(-1) + {b}.size(-1)))
""")

GATES = templates("""
gated({a}.chunk({k} + 1, {d})); gated(({a} + {b}).sigmoid().chunk({k} + 1, -1))
gated(({a} * weight({a}.size(-1))).tanh().split(16 * {k}, -1)); F.glu({a} * {b}, {d})
gated(F.linear({a}, weight(4 * {n}, {a}.size(-1)), weight(4 * {n})).sigmoid().chunk(4, -1))
gated(torch.cat([{a}, {b}], {d}).sin().chunk(2, {d})); {a}[..., :16] * {b}[..., -16:]
gated(torch.where(mask, {a}, {b}).unbind({d})[:4]); torch.cat({a}.sin().chunk(2, {d})[::-1], {d})
""")

LINEAR_ALGEBRA = templates("""
torch.linalg.solve(definite({a}), {b}); torch.linalg.solve(definite({a}), {a}) * {b}.mean()
torch.linalg.cholesky(definite({a})); torch.linalg.inv(definite({a}).flip(-1)) @ {a}
torch.cholesky_solve({a}, torch.linalg.cholesky(definite({a}))); definite({a}).logdet()
torch.linalg.solve_triangular(definite({a}), {a}, upper={k} > 1); definite({a}).det()
torch.linalg.solve(definite(weight({a}.size(-2), {n})), {a})
""")

COMPLEX = templates("""
(torch.complex({a}, {a}.sin()) * torch.polar({b} * {b} + 1, {b})).real; ({a} + 2j).abs()
torch.view_as_real((1j * {a}).exp() / ({b} + 2j)); (({a} + 2j).conj() * {b}).sum({d}).imag
(({a} + 0.5j) @ torch.complex(weight({a}.size(-1), {n}), weight({a}.size(-1), {n}))).imag
({a} + 2j).angle(); torch.cat([{a} * 1j, {b}], {d}).flip({e}).imag
""")

# Their values have no jumps, so ties and rounding do not matter to them.
OTHER_NATIVE = templates("""
{a}.logcumsumexp({d}); ({a} * {a} + 0.5).lgamma(); ({a} * {a} + 0.5).digamma()
({a}.tanh() / 2).erfinv(); torch.special.log_ndtr({a}); F.interpolate({a}, scale_factor={k})
F.interpolate({a}, size={n}, mode='linear'); F.pixel_shuffle({a}, 2); F.unfold({a}, 2, padding=1)
F.batch_norm({a}, None, None, training=True, eps=0.1); F.scaled_dot_product_attention({a}, {b}, {b})
torch.func.grad(lambda y: (y.sin() * {b}).tanh().sum())({a})
torch.func.jvp(lambda y: y.softmax({d}), ({a}.clone(),), ({a}.cos(),))[1]
""")

SELECTIONS = templates("""
{a}.sort({d}).values; {a}.topk({k}, {d}).values; {a}.median({d}).values; {a}.cummax({d}).values
{a}.scatter_reduce({d}, ({a} > 0.123).long() % {a}.size({d}), {a}.sin(), 'mean')
{a}.scatter_reduce({d}, ({a} > 0.123).long() % {a}.size({d}), {a}.sin(), 'amax')
""")

HOST_CALLS = templates("""
{a}.sinc(); torch.fft.irfft(torch.fft.rfft({a}, dim={d}) * 0.5j, {a}.size({d}), {d})
torch.linalg.matrix_exp(-definite({a})); torch.special.i0e({a} * {a} + {b}.exp())
""")


def definite(a):
    a = a.tanh()
    return a @ a.mT / a.size(-1) + torch.eye(a.size(-2), dtype=a.dtype)


def convolution(rng, shape):
    axes, channels = len(shape) - 2, shape[1]
    groups = rng.choice([1, 1, *(g for g in range(1, channels + 1) if channels % g == 0)])
    outputs = rng.choice([1, 2, 4, 5, 6, 8, 13, 17, channels // groups, channels // groups])
    size = [rng.choice([1, 2, 3, 3, 3, 5 if axes < 3 else 2]) for _ in range(axes)]
    stride, dilation = ([rng.choice([1, 1, 1, 1, 2, 3]) for _ in size] for _ in range(2))
    padding = [rng.choice([0, 1, s // 2, s // 2]) for s in size]
    bias = rng.choice(["None", f"weight({groups * outputs})"])
    if rng.random() < 0.25:
        filters = f"weight(*{[channels, outputs, *size]})"
        extra = [rng.randrange(s) for s in stride]
        settings = f"{stride}, {padding}, {extra}, {groups}, {dilation}"
        return f"F.conv_transpose{axes}d({{a}}, {filters}, {bias}, {settings})"
    if rng.random() < 0.3:
        stride, padding = 1, "'same'"
    filters = f"weight(*{[groups * outputs, channels // groups, *size]})"
    if rng.random() < 0.1:
        filters += " * {b}.mean()"
    return f"F.conv{axes}d({{a}}, {filters}, {bias}, {stride}, {padding}, {dilation}, {groups})"


def pooling(rng, shape, kind):
    size = rng.choice([2, 3])
    settings = f"{size}, {rng.randint(1, size)}, {rng.randint(0, 1)}"
    return f"F.{kind}_pool{len(shape) - 2}d({{a}}, {settings}, ceil_mode={rng.random() < 0.3})"


def unfolded_product(rng, shape):
    """Windows that are taken by hand, perhaps repeated, and multiplied in any arrangement."""
    text, shape = "{a}", list(shape)
    for axis in rng.sample(range(1, len(shape)), rng.randint(1, 2)):
        size, step = min(rng.randint(2, 3), shape[axis]), rng.choice([1, 1, 2])
        text += f".unfold({axis}, {size}, {step})"
        shape[axis] = (shape[axis] - size) // step + 1
        shape.append(size)
    if rng.random() < 0.4:
        shape.append(2)
        text += f".unsqueeze(-1).expand({shape})"
    order = list(range(len(shape)))
    for _ in range(rng.randint(1, 3)):
        order.insert(rng.randint(1, len(order)), order.pop(rng.randrange(1, len(order))))
    sizes, first = [shape[axis] for axis in order], rng.randint(1, 2)
    second = rng.randint(first + 1, min(first + 2, len(order) - 1))
    batch, rows = math.prod(sizes[:first]), math.prod(sizes[first:second])
    matrices = f"{text}.permute({order}).reshape({batch}, {rows}, -1)"
    return rng.choice([f"weight(6, {rows}) @ {matrices}", f"{matrices} @ {matrices}.mT / 16"])


def windows(rng, shape, thresholds):
    """A template that slides windows over an `a` with this shape."""
    if not 3 <= len(shape) <= 5 or 0 in shape:
        return "{a}.unsqueeze(-1)"
    kind = rng.random()
    if kind < 0.65:
        return convolution(rng, shape)
    if kind < 0.85:
        return unfolded_product(rng, shape)
    return pooling(rng, shape, rng.choice(["avg", "max"]) if thresholds else "avg")


def edited(a, axis, b):
    a = a.clone()
    a.select(axis, 0).add_(b.mean())
    return a


def gated(parts):
    result = parts[0]
    for part in parts[1:]:
        result = result.sin() * part + part
    return result


def fitted(value, like):
    """The value, brought to the shape of a state and into a range that keeps the loop stable."""
    if value.shape != like.shape and value.shape[:1] == like.shape[:1]:
        value = value.unsqueeze(-1).flatten(1).mean(1).view(len(like), *[1] * (like.dim() - 1))
    elif value.shape != like.shape:
        value = value.mean()
    return 0.4 * like + 0.3 * value.tanh()


SCOPE = {
    "torch": torch,
    "F": F,
    "edited": edited,
    "gated": gated,
    "fitted": fitted,
    "definite": definite,
}
