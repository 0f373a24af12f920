"""Runs a loop of the core as one node of PyTorch's autograd."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._plan.recording import Role
from loopfuse._plan.transforms import has_tangents, in_any_member
from loopfuse._reports import backward_refusal
from loopfuse._run import gpu
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.first_run import GradientTrial, ValueTrial
from loopfuse._run.host_calls import HostCalls
from loopfuse._run.reach import Reach

Gradients = list[Tensor | None]
MET_NAN = Refusal(
    "a kernel has met NaN, where PyTorch may not", "keep its derivatives finite", only_warns=True
)


class Run(NamedTuple):
    """What one run of a loop is, apart from its tensors."""

    loop: CoreLoop
    steps: int
    reach: Reach | None = None
    low_memory: bool = False
    rows: int = 0  # if the loop describes just one of them

    def presence(self, given: Sequence[Tensor | None]) -> Gradients:
        """For each result, the steps at which it has a gradient, or None for all."""
        keys, reach = self.loop.result_keys, self.reach
        return [
            None if g is None or reach is None or i not in keys else reach.flags(keys[i], g)
            for i, g in enumerate(given)
        ]

    def begin_backward(self) -> None:
        """Raises where the backward would give other numbers than eager's."""
        if self.reach is None:
            return
        self.reach.require_no_retained_state()
        # In a second derivative, eager adds this gradient to another before it goes back.
        is_second = torch._C._current_graph_task_id() in self.reach.second_passes
        if is_second and self.loop.executable.loop.has_nonlinear_backward:
            raise RuntimeError(
                f"loopfuse cannot give this second derivative of {self.loop.place.function}, since "
                "the backward of a custom Function in its loop is not linear. Leave it uncompiled."
            )

    def reads_flags(self, is_partial: Sequence[bool]) -> bool:
        """That waits for a GPU, so there it is left out unless whole steps may be skipped."""
        may_skip_steps = self.loop.has_branches or any(is_partial)
        can_read = self.loop.gpu is None or (may_skip_steps and not gpu.is_capturing())
        return self.reach is not None and can_read

    def drop_unreached(self, gradients: dict[int, Tensor], reached: dict[int, Tensor]) -> None:
        """`reached` has a flag for some inputs, or for each of their steps."""
        for position, flags in reached.items():
            if not flags.any():
                del gradients[position]
            elif flags.dim() > 0 and self.reach and position in self.loop.input_keys:
                self.reach.note(self.loop.input_keys[position], flags.cpu())


# For a backward that the kernel cannot take. It is given the inputs, which of them need gradients,
# the results' gradients, and why the kernel failed if it was tried.
OtherBackward = Callable[[Run, list[Tensor], Sequence[bool], Gradients, Refusal | None], Gradients]


def run_node(
    run: Run, variant: _core.Variant, tensors: Sequence[Tensor], other: OtherBackward | None
) -> Sequence[Tensor]:
    if not variant.needed and not torch._C._are_functorch_transforms_active():
        return _forward(run.loop, variant, tensors, run.steps)[:-1]
    settings = _Settings(run, variant, run.loop.host_calls(variant), other)
    results: Sequence[Tensor] = FusedLoop.apply(settings, *tensors)
    return results[:-1]


@dataclass
class _Settings:
    run: Run
    variant: _core.Variant
    host: HostCalls | None
    other_backward: OtherBackward | None


def _forward(
    loop: CoreLoop,
    variant: _core.Variant,
    tensors: Sequence[Tensor],
    steps: int,
    host: HostCalls | None = None,
) -> tuple[Tensor, ...]:
    trial = None if loop.gpu is None else ValueTrial(loop, variant, tensors).if_possible()
    variant.prepare_forward(steps, trial)
    with torch._C._profiler._RecordFunctionFast(f"loopfuse::{loop.place.function}"):
        return loop.forward(variant, tensors, steps, loop.resources(), host)


def has_memory(tensor: Tensor | None) -> bool:
    """False for the batched and wrapped tensors of torch.func, and for sparse gradients."""
    return tensor is None or (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not tensor._is_zerotensor()
        and not tensor.is_neg()
    )


