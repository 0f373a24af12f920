"""Takes a loop through its steps: fused where a plan holds, in PyTorch where none does."""

import enum
from types import FrameType
from typing import Any

from loopfuse import _core
from loopfuse._capture.record import TOO_DEEP, Offer
from loopfuse._driver.account import Account
from loopfuse._driver.history import PutOff, history_of
from loopfuse._driver.modes import refuse_anomaly_mode
from loopfuse._driver.payoff import MORE_WORK, payoff_of
from loopfuse._driver.plans import KnownPlan
from loopfuse._driver.policy import NEVER, Policy
from loopfuse._driver.state_probe import MOST_UNLIKE_LAYERS
from loopfuse._errors import (
    DependsOnValues,
    HoldsLongerLoop,
    InternalError,
    Refusal,
    StepRaised,
    StepsDiffer,
)
from loopfuse._plan.plan import Plan
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream
from loopfuse._plan.stretch import Stretch
from loopfuse._reports import build_refusal
from loopfuse._run.effects import LoopFrame
from loopfuse._run.launch import launch
from loopfuse._run.op_advice import costly_host_calls
from loopfuse._run.step import CompiledStep
from loopfuse._session import current, stats

ENDLESS = 1 << 20  # steps of a `while` per launch: it bounds the lists of their numbers

_UNLIKE_STEPS = StepsDiffer(
    "consecutive steps take different paths, or work on different shapes",
    "pad the items to one shape, and write a choice between paths with torch.where",
)
_BAD_GUESSES = DependsOnValues(
    "its steps keep changing their path, by the values of a tensor",
    "express the choice with torch.where",
)


class State(enum.Enum):
    OFFERING = enum.auto()  # the next step is offered for fusing
    WAITING = enum.auto()  # PyTorch runs the steps up to the next offer
    GIVEN_UP = enum.auto()  # PyTorch runs all the rest


