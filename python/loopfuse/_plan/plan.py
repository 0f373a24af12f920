"""What one recording of a step says about all the steps that are like it."""

import functools
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from loopfuse._errors import Line, Refusal
from loopfuse._plan.draws import Draw
from loopfuse._plan.effects import Effect, Overwrite, OverwriteEach, Report, Store
from loopfuse._plan.gradient_flow import GradientFlow
from loopfuse._plan.independence import Independence
from loopfuse._plan.links import Links
from loopfuse._plan.recording import Call, Input, Recording
from loopfuse._plan.scalars import Condition, PythonDraws, Scalar
from loopfuse._plan.sources import Base, Interval, Padded, Source

# Takes the frame's variables and the loop's items. Gives each value read, or None on a mismatch.
Guard = Callable[[dict[str, Any], list[Any]], list[Any] | None]
# For each tensor that PyTorch computes once, before the steps: the calls, and their inputs.
Invariants = Mapping[int, tuple[list[Call], dict[int, Source]]]


class Relation(NamedTuple):
    """How two positions in one buffer must stay related. Each comes with its mask."""

    base: Base
    later: tuple[Any, Any]
    earlier: tuple[Any, Any]
    lag: int | None = None


class Check(NamedTuple):
    """A tensor that the step asserts something about. All its elements must be `expected`."""

    tensor: int
    expected: Any
    line: Line
    mask: Any  # the condition under which the step checks, or None for always


class LateValues(NamedTuple):
    """The scalars of a step that are known only after its kernel."""

    leaves: Sequence[Scalar]
    guesses: Sequence[Condition]  # a launch keeps the steps before the first at which one fails
    scalars: Sequence[Scalar]


class Particulars(NamedTuple):
    """What a plan holds for alone, by the user's names."""

    numbers: Mapping[str, float] = {}
    shapes: Mapping[str, tuple[int, ...]] = {}
    kind: Hashable = None  # equal for steps with the same operations, ranks and parameter shapes

    @property
    def floats(self) -> tuple[float, ...]:
        return tuple(number for number in self.numbers.values() if isinstance(number, float))


@dataclass(frozen=True, eq=False)
class Plan:
    # Which steps it holds for.
    guard: Guard
    conditions: Sequence[Condition]
    invariants: Invariants
    is_reusable: bool  # whether the guard sees all that the step depends on
    # Even with `strict=True`, whatever keeps it from running: the first release went another way
    # at something that this step does, and may have run the loop.
    only_warns: bool

    # The plan of a refused step has these, and leaves all later fields empty.
    refusal: Refusal | None = None
    loose_guard: Guard | None = None  # passes if only sizes and numbers differ
    depends_on_numbers_only: bool = False  # whether the conditions read no table

    particulars: Particulars = field(default_factory=Particulars)
    short_runs: Refusal | None = None  # why the two sides of an alternating branch cannot fuse
    scalars: Sequence[Scalar] = ()
    late: LateValues | None = None
    python_draws: PythonDraws | None = None
    reports: Sequence[Report] = ()
    saves_memory: bool = False  # as if `memory="low"`
    most_steps: int = sys.maxsize  # of one launch
    bounds: Sequence[Source] = ()  # read by the step, used or not
    relations: Sequence[Relation] = ()
    recording: Recording = field(default_factory=Recording)
    inputs: Sequence[tuple[Input, Source]] = ()
    uses: Mapping[int, int] = field(default_factory=dict)  # of each tensor that every step leaves
    masks: Mapping[int, tuple[int, bool]] = field(default_factory=dict)  # see masked_outputs.py
    draws: Mapping[int, Draw] = field(default_factory=dict)
    first_turn: int | None = None  # the input, if the draws are host calls; see turns.py
    # Of the last states whose memory must lie as eager's does, from the outermost axis in.
    axis_orders: Mapping[int, list[int]] = field(default_factory=dict)
    links: Links = field(default_factory=Links)
    gradient_flow: GradientFlow | None = None
    checks: Sequence[Check] = ()
    independences: Sequence[Independence] = ()
    effects: Sequence[Effect] = ()
    # For each tensor that is edited, the condition of each edit, or None for always.
    edit_masks: Mapping[int, Sequence[Any]] = field(default_factory=dict)
    constants: Sequence[Tensor] = ()
    backward_reads: Sequence[tuple[int, Any]] = ()  # Python values that a custom backward reads
    indexed_lists: Sequence[int] = ()
    # PyTorch runs one step first if steps edit the state that they are given and then drop it,
    # and one step last if that leaves values behind which the kernel does not produce.
    needs_first_step: bool = False
    needs_last_step: bool = False

    @functools.cached_property
    def edits(self) -> Sequence[Effect]:
        """The effects that write into the user's tensors or lists."""
        return [e for e in self.effects if isinstance(e, Overwrite | OverwriteEach | Store)]

    @functools.cached_property
    def sized_sources(self) -> Sequence[Source]:
        return [source for _, source in self.inputs if isinstance(source, Interval | Padded)]

    @property
    def guesses(self) -> Sequence[Condition]:
        return () if self.late is None else self.late.guesses
