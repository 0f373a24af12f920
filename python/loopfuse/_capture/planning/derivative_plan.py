"""Checks that a derivative inside the step would be the same in eager, which has earlier steps."""

import operator

from torch import Tensor

from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.tracing.derivatives import Derivative
from loopfuse._errors import Refusal, StepsDiffer
from loopfuse._plan import sources
from loopfuse._plan.independence import THROUGH_HISTORY, Independence, reaches

_REQUIRES_GRAD = operator.attrgetter("requires_grad")


def plan_derivatives(draft: Draft) -> list[Independence]:
    recorder, derivatives = draft.recorder, draft.recorder.derivatives
    if not recorder.differentiates:
        return []
    for read in draft.world.reads:
        if isinstance(read.real, Tensor):
            draft.world.tests.append((read, _REQUIRES_GRAD, read.real.requires_grad))
    if not draft.world.hints.is_evaluation:
        _plan_flags_between_steps(draft)
    return [each for asked in derivatives.of_inputs for each in _independence(draft, asked)]


def _plan_flags_between_steps(draft: Draft) -> None:
    recorder, derivatives = draft.recorder, draft.recorder.derivatives
    results = [recorder.sample(tensor) for tensor in (*draft.nexts.values(), *draft.uses)]
    made = [result for result in results if recorder.input_index(result) is None]
    if not recorder.tracks_grad and any(result.grad_fn is not None for result in made):
        raise Refusal("the step turns gradients on", "turn them on around the loop, or `detach`")
    # PyTorch sets `requires_grad` on the user's tensors, which a kernel's results lack.
    draft.needs_first_step |= any(
        sources.is_users(draft.sources[i][1]) for i in derivatives.marked & draft.sources.keys()
    )
    draft.needs_last_step |= any(result.is_leaf and result.requires_grad for result in made)
    if derivatives.reads_flags or derivatives.of_inputs:
        _require_steady_flags(draft)


def _require_steady_flags(draft: Draft) -> None:
    derivatives, sample = draft.recorder.derivatives, draft.recorder.sample
    for carry, following in draft.nexts.items():
        required = sample(carry).requires_grad and carry not in derivatives.marked
        if carry != following and required != sample(following).requires_grad:
            name = draft.recording.tensors[carry].name
            raise StepsDiffer(
                f"`{name}` requires a gradient at some steps only",
                "take derivatives at `x.detach().requires_grad_()`, or with torch.func",
            )


def _tainted_carries(draft: Draft, target: int) -> set[int]:
    """The carries that, at a later step, have been computed from what is then the target."""
    leaves, sample = draft.recorder.derivatives.leaves, draft.recorder.sample
    others = {carry: sample(after) for carry, after in draft.nexts.items() if carry != target}
    if (following := draft.nexts.get(target, target)) != target:
        if following in draft.recorder.inputs:
            return set(others)
        return {carry for carry, after in others.items() if reaches([after], sample(following))}
    tainted: set[int] = set()
    pending = [target]
    while pending:
        leaf = leaves.get(pending.pop())
        found = {c for c, after in others.items() if leaf is not None and reaches([after], leaf)}
        pending += found - tainted
        tainted |= found
    return tainted


def _independence(draft: Draft, asked: Derivative) -> list[Independence]:
    leaves = draft.recorder.derivatives.leaves
    source = draft.sources.get(asked.target, (None, None))[1]
    if isinstance(source, sources.Noise) or sources.is_fresh_view(source):
        return []
    twins = {i for i, leaf in leaves.items() if leaf is leaves[asked.target]}
    used = {i for i, leaf in leaves.items() if reaches(asked.outputs, leaf)} - twins
    twins_part = len(twins) > 1 and any(draft.nexts.get(twin, twin) != twin for twin in twins)
    is_tainted = not used.isdisjoint(_tainted_carries(draft, asked.target))
    if twins_part or is_tainted or not isinstance(source, sources.Variable):
        raise Refusal(*THROUGH_HISTORY, asked.line)
    variables = [draft.sources[twin][1] for twin in twins if twin in draft.sources]
    reads = [variable.read for variable in variables if isinstance(variable, sources.Variable)]
    return [Independence(reads, used, asked.line)]
