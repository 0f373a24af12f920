"""Finds out which states `torch.autograd.grad` is asked about, and gives it their gradients."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from loopfuse._run.reach import refuse_gradient_at_state
from loopfuse._run.states import OWNER, State, Unanswerable, plus


def _state_of(value: Any) -> State | None:
    if isinstance(value, GradientEdge):
        owner = value.node.metadata.get(OWNER, lambda: None)()  # type: ignore[attr-defined]
        return None if owner is None else owner.state_at(value)
    hooks = getattr(value, "_backward_hooks", None)
    if isinstance(hooks, Unanswerable):
        refuse_gradient_at_state()
    is_state = isinstance(hooks, State) and hooks.unedited() is not None
    return hooks if is_state else None


@functools.cache
def take_questions_of_autograd() -> None:
    """No hook can learn which tensors `autograd.grad` was asked about, so this wraps its call of
    the engine. Any call that names no state of a fused loop passes straight through.
    """
    run_engine = torch.autograd._engine_run_backward

    @functools.wraps(run_engine)
    def run(
        outputs: Any,
        given: Any,
        retains: bool,
        creates: bool,
        inputs: Any,
        *rest: Any,
        **options: Any,
    ) -> Any:
        states = list(map(_state_of, inputs or ()))
        if states.count(None) == len(states):
            return run_engine(outputs, given, retains, creates, inputs, *rest, **options)
        accumulates = options.pop("accumulate_grad")

        def run_with(edges: list[GradientEdge]) -> Any:
            # The loop's node now runs where it otherwise might not, and must not free its inputs.
            more = (*inputs, *edges)
            return run_engine(
                outputs, given, True, creates, more, True, accumulate_grad=accumulates
            )

        found = _ask(states, run_with, accumulates)
        allows_unused = rest[0] if rest else options["allow_unreachable"]
        if not allows_unused and any(gradient is None for gradient in found):
            raise RuntimeError(
                "One of the differentiated Tensors appears to not have been used in the graph. "
                "Set allow_unused=True if this is the desired behavior."
            )
        return found

    vars(torch.autograd)["_engine_run_backward"] = run


def _ask(
    states: list[State | None], run_with: Callable[[list[GradientEdge]], Any], accumulates: bool
) -> tuple[Tensor | None, ...]:
    """Run the engine so that it gets to the node of each state's loop, and collect the answers."""
    asked: list[tuple[Any, tuple[int, int]]] = [(s.owner(), s.key) for s in states if s is not None]
    owners = list({owner: None for owner, _ in asked})
    nodes = [owner.node() for owner in owners]
    edges = [
        GradientEdge(*((node, 0) if accumulates else node.next_functions[0])) for node in nodes
    ]
    with contextlib.ExitStack() as stack:
        for owner in sorted(owners, key=id):  # in one order, so that two threads cannot deadlock
            stack.enter_context(owner.lock)
            stack.callback(owner.forget_questions)
        for owner, key in asked:
            owner.questions[key] = None
        if len(asked) == len(states) and len(owners) == 1:
            owners[0].earliest = min(owners[0].questions)
        answers = list(run_with(edges) or ())[: len(states)]
        for position, state in enumerate(states[: len(answers)]):
            if state is not None:
                inner = state.owner().questions[state.key]
                answers[position] = plus(inner, answers[position] if state.is_view else None)
        return tuple(answers)
