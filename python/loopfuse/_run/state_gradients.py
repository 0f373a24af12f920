"""Gives hooks, `retain_grad` and `autograd.grad` the whole gradient at a state of a fused loop.

Autograd sees only the uses that a state has outside the loop. So all results of a launch pass
through one node. If anyone has asked about a state, that node finds the gradients inside the loop
and answers in autograd's place.
"""

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from loopfuse._plan.transforms import is_batched, is_tracked, is_transformed, levels_of
from loopfuse._run.edits import has_same_values
from loopfuse._run.probes import inner_gradients
from loopfuse._run.reach import Reach, refuse_gradient_at_state
from loopfuse._run.step import CompiledStep

Gradients = list[Tensor | None]
_OWNER = "loopfuse"  # in the metadata of a node that made states


class _Maker:
    """The autograd node that made some states, and the gradients that it has just been given."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.gradients: Sequence[Tensor | None] = ()

    def note(self, gradients: Sequence[Tensor | None]) -> None:
        self.gradients = gradients


class _State(OrderedDict[int, Any]):
    """Stands as a state's dict of hooks, which keeps `register_hook` from telling autograd."""

    __slots__ = ("has_own_hooks", "is_view", "key", "maker", "output", "owner", "tensor")
    has_own_hooks: bool  # whether autograd calls them after all
    is_view: bool  # made after the loop, so that its uses outside reach what it views instead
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
    """Stands as the hooks of a state inside a torch.func transform."""

    def __setitem__(self, key: int, hook: Any) -> NoReturn:
        refuse_gradient_at_state()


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
        self._is_transformed = False  # then there is no such node
        self._exit = -1  # the number of that node
        self.lock = threading.RLock()  # held while `autograd.grad` has questions
        self.questions: dict[tuple[int, int], Tensor | None] = {}  # of `autograd.grad`, by state
        self.earliest = (-1, -1)  # state that this backward pass gets to

    def forget_questions(self) -> None:
        self.questions, self.earliest = {}, (-1, -1)

    def connect(
        self, inputs: list[Tensor], finals: dict[int, Tensor], blocks: dict[int, Tensor]
    ) -> None:
        """Replace the results by ones that pass through the node."""
        self._finals = [tensor for tensor, final in finals.items() if is_tracked(final)]
        self._blocks = [tensor for tensor, block in blocks.items() if is_tracked(block)]
        if not (self._finals or self._blocks):
            return
        _take_questions_of_autograd()
        if is_transformed():
            self._is_transformed = True
            return
        self._reach.on_second_pass = functools.partial(_refuse_second_pass, weakref.ref(self))
        results = [*(finals[t] for t in self._finals), *(blocks[t] for t in self._blocks)]
        passed = _Exit.apply(self, inputs, *results)
        self._exit = passed[0].grad_fn._sequence_nr()
        finals.update(zip(self._finals, passed, strict=False))
        blocks.update(zip(self._blocks, passed[len(self._finals) :], strict=True))

    def watch(self, value: Tensor, tensor: int, step: int, is_view: bool = False) -> None:
        node: Any = value.grad_fn
        for level in levels_of(value) if self._is_transformed else ():
            if level.grad_fn is not None:
                level._backward_hooks = _Unanswerable()
                self._reach.unanswerable.append(weakref.ref(level))
        if self._exit < 0 or node is None:
            return
        if (number := node._sequence_nr()) not in self._makers:
            self._makers[number] = _Maker(number)
            node.metadata[_OWNER] = weakref.ref(self)
            if number != self._exit:
                node.register_prehook(self._makers[number].note)
        state = _State()
        state.key, state.maker, state.output = (step, tensor), self._makers[number], value.output_nr
        state.tensor, state.owner = weakref.ref(value), weakref.ref(self)
        state.has_own_hooks, state.is_view = False, is_view
        value._backward_hooks = state
        self._states.append(state)

    def state_at(self, edge: GradientEdge) -> _State | None:
        place = edge.node._sequence_nr(), edge.output_nr
        return next((s for s in self._states if (s.maker.number, s.output) == place), None)

    def asked_states(self) -> list[_State]:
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

    def _answer(self, asked: list[_State], ctx: Any, gradients: Gradients) -> None:
        if self._exit in self._makers:
            self._makers[self._exit].note(tuple(gradients))
        self._reach.require_original_inputs(self._step.place)
        inputs, tensors = self._inputs(ctx), sorted({state.key[1] for state in asked})
        if any(self._step.changes_size(tensor) for tensor in tensors):
            raise RuntimeError(
                f"loopfuse cannot give the gradient at a state of {self.describe()} whose size "
                "changes. Register a hook inside the loop, which then runs in PyTorch."
            )
        totals = self._totals(inputs, tensors, gradients)
        for state in asked:
            step, tensor = state.key
            # `seen` is the part that autograd knows of. The loop's total has it, but for a view.
            seen = state.maker.gradients[state.output] if state.maker.gradients else None
            total = _plus(totals[tensor][step], seen if state.is_view else None)
            if total is None:
                continue
            gradient = total if state.has_own_hooks else _call_hooks(state, total)
            if gradient is not total:
                self._replace(state, gradient, inputs, gradients)
                totals = self._totals(inputs, tensors, gradients)
            if state.key in self.questions:
                answer = totals[tensor][step] if state.is_view else gradient  # see `_ask`
                self.questions[state.key] = None if answer is None else answer.clone()
            if state.is_retained():
                value: Any = state.tensor()
                value.grad = _plus(
                    value.grad, gradient.clone() if seen is None else gradient - seen
                )

    def _replace(
        self, state: _State, wanted: Tensor, inputs: Sequence[Tensor], gradients: Gradients
    ) -> None:
        """Change `gradients` so that the whole gradient at a last state is `wanted`."""
        if state.maker.number != self._exit:
            self._refuse_change()
        step, tensor = state.key
        gradients[state.output] = None
        if tensor in self._blocks:
            position = len(self._finals) + self._blocks.index(tensor)
            if (block := gradients[position]) is not None:
                gradients[position] = torch.cat([block[:step], torch.zeros_like(block[step:])])
        inner = self._totals(inputs, [tensor], gradients)[tensor][step]
        gradients[state.output] = outer = wanted if inner is None else wanted - inner
        if inner is None:
            return
        tolerance = torch.finfo(wanted.dtype).eps ** 0.5  # half of the digits
        if not (outer + inner - wanted).norm() <= tolerance * wanted.norm():
            self._refuse_change()  # its uses in the last step drown the change, or are not finite

    def _inputs(self, ctx: Any) -> Sequence[Tensor]:
        try:
            return ctx.saved_tensors
        except RuntimeError as error:
            raise RuntimeError(
                f"loopfuse needs the inputs of {self.describe()} for the gradients at its states. "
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
        return inner_gradients(self._step, inputs, self._reach, tensors, at_finals, at_blocks)

    def describe(self) -> str:
        return self._step.place.describe()

    def _refuse_change(self) -> NoReturn:
        raise RuntimeError(
            f"a hook changed the gradient at a state of {self.describe()}, but loopfuse takes a "
            "gradient through all fused steps at once. Register the hook inside the loop, which "
            "then runs in PyTorch, or make the change in a custom autograd.Function."
        )


def _plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    if a is None or b is None:
        return b if a is None else a
    return a + b


def _refuse_second_pass(owner: Callable[[], StateGradients | None]) -> None:
    """The graph of a gradient runs the steps again, and so goes past the user's states."""
    if (gradients := owner()) is not None and gradients.asked_states():
        raise RuntimeError(
            f"loopfuse cannot give a second derivative at the states of {gradients.describe()}. "
            "Register a hook inside the loop, which then runs in PyTorch."
        )


def _call_hooks(state: _State, total: Tensor) -> Tensor:
    """Returns `total` itself, unless the hooks change its values."""
    if not state:
        return total
    given = gradient = total.clone()
    for hook in list(state.values()):
        if (changed := hook(gradient)) is not None:
            gradient = changed
    if is_batched(total):  # its values cannot be compared
        return total if gradient is given else gradient
    return total if has_same_values(gradient, total) else gradient


def _state_of(value: Any) -> _State | None:
    if isinstance(value, GradientEdge):
        owner = value.node.metadata.get(_OWNER, lambda: None)()  # type: ignore[attr-defined]
        return None if owner is None else owner.state_at(value)
    hooks = getattr(value, "_backward_hooks", None)
    if isinstance(hooks, _Unanswerable):
        refuse_gradient_at_state()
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
                inner = state.owner().questions[state.key]  # type: ignore[union-attr]
                answers[position] = _plus(inner, answers[position] if state.is_view else None)
        return tuple(answers)
