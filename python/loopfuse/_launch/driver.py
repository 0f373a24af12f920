"""Takes a loop through its steps: fused where a plan holds, in PyTorch where none does."""

import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, MappingView, Set
from types import FrameType
from typing import Any

from torch import Tensor, nn

from loopfuse import _core
from loopfuse._capture.record import TOO_DEEP, Offer, record
from loopfuse._errors import Refusal, StepRaised, StepsDiffer
from loopfuse._launch.account import (
    MOST_UNLIKE_LAYERS,
    SHORTEST_TIME_LOOP,
    Account,
    is_over_time,
    variables_of,
)
from loopfuse._launch.launch import Launch
from loopfuse._launch.modes import current_modes, refuse_anomaly_mode
from loopfuse._launch.noise import drawn
from loopfuse._launch.pending import Pending
from loopfuse._launch.plan import Plan
from loopfuse._launch.reach import Reach
from loopfuse._launch.reports import build_refusal
from loopfuse._launch.retries import MOST_STRIKES, NEVER, Retries
from loopfuse._launch.streams import Stream, stream_of
from loopfuse._session import current
from loopfuse._site import Site

OFFER = object()  # given to a loop in the place of an item

FEWEST_CALLS = 48  # that a launch must replace to be quicker than they are
ENDLESS = 1 << 20  # steps of a `while` per launch
RAISING_ITEM = 17  # of an iterator: under `strict=True`, a shorter loop only warns

_UNLIKE_STEPS = StepsDiffer(
    "consecutive steps take different paths, or work on different shapes",
    "pad the items to one shape, and write a choice between paths with torch.where",
)
_NARROW_ROWS = Refusal(
    "it has so many narrow rows that PyTorch is faster",
    "pad the batch to a multiple of 16 rows, or pass `strict=True`",
)


def _toolchain() -> tuple[str | None, ...]:
    return os.environ.get("CXX"), os.environ.get("PATH")


