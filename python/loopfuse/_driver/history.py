"""What has been learnt about a loop in earlier runs: above all, its plans."""

import weakref
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any

from loopfuse import _core
from loopfuse._capture.record import Offer, record
from loopfuse._driver.back_off import BackOff
from loopfuse._driver.modes import current_modes
from loopfuse._driver.plans import KnownPlan, Plans
from loopfuse._driver.rebuilds import Drift, Rebuilds
from loopfuse._plan.site import Site
from loopfuse._plan.stretch import Stretch
from loopfuse._reports import while_capturing
from loopfuse._run import gpu

MOST_REFUSALS = 4  # as many as one run can meet before it gives up
MOST_WASTED_RUNS = 4  # of recording in vain: enough for a warm-up with other shapes or flags


class PutOff(Exception):
    """Recording the step would take longer than running the loop in PyTorch."""


@dataclass
class Verdict:
    """Whether a refused loop is over time. If not, runs probe it again."""

    over_time_from: int | None = None  # the step that showed it, if its length is not known
    probes: BackOff = field(default_factory=BackOff)


@dataclass
class History:
    plans: Plans = field(default_factory=Plans)
    refusals: list[KnownPlan] = field(default_factory=list)  # the latest, reusable or not
    relatives: _core.Relatives = field(default_factory=_core.Relatives)
    rebuilds: Rebuilds = field(default_factory=Rebuilds)
    drift: Drift = field(default_factory=Drift)
    has_held_loop: bool = False  # whether a step has ever run another loop over time
    recordings: int = 0
    # Of runs that record a step and fuse none. A recording takes as long as some hundred steps.
    recording_runs: BackOff = field(default_factory=lambda: BackOff(MOST_WASTED_RUNS + 1, 2))
    verdicts: dict[Any, Verdict] = field(default_factory=dict)  # by cause and length

    flipping: set[Any] = field(default_factory=set)  # branches on tensors, to record both ways
    unguessed_steps: int = 0  # that PyTorch runs first, since guessing so early has not paid
    brief_steps: int = 0  # likewise, since the last run of a `while` was too short for a launch

    def note_flip(self, known: KnownPlan, branch: Any) -> None:
        """The plan has guessed a branch wrongly after a few steps."""
        if branch is not None and branch not in self.flipping:
            self.flipping.add(branch)
            self.plans.remove(known)

    def find(
        self,
        offer: Offer,
        is_paused: bool = False,
        excluded: Container[KnownPlan] = (),
        may_put_off: bool = False,
    ) -> tuple[KnownPlan, Stretch | None]:
        """The plan of the offered step, recorded now if need be, and the steps that it holds for.

        While recording `is_paused`, a refusal of a step of other sizes will do.
        """
        items = offer.items()
        modes = current_modes(), offer.stream and offer.stream.structure()

        is_drifting = may_put_off and self.drift.outweighs(offer.steps)

        def is_eligible(known: KnownPlan) -> bool:
            is_outdated = is_drifting and not self.drift.is_latest(known.plan.particulars)
            return known.modes == modes and known not in excluded and not is_outdated

        if (found := self.plans.first_match(offer, items, is_eligible)) is not None:
            self.drift.recordings.note_success()
            return found
        for known in self.refusals if is_paused else []:
            guard = known.plan.loose_guard
            if known.modes == modes and guard and guard(offer.variables, items) is not None:
                return known, None
        if is_drifting and self.drift.recordings.skips():
            raise PutOff
        if gpu.is_capturing():  # which would take in the recorder's own operations
            raise while_capturing("the loop has not been run with such inputs before")
        known = KnownPlan(record(offer, self.flipping), modes, offer.site.place, self.relatives)
        known.could_pick = offer.may_pick
        self.recordings += 1
        if known.plan.is_reusable:
            self.plans.add(known)
        if known.refusal is None:
            self.drift.note_recording(known.plan.particulars)
            if is_drifting and self.drift.outweighs(offer.steps):
                raise PutOff  # until a later call finds the floats the same
            return known, known.match(offer, items)
        self.refusals = [known, *self.refusals[: MOST_REFUSALS - 1]]
        return known, None


_histories: "weakref.WeakKeyDictionary[Site, History]" = weakref.WeakKeyDictionary()


def history_of(site: Site) -> History:
    return _histories.get(site) or _histories.setdefault(site, History())
