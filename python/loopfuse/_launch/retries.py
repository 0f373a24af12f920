"""When to offer a loop's steps again after a refusal, and when to stop recording them."""

import sys

from loopfuse._capture.scalars import varies
from loopfuse._capture.world import LONGEST_QUEUE, StillFilling
from loopfuse._errors import NotTimeLoop, PicksObject, Refusal
from loopfuse._launch.plan import Plan
from loopfuse._session import current
from loopfuse._site import Site

NEVER = sys.maxsize
MOST_STRIKES = 4  # refusals in a row: enough for a state that takes three steps to fill
MOST_PLANS = 24  # per loop: each launch tries their guards in turn
MOST_WASTED_RUNS = 4
LONGEST_PAUSE = 1024  # runs without a recording, which takes as long as some hundred steps


class Retries:
    """For one run of a loop."""

    def __init__(self, site: Site, length: int | None) -> None:
        self.site, self.length = site, length
        self.has_waited = False  # through steps that compute no tensor
        self._strikes = 0
        self._has_recorded = False
        self._has_fused = False
        self._first: Plan | None = None  # while it has refused every step so far
        # Steps that no guard matches twice would otherwise be recorded on every run.
        is_watched = current.options.strict or current.observer is not None
        self.is_paused = site.unrecorded_runs > 0 and not is_watched
        site.unrecorded_runs -= self.is_paused

    def note_recording(self, plan: Plan) -> None:
        self._has_recorded = True
        if plan.is_reusable:
            self.site.plans = [plan, *self.site.plans[: MOST_PLANS - 1]]
        if plan.refusal is not None:
            self.site.refusals = [plan, *self.site.refusals[: MOST_STRIKES - 1]]

    def note_launch(self) -> None:
        self._strikes, self._first, self._has_fused = 0, None, True
        self.site.wasted_runs = self.site.unrecorded_runs = 0

    def next_offer(self, refusal: Refusal, plan: Plan | None, position: int) -> int:
        """The position at which to try again, or NEVER. `plan` is the one that refused, if any."""
        remaining = (self.length or NEVER) - position
        self._first = plan if position == 0 or plan is self._first else None
        if position == 0 and plan is not None and plan.futile_length == remaining:
            return NEVER
        if not isinstance(refusal, StillFilling) or position > LONGEST_QUEUE:
            self._strikes += 1
        most = 2 if isinstance(refusal, NotTimeLoop) else MOST_STRIKES
        if self._strikes < most and remaining > 2:
            return position + 1
        computes_nothing = isinstance(refusal, NotTimeLoop) and not isinstance(refusal, PicksObject)
        may_change = plan is not None and any(varies(c.scalar) for c in plan.conditions)
        if computes_nothing and may_change and remaining > 2 * MOST_STRIKES:
            # As before a delay line has filled. Doubling keeps the number of offers small.
            self.has_waited, self._strikes = True, 1
            return position + max(min(position, remaining // 2), 1)
        self._give_up()
        return NEVER

    def _give_up(self) -> None:
        site = self.site
        if self._first is not None:
            self._first.futile_length = self.length or NEVER
        if self._has_recorded and not self._has_fused:
            site.wasted_runs += 1
            if site.wasted_runs > MOST_WASTED_RUNS:
                site.unrecorded_runs = min(
                    2 ** (site.wasted_runs - MOST_WASTED_RUNS), LONGEST_PAUSE
                )
