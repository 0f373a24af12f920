"""What one recording of a step says about all the steps that are like it."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.guards import Guard
from loopfuse._capture.randomness import Draw
from loopfuse._capture.scalars import Scalar
from loopfuse._capture.world import Condition
from loopfuse._errors import Line, Place, Refusal, StepRaised
from loopfuse._launch.backward_reads import check_for_backward
from loopfuse._launch.effects import Effect
from loopfuse._launch.launch import Launch
from loopfuse._launch.links import Links
from loopfuse._launch.outputs import Outputs
from loopfuse._launch.reach import Reach
from loopfuse._launch.sources import Base, Elements, Source
from loopfuse._launch.state_gradients import StateGradients
from loopfuse._launch.step import Step
from loopfuse._recording import Call, Input, Recording, Role

FIRST_HORIZON = 4096  # steps to look ahead at first, so that short runs of a long loop stay cheap


def distance(read: Sequence[int], written: Sequence[int]) -> int | None:
    """How many steps after being written an element is read: 0 for never, None if it varies."""
    if isinstance(read, range) and isinstance(written, range) and read.step == written.step:
        steps, remainder = divmod(written.start - read.start, read.step)
        return steps if steps > 0 and remainder == 0 else 0
    return 0 if set(read).isdisjoint(written) else None


def _drop_unreached(
    reach: Reach, tensor: int, at_elements: Sequence[Any], at_stack: Sequence[Any]
) -> tuple[Tensor | None, ...] | None:
    """A hook for the stack of a list's elements. What made an element is then not visited."""
    if at_stack[0] is None or (flags := reach.flags(tensor, at_stack[0])) is None:
        return None
    pairs = zip(at_elements, flags.tolist(), strict=True)
    return tuple(gradient if is_reached else None for gradient, is_reached in pairs)


@dataclass
class Relation:
    """How two positions in one buffer must stay related."""

    base: Base
    first: tuple[Any, Any]  # position and mask
    second: tuple[Any, Any]
    expected: int | None = None

    def measure(self, launch: Launch) -> int | None:
        first, second = (self._positions(launch, *side) for side in (self.first, self.second))
        if self.first is self.second:
            return 0 if isinstance(first, range) or len(set(first)) == len(first) else None
        return distance(first, second)

    def _positions(self, launch: Launch, position: Any, mask: Any) -> Sequence[int]:
        positions, size = launch.scalars.per_step(position), self.base.size(launch)
        if mask is None and isinstance(positions, range):
            shift = size if positions.start < 0 else 0
            return range(positions.start + shift, positions.stop + shift, positions.step)
        taken = launch.scalars.per_step(True if mask is None else mask)
        return [at + size * (at < 0) for at, flag in zip(positions, taken, strict=False) if flag]


@dataclass
class Check:
    """A tensor that the step asserts something about. All its elements must be `expected`."""

    tensor: int
    expected: Any
    line: Line


