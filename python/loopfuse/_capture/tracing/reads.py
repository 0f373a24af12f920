"""How a step reaches a value from outside. A plan's guard takes the same way."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from loopfuse._errors import PicksObject

STACK_THEM = "stack the objects' tensors before the loop, and index the stack"
PLACE = "get_place({parent}, {key})"  # the access of most reads


@dataclass(eq=False)
class Read:
    """How a value from outside is reached, and what it must be for the recording to hold."""

    number: int  # among all reads
    path: tuple[Any, ...]  # the same in every recording of a step
    access: str  # an expression in `{parent}` and `{key}`
    parent: "Read | None"
    key: Any
    real: Any
    seen: Any = None  # what the step was given for it
    same_as: "Read | None" = None
    pinned: bool = False  # a number that must stay equal, or an object that must stay itself
    is_key: bool = False  # whether a dict or a set knows it by its identity
    free_axes: set[int] = field(default_factory=set)  # of a tensor, that may have any extent
    is_picked: bool = False  # whether each step reaches another value, as through `layers[t]`

    @property
    def index(self) -> int:
        """Among the values that a launch reads once for all its steps."""
        if self.is_picked:
            raise PicksObject(
                "the step changes, keeps or indexes an object that it picks by its index",
                STACK_THEM,
            )
        return self.number

    @property
    def is_second_name(self) -> bool:
        """Of a tensor, for which the step has the stand-in that an earlier read gave."""
        return self.same_as is not None and isinstance(self.real, Tensor)

    @property
    def label(self) -> str:
        hidden = ("__dict__", "_modules", "_buffers", "_parameters", "cell_contents")
        parts = [
            f".{k}" if isinstance(k, str) else f"[{k}]" for k in self.path[1:] if k not in hidden
        ]
        return "".join(parts).lstrip(".")
