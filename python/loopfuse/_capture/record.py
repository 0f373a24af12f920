"""Records the next step of a loop. Nothing that the step does takes effect."""

import ast
import contextlib
import functools
import operator
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from types import CellType
from typing import Any

from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.syntax import MAX_STATEMENTS, SyntaxWalker
from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.planning.planner import make_plan
from loopfuse._capture.planning.refused import refused_plan
from loopfuse._capture.planning.sized_plan import agree, integers_of
from loopfuse._capture.planning.transformed import require_transformable
from loopfuse._capture.tracing.axes import differs
from loopfuse._capture.tracing.function_filter import FunctionFilter
from loopfuse._capture.tracing.hints import Hints, RecordAgain
from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._capture.tracing.scope import Scope
from loopfuse._capture.tracing.world import World
from loopfuse._errors import (
    DependsOnValues,
    Line,
    LoopEnds,
    NotTimeLoop,
    RecordingRaised,
    Refusal,
    StepsDiffer,
    origin_of,
)
from loopfuse._plan.extents import factor_of
from loopfuse._plan.plan import Plan
from loopfuse._plan.scalars import is_array, sources_of
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream
from loopfuse._plan.stretch import FIRST_HORIZON, Stretch
from loopfuse._plan.symbolic import unguarded
from loopfuse._source.names import never_shared_in

MOST_ATTEMPTS = 24  # each finds more counters or lists, and few steps need over three
UNROLLED_IN_WHILE = 32  # inner steps, in a loop whose own length is unknown
TOO_DEEP = Refusal(
    "its calls or expressions are nested too deeply",
    "split long expressions into statements, and write deep recursion as a loop",
)
MOST_LAYERS_WITH_DATA = 16  # that each take a slice of a tensor, as stacked cells do
MOST_FLIPS = 2  # a branch that changes more often than this becomes a mask


@dataclass
class Offer:
    """The state of a loop between two steps."""

    site: Site
    variables: dict[str, Any]
    module: dict[str, Any]
    cells: dict[str, CellType]
    stream: Stream | None  # None for a `while`
    position: int
    steps: int  # that remain, at most
    first_argument: str = ""
    guessed_right: int = 0  # steps since a launch last guessed a path wrongly
    unrolls_all: bool = False  # whether a longer loop in the step has proved not to be over time
    earlier_offers: int = 0  # in this run

    @property
    def may_pick(self) -> bool:
        return self.position + self.steps > MOST_LAYERS_WITH_DATA

    def items(self) -> list[Any]:
        """Each column's source, next position and stride; then the frame's cells."""
        columns = [] if self.stream is None else self.stream.columns()
        parts = [
            (c.source, c.order.start + self.position * c.order.step, c.order.step) for c in columns
        ]
        return [*(part for triple in parts for part in triple), *self.cells.values()]


def _current_item(interpreter: Interpreter, stream: Stream, items: list[Any]) -> Any:
    world = interpreter.world
    step = world.step_number()

    def values() -> Iterator[Any]:
        for number, column in enumerate(stream.columns()):
            source, start, stride = (world.read(items, 3 * number + part) for part in range(3))
            position = world.compute(operator.add, start, world.compute(operator.mul, step, stride))
            if source is None:
                yield position
            elif isinstance(source, Tensor):
                yield interpreter.buffers.tensor_element(source, column.dim, position, None, False)
            elif is_array(source):
                yield interpreter.buffers.look_up(source, position)
            elif interpreter.buffers.growing(source) is None:
                yield interpreter.buffers.list_element(source, position)
            else:
                raise Refusal(
                    "the step appends to the list that the loop runs over",
                    "loop over a range, and index the list",
                )

    return stream.assemble(values())


def _run_step(interpreter: SyntaxWalker, offer: Offer, scope: Scope, items: list[Any]) -> None:
    loop = offer.site.loop
    for number, name in enumerate(offer.cells, start=len(items) - len(offer.cells)):
        scope.cells[name] = interpreter.world.read(items, number)
    if callable(loop):
        item = None if offer.stream is None else _current_item(interpreter, offer.stream, items)
        loop(functools.partial(_call_from, interpreter, offer.site.place.line), scope, item)
        return
    if isinstance(loop, ast.While):
        if not interpreter.truth(interpreter.evaluate(loop.test, scope)):
            raise LoopEnds("the loop has ended", "")
    elif offer.stream is not None:
        interpreter.assign(loop.target, _current_item(interpreter, offer.stream, items), scope)
    jump = interpreter.run_block(loop.body, scope, ast.Continue)
    if jump is not None and not isinstance(jump.statement, ast.Continue):
        raise LoopEnds("the step leaves the loop", "")


