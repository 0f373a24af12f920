"""What the loops that the core builds around a field have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._launch.kernel import BaseKernel, is_plain_backward
from loopfuse._ode.field import Field
from loopfuse._ode.system import System
from loopfuse._recording import CPU, Role
from loopfuse._session import StepCounts, current


def require_plain_backward(what: str, *gradients: Tensor | None) -> None:
    if not is_plain_backward(*gradients):
        raise RuntimeError(
            f"{what} cannot be differentiated twice (create_graph=True) or with batched gradients"
        )


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class SolverKernel(BaseKernel):
    def __init__(self, loop: _core.Loop, field: Field, has_single_times: bool = False) -> None:
        recorded = field.recorded
        is_single = recorded.is_single or has_single_times
        super().__init__(loop, recorded.name, recorded.line, recorded.device, is_single)
        self.field = field
        self._types = [
            (getattr(torch, dtype), shape, per_step)
            for dtype, shape, per_step in _core.ode.output_types(loop)
        ]
        self._failure = ""  # why it did not build or pass its check, which is not tried again

    def empty_results(self, steps: int, rows: int) -> list[Tensor]:
        results = []
        for dtype, shape, per_step in self._types:
            whole = [rows, *shape[1:]] if rows else shape
            sizes = [steps, *whole] if per_step else whole
            results.append(torch.empty(sizes, dtype=dtype, device=self.device))
        return results

    def __call__(self, system: System, tensors: Sequence[Tensor], steps: int) -> Sequence[Tensor]:
        """Times and settings may be on the CPU, and are sent over."""
        if self._failure:
            raise _core.BuildError(self._failure)
        if self.device != CPU:
            tensors = [tensor.to(self.device) for tensor in tensors]
        observer: Any = current.observer
        run = self.run if observer is None else observer.watching(*system.origin, self)
        try:
            variant = self.variant(tensors, current.options.memory == "low", system.rows)
            # A user may edit a first state in place afterwards, but a replay would need it.
            is_kept = [
                variant.needed and self.roles.get(i) is Role.CARRY for i in range(len(tensors))
            ]
            own = [t.clone() if kept else t for t, kept in zip(tensors, is_kept, strict=True)]
            results = run(variant, own, steps)
        except _core.BuildError as error:
            self._failure = str(error)
            raise
        StepCounts.fused += steps
        return results
