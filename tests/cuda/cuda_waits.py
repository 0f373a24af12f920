"""What a GPU punishes and a CPU does not: waits, and ops that fail. For host_device.py."""

import pytest
import torch
import torch.nn.functional as F

import host_device
import loopfuse
from cuda_models import on_the_gpu
from oracle import assert_same, fallbacks, fusing, outcome, randn

STEPS = 48


def plain(xs, h, w):
    outputs = []
    for x in xs:
        h = torch.tanh(0.5 * h @ w + x)
        outputs.append(h)
    return torch.stack(outputs)


def without_the_first_steps(xs, h, w):
    outputs = []
    for x in xs:
        h = torch.tanh(h @ w + x)
        outputs.append(h)
    return torch.stack(outputs[5:])


def by_uneven_positions(xs, h, w):
    for t in range(STEPS):
        h = torch.tanh(h @ w + xs[t % 5])
    return h


def with_the_time(xs, h, w):
    for t in range(STEPS):
        h = torch.tanh(h @ w + xs[t] * (t * 0.1))
    return h


def with_bags(xs, h, w):
    bags = torch.ones(STEPS, 3, 2, dtype=torch.int64, device=h.device)
    for x, bag in zip(xs, bags):
        h = torch.tanh(h @ w + x + F.embedding_bag(bag, w.detach()))
    return h


def into_a_ring(xs, h, w):
    ring = h.new_zeros(5, *h.shape)
    for t in range(STEPS):
        h = torch.tanh(h @ w + xs[t])
        ring[t % 5] = h
    return ring


def with_a_check(xs, h, w):
    for x in xs:
        h = torch.tanh(h @ w + torch.distributions.Normal(h, x.exp()).log_prob(x))
    return h


def arguments():
    return on_the_gpu([randn(STEPS, 3, 4), randn(3, 4), randn(4, 4) / 2])


def waits_of(loop, args):
    before = host_device.count("device_waits")
    result = loop(*args)
    gradients = torch.autograd.grad(result.sum(), args)
    return host_device.count("device_waits") - before, (result, gradients)


WITHOUT_WAITS = [plain, without_the_first_steps, by_uneven_positions, with_the_time, with_bags]


@pytest.mark.parametrize("default", ["cpu", "cuda"])
@pytest.mark.parametrize("loop", WITHOUT_WAITS)
def test_a_warm_call_does_not_wait(loop, default):
    fused, args = loopfuse.compile(loop, strict=True), arguments()
    with torch.device(default), fusing():
        outcome(fused, args)
        assert_same(waits_of(fused, args), waits_of(loop, args))
    assert waits_of(loop, args)[0] == 0


@pytest.mark.parametrize(
    ("loop", "fuses"),
    [
        (plain, True),
        (without_the_first_steps, True),
        (by_uneven_positions, True),
        (with_the_time, False),
        (into_a_ring, False),
        (with_a_check, False),
    ],
)
def test_a_users_graph_gets_no_more_waits_than_eager_has(loop, fuses, monkeypatch):
    fused, args = loopfuse.compile(loop), arguments()
    outcome(fused, args)
    expected = waits_of(loop, args)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with fallbacks() as messages:
        assert_same(waits_of(fused, args), expected)
    assert ["is being captured" in message for message in messages] == [True] * (not fuses)


def with_unlabelled_steps(xs, h, w):
    tokens = torch.tensor([[-100] * 3, [0, 1, 2], [3, 2, 1]] * (STEPS // 3), device=h.device)
    for t in range(STEPS):
        h = torch.tanh(h @ w + xs[t])
        if t % 3 != 0:
            h = h + F.embedding(tokens[t], w)
    return h


def with_missing_targets(xs, h, w):
    targets, loss = xs.detach().sigmoid(), h.new_zeros(())
    targets[::2] = -1
    for t in range(STEPS):
        h = torch.tanh(h @ w + xs[t])
        if t % 2 == 1:
            loss = loss + F.binary_cross_entropy(h.sigmoid(), targets[t])
    return loss


def far_into_a_history(xs, h, w):
    history, rows = h[None].repeat(200, 1, 1), torch.arange(3, device=h.device)
    for x in xs:
        h = torch.tanh(history[rows + 190, rows] @ w + x)
        history = torch.cat([history, h[None]])
    return h


def until_the_padding(xs, h, w):
    bags = torch.ones(STEPS, 3, 2, dtype=torch.int64, device=h.device)
    bags[40:] = -1
    for x, bag in zip(xs, bags):
        if bag[0, 0] < 0:
            break
        h = torch.tanh(h @ w + x + F.embedding_bag(bag, w))
    return h


@pytest.mark.parametrize(
    "loop", [with_unlabelled_steps, with_missing_targets, far_into_a_history, until_the_padding]
)
def test_no_op_fails_where_eager_does_not_go(loop):
    args, before = arguments(), host_device.count("device_asserts")
    with fallbacks():
        assert_same(outcome(loopfuse.compile(loop), args), outcome(loop, args))
    assert host_device.count("device_asserts") == before


def test_attention_in_half_precision():
    def flash(query, key, value, *options, scale=None):
        """As PyTorch's, it takes only halves."""
        assert query.dtype == torch.bfloat16
        result = (query @ key.mT / query.size(-1) ** 0.5).softmax(-1) @ value
        empty = query.new_empty(0)
        return result, empty, None, None, query.size(2), key.size(2), empty, empty, empty

    def loop(xs, h, memory):
        for x in xs:
            h = torch.tanh(torch._scaled_dot_product_flash_attention(h, memory, memory)[0] + x)
        return h

    shapes = [(30, 3, 2, 1, 8), (3, 2, 1, 8), (3, 2, 5, 8)]
    args = [torch.randn(shape).to("cuda", torch.bfloat16) for shape in shapes]
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", flash, "CUDA")
        with fusing(30):
            found = loopfuse.compile(loop, strict=True)(*args)
        torch.testing.assert_close(found, loop(*args), rtol=0, atol=0.05)
