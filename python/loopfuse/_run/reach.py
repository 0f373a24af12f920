"""The steps at which a backward pass reaches each per-step tensor of a launch.

In eager, a list element that the loss leaves out has no gradient, and its step is never visited.
A block of all steps has zeros there instead, which an infinite derivative would turn into NaN. So
whatever takes some steps of a block notes which, and what made the block asks.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from loopfuse._errors import Place
from loopfuse._plan.recording import CPU
from loopfuse._plan.transforms import (
    edges_of,
    in_any_member,
    is_batched,
    is_tracked,
    is_transformed,
    tangent_of,
)
from loopfuse._plan.turns import DrawLog
from loopfuse._run import gpu
from loopfuse._run.edits import is_lent
from loopfuse._run.placement import sent

_MOST_PASSES = 8  # through one graph at once, from several threads


def refuse_gradient_at_state() -> NoReturn:
    raise RuntimeError(
        "loopfuse cannot give the gradient at a state of a fused loop inside a derivative "
        "of torch.func, or at its tangent. Register a hook inside the loop, which then runs in "
        "PyTorch."
    )


class Reach:
    def __init__(self, steps: int) -> None:
        self.steps = steps
        self._passes: dict[int, dict[int, Tensor]] = {}
        # For a backward that runs the steps again; see `guard_second_pass` and the method after it.
        self.on_second_pass: Callable[[], None] = lambda: None
        self.second_passes: deque[int] = deque(maxlen=_MOST_PASSES)
        self.unsaved_inputs: list[Tensor] = []
        self.unanswerable: list[Callable[[], Tensor | None]] = []  # see states.py
        self.draw_log: DrawLog | None = None

    def guard_second_pass(self, gradients: Iterable[Tensor | None]) -> None:
        """Call `on_second_pass` when one of these gradients is itself differentiated."""
        check, passes = self.on_second_pass, self.second_passes

        def begin(_: Any) -> None:
            passes.append(torch._C._current_graph_task_id())
            check()

        for gradient in gradients:
            for node, _ in [] if gradient is None else edges_of(gradient):
                node.register_prehook(begin)

    def require_no_retained_state(self) -> None:
        for state in (reference() for reference in self.unanswerable):
            if state is not None and state.retains_grad:
                refuse_gradient_at_state()

    def require_original_inputs(self, place: Place) -> None:
        """Eager has no more use for these, so the user may refill them, where autograd is blind."""
        if any(map(is_lent, self.unsaved_inputs)):
            raise RuntimeError(
                f"loopfuse needs the inputs of the loop in {place.function} for this gradient, but "
                "one has since been shared with NumPy. Give the loop a clone of it."
            )

    def _notes(self) -> dict[int, Tensor]:
        number = torch._C._current_graph_task_id()
        if number not in self._passes:
            self._passes = dict(list(self._passes.items())[1 - _MOST_PASSES :]) | {number: {}}
        return self._passes[number]

    def note(self, tensor: int, flags: Tensor) -> None:
        """`flags` has a bool for each step."""
        notes = self._notes()
        notes[tensor] = notes[tensor] | flags if tensor in notes else flags

    def note_steps(self, tensor: int, steps: Sequence[int]) -> None:
        flags = torch.zeros(self.steps, dtype=torch.bool, device=CPU)
        flags[torch.tensor(steps, dtype=torch.int64, device=CPU)] = True
        self.note(tensor, flags)

    def flags(self, tensor: int, gradient: Tensor | None = None) -> Tensor | None:
        """A bool for each step, or None if all are reached."""
        flags = self._notes().get(tensor) if self._passes else None
        if flags is None or flags.all():
            return None
        if gradient is None:
            return flags
        # What takes the whole block notes nothing, but shows in the gradient.
        is_nonzero = (gradient != 0).reshape(self.steps, -1).sum(1) > 0
        if gradient.is_cuda and gpu.is_capturing():  # and so cannot be sent the flags
            return in_any_member(is_nonzero)
        return sent(flags, gradient.device) | in_any_member(is_nonzero)


class OnePassReach(Reach):
    """For a graph that is differentiated once. Notes may be made before that, and read after."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._passes = {0: {}}
        self._outer: Reach | None = None

    def _notes(self) -> dict[int, Tensor]:
        return self._passes[0]

    def note(self, tensor: int, flags: Tensor) -> None:
        if self._outer is None:
            super().note(tensor, flags)
        else:
            self._outer.note(tensor, flags)

    def pass_notes_to(self, outer: Reach) -> None:
        """Those so far, and those of any later pass through the same graph."""
        self._outer = outer
        for tensor, flags in self._notes().items():
            outer.note(tensor, flags)


def _dropped_if_unreached(reach: Reach, tensor: int, step: int, element: Tensor) -> Tensor:
    def drop(gradients: Sequence[Any]) -> Any:
        flags, (gradient,) = reach.flags(tensor), gradients
        if gradient is None or flags is None or flags[step]:
            return None
        return None if in_any_member((gradient != 0).sum() > 0) else (None,)

    if not is_tracked(element):
        return element
    own = element.clone()
    for node, _ in edges_of(own):
        node.register_prehook(drop)
    return own


def stack_steps(reach: Reach, tensor: int, elements: Sequence[Tensor]) -> Tensor:
    """`torch.stack`, whose backward does not visit what made the elements of unreached steps."""

    def drop_unreached(at_elements: Sequence[Any], at_stack: Sequence[Any]) -> Any:
        if at_stack[0] is None or (flags := reach.flags(tensor, at_stack[0])) is None:
            return None
        pairs = zip(at_elements, flags.tolist(), strict=True)
        return tuple(gradient if is_reached else None for gradient, is_reached in pairs)

    if any(map(is_batched, elements)):  # vmap has other nodes in the place of a stack's
        elements = [_dropped_if_unreached(reach, tensor, *each) for each in enumerate(elements)]
    block = torch.stack(list(elements))
    if block.grad_fn is not None:
        block.grad_fn.register_hook(drop_unreached)
    return block


def watch_steps(
    reach: Reach, tensor: int, elements: Sequence[Tensor], steps: Sequence[int] | None = None
) -> Sequence[Tensor]:
    """Have backward note which of the elements, unbound from one block, it reaches."""

    def note(gradients: Sequence[Any]) -> None:
        pairs = zip(steps or range(len(gradients)), gradients, strict=True)
        reach.note_steps(tensor, [step for step, gradient in pairs if gradient is not None])

    if is_transformed():
        numbers = steps or range(len(elements))
        watch_parts(reach, tensor, [(e, [step]) for e, step in zip(elements, numbers, strict=True)])
    elif (node := elements[0].grad_fn) is not None:
        node.register_prehook(note)
    return elements


def watch_parts(reach: Reach, tensor: int, parts: Sequence[tuple[Tensor, list[int]]]) -> None:
    """Likewise for parts of a block, each with its steps, on every level of the transforms."""
    by_node: dict[Any, list[tuple[int, list[int]]]] = defaultdict(list)
    for part, steps in parts:
        tangent = tangent_of(part)
        for node, output in [*edges_of(part), *([] if tangent is None else edges_of(tangent))]:
            by_node[node].append((output, steps))

    def note(outputs: list[tuple[int, list[int]]], gradients: Sequence[Any]) -> None:
        reached = (steps for output, steps in outputs if gradients[output] is not None)
        reach.note_steps(tensor, [step for steps in reached for step in steps])

    for node, outputs in by_node.items():
        node.register_prehook(functools.partial(note, outputs))
