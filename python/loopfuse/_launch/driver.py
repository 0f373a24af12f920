"""Takes a loop through its steps: fused where a plan holds, in PyTorch where none does."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from types import FrameType
from typing import Any

from torch import Tensor, nn

from loopfuse import _core
from loopfuse._capture.interpreter import ALWAYS_UNROLLED
from loopfuse._capture.record import TOO_DEEP, Offer, record
from loopfuse._capture.world import LONGEST_QUEUE, StillFilling
from loopfuse._errors import (
    CaptureError,
    FallbackWarning,
    Line,
    NotTimeLoop,
    PicksObject,
    Refusal,
    StepRaised,
)
from loopfuse._launch.launch import Launch
from loopfuse._launch.modes import current_modes
from loopfuse._launch.pending import Pending
from loopfuse._launch.plan import Plan
from loopfuse._launch.streams import Stream, stream_of
from loopfuse._session import StepCounts, current
from loopfuse._site import Site, describe_fallback

OFFER = object()  # given to a loop in the place of an item

SHORTEST_TIME_LOOP = 4
LONGEST_LAYER_LOOP = 64
FEWEST_CALLS = 48  # that a launch must replace to be quicker than they are
MOST_STRIKES = 4  # steps in a row that do not fuse, before the rest is left to PyTorch
MOST_PLANS = 24
MOST_WASTED_RUNS = 4
ENDLESS = 1 << 20  # steps of a `while` per launch


def report_fallback(function: str, line: Line, refusal: Refusal, quietly: bool) -> None:
    if current.observer is not None:
        current.observer.fell_back(function, line, refusal)
        return
    message = describe_fallback(function, line, refusal)
    if current.options.strict:
        raise CaptureError(message)
    if not quietly:
        message += "\nThe loop runs in ordinary PyTorch: same results, no speed-up."
        warnings.warn_explicit(message, FallbackWarning, *line)


def _report(site: Site, refusal: Refusal) -> None:
    report_fallback(site.function, site.line, refusal, site.warned)
    site.warned = site.warned or current.observer is None


def _skips_this_run(site: Site) -> bool:
    if site.skips == 0 or current.options.strict or current.observer is not None:
        return False
    site.skips -= 1
    return True


def _variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    if type(snapshot) is dict:
        snapshot.clear()  # before Python 3.13 it would keep every value alive
    return variables


class Driver:
    def __init__(self, site: Site, stream: Stream | None) -> None:
        self.site, self.stream = site, stream
        self.position = 0
        self.fused = 0
        self.eager_until = 0  # the position of the next offer
        self.has_given_up = False
        self._strikes = 0
        self._recorded = False
        self._is_structural = False
        self._long_loops = current.long_loops
        self._refusal: Refusal | None = None
        self._primed: Plan | None = None  # the plan whose first step PyTorch has just run
        self._first_plan: Plan | None = None
        self._shortest = 1 if site.trusts_hidden_code and current.options.strict else 2
        if (observer := current.observer) is not None:
            observer.entered(site, self)
            self.has_given_up = observer.forbids_fusion

    def offer(self, pending: Pending | None, cells: Callable[[], Any]) -> dict[str, Any]:
        """Fuse as many steps as possible from here on. Returns the variables to assign."""
        frame = sys._getframe(1)
        variables = _variables_of(frame)
        site, private = self.site, set()
        if pending is not None:
            # The frame also holds a list that nothing else can, to count references against.
            lonely = sys.getrefcount(variables["_lf_lonely"])
            for name in site.lists.intersection(variables):
                if name not in site.only_appended:
                    pending.settle(variables[name])
                holders = sys.getrefcount(variables[name]) - (variables[name] in pending)
                if holders == lonely and type(variables[name]) is list:
                    private.add(id(variables[name]))
        own_cells = dict(zip(cells.__code__.co_freevars, cells.__closure__ or (), strict=True))
        first = frame.f_code.co_varnames[0] if frame.f_code.co_argcount else ""
        offer = Offer(
            site,
            variables,
            frame.f_globals,
            own_cells,
            self.stream,
            self.position,
            self.remaining(),
            first,
        )
        return self.consider(offer, pending, private)

    def remaining(self) -> int:
        return ENDLESS if self.stream is None else len(self.stream) - self.position

    def consider(self, offer: Offer, pending: Pending | None, private: set[int]) -> dict[str, Any]:
        is_outer = self._refusal is not None and self._holds_time_loop()
        if is_outer or (isinstance(self._refusal, StepRaised) and self._strikes >= MOST_STRIKES):
            self._give_up()
            return {}
        self.eager_until = self.position + 1
        try:
            try:
                launch = self._find_launch(offer)
            except RecursionError:
                raise Refusal(TOO_DEEP) from None
            launch.pending, launch.private_lists = pending, private
            if not self._run(launch):
                return {}
        except Refusal as refusal:
            self._refusal = refusal.copy()
            if not isinstance(refusal, StillFilling) or self.position > LONGEST_QUEUE:
                self._strikes += 1
            self._is_structural = isinstance(refusal, NotTimeLoop)
            is_final = isinstance(refusal, NotTimeLoop) and self._strikes > 1
            if is_final or (self._strikes >= MOST_STRIKES and not isinstance(refusal, StepRaised)):
                self._give_up()
            return {}
        self._strikes = self.site.wasted_runs = 0
        self.position += launch.steps
        self.fused += launch.steps
        StepCounts.fused += launch.steps
        if launch.steps > ALWAYS_UNROLLED:
            self._long_loops = current.long_loops = current.long_loops + 1
        self.eager_until = self.position + launch.plan.needs_last_step
        return launch.assigned

    def _give_up(self) -> None:
        self.has_given_up = True
        site, refusal = self.site, self._refusal
        is_hopeless = (
            self._first_plan is not None and self.fused == 0 and self._strikes >= MOST_STRIKES
        )
        if self._first_plan is not None:
            self._first_plan.leads_nowhere = is_hopeless
        site.wasted_runs = site.wasted_runs + 1 if self._recorded or is_hopeless else 0
        if site.wasted_runs > MOST_WASTED_RUNS:
            # Recording is dear. Matching a known refusal is cheap, but shows beside a short loop.
            site.skips = 2 ** min(site.wasted_runs - MOST_WASTED_RUNS, 10 if self._recorded else 4)
        elif isinstance(refusal, PicksObject) and not any(plan.step for plan in site.plans):
            site.layers = len(self.stream or ())
        self.finish()

    def finish(self) -> None:
        """Report the loop if its steps were refused, and most of them ran in PyTorch."""
        steps = self.position + (0 if self.stream is None else self.remaining())
        refusal, self._refusal = self._refusal, None
        is_mostly_eager = 2 * self.fused < steps and (self.has_given_up or self.fused == 0)
        if refusal is not None and is_mostly_eager and self._is_time_loop(refusal, steps):
            _report(self.site, refusal)
            self._long_loops = current.long_loops = current.long_loops + (steps > ALWAYS_UNROLLED)

    def _holds_time_loop(self) -> bool:
        return current.long_loops > self._long_loops and not self.site.trusts_hidden_code

    def _is_time_loop(self, refusal: Refusal, steps: int) -> bool:
        if self.site.trusts_hidden_code or self._holds_time_loop():
            return self.site.trusts_hidden_code
        if isinstance(refusal, NotTimeLoop):
            return steps > LONGEST_LAYER_LOOP and isinstance(refusal, PicksObject)
        return steps >= SHORTEST_TIME_LOOP

    def counts_steps(self) -> bool:
        """Whether its steps in PyTorch are those of a time loop, as far as is known."""
        return not (self._is_structural and self.fused == 0) and not self._holds_time_loop()

    def _find_launch(self, offer: Offer) -> Launch:
        site, items = self.site, offer.items()
        modes = current_modes(), self.stream and self.stream.structure()
        for plan in tuple(site.plans):
            if plan.modes == modes and (launch := self._match(plan, offer, items)) is not None:
                break
        else:
            self._recorded = True
            plan = record(offer, modes)
            if plan.is_reusable:
                site.plans = [plan, *site.plans[: MOST_PLANS - 1]]
            launch = self._match(plan, offer, items)
        if plan.refusal is not None:
            if self.position == 0 and not current.options.strict and current.observer is None:
                self._first_plan = plan
                self._strikes = MOST_STRIKES if plan.leads_nowhere else 0
            raise plan.refusal.copy()
        if launch is None or launch.steps - plan.needs_last_step < self._shortest:
            reason = "consecutive steps take different paths, or work on different shapes"
            is_short = self.stream is not None and len(self.stream) <= 2 * SHORTEST_TIME_LOOP
            obstacle = (launch and launch.obstacle) or plan.short_runs
            raise obstacle.copy() if obstacle else (NotTimeLoop if is_short else Refusal)(reason)
        return launch

    def _match(self, plan: Plan, offer: Offer, items: list[Any]) -> Launch | None:
        if (values := plan.guard(offer.variables, items)) is None:
            return None
        launch = plan.measure(offer.variables, values, 1 if plan.refusal else offer.steps)
        return launch if launch.steps > 0 or launch.obstacle else None

    def _stay_eager(self, launch: Launch, reason: str) -> bool:
        self.eager_until, self._refusal = self.position + launch.steps, None
        self.has_given_up = launch.steps == self.remaining()  # then one unbind gives the items
        if current.observer is not None:
            _report(self.site, Refusal(reason))
        return False

    def _run(self, launch: Launch) -> bool:
        """False if PyTorch is to run the next step, though nothing is wrong."""
        plan, options, observer = launch.plan, current.options, current.observer
        if plan.needs_first_step and self._primed is not plan:
            self._primed = plan
            return False
        self._primed = None
        launch.scalars.end_at(launch.steps - plan.needs_last_step)
        try:
            launch.step = plan.lowered(self.site.function)
        except Refusal as refusal:
            plan.refusal = refusal.copy()
            raise
        kernel = launch.step.kernel
        if not options.strict and launch.steps * len(kernel.calls) < FEWEST_CALLS:
            return self._stay_eager(launch, "it is so short that PyTorch is faster")
        try:
            known, tensors = launch.step.prepare(plan.fetch(launch))
            variant = kernel.variant(tensors, options.memory == "low")
            if not options.strict and variant.wastes_vectors:
                return self._stay_eager(launch, "it has so many narrow rows that PyTorch is faster")
            run = kernel.run if observer is None else observer.watching(self.site, plan, kernel)
            plan.apply(launch, known, run(variant, tensors, launch.steps))
        except _core.BuildError as error:
            plan.refusal = Refusal(str(error))
            self._strikes = MOST_STRIKES
            raise Refusal(str(error)) from None
        except (RuntimeError, IndexError) as error:
            # Nothing has been applied, so PyTorch can run the steps and raise at the user's line.
            self.has_given_up, self._refusal = True, StepRaised(f"the fused steps raised: {error}")
            return False
        except Refusal:
            self.has_given_up = True
            self._refusal = StepRaised("a check on the values of a tensor fails at some step")
            return False
        return True


class ForDriver(Driver):
    stream: Stream

    def __iter__(self) -> Iterator[Any]:
        stream = self.stream
        while stream.has(self.position) and not self.has_given_up:
            if self.position >= self.eager_until and self.remaining() >= self._shortest:
                yield OFFER
                continue
            self.position += 1
            yield stream.item(self.position - 1)
            StepCounts.eager += self.counts_steps()
        if stream.has(self.position):
            StepCounts.eager += self.remaining() if self.counts_steps() else 0
            yield from stream.rest(self.position)
        self.finish()


class WhileDriver(Driver):
    def __init__(self, site: Site) -> None:
        super().__init__(site, None)
        self._is_offering = False
        self.has_given_up = self.has_given_up or _skips_this_run(site)

    def wants(self) -> bool:
        self._is_offering = not self.has_given_up and self.position >= self.eager_until
        return self._is_offering

    def offering(self) -> bool:
        if not self._is_offering:
            self.position += 1
            StepCounts.eager += self.counts_steps()
            if self.has_given_up and self.position == SHORTEST_TIME_LOOP:
                self.finish()
        return self._is_offering

    def finish(self) -> None:
        if self.position >= SHORTEST_TIME_LOOP:  # before that, it may yet turn out to be short
            super().finish()


def _watch_iterator(site: Site, iterable: Any) -> Iterator[Any]:
    """Report a long loop over tensors or numbers that come one at a time."""
    iterator, is_data = iter(iterable), True
    for item in itertools.islice(iterator, 4 * SHORTEST_TIME_LOOP):
        is_data = is_data and all(
            type(leaf) in (Tensor, int) for leaf in (item if type(item) is tuple else [item])
        )
        yield item
    for item in iterator:
        if is_data:
            is_data = False
            reason = (
                f"it runs over a {type(iterable).__name__}, which gives its items one at a time"
            )
            _report(site, Refusal(reason, "loop over a range, a tensor or a list"))
        yield item


def enter_for(site: Site, iterable: Any) -> Any:
    """What a rewritten `for` iterates over."""
    stream = stream_of(iterable)
    if stream is None:
        is_structure = isinstance(iterable, nn.Module | Mapping | MappingView | Set | str)
        is_known = site.warned and not current.options.strict and current.observer is None
        return iterable if is_structure or is_known else _watch_iterator(site, iterable)
    shortest = 2 if current.options.strict else SHORTEST_TIME_LOOP
    if _skips_this_run(site):
        StepCounts.eager += len(stream) if site.warned else 0
    elif shortest <= len(stream) != site.layers:
        return ForDriver(site, stream)
    return iterable.rest(0) if stream is iterable else iterable
