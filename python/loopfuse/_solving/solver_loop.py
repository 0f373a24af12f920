"""What the loops that the core builds around a field have in common."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._plan.recording import CPU, Role
from loopfuse._plan.transforms import is_transformed
from loopfuse._run import gpu
from loopfuse._run.autograd_node import is_plain_backward
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.derived_loop import run_on_cpu
from loopfuse._run.host_calls import HostCalls
from loopfuse._run.levels import run_loop
from loopfuse._run.placement import sent
from loopfuse._session import StepCounts, current
from loopfuse._solving.field import Field
from loopfuse._solving.system import System


def require_plain_backward(what: str, *gradients: Tensor | None) -> None:
    if not is_plain_backward(*gradients):
        raise RuntimeError(
            f"{what} cannot be differentiated twice (create_graph=True) or with batched gradients"
        )


def needs_gradient(*tensors: Tensor) -> bool:
    """Under a transform too, results must come from operations that PyTorch can follow."""
    return is_transformed() or (torch.is_grad_enabled() and any(t.requires_grad for t in tensors))


class SolverLoop(CoreLoop):
    def __init__(self, loop: _core.Loop, field: Field) -> None:
        place, device = field.recorded.place, field.recorded.device
        super().__init__(_core.Executable(loop, gpu.backend_of(device)), place, device)
        self.field = field

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        """Where PyTorch has no such steps, a GPU's kernel is checked against the CPU's."""
        return run_on_cpu(self, tensors, steps)

    def host_calls(self, variant: _core.Variant | None = None) -> HostCalls | None:
        return self.field.recorded.host_calls()  # each stage makes a call, so a step names none

    def __call__(self, system: System, tensors: Sequence[Tensor], steps: int) -> Sequence[Tensor]:
        """Times and settings may be on the CPU, and are sent over."""
        if self.device != CPU:
            tensors = [sent(tensor, self.device) for tensor in tensors]
        saves_memory = system.saves_memory or current.options.memory == "low"
        variant = self.variant(tensors, saves_memory, system.rows)
        if variant.needed:  # a user may edit a first state afterwards, but a replay would need it
            roles = map(self.roles.get, range(len(tensors)))
            tensors = [
                t.clone() if role is Role.CARRY else t
                for t, role in zip(tensors, roles, strict=True)
            ]
        try:
            results = run_loop(self, variant, tensors, steps)
        except IndexError as error:
            if not self.field.recorded.has_branches:
                raise
            reason = f"a branch may not be able to run at the times that skip it: {error}"
            raise Refusal(reason, "keep its indices valid at all times") from None
        if current.observer is not None:
            current.observer.launched(system.origin.describe(), variant, steps)
        StepCounts.fused += steps
        return results


def spans_between(knots: Tensor) -> Tensor:
    """For one lane."""
    return torch.stack([knots[:-1], knots[1:]], 1).unsqueeze(1)
