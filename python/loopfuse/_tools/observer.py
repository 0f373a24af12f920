"""What a tool may ask of the drivers, and what they tell it."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from loopfuse._errors import Place, Refusal

if TYPE_CHECKING:
    from loopfuse._launch.kernel import BaseKernel
    from loopfuse._launch.plan import Plan
    from loopfuse._site import Site


class Observer:
    """While one is active, a loop that does not fuse is reported to it and not to the user."""

    wants_eager = False  # run the original code
    forbids_fusion = False  # run the rewritten code, but every step in PyTorch
    needs_eager_draws = False  # on a GPU too, where that takes a launch per step

    def entered(self, site: "Site", driver: Any) -> None:
        """The loop lasts as long as its driver lives."""

    def fell_back(self, place: Place, refusal: Refusal) -> None:
        pass

    def watching(
        self, site: "Site", plan: "Plan", kernel: "BaseKernel"
    ) -> Callable[..., Sequence[Tensor]]:
        """What to call in the place of `kernel.run`."""
        return kernel.run