class Driver:
    def __init__(self, site: Site, stream: Stream | None) -> None:
        self.site, self.stream = site, stream
        length = None if stream is None else len(stream)
        self.account, self._retries = Account(site, length), Retries(site, length)
        self.position = 0
        self.next_offer = 0  # the position at which steps are offered again, or NEVER
        self._reports_last = False  # so that an error in a later step comes first
        self._short_runs = 0
        self._plan: Plan | None = None  # that the latest offer matched
        self._primed: Plan | None = None  # the plan whose first step PyTorch has just run
        self._shortest = 1 if site.trusts_hidden_code and current.options.strict else 2
        if (observer := current.observer) is not None:
            observer.entered(site, self)
            self.next_offer = NEVER if observer.forbids_fusion else 0

    def offer(self, pending: Pending | None, cells: Callable[[], Any]) -> dict[str, Any]:
        """Fuse as many steps as possible from here on. Returns the variables to assign."""
        frame = sys._getframe(1)
        variables = variables_of(frame)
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
        account = self.account
        if account.refusal is not None and account.holds_time_loop():
            self.next_offer = NEVER
            return {}
        self.next_offer, self._plan = self.position + 1, None
        try:
            try:
                launch = self._find_launch(offer)
            except RecursionError:
                raise TOO_DEEP.copy() from None
            launch.pending, launch.private_lists = pending, private
            if not self._run(launch):
                return {}
        except Refusal as refusal:
            account.note_refusal(refusal)
            self.next_offer = self._retries.next_offer(refusal, self._plan, self.position)
            account.only_warns |= self._retries.has_waited
            return {}
        self._retries.note_launch()
        account.note_launch(launch.steps)
        self.position += launch.steps
        account.count(self.position)
        self.next_offer = self.position + launch.plan.needs_last_step
        return launch.assigned

    def after_eager_step(self, frame: FrameType) -> None:
        """`frame` is the loop's."""
        if self.next_offer == NEVER:
            self.account.examine(frame, self.position)
            if not self._reports_last:
                self.account.report(self.position)
        self.account.count(self.position)

    def finish(self) -> None:
        account = self.account
        has_given_up = self.next_offer == NEVER and self.stream is not None
        account.only_warns |= not has_given_up and (account.fused > 0 or self.stream is None)
        account.report(self.position)
        account.count(self.position)

    def _find_launch(self, offer: Offer) -> Launch:
        refuse_anomaly_mode()
        items = offer.items()
        modes = current_modes(), self.stream and self.stream.structure()
        # A refusal's guard covers only the part of the step before it, so those are tried last.
        for plan in sorted(self.site.plans, key=lambda plan: plan.refusal is not None):
            if plan.modes == modes and (launch := self._match(plan, offer, items)) is not None:
                break
        else:
            plan = self._similar_refusal(offer, items, modes) or self._record(offer, modes)
            launch = None if plan.refusal else self._match(plan, offer, items)
        self._plan = plan
        if plan.refusal is not None:
            raise plan.refusal.copy()
        if launch is None or launch.steps - plan.needs_last_step < self._shortest:
            self._plan = None
            refusal = ((launch and launch.obstacle) or plan.short_runs or _UNLIKE_STEPS).copy()
            is_short = self.stream is not None and len(self.stream) <= MOST_UNLIKE_LAYERS
            refusal.only_warns |= is_short and refusal.reason == _UNLIKE_STEPS.reason
            raise refusal
        return launch

    def _record(self, offer: Offer, modes: Any) -> Plan:
        plan = record(offer, modes)
        self._retries.note_recording(plan)
        return plan

    def _similar_refusal(self, offer: Offer, items: list[Any], modes: Any) -> Plan | None:
        for plan in self.site.refusals if self._retries.is_paused else []:
            guard = plan.loose_guard
            if plan.modes == modes and guard and guard(offer.variables, items) is not None:
                return plan
        return None

    def _match(self, plan: Plan, offer: Offer, items: list[Any]) -> Launch | None:
        if (values := plan.guard(offer.variables, items)) is None:
            return None
        if plan.refusal is not None:
            holds = plan.refuses(offer.variables, values)
            return Launch(plan, offer.variables, values, 0) if holds else None
        launch = plan.measure(offer.variables, values, offer.steps)
        return launch if launch.steps > 0 or launch.obstacle else None

    def _pass_over(self, launch: Launch) -> None:
        """Leave to PyTorch a run of steps that is too short to gain."""
        self._short_runs += 1
        self.next_offer = self.position + launch.steps
        if self._short_runs < MOST_STRIKES:
            self.account.note_short()
        else:
            self.account.note_refusal(launch.plan.short_runs or _UNLIKE_STEPS)

    def _give_up(self, refusal: Refusal) -> None:
        self.account.note_refusal(refusal)
        self.account.is_time_loop, self.next_offer = True, NEVER

    def _run(self, launch: Launch) -> bool:
        """False if PyTorch is to run the next step."""
        plan, options = launch.plan, current.options
        if plan.needs_first_step and self._primed is not plan:
            self._primed = plan
            return False
        self._primed = None
        launch.scalars.end_at(launch.steps - plan.needs_last_step)
        try:
            launch.step = plan.lowered(self.site.place)
        except Refusal as refusal:
            plan.refusal = refusal.copy()
            raise
        kernel = launch.step.kernel
        if not options.strict and launch.steps * len(kernel.calls) < FEWEST_CALLS:
            self._pass_over(launch)
            return False
        try:
            with drawn(plan.draws, launch.scalars, launch.noise):
                self._launch(launch)
        except _core.BuildError as error:
            self._refuse_until_toolchain_changes(plan, build_refusal(error))
        except (RuntimeError, IndexError) as error:
            # Nothing has been applied, so PyTorch can run the steps and raise at the user's line.
            advice = "keep every index and divisor valid, at steps whose result is not used too"
            self._give_up(StepRaised(f"the fused steps raised: {error}", advice))
            self._reports_last = True
        except Refusal as refusal:
            self._give_up(refusal)
            self._reports_last = isinstance(refusal, StepRaised)
        else:
            return True
        return False

    def _launch(self, launch: Launch) -> None:
        plan, step, reach = launch.plan, launch.step, Reach(launch.steps)
        options, observer = current.options, current.observer
        known, tensors = step.prepare(plan.fetch(launch, reach), reach)
        variant = step.kernel.variant(tensors, options.memory == "low")
        if not options.strict and variant.wastes_vectors:
            raise _NARROW_ROWS.copy()
        tensors = step.protect(variant, known, tensors, saves_memory=options.memory == "low")
        run = (
            step.kernel.run if observer is None else observer.watching(self.site, plan, step.kernel)
        )
        plan.apply(launch, known, run(variant, tensors, launch.steps, reach), reach)

    def _refuse_until_toolchain_changes(self, plan: Plan, refusal: Refusal) -> None:
        guard, toolchain = plan.guard, _toolchain()
        plan.guard = lambda *values: guard(*values) if _toolchain() == toolchain else None
        plan.refusal = refusal
        self._give_up(refusal)


