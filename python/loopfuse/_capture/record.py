"""Records the next step of a loop. Nothing that the step does takes effect."""

import ast
import contextlib
import copy
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.draft import Draft
from loopfuse._capture.guards import compile_guard
from loopfuse._capture.interpreter import Interpreter
from loopfuse._capture.planner import complete_plan
from loopfuse._capture.recorder import Recorder
from loopfuse._capture.scalars import Scalar, is_array
from loopfuse._capture.scope import Scope
from loopfuse._capture.watch import Watch
from loopfuse._capture.world import Hints, RecordAgain, World
from loopfuse._errors import LoopEnds, NotTimeLoop, Refusal, StepRaised
from loopfuse._launch.launch import Launch
from loopfuse._launch.plan import FIRST_HORIZON, Plan
from loopfuse._launch.streams import Stream
from loopfuse._rewrite.names import never_shared_in
from loopfuse._site import Site

MOST_ATTEMPTS = 12
UNROLLED_IN_WHILE = 32  # inner steps, in a loop whose own length is unknown
TOO_DEEP = Refusal(
    "its calls or expressions are nested too deeply",
    "split long expressions into statements, and write deep recursion as a loop",
)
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

    def items(self) -> list[Any]:
        """Each column's source, next position and stride; then the frame's cells."""
        columns = [] if self.stream is None else self.stream.columns()
        parts = [
            (c.source, c.order.start + self.position * c.order.step, c.order.step) for c in columns
        ]
        return [*(part for triple in parts for part in triple), *self.cells.values()]


def _current_item(run: Interpreter, stream: Stream, items: list[Any]) -> Any:
    world = run.world
    step = Scalar(0, True)
    step.next = Scalar(1, True, operator.add, (step, 1))

    def values() -> Iterator[Any]:
        for number, column in enumerate(stream.columns()):
            source, start, stride = (world.read(items, 3 * number + part) for part in range(3))
            position = world.compute(operator.add, start, world.compute(operator.mul, step, stride))
            if source is None:
                yield position
            elif isinstance(source, Tensor):
                yield run.buffers.tensor_element(source, column.dim, position, None, False)
            elif is_array(source):
                yield run.buffers.look_up(source, position)
            elif run.buffers.growing(source) is None:
                yield run.buffers.list_element(source, position)
            else:
                raise Refusal(
                    "the step appends to the list that the loop runs over",
                    "loop over a range, and index the list",
                )

    return stream.assemble(values())


def _run_step(run: Interpreter, offer: Offer, scope: Scope, items: list[Any]) -> None:
    loop = offer.site.loop
    for number, name in enumerate(offer.cells, start=len(items) - len(offer.cells)):
        scope.cells[name] = run.world.read(items, number)
    if isinstance(loop, ast.While):
        if not run.truth(run.evaluate(loop.test, scope)):
            raise LoopEnds("the loop has ended", "")
    elif offer.stream is not None:
        run.assign(loop.target, _current_item(run, offer.stream, items), scope)
    jump = run.run_block(loop.body, scope)
    if jump is not None and not isinstance(jump.statement, ast.Continue):
        raise LoopEnds("the step leaves the loop", "")


