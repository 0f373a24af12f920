"""Runs the trials that the core asks for before it trusts a GPU kernel; see src/api/first_run.h."""

import abc
import math
from collections.abc import Callable, Sequence
from itertools import compress

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._plan.recording import Role
from loopfuse._reports import report_slowness
from loopfuse._run import gpu
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.tf32 import without_tf32
from loopfuse._run.unobserved import unobserved

Comparison = tuple[float, float, bool, bool]
Pair = tuple[Sequence[Tensor], Sequence[Tensor]]
# The kernel's run, and PyTorch's. That is given the kernel's results, and pairs them with its own.
Contestants = tuple[Callable[[], Sequence[Tensor]], Callable[[Sequence[Tensor]], Pair]]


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


class Trial(abc.ABC):
    """The first steps of the real inputs, in the kernel and in PyTorch."""

    def __init__(self, loop: CoreLoop, variant: _core.Variant, tensors: Sequence[Tensor]) -> None:
        self.loop, self.variant, self.tensors = loop, variant, tensors

    @abc.abstractmethod
    def contestants(self, inputs: list[Tensor], steps: int) -> Contestants: ...

    def if_possible(self) -> "Trial | None":
        """A trial waits for the GPU, which nothing may do during the capture of a CUDA graph."""
        return None if self.loop.gpu is None or gpu.is_capturing() else self

    def compare(self, steps: int) -> list[Comparison]:
        with unobserved(), without_tf32():
            ours, theirs = self.contestants(_first_steps(self.loop, self.tensors, steps), steps)
            return _compare(*theirs(ours()))

    def race(self, steps: int) -> tuple[float, float]:
        assert self.loop.gpu is not None
        if not self.loop.can_race:
            return 0.0, math.inf
        try:
            with unobserved():
                inputs = _first_steps(self.loop, self.tensors, steps)
                return self.loop.gpu.race(*self.contestants(inputs, steps))
        except torch.OutOfMemoryError:  # PyTorch may need more than the kernel
            return 0.0, math.inf

    def warn(self, times: str) -> None:
        report_slowness(self.loop.place, times)


class ValueTrial(Trial):
    def contestants(self, inputs: list[Tensor], steps: int) -> Contestants:
        loop = self.loop
        return (
            lambda: loop.forward(self.variant, inputs, steps, loop.resources())[:-1],
            lambda results: loop.beside_pytorch(inputs, results, steps),
        )


class GradientTrial(Trial):
    """For a gradient of just the `given` results."""

    def __init__(
        self,
        loop: CoreLoop,
        variant: _core.Variant,
        tensors: Sequence[Tensor],
        given: Sequence[bool],
    ) -> None:
        super().__init__(loop, variant, tensors)
        self.given = given

    def contestants(self, inputs: list[Tensor], steps: int) -> Contestants:
        loop, variant = self.loop, self.variant
        differentiated, _ = variant.prepare_backward(self.given, [], steps, None)
        generator = torch.Generator().manual_seed(0)  # the user's stream must not move
        results = loop.allocate(variant, [*inputs, *loop.numbers], steps)[:-1]
        cotangents = [
            torch.randn(r.shape, generator=generator, device="cpu").to(r) if is_given else None
            for r, is_given in zip(results, self.given, strict=True)
        ]

        def ours() -> Sequence[Tensor]:
            gradients = [torch.empty_like(inputs[i]) for i in differentiated]
            if differentiated:
                *results, tape = loop.forward(variant, inputs, steps, loop.resources())
                ended = [
                    results[loop.histories[i]] if i in loop.histories else t
                    for i, t in enumerate(inputs)
                ]
                loop.backward(variant, ended, cotangents, gradients, tape, steps, loop.resources())
            return gradients

        def theirs(gradients: Sequence[Tensor]) -> Pair:
            with torch.enable_grad():
                leaves = [inputs[i].requires_grad_() for i in differentiated]
                pairs = zip(loop.replay(inputs, steps), cotangents, strict=True)
                loss = torch.stack([(r * c).real.sum() for r, c in pairs if c is not None]).sum()
            wanted: Sequence[Tensor] = [torch.zeros_like(leaf) for leaf in leaves]
            if loss.requires_grad:
                wanted = torch.autograd.grad(loss, leaves, materialize_grads=True)
            if loop.computes_unused and any(gradient.isnan().any() for gradient in gradients):
                return [], []  # a run would leave such gradients to PyTorch
            # A history's gradient is not cleared at the entries that the steps replace.
            counts = [i not in loop.histories for i in differentiated]
            return [*compress(gradients, counts)], [*compress(wanted, counts)]

        return ours, theirs
