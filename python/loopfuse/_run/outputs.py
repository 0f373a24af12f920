"""Turns a launch's results into the tensor objects that eager would have left behind.

A kernel returns a final value per carry and a block of all steps per output, none of which share
memory. In eager, one tensor may be in two lists and a variable, or be a view of another. So each
object is known by the tensor of the step that made it, and by that step, and is made only once.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.gradient_flow import Tensors
from loopfuse._plan.links import Links
from loopfuse._plan.recording import replay
from loopfuse._plan.transforms import is_tracked, is_transformed
from loopfuse._run.corners import cut_corners
from loopfuse._run.edits import EditMark
from loopfuse._run.inputs import Originals
from loopfuse._run.placement import rows_at
from loopfuse._run.reach import Reach, watch_parts, watch_steps
from loopfuse._run.state_gradients import StateGradients

Key = tuple[int, int]  # a tensor of the recording, and a step


def _own_rows(values: Tensor) -> Sequence[Tensor]:
    if is_transformed():  # PyTorch 2.10 cannot map `unbind_copy`
        return [row.clone() for row in values.unbind()]
    rows: Sequence[Tensor] = torch.ops.aten.unbind_copy.int(values)
    return rows


class Outputs:
    def __init__(
        self,
        links: Links,
        finals: dict[int, Tensor],
        blocks: dict[int, Tensor],
        originals: dict[int, Originals],
        taken: dict[int, Sequence[Any]],
        tracked: Sequence[Tensors],
        reach: Reach,
        gradients: StateGradients,
    ) -> None:
        """`taken` has each branch's condition at every step. `tracked` is from `GradientFlow`."""
        self.links, self.finals, self.blocks = links, dict(finals), blocks
        self._originals, self._taken, self._tracked = originals, taken, tracked
        self._reach, self._gradients = reach, gradients
        self._grad_enabled = torch.is_grad_enabled()
        self._keys: dict[Key, Key] = {}  # what `_resolve` has found
        self._objects: dict[Key, Tensor] = {}  # by the key at which each was made
        self._unwatched: dict[Key, Tensor] = {}  # finals whose gradients autograd sees whole so far
        self._corners: dict[int, list[Tensor]] = {}
        self._split: set[int] = set()  # roots of which the user has the elements
        self._joined: set[int] = set()  # tensors of which the user has a stack
        for tensor in links.finals:
            self.finals[tensor] = self._final(tensor, reach.steps - 1)

    def _resolve(self, tensor: int, step: int) -> Key:
        """Where the object was made that `tensor` is at that step."""
        links, start = self.links, (tensor, step)
        while (tensor, step) not in self._keys:
            if tensor in links.nexts and step > 0:
                tensor, step = links.nexts[tensor], step - 1
            elif tensor in links.branches:
                _, yes, no = links.branches[tensor]
                tensor = yes if self._taken[tensor][step] else no
            else:
                break
        key = self._keys[start] = self._keys.get((tensor, step), (tensor, step))
        return key

    def _chain(self, key: Key) -> list[Key]:
        """The key, then what it is a view of, and so on up to an object that exists or a root."""
        chain = [key]
        while chain[-1] not in self._objects and chain[-1][0] in self.links.views:
            tensor, step = chain[-1]
            chain.append(self._resolve(self.links.views[tensor][1], step))
        return chain

    def _keep(self, key: Key, value: Tensor, is_view: bool = False) -> Tensor:
        self._objects[key] = value
        if is_tracked(value) and (key[0] in self.links.hidden_uses or key[0] in self._joined):
            self._gradients.watch(value, *key, is_view=is_view)
        return value

    def _shared_object(self, key: Key) -> Tensor | None:
        """The object, if it is or views one that the user has or may get by another way."""
        *views, root = self._chain(key)
        if root not in self._objects:
            tensor, step = root
            if (originals := self._originals.get(tensor)) is not None:
                self._objects[root] = original = originals.at(step)
                if originals.are_views:
                    self._keep(root, original, is_view=True)
            elif views and tensor in self.blocks:
                self._cut(tensor, {step: root})
            else:
                return None
        value = self._objects[root]
        for view in reversed(views):
            call, parent = self.links.views[view[0]]
            try:
                value = self._keep(view, replay([call], {parent: value})[view[0]], is_view=True)
            except RuntimeError:  # under these strides, eager would have made a copy
                return None
        return value

    def _final(self, tensor: int, last: int) -> Tensor:
        key = self._resolve(tensor, last)
        if (shared := self._shared_object(key)) is not None:
            return shared
        if key[1] != last:
            return self._keep(key, self.finals[tensor])
        value = self._objects[key] = self.finals[tensor]
        if is_tracked(value) and key[0] in self.links.hidden_uses_at_end:
            self._gradients.watch(value, *key)
        elif is_tracked(value):
            self._unwatched[key] = value
        return value

    def _cut(self, tensor: int, keys: dict[int, Key]) -> None:
        """Make objects of some steps of a block."""
        steps, values = list(keys), self.blocks[tensor]
        if 2 * len(steps) < len(values):
            values = rows_at(values, steps)
        else:
            steps = list(range(len(values)))
        elements = watch_steps(self._reach, tensor, _own_rows(values), steps)
        untracked = self._untracked(tensor, keys) if values.requires_grad else ()
        for step, element in zip(steps, elements, strict=True):
            if step in keys:
                self._keep(keys[step], element.detach() if step in untracked else element)

    def _untracked(self, tensor: int, steps: Iterable[int]) -> set[int]:
        """Those of the steps at which eager's tensor requires no gradient."""
        tracked, last = self._tracked, len(self._tracked) - 1
        if all(tensor in each for each in tracked):
            return set()
        return {step for step in steps if tensor not in tracked[min(step, last)]}

    def elements(self, tensor: int, steps: Sequence[int]) -> list[Tensor]:
        self._split |= self.links.roots[tensor]
        with torch.set_grad_enabled(self._grad_enabled):
            if self.links.is_linked(tensor):
                keys = [self._resolve(tensor, step) for step in steps]
                self._cut_roots(keys)
                is_own = [self._shared_object(key) is None for key in keys]
            else:
                keys = [(tensor, step) for step in steps]
                is_own = [key not in self._objects for key in keys]
            first_steps = {
                key: step for key, step, own in zip(keys, steps, is_own, strict=True) if own
            }
            if first_steps:
                self._cut(tensor, {step: key for key, step in first_steps.items()})
        return [self._objects[key] for key in keys]

    def corners(self, tensor: int, whole: int, shapes: list[tuple[int, ...]]) -> list[Tensor]:
        """For each step, a tensor whose shape changes. `whole` has it in its leading corner."""
        if tensor not in self._corners:
            corners = cut_corners(self.blocks[whole], shapes)
            self._corners[tensor] = list(watch_steps(self._reach, whole, corners))
            for step, corner in enumerate(corners):
                if corner.requires_grad and tensor in self.links.hidden_uses:
                    self._gradients.watch(corner, tensor, step)
        return self._corners[tensor]

    def _cut_roots(self, keys: list[Key]) -> None:
        """All at once, those that `_shared_object` would cut one by one."""
        missing: dict[int, dict[int, Key]] = {}
        for key in keys:
            if key[0] in self.links.views and key not in self._objects:
                tensor, step = root = self._resolve(self._base_of(key[0]), key[1])
                if (
                    root not in self._objects
                    and tensor in self.blocks
                    and not self.links.is_linked(tensor)
                ):
                    missing.setdefault(tensor, {})[step] = root
        for tensor, roots in missing.items():
            self._cut(tensor, roots)

    def _base_of(self, tensor: int) -> int:
        while tensor in self.links.views:
            tensor = self.links.views[tensor][1]
        return tensor

    def part(self, tensor: int, steps: list[int]) -> Tensor:
        """Some steps of a block, as one tensor."""
        values = rows_at(self.blocks[tensor], steps)
        if values.requires_grad and self._untracked(tensor, steps).issuperset(steps):
            return values.detach()
        watch_parts(self._reach, tensor, [(values, steps)])
        return values

    def block(
        self, tensor: int, steps: list[int] | None, prefer_layout: Callable[[int], None], uses: int
    ) -> "Block":
        roots = self.links.roots[tensor]
        kin = [other for other, theirs in self.links.roots.items() if not roots.isdisjoint(theirs)]
        held = [self.finals[other] for other in kin if other in self.links.finals]
        held += [t for root in roots & self._originals.keys() for t in self._originals[root].held]
        is_own = uses == 1 and all(other == tensor or other not in self.blocks for other in kin)
        values = self.blocks[tensor] if steps is None else self.part(tensor, steps)
        steps_held = range(self._reach.steps) if steps is None else steps
        return Block(
            values, prefer_layout, is_own, self, tensor, steps_held, [*map(EditMark, held)]
        )

    def needs_elements(self, tensor: int) -> bool:
        """Whether the user has its elements, or a hook on one, which a block would bypass."""
        has_hooks = any(final._backward_hooks for final in self._unwatched.values())
        return has_hooks or not self._split.isdisjoint(self.links.roots[tensor])

    def note_joined(self, tensor: int) -> None:
        self._joined |= self.links.aliases_of(tensor, through_views=True)
        for key in [key for key in self._unwatched if key[0] in self._joined]:
            self._gradients.watch(self._unwatched.pop(key), *key)


@dataclass
class Block:
    """What a loop produced for consecutive elements of a list, with time as the first axis."""

    values: Tensor
    prefer_layout: Callable[[int], None]  # asks the next launch to put time at this axis
    is_own: bool  # whether nothing else will use `values`
    _outputs: Outputs
    _tensor: int
    _steps: Sequence[int]
    _marks: list[EditMark]  # of what the user holds, and the elements would share memory with

    def is_current(self) -> bool:
        """Whether `values` surely agrees with the elements, which the user could edit."""
        is_edited = any(mark.was_edited() for mark in self._marks)
        return not is_edited and not self._outputs.needs_elements(self._tensor)

    def note_joined(self) -> None:
        self._outputs.note_joined(self._tensor)

    def elements(self) -> list[Tensor]:
        return self._outputs.elements(self._tensor, self._steps)
