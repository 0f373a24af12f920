"""One attempt to run steps of a loop with a plan."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loopfuse._capture.scalars import Evaluation, Scalar
from loopfuse._errors import Refusal
from loopfuse._launch.outputs import Outputs
from loopfuse._launch.pending import Pending
from loopfuse._launch.sources import Base
from loopfuse._launch.step import Step
from loopfuse._recording import replay

if TYPE_CHECKING:
    from loopfuse._launch.plan import Plan


def _memory_of(tensor: Tensor) -> int:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage().data_ptr()


class Launch:
    step: Step
    outputs: Outputs

    def __init__(
        self, plan: "Plan", variables: dict[str, Any], values: list[Any], steps: int
    ) -> None:
        self.plan, self.variables, self.values = plan, variables, values
        self.scalars = Evaluation(steps, _LeafValues(plan, values))
        self.obstacle: Refusal | None = None
        self.pending: Pending | None = None
        self.private_lists: set[int] = set()
        self.noise: dict[int, Tensor] = {}  # by the input of the step
        self.assigned: dict[str, Any] = {}  # new values of the frame's variables
        self._memo: dict[Any, Any] = {}

    @property
    def steps(self) -> int:
        return self.scalars.steps

    def refuse(self, reason: str, advice: str) -> None:
        self.obstacle = Refusal(reason, advice)
        self.scalars.end_at(0)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def invariant(self, tensor: Any) -> Tensor:
        found: Tensor = self.once(tensor, lambda: _invariant(self.plan, self.values, tensor))
        return found

    def positions(self, base: Base, position: Any, mask: Any) -> Sequence[int]:
        """Where each step indexes, from the front. The steps end where one falls outside."""
        size, positions = base.size(self), self.scalars.per_step(position)
        if mask is not None:
            positions = [
                at if taken else 0
                for at, taken in zip(positions, self.scalars.per_step(mask), strict=False)
            ]
        if not positions:
            return positions
        ends = (positions[0], positions[-1]) if isinstance(positions, range) else positions
        if not -size <= min(ends) <= max(ends) < size:
            self.scalars.end_at(next(i for i, at in enumerate(positions) if not -size <= at < size))
            return self.positions(base, position, mask)
        if min(ends) >= 0:
            return positions
        if isinstance(positions, range) and max(ends) < 0:
            return range(positions.start + size, positions.stop + size, positions.step)
        return [at % size for at in positions]

    def is_shared(self, tensor: Tensor) -> bool:
        """Whether the step reaches the tensor's memory by more than one path."""

        def memories() -> list[int]:
            lists = [self.values[read] for read in self.plan.indexed_lists]
            found = torch.utils._pytree.tree_leaves(lists) + self.values + self.plan.constants
            return [_memory_of(value) for value in found if isinstance(value, Tensor)]

        return bool(self.once("memories", memories).count(_memory_of(tensor)) > 1)


def _invariant(plan: "Plan", values: list[Any], tensor: int) -> Tensor:
    """A tensor that the step computes from what does not change, computed once in PyTorch."""
    calls, sources = plan.invariants[tensor]
    launch = Launch(plan, {}, values, 1)
    return replay(calls, {index: source.fetch(launch) for index, source in sources.items()})[tensor]


class _LeafValues:
    """Apart from the launch, or the two would form a cycle that keeps its tensors alive."""

    def __init__(self, plan: "Plan", values: list[Any]) -> None:
        self.plan, self.values = plan, values

    def __call__(self, leaf: Scalar) -> Any:
        if leaf.tensor is not None:
            return _invariant(self.plan, self.values, leaf.tensor).item()
        return 0 if leaf.read is None else self.values[leaf.read]
