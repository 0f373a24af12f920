"""A launch: one run of a kernel over a stretch of steps, from drawing its noise to its effects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse._errors import StepRaised
from loopfuse._plan.gradient_flow import Tensors
from loopfuse._plan.plan import Plan
from loopfuse._plan.stretch import Stretch
from loopfuse._plan.transforms import in_any_member, is_transformed
from loopfuse._reports import while_capturing
from loopfuse._run import gpu
from loopfuse._run.backward_reads import check_for_backward
from loopfuse._run.effects import Effects, LoopFrame
from loopfuse._run.inputs import fetch_inputs, originals_of
from loopfuse._run.late_values import settle_late_values
from loopfuse._run.levels import run_loop
from loopfuse._run.noise import drawn
from loopfuse._run.outputs import Outputs
from loopfuse._run.placement import rows_at
from loopfuse._run.reach import Reach
from loopfuse._run.reports import make_reports
from loopfuse._run.state_gradients import StateGradients
from loopfuse._run.step import CompiledStep
from loopfuse._session import current


class _EndsEarlier(Exception):
    """The stretch has been shortened, so the kernel's results are of no use."""


def launch(plan: Plan, step: CompiledStep, stretch: Stretch, frame: LoopFrame) -> bool:
    """Shortens the stretch to the steps that it keeps. If it raises, none has had any effect.

    Returns false if the step after those goes another way than was guessed.
    """
    if (plan.checks or plan.first_turn is not None) and gpu.is_capturing():
        raise while_capturing("the step checks values, or draws by them")
    # The step that PyTorch is to run last must be known to take the recorded path too.
    planned, spare = stretch.steps, int(plan.needs_last_step)
    if plan.late is None:
        stretch.scalars.end_at(planned - spare)
    while stretch.steps > 0:
        try:
            _run_steps(plan, step, stretch, frame, spare)
            break
        except _EndsEarlier:
            spare = 0
        except (RuntimeError, IndexError):
            if not plan.guesses or stretch.steps == 1:
                raise
            stretch.scalars.end_at(stretch.steps // 2)  # it may be past the loop's exit
            planned = stretch.steps
    return stretch.steps > 0 and stretch.steps + plan.needs_last_step == planned


def _run_steps(
    plan: Plan, step: CompiledStep, stretch: Stretch, frame: LoopFrame, spare: int
) -> None:
    """With `spare`, it only finds out how many steps to keep, and leaves out that many more."""
    options, reach = current.options, Reach(stretch.steps)
    step.loop.executable.rethrow_failure()
    stretch.runs.append(stretch.steps)
    with drawn(plan, stretch.scalars, reach) as noise:
        known, tensors = step.prepare(fetch_inputs(plan, stretch, noise, reach), reach)
        saves_memory = plan.saves_memory or options.memory == "low"
        variant = step.loop.variant(tensors, saves_memory)
        tensors = step.protect(variant, known, tensors, reach, saves_memory)
        results = run_loop(step.loop, variant, tensors, stretch.steps, reach)
        blocks = step.complete(known, results, reach)
        if plan.late is not None:
            settle_late_values(plan.late, stretch, blocks)
            stretch.scalars.end_at(max(stretch.steps - spare, 0))
            if stretch.steps < reach.steps:
                raise _EndsEarlier
        outputs = _outputs_of(plan, step, stretch, known, step.finals(results), blocks, reach)
        effects = Effects(plan, stretch, outputs, frame, step.loop.time_axes)
        actions = [effects.prepare(effect) for effect in plan.effects]
        if plan.reports and not stretch.has_reported:
            stretch.has_reported = True
            make_reports(plan, stretch)
            if stretch.steps < reach.steps:
                raise _EndsEarlier
        if current.observer is not None:
            current.observer.launched(step.describe(), variant, stretch.steps)
        for action in actions:
            action()
        if plan.python_draws is not None:
            stretch.scalars.draw_for_real(plan.python_draws)


def _outputs_of(
    plan: Plan,
    step: CompiledStep,
    stretch: Stretch,
    known: dict[int, Tensor],
    finals: dict[int, Tensor],
    blocks: dict[int, Tensor],
    reach: Reach,
) -> Outputs:
    for check in plan.checks:
        values = blocks[check.tensor]
        if check.mask is not None:
            values = rows_at(values, stretch.scalars.steps_taken(check.mask))
        if in_any_member(torch.any(values != check.expected)):
            reason = "a check on the values of a tensor fails at some step"
            raise StepRaised(reason, "make that check after the loop", check.line)
    for tensor, order in plan.axis_orders.items():
        if tensor in finals:
            finals[tensor] = _in_order(finals[tensor], order)
    check_reads = check_for_backward(plan.backward_reads, stretch.values, step.place)
    tracked = _tracked_by_step(plan, stretch, step, known)
    if tracked:
        _detach_untracked(finals, tracked[-1])
        _detach_untracked(blocks, frozenset().union(*set(tracked)))
    gradients = StateGradients(step, reach, check_reads)
    gradients.connect([known[item.tensor] for item in step.inputs], finals, blocks)
    links, per_step = plan.links, stretch.scalars.per_step
    originals = {tensor: originals_of(source, stretch) for tensor, source in links.sources.items()}
    taken = {tensor: per_step(condition) for tensor, (condition, _, _) in links.branches.items()}
    return Outputs(links, finals, blocks, originals, taken, tracked, reach, gradients)


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """The same values, with the axes in that order in memory."""
    back = [order.index(axis) for axis in range(len(order))]
    return tensor.permute(order).contiguous().permute(back).clone()  # so that it is no view


def _tracked_by_step(
    plan: Plan, stretch: Stretch, step: CompiledStep, known: dict[int, Tensor]
) -> Sequence[Tensors]:
    """Empty with gradients off, and inside a transform, where `requires_grad` is not all."""
    flow = plan.gradient_flow
    if flow is None or not torch.is_grad_enabled() or is_transformed():
        return []
    inputs = frozenset(item.tensor for item in step.inputs if known[item.tensor].requires_grad)
    return flow.by_step(inputs, stretch.scalars) if inputs else []


def _detach_untracked(results: dict[int, Tensor], tracked: Tensors) -> None:
    for tensor in results.keys() - tracked:
        if results[tensor].requires_grad:
            results[tensor] = results[tensor].detach()
