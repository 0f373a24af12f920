"""Records one evaluation of a right-hand side or an event function, as the step of a loop.

The time and the states are that loop's carries, so the recorder treats them as changing.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from loopfuse import _core
from loopfuse._capture.record import Offer
from loopfuse._driver.history import history_of
from loopfuse._driver.plans import RECENT_PLANS, KnownPlan
from loopfuse._errors import DependsOnValues, Place, Refusal
from loopfuse._ode.field import Field, RecordedField
from loopfuse._ode.system import System
from loopfuse._plan import effects
from loopfuse._plan.places import get_place, set_place
from loopfuse._plan.plan import Plan
from loopfuse._plan.recording import Recording, Role
from loopfuse._plan.scalars import Scalar, varies
from loopfuse._plan.site import Site, Variables
from loopfuse._plan.sources import Variable
from loopfuse._plan.stretch import Stretch
from loopfuse._run.core_loop import RecordedLoop
from loopfuse._run.effects import Action, plain_value
from loopfuse._run.inputs import fetch_inputs
from loopfuse._run.reach import Reach

PROBED_CALLS = 3  # enough to see a counter advance
_KEEPS_STATE = "the function changes something outside itself, other than a count of its calls"
_STATE_ADVICE = "make that value part of the state, or compute it after the solve"


def _record_call(
    names: list[str],
    is_tuple: bool,
    is_event: bool,
    call: Callable[..., Any],
    variables: Variables,
    _: None,
) -> None:
    function, time, *states = map(variables.load, ["func", "t", *names])
    result = call(function, time, tuple(states) if is_tuple else states[0])
    if is_event:
        time = call(operator.mul, result, variables.load("signs")).min().to(time.dtype)
    else:
        slopes = call(tuple, result) if is_tuple else [result]
        for name, slope in zip(names, slopes, strict=True):
            variables.store(f"d{name}", slope)
        fit = Tensor.reshape if is_tuple else Tensor.expand
        states = [
            call(fit, dy, call(getattr, y, "shape")) for dy, y in zip(slopes, states, strict=True)
        ]
    # Clones make every argument a carry, even where the function returns it unchanged.
    for name, value in zip(["t", *names], [time, *states], strict=True):
        variables.store(name, value.clone())


@functools.lru_cache(maxsize=1024)
def _site(caller: Place, count: int, is_tuple: bool, is_event: bool) -> Site:
    names = [f"y{i}" for i in range(count)]
    live = frozenset({"func", "signs", "t", *names})
    step = functools.partial(_record_call, names, is_tuple, is_event)
    site = Site(caller, step, live.union(f"d{name}" for name in names), live)
    # A solver lays its states out by their sizes.
    history_of(site).relatives = _core.Relatives(follows_sizes=False)
    return site


def _find_plan(site: Site, variables: dict[str, Any]) -> tuple[KnownPlan, Stretch]:
    known, stretch = history_of(site).find(Offer(site, variables, {}, {}, None, 0, PROBED_CALLS))
    if known.refusal is not None:
        raise known.refusal.copy()
    if stretch is None or stretch.steps < PROBED_CALLS:
        raise Refusal(
            "consecutive calls of the function take different paths",
            "leave its count of calls out of its conditions",
        )
    return known, stretch


def _require_pure(plan: Plan, arguments: int) -> None:
    """A solver calls the function at trial points and out of order."""
    roles = [item.role for item, _ in plan.inputs]
    if plan.draws or plan.python_draws:
        raise Refusal("the function draws random numbers", "draw them before the solve")
    if plan.reports:
        raise Refusal("the function prints or logs", "do that with the solution, after the solve")
    if plan.late is not None:
        raise DependsOnValues(
            "the function branches on, or takes a Python number from, a tensor that changes",
            "express the choice with torch.where, or keep the number as a tensor",
        )
    if Role.SEQUENCE in roles or any(varies(condition.scalar) for condition in plan.conditions):
        raise Refusal(
            "the function's result depends on how often it has been called",
            "compute that from the time, in the place of the count",
        )
    if plan.checks:
        raise Refusal(
            "the function checks the values of a tensor",
            "check the solution after the solve",
            line=plan.checks[0].line,
        )
    if plan.recording.edited_roots().intersection(item.tensor for item, _ in plan.inputs):
        raise Refusal("the function edits one of its inputs in place", "edit a clone")
    if roles.count(Role.CARRY) != arguments or plan.uses or plan.needs_last_step:
        raise Refusal(_KEEPS_STATE, _STATE_ADVICE)


def _is_count(result: Scalar) -> bool:
    """Whether each call only adds fixed amounts to it."""
    term = result
    while term.function in (operator.add, operator.sub):
        moving = [operand for operand in term.operands if varies(operand)]
        if len(moving) > 1 or (term.function is operator.sub and varies(term.operands[1])):
            return False
        term = moving[0]
    return term.function is None and term.next is result


class _Fields:
    """What is compiled from a recorded function."""

    def __init__(self, loop: RecordedLoop, arguments: list[int], is_event: bool) -> None:
        self._loop, self._arguments = loop, arguments
        self._results = arguments[:1] if is_event else arguments[1:]
        self._fields: dict[bool, Field] = {}
        self.parameters = [i for i in range(len(loop.inputs)) if i not in arguments]
        self.numbers = loop.numbers

    def get(self, per_row: bool) -> Field:
        if per_row not in self._fields:
            field = RecordedField(self._loop, self._arguments, self._results, per_row)
            self._fields[per_row] = field
        return self._fields[per_row]


_by_plan: "weakref.WeakKeyDictionary[KnownPlan, _Fields]" = weakref.WeakKeyDictionary()
_by_text: dict[Any, _Fields] = {}  # for functions without source text, which get a plan per call


def _analyse(
    known: KnownPlan, stretch: Stretch, arguments: Sequence[Tensor], is_event: bool
) -> _Fields:
    plan = known.plan
    _require_pure(plan, len(arguments))
    loop = known.compiled().loop
    if loop.device != arguments[0].device:
        raise Refusal(
            "the function computes on another device than that of y0",
            "move y0 and the function's tensors to one device",
        )
    # The carries are read in the function's order, so tell them apart by what they hold.
    carried = {
        id(stretch.values[source.read]): loop.inputs.index(item)
        for item, source in plan.inputs
        if item.role == Role.CARRY and isinstance(source, Variable)
    }
    positions = [carried[id(argument)] for argument in arguments]
    fields = _Fields(loop, positions, is_event)
    # A custom function's Python is not in the text, though a replay calls it.
    if plan.is_reusable or any(call.name == "loopfuse::custom" for call in loop.calls):
        return fields
    text = repr(Recording(plan.recording.tensors, loop.calls).for_core(loop.inputs, positions))
    if len(_by_text) > RECENT_PLANS:
        _by_text.clear()
    return _by_text.setdefault((text, loop.place, loop.device, is_event, repr(known.modes)), fields)


class Captured:
    """A user's function as a field, with the tensors that it reads now."""

    def __init__(
        self,
        caller: Place,
        function: Callable[..., Any],
        time: Tensor,
        states: Sequence[Tensor],
        is_tuple: bool,
        signs: Tensor | None = None,
    ) -> None:
        """With `signs`, the field is the least of the function's results times their signs."""
        arguments = {"t": time} | {f"y{i}": state for i, state in enumerate(states)}
        is_event = signs is not None
        variables = {"func": function, "signs": signs} | arguments
        known, stretch = _find_plan(_site(caller, len(states), is_tuple, is_event), variables)
        if (fields := _by_plan.get(known)) is None:
            fields = _by_plan[known] = _analyse(known, stretch, [time, *states], is_event)
        plan, reach = known.plan, Reach(1)
        self.origin = known.compiled()
        self._fields = fields
        self._counters: list[tuple[Any, Any, int]] = []
        self._assignments: list[Action] = []
        for effect in plan.effects:
            self._sort_effect(effect, stretch, variables)
        tensors = self.origin.prepare(fetch_inputs(plan, stretch, {}, reach), reach)[1]
        self.parameters = [tensors[i] for i in fields.parameters] + fields.numbers

    def _sort_effect(
        self, effect: effects.Effect, stretch: Stretch, variables: dict[str, Any]
    ) -> None:
        if not isinstance(effect, effects.Assign):
            raise Refusal(_KEEPS_STATE, _STATE_ADVICE)
        holder, value = stretch.values[effect.holder], effect.value
        if holder is variables:
            return
        if isinstance(value, effects.Computed) and varies(value.scalar):
            before, after = get_place(holder, effect.key), stretch.scalars.of(value.scalar)[0]
            if type(after) is not int or type(before) is not int or not _is_count(value.scalar):
                raise Refusal(_KEEPS_STATE, _STATE_ADVICE)
            self._counters.append((holder, effect.key, after - before))
        elif isinstance(value, effects.Computed | effects.Fixed | effects.Outside):
            last = plain_value(value, stretch)
            self._assignments.append(functools.partial(set_place, holder, effect.key, last))
        else:
            raise Refusal(_KEEPS_STATE, _STATE_ADVICE)

    def field(self, per_row: bool = False) -> Field:
        return self._fields.get(per_row)

    def system(self, direction: float, rows: int = 0) -> System:
        return System(self.origin, self.field(rows > 0), self.parameters, direction, rows)

    def count(self, calls: int) -> None:
        """Have the effects of that many calls."""
        for holder, key, amount in self._counters:
            set_place(holder, key, get_place(holder, key) + amount * calls)
        for assign in self._assignments:
            assign()
