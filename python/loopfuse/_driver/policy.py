"""When to offer a loop's steps, when to give up on them, and when to stop recording them."""

import sys
from typing import Any

from loopfuse._capture.tracing.world import LONGEST_QUEUE, StillFilling
from loopfuse._driver.history import History
from loopfuse._driver.payoff import Payoff
from loopfuse._driver.plans import KnownPlan
from loopfuse._driver.rebuilds import CALLS_PER_BUILD
from loopfuse._errors import LoopEnds, NotTimeLoop, Refusal
from loopfuse._plan.plan import Plan
from loopfuse._plan.scalars import varies
from loopfuse._plan.site import Site
from loopfuse._run.step import CompiledStep
from loopfuse._session import current

NEVER = sys.maxsize
FEWEST_STEPS = 2  # of a launch: one step is no loop
MOST_STRIKES = 4  # refusals in a row: enough for a state that takes three steps to fill
MOST_IDLE_STRIKES = 2  # likewise, of steps that compute no tensor: only the first may be special
MOST_SHORT_STRETCHES = 4  # more than a special start, middle and end would leave
SHORTEST_WAIT = 8  # steps that must remain, for a launch after a wait to gain anything
SHORT_GUESS = 12  # steps, after which a wrong guess is no sign of a branch that alternates


class Policy:
    """For one run of a loop. Each `after_` method gives the position of the next offer."""

    def __init__(self, site: Site, history: History, length: int | None) -> None:
        self._history, self._length = history, length or NEVER
        self._is_strict = current.options.strict
        self.fewest_steps = 1 if site.is_function and self._is_strict else FEWEST_STEPS
        self.has_waited = False  # through steps that compute no tensor
        self._strikes = self._short_stretches = self._short_guesses = 0
        self._earlier_recordings = history.recordings
        self._has_fused = False
        self._gain = 0.0  # of the launches so far; see payoff.py
        self._unguessed_steps = history.unguessed_steps  # as the run began
        self.guessing_since = 0  # the position of the last wrong guess
        self.wrong_guessers: list[KnownPlan] = []  # plans that have just failed at their first step
        self._only_refuser: KnownPlan | None = None  # of every step so far
        self.may_put_off = not self._is_strict and current.observer is None
        # Steps that no guard matches twice would otherwise be recorded on every run.
        self.is_paused = self.may_put_off and history.recording_runs.skips()

    def first_offer(self) -> int:
        observer = current.observer
        if observer is not None and observer.forbids_fusion:
            return NEVER
        is_explained = observer is not None and not observer.is_timing
        return 0 if self._is_strict or is_explained else self._history.unguessed_steps

    def note_no_exit(self) -> None:
        """The loop has gone on, so the next run waits only half as long before it guesses."""
        self._history.unguessed_steps = self._unguessed_steps // 2

    def after_inner_time_loop(self) -> int:
        """A refused loop around a time loop is left alone, so that the inner one fuses."""
        return NEVER

    def after_failed_launch(self) -> int:
        """A build or a bad index would fail again at any later step."""
        return NEVER

    def accepts_host_calls(self, step: CompiledStep) -> bool:
        return self._is_strict or step.loop.executable.outweighs_host_calls

    def accepts_work(self, payoff: Payoff) -> bool:
        return self._is_strict or payoff.fused_step < payoff.eager_step

    def wants_launch(self, plan: Plan, payoff: Payoff, steps: int, position: int) -> bool:
        runs = [steps, steps] if plan.late is not None and plan.needs_last_step else [steps]
        # One stretch among many also pays for the offers in between, and for joining the results.
        has_others = self._short_stretches > 0 or position + steps + FEWEST_STEPS <= self._length
        is_minor = has_others and 2 * steps < self._length < NEVER and not plan.guesses
        return self._is_strict or payoff.gain(steps, runs) >= (2 * payoff.start if is_minor else 0)

    def note_gain(self, gain: float) -> None:
        self._gain += gain

    def puts_off_build(self, known: KnownPlan, calls: int) -> bool:
        """Where builds are frequent, a plan has to earn its own: it may never be used again."""
        is_spared = known.has_launched or not self.may_put_off
        if is_spared or not self._history.rebuilds.are_frequent(known.plan.particulars):
            return False
        known.deferred_calls += calls
        return known.deferred_calls < CALLS_PER_BUILD

    @property
    def has_many_short_stretches(self) -> bool:
        return self._short_stretches >= MOST_SHORT_STRETCHES

    def after_short_stretch(self, end: int) -> int:
        self._short_stretches += 1
        return end

    def after_launch(self, plan: Plan, end: int) -> int:
        self._strikes, self._only_refuser, self._has_fused = 0, None, True
        self._history.recording_runs.note_success()
        self.wrong_guessers = []
        self.note_no_exit()
        return end + 1 if plan.needs_last_step else end

    def after_wrong_guess(self, known: KnownPlan, branch: Any, kept: int, position: int) -> int:
        """The launch has `kept` some steps. PyTorch runs the one that goes another way."""
        guessed_right, self.guessing_since = position - self.guessing_since, position
        if self._gain < 0:  # if the loop ends here, the next run should not try so early
            self._history.unguessed_steps = 2 * position + SHORTEST_WAIT
        if guessed_right < SHORT_GUESS:
            self._history.note_flip(known, branch)
            self._short_guesses += 1
        else:
            self._short_guesses = 0
        if kept == 0:
            self.wrong_guessers.append(known)
        if self._short_guesses > MOST_SHORT_STRETCHES:
            self.note_no_exit()
            self._remember_futility()
            return NEVER
        return position + 1 + known.plan.needs_last_step

    def after_refusal(self, refusal: Refusal, known: KnownPlan | None, position: int) -> int:
        """`known` is the plan that refused, if any."""
        if not isinstance(refusal, LoopEnds):
            self.note_no_exit()
        remaining = self._length - position
        self._only_refuser = known if position == 0 or known is self._only_refuser else None
        if position == 0 and known is not None and known.futile_length == remaining:
            return NEVER
        if not isinstance(refusal, StillFilling) or position > LONGEST_QUEUE:
            self._strikes += 1
        most_strikes = MOST_IDLE_STRIKES if isinstance(refusal, NotTimeLoop) else MOST_STRIKES
        can_still_launch = remaining > FEWEST_STEPS
        if self._strikes < most_strikes and can_still_launch:
            return position + 1
        computes_nothing = type(refusal) is NotTimeLoop
        may_change = known is not None and any(varies(c.scalar) for c in known.plan.conditions)
        if computes_nothing and may_change and remaining > SHORTEST_WAIT:
            # Steps may start to compute later, as in `if t >= delay`. Each wait is twice the last.
            self.has_waited, self._strikes = True, 1
            return position + max(min(position, remaining // 2), 1)
        self._remember_futility()
        return NEVER

    def _remember_futility(self) -> None:
        history = self._history
        if self._only_refuser is not None:
            self._only_refuser.futile_length = self._length
        if history.recordings > self._earlier_recordings and not self._has_fused:
            history.recording_runs.note_failure()
