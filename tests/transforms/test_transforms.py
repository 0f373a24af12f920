"""Forward mode, vmap and higher derivatives of fused loops, against eager in float64."""

import itertools

import pytest
import torch
from torch import func

import field_workloads as fields
import loopfuse
import workloads
from oracle import assert_fuses, fallbacks, fusing, randn
from transforms import TRANSFORMS, as_function, assert_close, assert_transform_fuses

MAIN = ["jvp", "jacrev", "penalty", "jvp_of_grad", "backward_of_vmap", "per_sample_gradients"]


def check_model(name, model, xs, eager_steps=0):
    eager, tensors = as_function(model.double(), xs)
    compiled, _ = as_function(loopfuse.compile(model, strict=True), xs)
    assert_transform_fuses(name, eager, compiled, tensors, eager_steps)


def check_function(name, loop, *xs, eager_steps=0):
    tensors = tuple(x.detach() for x in xs)
    assert_transform_fuses(name, loop, loopfuse.compile(loop, strict=True), tensors, eager_steps)


def warnings_when_right(name, loop, *xs):
    tensors = tuple(x.detach() for x in xs)
    with fallbacks() as messages:
        assert_close(*(TRANSFORMS[name](f, tensors) for f in (loopfuse.compile(loop), loop)))
    return messages


RARER = {"hvp", "vmap_of_vmap", "jvp_of_jvp", "vectorized_hessian", "grad_of_vmap"}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.large if n in RARER else ()) for n in TRANSFORMS]
)
@pytest.mark.one_in(3)
def test_a_gated_cell(name):
    check_model(name, workloads.LSTM(8), randn(7, 3, 8))


MODELS = {
    "one_row": (lambda: workloads.RateNetwork(9), (8, 1, 9)),
    "lanes": (lambda: fields.Kalman(3, 2), (6, 11, 2)),
    "complex": (lambda: fields.LinearRecurrentUnit(5), (8, 3, 5)),
    "convolution": (lambda: workloads.ConvLSTM(2), (2, 5, 2, 4, 5)),
    "scatter": (lambda: fields.SparseCircuit(12, 3), (8, 3, 12)),
    "attention": (lambda: fields.AttentionDecoder(6), (7, 3, 6)),
    "matrix_state": (lambda: fields.DeltaRule(8, 2), (7, 3, 8)),
    "normalised": (lambda: workloads.LayerNormLSTM(6), (7, 3, 6)),
}
QUICK = {("one_row", "jvp"), ("lanes", "jvp"), ("complex", "penalty"), ("scatter", "jacrev")}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=() if (kind, name) in QUICK else pytest.mark.large)
        for kind in MODELS
        for name in MAIN
    ],
)
def test_other_fields(kind, name):
    torch.manual_seed(0)
    make, shape = MODELS[kind]
    check_model(name, make(), randn(*shape))


@pytest.mark.parametrize("name", ["penalty", "per_sample_gradients"])
def test_threads_add_up_their_shares(name):
    def loop(xs, w, bias):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h @ (w / 8).tanh() + bias + x)
        return (h,)

    check_function(name, loop, randn(30, 37, 48), randn(48, 48), randn(48))


@pytest.mark.parametrize("name", ["jvp", "vhp", "per_sample_gradients"])
def test_an_untaken_side_and_an_unused_step_give_no_nan(name):
    def loop(xs, w):
        h, ys = xs[0], []
        for t, x in enumerate(xs):
            h = torch.tanh(h @ w + x)
            if t % 2:
                h = (h + 4 * (t % 2) - 2).sqrt()
            ys.append(h)
        return (ys[5],)

    check_function(name, loop, randn(12, 2, 3), randn(3, 3))


@pytest.mark.parametrize("name", ["grad_of_vmap", "backward_of_vmap"])
def test_a_call_that_pytorch_makes_ahead_skips_unread_steps(name):
    def loop(w, xs):
        h = torch.zeros_like(xs[0])
        for t, x in enumerate(xs + gaps):
            if t % 3 != 1:
                h = torch.tanh(h @ w + x.sinc())
        return (h,)

    gaps = torch.tensor([0.0, torch.nan, 0.0] * 4).double()[:, None, None]
    check_function(name, loop, randn(3, 3), randn(12, 2, 3))


def test_a_second_derivative_skips_padding():
    def loop(xs, w):
        h, ys = xs[0], []
        for x in xs:
            h = torch.tanh(h @ w + x)
            ys.append(h)
        return (ys[5],)

    xs = randn(12, 2, 3, grad=False)
    xs[8:] = torch.nan
    found = TRANSFORMS["vhp"](loopfuse.compile(loop, strict=True), (xs, torch.eye(3).double()))
    assert all(part.isfinite().all() for part in found[1])
    check_function("vhp", loop, xs, randn(3, 3))


