"""What stands as the hooks of a tensor that a fused loop has used, unseen by autograd."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from torch import Tensor

from loopfuse._plan.transforms import is_batched
from loopfuse._run.edits import has_same_values
from loopfuse._run.members import Axes
from loopfuse._run.reach import refuse_gradient_at_state

OWNER = "loopfuse"  # in the metadata of a node that made states


class Maker:
    """The autograd node that made some states, and the gradients that it has just been given."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.gradients: Sequence[Tensor | None] = ()

    def note(self, gradients: Sequence[Tensor | None]) -> None:
        self.gradients = gradients


class State(OrderedDict[int, Any]):
    """Stands as a state's dict of hooks, which keeps `register_hook` from telling autograd."""

    __slots__ = ("axes", "has_own_hooks", "is_view", "key", "maker", "output", "owner", "tensor")
    axes: Axes
    has_own_hooks: bool  # whether autograd calls them after all
    is_view: bool  # made after the loop, so that its uses outside reach what it views instead
    key: tuple[int, int]  # its step, and its tensor in the recording
    maker: Maker
    output: int  # of the maker
    owner: Callable[[], Any]  # gives the StateGradients of its launch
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


class Unanswerable(OrderedDict[int, Any]):
    """Stands as the hooks of a state inside a derivative of torch.func."""

    def __setitem__(self, key: int, hook: Any) -> NoReturn:
        refuse_gradient_at_state()


def call_hooks(state: State, total: Tensor) -> Tensor:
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


def plus(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    """The sum of two gradients, either of which may be missing."""
    if a is None or b is None:
        return b if a is None else a
    return a + b
