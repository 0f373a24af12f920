"""Records one evaluation of a right-hand side or an event function, as the step of a loop.

The time and the states are that loop's carries, so the recorder treats them as changing.
"""

import ast
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from loopfuse._capture.record import Offer, record
from loopfuse._capture.scalars import Scalar, varies
from loopfuse._capture.world import get_place, set_place
from loopfuse._errors import Place, Refusal
from loopfuse._launch import effects
from loopfuse._launch.kernel import Kernel
from loopfuse._launch.launch import Launch
from loopfuse._launch.modes import current_modes
from loopfuse._launch.plan import Plan
from loopfuse._launch.reach import Reach
from loopfuse._launch.retries import MOST_PLANS
from loopfuse._launch.sources import Variable
from loopfuse._ode.field import Field, RecordedField
from loopfuse._ode.system import System
from loopfuse._recording import Role
from loopfuse._site import Site

PROBED_CALLS = 3  # enough to see a counter advance
_KEEPS_STATE = "the function changes something outside itself, other than a count of its calls"
_STATE_ADVICE = "make that value part of the state, or compute it after the solve"


@functools.lru_cache(maxsize=1024)
def site_of(caller: Place, count: int = 1, is_tuple: bool = False, is_event: bool = False) -> Site:
    states = [f"y{i}" for i in range(count)]
    slopes = [f"dy{i}" for i in range(count)]
    call = f"func(t, ({', '.join(states)},))" if is_tuple else "func(t, y0)"
    # Clones make every argument a carry, even where the function returns it unchanged.
    if is_event:
        lines = [f"t = ({call} * signs).min().to(t.dtype).clone()"]
        lines += [f"{y} = {y}.clone()" for y in states]
    else:
        fit = "reshape" if is_tuple else "expand"
        lines = [f"{', '.join(slopes)}{',' * is_tuple} = {call}", "t = t.clone()"]
        lines += [f"y{i} = dy{i}.{fit}(y{i}.shape).clone()" for i in range(count)]
    loop: Any = ast.parse("\n    ".join(["for _ in calls:", *lines])).body[0]
    for node in ast.walk(loop):
        node.lineno = caller.line.number  # type: ignore[attr-defined]
    live = frozenset({"func", "signs", "t", *states})
    names = live | {"_", *slopes}
    return Site(loop, caller.line, caller.function, names, live, trusts_hidden_code=True)


def _find_launch(site: Site, variables: dict[str, Any]) -> Launch:
    modes = current_modes()

    def match(plan: Plan) -> Launch | None:
        if plan.modes != modes or (values := plan.guard(variables, [])) is None:
            return None
        launch = plan.measure(variables, values, 1 if plan.refusal else PROBED_CALLS)
        return launch if launch.steps > 0 else None

    launch = next(filter(None, map(match, tuple(site.plans))), None)
    if launch is None:
        plan = record(Offer(site, variables, {}, {}, None, 0, PROBED_CALLS), modes)
    else:
        plan = launch.plan
    if launch is None and plan.is_reusable:
        site.plans = [plan, *site.plans[: MOST_PLANS - 1]]
    if plan.refusal is not None:
        raise plan.refusal.copy()
    launch = launch or match(plan)
    if launch is None or launch.steps < PROBED_CALLS:
        raise Refusal(
            "consecutive calls of the function take different paths",
            "leave its count of calls out of its conditions",
        )
    return launch


def _require_pure(plan: Plan, arguments: int) -> None:
    """A solver calls the function at trial points and out of order."""
    roles = [item.role for item, _ in plan.inputs]
    if plan.draws:
        raise Refusal("the function draws random numbers", "draw them before the solve")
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

    def __init__(self, kernel: Kernel, arguments: list[int], is_event: bool) -> None:
        self._kernel, self._arguments = kernel, arguments
        self._results = arguments[:1] if is_event else arguments[1:]
        self._fields: dict[bool, Field] = {}
        self.parameters = [i for i in range(len(kernel.inputs)) if i not in arguments]

    def get(self, per_row: bool) -> Field:
        if per_row not in self._fields:
            field = RecordedField(self._kernel, self._arguments, self._results, per_row)
            self._fields[per_row] = field
        return self._fields[per_row]


_by_plan: "weakref.WeakKeyDictionary[Plan, _Fields]" = weakref.WeakKeyDictionary()
_by_text: dict[Any, _Fields] = {}  # for functions without source text, which get a plan per call


def _analyse(launch: Launch, place: Place, arguments: Sequence[Tensor], is_event: bool) -> _Fields:
    plan = launch.plan
    _require_pure(plan, len(arguments))
    kernel = plan.lowered(place).kernel
    if kernel.device != arguments[0].device:
        raise Refusal(
            "the function computes on another device than that of y0",
            "move y0 and the function's tensors to one device",
        )
    # The carries are read in the function's order, so tell them apart by what they hold.
    carried = {
        id(launch.values[source.read]): kernel.inputs.index(item)
        for item, source in plan.inputs
        if item.role == Role.CARRY and isinstance(source, Variable)
    }
    positions = [carried[id(argument)] for argument in arguments]
    fields = _Fields(kernel, positions, is_event)
    # A custom function's Python is not in the text, though a replay calls it.
    if plan.is_reusable or any(call.name == "loopfuse::custom" for call in kernel.calls):
        return fields
    text = repr(plan.recording.for_core(kernel.calls, kernel.inputs, positions))
    if len(_by_text) > MOST_PLANS:
        _by_text.clear()
    return _by_text.setdefault((text, place, kernel.device, is_event, repr(plan.modes)), fields)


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
        site = site_of(caller, len(states), is_tuple, is_event)
        launch = _find_launch(site, {"func": function, "signs": signs} | arguments)
        plan = launch.plan
        self.origin = site, plan
        if (fields := _by_plan.get(plan)) is None:
            fields = _by_plan[plan] = _analyse(launch, caller, [time, *states], is_event)
        self._fields = fields
        self._counters: list[tuple[Any, Any, int]] = []
        self._assignments: list[effects.Action] = []
        for effect in plan.effects:
            self._sort_effect(effect, launch)
        tensors = plan.lowered(caller).prepare(plan.fetch(launch), Reach(1))[1]
        self.parameters = [tensors[i] for i in fields.parameters]

    def _sort_effect(self, effect: effects.Effect, launch: Launch) -> None:
        if not isinstance(effect, effects.Assign):
            raise Refusal(_KEEPS_STATE, _STATE_ADVICE)
        holder, value = launch.values[effect.holder], effect.value
        if holder is launch.variables:
            return
        if isinstance(value, effects.Computed) and varies(value.scalar):
            before, after = get_place(holder, effect.key), launch.scalars.of(value.scalar)[0]
            if type(after) is not int or type(before) is not int or not _is_count(value.scalar):
                raise Refusal(_KEEPS_STATE, _STATE_ADVICE)
            self._counters.append((holder, effect.key, after - before))
        elif isinstance(value, effects.Computed | effects.Fixed | effects.Outside):
            self._assignments.append(effect.prepare(launch))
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
