"""Gives hooks, `retain_grad` and `autograd.grad` the whole gradient at a state of a fused loop.

Autograd sees only the uses that a state has outside the loop. So all results of a launch pass
through one node. If anyone has asked about a state, that node finds the gradients inside the loop
and answers in autograd's place.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.autograd.graph import GradientEdge

from loopfuse._plan.transforms import (
    has_tangents,
    is_tracked,
    is_transformed,
    levels_of,
    tangent_of,
)
from loopfuse._run.members import Axes, Members, has_only_maps
from loopfuse._run.probes import Given, PastRun, inner_gradients
from loopfuse._run.reach import Reach
from loopfuse._run.state_questions import take_questions_of_autograd
from loopfuse._run.states import OWNER, Maker, State, Unanswerable, call_hooks, plus
from loopfuse._run.step import CompiledStep

Gradients = list[Tensor | None]


class _Result(NamedTuple):
    tensor: int
    is_block: bool  # or else a final
    axes: Axes


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, owner: "StateGradients", inputs: Sequence[Tensor], *results: Tensor
    ) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*(t.clone() if t.is_inference() else t for t in inputs))
        ctx.owner, owner.node = owner, weakref.ref(ctx)
        return tuple(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.owner.answer(ctx, list(gradients))


class StateGradients:
    """For one launch."""

    node: Callable[[], Any]

    def __init__(self, step: CompiledStep, reach: Reach, check: Callable[[], None] | None) -> None:
        """`check` is called as backward begins."""
        self._step, self._reach, self._check = step, reach, check
        self._members: Members | None = None  # only if there is such a node
        self._input_axes: Sequence[Axes] = ()
        self._results: list[_Result] = []  # that pass through the node, in order
        self._states: list[State] = []
        self._makers: dict[int, Maker] = {}
        self._is_refused = False  # under a transform where no node can answer
        self._has_tangents = has_tangents()
        self._exit = -1  # the number of the node
        self.lock = threading.RLock()  # held while `autograd.grad` has questions
        self.questions: dict[tuple[int, int], Tensor | None] = {}  # of `autograd.grad`, by state
        self.earliest = (-1, -1)  # state that this backward pass gets to

    def forget_questions(self) -> None:
        self.questions, self.earliest = {}, (-1, -1)

    def connect(
        self, inputs: list[Tensor], finals: dict[int, Tensor], blocks: dict[int, Tensor]
    ) -> None:
        """Replace the results by ones that pass through the node."""
        groups = {False: finals, True: blocks}  # by whether they are blocks
        tracked = [
            (tensor, is_block)
            for is_block, results in groups.items()
            for tensor, result in results.items()
            if is_tracked(result)
        ]
        if not tracked:
            return
        take_questions_of_autograd()
        if not has_only_maps():
            self._is_refused = True
            return
        self._reach.on_second_pass = functools.partial(_refuse_second_pass, weakref.ref(self))
        members = self._members = Members()
        plain_inputs, self._input_axes = zip(*map(members.unwrap, inputs), strict=True)
        plain = []
        for tensor, is_block in tracked:
            result, axes = members.unwrap(groups[is_block][tensor], has_steps=is_block)
            plain.append(result)
            self._results.append(_Result(tensor, is_block, axes))
        if is_transformed():
            with temporarily_clear_interpreter_stack():
                passed = self._pass_duals(plain_inputs, plain)
        else:
            passed = self._pass(plain_inputs, plain)
        for (tensor, is_block, axes), result in zip(self._results, passed, strict=True):
            groups[is_block][tensor] = members.wrap(result, axes)

    def _pass(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        passed: Sequence[Any] = _Exit.apply(self, inputs, *results)
        self._exit = passed[0].grad_fn._sequence_nr()
        return passed

    def _pass_duals(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """The tangents go last, so that the node learns whether the loss depends on them."""
        primals, tangents = zip(*map(forward_ad.unpack_dual, results), strict=True)
        positions = [
            i for i, tangent in enumerate(tangents) if tangent is not None and tangent.requires_grad
        ]
        passed = self._pass(inputs, [*primals, *(tangents[i] for i in positions)])
        replaced = dict(zip(positions, passed[len(primals) :], strict=True))
        return [
            primal if tangent is None else forward_ad.make_dual(primal, replaced.get(i, tangent))
            for i, (primal, tangent) in enumerate(zip(passed, tangents, strict=False))
        ]

    def _refuse_at(self, tensor: Tensor) -> None:
        for level in levels_of(tensor):
            if level.grad_fn is not None:
                level._backward_hooks = Unanswerable()
                self._reach.unanswerable.append(weakref.ref(level))

    def watch(self, value: Tensor, tensor: int, step: int, is_view: bool = False) -> None:
        if self._is_refused:
            self._refuse_at(value)
        if self._has_tangents and (tangent := tangent_of(value)) is not None:
            self._refuse_at(tangent)
        if self._members is None:
            return
        value, axes = self._members.unwrap(value) if self._members.numbers else (value, ())
        node: Any = value.grad_fn
        if node is None:
            return
        if (number := node._sequence_nr()) not in self._makers:
            self._makers[number] = Maker(number)
            node.metadata[OWNER] = weakref.ref(self)
            if number != self._exit:
                node.register_prehook(self._makers[number].note)
        state = State()
        state.key, state.maker, state.output = (step, tensor), self._makers[number], value.output_nr
        state.tensor, state.owner = weakref.ref(value), weakref.ref(self)
        state.has_own_hooks, state.is_view, state.axes = False, is_view, axes
        value._backward_hooks = state
        self._states.append(state)

    def state_at(self, edge: GradientEdge) -> State | None:
        place = edge.node._sequence_nr(), edge.output_nr
        return next((s for s in self._states if (s.maker.number, s.output) == place), None)

    def asked_states(self) -> list[State]:
        """The latest first."""
        asked = [
            state
            for state in self._states
            if (state and not state.has_own_hooks)
            or state.is_retained()
            or state.key in self.questions
        ]
        return sorted((s for s in asked if s.key >= self.earliest), key=lambda s: s.key)[::-1]

    def answer(self, ctx: Any, gradients: Gradients) -> Gradients:
        """Returns the gradients of the results, which a hook on a last state may have changed."""
        if self._check is not None:
            self._check()
        try:
            if asked := self.asked_states():
                self._answer(asked, ctx, gradients)
        finally:
            for maker in self._makers.values():
                maker.note(())
        return gradients

    def _answer(self, asked: list[State], ctx: Any, gradients: Gradients) -> None:
        if self._exit in self._makers:
            self._makers[self._exit].note(tuple(gradients))
        self._reach.require_original_inputs(self._step.place)
        if any(gradient is not None for gradient in gradients[len(self._results) :]):
            _refuse_second_pass(lambda: self)  # the loss depends on a tangent
        run = self._past_run(ctx)
        if any(self._step.changes_size(state.key[1]) for state in asked):
            raise RuntimeError(
                f"loopfuse cannot give the gradient at a state of {self.describe()} whose size "
                "changes. Register a hook inside the loop, which then runs in PyTorch."
            )
        totals = self._totals(run, asked, gradients)
        for state in asked:
            # `seen` is the part that autograd knows of. The loop's total has it, but for a view.
            seen = state.maker.gradients[state.output] if state.maker.gradients else None
            total = plus(totals[state.key], seen if state.is_view else None)
            if total is None:
                continue
            gradient = total if state.has_own_hooks else call_hooks(state, total)
            if gradient is not total:
                self._replace(state, gradient, run, gradients)
                totals = self._totals(run, asked, gradients)
            if state.key in self.questions:
                answer = totals[state.key] if state.is_view else gradient  # see state_questions.py
                self.questions[state.key] = None if answer is None else answer.clone()
            if state.is_retained():
                value: Any = state.tensor()
                value.grad = plus(value.grad, gradient.clone() if seen is None else gradient - seen)

    def _replace(self, state: State, wanted: Tensor, run: PastRun, gradients: Gradients) -> None:
        """Change `gradients` so that the whole gradient at a last state is `wanted`."""
        if state.maker.number != self._exit:
            self._refuse_change()
        step, tensor = state.key
        gradients[state.output] = None
        for position, (result, block) in enumerate(zip(self._results, gradients, strict=False)):
            if result.is_block and result.tensor == tensor and block is not None:
                gradients[position] = torch.cat([block[:step], torch.zeros_like(block[step:])])
        inner = self._totals(run, [state], gradients)[state.key]
        gradients[state.output] = outer = wanted if inner is None else wanted - inner
        if inner is None:
            return
        tolerance = torch.finfo(wanted.dtype).eps ** 0.5  # half of the digits
        if not (outer + inner - wanted).norm() <= tolerance * wanted.norm():
            self._refuse_change()  # its uses in the last step drown the change, or are not finite

    def _past_run(self, ctx: Any) -> PastRun:
        assert self._members is not None
        try:
            inputs = ctx.saved_tensors
        except RuntimeError as error:
            raise RuntimeError(
                f"loopfuse needs the inputs of {self.describe()} for the gradients at its states. "
                f"Give the loop a clone of what you edit in place before backward.\n{error}"
            ) from None
        return PastRun(self._step, self._reach, self._members, inputs, self._input_axes)

    def _totals(
        self, run: PastRun, states: list[State], gradients: Gradients
    ) -> dict[tuple[int, int], Tensor | None]:
        """By the states' keys."""
        pairs = zip(self._results, gradients, strict=False)
        given = [Given(*result, gradient) for result, gradient in pairs if gradient is not None]
        totals: dict[tuple[int, int], Tensor | None] = {}
        for axes in {state.axes for state in states}:
            keys = [state.key for state in states if state.axes == axes]
            found = inner_gradients(run, sorted({tensor for _, tensor in keys}), axes, given)
            totals |= {(step, tensor): found[tensor][step] for step, tensor in keys}
        return totals

    def describe(self) -> str:
        return self._step.place.describe()

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"a hook changed the gradient at a state of {self.describe()}, but loopfuse takes a "
            "gradient through all fused steps at once. Register the hook inside the loop, which "
            "then runs in PyTorch, or make the change in a custom autograd.Function."
        )


def _refuse_second_pass(owner: Callable[[], StateGradients | None]) -> None:
    """The graph of a gradient runs the steps again, and so goes past the user's states."""
    if (gradients := owner()) is not None and gradients.asked_states():
        raise RuntimeError(
            f"loopfuse cannot give a second derivative at the states of {gradients.describe()}. "
            "Register a hook inside the loop, which then runs in PyTorch."
        )