@pytest.mark.parametrize("name", ["jvp", "jacfwd", "jvp_of_jvp", "backward_of_jvp"])
def test_a_state_without_a_tangent_may_start_at_a_singular_point(name):
    def loop(w):
        now = before = torch.zeros_like(w)
        for _ in range(12):
            now, before = now.sqrt() + before.sqrt() / 2 + w.exp(), now
        return (now,)

    check_function(name, loop, randn(3))


def test_a_gradient_of_a_tangent_at_a_singular_start():
    def loop(w, h):
        for _ in range(12):
            h = torch.sigmoid(w + h**1.5)
        return h

    def mixed(f):
        return func.jacrev(func.jacfwd(f, 0), 1)(w, torch.zeros_like(w))

    w = randn(3, grad=False)
    assert_close(mixed(loopfuse.compile(loop, strict=True)), mixed(loop))


def test_a_tangent_that_a_kernel_finds_undefined_is_left_to_pytorch():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x) + torch.xlogy(h - h, h - h)
        return (h,)

    (message,) = warnings_when_right("jvp", loop, randn(30, 2))
    assert "met NaN" in message


@pytest.mark.parametrize("name", ["jvp", "grad", "vhp"])
def test_the_determinant_of_a_singular_matrix(name):
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x) + torch.linalg.det(torch.stack([h, h - h.detach()]))
        return (h,)

    (message,) = warnings_when_right(name, loop, randn(30, 2))
    assert "`det`" in message


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="eager cannot map a 0-d index")
def test_members_with_indices_of_their_own(mode):
    def loop(table, ids):
        h, states = table[0], []
        for t in range(len(ids)):
            h = torch.tanh(h + table[ids[t]])
            states.append(h)
        return torch.stack(states), h

    compiled, table, ids = (
        loopfuse.compile(loop, strict=True),
        randn(3, 4, 2),
        torch.randint(4, (3, 9)),
    )
    for axes, given in [((0, None), ids[0]), ((0, 0), ids)]:
        with mode(), fusing(9):
            assert_close(*(func.vmap(f, axes)(table, given) for f in (compiled, loop)))


def test_an_input_may_be_edited_after_the_loop():
    def residual(xs, w):
        drives, h = 2 * xs, xs[0]
        for drive in drives:
            h = torch.tanh(h @ w + drive)
        drives += h
        return (drives,)

    check_function("grad", residual, randn(9, 2, 3), randn(3, 3))


def test_tangents_pass_through_no_grad():
    def loop(xs):
        h = xs[0]
        for x in xs:
            with torch.no_grad():
                gate = h.sigmoid()
            h = gate * h + x
        return (h,)

    (message,) = warnings_when_right("jvp", loop, randn(40, 3))
    assert "gradients off" in message
    with torch.no_grad():
        check_function("jvp", loop, randn(40, 3), eager_steps=1)


class Clipped(torch.autograd.Function):
    """No two of its rules agree."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.tanh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output, *inputs)
        ctx.save_for_forward(output, *inputs)

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.saved_tensors[0].cos()).clamp(-0.3, 0.3)

    @staticmethod
    def jvp(ctx, tangent):
        y, x = ctx.saved_tensors
        return tangent / 3 * (x * y).cos()


def with_function(xs, w, kind=Clipped):
    h = xs[0]
    for x in xs:
        h = kind.apply(h @ w + x)
    return (h,)


@pytest.mark.parametrize("name", ["grad", "jacrev", "backward_of_vmap", "per_sample_gradients"])
def test_a_custom_backward_is_fused_once(name):
    check_function(name, with_function, randn(20, 2, 3), randn(3, 3))


class Surrogate(Clipped):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


@pytest.mark.parametrize("name", ["jvp", "vhp", "jvp_of_grad", "backward_of_jvp"])
def test_a_custom_function_keeps_its_other_rules(name):
    def loop(xs, w):
        return with_function(xs, w, Surrogate)

    check_function(name, loop, randn(20, 2, 3), randn(3, 3))


def test_pytorch_hides_a_custom_jvp_from_a_second_one():
    (message,) = warnings_when_right("jvp_of_jvp", with_function, randn(20, 2, 3), randn(3, 3))
    assert "custom Function" in message


class SavesItsWork(torch.autograd.Function):
    """Of what it saves, only the input has a history."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, y := x.tanh())
        return y.clone()

    @staticmethod
    def backward(ctx, gradient):
        x, y = ctx.saved_tensors
        gradient = gradient.clone()
        gradient[x.abs() > 2] = 0
        return gradient * (x + y).cos()


class TurnsGradientsOff(SavesItsWork):
    @staticmethod
    def backward(ctx, gradient):
        with torch.no_grad():
            slope = ctx.saved_tensors[0].cos()
        return gradient * slope


class AppliesAnother(SavesItsWork):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * SavesItsWork.apply(ctx.saved_tensors[0])


class AsksForTheMode(SavesItsWork):
    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() / (2 if torch.is_grad_enabled() else 1)


