"""What one recording of a step says about all the steps that are like it."""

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
from loopfuse._errors import Line, Refusal
from loopfuse._launch.effects import Effect
from loopfuse._launch.last_state import tie
from loopfuse._launch.launch import Launch
from loopfuse._launch.sources import Base, Source
from loopfuse._launch.step import Step
from loopfuse._recording import Call, Input, Recording, Role

FIRST_HORIZON = 4096  # steps to look ahead at first, so that short runs of a long loop stay cheap


def distance(read: Sequence[int], written: Sequence[int]) -> int | None:
    """How many steps after being written an element is read: 0 for never, None if it varies."""
    if isinstance(read, range) and isinstance(written, range) and read.step == written.step:
        steps, remainder = divmod(written.start - read.start, read.step)
        return steps if steps > 0 and remainder == 0 else 0
    return 0 if set(read).isdisjoint(written) else None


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
    leads_nowhere: bool = False  # a loop that began with this refusal never fused a step
    invariants: dict[int, tuple[list[Call], dict[int, Source]]] = field(default_factory=dict)
    recording: Recording = field(default_factory=Recording)
    inputs: list[tuple[Input, Source]] = field(default_factory=list)
    uses: Counter[int] = field(default_factory=Counter)  # of each tensor that every step leaves
    kept: set[int] = field(default_factory=set)  # tensors that code after the loop can reach
    bounds: list[Source] = field(default_factory=list)  # read by the step, used or not
    relations: list[Relation] = field(default_factory=list)
    effects: list[Effect] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    draws: dict[int, Draw] = field(default_factory=dict)
    constants: list[Tensor] = field(default_factory=list)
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
        if scalars.steps > 0 and any(r.measure(launch) != r.expected for r in self.relations):
            launch.refuse("the step reads and writes a buffer in a pattern that changes")

    def lowered(self, name: str) -> Step:
        if self.step is None:
            self.step = Step(self.recording, [i for i, _ in self.inputs], list(self.uses), name)
        return self.step

    def fetch(self, launch: Launch) -> list[Tensor]:
        return [source.fetch(launch) for _, source in self.inputs]

    def apply(self, launch: Launch, known: dict[int, Tensor], results: Sequence[Tensor]) -> None:
        """Check the kernel's results, then make the steps' effects happen."""
        launch.finals = launch.step.finals(results)
        launch.blocks = launch.step.complete(known, results, launch.steps)
        for tensor in self.kept & launch.finals.keys() & launch.blocks.keys():
            launch.finals[tensor], launch.blocks[tensor] = tie(
                launch.finals[tensor], launch.blocks[tensor]
            )
        for check in self.checks:
            if not torch.all(launch.blocks[check.tensor] == check.expected):
                raise Refusal(
                    "a check on the values of a tensor fails at a later step", line=check.line
                )
        for action in [effect.prepare(launch) for effect in self.effects]:
            action()

    def carried_names(self) -> list[str]:
        infos = (self.recording.tensors[i.tensor] for i, _ in self.inputs if i.role == Role.CARRY)
        return [f"{info.name or 'an earlier element'} {list(info.shape)}" for info in infos]
