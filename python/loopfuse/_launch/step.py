"""Divides a step between the core and PyTorch.

Only the recurrence needs a kernel. A call that the core does not know, and that lies before or
after the recurrence, runs in PyTorch instead, batched over time.
"""

from collections.abc import Sequence

from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Place, Refusal
from loopfuse._launch.edits import is_lent
from loopfuse._launch.kernel import Kernel, Variant
from loopfuse._launch.moved_calls import run_moved
from loopfuse._launch.op_advice import advice_on
from loopfuse._launch.placement import converted, device_for, moved_to
from loopfuse._launch.reach import Reach
from loopfuse._launch.saved_inputs import saved_by_eager
from loopfuse._recording import (
    BRANCH,
    Call,
    Input,
    Recording,
    Role,
    operands_of,
    replay,
    results_of,
)


class Step:
    def __init__(
        self, recording: Recording, inputs: list[Input], outputs: list[int], place: Place
    ) -> None:
        self.recorded, self.inputs, self.outputs, self.place = recording, inputs, outputs, place
        self.carries = [i for i in inputs if i.role == Role.CARRY]
        self._nexts = [carry.next for carry in self.carries]
        results = [*self._nexts, *outputs]
        used = operands_of(recording.calls_behind(results)).union(results)
        self._device = device_for(recording, used)
        self._saved: dict[Variant, set[int]] = {}
        self.recording = moved_to(self._device, recording)
        self._calls = self.recording.calls_behind(results)
        self._varying = recording.dependents(i.tensor for i in inputs if i.role != Role.INVARIANT)
        self.before: list[Call] = []
        self.after: list[Call] = []
        while True:
            try:
                self.kernel = self._lower(place)
                return
            except _core.Unsupported as error:
                self._move_out(*error.args)

    def _lower(self, place: Place) -> Kernel:
        moved = {id(call) for call in (*self.before, *self.after)}
        self._inside = [call for call in self._calls if id(call) not in moved]
        carried = [carry.tensor for carry in self.carries]
        made_inside = results_of(self._inside).union(carried)
        edited = {i.tensor for i in self.inputs} & self.recording.edited_roots()
        outputs = sorted((operands_of(self.after) | set(self.outputs)) & (made_inside | edited))
        read = operands_of(self._inside).union(self._nexts, carried, outputs)
        inputs = [i for i in self.inputs if i.tensor in read]
        for tensor in sorted(results_of(self.before) & read):
            inputs.append(
                Input(tensor, Role.SEQUENCE if tensor in self._varying else Role.INVARIANT)
            )
        if not outputs and not carried:
            raise Refusal(
                "the step has no operation that a kernel could run",
                "apply the step's operations to the whole sequence at once, without a loop",
            )
        return Kernel(self.recording, self._inside, inputs, outputs, place)

    def _move_out(self, reason: str, position: int) -> None:
        if position < 0:
            raise self._refusal(reason, None)
        call, recording = self._inside[position], self.recording
        recurrent = recording.dependents(carry.tensor for carry in self.carries)
        following = recording.dependents(call.results)
        if recurrent.isdisjoint(call.operands()):
            moved, destination = recording.calls_behind(call.results), self.before
        elif following.isdisjoint(self._nexts):
            moved, destination = [c for c in self._calls if following & set(c.results)], self.after
        else:
            moved, destination = [], []
        touched = {recording.root(tensor) for tensor in operands_of(moved) | results_of(moved)}
        has_custom = any(
            (c.name.startswith("loopfuse::") and c.name != BRANCH) or not c.function for c in moved
        )
        if not call.results or not moved or has_custom or touched & recording.edited_roots():
            raise self._refusal(f"{call.name} cannot be fused: {reason}", call)
        chosen = {id(other) for other in (*destination, *moved)}
        destination[:] = [other for other in self._calls if id(other) in chosen]

    def _refusal(self, reason: str, call: Call | None) -> Refusal:
        dtypes = {
            self.recorded.tensors[t].dtype
            for t in operands_of(self._calls) | results_of(self._calls)
        }
        return Refusal(reason, advice_on(reason, call, dtypes), call.line if call else None)

    def _run_moved(
        self, calls: list[Call], values: dict[int, Tensor], stacked: set[int], reach: Reach
    ) -> None:
        """Add the results of `calls` to `values`, where those in `stacked` have a time axis."""
        per_step = [call for call in calls if self._varying.intersection(call.results)]
        replay([call for call in calls if self._varying.isdisjoint(call.results)], values)
        if per_step:
            wanted = {i.tensor for i in self.kernel.inputs}.union(self.outputs)
            wanted |= operands_of(self.after) if calls is self.before else set()
            values.update(run_moved(per_step, values, stacked, wanted, reach))

    def prepare(
        self, tensors: list[Tensor], reach: Reach
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """All that is known before the recurrence, and the kernel's inputs."""
        values = {i.tensor: tensor for i, tensor in zip(self.inputs, tensors, strict=True)}
        if self.before or self.after:
            values = {i: converted(t, t.dtype, self._device) for i, t in values.items()}
        if self.before:
            self._run_moved(self.before, values, self._varying, reach)
        infos = self.recording.tensors
        return values, [
            converted(values[i.tensor], infos[i.tensor].kernel_dtype, self.kernel.device)
            for i in self.kernel.inputs
        ]

    def protect(
        self, variant: Variant, values: dict[int, Tensor], tensors: list[Tensor], saves_memory: bool
    ) -> list[Tensor]:
        """The kernel's inputs, with a copy of each that the user could edit before backward."""
        if not variant.needed:
            return tensors
        inputs = self.kernel.inputs
        if variant not in self._saved:
            wanted = [i.tensor for i, wants in zip(inputs, variant.wanted, strict=True) if wants]
            self._saved[variant] = saved_by_eager(self.recording, self._inside, inputs, wanted)
        protected = list(tensors)
        for position, (item, tensor) in enumerate(zip(inputs, tensors, strict=True)):
            is_large = saves_memory and item.role is Role.SEQUENCE
            is_exposed = (variant.needed[position] and not is_large) or is_lent(tensor)
            is_unsaved = item.is_users and item.tensor not in self._saved[variant]
            is_at_risk = item.role is Role.CARRY or (is_exposed and is_unsaved)
            if is_at_risk and tensor is values[item.tensor]:
                protected[position] = values[item.tensor] = tensor.clone()
        return protected

    def run(
        self, tensors: list[Tensor], reach: Reach
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The finals and the blocks."""
        known, tensors = self.prepare(tensors, reach)
        variant = self.kernel.variant(tensors, low_memory=False)
        results = self.kernel.run(variant, tensors, reach.steps, reach)
        return self.finals(results), self.complete(known, results, reach)

    def _as_recorded(self, result: Tensor, tensor: int) -> Tensor:
        info = self.recorded.tensors[tensor]
        return converted(result, info.dtype, info.device)

    def finals(self, results: Sequence[Tensor]) -> dict[int, Tensor]:
        """Each carry's last value, by the tensor that a step leaves in it."""
        pairs = zip(self.kernel.carries, results, strict=False)
        return {c.next: self._as_recorded(final, c.next) for c, final in pairs}

    def complete(
        self, values: dict[int, Tensor], results: Sequence[Tensor], reach: Reach
    ) -> dict[int, Tensor]:
        """Each output with its time axis, given the kernel's results."""
        blocks = dict(zip(self.kernel.outputs, results[len(self.kernel.carries) :], strict=True))
        if self.after or not blocks.keys() >= set(self.outputs):
            blocks = self._add_other_outputs(values, blocks, reach)
        return {i: self._as_recorded(block, i) for i, block in blocks.items()}

    def _add_other_outputs(
        self, values: dict[int, Tensor], blocks: dict[int, Tensor], reach: Reach
    ) -> dict[int, Tensor]:
        produced = {i: block.to(self.recorded.tensors[i].dtype) for i, block in blocks.items()}
        values = values | produced
        stacked = self._varying | produced.keys()
        self._run_moved(self.after, values, stacked, reach)
        for output in set(self.outputs) - produced.keys():
            # These may be inputs, or views of them.
            value = values[output]
            produced[output] = (
                value if output in stacked else value.expand(reach.steps, *value.shape)
            ).clone()
        return produced
