"""Records the next step of a loop. Nothing that the step does takes effect."""

import ast
import contextlib
import copy
import operator
import warnings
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
from loopfuse._errors import Refusal, StepRaised
from loopfuse._launch.launch import Launch
from loopfuse._launch.plan import FIRST_HORIZON, Plan
from loopfuse._launch.streams import Stream
from loopfuse._rewrite.names import never_shared_in
from loopfuse._site import Site

MOST_ATTEMPTS = 12
UNROLLED_IN_WHILE = 32  # inner steps, in a loop whose own length is unknown
TOO_DEEP = "its calls or expressions are nested too deeply"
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
                raise Refusal("the step appends to the list that the loop runs over")

    return stream.assemble(values())


def _run_step(run: Interpreter, offer: Offer, scope: Scope, items: list[Any]) -> None:
    loop = offer.site.loop
    for number, name in enumerate(offer.cells, start=len(items) - len(offer.cells)):
        scope.cells[name] = run.world.read(items, number)
    if isinstance(loop, ast.While):
        if not run.truth(run.evaluate(loop.test, scope)):
            raise StepRaised("the loop has ended")
    elif offer.stream is not None:
        run.assign(loop.target, _current_item(run, offer.stream, items), scope)
    jump = run.run_block(loop.body, scope)
    if jump is not None and not isinstance(jump.statement, ast.Continue):
        raise StepRaised("the step leaves the loop")


@contextlib.contextmanager
def _recording(recorder: Recorder) -> Iterator[None]:
    with warnings.catch_warnings(), torch._C._DisableFuncTorch(), Watch(), recorder:
        warnings.simplefilter("ignore")
        yield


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
    scope.ends_with_loop = site.ends_with_loop
    scope.unshared = site.local_names.difference(offer.cells) & never_shared_in(site.loop)
    plan = Plan(modes, lambda variables, items: None, world.conditions, world.scalars)
    draft = None
    try:
        with _recording(world.recorder):
            _run_step(run, offer, scope, items)
            world.close_queues()
        draft = Draft(run, scope, plan, offer.steps)
        complete_plan(draft)
    except Refusal as refusal:
        line = refusal.line or (world.recorder.line if draft is None else None)
        plan.refusal = type(refusal)(refusal.reason, refusal.advice, line)  # without its traceback
    except RecursionError:
        plan.refusal = Refusal(TOO_DEEP)
    except Exception as error:
        reason = f"recording the step raised {type(error).__name__}: {error}"
        plan.refusal = StepRaised(reason, line=world.recorder.line)
    if plan.refusal is not None:
        _reduce_to_refusal(plan, world)
    plan.guard = compile_guard(world, draft.changed if draft and not plan.refusal else [])
    plan.is_reusable = not run.ran_hidden_code and not isinstance(plan.refusal, StepRaised)
    return plan, world


def _reduce_to_refusal(plan: Plan, world: World) -> None:
    """Keep what tells whether a step would be refused again: the guard and the conditions."""
    for read in world.reads:
        if isinstance(read.seen, Scalar) and read.seen.varies:
            read.seen.next = read.seen
    plan.conditions = [c for c in plan.conditions if not _reads_tensor(c.scalar, plan)]
    plan.scalars, plan.bounds, plan.effects, plan.relations, plan.inputs = [], [], [], [], []


def _reads_tensor(item: Any, plan: Plan) -> bool:
    if not isinstance(item, Scalar):
        return False
    is_unknown = item.tensor is not None and item.tensor not in plan.invariants
    return is_unknown or any(_reads_tensor(operand, plan) for operand in item.operands)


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
    raise Refusal("the step's use of its lists and counters does not settle")


def record(offer: Offer, modes: Any) -> Plan:
    hints = Hints()
    plan, world = _settle(offer, modes, hints)
    while plan.refusal is None and (alternating := _alternating_branches(plan, world, offer.steps)):
        hints = copy.copy(hints)
        hints.masked = hints.masked | alternating
        masked, world = _settle(offer, modes, hints)
        if masked.refusal is not None:
            plan.short_runs = masked.refusal
            break
        plan = masked
    return plan
