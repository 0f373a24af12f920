"""A compiled step: its kernel, and the calls that the core leaves to PyTorch ahead and behind."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Place
from loopfuse._plan.recording import Call, Input, Recording, Role, operands_of, replay
from loopfuse._plan.transforms import is_transformed
from loopfuse._run.core_loop import RecordedLoop
from loopfuse._run.edits import is_lent
from loopfuse._run.levels import run_loop
from loopfuse._run.masked_outputs import Masks, with_masked_outputs
from loopfuse._run.moved_calls import run_moved
from loopfuse._run.op_advice import refusal_of
from loopfuse._run.placement import converted, device_for, moved_to
from loopfuse._run.reach import Reach
from loopfuse._run.saved_inputs import saved_by_eager
from loopfuse._session import StepDescription


class CompiledStep:
    def __init__(
        self,
        recording: Recording,
        inputs: list[Input],
        outputs: list[int],
        place: Place,
        relatives: _core.Relatives,
        masks: Masks | None = None,
    ) -> None:
        """Raises Refusal, or `_core.BuildError` if the GPU cannot be opened."""
        self.recorded, self.inputs, self.outputs, self.place = recording, inputs, outputs, place
        self.relatives = relatives
        recording = with_masked_outputs(recording, masks or {})
        results = [*(item.next for item in inputs if item.role == Role.CARRY), *outputs]
        calls = recording.calls_needed_for(results)
        self._device = device_for(recording, operands_of(calls).union(results))
        self._recording = moved_to(self._device, Recording(recording.tensors, calls))
        try:
            self.loop = RecordedLoop(
                self._recording, inputs, outputs, place, self._device, relatives
            )
        except _core.Unsupported as error:
            raise refusal_of(self._recording, *error.args) from None
        split = self.loop.executable.split
        self._ahead = [self._recording.calls[position] for position in split.ahead]
        self._behind = [self._recording.calls[position] for position in split.behind]
        changing = (item.tensor for item in inputs if item.role != Role.INVARIANT)
        self._varying = self._recording.dependents(changing)
        devices = map(self.loop.device_of, itertools.count())
        self._kernel_inputs = [
            (i.tensor, self._recording.tensors[i.tensor].kernel_dtype, at, at != self._device)
            for i, at in zip(self.loop.inputs, devices, strict=False)
        ]
        self._saved: dict[tuple[int, ...], set[int]] = {}  # by the inputs that need gradients

    def changes_size(self, tensor: int) -> bool:
        shape = self.recorded.tensors[tensor].shape
        return any(size % e.witness == 0 for e in self.recorded.extents() for size in shape)

    def describe(self) -> StepDescription:
        infos = [self.recorded.tensors[carry.tensor] for carry in self.loop.carries]
        carried = [f"{info.name or 'an earlier element'} {list(info.shape)}" for info in infos]
        moved = [*self._ahead, *self._behind]
        lines = [f"{call.name} at line {call.line.number}, in PyTorch" for call in moved]
        hosted = [f"{call.name} at line {call.line.number}" for call in self.loop.hosted]
        return StepDescription(self.place, carried, lines, hosted)

    def _run_moved(
        self, calls: list[Call], values: dict[int, Tensor], stacked: set[int], reach: Reach
    ) -> None:
        """Add the results of `calls` to `values`, where those in `stacked` have a time axis."""
        per_step = [call for call in calls if self._varying.intersection(call.results)]
        replay([call for call in calls if self._varying.isdisjoint(call.results)], values)
        if per_step:
            wanted = {i.tensor for i in self.loop.inputs}.union(self.outputs)
            wanted |= operands_of(self._behind) if calls is self._ahead else set()
            values.update(run_moved(per_step, values, stacked, wanted, reach))
        for call in calls:
            for tensor in values.keys() & call.results:
                shape = values[tensor].shape[tensor in self._varying :]
                if shape != self._recording.tensors[tensor].shape:
                    raise RuntimeError(f"{call.name} gives another shape than at the first step")

    def prepare(
        self, tensors: list[Tensor], reach: Reach
    ) -> tuple[dict[int, Tensor], list[Tensor]]:
        """All that is known before the recurrence, and the kernel's inputs."""
        values = {i.tensor: tensor for i, tensor in zip(self.inputs, tensors, strict=True)}
        given = values
        if self._ahead or self._behind:
            values = {i: converted(t, t.dtype, self._device) for i, t in values.items()}
        if self._ahead:
            self._run_moved(self._ahead, values, self._varying, reach)
        inputs = []
        for index, dtype, device, is_size in self._kernel_inputs:
            # A size need not come back from the GPU.
            tensor = given[index] if is_size and index in given else values[index]
            inputs.append(converted(tensor, dtype, device))
        return values, inputs

    def protect(
        self,
        variant: _core.Variant,
        values: dict[int, Tensor],
        tensors: list[Tensor],
        reach: Reach,
        saves_memory: bool,
    ) -> list[Tensor]:
        """The kernel's inputs, with a copy of each that the user could edit before backward."""
        if not (needed := variant.needed):
            return tensors
        inputs = self.loop.inputs
        wanted = tuple(itertools.compress([item.tensor for item in inputs], variant.wanted))
        if wanted not in self._saved:
            self._saved[wanted] = saved_by_eager(self._recording, self.loop.calls, inputs, wanted)
        protected, saves_all = list(tensors), is_transformed()
        for position, (item, tensor) in enumerate(zip(inputs, tensors, strict=True)):
            is_large = saves_memory and item.role is Role.SEQUENCE
            is_exposed = (needed[position] and not is_large) or is_lent(tensor) or saves_all
            is_unsaved = item.is_users and item.tensor not in self._saved[wanted]
            is_at_risk = item.role is Role.CARRY or (is_exposed and is_unsaved)
            if is_at_risk and tensor is values[item.tensor]:
                protected[position] = values[item.tensor] = tensor.clone()
            elif is_unsaved and item.role is Role.SEQUENCE:
                reach.unsaved_inputs.append(tensor)
        return protected

    def run(
        self, tensors: list[Tensor], reach: Reach
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The finals and the blocks."""
        known, tensors = self.prepare(tensors, reach)
        variant = self.loop.variant(tensors, low_memory=False)
        results = run_loop(self.loop, variant, tensors, reach.steps, reach)
        return self.finals(results), self.complete(known, results, reach)

    def _as_recorded(self, result: Tensor, tensor: int) -> Tensor:
        info = self.recorded.tensors[tensor]
        return converted(result, info.dtype, info.device)

    def finals(self, results: Sequence[Tensor]) -> dict[int, Tensor]:
        """Each carry's last value, by the tensor that a step leaves in it."""
        pairs = zip(self.loop.carries, results, strict=False)
        return {c.next: self._as_recorded(final, c.next) for c, final in pairs}

    def complete(
        self, values: dict[int, Tensor], results: Sequence[Tensor], reach: Reach
    ) -> dict[int, Tensor]:
        """Each output with its time axis, given the kernel's results."""
        blocks = dict(zip(self.loop.outputs, results[len(self.loop.carries) :], strict=True))
        if self._behind or not blocks.keys() >= set(self.outputs):
            blocks = self._add_other_outputs(values, blocks, reach)
        return {i: self._as_recorded(block, i) for i, block in blocks.items()}

    def _add_other_outputs(
        self, values: dict[int, Tensor], blocks: dict[int, Tensor], reach: Reach
    ) -> dict[int, Tensor]:
        produced = {i: block.to(self.recorded.tensors[i].dtype) for i, block in blocks.items()}
        values = values | produced
        stacked = self._varying | produced.keys()
        self._run_moved(self._behind, values, stacked, reach)
        for output in set(self.outputs) - produced.keys():
            # These may be inputs, or views of them.
            value = values[output]
            produced[output] = (
                value if output in stacked else value.expand(reach.steps, *value.shape)
            ).clone()
        return produced
