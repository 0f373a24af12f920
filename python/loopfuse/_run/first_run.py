"""Runs the trials that the core asks for before it trusts a GPU kernel; see src/api/first_run.h."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._plan.recording import Role
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.unobserved import unobserved

Comparison = tuple[float, float, bool, bool]


def _first_steps(loop: CoreLoop, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
    return [
        (tensor[:steps] if loop.roles.get(i) is Role.SEQUENCE else tensor).detach().clone()
        for i, tensor in enumerate(tensors)
    ]


def _as_doubles(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def _norm(tensor: Tensor) -> float:
    return float(_as_doubles(tensor).nan_to_num(0, 0, 0).square().sum().sqrt())


def _compare(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[Comparison]:
    comparisons = []
    for got, result in zip(ours, theirs, strict=True):
        wanted = result.to(got.device)
        error = _norm(_as_doubles(got) - _as_doubles(wanted))
        is_finite_alike = torch.equal(got.isfinite(), wanted.isfinite())
        is_float = wanted.is_floating_point() or wanted.is_complex()
        comparisons.append((error, _norm(wanted), is_float, is_finite_alike))
    return comparisons


def try_values(
    loop: CoreLoop, variant: _core.Variant, tensors: Sequence[Tensor], steps: int, graph_steps: int
) -> list[Comparison]:
    with unobserved():
        inputs = _first_steps(loop, tensors, steps)
        *results, _ = loop.forward(variant, inputs, steps, loop.resources(graph_steps))
        return _compare(*loop.beside_pytorch(inputs, results, steps))


def try_gradients(
    loop: CoreLoop,
    variant: _core.Variant,
    tensors: Sequence[Tensor],
    given: Sequence[bool],
    steps: int,
    graph_steps: int,
) -> list[Comparison]:
    """For a gradient of just the `given` results."""
    differentiated, _ = variant.prepare_backward(given, [], steps, None)
    if not differentiated:
        return []
    generator = torch.Generator().manual_seed(0)  # the user's stream must not move
    with unobserved():
        inputs = _first_steps(loop, tensors, steps)
        *results, tape = loop.forward(variant, inputs, steps, loop.resources(graph_steps))
        cotangents = [
            torch.randn(r.shape, generator=generator, device="cpu").to(r) if is_given else None
            for r, is_given in zip(results, given, strict=True)
        ]
        ours = [torch.empty_like(inputs[i]) for i in differentiated]
        loop.backward(variant, inputs, cotangents, ours, tape, steps, loop.resources(graph_steps))
        with torch.enable_grad():
            leaves = [inputs[i].requires_grad_() for i in differentiated]
            pairs = zip(loop.replay(inputs, steps), cotangents, strict=True)
            loss = torch.stack([(r * c).real.sum() for r, c in pairs if c is not None]).sum()
        theirs = [torch.zeros_like(leaf) for leaf in leaves]
        if loss.requires_grad:
            theirs = list(torch.autograd.grad(loss, leaves, materialize_grads=True))
        return _compare(ours, theirs)
