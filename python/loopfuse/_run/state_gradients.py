"""Gives hooks, `retain_grad` and `autograd.grad` the whole gradient at a state of a fused loop.

Autograd sees only the uses that a state has outside the loop. So all results of a launch pass
through one node. If anyone has asked about a state, that node finds the gradients inside the loop
and answers in autograd's place.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from loopfuse._run.edits import has_same_values
from loopfuse._run.probes import inner_gradients
from loopfuse._run.reach import Reach
from loopfuse._run.step import CompiledStep

Gradients = list[Tensor | None]


class _Maker:
    """The autograd node that made some states, and the gradients that it has just been given."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.gradients: Sequence[Tensor | None] = ()

    def note(self, gradients: Sequence[Tensor | None]) -> None:
        self.gradients = gradients


class _State(OrderedDict[int, Any]):
    """Stands as a state's dict of hooks, which keeps `register_hook` from telling autograd."""

    __slots__ = ("has_own_hooks", "key", "maker", "output", "owner", "tensor")
    has_own_hooks: bool  # whether autograd calls them after all
    key: tuple[int, int]  # its step, and its tensor in the recording
    maker: _Maker
    output: int  # of the maker
    owner: "weakref.ref[StateGradients]"
    tensor: "weakref.ref[Tensor]"

    def unedited(self) -> Tensor | None:
        """After an edit in place, the tensor is no longer the one that the loop used."""
        tensor = self.tensor()
        node: Any = None if tensor is None else tensor.grad_fn
        return tensor if node is not None and node._sequence_nr() == self.maker.number else None

    def is_retained(self) -> bool:
        tensor = self.tensor()
        return tensor is not None and tensor.retains_grad and self.unedited() is not None

    def __setitem__(self, key: int, hook: Any) -> None:
        tensor: Any = self.tensor()
        if not self and not self.has_own_hooks and self.unedited() is None:
            self.has_own_hooks = True
            if tensor.grad_fn is not None:
                tensor.grad_fn._register_hook_dict(tensor)
        super().__setitem__(key, hook)


class _Unanswerable(OrderedDict[int, Any]):
    def __setitem__(self, key: int, hook: Any) -> NoReturn:
        raise RuntimeError(
            "loopfuse cannot call a hook on a state of a fused loop inside a torch.func transform. "
            "Register it inside the loop, which then runs in PyTorch."
        )


