"""What the steps of an exported loop do to variables, lists and the user's tensors."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture.planning.templates import results_in
from loopfuse._errors import Place, Refusal
from loopfuse._export.call import running
from loopfuse._export.counters import NoFormula, fixed_value
from loopfuse._export.holders import Holders
from loopfuse._export.inputs import Inputs
from loopfuse._export.loop import Loop
from loopfuse._export.step_list import Run, StepList
from loopfuse._export.tracer import memory_of
from loopfuse._plan.effects import (
    Append,
    Assign,
    Built,
    Computed,
    Effect,
    Fixed,
    Grown,
    Outside,
    Overwrite,
    Result,
    Store,
    Template,
)
from loopfuse._plan.plan import Plan
from loopfuse._plan.scalars import sources_of
from loopfuse._plan.stretch import Stretch
from loopfuse._plan.symbolic import example_of, is_free

_NOT_TENSORS = Refusal(
    "the step stores something other than tensors of one shape, or does so by its index",
    "append tensors, or tuples or dicts of them, to a list",
)


def kept_by(plan: Plan) -> Iterator[int]:
    """The tensors of which the effects need the last value."""
    for effect in plan.effects:
        if isinstance(effect, Assign):
            yield from results_in(effect.value)
        elif isinstance(effect, Overwrite):
            yield effect.tensor


class Effects:
    def __init__(self, inputs: Inputs, example: Stretch, holders: Holders, place: Place) -> None:
        """`example` has the steps of the example's length."""
        self._place, self._inputs, self._example, self._holders = place, inputs, example, holders
        self._plan, self._values = inputs.plan, inputs.values
        self._loop = Loop(inputs, list(kept_by(inputs.plan)))

    def watch_copies(self) -> None:
        """Those results that would share memory with another, or with a tensor of the user's."""
        plan, loop = self._plan, self._loop
        appends = [effect for effect in plan.effects if isinstance(effect, Append)]
        listed = {i for each in appends for value, _ in each.values for i in results_in(value)}
        results = [(tensor, loop.blocks[tensor]) for tensor in listed]
        results += [(tensor, loop.final(tensor)) for tensor in kept_by(plan)]
        sharing: dict[int, list[Tensor]] = collections.defaultdict(list)
        for index, tensor in results:
            for root in plan.links.roots.get(index, ()):
                source = plan.links.sources.get(root)
                # What a state starts from is in a list, but is long gone by the last step.
                is_gone = root in plan.links.nexts and index not in listed
                users = [] if source is None or is_gone else self._inputs.held_by_user(source)
                sharing[root] += [tensor, *users]
        for tensors in sharing.values():
            if len({memory_of(tensor) for tensor in tensors}) > 1:
                running.call.watch(tensors, self._place)

    def prepare(self, effect: Effect) -> Callable[[], object]:
        """Compute the effect without applying it, so that a refusal leaves no trace."""
        match effect:
            case Assign(holder, key, value):
                place = self._values[holder], key
                return functools.partial(self._holders.assign, *place, self._last(value))
            case Overwrite(read, tensor, is_tracked):
                target, final = self._values[read], self._loop.final(tensor)
                if is_tracked:
                    return functools.partial(target.copy_, final)
                return torch.no_grad()(lambda: target.copy_(final))
            case Store(value=Result(tensor)) if effect.base.tensor is not None:
                return self._store(effect, self._loop.blocks[tensor])
            case Append(longest=None):
                return self._append(effect)
        raise _NOT_TENSORS.copy()

    def _last(self, template: Template) -> Any:
        match template:
            case Result(tensor):
                return self._loop.final(tensor)
            case Built(build, parts):
                return build([self._last(part) for part in parts])
            case Grown(read, piece, dim):
                pieces = self._loop.blocks[piece].movedim(0, dim).flatten(dim, dim + 1)
                return torch.cat([self._values[read], pieces], dim)
            case Computed(scalar):
                return self._last_number(scalar) if scalar.varies else fixed_value(scalar)
            case Fixed(value):
                return value
            case Outside(read):
                return self._values[read]
        raise _NOT_TENSORS.copy()

    def _last_number(self, scalar: Any) -> Any:
        counters = self._inputs.counters
        try:
            return counters.at(scalar, counters.steps - 1)
        except NoFormula:
            has_symbols = any(source.function is example_of for source in sources_of(scalar))
        if has_symbols or is_free(counters.steps):
            return self._inputs.columns.of(scalar)[-1].item()
        return self._example.scalars.last(scalar)

    def _store(self, store: Store, block: Tensor) -> Callable[[], object]:
        inputs = self._inputs
        target = inputs.base(store.base).movedim(store.base.dim, 0)
        size = target.size(0)
        if inputs.covers(size, store.position, store.mask):
            return functools.partial(target.copy_, block)
        # Steps may skip positions, or write one twice. Each position takes its last writer.
        positions = inputs.positions(size, store.position, store.mask)
        steps = inputs.columns.numbering
        if store.mask is not None:
            steps = torch.where(inputs.columns.of(store.mask).bool(), steps, -1)
        writers = steps.new_full([size], -1).scatter_reduce(0, positions, steps, "amax")
        writers = writers.to(target.device)
        is_written = (writers >= 0).reshape(size, *[1] * (target.dim() - 1))
        written = block.index_select(0, writers.clamp(min=0))
        return lambda: target.copy_(torch.where(is_written, written, target))

    def _blocks(self, template: Template) -> Any:
        match template:
            case Result(tensor):
                return self._loop.blocks[tensor]
            case Built(build, parts):
                return build([self._blocks(part) for part in parts])
            case Fixed(None):
                return None
        raise _NOT_TENSORS.copy()

    def _added(self, append: Append) -> Any:
        """The tree of all new elements, in the order in which the steps make them."""
        trees = [self._blocks(template) for template, _ in append.values]
        if len({pytree.tree_structure(tree) for tree in trees}) != 1:
            raise _NOT_TENSORS.copy()
        leaves = [leaf for leaf in pytree.tree_leaves(trees) if leaf is not None]
        if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
            raise _NOT_TENSORS.copy()

        def in_turn(*blocks: Any) -> Any:
            if len({None if x is None else repr((x.shape, x.dtype)) for x in blocks}) > 1:
                raise _NOT_TENSORS.copy()
            is_single = len(blocks) == 1 or blocks[0] is None
            return blocks[0] if is_single else torch.stack(blocks, 1).flatten(0, 1)

        tree, masks = pytree.tree_map(in_turn, *trees), [mask for _, mask in append.values]
        if any(mask is not None for mask in masks):
            flags = [self._inputs.columns.of(True if m is None else m).bool() for m in masks]
            taken = in_turn(*flags).nonzero()[:, 0]
            tree = pytree.tree_map_only(
                Tensor, lambda x: x.index_select(0, taken.to(x.device)), tree
            )
        return pytree.tree_map_only(Tensor, lambda x: x.flip(0), tree) if append.in_front else tree

    def _append(self, append: Append) -> Callable[[], object]:
        run, ((_, mask), *others) = Run(self._added(append), self._place), append.values
        if append.in_front or mask is not None or others:
            run.watched(*(self._blocks(template) for template, _ in append.values))
        earlier = self._holders.earlier_parts(append.read)
        parts = [run, *earlier] if append.in_front else [*earlier, run]
        if append.copied_to:
            variables = self._holders.variables
            return functools.partial(
                self._holders.assign, variables, append.copied_to, StepList(parts)
            )
        return self._holders.replacement(append.read, parts)