class Driver:
    """Each offer ends in a launch, a refusal or a wait, and the policy then sets the next one."""

    def __init__(self, site: Site, stream: Stream | None) -> None:
        self.site, self.stream, self._history = site, stream, history_of(site)
        length = None if stream is None or stream.is_endless() else len(stream)
        self.account = Account(site, self._history, length)
        self.policy = Policy(site, self._history, length)
        self.position, self.next_offer = 0, self.policy.first_offer()
        self._primed: tuple[Plan, int] | None = None  # a plan, and where its first step ended
        self._unrolls_all, self._offers = False, 0
        if (observer := current.observer) is not None:
            observer.entered(site.place, self)
        if 0 < self.next_offer < NEVER:
            self.account.note_early_exit()

    @property
    def state(self) -> State:
        if self.position >= self.next_offer:
            return State.OFFERING
        return State.GIVEN_UP if self.next_offer == NEVER else State.WAITING

    def remaining(self) -> int:
        if self.stream is None or self.stream.is_endless():
            return ENDLESS
        return len(self.stream) - self.position

    def consider(self, offer: Offer, frame: LoopFrame) -> dict[str, Any]:
        """Fuse as many steps as possible from here on. Returns the variables to assign."""
        if self.account.refusal is not None and self.account.holds_time_loop():
            self.next_offer = self.policy.after_inner_time_loop()
            return {}
        known = None
        self._unrolls_all |= isinstance(self.account.refusal, HoldsLongerLoop)
        offer.unrolls_all, offer.earlier_offers = self._unrolls_all, self._offers
        self._offers += 1
        try:
            known, stretch = self._find_plan(offer)
            self.account.only_warns |= known.plan.only_warns
            self.next_offer = self._take(known, stretch, frame)
        except PutOff:
            self.next_offer = self._put_off()
        except Refusal as refusal:
            refuser = known if known is not None and known.refusal is not None else None
            # A step that computes nothing may alternate with ones that cannot be fused.
            alternation = refuser.plan.short_runs if refuser and refuser.plan.refusal else None
            self.account.note_refusal(alternation or refusal)
            self.next_offer = self.policy.after_refusal(refusal, refuser, self.position)
            self.account.only_warns |= self.policy.has_waited
        return frame.assigned

    def _find_plan(self, offer: Offer) -> tuple[KnownPlan, Stretch | None]:
        refuse_anomaly_mode()
        try:
            offer.guessed_right = self.position - self.policy.guessing_since
            policy = self.policy
            return self._history.find(
                offer, policy.is_paused, policy.wrong_guessers, policy.may_put_off
            )
        except RecursionError:
            raise TOO_DEEP.copy() from None

    def _take(self, known: KnownPlan, stretch: Stretch | None, frame: LoopFrame) -> int:
        """Launch the steps or leave them to PyTorch. Returns the position of the next offer."""
        plan = known.plan
        if known.refusal is not None:
            raise known.refusal.copy()
        if stretch is None or stretch.steps - plan.needs_last_step < self.policy.fewest_steps:
            raise self._why_so_few_steps(plan, stretch)
        if plan.needs_first_step and self._primed != (plan, self.position):
            self._primed = plan, self.position + 1
            return self.position + 1
        if self.stream is not None:
            stretch.scalars.end_at(self.stream.longest_launch())
        try:
            step = known.compiled()
        except (_core.BuildError, _core.InternalError) as error:
            return self._give_up(error)
        if not self.policy.accepts_host_calls(step):
            return self._give_up(costly_host_calls(step.loop.hosted))
        steps = stretch.steps - plan.needs_last_step
        payoff = payoff_of(plan, step, stretch)
        if not self.policy.accepts_work(payoff):
            return self._give_up(MORE_WORK.copy())
        if not self.policy.wants_launch(plan, payoff, steps, self.position):
            return self._pass_over(plan, steps, has_state=bool(step.loop.carries))
        if self.policy.puts_off_build(known, steps * len(step.loop.calls)):
            current.open_cases += 1
            return self._put_off()
        try:
            is_complete = self._launch(known, step, stretch, frame)
        except (Refusal, _core.BuildError, RuntimeError, IndexError) as error:
            return self._give_up(error)
        if plan.guesses:
            self.policy.note_gain(payoff.gain(stretch.steps, stretch.runs))
        if is_complete:
            return self._advance(plan, stretch.steps)
        return self._after_wrong_guess(known, stretch)

    def _put_off(self) -> int:
        """A recording or a build would not pay for this run, but may for a later one."""
        self.account.note_short(has_state=True)
        return NEVER

    def _launch(
        self, known: KnownPlan, step: CompiledStep, stretch: Stretch, frame: LoopFrame
    ) -> bool:
        if known.has_launched:
            return launch(known.plan, step, stretch, frame)
        builds = stats().compiles
        is_complete = launch(known.plan, step, stretch, frame)
        known.has_launched, has_built = True, stats().compiles > builds
        self._history.rebuilds.note_first_launch(known.plan.particulars, has_built, self.site.place)
        return is_complete

    def _advance(self, plan: Plan, steps: int) -> int:
        self.position += steps
        self.account.note_launch(steps, self.position)
        if self.stream is not None:
            self.stream.skip(steps)
        return self.policy.after_launch(plan, self.position)

    def _after_wrong_guess(self, known: KnownPlan, stretch: Stretch) -> int:
        if stretch.steps > 0:
            self._advance(known.plan, stretch.steps)
        next_offer = self.policy.after_wrong_guess(
            known, stretch.failed_branch, stretch.steps, self.position
        )
        if next_offer == NEVER:
            self.account.note_failed_launch(known.plan.short_runs or _BAD_GUESSES)
        return next_offer

    def _why_so_few_steps(self, plan: Plan, stretch: Stretch | None) -> Refusal:
        refusal = ((stretch and stretch.obstacle) or plan.short_runs or _UNLIKE_STEPS).copy()
        is_short = self.stream is not None and len(self.stream) <= MOST_UNLIKE_LAYERS
        refusal.only_warns |= is_short and refusal.reason == _UNLIKE_STEPS.reason
        return refusal

    def _pass_over(self, plan: Plan, steps: int, has_state: bool) -> int:
        next_offer = self.policy.after_short_stretch(self.position + steps)
        if self.policy.has_many_short_stretches:
            self.account.note_refusal(plan.short_runs or _UNLIKE_STEPS)
        else:
            self.account.note_short(has_state)
        return next_offer

    def _give_up(self, error: BaseException) -> int:
        """Nothing has been applied, so PyTorch can run the steps, and raise at the user's line."""
        if isinstance(error, Refusal):
            refusal = error
        elif isinstance(error, _core.BuildError):
            refusal = build_refusal(error)
        elif isinstance(error, _core.InternalError):
            refusal = InternalError(str(error))
        else:
            advice = (
                "keep every index, divisor and matrix valid, at steps whose result is not used too"
            )
            refusal = StepRaised(f"the fused steps raised: {error}", advice)
        self.account.note_failed_launch(refusal)
        return self.policy.after_failed_launch()

    def after_eager_step(self, frame: FrameType) -> None:
        """`frame` is the loop's."""
        if self.state is State.GIVEN_UP:
            self.account.examine(frame, self.position)
            self.account.report_early(self.position)
            self.account.spare_calls(frame)
        self.account.count(self.position)

    def finish(self) -> None:
        account = self.account
        has_given_up = self.state is State.GIVEN_UP and self.stream is not None
        account.only_warns |= not has_given_up and (account.fused > 0 or self.stream is None)
        if self.stream is not None:
            self.policy.note_no_exit()
        account.close(self.position)
