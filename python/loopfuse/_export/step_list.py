"""A list to which a loop of free length has added, so that it has no number of elements."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._errors import Place
from loopfuse._export.call import running
from loopfuse._export.tracer import allowing_one_step, surely
from loopfuse._plan.streams import Stream, Streamed, Zip, unbind
from loopfuse._plan.symbolic import is_free, warn_of_fixed_length

_JOINS = (torch.stack, torch.cat, torch.concat, torch.concatenate)


@dataclass
class Run:
    """Consecutive elements, as one tree of tensors that have time as their first axis."""

    tree: Any
    place: Place  # of the loop that made them

    def size(self) -> Any:
        return next(x for x in pytree.tree_leaves(self.tree) if x is not None).size(0)

    def map(self, function: Callable[[Tensor], Any]) -> Any:
        with allowing_one_step():
            return pytree.tree_map_only(Tensor, function, self.tree)

    def watched(self, *originals: Any) -> "Run":
        """For a copy of these elements and runs, which an edit of either side would miss."""
        trees = [part.tree if isinstance(part, Run) else part for part in (self, *originals)]
        running.call.watch(pytree.tree_leaves(trees), self.place)
        return self


class _Joiner:
    """All that PyTorch's functions find in a StepList, since they ignore a subclass's methods."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_plain = args and isinstance(args[0], StepList) and kwargs.keys() <= {"dim", "axis"}
        if function in _JOINS and is_plain:
            dim = (*args[1:], *kwargs.values(), 0)[0]
            return args[0].join(dim, stacks=function is torch.stack)
        args, kwargs = with_plain_lists((args, kwargs))
        return function(*args, **kwargs)


