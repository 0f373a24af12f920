"""Which tensors of a loop require a gradient in eager, step by step.

A kernel's result requires one if it does at any step. Where this cannot tell, it says yes.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loopfuse._plan.recording import BRANCH, Call, Recording
from loopfuse._plan.scalars import Evaluation, Scalar

Tensors = frozenset[int]


def passes_gradient(call: Call, recording: Recording) -> bool:
    name = call.name.removeprefix("aten::")
    ignores_values = name == "detach" or name.endswith("_like") or name.startswith("new_")
    changed = call.results if call.target is None else [call.target]
    dtypes = (recording.tensors[tensor].dtype for tensor in changed)
    is_inexact = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return call.grad_enabled and is_inexact and not ignores_values


def tracked_in(recording: Recording, inputs: Iterable[int], flags: Mapping[int, Any]) -> Tensors:
    """After one step in which `inputs` require gradients. `flags` has branches' conditions."""
    tracked = set(inputs)
    unmade = {result for call in recording.calls for result in call.results}
    for call in recording.calls:
        unmade.difference_update(call.results)
        operands = list(call.operands())
        if call.name == BRANCH and operands[0] in flags:
            operands = [operands[1 if flags[operands[0]] else 2]]
        if tracked.isdisjoint(operands) or not passes_gradient(call, recording):
            continue
        tracked.update(call.results)
        if call.target is not None:
            root = recording.root(call.target)
            sharing = {tensor for tensor, info in enumerate(recording.tensors) if info.root == root}
            tracked |= sharing - unmade
    return frozenset(tracked)


class GradientFlow:
    def __init__(
        self, recording: Recording, nexts: Mapping[int, int], conditions: Mapping[int, Scalar]
    ) -> None:
        """`conditions` are those of the alternating branches, by the tensors that hold them."""
        self._recording, self._nexts, self._conditions = recording, nexts, conditions
        self._known: dict[tuple[Tensors, tuple[bool, ...]], tuple[Tensors, Tensors]] = {}

    def _step(self, inputs: Tensors, taken: tuple[bool, ...]) -> tuple[Tensors, Tensors]:
        """The step's tracked tensors, and the next step's tracked inputs."""
        if (inputs, taken) not in self._known:
            flags = dict(zip(self._conditions, taken, strict=True))
            tracked = tracked_in(self._recording, inputs, flags)
            carried = (old for old, new in self._nexts.items() if new in tracked)
            self._known[inputs, taken] = tracked, inputs.difference(self._nexts).union(carried)
        return self._known[inputs, taken]

    def by_step(self, inputs: Tensors, scalars: Evaluation) -> Sequence[Tensors]:
        """The tracked tensors of each step. The last entry holds for all steps after it."""
        columns = [map(bool, scalars.per_step(each)) for each in self._conditions.values()]
        rows = zip(*columns, strict=True) if columns else itertools.repeat((), scalars.steps)
        steps = []
        for taken in rows:
            tracked, following = self._step(inputs, taken)
            steps.append(tracked)
            if not columns and following == inputs:
                break
            inputs = following
        return steps