class ForDriver(Driver):
    stream: Stream

    def __iter__(self) -> Iterator[Any]:
        stream = self.stream
        while stream.has(self.position):
            if self.position >= self.next_offer and self.remaining() >= self._shortest:
                yield OFFER
            elif self.next_offer - self.position <= 1:
                self.position += 1
                yield stream.item(self.position - 1)
                self.account.count(self.position)
            else:
                yield from self._eager_items(sys._getframe(1))
        self.finish()

    def _eager_items(self, frame: FrameType) -> Iterator[Any]:
        items = itertools.islice(self.stream.rest(self.position), self.next_offer - self.position)
        for item in items:
            self.position += 1
            yield item
            self.after_eager_step(frame)
            if self.next_offer == NEVER and self.account.is_time_loop is not None:
                self.account.count(len(self.stream))
                yield from items  # at Python's own speed
                self.position = len(self.stream)


class WhileDriver(Driver):
    def __init__(self, site: Site) -> None:
        super().__init__(site, None)
        self._is_offering = True

    def wants(self) -> bool:
        if not self._is_offering:
            self.after_eager_step(sys._getframe(1))
        self._is_offering = self.position >= self.next_offer
        return self._is_offering

    def offering(self) -> bool:
        self.position += not self._is_offering
        return self._is_offering


def _is_data(item: Any) -> bool:
    return all(type(leaf) in (Tensor, int) for leaf in (item if type(item) is tuple else [item]))


def _watched_items(site: Site, items: Iterator[Any], refusal: Refusal) -> Iterator[Any]:
    account, position = Account(site, None), 0
    account.note_refusal(refusal)
    if current.observer is not None:
        current.observer.entered(site, account)
    for position, item in enumerate(items, start=1):
        account.only_warns |= position < RAISING_ITEM and not _is_data(item)
        if position >= RAISING_ITEM or not current.options.strict:
            account.report(position)
        yield item
        account.examine(sys._getframe(1), position)
        account.count(position)
    account.only_warns = True
    account.report(position)


def watch(site: Site, iterable: Any, refusal: Refusal) -> Any:
    """The items of a loop that cannot be fused. It is reported if it turns out to be over time."""
    findings = site.findings.get(refusal.cause)
    is_harmless = findings is not None and not is_over_time(findings, refusal, None)
    if is_harmless or isinstance(iterable, nn.Module | str):
        return iterable
    return _watched_items(site, iter(iterable), refusal)


def enter_for(site: Site, iterable: Any) -> Any:
    """What a rewritten `for` iterates over."""
    stream = stream_of(iterable)
    if stream is None:
        refusal = Refusal(
            f"it runs over a {type(iterable).__name__}, which gives its items one at a time",
            "loop over a range, a tensor or a list",
            only_warns=isinstance(iterable, Mapping | MappingView | Set),
        )
        return watch(site, iterable, refusal)
    if len(stream) >= (2 if current.options.strict else SHORTEST_TIME_LOOP):
        return ForDriver(site, stream)
    return iterable.rest(0) if stream is iterable else iterable
