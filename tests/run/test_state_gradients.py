"""Hooks, `retain_grad` and `autograd.grad` on tensors that a fused loop hands out."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import loopfuse
from oracle import assert_same_use, randn

STEPS = 12


def lstm_like(xs, w):
    h = c = torch.zeros_like(xs[0])
    hs, cs, gates, ys = [], [], [], []
    for x in xs:
        cs.append(c)
        gate = torch.sigmoid(x + h @ w)
        c = gate * c + (1 - gate) * x
        h = torch.tanh(c)
        hs.append(h)
        gates.append(gate)
        ys.append((h * h).sum(1))
    return {"hs": hs, "cs": cs[1:], "gates": gates, "ys": ys, "last": [h, c]}


def with_moved_calls(xs, w):
    h, hs, drives, ys = xs[0], [], [], []
    for x in xs:
        drive = torch.sinc(2 + (x @ w).sin())
        h = torch.tanh(drive + h @ w)
        hs.append(h)
        drives.append(drive)
        ys.append(h.sinc()[:, 0])
    return {"hs": hs, "drives": drives, "ys": ys}


def with_a_branch_and_an_edit(xs, w):
    h, hs, views, ys = xs[0] @ w, [], [], []
    for t, x in enumerate(xs):
        if t % 2:
            h = x + h @ w
            h.mul_(0.5)
        view = h.unsqueeze(1)
        hs.append(h)
        views.append(view)
        ys.append(view.sin().sum((1, 2)))
    return {"hs": hs, "views": views, "ys": ys}


LOOPS = [lstm_like, with_moved_calls, with_a_branch_and_an_edit]
LOSSES = {
    "all steps": lambda out: torch.stack(out["ys"]).sum() + torch.stack(out["hs"]).sin().sum(),
    "last state": lambda out: out["hs"][-1].pow(2).sum(),
    "one middle step": lambda out: out["ys"][5].sum(),
}


def run(loop):
    xs, w = randn(STEPS, 3, 4), randn(4, 4)
    out = loop(xs, w)
    return out, [tensor for tensors in out.values() for tensor in tensors], w


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("loop", LOOPS)
def test_retain_grad(loop, loss):
    def use(loop):
        out, tensors, w = run(loop)
        for tensor in tensors:
            tensor.retain_grad()
        loss(out).backward(retain_graph=True)
        loss(out).backward()
        return [tensor.grad for tensor in tensors], w.grad

    assert_same_use(loop, use)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_hooks_that_read_are_called_as_in_eager(loss):
    def use(loop):
        out, _, w = run(loop)
        seen = []
        for t, h in enumerate(out["hs"]):
            h.register_hook(lambda gradient, t=t: seen.append((t, gradient.clone())))
            h.register_hook(lambda gradient: gradient.clamp(-1e9, 1e9))
            h.register_hook(lambda gradient: seen.append("removed")).remove()
        total = loss(out)
        del out, h
        total.backward()
        return seen, w.grad

    assert_same_use(lstm_like, use)


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("loop", LOOPS)
def test_autograd_grad(loop, loss):
    def use(loop):
        out, tensors, w = run(loop)
        alone = torch.autograd.grad(loss(out), out["hs"][3], retain_graph=True)
        return alone, torch.autograd.grad(loss(out), [*tensors, w], allow_unused=True)

    assert_same_use(loop, use)


def test_a_state_that_the_loss_does_not_use_raises_as_in_eager():
    out, _, _ = run(loopfuse.compile(lstm_like, strict=True))
    with pytest.raises(RuntimeError, match="not have been used"):
        torch.autograd.grad(out["hs"][3].sum(), out["hs"][7])


def test_backward_with_inputs():
    def use(loop):
        out, _, w = run(loop)
        out["hs"][-1].sum().backward(inputs=[out["hs"][4]])
        return out["hs"][4].grad, w.grad

    assert_same_use(lstm_like, use)


def test_a_penalty_on_the_gradient_at_a_state():
    def use(loop):
        out, _, w = run(loop)
        (slope,) = torch.autograd.grad(out["hs"][-1].sum(), out["hs"][4], create_graph=True)
        return torch.autograd.grad(slope.pow(2).sum(), w)

    assert_same_use(lstm_like, use)


def test_backward_in_two_stages_needs_no_retain_graph():
    def use(loop):
        out, _, w = run(loop)
        h = out["last"][0]
        h.backward(torch.autograd.grad(h.sin().sum(), h))
        return w.grad

    assert_same_use(lstm_like, use)


def test_hooks_may_change_the_gradients_at_the_last_states():
    def use(loop):
        out, _, w = run(loop)
        for state in out["last"]:
            state.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
        LOSSES["all steps"](out).backward()
        return w.grad

    assert_same_use(lstm_like, use)


def test_a_hook_may_change_the_gradient_at_an_output_that_no_step_uses():
    def use(loop):
        out, _, w = run(loop)
        out["ys"][4].register_hook(lambda gradient: 3 * gradient)
        LOSSES["all steps"](out).backward()
        return w.grad

    assert_same_use(lstm_like, use)


@pytest.mark.parametrize(
    "hook", [lambda g: 2 * g, lambda g: g.mul_(2), lambda g: (g.mul_(2), None)[1]]
)
def test_a_hook_that_changes_the_gradient_at_a_middle_state_raises(hook):
    out, _, _ = run(loopfuse.compile(lstm_like, strict=True))
    out["hs"][4].register_hook(hook)
    with pytest.raises(RuntimeError, match=r"loopfuse.*Register the hook inside the loop"):
        out["hs"][-1].sum().backward()


def test_a_state_that_was_edited_is_another_tensor():
    def linear(xs, w):
        h, hs = xs[0], []
        for x in xs:
            h = 0.5 * h.sin() + x * w[0]
            hs.append(h + 0)
            h = h + 0.1 * hs[-1]
        return {"hs": hs}

    def use(loop):
        out, _, w = run(loop)
        seen, h = [], out["hs"][4].mul_(2)
        h.retain_grad()
        h.register_hook(lambda gradient: seen.append(gradient) or 3 * gradient)
        torch.stack(out["hs"]).sin().sum().backward()
        return seen, h.grad, w.grad

    assert_same_use(linear, use)


def test_states_that_were_stacked_first():
    def both(xs, w):
        h, ys = xs[0], []
        for x in xs:
            h = torch.tanh(x + h @ w)
            ys.append(h * 2)
        return {"stack": [torch.stack(ys)], "ys": ys}

    def use(loop):
        out, _, _ = run(loop)
        return torch.autograd.grad(out["stack"][0].sin().sum(), out["ys"])

    assert_same_use(both, use)


def test_the_graph_is_freed_without_the_garbage_collector():
    compiled = loopfuse.compile(lstm_like, strict=True)
    run(compiled)
    gc.collect()
    gc.disable()
    try:
        out, tensors, w = run(compiled)
        out["hs"][3].register_hook(lambda gradient: None)
        alive = [weakref.ref(tensor) for tensor in (*tensors, w)]
        del out, tensors, w
        assert not any(reference() is not None for reference in alive)
    finally:
        gc.enable()


def listed_views(xs, w):
    state, packed, halves, seen = xs[0] @ w, [], [], []
    for t in range(len(xs)):
        x = xs[t]
        state = torch.tanh(x + state @ w)
        first, second = state.chunk(2, 1)
        state = state + 0 * torch.cat([first * second, first], 1)
        packed.append(torch.tanh(first.sum(1)))
        halves.append(first)
        seen.append(x)
    return packed, halves, seen


def plain_states(xs, w):
    h, hs = xs[0], []
    for x in xs:
        h = torch.tanh(x + h @ w)
        hs.append(h)
    return hs


def stack_and_last(xs, w):
    h, hs = xs[0], []
    for x in xs:
        h = torch.tanh(x + h @ w)
        hs.append(h)
    return torch.stack(hs), h


def test_a_view_gets_its_uses_outside_the_loop_too():
    def use(model):
        packed, halves, seen = model(randn(STEPS, 3, 4), randn(4, 4))
        loss = packed[-1].sum() + halves[4].square().sum() + seen[5].sin().sum()
        asked = torch.autograd.grad(loss, [halves[4], seen[5]], retain_graph=True)
        halves[4].retain_grad()
        seen[5].retain_grad()
        loss.backward()
        return asked, halves[4].grad, seen[5].grad

    assert_same_use(listed_views, use)


@pytest.mark.parametrize("model", [plain_states, stack_and_last])
@pytest.mark.parametrize("scale", [1e30, torch.inf])
def test_a_hook_may_clip_any_gradient_at_the_last_state(model, scale):
    def use(model):
        w = randn(4, 4)
        result = model(randn(STEPS, 3, 4), w)
        result[-1].register_hook(lambda gradient: gradient.clamp(-1, 1))
        (result[-1].sum() * scale + result[0].sum()).backward()
        return w.grad

    assert_same_use(model, use)


def test_a_hook_on_the_last_state_under_transforms():
    def use(model):
        xs, w = randn(STEPS, 3, 4, grad=False), randn(4, 4)

        def loss(w):
            last = model(xs, w)[-1]
            last.register_hook(lambda gradient: 2 * gradient)
            return last.sum()

        last = model(xs, w)[-1]
        last.register_hook(lambda gradient: None)
        rows = torch.eye(12, dtype=w.dtype).view(12, 3, 4)
        return torch.func.grad(loss)(w), torch.autograd.grad(last, w, rows, is_grads_batched=True)

    assert_same_use(plain_states, use)


def test_a_second_derivative_at_a_state_raises():
    xs = randn(STEPS, 3, 4)
    hs = loopfuse.compile(plain_states, strict=True)(xs, randn(4, 4))
    (at_state,) = torch.autograd.grad(hs[-1].square().sum(), hs[5], create_graph=True)
    with pytest.raises(RuntimeError, match="loopfuse cannot give a second derivative"):
        torch.autograd.grad(at_state.sum(), hs[5])
    (at_input,) = torch.autograd.grad(hs[-1].sum(), xs, create_graph=True)
    hs[5].retain_grad()
    with pytest.raises(RuntimeError, match="loopfuse cannot give a second derivative"):
        at_input.square().sum().backward()


def test_inputs_that_numpy_may_have_refilled_are_not_read_again():
    xs, w = randn(STEPS, 3, 4, grad=False), randn(4, 4)
    hs = loopfuse.compile(plain_states, strict=True)(xs, w)
    xs.numpy()[1:] = 1
    with pytest.raises(RuntimeError, match=r"loopfuse needs the inputs.*NumPy"):
        torch.autograd.grad(hs[-1].sum(), w, create_graph=True)


def test_threads_ask_about_one_graph():
    def use(model):
        hs = model(randn(STEPS, 3, 4), randn(4, 4))

        def ask(i):
            return torch.autograd.grad(hs[6 + i % 4].sum(), hs[i % 3 + 2], retain_graph=True)

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(ask, range(48)))

    assert_same_use(plain_states, use)


def test_gradient_edges_and_hooks_on_several_states():
    def use(loop):
        hs, seen = loop(randn(STEPS, 3, 4), randn(4, 4))["hs"], []
        edges = [torch.autograd.graph.get_gradient_edge(hs[step]) for step in (5, -1)]
        loss = hs[-1].sum() + hs[5].sum()
        found = torch.autograd.grad(loss, edges, retain_graph=True)
        torch.autograd.graph.register_multi_grad_hook([hs[5], hs[9]], seen.append)
        loss.backward()
        return found, seen

    assert_same_use(lstm_like, use)
