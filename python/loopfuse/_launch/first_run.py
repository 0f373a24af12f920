"""Checks a GPU kernel against PyTorch on a few steps, before its first real run.

The checks look for a broken kernel, driver or library, so they allow for far more than rounding.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._recording import Role

if TYPE_CHECKING:
    from loopfuse._launch.kernel import BaseKernel, Variant

STEPS = 5
GRAPH_STEPS = 2  # so that the steps cover both a replayed graph and plain launches
SINGLE_TOLERANCE = 1e-2  # either side may use TF32, which keeps three digits
DOUBLE_TOLERANCE = 1e-6
NOISE_FLOOR = 1e-3  # of the largest result: what is smaller may be all cancellation


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    """Keeps the user's autocast, checkpointing and inference mode away from a check."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch._C._DisableAutocast())
        if torch._C._autograd._saved_tensors_hooks_is_enabled():  # type: ignore[attr-defined]
            stack.enter_context(
                torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t)
            )
        yield


def _first_steps(kernel: "BaseKernel", tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
    return [
        (tensor[:steps] if kernel.roles.get(i) is Role.SEQUENCE else tensor).detach().clone()
        for i, tensor in enumerate(tensors)
    ]


def _size(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).square().sum().sqrt())


def _compare(
    kernel: "BaseKernel", what: str, ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> None:
    tolerance = SINGLE_TOLERANCE if kernel.is_single else DOUBLE_TOLERANCE
    floor = NOISE_FLOOR * max((_size(t) for t in theirs if t.is_floating_point()), default=0)
    for got, result in zip(ours, theirs, strict=True):
        wanted = result.to(got.device)
        error, size = _size(got.double() - wanted.double()), _size(wanted)
        if not torch.equal(got.isfinite(), wanted.isfinite()) or error > tolerance * (size + floor):
            raise _core.BuildError(
                f"the GPU kernel's {what} differ from PyTorch's in the first steps (by "
                f"{error:.3g}, against a norm of {size:.3g}). Please report it."
            )


def check_values(
    kernel: "BaseKernel", variant: "Variant", tensors: Sequence[Tensor], steps: int
) -> None:
    """Raises `_core.BuildError` on a mismatch."""
    steps = min(steps, STEPS)
    with _unobserved():
        inputs = _first_steps(kernel, tensors, steps)
        *results, _ = kernel.forward(variant, inputs, steps, variant.resources(GRAPH_STEPS))
        _compare(kernel, "values", *kernel.beside_pytorch(inputs, results, steps))


def check_gradients(
    kernel: "BaseKernel",
    variant: "Variant",
    tensors: Sequence[Tensor],
    given: Sequence[bool],
    steps: int,
) -> None:
    """For a gradient of just the `given` results. Raises `_core.BuildError` on a mismatch."""
    steps = min(steps, STEPS)
    generator = torch.Generator().manual_seed(0)  # the user's stream must not move
    with _unobserved():
        inputs = _first_steps(kernel, tensors, steps)
        *results, tape = kernel.forward(variant, inputs, steps, variant.resources(GRAPH_STEPS))
        cotangents = [
            torch.randn(r.shape, generator=generator, device="cpu").to(r) if is_given else None
            for r, is_given in zip(results, given, strict=True)
        ]
        resources = variant.resources(GRAPH_STEPS)
        ours, _ = variant.backward(inputs, cotangents, [], tape, steps, resources)
        if not ours:
            return
        with torch.enable_grad():
            leaves = [inputs[i].requires_grad_() for i in ours]
            pairs = zip(kernel.replay(inputs, steps), cotangents, strict=True)
            loss = torch.stack([(r * c).sum() for r, c in pairs if c is not None]).sum()
        theirs = [torch.zeros_like(leaf) for leaf in leaves]
        if loss.requires_grad:
            theirs = list(torch.autograd.grad(loss, leaves, materialize_grads=True))
        _compare(kernel, "gradients", list(ours.values()), theirs)
