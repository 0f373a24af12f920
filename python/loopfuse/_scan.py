"""`loopfuse.scan`: a loop written as a function, fused by the same recorder as any other."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.record import Offer
from loopfuse._driver.entry import is_disabled, is_strict_export, run_compiled
from loopfuse._driver.exported import ExportDriver, may_become_scan
from loopfuse._driver.loops import OFFER, ForDriver
from loopfuse._driver.resolve import resolve
from loopfuse._errors import Line, Place
from loopfuse._export.step_list import StepList
from loopfuse._plan.site import Site, Variables
from loopfuse._plan.streams import Column, Zip
from loopfuse._plan.symbolic import is_exporting, span
from loopfuse._run.effects import LoopFrame
from loopfuse._run.outputs import Block
from loopfuse._run.pending import Pending, join
from loopfuse._session import Options

_Carry = TypeVar("_Carry")


def _record_step(call: Callable[..., Any], variables: Variables, x: Any) -> None:
    carry, y = call(tuple, call(variables.load("step"), variables.load("carry"), x))
    variables.store("carry", carry)
    variables.store("y", y)
    call(list.append, variables.load("ys"), y)


@functools.lru_cache(maxsize=1024)
def _site(place: Place) -> Site:
    live = frozenset({"step", "carry", "ys"})
    return Site(place, _record_step, live | {"y"}, live)


@dataclass(frozen=True)
class _Unflatten:
    """Puts one step's leaves in the shape of `xs`."""

    structure: Any
    present: tuple[bool, ...]  # False for each leaf that is None

    def __call__(self, values: Sequence[Any]) -> Any:
        leaves = iter(values[1:])  # the first column only counts the steps
        return self.structure.unflatten([next(leaves) if here else None for here in self.present])


def _length(leaves: list[Any], length: int | None) -> int:
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise TypeError(
                f"xs must be a tree of tensors or None, but holds a {type(leaf).__name__}"
            )
        if leaf.dim() == 0:
            raise ValueError("every tensor of xs needs a leading axis to scan over, but one is 0-d")
    lengths = [leaf.size(0) for leaf in leaves] + ([length] if length is not None else [])
    if not lengths:
        raise ValueError("scan needs `length` when xs holds no tensor")
    if lengths[0] < 0 or any(other != lengths[0] for other in lengths):
        counts = sorted(set(map(int, lengths)))
        raise ValueError(f"the leading axes of xs and `length` must be one count, not {counts}")
    return lengths[0]


def _step_in_pytorch(step: Any, carry: Any, x: Any) -> tuple[Any, Any]:
    result = (step if is_disabled() else resolve(step))(carry, x)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"step must return a pair (carry, y), not a {type(result).__name__}")
    if carry is not None and len(pytree.tree_leaves(result[0])) != len(pytree.tree_leaves(carry)):
        raise TypeError("step must return a carry with the structure of the one that it is given")
    return result[0], result[1]


def _stack(parts: list[Any]) -> Any:
    """Stack trees of tensors, of which some are already blocks of several steps."""

    def stack_leaf(*leaves: Any) -> Any:
        if all(leaf is None for leaf in leaves):
            return None
        has_blocks = any(isinstance(leaf, Block) for leaf in leaves)
        if (
            has_blocks
            and (joined := join(list(leaves), 0, stacks=True, may_share=True)) is not None
        ):
            return joined
        elements = [leaf.elements() if isinstance(leaf, Block) else [leaf] for leaf in leaves]
        return torch.stack([torch.as_tensor(item) for part in elements for item in part])

    return pytree.tree_map(stack_leaf, *parts)


def _scan(site: Site, step: Any, init: Any, xs: Any, reverse: bool, length: int | None) -> Any:
    leaves, structure = pytree.tree_flatten(xs)
    tensors = [leaf for leaf in leaves if leaf is not None]
    steps = _length(tensors, length)
    unflatten = _Unflatten(structure, tuple(leaf is not None for leaf in leaves))
    if steps == 0:
        _, y = _step_in_pytorch(
            step, init, unflatten([0, *(t.new_zeros(t.shape[1:]) for t in tensors)])
        )
        return init, pytree.tree_map_only(Tensor, lambda t: t.new_empty((0, *t.shape)), y)
    order = span(steps)[::-1] if reverse else span(steps)
    stream = Zip([Column(None, order), *(Column(tensor, order) for tensor in tensors)], unflatten)
    is_scan = is_exporting() and may_become_scan(stream)
    driver, pending = (
        (ExportDriver if is_scan else ForDriver)(site, stream),
        Pending(takes_trees=True),
    )
    variables: dict[str, Any] = {"step": step, "carry": init, "ys": []}
    for x in stream.rest(0) if is_disabled() else driver:
        if x is OFFER:
            offer = Offer(site, variables, {}, {}, stream, driver.position, driver.remaining())
            if isinstance(driver, ExportDriver):
                variables.update(driver.take(offer))
            else:
                frame = LoopFrame(variables, pending, {id(variables["ys"])})
                variables.update(driver.consider(offer, frame))
        else:
            variables["carry"], y = _step_in_pytorch(step, variables["carry"], x)
            variables["ys"].append(y)
    ys = variables["ys"]
    ys = ys.join(0, stacks=True) if isinstance(ys, StepList) else _stack(pending.parts(ys))
    if reverse:
        ys = pytree.tree_map_only(Tensor, lambda y: y.flip(0), ys)
    return variables["carry"], ys


def _written_out(step: Any, carry: Any, xs: Any, reverse: bool, length: int | None) -> Any:
    """In a form that Dynamo can follow."""
    steps, ys = _length([leaf for leaf in pytree.tree_leaves(xs) if leaf is not None], length), []
    for t in range(steps)[:: -1 if reverse else 1]:
        carry, y = step(carry, pytree.tree_map_only(Tensor, operator.itemgetter(t), xs))
        ys.append(y)
    return carry, _stack(ys[::-1] if reverse else ys)


def scan(
    step: Callable[[_Carry, Any], tuple[_Carry, Any]],
    init: _Carry,
    xs: Any = None,
    reverse: bool = False,
    length: int | None = None,
    strict: bool = False,
    memory: str = "auto",
) -> tuple[_Carry, Any]:
    """Run `carry, y = step(carry, x)` over the leading axis of `xs`, fused, as jax.lax.scan does.

    Args:
        step: Gives the next carry and this step's output. Gradients reach the tensors and modules
            that it uses. If it has no source text, it must be free of side effects.
        init: The first carry: a tree of tensors, or None.
        xs: A tree of tensors with equal leading axes, or None.
        reverse: Go from the last element to the first. Outputs keep the order of `xs`.
        length: The number of steps. Needed only if `xs` holds no tensor.
        strict: Raise CaptureError instead of falling back to PyTorch.
        memory: "auto", or "low" to store O(√T) states and recompute the rest in backward.

    Returns:
        The last carry, and the outputs stacked along a new leading axis.

    Raises:
        TypeError: `xs` holds something other than tensors, or `step` returns no pair.
        ValueError: The lengths are missing or disagree.
    """
    if is_strict_export():
        return _written_out(step, init, xs, reverse, length)
    caller = sys._getframe(1)
    site = _site(Place(Line(caller.f_code.co_filename, caller.f_lineno), caller.f_code.co_name))
    result: tuple[_Carry, Any] = run_compiled(
        Options(strict, memory), _scan, site, step, init, xs, reverse, length
    )
    return result