def _attempt(offer: Offer, modes: Any, hints: Hints) -> tuple[Plan, World]:
    site, items = offer.site, offer.items()
    recorder = Recorder(site.line)
    recorder.device_types = ("cpu", "cuda")
    world = World(recorder, hints)
    world.root("variables", offer.variables)
    world.root("items", items)
    run = Interpreter(
        world,
        offer.steps if offer.stream is not None else UNROLLED_IN_WHILE,
        site.trusts_hidden_code,
    )
    scope = Scope(world, site.line.file, offer.module, offer.variables, site.local_names)
    scope.live, scope.first = site.live, offer.first_argument
    scope.unshared = site.local_names.difference(offer.cells) & never_shared_in(site.loop)
    plan = Plan(modes, lambda variables, items: None, world.conditions, world.scalars)
    draft = None
    try:
        with torch._C._DisableFuncTorch(), Watch(), recorder:
            _run_step(run, offer, scope, items)
            world.close_queues()
        draft = Draft(run, scope, plan, offer.steps)
        complete_plan(draft)
    except Refusal as refusal:
        plan.refusal = refusal.copy()
        plan.refusal.line = refusal.line or (world.recorder.line if draft is None else None)
    except RecursionError:
        plan.refusal = TOO_DEEP.copy()
    except Exception as error:
        plan.refusal = StepRaised(
            f"recording the step raised {type(error).__name__}: {error}",
            "test for that case with `if`, if the step handles the exception; otherwise report it",
            world.recorder.line,
        )
    plan.is_reusable = not run.ran_hidden_code and not isinstance(plan.refusal, StepRaised)
    if plan.refusal is not None:
        _reduce_to_refusal(plan, world, is_whole_step=draft is not None)
        plan.loose_guard = compile_guard(world, [], is_loose=True)
    plan.guard = compile_guard(world, draft.changed if draft and not plan.refusal else [])
    return plan, world


def _reduce_to_refusal(plan: Plan, world: World, is_whole_step: bool) -> None:
    """Keep what tells whether a step would be refused again: the guard and the conditions."""
    for read in world.reads:
        if isinstance(read.seen, Scalar) and read.seen.varies:
            read.seen.next = read.seen
        elif is_whole_step and type(read.real) is int and read.path[0] != "items":
            read.pinned = True  # it may be a lag, which a shorter one would mend
    flags = [read.tensor for read in world.recorder.value_reads]
    flags += [scalar.tensor or 0 for scalar, _ in world.extracted]
    if not is_whole_step and not world.recorder.inputs.isdisjoint(flags):
        plan.is_reusable = False  # no guard sees a tensor that switches the refused code on
    plan.conditions = [c for c in plan.conditions if not _reads_tensor(c.scalar, plan)]
    leaves = [leaf for condition in plan.conditions for leaf in _leaves(condition.scalar)]
    plan.depends_on_numbers_only = all(
        leaf.tensor is None and type(leaf.value) in (int, float) for leaf in leaves
    )
    plan.scalars, plan.bounds, plan.effects, plan.relations, plan.inputs = [], [], [], [], []


def _leaves(scalar: Scalar) -> list[Scalar]:
    found, seen = [scalar], {scalar}
    for item in found:
        operands = {operand for operand in item.operands if isinstance(operand, Scalar)} - seen
        found += operands
        seen |= operands
    return [item for item in found if item.function is None]


def _reads_tensor(scalar: Scalar, plan: Plan) -> bool:
    tensors = (leaf.tensor for leaf in _leaves(scalar))
    return any(tensor is not None and tensor not in plan.invariants for tensor in tensors)


def _alternating_branches(plan: Plan, world: World, steps: int) -> set[Any]:
    branches = set()
    for scalar, _, branch in plan.conditions:
        if branch is not None and scalar.varies:
            launch = Launch(
                plan, {}, [read.real for read in world.reads], min(steps, FIRST_HORIZON)
            )
            values = launch.scalars.of(scalar)
            if sum(map(operator.ne, values, values[1:])) > MOST_FLIPS:
                branches.add(branch)
    return branches


def _settle(offer: Offer, modes: Any, hints: Hints) -> tuple[Plan, World]:
    for _ in range(MOST_ATTEMPTS):
        with contextlib.suppress(RecordAgain):
            return _attempt(offer, modes, hints)
    raise Refusal(
        "the step's use of its lists and counters does not settle",
        "append to each list in one place, and index it from its end",
    )


def record(offer: Offer, modes: Any) -> Plan:
    hints = Hints()
    plan, world = _settle(offer, modes, hints)
    # A step that computes nothing may be one at which an alternating branch is not taken.
    while plan.refusal is None or type(plan.refusal) is NotTimeLoop:
        if not (alternating := _alternating_branches(plan, world, offer.steps)):
            break
        hints = copy.copy(hints)
        hints.masked = hints.masked | alternating
        masked, world = _settle(offer, modes, hints)
        if masked.refusal is not None:
            plan.short_runs = masked.refusal
            break
        plan = masked
    return plan