class _Exit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: "StateGradients", inputs: list[Tensor], *results: Tensor) -> Any:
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
        self._finals: list[int] = []  # the tensors whose results pass through the node, in order
        self._blocks: list[int] = []
        self._states: list[_State] = []
        self._makers: dict[int, _Maker] = {}
        self._exit = -1  # the number of that node
        self.questions: dict[tuple[int, int], Tensor | None] = {}  # of `autograd.grad`, by state
        self.earliest = (-1, -1)  # state that this backward pass gets to

    def connect(
        self, inputs: list[Tensor], finals: dict[int, Tensor], blocks: dict[int, Tensor]
    ) -> None:
        """Replace the results by ones that pass through the node."""
        self._finals = [tensor for tensor, final in finals.items() if final.requires_grad]
        self._blocks = [tensor for tensor, block in blocks.items() if block.requires_grad]
        if not (self._finals or self._blocks) or torch._C._are_functorch_transforms_active():
            return
        _take_questions_of_autograd()
        results = [*(finals[t] for t in self._finals), *(blocks[t] for t in self._blocks)]
        passed = _Exit.apply(self, inputs, *results)
        self._exit = passed[0].grad_fn._sequence_nr()
        finals.update(zip(self._finals, passed, strict=False))
        blocks.update(zip(self._blocks, passed[len(self._finals) :], strict=True))

    def watch(self, value: Tensor, tensor: int, step: int) -> None:
        node: Any = value.grad_fn
        if self._exit < 0 or node is None:
            if node is not None and torch._C._are_functorch_transforms_active():
                value._backward_hooks = _Unanswerable()
            return
        if (number := node._sequence_nr()) not in self._makers:
            self._makers[number] = _Maker(number)
            if number != self._exit:
                node.register_prehook(self._makers[number].note)
        state = _State()
        state.key, state.maker, state.output = (step, tensor), self._makers[number], value.output_nr
        state.tensor, state.owner, state.has_own_hooks = (
            weakref.ref(value),
            weakref.ref(self),
            False,
        )
        value._backward_hooks = state
        self._states.append(state)

    def answer(self, ctx: Any, gradients: Gradients) -> Gradients:
        """Returns the gradients of the results, which a hook on a last state may have changed."""
        if self._check is not None:
            self._check()
        asked = [
            state
            for state in self._states
            if (state and not state.has_own_hooks)
            or state.is_retained()
            or state.key in self.questions
        ]
        try:
            if asked := [state for state in asked if state.key >= self.earliest]:
                self._answer(sorted(asked, key=lambda s: s.key, reverse=True), ctx, gradients)
        finally:
            for maker in self._makers.values():
                maker.note(())
        return gradients

    def _answer(self, asked: list[_State], ctx: Any, gradients: Gradients) -> None:
        if self._exit in self._makers:
            self._makers[self._exit].note(tuple(gradients))
        inputs, tensors = self._inputs(ctx), sorted({state.key[1] for state in asked})
        totals = self._totals(inputs, tensors, gradients)
        for state in asked:
            step, tensor = state.key
            if (total := totals[tensor][step]) is None:
                continue
            seen = state.maker.gradients[state.output] if state.maker.gradients else None
            gradient = total if state.has_own_hooks else _call_hooks(state, total)
            if gradient is not total:
                if state.maker.number != self._exit:
                    self._refuse_change()
                gradients[state.output] = gradient - (total if seen is None else total - seen)
                totals = self._totals(inputs, tensors, gradients)
            if state.key in self.questions:
                self.questions[state.key] = gradient.clone()
            if state.is_retained():
                value: Any = state.tensor()
                unseen = gradient.clone() if seen is None else gradient - seen
                value.grad = unseen if value.grad is None else value.grad + unseen

    def _inputs(self, ctx: Any) -> Sequence[Tensor]:
        try:
            return ctx.saved_tensors
        except RuntimeError as error:
            raise RuntimeError(
                f"loopfuse needs the inputs of {self._loop()} for the gradients at its states. "
                f"Give the loop a clone of what you edit in place before backward.\n{error}"
            ) from None

    def _totals(
        self, inputs: Sequence[Tensor], tensors: list[int], gradients: Gradients
    ) -> dict[int, Gradients]:
        finals = zip(self._finals, gradients, strict=False)
        blocks = zip(self._blocks, gradients[len(self._finals) :], strict=True)
        at_finals = {tensor: given for tensor, given in finals if given is not None}
        at_blocks = {
            tensor: (given, self._reach.flags(tensor, given))
            for tensor, given in blocks
            if given is not None
        }
        steps = self._reach.steps
        return inner_gradients(self._step, inputs, steps, tensors, at_finals, at_blocks)

    def _loop(self) -> str:
        line, function = self._step.place
        return f"the loop in {function} ({line.file}:{line.number})"

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"a hook changed the gradient at a state of {self._loop()}, but loopfuse takes a "
            "gradient through all fused steps at once. Register the hook inside the loop, which "
            "then runs in PyTorch, or make the change in a custom autograd.Function."
        )


def _call_hooks(state: _State, total: Tensor) -> Tensor:
    """Returns `total` itself, unless the hooks change its values."""
    if not state:
        return total
    gradient = total.clone()
    for hook in list(state.values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    return total if has_same_values(gradient, total) else gradient


def _state_of(value: Any) -> _State | None:
    hooks = getattr(value, "_backward_hooks", None)
    is_state = isinstance(hooks, _State) and hooks.unedited() is not None
    return hooks if is_state else None


@functools.cache
def _take_questions_of_autograd() -> None:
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
    states: list[_State | None], run_with: Callable[[list[GradientEdge]], Any], accumulates: bool
) -> tuple[Tensor | None, ...]:
    """Run the engine so that it gets to the node of each state's loop, and collect the answers."""
    asked: list[tuple[Any, tuple[int, int]]] = [(s.owner(), s.key) for s in states if s is not None]
    owners = list({owner: None for owner, _ in asked})
    nodes = [owner.node() for owner in owners]
    edges = [
        GradientEdge(*((node, 0) if accumulates else node.next_functions[0])) for node in nodes
    ]
    try:
        for owner, key in asked:
            owner.questions[key] = None
        if len(asked) == len(states) and len(owners) == 1:
            owners[0].earliest = min(owners[0].questions)
        found = run_with(edges) or ()
        return tuple(
            gradient if state is None else state.owner().questions[state.key]  # type: ignore[union-attr]
            for state, gradient in zip(states, found, strict=False)
        )
    finally:
        for owner in owners:
            owner.questions, owner.earliest = {}, (-1, -1)
