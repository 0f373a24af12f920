"""Forward mode, Jacobians, second derivatives and vmap"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

import loopfuse
from options import Options
from table import ABSENT, Table, milliseconds, ratio, speed_up
from timing import Call, race
from workloads import LSTM, RateNetwork

STEPS, BATCH, MEMBERS = 200, 8, 8
WIDTHS = (24, 128)

Model = Callable[[Any, Any], Any]  # takes the parameters by name, and the inputs


def tasks(library: ModuleType, model: Model) -> dict[str, Callable[..., Any]]:
    """`library` is torch.func or jax. Each task takes parameters, inputs and stacked parameters."""

    def loss(parameters: Any, xs: Any) -> Any:
        return (model(parameters, xs) ** 2).sum()

    def last_state(parameters: Any, xs: Any, first: Any) -> Any:
        return model(parameters, xs[:, :1] + first)[-1, 0]

    def penalty(parameters: Any, xs: Any) -> Any:
        return (library.grad(loss, 1)(parameters, xs) ** 2).sum()

    def of_ensemble(stacked: Any, xs: Any) -> Any:
        return library.vmap(loss, (0, None))(stacked, xs).sum()

    gradient = library.grad(loss)
    return {
        "jvp": lambda p, xs, _: library.jvp(lambda q: model(q, xs), (p,), (p,)),
        "jacfwd": lambda p, xs, _: library.jacfwd(last_state, 2)(p, xs, xs[0, 0]),
        "jacrev": lambda p, xs, _: library.jacrev(last_state, 2)(p, xs, xs[0, 0]),
        "jvp of grad": lambda p, xs, _: library.jvp(lambda q: gradient(q, xs), (p,), (p,)),
        "gradient penalty": lambda p, xs, _: library.grad(penalty)(p, xs),
        "vmap of inputs": lambda p, xs, _: library.vmap(model, (None, 1))(p, xs[:, :, None]),
        "per-sample gradients": lambda p, xs, _: library.vmap(gradient, (None, 1))(
            p, xs[:, :, None]
        ),
        "training an ensemble": lambda _, xs, stacked: library.grad(of_ensemble)(stacked, xs),
    }


def torch_calls(model: nn.Module, arguments: tuple[Any, ...]) -> dict[str, Call]:
    each = tasks(torch.func, lambda p, xs: torch.func.functional_call(model, p, xs))
    return {name: functools.partial(task, *arguments) for name, task in each.items()}


def jax_calls(model: nn.Module, arguments: tuple[Any, ...]) -> dict[str, Call]:
    import jax  # which takes a second

    from jax_calls import MODELS, to_jax

    def run(task: Callable[..., Any]) -> Call:
        compiled = jax.jit(task)
        return lambda: jax.block_until_ready(compiled(*given))

    given, buffers = tree_map(to_jax, (arguments, dict(model.named_buffers())))
    each = tasks(jax, lambda p, xs: MODELS[type(model)](p | buffers, xs))
    return {name: run(task) for name, task in each.items()}


def plain_calls(compiled: nn.Module, xs: Tensor) -> dict[str, Call]:
    """The fused passes that two of the tasks are measured in."""

    def forward() -> None:
        with torch.no_grad():
            compiled(xs)

    def train() -> None:
        torch.autograd.grad((compiled(xs) ** 2).sum(), [*compiled.parameters()])

    return {"jvp": forward, "jvp of grad": train}


def run(options: Options) -> None:
    table = Table(
        "model", "width", "task".ljust(20), "fused ms", "over eager", "over JAX", "passes"
    )
    for kind in (LSTM, RateNetwork):
        for width in WIDTHS:
            model, xs = kind(width), torch.randn(STEPS, BATCH, width)
            parameters = {name: value.detach() for name, value in model.named_parameters()}
            stacked = tree_map(lambda value: torch.stack([value] * MEMBERS), parameters)
            arguments, compiled = (parameters, xs, stacked), loopfuse.compile(model, strict=True)
            peers = {"plain": plain_calls(compiled, xs)}
            if "eager" in options.against:
                peers["eager"] = torch_calls(model, arguments)
            if "jax" in options.against:
                peers["jax"] = jax_calls(model, arguments)
            for task, fused in torch_calls(compiled, arguments).items():
                calls = {peer: each[task] for peer, each in peers.items() if task in each}
                seconds = race({"fused": fused, **calls}, options.rounds)
                ours, over = (
                    seconds["fused"],
                    [speed_up(seconds, "eager"), speed_up(seconds, "jax")],
                )
                passes = ratio(ours / seconds["plain"]) if "plain" in seconds else ABSENT
                table.add(kind.__name__, width, task, milliseconds(ours), *over, passes)
