"""The plan of a refused step: just what tells whether another step would be refused too."""

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.planning.guards import compile_guard
from loopfuse._errors import InternalError, PicksObject, Refusal, StepRaised
from loopfuse._plan.plan import Invariants, Plan
from loopfuse._plan.scalars import Scalar, is_late, sources_of


def refused_plan(
    interpreter: Interpreter, refusal: Refusal, invariants: Invariants, is_whole_step: bool
) -> Plan:
    world = interpreter.world
    for read in world.reads:
        if isinstance(read.seen, Scalar) and read.seen.is_carried:
            read.seen.next = read.seen
        elif is_whole_step and type(read.real) is int and read.path[0] != "items":
            read.pinned = True  # it may be a lag, which a shorter one would mend
    flags = [read.tensor for read in world.recorder.value_reads]
    has_flags = bool(world.extracted) or not world.recorder.inputs.isdisjoint(flags)
    # No guard sees the values of a tensor, which may be what switches the refused code on.
    depends_on_flags = has_flags and not is_whole_step
    is_unguarded = interpreter.ran_hidden_code or isinstance(refusal, StepRaised)
    is_unguarded |= bool(world.guesses())
    conditions = [c for c in world.conditions if _can_evaluate(c.scalar, invariants)]
    conditions = [c for c in conditions if world.picks not in sources_of(c.scalar)]
    if world.picks.operands and not isinstance(refusal, PicksObject | InternalError):
        refusal = PicksObject(refusal.reason, refusal.advice, refusal.line)  # perhaps of layers
    leaves = [leaf for condition in conditions for leaf in _leaves(condition.scalar)]
    return Plan(
        guard=compile_guard(world, []),
        conditions=conditions,
        invariants=invariants,
        is_reusable=not (depends_on_flags or is_unguarded),
        only_warns=world.recorder.only_warns,
        refusal=refusal,
        loose_guard=compile_guard(world, [], is_loose=True),
        depends_on_numbers_only=not world.draws.calls
        and all(leaf.tensor is None and type(leaf.value) in (int, float) for leaf in leaves),
    )


def _leaves(scalar: Scalar) -> list[Scalar]:
    return [item for item in sources_of(scalar) if item.function is None]


def _can_evaluate(scalar: Scalar, invariants: Invariants) -> bool:
    is_known = all(leaf.tensor is None or leaf.tensor in invariants for leaf in _leaves(scalar))
    return is_known and not is_late(scalar)
