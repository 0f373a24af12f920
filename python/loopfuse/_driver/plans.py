"""The plans of one loop, and the order in which to try them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from loopfuse import _core
from loopfuse._capture.record import Offer, alternating_branches
from loopfuse._errors import HoldsLongerLoop, PicksObject, Place, Refusal
from loopfuse._plan.plan import Plan
from loopfuse._plan.stretch import Stretch
from loopfuse._run.measure import Measurer, measure
from loopfuse._run.step import CompiledStep

FEW_PLANS = 4  # that are tried sooner than an offer's sizes could be looked up
RECENT_PLANS = 24  # that are kept in any case
MOST_PLANS = 512  # a launch at new sizes tries all their guards, at a few microseconds each
MOST_SIZES = 8 * MOST_PLANS  # a plan serves any number of steps, which is among the sizes
FIRST_GUESS = 32  # steps; each later launch takes twice as many, which bounds the waste
SHORTEST_REMAINDER = 8  # steps


class KnownPlan:
    """A plan, and what using it has shown."""

    def __init__(self, plan: Plan, modes: Any, place: Place, relatives: _core.Relatives) -> None:
        self.plan, self.modes, self._place, self._relatives = plan, modes, place, relatives
        self._measurer = Measurer(plan)
        self.has_launched = False
        self.deferred_calls = 0  # that PyTorch has made, to put off a build
        self.refusal = plan.refusal  # the core may add one, when it first sees the step
        # A run of this length met only this refusal, so the next one gives up at its first step.
        self.futile_length = 0
        self.could_pick = False  # whether its loop was long enough to pick objects by the step
        self._step: CompiledStep | None = None
        self._refused_numbers: list[Any] | None = None  # see `_still_refuses`

    def compiled(self) -> CompiledStep:
        if self._step is None:
            plan, inputs = self.plan, [item for item, _ in self.plan.inputs]
            try:
                self._step = CompiledStep(
                    plan.recording, inputs, [*plan.uses], self._place, self._relatives, plan.masks
                )
            except Refusal as refusal:
                self.refusal = refusal.copy()
                raise
        return self._step

    def match(self, offer: Offer, items: list[Any]) -> Stretch | None:
        """The offered steps that it holds for, if any."""
        if isinstance(self.refusal, PicksObject) and offer.may_pick and not self.could_pick:
            return None
        if isinstance(self.refusal, HoldsLongerLoop) and offer.unrolls_all:
            return None
        if (values := self.plan.guard(offer.variables, items)) is None:
            return None
        if self.refusal is None:
            most = self.plan.most_steps
            if self.plan.guesses:
                most = min(most, FIRST_GUESS + offer.guessed_right)
            # A remainder of a step or two would be no launch of its own.
            steps = offer.steps if offer.steps < most + SHORTEST_REMAINDER else most
            stretch = self._measurer.measure(values, steps)
            if self._has_begun_to_alternate(offer, stretch):
                return None
            return stretch if stretch.steps > 0 or stretch.obstacle else None
        return Stretch({}, values, 0) if self._still_refuses(values) else None

    def _has_begun_to_alternate(self, offer: Offer, stretch: Stretch) -> bool:
        """A branch may have kept to one side in the call that was recorded."""
        is_cut_again = offer.earlier_offers > 0 and 0 < stretch.steps < offer.steps
        if not is_cut_again or self.plan.short_runs is not None:
            return False
        return bool(alternating_branches(self.plan, stretch.values, offer.steps))

    def _still_refuses(self, values: list[Any]) -> bool:
        """A loop over layers asks on every call, so the answer is kept."""
        numbers = [value for value in values if type(value) in (int, float)]
        if self.plan.depends_on_numbers_only and numbers == self._refused_numbers:
            return True
        stretch = measure(self.plan, values, 1)
        holds = stretch.steps > 0 or stretch.obstacle is not None
        self._refused_numbers = numbers if holds else None
        return holds


def _sizes_in(values: list[Any]) -> tuple[Any, ...]:
    return tuple(value.shape for value in values if type(value) is Tensor and not value.is_nested)


class Plans:
    def __init__(self) -> None:
        self._all: list[KnownPlan] = []  # newest first
        self._by_sizes: dict[Any, list[KnownPlan]] = {}  # the older ones that have matched

    def add(self, known: KnownPlan) -> None:
        """Sizes come back, but a float that a schedule has left behind does not."""
        recent = [known, *self._all[: RECENT_PLANS - 1]]
        floats = {other.plan.particulars.floats for other in recent}
        older = [
            other
            for other in self._all[RECENT_PLANS - 1 : MOST_PLANS - 1]
            if other.refusal is None and other.plan.particulars.floats in floats
        ]
        if len(recent) + len(older) <= len(self._all):
            self._by_sizes.clear()  # which may hold one that is dropped
        self._all = recent + older

    def remove(self, known: KnownPlan) -> None:
        self._all = [other for other in self._all if other is not known]
        self._by_sizes.clear()

    def first_match(
        self, offer: Offer, items: list[Any], is_eligible: Callable[[KnownPlan], bool]
    ) -> tuple[KnownPlan, Stretch] | None:
        def among(plans: list[KnownPlan], refused: bool = False) -> Any:
            for known in plans:
                is_candidate = (known.refusal is not None) == refused and is_eligible(known)
                if is_candidate and (stretch := known.match(offer, items)) is not None:
                    return known, stretch
            return None

        found: tuple[KnownPlan, Stretch] | None = among(self._all[:FEW_PLANS])
        if found is None and len(self._all) > FEW_PLANS:
            if len(self._by_sizes) > MOST_SIZES:
                self._by_sizes.clear()
            likely = self._by_sizes.setdefault(_sizes_in([*offer.variables.values(), *items]), [])
            found = among(likely) or among(self._all[FEW_PLANS:])
            if found is not None and found[0] not in likely:
                likely.append(found[0])
        # A refusal's guard covers only the part of the step before it, so those are tried last.
        return found or among(self._all, refused=True)