@pytest.mark.parametrize("kind", [SavesItsWork, TurnsGradientsOff, AppliesAnother, AsksForTheMode])
def test_a_second_derivative_follows_what_a_custom_backward_saved(kind):
    def loop(xs, w):
        return with_function(xs, w, kind)

    messages = warnings_when_right("penalty", loop, randn(20, 2, 3), randn(3, 3))
    assert len(messages) == (kind is not SavesItsWork)


@pytest.mark.parametrize("name", ["vhp", "grad_of_grad"])
def test_a_backward_that_is_not_linear_cannot_take_its_gradient_in_two_parts(name):
    xs = randn(20, 2, 3, grad=False), randn(3, 3, grad=False)
    with fallbacks(), pytest.raises(RuntimeError, match="is not linear"):
        TRANSFORMS[name](loopfuse.compile(with_function), xs)


@pytest.mark.parametrize("name", ["jvp", "vmap_of_the_first", "penalty"])
def test_a_growing_axis_stays_in_pytorch(name):
    model, xs = fields.HistoryAttention(4).double(), randn(30, 2, 4)
    (message,) = warnings_when_right(name, lambda xs: (model(xs),), xs)
    assert "length changes" in message


def with_long_lag(xs, w):
    states = [xs[0] * k for k in torch.linspace(0, 1, 80).tolist()]
    for x in xs:
        states.append(torch.tanh(states[-1] @ w + states[-75] + x))
    return (torch.stack(states),)


def with_delay_line(xs, w):
    line, delays, h = (xs[0] @ w).repeat(70, 1, 1), torch.tensor([3, 20, 64]), xs[0]
    for t, x in enumerate(xs):
        h = torch.tanh(h @ w + line[(t - delays) % 70].mean(0) + x)
        line[t % 70] = h
    return (h,)


QUICK_HISTORIES = {
    (with_long_lag, "jvp_of_the_last"),
    (with_delay_line, "backward_of_vmap"),
    (with_delay_line, "penalty"),
}


@pytest.mark.parametrize(
    ("loop", "name"),
    [
        pytest.param(*case, marks=() if case in QUICK_HISTORIES else pytest.mark.large)
        for case in itertools.product([with_long_lag, with_delay_line], TRANSFORMS)
    ],
)
def test_a_history(name, loop):
    xs, w = randn(90, 2, 3), randn(3, 3) / 2
    check_function(name, loop, xs, w)
    assert len(loopfuse.explain(loop, xs, w).loops[0].carried) <= 2  # and not one for each lag


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_draws_under_vmap_are_eagers(randomness):
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.tanh(h + x + torch.randn_like(h))
        return h

    def seeded(f):
        torch.manual_seed(0)
        return func.vmap(f, randomness=randomness)(xs)

    xs = randn(3, 40, 2)
    with pytest.warns(loopfuse.FallbackWarning, match="draws random numbers"):
        assert_close(seeded(loopfuse.compile(loop)), seeded(loop))


def test_sizes_and_floats_that_have_become_inputs():
    def loop(xs, source, rate):
        h = xs[0]
        for x in xs:
            h = rate * torch.tanh(x + (h @ source.T).softmax(1) @ source)
        return (h,)

    compiled, xs = loopfuse.compile(loop, strict=True), randn(9, 2, 3, grad=False)
    for length, rate in [(5, 0.5), (5, 0.6), (5, 0.7), (7, 0.8), (10, 0.9)]:
        assert_transform_fuses(
            "penalty" if length > 5 else "jvp",
            lambda *args: loop(*args, rate),
            lambda *args: compiled(*args, rate),
            (xs, randn(length, 3, grad=False)),
        )


@pytest.mark.parametrize("form", ["list", pytest.param("stack", marks=pytest.mark.large)])
@pytest.mark.parametrize(
    "name",
    ["backward_of_vmap", "grad_of_vmap", "per_sample_gradients", "hessian", "backward_of_jvp"],
)
def test_padding_that_the_loss_leaves_out_gives_no_nan(name, form):
    def loop(xs, w):
        h, ys = xs[0], []
        for x in xs + padding:
            h = torch.tanh(h @ w + x)
            ys.append(h)
        return (ys[5] if form == "list" else torch.stack(ys[:6]),)

    padding = torch.tensor([0.0] * 8 + [torch.nan] * 4).double()[:, None, None]
    check_function(name, loop, randn(12, 2, 3), randn(3, 3))


def test_another_number_of_members_needs_no_build():
    compiled = func.vmap(loopfuse.compile(workloads.GRU(40).double(), strict=True))
    with torch.no_grad():
        compiled(randn(2, 6, 3, 40))
        before = loopfuse.stats()
        compiled(randn(5, 6, 3, 40))
    assert loopfuse.stats().compiles == before.compiles


def test_a_jvp_inside_the_step_of_a_formula_with_integers():
    def stretch(state, direction):
        for _ in range(12):
            state, direction = func.jvp(
                lambda y: y + torch.stack([10 * (y[1] - y[0]), 28 - y[0] * y[1]]) / 100,
                (state,),
                (direction,),
            )
        return direction

    assert_fuses(stretch, randn(2), randn(2))