class StepList(list[Any], Streamed):
    """What needs each element unrolls it into an ordinary list, which fixes the length."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts: list[Any] | None = None  # elements and runs, unless it is unrolled
        self.replace(list(parts))
        running.call.lists.append(self)

    def parts(self) -> list[Any]:
        return list.copy(self) if self._parts is None else list(self._parts)

    def size(self) -> Any:
        return sum(part.size() if isinstance(part, Run) else 1 for part in self.parts())

    def join(self, dim: int, stacks: bool) -> Any:
        """`stack` or `cat`, of each tensor in the elements."""

        def of_run(block: Tensor) -> Tensor:
            axis = range(block.dim() - 1 + stacks)[dim]
            return (
                block.movedim(0, axis) if stacks else block.movedim(0, axis).flatten(axis, axis + 1)
            )

        def of_element(tensor: Tensor) -> Tensor:
            return tensor.unsqueeze(dim) if stacks else tensor

        def joined(*pieces: Any) -> Any:
            return None if pieces[0] is None else torch.cat(pieces, dim).contiguous()

        with allowing_one_step():
            pieces = [
                part.map(of_run)
                if isinstance(part, Run)
                else pytree.tree_map_only(Tensor, of_element, part)
                for part in self.parts()
            ]
            return pytree.tree_map(joined, *pieces)

    def as_run(self) -> Run | None:
        """All its elements. None unless they are alike."""
        parts = self.parts()
        runs = [part for part in parts if isinstance(part, Run)]
        if not runs or len(parts) == 1:
            return runs[0] if runs else None
        kinds = [_kind(part) for part in parts]
        if any(kind != kinds[0] for kind in kinds):
            return None
        return Run(self.join(0, stacks=True), runs[0].place).watched(*parts)

    def as_tensor(self) -> Tensor | None:
        run = self.as_run()
        return run.tree if run is not None and isinstance(run.tree, Tensor) else None

    def stream(self) -> Stream | None:
        if (run := self.as_run()) is None:
            return None
        leaves, structure = pytree.tree_flatten(run.tree)
        columns = [column for column in map(unbind, leaves) if column is not None]
        return Zip([*columns], structure.unflatten) if len(columns) == len(leaves) else None

    def unzipped(self) -> Iterator[Any]:
        """`zip(*self)`, with a list in the place of each tuple."""
        run = self.as_run()
        if run is None or not isinstance(run.tree, tuple | list):
            return zip(*self, strict=False)
        return (StepList([Run(tree, run.place)]) for tree in run.tree)

    def unroll(self) -> None:
        if self._parts is None:
            return
        if is_free(self.size()):
            place = next(part.place for part in self._parts if isinstance(part, Run))
            use = f"a list that {place.describe()} fills is returned, or taken apart"
            warn_of_fixed_length(place.line, use, "join it with `torch.stack` before any other use")
        elements = []
        for part in self._parts:
            steps = range(part.size()) if isinstance(part, Run) else None
            elements += [part] if steps is None else [_element(part, step) for step in steps]
        self.replace(elements)

    def __getitem__(self, key: Any) -> Any:
        if self._parts is not None and key == slice(None, None, -1):
            return StepList([_reversed(part) for part in self._parts[::-1]])
        if self._parts is not None and type(key) is int:
            parts = self._parts if key >= 0 else self._parts[::-1]
            distance = key if key >= 0 else -key - 1  # from that end
            first = next(at for at, part in enumerate(parts) if isinstance(part, Run))
            if distance < first:
                return parts[distance]
            if surely(distance - first < parts[first].size()) or distance == first:
                return _element(parts[first], key - first if key >= 0 else key + first)
        is_forward = not isinstance(key, slice) or (key.step or 1) > 0
        if is_forward and (run := self.as_run()) is not None:
            part = run.map(lambda block: block[key])
            return StepList([Run(part, run.place)]) if isinstance(key, slice) else part
        self.unroll()
        return list.__getitem__(self, key)

    def pop(self, position: Any = -1) -> Any:
        parts = self.parts()
        if position not in (0, -1) or (parts and isinstance(parts[position], Run)):
            self.unroll()
            parts = self.parts()
        element = parts.pop(position)
        self.replace(parts)
        return element

    def __add__(self, other: Any) -> Any:
        return (
            StepList([*self.parts(), *parts_of(other)])
            if isinstance(other, list)
            else NotImplemented
        )

    def __radd__(self, other: Any) -> Any:
        return StepList([*other, *self.parts()]) if isinstance(other, list) else NotImplemented

    def __iadd__(self, other: Any) -> Any:
        self.extend(other)
        return self

    def __bool__(self) -> bool:
        return bool(self.size() > 0)

    def __reversed__(self) -> Any:
        return self[::-1]

    def copy(self) -> Any:
        return StepList(self.parts())

    def replace(self, parts: list[Any]) -> None:
        has_run = any(isinstance(part, Run) for part in parts)
        list.__init__(self, [_Joiner()] if has_run else parts)
        self._parts = parts if has_run else None

    def append(self, element: Any) -> None:
        self.replace([*self.parts(), element])

    def extend(self, elements: Any) -> None:
        self.replace([*self.parts(), *parts_of(elements)])

    def reverse(self) -> None:
        self.replace([_reversed(part) for part in self.parts()[::-1]])


def _unrolling(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(list, name))
    def method(self: StepList, *args: Any, **kwargs: Any) -> Any:
        for each in (self, *args):
            if isinstance(each, StepList):
                each.unroll()
        return getattr(list, name)(self, *args, **kwargs)

    return method


for _name in (
    vars(list).keys() - vars(StepList).keys() - {"__new__", "__getattribute__", "__repr__"}
):
    if callable(getattr(list, _name)) and _name != "__class_getitem__":
        setattr(StepList, _name, _unrolling(_name))


def _element(run: Run, position: int) -> Any:
    return run.map(lambda block: block[position])


def _reversed(part: Any) -> Any:
    if not isinstance(part, Run):
        return part
    return Run(part.map(lambda block: block.flip(0)), part.place).watched(part)


def _kind(part: Any) -> Any:
    """Of an element, or of those of a run. As text, since comparing free sizes would guard them."""
    tree, first = (part.tree, 1) if isinstance(part, Run) else (part, 0)
    return pytree.tree_map_only(Tensor, lambda x: repr((x.shape[first:], x.dtype)), tree)


def parts_of(items: Any) -> list[Any]:
    return items.parts() if isinstance(items, StepList) else list(items)


def with_plain_lists(tree: Any) -> Any:
    """For code that knows no StepList."""
    if not any(isinstance(leaf, StepList) for leaf in pytree.tree_leaves(tree)):
        return tree
    return pytree.tree_map_only(StepList, lambda items: with_plain_lists(list(items)), tree)
