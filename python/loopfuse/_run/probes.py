"""Finds the gradient at tensors inside a fused loop: it runs again, with a zero added to each."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.recording import Call, Input, Recording, Ref, Role, map_nested
from loopfuse._run.reach import OnePassReach, Reach
from loopfuse._run.step import CompiledStep


def _add(self: Tensor, other: Tensor, alpha: int) -> Tensor:
    return self + other


def _add_in_place(self: Tensor, other: Tensor, alpha: int) -> Tensor:
    return self.add_(other)


class _ProbedStep:
    def __init__(self, step: CompiledStep, tensors: Sequence[int]) -> None:
        old = step.recorded
        self._recording = Recording(list(old.tensors))
        self._line = step.place.line
        self.renamed: dict[int, int] = {}
        self.probes = {tensor: self._like(tensor) for tensor in tensors}
        made = {result: i for i, call in enumerate(old.calls) for result in call.results}
        edited = {old.root(c.target): i for i, c in enumerate(old.calls) if c.target is not None}
        # A hook that is registered after the loop sees the tensor's last version.
        complete = {t: max(made.get(t, -1), edited.get(old.root(t), -1)) for t in tensors}
        for position in range(-1, len(old.calls)):
            if position >= 0:
                self._copy(old.calls[position])
            for tensor in (t for t in tensors if complete[t] == position):
                self._probe(tensor, in_place=old.root(tensor) in edited)
        inputs = [i._replace(next=self.renamed.get(i.next, i.next)) for i in step.inputs]
        inputs += [Input(probe, Role.SEQUENCE) for probe in self.probes.values()]
        outputs = [self.renamed.get(output, output) for output in step.outputs]
        self.step = CompiledStep(self._recording, inputs, outputs, step.place, step.relatives)

    def _like(self, tensor: int) -> int:
        infos = self._recording.tensors
        infos.append(replace(infos[tensor], root=len(infos)))
        return len(infos) - 1

    def _copy(self, call: Call) -> None:
        def rename(value: Any) -> Any:
            is_renamed = isinstance(value, Ref) and value.index in self.renamed
            return Ref(self.renamed[value.index]) if is_renamed else value

        recording = self._recording
        call = replace(
            call, arguments={k: map_nested(rename, v) for k, v in call.arguments.items()}
        )
        recording.calls.append(call)
        for view in (result for result in call.results if recording.root(result) != result):
            root = recording.root(next(call.operands()))
            recording.tensors[view] = replace(recording.tensors[view], root=root)

    def _probe(self, tensor: int, in_place: bool) -> None:
        arguments = {"self": Ref(tensor), "other": Ref(self.probes[tensor]), "alpha": 1}
        if in_place:
            call = Call("aten::add_", arguments, [], _add_in_place, self._line, target=tensor)
        else:
            self.renamed[tensor] = self._like(tensor)
            call = Call("aten::add", arguments, [self.renamed[tensor]], _add, self._line)
        self._recording.calls.append(call)


_probed: "weakref.WeakKeyDictionary[CompiledStep, dict[Any, _ProbedStep]]" = (
    weakref.WeakKeyDictionary()
)


def inner_gradients(
    step: CompiledStep,
    inputs: Sequence[Tensor],
    reach_of_loop: Reach,
    tensors: Sequence[int],
    at_finals: dict[int, Tensor],
    at_blocks: dict[int, tuple[Tensor, Tensor | None]],
) -> dict[int, list[Tensor | None]]:
    """The gradient at each of `tensors` for every step, or None where none reaches it.

    `at_finals` and `at_blocks` are the gradients of the results; a block's comes with its flags.
    """
    steps = reach_of_loop.steps
    known = _probed.setdefault(step, {})
    if (key := tuple(tensors)) not in known:
        known[key] = _ProbedStep(step, tensors)
    probed, reach = known[key], OnePassReach(steps)
    create_graph = torch.is_grad_enabled()
    infos = [step.recorded.tensors[tensor] for tensor in tensors]
    # Minus zero is the one number that changes no other, not even the sign of a zero.
    zeros = [
        torch.full((), -0.0, dtype=info.dtype, device=info.device).expand(steps, *info.shape)
        for info in infos
    ]
    given = [
        *(t if create_graph else t.detach() for t in inputs),
        *map(Tensor.requires_grad_, zeros),
    ]
    with torch.enable_grad():
        finals, blocks = probed.step.run(given, reach)
    pairs = [(finals[probed.renamed.get(t, t)], gradient) for t, gradient in at_finals.items()]
    for tensor, (gradient, flags) in at_blocks.items():
        pairs.append((blocks[probed.renamed.get(tensor, tensor)], gradient))
        if flags is not None:
            reach.note(probed.renamed.get(tensor, tensor), flags.cpu())
    results = [result for result, _ in pairs if result.requires_grad]
    gradients = [gradient for result, gradient in pairs if result.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(zeros)
    if results:
        found = torch.autograd.grad(
            results, zeros, gradients, create_graph=create_graph, allow_unused=True
        )
    reach_of_loop.guard_second_pass(found)
    totals: dict[int, list[Tensor | None]] = {}
    for tensor, block in zip(tensors, found, strict=True):
        flags = None if block is None else reach.flags(probed.probes[tensor], block)
        is_reached = [block is not None] * steps if flags is None else flags.tolist()
        parts = [None] * steps if block is None else block.unbind()
        totals[tensor] = [
            part if yes else None for part, yes in zip(parts, is_reached, strict=True)
        ]
    return totals