def is_plain_backward(*tensors: Tensor | None) -> bool:
    """Whether native code can take the gradients: autograd and vmap cannot see into it."""
    if torch.is_grad_enabled() or not all(map(has_memory, tensors)):
        return False
    given = (tensor for tensor in tensors if tensor is not None and has_tangents())
    return all(forward_ad.unpack_dual(tensor).tangent is None for tensor in given)


class FusedLoop(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        settings, *tensors = inputs
        run = settings.run
        return _forward(run.loop, settings.variant, tensors, run.steps, settings.host)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        settings, *tensors = inputs
        ctx.run, ctx.settings = settings.run, settings
        *results, tape = output
        needed = settings.variant.needed or [False] * len(tensors)
        ctx.set_materialize_grads(False)
        ctx.histories = {
            i: results[result].detach() for i, result in ctx.run.loop.histories.items()
        }
        pairs = zip(results, settings.variant.differentiable, strict=True)
        ctx.mark_non_differentiable(*(result for result, flows in pairs if not flows))
        ctx.save_for_backward(
            tape, *(t if keep else None for t, keep in zip(tensors, needed, strict=False))
        )
        # Only a second derivative reads the others, so editing them must not break the first.
        ctx.spares = {
            i: (tensor, 0 if tensor.is_inference() else tensor._version)
            for i, tensor in enumerate(tensors)
            if not needed[i]
        }

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.run.begin_backward()
        tape, *saved = ctx.saved_tensors
        given = [None if g is None else g.resolve_conj() for g in gradients[:-1]]
        inputs = [ctx.spares[i][0] if tensor is None else tensor for i, tensor in enumerate(saved)]
        failure = None
        if is_plain_backward(tape, *given):
            try:
                found = _backward_by_kernel(ctx, inputs, given, tape)
                # A zero gradient for an unused entry may have met an infinite derivative.
                if not ctx.run.loop.computes_unused or not has_nan(found):
                    return None, *found
                failure = MET_NAN
            except _core.BuildError as error:
                failure = backward_refusal(error)
        _require_original_inputs(ctx)
        wanted = ctx.needs_input_grad[1:]
        return None, *ctx.settings.other_backward(ctx.run, inputs, wanted, given, failure)


# `apply` would work this out again on every call.
vars(FusedLoop.forward)["__signature__"] = inspect.signature(FusedLoop.forward)


def has_nan(gradients: Gradients) -> bool:
    return any(in_any_member(g.sum().isnan()) for g in gradients if g is not None)


def _require_original_inputs(ctx: Any) -> None:
    place = ctx.run.loop.place
    if any(not t.is_inference() and t._version != version for t, version in ctx.spares.values()):
        raise RuntimeError(
            f"an input of the loop in {place.function} was modified by an inplace "
            "operation, but a batched or second derivative needs the original"
        )
    if ctx.run.reach is not None:
        ctx.run.reach.require_original_inputs(place)


def _backward_by_kernel(
    ctx: Any, inputs: list[Tensor], given: Sequence[Tensor | None], tape: Tensor
) -> Gradients:
    run, loop, variant = ctx.run, ctx.run.loop, ctx.settings.variant
    presence = run.presence(given)
    is_given = [gradient is not None for gradient in given]
    is_partial = [flags is not None for flags in presence]
    trial = GradientTrial(loop, variant, inputs, is_given).if_possible()
    differentiated, flagged = variant.prepare_backward(is_given, is_partial, run.steps, trial)
    results = {i: torch.empty_like(inputs[i]) for i in differentiated}
    reached = {
        i: tape.new_empty(
            [run.steps] if loop.roles.get(i) is Role.SEQUENCE else [], dtype=torch.bool
        )
        for i in (flagged if run.reads_flags(is_partial) else [])
    }
    targets = [*results.values(), *reached.values()]
    with torch._C._profiler._RecordFunctionFast(f"loopfuse::{loop.place.function} backward"):
        # The kernel reads each history as the last step left it.
        inputs = [ctx.histories.get(i, tensor) for i, tensor in enumerate(inputs)]
        arguments = [*given, *presence], targets, tape, run.steps, loop.resources()
        loop.backward(variant, inputs, *arguments, host=ctx.settings.host)
    run.drop_unreached(results, reached)
    return [results.get(position) for position in range(len(inputs))]
