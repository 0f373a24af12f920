"""Exports the remaining steps of a loop as one scan, or says why it cannot."""

from collections.abc import Callable
from typing import Any

from loopfuse._capture.record import Offer, record_for_export
from loopfuse._errors import InternalError, NotTimeLoop, Place, Refusal, StepsDiffer, origin_of
from loopfuse._export.call import running
from loopfuse._export.counters import Counters
from loopfuse._export.effects import Effects
from loopfuse._export.holders import Holders
from loopfuse._export.inputs import Inputs
from loopfuse._export.tracer import (
    allowing_one_step,
    by_additions,
    may_want_gradients,
    off_the_record,
)
from loopfuse._plan.effects import Append
from loopfuse._plan.plan import Plan, Relation
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Condition, kind_of
from loopfuse._plan.stretch import Stretch
from loopfuse._plan.symbolic import example_of, is_free, unguarded
from loopfuse._run.measure import measure

_UNPROVEN = StepsDiffer(
    "an index, a slice or a condition is not sure to act alike at all steps of every length",
    "pad the tensors, so that each index and slice stays inside them and keeps its size",
)
_UNSTEADY_LAG = StepsDiffer(
    "the step reads back what it wrote, at a distance that is not one fixed number",
    "keep the recent values in a tensor, and index that",
)
_UNLIKE_STEPS = StepsDiffer(
    "in the example, later steps differ from this one or index out of range",
    "give all items one shape",
)
_LOSES_GRADIENTS = Refusal(
    "its length is fixed and gradients are on, which a scan would not have",
    "leave its length free, or export under `torch.no_grad()`",
)
_LAST_STEP = Refusal(
    "the step leaves an object behind that only Python can make",
    "keep tensors and numbers, in variables, tuples or dicts",
)


class FirstStepDiffers(StepsDiffer):
    """As `Plan.needs_first_step` says."""


def _unproven(plan: Plan, counters: Counters) -> list[Condition]:
    """Types are left to `Columns`, which widens a number that may become a float."""
    changing = (c for c in plan.conditions if c.scalar.varies and c.scalar.function is not kind_of)
    return [condition for condition in changing if not counters.always_holds(condition)]


def _is_steady(relation: Relation, counters: Counters) -> bool:
    """Whether its lag is the example's at every length."""
    (later, later_mask), (earlier, earlier_mask) = relation.later, relation.earlier
    is_masked = later_mask is not None or earlier_mask is not None
    if not counters.stride(later) or counters.gap(later, earlier) is None:
        return False
    return relation.later is relation.earlier or not is_masked


def _plan_for_any_length(offer: Offer, holders: Holders, steps: Any) -> tuple[Plan, Counters]:
    """A branch that some length may take the other way is recorded both ways."""
    masked: set[Any] = set()
    while True:
        plan, holders.values = record_for_export(offer, masked)
        if plan.refusal is not None:
            raise plan.refusal.copy()
        counters = Counters(holders.values, steps)
        branches = {condition.branch for condition in _unproven(plan, counters)}
        if not branches:
            return plan, counters
        if branches <= {None, *masked}:
            raise _UNPROVEN.copy()
        masked |= branches - {None}


def _example_of(plan: Plan, values: list[Any], steps: int) -> Stretch:
    """What a launch would check, at the example's length."""
    with unguarded():
        stretch = measure(plan, [*map(example_of, values)], steps)
    if stretch.steps < steps:
        raise (stretch.obstacle or _UNLIKE_STEPS).copy()
    stretch.values.clear()  # since references to lists are counted
    return stretch


def _actions(
    inputs: Inputs, example: Stretch, holders: Holders, place: Place
) -> list[Callable[[], object]]:
    try:
        effects = Effects(inputs, example, holders, place)
        effects.watch_copies()
        # Lists come first, since another effect may store one.
        in_order = sorted(inputs.plan.effects, key=lambda effect: not isinstance(effect, Append))
        return [effects.prepare(effect) for effect in in_order]
    except Exception as error:  # the step has been recorded, so this is no mistake of the user's
        cause = str(error).partition("\n")[0]
        raise InternalError(f"tracing the scan raised {cause}, at {origin_of(error)}") from None


def export_steps(offer: Offer, steps: Any, is_primed: bool) -> dict[str, Any]:
    """Returns the variables to assign. If it raises Refusal, the steps have had no effect.

    `is_primed` says that the step before was written out because of FirstStepDiffers.
    """
    holders, steps = Holders(offer), by_additions(steps)
    offer.unrolls_all = is_free(steps)
    with off_the_record():
        plan, counters = _plan_for_any_length(offer, holders, steps)
        example = _example_of(plan, holders.values, offer.steps)
        if not all(_is_steady(relation, counters) for relation in plan.relations):
            raise _UNSTEADY_LAG.copy()
    if plan.needs_last_step:
        raise _LAST_STEP.copy()
    if plan.needs_first_step and not is_primed:
        raise FirstStepDiffers("its first step differs from the others", "write that step out")
    if not is_free(steps) and all(item.role != Role.CARRY for item, _ in plan.inputs):
        raise NotTimeLoop("it carries no state", "loop over a free length")
    if not is_free(steps) and may_want_gradients():
        raise _LOSES_GRADIENTS.copy()
    inputs, place = Inputs(plan, holders.values, counters), offer.site.place
    with allowing_one_step():
        for action in _actions(inputs, example, holders, place):
            action()
    running.call.lengths.append((steps, place))
    return holders.assigned
