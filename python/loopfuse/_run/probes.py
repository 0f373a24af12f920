"""Finds the gradient at tensors inside a fused loop: it runs again, with a zero added to each."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from loopfuse._plan.recording import Call, Input, Recording, Ref, Role, map_nested
from loopfuse._run.members import Axes, Members, behind_steps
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
        inputs = [i._replace(next=self.name_of(i.next)) for i in step.inputs]
        inputs += [Input(probe, Role.SEQUENCE) for probe in self.probes.values()]
        outputs = [self.name_of(output) for output in step.outputs]
        self.step = CompiledStep(self._recording, inputs, outputs, step.place, step.relatives)

    def name_of(self, tensor: int) -> int:
        return self.renamed.get(tensor, tensor)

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


class Given(NamedTuple):
    """The gradient of a result of the loop."""

    tensor: int
    is_block: bool  # or else a final
    axes: Axes
    gradient: Tensor


class PastRun(NamedTuple):
    """A launch, as it was made. Its inputs are unwrapped from the `members`."""

    step: CompiledStep
    reach: Reach
    members: Members
    inputs: Sequence[Tensor]
    input_axes: Sequence[Axes]


def _without_history(tensor: Tensor) -> Tensor:
    """It keeps its tangent, from which the gradients get theirs."""
    primal, tangent = forward_ad.unpack_dual(tensor)
    return (
        tensor.detach()
        if tangent is None
        else forward_ad.make_dual(primal.detach(), tangent.detach())
    )


def _probes_for(run: PastRun, tensors: Sequence[int], axes: Axes) -> list[Tensor]:
    probes = []
    for tensor in tensors:
        info = run.step.recorded.tensors[tensor]
        shape = run.reach.steps, *run.members.unwrapped_shape(info.shape, axes)
        # Minus zero is the one number that changes no other, not even the sign of a zero.
        zero = torch.full((), -0.0, dtype=info.dtype, device=info.device)
        probes.append(zero.expand(shape).requires_grad_())
    return probes


def inner_gradients(
    run: PastRun, tensors: Sequence[int], axes: Axes, given: Sequence[Given]
) -> dict[int, list[Tensor | None]]:
    """The gradient at each of `tensors` for every step, or None where none reaches it.

    All those tensors have their members along `axes`.
    """
    steps = run.reach.steps
    known = _probed.setdefault(run.step, {})
    if (key := tuple(tensors)) not in known:
        known[key] = _ProbedStep(run.step, tensors)
    probed, reach = known[key], OnePassReach(steps)

    def results_of(*inputs: Tensor) -> tuple[Tensor, ...]:
        finals, blocks = probed.step.run([*inputs], reach)
        return tuple((blocks if g.is_block else finals)[probed.name_of(g.tensor)] for g in given)

    create_graph = torch.is_grad_enabled()
    inputs = [tensor if create_graph else _without_history(tensor) for tensor in run.inputs]
    zeros = _probes_for(run, tensors, axes)
    input_axes = [*run.input_axes, *[behind_steps(axes)] * len(zeros)]
    mapped = run.members.mapped(results_of, input_axes, [each.axes for each in given])
    with torch.enable_grad():
        results = mapped(*inputs, *zeros) if given else ()
    for each in (each for each in given if each.is_block):
        if (flags := run.reach.flags(each.tensor, each.gradient)) is not None:
            reach.note(probed.name_of(each.tensor), flags.cpu())
    pairs = [(r, g.gradient) for r, g in zip(results, given, strict=True) if r.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(zeros)
    if pairs:
        tracked, gradients = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            tracked, zeros, gradients, create_graph=create_graph, allow_unused=True
        )
    run.reach.guard_second_pass(found)
    totals: dict[int, list[Tensor | None]] = {}
    for tensor, block in zip(tensors, found, strict=True):
        flags = None if block is None else reach.flags(probed.probes[tensor], block)
        is_reached = [block is not None] * steps if flags is None else flags.tolist()
        parts = [None] * steps if block is None else block.unbind()
        totals[tensor] = [
            part if yes else None for part, yes in zip(parts, is_reached, strict=True)
        ]
    return totals