@dataclass(eq=False)
class Plan:
    modes: Any  # the global state that it was recorded under
    guard: Guard
    conditions: list[Condition]
    scalars: list[Scalar]
    refusal: Refusal | None = None  # why such steps are not fused
    short_runs: Refusal | None = None  # why a branch that alternates is no mask
    is_reusable: bool = True
    loose_guard: Guard | None = None  # of a refusal: whether only sizes and numbers differ
    depends_on_numbers_only: bool = False  # of a refusal: whether its conditions read no table
    refused_numbers: list[Any] | None = None  # the last that its conditions held for
    futile_length: int = 0  # of a loop that began with this refusal, and met no other
    invariants: dict[int, tuple[list[Call], dict[int, Source]]] = field(default_factory=dict)
    recording: Recording = field(default_factory=Recording)
    inputs: list[tuple[Input, Source]] = field(default_factory=list)
    uses: Counter[int] = field(default_factory=Counter)  # of each tensor that every step leaves
    links: Links = field(default_factory=Links)
    bounds: list[Source] = field(default_factory=list)  # read by the step, used or not
    relations: list[Relation] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    draws: dict[int, Draw] = field(default_factory=dict)
    constants: list[Tensor] = field(default_factory=list)
    backward_reads: list[tuple[int, Any]] = field(default_factory=list)  # by custom backwards
    indexed_lists: list[int] = field(default_factory=list)
    # PyTorch runs one step first if steps edit the state that they are given and then drop it,
    # and one step last if that leaves values behind which the kernel does not produce.
    needs_first_step: bool = False
    needs_last_step: bool = False
    step: Step | None = None

    def measure(self, variables: dict[str, Any], values: list[Any], steps: int) -> Launch:
        """Find how many of the next `steps` steps are like the recorded one."""
        horizon = min(steps, FIRST_HORIZON)
        while True:
            launch = Launch(self, variables, values, horizon)
            self._limit(launch)
            if launch.steps < horizon or horizon == steps:
                return launch
            horizon = min(steps, horizon * 16)

    def refuses(self, variables: dict[str, Any], values: list[Any]) -> bool:
        """Whether a refusal's conditions hold. A loop over layers asks on every call."""
        numbers = [value for value in values if type(value) in (int, float)]
        if self.depends_on_numbers_only and numbers == self.refused_numbers:
            return True
        launch = self.measure(variables, values, 1)
        holds = launch.steps > 0 or launch.obstacle is not None
        self.refused_numbers = numbers if holds else None
        return holds

    def _limit(self, launch: Launch) -> None:
        scalars = launch.scalars
        for scalar, expected, _ in self.conditions:
            scalars.require(scalar, expected)
            if scalars.steps == 0:
                return
        for scalar in self.scalars:
            scalars.of(scalar)
        parts: list[Source | Effect] = [*self.bounds, *self.effects]
        for part in parts:
            if scalars.steps > 0:
                part.limit(launch)
        measured = [relation.measure(launch) for relation in self.relations if scalars.steps > 0]
        changes = [
            now for now, was in zip(measured, self.relations, strict=False) if now != was.expected
        ]
        if changes and None not in changes:
            scalars.end_at(0)  # another lag, which needs another plan
        elif changes:
            launch.refuse(
                "the step reads and writes a buffer in a pattern that changes",
                "read the buffer a fixed number of steps behind where it is written",
            )

    def lowered(self, place: Place) -> Step:
        if self.step is None:
            self.step = Step(self.recording, [i for i, _ in self.inputs], list(self.uses), place)
        return self.step

    def fetch(self, launch: Launch, reach: Reach | None = None) -> list[Tensor]:
        tensors = [source.fetch(launch) for _, source in self.inputs]
        for (item, source), tensor in zip(self.inputs, tensors, strict=True):
            is_stacked = isinstance(source, Elements) and source.is_stacked
            if reach is not None and is_stacked and tensor.grad_fn is not None:
                tensor.grad_fn.register_hook(functools.partial(_drop_unreached, reach, item.tensor))
        return tensors

    def apply(
        self, launch: Launch, known: dict[int, Tensor], results: Sequence[Tensor], reach: Reach
    ) -> None:
        """Check the kernel's results, then make the steps' effects happen."""
        step, links = launch.step, self.links
        finals, blocks = step.finals(results), step.complete(known, results, reach)
        for check in self.checks:
            if not torch.all(blocks[check.tensor] == check.expected):
                reason = "a check on the values of a tensor fails at some step"
                raise StepRaised(reason, "make that check after the loop", check.line)
        check_reads = check_for_backward(self.backward_reads, launch.values, step.place)
        gradients = StateGradients(step, reach, check_reads)
        gradients.connect([known[item.tensor] for item in step.inputs], finals, blocks)
        originals = {tensor: source.originals(launch) for tensor, source in links.sources.items()}
        taken = {
            tensor: launch.scalars.per_step(link[0]) for tensor, link in links.branches.items()
        }
        launch.outputs = Outputs(links, finals, blocks, originals, taken, reach, gradients)
        for action in [effect.prepare(launch) for effect in self.effects]:
            action()

    def carried_names(self) -> list[str]:
        infos = (self.recording.tensors[i.tensor] for i, _ in self.inputs if i.role == Role.CARRY)
        return [f"{info.name or 'an earlier element'} {list(info.shape)}" for info in infos]
