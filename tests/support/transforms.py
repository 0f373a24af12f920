"""Ways to differentiate or map a function `f(*tensors)` that returns a tuple of float tensors."""

import torch
from torch import func
from torch.autograd import forward_ad, functional

import loopfuse
from oracle import fusing

MEMBERS = 3
TRANSFORMS = {}


def transform(function):
    TRANSFORMS[function.__name__] = function
    return function


def like(tensor, shift=0.0):
    """Fixed numbers, so that two runs need no common seed."""
    values = torch.arange(tensor.numel(), dtype=tensor.real.dtype).mul(1.7).add(shift).sin()
    return values.view(tensor.shape).to(tensor)


def members(tensor):
    return torch.stack([tensor * (1 + member / 64) for member in range(MEMBERS)])


def loss_of(f):
    def loss(*xs):
        return sum((like(y) * y + 0.1 * y * y).real.sum() for y in f(*xs))

    return loss


def few(f):
    """With three results in all, so that a Jacobian stays small."""
    return lambda *xs: sum(
        (members(like(y)).cos() * y).real.reshape(MEMBERS, -1).sum(1) for y in f(*xs)
    )


def along(f, xs):
    """As a function of three numbers."""
    return lambda a: f(*(x + a[i % 3] * like(x) + a[2] * like(x, 1) for i, x in enumerate(xs)))


def origin(xs):
    return xs[0].real.new_zeros(3)


def every(xs):
    return tuple(range(len(xs)))


def leaves(xs):
    return tuple(x.clone().requires_grad_() for x in xs)


def gradients(loss, xs, **options):
    return torch.autograd.grad(loss, xs, materialize_grads=True, **options)


@transform
def jvp(f, xs):
    return func.jvp(f, xs, tuple(map(like, xs)))


@transform
def jvp_of_the_last(f, xs):
    return func.jvp(lambda x: f(*xs[:-1], x), xs[-1:], (like(xs[-1]),))


@transform
def duals(f, xs):
    with forward_ad.dual_level():
        ys = f(*(forward_ad.make_dual(x, like(x)) for x in xs))
        pairs = map(forward_ad.unpack_dual, ys)
        return [(y, 0 * y if tangent is None else tangent) for y, tangent in pairs]


@transform
def duals_through_backward(f, xs):
    xs = leaves(xs)
    with forward_ad.dual_level():
        found = gradients(loss_of(f)(*(forward_ad.make_dual(x, like(x)) for x in xs)), xs)
        pairs = map(forward_ad.unpack_dual, found)
        return [(g, 0 * g if tangent is None else tangent) for g, tangent in pairs]


@transform
def jacfwd(f, xs):
    return func.jacfwd(along(f, xs))(origin(xs))


@transform
def grad(f, xs):
    return func.grad(loss_of(f), every(xs))(*xs)


@transform
def vjp(f, xs):
    ys, pull = func.vjp(f, *xs)
    return pull(tuple(map(like, ys)))


@transform
def jacrev(f, xs):
    return func.jacrev(few(f), every(xs))(*xs)


@transform
def vectorized_jacobian(f, xs):
    return functional.jacobian(few(f), xs, vectorize=True)


@transform
def vectorized_forward_jacobian(f, xs):
    return functional.jacobian(along(f, xs), origin(xs), vectorize=True, strategy="forward-mode")


@transform
def vectorized_hessian(f, xs):
    return functional.hessian(along(loss_of(f), xs), origin(xs), vectorize=True)


@transform
def penalty(f, xs):
    xs = leaves(xs)
    loss = loss_of(f)(*xs)
    (first,) = gradients(loss, xs[:1], create_graph=True)
    return gradients(loss + first.abs().square().sum(), xs)


@transform
def vhp(f, xs):
    return functional.vhp(loss_of(f), xs, tuple(map(like, xs)))


@transform
def hvp(f, xs):
    return functional.hvp(loss_of(f), xs, tuple(map(like, xs)))


@transform
def jvp_of_grad(f, xs):
    return jvp(func.grad(loss_of(f), every(xs)), xs)


@transform
def grad_of_grad(f, xs):
    return grad(func.grad(loss_of(f), every(xs)), xs)


@transform
def jvp_of_jvp(f, xs):
    return jvp(lambda *ys: jvp(f, ys)[1], xs)


@transform
def backward_of_jvp(f, xs):
    xs = leaves(xs)
    return gradients(loss_of(lambda *ys: jvp(f, ys)[1])(*xs), xs)


@transform
def hessian(f, xs):
    return func.hessian(along(loss_of(f), xs))(origin(xs))


@transform
def vmap_of_the_first(f, xs):
    return func.vmap(lambda x: f(x, *xs[1:]))(members(xs[0]))


@transform
def vmap_of_the_last(f, xs):
    return func.vmap(lambda x: f(*xs[:-1], x), -1)(members(xs[-1]).movedim(0, -1))


@transform
def vmap_of_vmap(f, xs):
    return vmap_of_the_last(lambda *ys: vmap_of_the_first(f, ys), xs)


@transform
def backward_of_vmap(f, xs):
    xs = leaves(xs)
    return gradients(loss_of(func.vmap(f))(*map(members, xs)), xs)


@transform
def grad_of_vmap(f, xs):
    return grad(lambda *ys: vmap_of_the_first(f, ys), xs)


@transform
def per_sample_gradients(f, xs):
    return vmap_of_the_first(func.grad(loss_of(f), every(xs)), xs)


def as_function(model, *args):
    """A function of the model's float arguments and parameters, and their values."""
    names = [name for name, _ in model.named_parameters()]
    floats = [i for i, arg in enumerate(args) if arg.is_floating_point()]

    def f(*xs):
        given = dict(enumerate(args)) | dict(zip(floats, xs, strict=False))
        parameters = dict(zip(names, xs[len(floats) :], strict=True))
        return (func.functional_call(model, parameters, tuple(given.values())),)

    return f, tuple(x.detach() for x in (*(args[i] for i in floats), *model.parameters()))


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9, equal_nan=True)


def assert_transform_fuses(name, eager, compiled, xs, eager_steps=0):
    """Equal to eager, with no derivative left to a replay."""
    expected, before = TRANSFORMS[name](eager, xs), loopfuse.stats().eager_steps
    with fusing():
        assert_close(TRANSFORMS[name](compiled, xs), expected)
    assert loopfuse.stats().eager_steps - before <= eager_steps