def _call_from(interpreter: Interpreter, line: Line, function: Any, /, *args: Any) -> Any:
    result = interpreter.call(function, *args)
    interpreter.recorder.line = line
    return result


def _refusal_for(error: BaseException, is_step_over: bool) -> Refusal:
    if isinstance(error, Refusal):
        return error.copy()
    if isinstance(error, RecursionError):
        return TOO_DEEP.copy()
    advice = "mend that error; if the code runs in PyTorch, report it"
    raised = RecordingRaised(f"recording the step raised {type(error).__name__}: {error}", advice)
    raised.origin = origin_of(error)
    return raised.as_bug() if is_step_over else raised


def _require_known_first_step(plan: Plan, loop: Any) -> None:
    """The first step, which PyTorch runs, must take the recorded path or leave the loop."""
    statements = [] if callable(loop) else loop.body
    branches = (node for node in statements if isinstance(node, ast.If))
    exits = [node for node in branches if isinstance(node.body[-1], ast.Break | ast.Return)]
    if plan.needs_first_step and any(guess.branch not in exits for guess in plan.guesses):
        raise DependsOnValues(
            "the step branches on a tensor, and edits or keeps a state that it replaces",
            "express the choice with torch.where",
        )


def _free_more_sizes(world: World) -> None:
    """Record again, if a size that was taken to be fixed may be one that changes."""
    hints, nodes = world.hints, (condition.branch for condition in world.conditions)
    if windows := {node for node in nodes if isinstance(node, ast.Subscript)} - hints.masked:
        hints.masked, hints.selects = hints.masked | windows, True
        raise RecordAgain
    if world.shrinking and not hints.uses_whole_states:
        hints.uses_whole_states = True
        raise RecordAgain


def _avoid_real_sizes(world: World) -> None:
    """Record again, if a tensor that the step read late has a size that a witness divides."""
    tensors = (read.real for read in world.reads if isinstance(read.real, Tensor))
    sizes = {factor_of(size) for tensor in tensors if not tensor.is_nested for size in tensor.shape}
    if any(map(world.axes.is_sized, sizes - world.hints.integers)):
        world.hints.integers |= sizes
        raise RecordAgain


def _attempt(offer: Offer, hints: Hints) -> tuple[Plan, World]:
    site, items, hints.is_outdated = offer.site, offer.items(), False
    recorder = Recorder(site.place.line, hints)
    recorder.device_types = ("cpu", "cuda")
    recorder.function_name = site.place.function.rpartition(".")[2]
    world = World(recorder, hints)
    world.may_pick = offer.may_pick
    world.root("variables", offer.variables)
    world.root("items", items)
    length = UNROLLED_IN_WHILE if offer.stream is None else offer.steps
    length = MAX_STATEMENTS if offer.unrolls_all else length
    interpreter = SyntaxWalker(world, length, trusts_hidden_code=site.is_function)
    scope = Scope(world, site.place.line.file, offer.module, offer.variables, site.local_names)
    scope.live, scope.first = site.live, offer.first_argument
    if not callable(site.loop):
        scope.unshared = site.local_names.difference(offer.cells) & never_shared_in(site.loop)
    draft = None
    try:
        with temporarily_clear_interpreter_stack(), FunctionFilter(), recorder:
            _run_step(interpreter, offer, scope, items)
            world.close_queues()
        if hints.is_outdated:
            raise RecordAgain
        draft = Draft(interpreter, scope, offer.steps)
        with unguarded():
            plan = make_plan(draft)
        _require_known_first_step(plan, site.loop)
        require_transformable(plan, recorder)
        return plan, world
    except (Refusal, Exception) as error:
        refusal = _refusal_for(error, is_step_over=draft is not None)
    if hints.is_outdated:
        raise RecordAgain
    _avoid_real_sizes(world)
    if world.could_wait:
        hints.awaits_queues = True
        raise RecordAgain
    if isinstance(refusal, RecordingRaised) and world.axes.all:  # perhaps because of a witness
        _free_more_sizes(world)
        refusal = differs("a tensor here, or one that it has to fit,")
    if draft is not None:
        return refused_plan(interpreter, refusal, draft.invariants, is_whole_step=True), world
    refusal.line = refusal.line or recorder.line
    return refused_plan(interpreter, refusal, {}, is_whole_step=False), world


