"""Calls that the core does not know, run in PyTorch for all steps at once."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.recording import BRANCH, Call, operands_of, replay, results_of
from loopfuse._plan.transforms import is_batched, is_tracked, is_transformed
from loopfuse._quiet import quietly
from loopfuse._run.reach import Reach, stack_steps, watch_steps


def _counts_rows(call: Call) -> bool:
    """Whether its gradient would take the other steps for rows of its own."""
    return bool(call.arguments.get("scale_grad_by_freq") or call.arguments.get("sparse"))


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """vmap warns of each op that it takes step by step, and for `torch.ops` straight on stderr."""
    enable = vars(torch._C._functorch)["_set_vmap_fallback_warning_enabled"]
    enable(False)
    try:
        with quietly():
            yield
    finally:
        enable(True)


def run_moved(
    calls: list[Call], values: dict[int, Tensor], stacked: set[int], wanted: set[int], reach: Reach
) -> dict[int, Tensor]:
    """The `wanted` results, with a time axis. Of the `values`, those in `stacked` have one."""
    sources = sorted(operands_of(calls) - results_of(calls))
    made = sorted(results_of(calls) & wanted)
    tensors = [values[source] for source in sources]
    group = _Group(calls, sources, [source in stacked for source in sources], made, reach)
    tracks = torch.is_grad_enabled() and any(map(is_tracked, tensors))
    if not tracks:
        return dict(zip(made, group.run(tensors), strict=True))
    if is_transformed():  # which `_Entry` does not support
        return dict(zip(made, group.run_step_by_step(tensors), strict=True))
    results = [result.view_as(result) for result in group.run(_Entry.apply(group, *tensors))]
    for tensor, result in zip(made, results, strict=True):
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(functools.partial(group.gradients.__setitem__, tensor))
    return dict(zip(made, results, strict=True))


class _Group:
    def __init__(
        self,
        calls: list[Call],
        sources: list[int],
        per_step: list[bool],
        made: list[int],
        reach: Reach,
    ) -> None:
        self._calls, self._sources, self._per_step = calls, sources, per_step
        self._made, self._reach = made, reach
        self.gradients: dict[int, Sequence[Tensor | None]] = {}  # of the results, in this backward

    def _one_step(self, *tensors: Tensor) -> list[Tensor]:
        values = replay(self._calls, dict(zip(self._sources, tensors, strict=True)))
        return [values[tensor] for tensor in self._made]

    def _columns(self, tensors: Sequence[Tensor]) -> list[Sequence[Tensor]]:
        reach, sources = self._reach, zip(self._sources, tensors, self._per_step, strict=True)
        return [
            watch_steps(reach, source, tensor.unbind()) if per_step else [tensor] * reach.steps
            for source, tensor, per_step in sources
        ]

    def run_step_by_step(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Backward then visits only the steps that it reaches, as eager's does."""
        history = map(self._one_step, *self._columns(tensors))
        columns = zip(self._made, zip(*history, strict=True), strict=True)
        return [stack_steps(self._reach, tensor, column) for tensor, column in columns]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if any(map(_counts_rows, self._calls)):
            return self.run_step_by_step(tensors)
        axes = tuple(0 if per_step else None for per_step in self._per_step)
        with _without_warnings():
            return torch.vmap(self._one_step, axes, randomness="different")(*tensors)

    def mend(self, ctx: Any, found: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """The gradients of the sources, without any NaN from steps that were not reached."""
        given = {tensor: g for tensor, (g,) in self.gradients.items() if g is not None}
        self.gradients.clear()
        flags = {tensor: self._reach.flags(tensor, gradient) for tensor, gradient in given.items()}
        partial = [each for each in flags.values() if each is not None]
        if not partial and all(call.name != BRANCH for call in self._calls):
            return found
        if all(
            g is None or g.is_sparse or (not is_batched(g) and g.isfinite().all()) for g in found
        ):
            is_everywhere = len(partial) < len(flags)
            for source in [] if is_everywhere or not partial else self._sources:
                self._reach.note(source, torch.stack(partial).any(0).cpu())
            return found
        return self._step_by_step(ctx.saved_tensors, given, flags)

    def _step_by_step(
        self, tensors: Sequence[Tensor], given: dict[int, Tensor], flags: dict[int, Tensor | None]
    ) -> list[Tensor | None]:
        results, gradients, reached, create_graph = [], [], [], torch.is_grad_enabled()
        with torch.enable_grad():
            leaves = [tensor.view_as(tensor) for tensor in tensors]
            columns = self._columns(leaves)
            for step, made in enumerate(map(self._one_step, *columns)):
                for tensor, result in zip(self._made, made, strict=True):
                    is_reached = tensor in given and ((f := flags[tensor]) is None or f[step])
                    if is_reached and result.requires_grad:
                        results.append(result)
                        reached.append(step)
                        gradients.append(given[tensor][step])
        for source in self._sources:
            self._reach.note_steps(source, reached)
        if not results:
            return [None] * len(leaves)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = iter(
            torch.autograd.grad(
                results, wanted, gradients, create_graph=create_graph, allow_unused=True
            )
        )
        return [next(found) if leaf.requires_grad else None for leaf in leaves]


class _Entry(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: _Group, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.group = group
        ctx.save_for_backward(*(t.clone() if t.is_inference() else t for t in tensors))
        results = tuple(tensor.detach() for tensor in tensors)
        pairs = zip(results, tensors, strict=True)
        ctx.mark_non_differentiable(*(result for result, t in pairs if not t.requires_grad))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.group.mend(ctx, gradients)
