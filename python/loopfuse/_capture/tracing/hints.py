"""A step is recorded again when it shows something that the recording should have known."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Hints:
    """What an earlier recording of this step found out too late."""

    counters: set[tuple[Any, ...]] = field(default_factory=set)  # paths of numbers that change
    late_states: set[Any] = field(default_factory=set)  # those that a kernel has to carry
    growing: set[tuple[Any, ...]] = field(default_factory=set)  # paths of lists that grow
    queues: set[tuple[Any, ...]] = field(default_factory=set)  # paths of lists that shift
    resized: set[Any] = field(default_factory=set)  # paths of queues whose length changes
    popped: set[Any] = field(default_factory=set)  # paths of long queues that the step pops
    awaits_queues: bool = False  # whether the step cannot be fused while a deque fills
    split_windows: set[Any] = field(default_factory=set)  # read element by element
    tails: dict[Any, tuple[int, int]] = field(default_factory=dict)  # an axis, and how much is read
    gathered: set[Any] = field(default_factory=set)  # subscripts that index at run time
    shared: set[Any] = field(default_factory=set)  # paths that lead to one edited tensor
    masked: set[Any] = field(default_factory=set)  # branches that alternate
    changing: set[Any] = field(default_factory=set)  # lines that read a tensor that changes
    growing_tensors: dict[Any, int] = field(default_factory=dict)  # that are read back: their axis
    recalled: set[Any] = field(default_factory=set)  # paths of lists that are read far back
    buffers: dict[Any, tuple[int, int]] = field(default_factory=dict)  # likewise: an axis, a slot
    filled_in_order: set[Any] = field(default_factory=set)  # those of them that are no rings
    no_history: set[Any] = field(default_factory=set)  # buffers that cannot have one
    shrinking: dict[Any, tuple[int, int]] = field(default_factory=dict)  # states: an axis, its size
    selects: bool = False  # whether slices of changing length pick rows of a batch
    uses_whole_states: bool = False  # whether a state that shrinks is used without a slice
    fixes_sizes: bool = False  # whether each length of a slice needs a plan of its own
    unmirrored: set[Any] = field(default_factory=set)  # integer states that only a kernel knows
    hosts_draws: bool = False  # whether random numbers cannot be drawn ahead of the kernel
    reshapes_elements: bool = False  # whether it does something like `xs[t].unsqueeze_(0)`
    is_outdated: bool = False  # whether the current recording goes on only to learn more
    integers: set[int] = field(default_factory=set)  # that no witness may divide
    witnesses: list[int] = field(default_factory=list)  # of the recording to compare with
    saves_memory: bool = False  # whether the step asks for that, by `checkpoint`
    differentiates: bool = False  # whether the step takes derivatives
    has_opaque_rules: bool = False  # see custom_rules.py
    is_evaluation: bool = False  # as in `Site`
    is_exported: bool = False  # then tensors have no values, and sizes may be free


class RecordAgain(BaseException):
    """The hints have changed."""