def alternating_branches(plan: Plan, values: list[Any], steps: int) -> set[Any]:
    """One that a random number decides counts too, since the next call may well be less lucky."""
    branches = set()
    for scalar, _, branch in plan.conditions:
        if branch is not None and scalar.varies:
            horizon = min(steps, plan.most_steps, FIRST_HORIZON)
            taken = Stretch(plan.invariants, values, horizon).scalars.of(scalar)
            is_drawn = any(source.draws is not None for source in sources_of(scalar))
            if is_drawn or sum(map(operator.ne, taken, taken[1:])) > MOST_FLIPS:
                branches.add(branch)
    return branches


def _settle(offer: Offer, hints: Hints) -> tuple[Plan, World]:
    first_hints = Hints(
        masked=set(hints.masked), is_evaluation=hints.is_evaluation, is_exported=hints.is_exported
    )
    plan, world = _follow_hints(offer, hints)
    if not world.axes.all:
        return plan, world
    refusal = plan.refusal or StepsDiffer(
        "an operation computes with the length of an axis that changes from step to step",
        "keep that axis fixed, and mask the entries that do not count",
    )
    # PyTorch's functions have seen witnesses. Others show whether they make more of them.
    # The first ones were chosen before all the step's integers were known, so it takes two tries.
    for _ in range(2 if plan.refusal is None else 0):
        hints.integers |= integers_of(plan.recording)
        hints.witnesses = list(world.axes.all)
        other, other_world = _follow_hints(offer, hints)
        if other.refusal is not None:
            break
        if agree(plan.recording, other.recording):
            return plan, world
        plan, world = other, other_world
    fixed, fixed_world = _follow_hints(offer, replace(first_hints, fixes_sizes=True))
    if fixed.refusal is None and not fixed_world.axes.all:
        return replace(fixed, short_runs=refusal), fixed_world
    return replace(plan, refusal=refusal), world


def _follow_hints(offer: Offer, hints: Hints) -> tuple[Plan, World]:
    for _ in range(MOST_ATTEMPTS):
        with contextlib.suppress(RecordAgain):
            return _attempt(offer, hints)
    raise Refusal(
        "the step's use of its lists and counters does not settle",
        "append to each list in one place, and index it from its end",
    )


def record_for_export(offer: Offer, masked: Set[Any]) -> tuple[Plan, list[Any]]:
    """The plan, and what its guard would read. `masked` are the branches to record both ways."""
    plan, world = _settle(offer, Hints(masked=set(masked), is_exported=True))
    return plan, [read.real for read in world.reads]


def record(offer: Offer, flipping: Set[Any] = frozenset()) -> Plan:
    """`flipping` are the branches on tensors that earlier launches have guessed wrongly."""
    hints = Hints(is_evaluation=offer.site.is_evaluation)
    plan, world = _settle(offer, hints)
    # A step that computes nothing may be one at which an alternating branch is not taken.
    while plan.refusal is None or type(plan.refusal) is NotTimeLoop:
        guessed = {guess.branch for guess in plan.guesses} - {None, *hints.masked}
        values = [read.real for read in world.reads]
        alternating = alternating_branches(plan, values, offer.steps)
        alternating |= guessed if hints.is_evaluation else guessed & flipping
        if not alternating:
            break
        hints = replace(hints, masked=hints.masked | alternating)
        masked, world = _settle(offer, hints)
        if (refusal := masked.refusal) is None:
            plan = masked
            continue
        if isinstance(refusal, RecordingRaised):  # PyTorch would not run that side here
            reason = f"a branch cannot run at the steps that skip it: {refusal.reason}"
            refusal = Refusal(
                reason, "keep its indices and shapes valid at every step", refusal.line
            )
        refusal.only_warns |= plan.refusal is not None
        return replace(plan, short_runs=refusal)
    return plan
