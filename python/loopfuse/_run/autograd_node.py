"""Runs a loop of the core as one node of PyTorch's autograd."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._plan.recording import Role
from loopfuse._reports import backward_refusal, report
from loopfuse._run import gpu
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.first_run import GradientTrial, ValueTrial
from loopfuse._run.host_calls import HostCalls
from loopfuse._run.reach import OnePassReach, Reach
from loopfuse._session import StepCounts


def run_loop(
    loop: CoreLoop,
    variant: _core.Variant,
    tensors: Sequence[Tensor],
    steps: int,
    reach: Reach | None = None,
) -> Sequence[Tensor]:
    if not variant.needed and not torch._C._are_functorch_transforms_active():
        return _forward(loop, variant, tensors, steps)[:-1]
    settings = loop, variant, steps, reach, loop.host_calls(variant)
    results: Sequence[Tensor] = FusedLoop.apply(settings, *tensors)
    return results[:-1]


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


def _has_memory(tensor: Tensor | None) -> bool:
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
    return not torch.is_grad_enabled() and all(map(_has_memory, tensors))


class FusedLoop(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        (loop, variant, steps, _, host), *tensors = inputs
        return _forward(loop, variant, tensors, steps, host)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        (ctx.loop, ctx.variant, ctx.steps, ctx.reach, ctx.host), *tensors = inputs
        *results, tape = output
        needed = ctx.variant.needed or [False] * len(tensors)
        ctx.set_materialize_grads(False)
        ctx.histories = {i: results[result].detach() for i, result in ctx.loop.histories.items()}
        ctx.mark_non_differentiable(
            *(r for r, flows in zip(results, ctx.variant.differentiable, strict=True) if not flows)
        )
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
        tape, *saved = ctx.saved_tensors
        given = [None if g is None else g.resolve_conj() for g in gradients[:-1]]
        inputs = [ctx.spares[i][0] if tensor is None else tensor for i, tensor in enumerate(saved)]
        presence = _presence(ctx, given)
        if is_plain_backward(tape, *given):
            try:
                found = _backward_by_kernel(ctx, inputs, given, presence, tape)
                # A zero gradient for an unused entry may have met an infinite derivative.
                if not ctx.loop.computes_unused or not any(map(_has_nan, found)):
                    return None, *found
            except _core.BuildError as error:
                report(ctx.loop.place, backward_refusal(error))
            StepCounts.eager += ctx.steps
        return None, *_backward_by_replay(ctx, inputs, given, presence)


# `apply` would work this out again on every call.
vars(FusedLoop.forward)["__signature__"] = inspect.signature(FusedLoop.forward)


def _has_nan(gradient: Tensor | None) -> bool:
    return gradient is not None and bool(gradient.sum().isnan())


def _presence(ctx: Any, given: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For each result, the steps at which it has a gradient, or None for all."""
    if ctx.reach is None:
        return []
    blocks = zip(ctx.loop.outputs, given[len(ctx.loop.carries) :], strict=True)
    flags = [None if g is None else ctx.reach.flags(tensor, g) for tensor, g in blocks]
    return [None] * len(ctx.loop.carries) + flags


def _backward_by_kernel(
    ctx: Any,
    inputs: list[Tensor],
    given: Sequence[Tensor | None],
    presence: list[Tensor | None],
    tape: Tensor,
) -> list[Tensor | None]:
    loop, variant = ctx.loop, ctx.variant
    is_given = [gradient is not None for gradient in given]
    is_partial = [flags is not None for flags in presence]
    trial = GradientTrial(loop, variant, inputs, is_given).if_possible()
    differentiated, flagged = variant.prepare_backward(is_given, is_partial, ctx.steps, trial)
    # Reading flags waits for a GPU, so there they are left out unless whole steps may be skipped.
    may_skip_steps = loop.has_branches or any(is_partial)
    can_read = loop.gpu is None or (may_skip_steps and not gpu.is_capturing())
    wants_flags = ctx.reach is not None and can_read
    results = {i: torch.empty_like(inputs[i]) for i in differentiated}
    reached = {
        i: tape.new_empty([ctx.steps] if loop.roles[i] is Role.SEQUENCE else [], dtype=torch.bool)
        for i in (flagged if wants_flags else [])
    }
    targets = [*results.values(), *reached.values()]
    with torch._C._profiler._RecordFunctionFast(f"loopfuse::{loop.place.function} backward"):
        # The kernel reads each history as the last step left it.
        inputs = [ctx.histories.get(i, tensor) for i, tensor in enumerate(inputs)]
        arguments = [*given, *presence], targets, tape, ctx.steps, loop.resources()
        loop.backward(variant, inputs, *arguments, host=ctx.host)
    for position, flags in reached.items():
        if not flags.any():
            del results[position]
        elif flags.dim() > 0:
            ctx.reach.note(loop.inputs[position].tensor, flags.cpu())
    return [results.get(position) for position in range(len(inputs))]


def _backward_by_replay(
    ctx: Any, inputs: list[Tensor], given: Sequence[Tensor | None], presence: list[Tensor | None]
) -> list[Tensor | None]:
    """Slow, but differentiable again."""
    if any(not t.is_inference() and t._version != version for t, version in ctx.spares.values()):
        raise RuntimeError(
            f"an input of the loop in {ctx.loop.place.function} was modified by an inplace "
            "operation, but differentiating its gradient needs the original"
        )
    if ctx.reach is not None:
        ctx.reach.require_original_inputs(ctx.loop.place)
    wanted = [i for i, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
    used = [i for i, gradient in enumerate(given) if gradient is not None]

    inner = OnePassReach(ctx.steps)

    def run(*differentiated: Tensor) -> list[Tensor]:
        chosen = dict(zip(wanted, differentiated, strict=True))
        tensors = [chosen.get(i, tensor) for i, tensor in enumerate(inputs)]
        results = ctx.loop.replay_reached(tensors, ctx.steps, presence, inner)
        return [results[i] for i in used]

    cotangents: Any = [given[i] for i in used]
    if all(map(_has_memory, inputs)):
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of each, or an input that depends on another would be counted twice.
            leaves = [inputs[i].view_as(inputs[i]) for i in wanted]
            pairs = [
                pair for pair in zip(run(*leaves), cotangents, strict=True) if pair[0].requires_grad
            ]
            if not pairs:
                return [None] * len(inputs)
            results, cotangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                results, leaves, cotangents, create_graph=create_graph, allow_unused=True
            )
    else:
        found = torch.func.vjp(run, *(inputs[i] for i in wanted))[1](cotangents)
    if ctx.reach is not None:
        ctx.reach.guard_second_pass(found)
        inner.pass_notes_to(ctx.reach)
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(i) for i in range(len(inputs))]
