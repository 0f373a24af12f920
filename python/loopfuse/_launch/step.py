"""Divides a step between the core and PyTorch.

Only the recurrence needs a kernel. A call that the core does not know, and that lies before or
after the recurrence, runs in PyTorch instead, batched over time.
"""

import warnings
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._launch.kernel import Kernel
from loopfuse._launch.placement import converted, device_for, moved_to
from loopfuse._recording import Call, Input, Recording, Role, replay


def _operands(calls: Iterable[Call]) -> set[int]:
    return {tensor for call in calls for tensor in call.operands()}


def _results(calls: Iterable[Call]) -> set[int]:
    return {tensor for call in calls for tensor in call.results}


class Step:
    def __init__(
        self, recording: Recording, inputs: list[Input], outputs: list[int], name: str
    ) -> None:
        self.inputs, self.outputs = inputs, outputs
        self.carries = [i for i in inputs if i.role == Role.CARRY]
        self._nexts = [carry.next for carry in self.carries]
        results = [*self._nexts, *outputs]
        used = _operands(recording.calls_behind(results)).union(results)
        self._device = device_for(recording, used)
        self._recorded = recording.tensors
        self.recording = moved_to(self._device, recording)
        self._calls = self.recording.calls_behind(results)
        self._varying = recording.dependents(i.tensor for i in inputs if i.role != Role.INVARIANT)
        self.before: list[Call] = []
        self.after: list[Call] = []
        while True:
            try:
                self.kernel = self._lower(name)
                return
            except _core.Unsupported as error:
                self._move_out(*error.args)

    def _lower(self, name: str) -> Kernel:
        moved = {id(call) for call in (*self.before, *self.after)}
        self._inside = [call for call in self._calls if id(call) not in moved]
        carried = [carry.tensor for carry in self.carries]
        made_inside = _results(self._inside).union(carried)
        edited = {i.tensor for i in self.inputs} & self.recording.edited_roots()
        outputs = sorted((_operands(self.after) | set(self.outputs)) & (made_inside | edited))
        read = _operands(self._inside).union(self._nexts, carried, outputs)
        inputs = [i for i in self.inputs if i.tensor in read]
        for tensor in sorted(_results(self.before) & read):
            inputs.append(
                Input(tensor, Role.SEQUENCE if tensor in self._varying else Role.INVARIANT)
            )
        if not outputs and not carried:
            raise Refusal("the step has no operation that a kernel could run")
        return Kernel(self.recording, self._inside, inputs, outputs, name)

    def _move_out(self, reason: str, position: int) -> None:
        if position < 0:
            raise Refusal(reason)
        call, recording = self._inside[position], self.recording
        recurrent = recording.dependents(carry.tensor for carry in self.carries)
        following = recording.dependents(call.results)
        if recurrent.isdisjoint(call.operands()):
            moved, destination = recording.calls_behind(call.results), self.before
        elif following.isdisjoint(self._nexts):
            moved, destination = [c for c in self._calls if following & set(c.results)], self.after
        else:
            moved, destination = [], []
        touched = {recording.root(tensor) for tensor in _operands(moved) | _results(moved)}
        has_custom = any(
            other.name.startswith("loopfuse::") or not other.function for other in moved
        )
        if not call.results or not moved or has_custom or touched & recording.edited_roots():
            advice = "write it with other operations, or move it out of the recurrence"
            raise Refusal(f"{call.name} cannot be fused: {reason}", advice, call.line)
        chosen = {id(other) for other in (*destination, *moved)}
        destination[:] = [other for other in self._calls if id(other) in chosen]

    def _run_batched(self, calls: list[Call], values: dict[int, Tensor], stacked: set[int]) -> None:
        """Add the results of `calls` to `values`, where those in `stacked` have a time axis."""
        per_step = [call for call in calls if self._varying.intersection(call.results)]
        replay([call for call in calls if self._varying.isdisjoint(call.results)], values)
        if not per_step:
            return
        sources = sorted((_operands(per_step) - _results(per_step)) & stacked)
        made = sorted(_results(per_step))

        def one_step(*tensors: Tensor) -> list[Tensor]:
            local = replay(per_step, values | dict(zip(sources, tensors, strict=True)))
            return [local[tensor] for tensor in made]

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            results = torch.vmap(one_step, randomness="different")(*(values[i] for i in sources))
        values.update(zip(made, results, strict=True))
        stacked.update(made)

    def prepare(self, tensors: list[Tensor]) -> tuple[dict[int, Tensor], list[Tensor]]:
        """All that is known before the recurrence, and the kernel's inputs."""
        values = {i.tensor: tensor for i, tensor in zip(self.inputs, tensors, strict=True)}
        if self.before or self.after:
            values = {i: converted(t, t.dtype, self._device) for i, t in values.items()}
        if self.before:
            self._run_batched(self.before, values, set(self._varying))
        infos = self.recording.tensors
        return values, [
            converted(values[i.tensor], infos[i.tensor].kernel_dtype, self.kernel.device)
            for i in self.kernel.inputs
        ]

    def _as_recorded(self, result: Tensor, tensor: int) -> Tensor:
        info = self._recorded[tensor]
        return converted(result, info.dtype, info.device)

    def finals(self, results: Sequence[Tensor]) -> dict[int, Tensor]:
        """Each carry's last value, by the tensor that a step leaves in it."""
        pairs = zip(self.kernel.carries, results, strict=False)
        return {c.next: self._as_recorded(final, c.next) for c, final in pairs}

    def complete(
        self, values: dict[int, Tensor], results: Sequence[Tensor], steps: int
    ) -> dict[int, Tensor]:
        """Each output with its time axis, given the kernel's results."""
        blocks = dict(zip(self.kernel.outputs, results[len(self.kernel.carries) :], strict=True))
        if self.after or not blocks.keys() >= set(self.outputs):
            blocks = self._add_other_outputs(values, blocks, steps)
        return {i: self._as_recorded(block, i) for i, block in blocks.items()}

    def _add_other_outputs(
        self, values: dict[int, Tensor], blocks: dict[int, Tensor], steps: int
    ) -> dict[int, Tensor]:
        produced = {i: block.to(self._recorded[i].dtype) for i, block in blocks.items()}
        values = values | produced
        stacked = self._varying | produced.keys()
        self._run_batched(self.after, values, stacked)
        for output in set(self.outputs) - produced.keys():
            # These may be inputs, or views of them.
            value = values[output]
            produced[output] = (
                value if output in stacked else value.expand(steps, *value.shape)
            ).clone()
        return produced
