"""What has been learnt about a loop in earlier runs: above all, its plans."""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from loopfuse import _core
from loopfuse._capture.record import Offer, record
from loopfuse._driver.modes import current_modes
from loopfuse._driver.rebuilds import Rebuilds
from loopfuse._errors import HoldsLongerLoop, PicksObject, Place, Refusal
from loopfuse._plan.plan import Plan
from loopfuse._plan.site import Site
from loopfuse._plan.stretch import Stretch
from loopfuse._run.measure import measure
from loopfuse._run.step import CompiledStep

RECENT_PLANS = 24  # per loop, that are kept in any case
MOST_PLANS = 512  # each launch tries their guards in turn, of which most fail at the first shape
FIRST_GUESS = 32  # steps; each later launch takes twice as many, which bounds the waste
SHORTEST_REMAINDER = 8  # steps
MOST_REFUSALS = 4  # as many as one run can meet before it gives up


class KnownPlan:
    """A plan, and what using it has shown."""

    def __init__(self, plan: Plan, modes: Any, place: Place, relatives: _core.Relatives) -> None:
        self.plan, self.modes, self._place, self._relatives = plan, modes, place, relatives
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
                    plan.recording, inputs, list(plan.uses), self._place, self._relatives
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
            stretch = measure(self.plan, values, steps)
            return stretch if stretch.steps > 0 or stretch.obstacle else None
        return Stretch({}, values, 0) if self._still_refuses(values) else None

    def _still_refuses(self, values: list[Any]) -> bool:
        """A loop over layers asks on every call, so the answer is kept."""
        numbers = [value for value in values if type(value) in (int, float)]
        if self.plan.depends_on_numbers_only and numbers == self._refused_numbers:
            return True
        stretch = measure(self.plan, values, 1)
        holds = stretch.steps > 0 or stretch.obstacle is not None
        self._refused_numbers = numbers if holds else None
        return holds


@dataclass
class Verdict:
    """Whether a refused loop is over time. If not, runs probe it again, ever more rarely."""

    is_over_time: bool = False
    _stateless_runs: int = 0
    _runs_to_skip: int = 0

    def note_stateless_run(self) -> None:
        self._runs_to_skip = 2**self._stateless_runs - 1
        self._stateless_runs += 1

    def skips_run(self) -> bool:
        self._runs_to_skip -= 1
        return self._runs_to_skip >= 0


@dataclass
class History:
    plans: list[KnownPlan] = field(default_factory=list)  # newest first
    refusals: list[KnownPlan] = field(default_factory=list)  # the latest, reusable or not
    relatives: _core.Relatives = field(default_factory=_core.Relatives)
    rebuilds: Rebuilds = field(default_factory=Rebuilds)
    recordings: int = 0
    wasted_runs: int = 0  # in a row, that recorded a step and fused none
    unrecorded_runs: int = 0  # that are to pass before it is worth recording again
    verdicts: dict[Any, Verdict] = field(default_factory=dict)  # by cause and length

    flipping: set[Any] = field(default_factory=set)  # branches on tensors, to record both ways
    unguessed_steps: int = 0  # that PyTorch runs first, since a guess failed that early last time

    def note_flip(self, known: KnownPlan, branch: Any) -> None:
        """The plan has guessed a branch wrongly after a few steps."""
        if branch is not None and branch not in self.flipping:
            self.flipping.add(branch)
            self.plans = [other for other in self.plans if other is not known]

    def find(
        self, offer: Offer, is_paused: bool = False, excluded: Container[KnownPlan] = ()
    ) -> tuple[KnownPlan, Stretch | None]:
        """The plan of the offered step, recorded now if need be, and the steps that it holds for.

        While recording `is_paused`, a refusal of a step of other sizes will do.
        """
        items = offer.items()
        modes = current_modes(), offer.stream and offer.stream.structure()
        # A refusal's guard covers only the part of the step before it, so those are tried last.
        for known in sorted(self.plans, key=_is_refused):
            is_candidate = known.modes == modes and known not in excluded
            if is_candidate and (stretch := known.match(offer, items)) is not None:
                return known, stretch
        for known in self.refusals if is_paused else []:
            guard = known.plan.loose_guard
            if known.modes == modes and guard and guard(offer.variables, items) is not None:
                return known, None
        known = KnownPlan(record(offer, self.flipping), modes, offer.site.place, self.relatives)
        known.could_pick = offer.may_pick
        self.recordings += 1
        if known.plan.is_reusable:
            self._keep(known)
        if known.refusal is None:
            return known, known.match(offer, items)
        self.refusals = [known, *self.refusals[: MOST_REFUSALS - 1]]
        return known, None

    def _keep(self, known: KnownPlan) -> None:
        """Sizes come back, but a float that a schedule has left behind does not."""
        recent = [known, *self.plans[: RECENT_PLANS - 1]]
        floats = {other.plan.particulars.floats for other in recent}
        older = [
            other
            for other in self.plans[RECENT_PLANS - 1 : MOST_PLANS - 1]
            if other.refusal is None and other.plan.particulars.floats in floats
        ]
        self.plans = recent + older


def _is_refused(known: KnownPlan) -> bool:
    return known.refusal is not None


_histories: "weakref.WeakKeyDictionary[Site, History]" = weakref.WeakKeyDictionary()


def history_of(site: Site) -> History:
    return _histories.get(site) or _histories.setdefault(site, History())
