"""Lists whose fused elements are still one tensor, which `stack` and `cat` can take whole.

Only a list that nothing but one local variable holds may be pending: the rewritten function then
reads that variable through `settle` or `joiner`, so nobody sees the list incomplete.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._run.outputs import Block


class Pending:
    def __init__(self, takes_trees: bool = False) -> None:
        self.takes_trees = takes_trees  # of blocks, which only `parts` can give back
        self._blocks: dict[int, tuple[list[Any], list[tuple[int, Block]]]] = {}

    def __contains__(self, items: object) -> bool:
        return id(items) in self._blocks

    def append(self, items: list[Any], block: Any) -> None:
        self._blocks.setdefault(id(items), (items, []))[1].append((len(items), block))

    def settle(self, items: Any) -> Any:
        """Put the list's pending elements into it, and return it."""
        if id(items) in self._blocks:
            for position, block in reversed(self._blocks.pop(id(items))[1]):
                items[position:position] = block.elements()
        return items

    def parts(self, items: list[Any]) -> list[Any]:
        """The elements and blocks of a list, in order."""
        parts = list(items)
        for position, block in reversed(self._blocks.get(id(items), (items, []))[1]):
            parts.insert(position, block)
        return parts

    def joiner(self, function: Any, last_use: bool) -> Callable[..., Any]:
        return functools.partial(self._join, function, last_use)

    def _join(self, function: Any, last_use: bool, items: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_join = function is torch.stack or function is torch.cat or function is torch.concat
        dims = [*args, *kwargs.values(), 0]
        is_plain = len(dims) <= 2 and set(kwargs) <= {"dim", "axis"} and type(dims[0]) is int
        if items in self and is_join and is_plain:
            joined = join(self.parts(items), dims[0], function is torch.stack, last_use)
            if joined is not None:
                return joined
        return function(self.settle(items), *args, **kwargs)


def join(parts: list[Any], dim: int, stacks: bool, may_share: bool) -> Tensor | None:
    """`stack` or `cat` of elements and blocks, or None if PyTorch should see them one by one."""
    blocks = [part for part in parts if isinstance(part, Block)]
    shape = blocks[0].values.shape[1:]
    rank = len(shape) + stacks
    if not -rank <= dim < rank or not all(block.is_current() for block in blocks):
        return None
    dim %= rank
    pieces = []
    for part in parts:
        if isinstance(part, Block) and part.values.shape[1:] == shape:
            part.prefer_layout(dim)
            piece = part.values.movedim(0, dim) if dim else part.values
        elif isinstance(part, Tensor) and part.shape == shape:
            piece = part.unsqueeze(dim)
        else:
            return None
        pieces.append(piece)
    for block in blocks:
        block.note_joined()
    if (
        len(pieces) == 1
        and may_share
        and blocks[0].is_own
        and (torch.is_grad_enabled() or not pieces[0].requires_grad)
    ):
        joined = pieces[0].contiguous()
    else:
        joined = torch.cat(pieces, dim).contiguous()
    if not stacks:
        joined = joined.flatten(dim, dim + 1)
    # Eager's result is no view, and some in-place methods refuse one.
    return (
        joined
        if joined._base is None
        else torch.ops.aten._unsafe_view.default(joined, joined.shape)
    )
