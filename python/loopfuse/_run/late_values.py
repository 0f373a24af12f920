"""Takes Python values out of a kernel's results, and checks the guessed path."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from loopfuse._plan.plan import LateValues
from loopfuse._plan.scalars import is_array
from loopfuse._plan.stretch import Stretch


def _per_step(block: Tensor, like: Any) -> Sequence[Any]:
    if isinstance(like, Tensor):
        return block.unbind()
    if is_array(like):
        return [element.numpy().copy() for element in block]
    return block.tolist() if isinstance(like, list) else block.flatten().tolist()


def settle_late_values(late: LateValues, stretch: Stretch, blocks: dict[int, Tensor]) -> None:
    """The stretch ends at the first step that goes another way, or at which Python would raise."""
    scalars = stretch.scalars
    for leaf in late.leaves:
        assert leaf.tensor is not None
        scalars.supply(leaf, _per_step(blocks[leaf.tensor].detach(), leaf.value))
    for scalar, expected, branch in late.guesses:
        before = stretch.steps
        scalars.require(scalar, expected)
        if stretch.steps < before:
            stretch.failed_branch = branch
    for scalar in late.scalars:
        scalars.of(scalar)
