"""Records one evaluation of a solver's function, as the step of a loop.

The time and the states are that loop's carries, so the recorder treats them as changing.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from loopfuse import _core
from loopfuse._capture.record import Offer
from loopfuse._driver.history import history_of
from loopfuse._driver.plans import RECENT_PLANS, KnownPlan
from loopfuse._errors import DependsOnValues, Place, Refusal
from loopfuse._plan import effects
from loopfuse._plan.places import get_place, set_place
from loopfuse._plan.plan import Plan
from loopfuse._plan.recording import Recording, Role
from loopfuse._plan.scalars import Scalar, is_late, varies
from loopfuse._plan.site import Site, Variables
from loopfuse._plan.sources import Variable
from loopfuse._plan.stretch import Stretch
from loopfuse._plan.transforms import first_member, is_transformed
from loopfuse._run.core_loop import RecordedLoop
from loopfuse._run.effects import Action, plain_value
from loopfuse._run.inputs import fetch_inputs
from loopfuse._run.reach import Reach
from loopfuse._solving.field import Field, RecordedField
from loopfuse._solving.system import System

PROBED_CALLS = 3  # enough to see a counter advance
_KEEPS_STATE = "the function changes something outside itself, other than a count of its calls"
_STATE_ADVICE = "make that value part of the state, or compute it after the solve"


class Recipe(Hashable, Protocol):
    """The step to record. It must load and then store all the variables below."""

    @property
    def arguments(self) -> Sequence[str]:
        """The time, then the states."""

    @property
    def results(self) -> Sequence[str]:
        """These may be among the arguments."""

    @property
    def part_axes(self) -> Sequence[int]:
        """See src/ode/field.h."""

    def __call__(self, call: Callable[..., Any], variables: Variables, item: None, /) -> None: ...


def call_directly(function: Any, /, *args: Any) -> Any:
    """In the place of the recorder's `call`."""
    return function(*args)


@functools.lru_cache(maxsize=1024)
def _site(caller: Place, recipe: Recipe, names: frozenset[str]) -> Site:
    site = Site(caller, recipe, names, names, is_evaluation=True)
    # A solver lays its states out by their sizes.
    history_of(site).relatives = _core.Relatives(follows_sizes=False)
    return site


def _as_argument(tensor: Tensor, requires_grad: bool) -> Tensor:
    """A function that looks must see what it would at any later step."""
    if is_transformed():
        with temporarily_clear_interpreter_stack():
            return first_member(tensor).detach().requires_grad_(requires_grad)
    fresh = tensor.clone() if tensor.is_inference() else tensor.detach()
    return fresh.requires_grad_(requires_grad)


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


def _require_pure(plan: Plan, carries: int) -> None:
    """A solver calls the function at trial points and out of order."""
    roles = [item.role for item, _ in plan.inputs]
    if plan.draws or plan.python_draws:
        raise Refusal("the function draws random numbers", "draw them before the solve")
    if plan.reports:
        raise Refusal("the function prints or logs", "do that with the solution, after the solve")
    # That an integer fits into a tensor is the one guess that needs no check.
    if any(guess.scalar.function is not operator.contains for guess in plan.guesses):
        raise (
            plan.short_runs.copy()
            if plan.short_runs
            else DependsOnValues(
                "the function takes a path of its own for each value of a tensor that changes",
                "express the choice with torch.where, or keep the number as a tensor",
            )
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
    for item, _ in plan.inputs:
        if edits := plan.recording.edits_of(item.tensor):
            reason = f"the function edits `{plan.recording.tensors[item.tensor].name}` in place"
            advice = "edit a clone, or count its calls in a Python integer"
            raise Refusal(reason, advice, edits[0].line)
    numbers = {leaf.tensor for leaf in plan.late.leaves} if plan.late else set()
    if roles.count(Role.CARRY) != carries or set(plan.uses) - numbers or plan.needs_last_step:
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

    def __init__(self, loop: RecordedLoop, positions: dict[str, int], recipe: Recipe) -> None:
        arguments, results = (
            [positions[name] for name in names] for names in (recipe.arguments, recipe.results)
        )
        self._make = functools.partial(RecordedField, loop, arguments, results, recipe.part_axes)
        self._fields: dict[bool, Field] = {}
        self.parameters = [i for i in range(len(loop.inputs)) if i not in positions.values()]
        self.numbers = loop.numbers

    def get(self, per_row: bool) -> Field:
        if per_row not in self._fields:
            self._fields[per_row] = self._make(per_row)
        return self._fields[per_row]


_by_plan: "weakref.WeakKeyDictionary[KnownPlan, _Fields]" = weakref.WeakKeyDictionary()
_by_text: dict[Any, _Fields] = {}  # for functions without source text, which get a plan per call


def _analyse(
    known: KnownPlan, stretch: Stretch, recipe: Recipe, tensors: dict[str, Tensor]
) -> _Fields:
    plan = known.plan
    _require_pure(plan, len(tensors))
    loop = known.compiled().loop
    if loop.device != tensors[recipe.arguments[1]].device:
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
    positions = {name: carried[id(tensor)] for name, tensor in tensors.items()}
    fields = _Fields(loop, positions, recipe)
    # A custom function's Python is not in the text, though a replay calls it.
    if plan.is_reusable or any(call.name == "loopfuse::custom" for call in loop.calls):
        return fields
    recording = Recording(plan.recording.tensors, loop.calls)
    text = repr(recording.for_core(loop.inputs, [*positions.values()]))
    if len(_by_text) > RECENT_PLANS:
        _by_text.clear()
    return _by_text.setdefault((text, loop.place, loop.device, recipe, repr(known.modes)), fields)


class Captured:
    """A user's function as a field, with the tensors that it reads now."""

    def __init__(
        self, caller: Place, recipe: Recipe, tensors: dict[str, Tensor], others: dict[str, Any]
    ) -> None:
        """`tensors` has samples of the recipe's arguments and results, and `others` the rest."""
        time, tracks = recipe.arguments[0], torch.is_grad_enabled()
        tensors = {
            name: _as_argument(tensor, tracks and (name != time or tensor.requires_grad))
            for name, tensor in tensors.items()
        }
        variables = others | tensors
        known, stretch = _find_plan(_site(caller, recipe, frozenset(variables)), variables)
        if (fields := _by_plan.get(known)) is None:
            fields = _by_plan[known] = _analyse(known, stretch, recipe, tensors)
        plan, reach = known.plan, Reach(1)
        self.origin = known.compiled()
        self._fields = fields
        self._counters: list[tuple[Any, Any, int]] = []
        self._assignments: list[Action] = []
        for effect in plan.effects:
            self._sort_effect(effect, stretch, variables)
        inputs = self.origin.prepare(fetch_inputs(plan, stretch, {}, reach), reach)[1]
        self.parameters = [inputs[i] for i in fields.parameters] + fields.numbers

    def _sort_effect(
        self, effect: effects.Effect, stretch: Stretch, variables: dict[str, Any]
    ) -> None:
        if not isinstance(effect, effects.Assign):
            raise Refusal(_KEEPS_STATE, _STATE_ADVICE)
        holder, value = stretch.values[effect.holder], effect.value
        if holder is variables:
            return
        if isinstance(value, effects.Computed) and is_late(value.scalar):
            raise Refusal(_KEEPS_STATE, _STATE_ADVICE)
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
