"""A launch: one run of a kernel over a stretch of steps, from drawing its noise to its effects."""

from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse._errors import Refusal, StepRaised
from loopfuse._plan.plan import Plan
from loopfuse._plan.stretch import Stretch
from loopfuse._run.autograd_node import run_loop
from loopfuse._run.backward_reads import check_for_backward
from loopfuse._run.effects import Effects, LoopFrame
from loopfuse._run.inputs import fetch_inputs, originals_of
from loopfuse._run.noise import drawn
from loopfuse._run.outputs import Outputs
from loopfuse._run.reach import Reach
from loopfuse._run.state_gradients import StateGradients
from loopfuse._run.step import CompiledStep
from loopfuse._session import current

_NARROW_ROWS = Refusal(
    "it has so many narrow rows that PyTorch is faster",
    "pad the batch to a multiple of 16 rows, or pass `strict=True`",
)


def launch(plan: Plan, step: CompiledStep, stretch: Stretch, frame: LoopFrame) -> None:
    """If it raises, none of the steps has had any effect."""
    options, reach = current.options, Reach(stretch.steps)
    step.loop.executable.rethrow_failure()
    with drawn(plan.draws, stretch.scalars) as noise:
        known, tensors = step.prepare(fetch_inputs(plan, stretch, noise, reach), reach)
        variant = step.loop.variant(tensors, options.memory == "low")
        if variant.wastes_vectors and not options.strict:
            raise _NARROW_ROWS.copy()
        tensors = step.protect(variant, known, tensors, reach, saves_memory=options.memory == "low")
        results = run_loop(step.loop, variant, tensors, stretch.steps, reach)
        if current.observer is not None:
            current.observer.launched(step.describe(), variant, stretch.steps)
        outputs = _outputs_of(plan, step, stretch, known, results, reach)
        effects = Effects(plan, stretch, outputs, frame, step.loop.time_axes)
        for action in [effects.prepare(effect) for effect in plan.effects]:
            action()


def _outputs_of(
    plan: Plan,
    step: CompiledStep,
    stretch: Stretch,
    known: dict[int, Tensor],
    results: Sequence[Tensor],
    reach: Reach,
) -> Outputs:
    finals, blocks = step.finals(results), step.complete(known, results, reach)
    for check in plan.checks:
        if not torch.all(blocks[check.tensor] == check.expected):
            reason = "a check on the values of a tensor fails at some step"
            raise StepRaised(reason, "make that check after the loop", check.line)
    check_reads = check_for_backward(plan.backward_reads, stretch.values, step.place)
    gradients = StateGradients(step, reach, check_reads)
    gradients.connect([known[item.tensor] for item in step.inputs], finals, blocks)
    links, per_step = plan.links, stretch.scalars.per_step
    originals = {tensor: originals_of(source, stretch) for tensor, source in links.sources.items()}
    taken = {tensor: per_step(condition) for tensor, (condition, _, _) in links.branches.items()}
    return Outputs(links, finals, blocks, originals, taken, reach, gradients)
