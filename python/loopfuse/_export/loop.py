"""Puts a recorded step into the exported graph, as the body of one scan."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Refusal
from loopfuse._export import tracer
from loopfuse._export.calls import Replay, free_sizes_in
from loopfuse._export.inputs import Inputs
from loopfuse._plan import sources
from loopfuse._plan.draws import Draw
from loopfuse._plan.recording import Role, operands_of

_NOT_A_PLAIN_DRAW = Refusal(
    "the step draws random numbers by a generator of its own, or in a way that depends on tensors",
    "draw them before the loop",
)


def _noise(draw: Draw, steps: Any) -> Tensor:
    """For all steps. They have eager's distribution, but not its order."""
    if draw.generator is not None or draw.shape is not None or draw.method == "randperm":
        raise _NOT_A_PLAIN_DRAW.copy()
    like = draw.sample
    return draw.fill(torch.zeros(steps, *like.shape, dtype=like.dtype, device=like.device))


class Loop:
    """Has the last value of each of `kept`, and the values at all steps of the plan's outputs."""

    def __init__(self, inputs: Inputs, kept: Iterable[int]) -> None:
        plan, steps = inputs.plan, inputs.counters.steps
        if plan.first_turn is not None:
            raise _NOT_A_PLAIN_DRAW.copy()
        self._plan, self._recording = plan, plan.recording
        self._known: dict[int, Tensor] = {}  # what is the same at every step
        self._sequences: dict[int, Tensor] = {}
        self._firsts: dict[int, Tensor] = {}
        self._nexts: dict[int, int] = {}
        self._rooms: dict[int, Any] = {}  # the size of each history, by its witness
        groups = {
            Role.INVARIANT: self._known,
            Role.SEQUENCE: self._sequences,
            Role.CARRY: self._firsts,
        }
        for item, source in plan.inputs:
            is_noise = isinstance(source, sources.Noise)
            tensor = _noise(plan.draws[item.tensor], steps) if is_noise else inputs.of(source)
            groups[item.role][item.tensor] = tensor
            if item.role == Role.CARRY:
                self._nexts[item.tensor] = item.next
            if isinstance(source, sources.Largest):
                witnesses = (e.witness for e in plan.recording.extents() if e.tensor == item.tensor)
                self._rooms |= dict.fromkeys(witnesses, inputs.size(source))
        # Views are made again after the scan, so that they share memory as they do in eager.
        self._views = {v: call for v, (call, _) in plan.links.views.items() if not call.extents}
        self._finals: dict[int, Tensor] = {}
        roots = {self._viewed(tensor) for tensor in kept}
        self.blocks = self._scan(roots, inputs.columns.numbering)
        for check in plan.checks:
            holds = (self.blocks[check.tensor] == check.expected).reshape(steps, -1).all(1)
            if check.mask is not None:
                holds = holds | ~inputs.columns.of(check.mask).bool().to(holds.device)
            message = f"an operand is invalid at line {check.line.number}"
            torch._assert_async(holds.all(), message)

    def _viewed(self, tensor: int) -> int:
        while tensor in self._views:
            tensor = next(self._views[tensor].operands())
        return tensor

    def _scan(self, kept: set[int], numbering: Tensor) -> dict[int, Tensor]:
        recording, outputs = self._recording, list(self._plan.uses)
        edited = recording.edited_roots()
        changing = recording.dependents([*self._sequences, *self._firsts, *edited])
        calls = recording.calls_needed_for([*self._nexts.values(), *outputs, *kept])
        inside = [c for c in calls if c.target is not None or changing.intersection(c.results)]
        ahead = [call for call in calls if not any(call is other for other in inside)]
        Replay(recording, self._known, dict(self._rooms)).run(ahead)

        # What no carry ends as, but the code after the loop may read, gets a carry of its own.
        spare = sorted((kept & changing).difference(self._nexts.values(), outputs))
        results = [*self._nexts.values(), *spare]
        used = sorted(operands_of(inside).union(results, outputs) & self._known.keys())
        sizes = free_sizes_in(inside) | self._rooms
        given = [*self._firsts, *self._sequences, *used]

        def step(carries: list[Tensor], elements: list[Tensor], constants: list[Any]) -> Any:
            tensors = [*carries[: len(self._firsts)], *elements[: len(self._sequences)], *constants]
            values = {
                index: tensor.clone() if index in edited else tensor
                for index, tensor in zip(given, tensors, strict=False)
            }
            own_sizes = dict(zip(sizes, constants[len(used) :], strict=True))
            Replay(recording, values, own_sizes).run(inside)
            return [values[index] for index in results], [values[index] for index in outputs]

        blanks = [
            torch.zeros(info.shape, dtype=info.dtype, device=info.device)
            for info in (recording.tensors[index] for index in spare)
        ]
        finals, blocks = tracer.scan(
            step,
            [*self._firsts.values(), *blanks],
            list(self._sequences.values()) or [numbering],
            [*(self._known[index] for index in used), *sizes.values()],
        )
        self._lasts = self._known | dict(zip(results, finals, strict=True))
        return dict(zip(outputs, blocks, strict=True))

    def final(self, tensor: int) -> Tensor:
        if tensor in self._finals:
            return self._finals[tensor]
        if (call := self._views.get(tensor)) is not None:
            self.final(next(call.operands()))
            Replay(self._recording, self._finals).run([call])
        elif tensor in self.blocks:
            self._finals[tensor] = self.blocks[tensor][-1]  # as the last element of a list is
        else:
            self._finals[tensor] = self._lasts[tensor]
        return self._finals[tensor]
