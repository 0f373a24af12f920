"""Operations that a kernel has PyTorch run."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import loopfuse
from oracle import (
    assert_fuses,
    assert_same,
    assert_same_use,
    fallbacks,
    fate_when_right,
    fusing,
    outcome,
    randn,
)
from step_cases import BATCH, WIDTH, Around, host_calls, sequence


@torch.library.custom_op("loopfuse_tests::cube", mutates_args=())
def cube(x: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.from_numpy(scale * x.numpy(force=True) ** 3)


def _save(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.scale = inputs[1]


cube.register_autograd(
    lambda ctx, g: (3 * ctx.scale * g * ctx.saved_tensors[0] ** 2, None), setup_context=_save
)


@torch.library.custom_op("loopfuse_tests::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand_like(x)


@torch.library.custom_op("loopfuse_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


def cell(self, h, x):
    return torch.tanh(self.mix(h) + x)


def by_svd(self, h, x):
    u, s, vh = torch.linalg.svd(cell(self, h, x), full_matrices=False)
    return u * s.sqrt() @ vh


def by_singular_values(self, h, x):
    return cell(self, h, x) / torch.linalg.matrix_norm(h + x, 2)


def in_place(self, h, x):
    h = cell(self, h, x) * 1
    h[:, :3].sinc_()
    return h


def on_integers(self, h, x):
    counts = (4 * cell(self, h, x)).int()
    return h * 0.5 + (counts << 1 ^ 5) * x


def without_gradient(self, h, x):
    with torch.no_grad():
        scale = torch.linalg.eigvalsh(h @ h.T)[-1]
    return cell(self, h, x) / scale


class Bessel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return torch.special.bessel_j0(y)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * torch.special.bessel_j1(*ctx.saved_tensors)


@pytest.mark.parametrize("memory", ["auto", "low"])
@pytest.mark.parametrize(
    ("step", "names"),
    [
        (by_svd, ["aten::_linalg_svd"]),
        (by_singular_values, ["aten::_linalg_svd"]),
        (in_place, ["aten::sinc_"]),
        (on_integers, ["aten::__lshift__", "aten::bitwise_xor"]),
        (without_gradient, ["aten::_linalg_eigh"]),
        (lambda self, h, x: cube(cell(self, h, x), 0.5) + x, ["loopfuse_tests::cube"]),
        (lambda self, h, x: h @ cube(self.mix.weight, 2.0) + x, ["loopfuse_tests::cube"]),
        (
            lambda self, h, x: Bessel.apply(cell(self, h, x)),
            ["aten::special_bessel_j0", "aten::special_bessel_j1"],
        ),
    ],
)
def test_matches_eager(step, names, memory):
    model, xs = Around(step), sequence()
    assert_fuses(model, xs, memory=memory)
    assert host_calls(model, xs) == names


def test_explain_gives_the_line():
    (loop,) = loopfuse.explain(loopfuse.compile(Around(by_svd), strict=True), sequence()).loops
    assert f"host calls: aten::_linalg_svd at line {by_svd.__code__.co_firstlineno + 1}" in str(
        loop
    )


def test_an_unused_result_gets_no_gradient():
    """A zero gradient of the vectors would give NaN at these equal singular values."""

    def step(self, h, x):
        return x + torch.linalg.svd(h[0, 0] * torch.eye(3, dtype=h.dtype)).S.mean().tanh()

    assert_fuses(Around(step), sequence())


def twice(model):
    xs = randn(9, BATCH, WIDTH)
    loss = model(xs)[0].sin().sum()
    return [torch.autograd.grad(loss, xs, retain_graph=keeps) for keeps in (True, False)]


def second_derivative(model):
    xs = randn(9, BATCH, WIDTH)
    (slope,) = torch.autograd.grad(model(xs)[0].sin().sum(), xs, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), xs)


def checkpointed(model):
    xs = randn(9, BATCH, WIDTH)
    return torch.autograd.grad(checkpoint(model, xs, use_reentrant=False)[0].sin().sum(), xs)


def transformed(model):
    return torch.func.grad(lambda xs: model(xs)[0].sin().sum())(sequence(grad=False))


def in_inference_mode(model):
    with torch.inference_mode():
        return model(sequence(grad=False))


@pytest.mark.parametrize(
    "use", [twice, second_derivative, checkpointed, transformed, in_inference_mode]
)
def test_uses(use):
    with fallbacks() as messages:
        assert_same_use(Around(by_singular_values), use)
    assert len(messages) == (use in (second_derivative, transformed))


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("by_value", [False, True])
def test_one_in_a_branch_is_made_only_at_the_steps_that_take_it(by_value, has_gradients):
    def loop(xs):
        h = xs[0]
        for t, x in enumerate(xs):
            h = torch.tanh(h + x)
            if x[0, 0] > 5 if by_value else t % 5 == 3:
                h = h / torch.linalg.svdvals(h)[0]
        return h

    xs = randn(40, BATCH, WIDTH, grad=False)
    xs[3::5, 0, 0] = 9
    compiled = loopfuse.compile(loop, strict=True)
    with torch.set_grad_enabled(has_gradients):
        for _ in range(2):
            assert_same(outcome(compiled, [xs.requires_grad_()]), outcome(loop, [xs]))
        with fusing(40), torch.profiler.profile() as profiler:
            outcome(compiled, [xs])
    assert sum(event.name == "aten::_linalg_svd" for event in profiler.events()) == 8


def test_an_error_comes_from_the_users_line():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = torch.linalg.svdvals(h + x).mean() * x
        return h

    xs = sequence(grad=False)
    xs[6, 0, 0] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError) as caught:
        loopfuse.compile(loop, strict=True)(xs)
    assert "svdvals" in str(caught.traceback[-1].statement)


def test_a_shape_that_changes_is_caught():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = h + positives(h + x).mean()
        return h

    xs = sequence(grad=False)
    with pytest.raises(loopfuse.CaptureError, match="another shape"):
        loopfuse.compile(loop, strict=True)(xs)


def test_an_operator_that_draws_keeps_the_stream():
    model, xs = Around(lambda self, h, x: noisy(cell(self, h, x))), sequence(grad=False)
    with torch.no_grad(), fallbacks() as messages:
        torch.manual_seed(0)
        expected = model(xs)
        torch.manual_seed(0)
        assert_same(loopfuse.compile(model)(xs), expected)
    assert "draws random numbers" in messages[0]


def test_a_step_of_little_else_stays_in_pytorch():
    model = Around(lambda self, h, x: torch.sinc(h + x))
    assert fate_when_right(model, randn(99, BATCH, WIDTH)) == {"fuses": False, "warns": True}


def test_in_an_ode():
    torchdiffeq = pytest.importorskip("torchdiffeq")
    w, y0, times = randn(WIDTH, WIDTH), randn(BATCH, WIDTH), torch.linspace(0, 1, 5).double()

    def solve(solver, **options):
        ys = solver(lambda t, y: torch.sinc(y @ w) - y, y0, times, method="rk4", **options)
        return ys, torch.autograd.grad(ys.sin().sum(), [w, y0])

    strict = {"options": {"strict": True}}
    assert_same(solve(loopfuse.odeint, **strict), solve(torchdiffeq.odeint))
    adjoint = {"adjoint_params": [w]}
    assert_same(
        solve(loopfuse.odeint_adjoint, **strict, **adjoint),
        solve(torchdiffeq.odeint_adjoint, **adjoint),
    )
