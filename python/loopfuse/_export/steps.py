"""Exports the remaining steps of a loop as one scan, or says why it cannot."""

from collections.abc import Callable
from typing import Any

from loopfuse._capture.record import Offer, record_for_export
from loopfuse._errors import NotTimeLoop, Refusal, StepRaised, StepsDiffer
from loopfuse._export.counters import Counters
from loopfuse._export.effects import Effects
from loopfuse._export.holders import Holders
from loopfuse._export.inputs import Inputs
from loopfuse._export.tracer import allowing_one_step, may_want_gradients, off_the_record
from loopfuse._plan.effects import Append
from loopfuse._plan.plan import Plan, Relation
from loopfuse._plan.recording import Role
from loopfuse._plan.scalars import Condition, kind_of
from loopfuse._plan.stretch import Stretch
from loopfuse._plan.symbolic import example_of, is_free, unguarded
from loopfuse._run.measure import measure

_UNLIKE_STEPS = StepsDiffer(
    "its steps are not sure to be alike at every length",
    "write a choice that depends on the step's number as an `if` statement, or with torch.where",
)
_FIRST_STEP = StepsDiffer("its first step differs from the others", "write that step out")
_LOSES_GRADIENTS = Refusal(
    "its length is fixed and gradients are on, which a scan would not have",
    "leave its length free, or export under `torch.no_grad()`",
)
_LAST_STEP = Refusal(
    "the step leaves an object behind that only Python can make",
    "keep tensors and numbers, in variables, tuples or dicts",
)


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
            raise _UNLIKE_STEPS.copy()
        masked |= branches - {None}


def _example_of(plan: Plan, values: list[Any], steps: int) -> Stretch:
    """What a launch would check, at the example's length."""
    with unguarded():
        stretch = measure(plan, [*map(example_of, values)], steps)
    if stretch.steps < steps:
        raise (stretch.obstacle or _UNLIKE_STEPS).copy()
    stretch.values.clear()  # since references to lists are counted
    return stretch


def _actions(inputs: Inputs, example: Stretch, holders: Holders) -> list[Callable[[], object]]:
    try:
        effects = Effects(inputs, example, holders)
        # Lists come first, since another effect may store one.
        in_order = sorted(inputs.plan.effects, key=lambda effect: not isinstance(effect, Append))
        return [effects.prepare(effect) for effect in in_order]
    except (RuntimeError, ValueError, IndexError) as error:
        cause = str(error).partition("\n")[0]
        reason = f"PyTorch cannot trace the step as a scan: {cause}"
        raise StepRaised(reason, "give every step the same shapes") from None


def export_steps(offer: Offer, steps: Any, is_first: bool) -> dict[str, Any]:
    """Returns the variables to assign. If it raises Refusal, the steps have had no effect."""
    holders = Holders(offer)
    offer.unrolls_all = is_free(steps)
    with off_the_record():
        plan, counters = _plan_for_any_length(offer, holders, steps)
        example = _example_of(plan, holders.values, offer.steps)
        if not all(_is_steady(relation, counters) for relation in plan.relations):
            raise _UNLIKE_STEPS.copy()
    if plan.needs_last_step:
        raise _LAST_STEP.copy()
    if plan.needs_first_step and is_first:
        raise _FIRST_STEP.copy()
    if not is_free(steps) and all(item.role != Role.CARRY for item, _ in plan.inputs):
        raise NotTimeLoop("it carries no state", "loop over a free length")
    if not is_free(steps) and may_want_gradients():
        raise _LOSES_GRADIENTS.copy()
    with allowing_one_step():
        for action in _actions(Inputs(plan, holders.values, counters), example, holders):
            action()
    return holders.assigned
