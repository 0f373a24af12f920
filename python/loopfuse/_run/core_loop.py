"""An executable of the core, with what it needs of PyTorch: results, threads and a replay."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Place
from loopfuse._plan.extents import resized
from loopfuse._plan.recording import (
    BRANCH,
    CPU,
    Input,
    Recording,
    Role,
    replay,
)
from loopfuse._plan.transforms import is_tracked
from loopfuse._run import gpu
from loopfuse._run.host_calls import HostCalls
from loopfuse._run.placement import without_halves
from loopfuse._run.reach import OnePassReach, Reach, watch_steps
from loopfuse._run.unobserved import unobserved


def _as_tensor(number: float, device: torch.device) -> Tensor:
    dtype = torch.float64 if isinstance(number, float) else torch.int64
    with unobserved(), torch._C._DisableFuncTorch():
        return torch.full((), number, dtype=dtype, device=device)


def _with_dtypes(types: list[tuple[str, list[int], bool]]) -> list[Any]:
    return [(getattr(torch, dtype), shape, per_step) for dtype, shape, per_step in types]


class CoreLoop(abc.ABC):
    """A subclass says how PyTorch gets the same results."""

    def __init__(self, executable: _core.Executable, place: Place, device: torch.device) -> None:
        self.executable, self.place, self.device = executable, place, device
        self.gpu = gpu.gpu_of(device)
        self._sizes = executable.size_inputs
        # The kernel's last inputs, which PyTorch's autograd and its replay never see.
        numbers = enumerate(executable.numbers, len(executable.split.inputs))
        self.numbers = [_as_tensor(number, self.device_of(i)) for i, number in numbers]
        self.has_branches = False
        self.computes_unused = False  # entries of a history or rows, which eager does not visit
        self.histories = executable.loop.histories  # among the results, by the input's position
        self.roles: dict[int, Role] = {}  # by position; an input that is not listed is invariant
        # What a `Reach` calls the tensors at these positions.
        self.input_keys: dict[int, int] = {}
        self.result_keys: dict[int, int] = {}
        self.can_race = True  # whether the time of `replay` is PyTorch's
        self.can_replay = True  # whether `replay_reached` is
        self.derivable: Any = None  # see derived_loop.py

    def device_of(self, position: int) -> torch.device:
        """Where the kernel wants one of its inputs."""
        return CPU if position in self._sizes else self.device

    @functools.cached_property
    def _result_types(self) -> list[tuple[torch.dtype, list[int], bool]]:
        return _with_dtypes(self.executable.loop.output_types)

    def empty_results(self, steps: int, rows: int, tensors: Sequence[Tensor] = ()) -> list[Tensor]:
        """`tensors`, the inputs, give any sizes that only a run knows."""
        results, types = [], self._result_types
        if tensors:
            types = _with_dtypes(self.executable.loop.output_types_for(tensors, steps))
        for dtype, shape, per_step in types:
            whole = [rows, *shape[1:]] if rows else shape
            sizes = [steps, *whole] if per_step else whole
            results.append(torch.empty(sizes, dtype=dtype, device=self.device))
        return results

    def allocate(
        self, variant: _core.Variant, tensors: Sequence[Tensor], steps: int
    ) -> list[Tensor]:
        """The results, then the tape."""
        tensors = tensors if self._sizes else ()
        size = variant.tape_bytes(steps, tensors)
        tape = torch.empty(size, dtype=torch.uint8, device=self.device)
        return [*self.empty_results(steps, variant.rows, tensors), tape]

    @abc.abstractmethod
    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        """The same results from PyTorch, step by step."""

    def replay_reached(
        self, tensors: Sequence[Tensor], steps: int, presence: Sequence[Tensor | None], reach: Reach
    ) -> list[Tensor]:
        """As `replay`, for a backward that has gradients only at the steps in `presence`.

        That backward notes in `reach` which steps of each sequence it gets to.
        """
        return self.replay(tensors, steps)

    def beside_pytorch(
        self, tensors: Sequence[Tensor], results: Sequence[Tensor], steps: int
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """What to compare in a check of `results`: ours, then PyTorch's."""
        return results, self.replay(tensors, steps)

    def variant(self, tensors: Sequence[Tensor], low_memory: bool, rows: int = 0) -> _core.Variant:
        """With `rows`, the loop already describes one of that many batch rows."""
        tracks = torch.is_grad_enabled()
        wanted = [tracks and is_tracked(tensor) for tensor in tensors]
        return self.executable.variant(wanted, low_memory, rows)

    def resources(self) -> int | gpu.Queue:
        """What a run borrows from PyTorch: threads, or a place in a GPU's queue."""
        return torch.get_num_threads() if self.gpu is None else self.gpu.queue()

    def host_calls(self, variant: _core.Variant | None = None) -> HostCalls | None:
        """None if it makes none. With a variant, they may keep what its backward needs."""
        return None

    def _run(self, kernel: Callable[..., None], host: HostCalls | None, *arguments: Any) -> None:
        if (host := host or self.host_calls()) is None:
            kernel(*arguments, None)
            return
        with unobserved(), torch.enable_grad():
            kernel(*arguments, host)

    def forward(
        self,
        variant: _core.Variant,
        tensors: Sequence[Tensor],
        steps: int,
        resources: Any,
        host: HostCalls | None = None,
    ) -> tuple[Tensor, ...]:
        """The results, then the tape."""
        tensors = [*tensors, *self.numbers]
        *results, tape = self.allocate(variant, tensors, steps)
        self._run(variant.forward, host, tensors, results, tape, steps, resources)
        return *results, tape

    def backward(
        self,
        variant: _core.Variant,
        tensors: Sequence[Tensor],
        *arguments: Any,
        host: HostCalls | None = None,
    ) -> None:
        self._run(variant.backward, host, [*tensors, *self.numbers], *arguments)


class RecordedLoop(CoreLoop):
    """Repeats what the core takes of a step. Its results are the last carries, then the outputs."""

    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[Input],
        outputs: Sequence[int],
        place: Place,
        device: torch.device,
        relatives: _core.Relatives,
    ) -> None:
        recording = without_halves(recording)
        description = recording.for_core(inputs, outputs)
        executable = _core.Executable(description, gpu.backend_of(device), relatives)
        super().__init__(executable, place, device)
        split, given = self.executable.split, {item.tensor: item for item in inputs}
        self.calls = [recording.calls[position] for position in split.on]
        self.inputs = [
            given.get(tensor, Input(tensor, Role(role))) for tensor, role in split.inputs
        ]
        self.hosted = [recording.calls[position] for position in split.hosted]
        self.outputs, self._infos = split.outputs, recording.tensors
        self.has_branches = any(call.name == BRANCH for call in self.calls)
        self.roles = {position: item.role for position, item in enumerate(self.inputs)}
        self.carries = [item for item in self.inputs if item.role == Role.CARRY]
        self.input_keys = {position: item.tensor for position, item in enumerate(self.inputs)}
        self.result_keys = dict(enumerate(self.outputs, len(self.carries)))
        self._finals = [recording.tensors[carry.tensor] for carry in self.carries]
        self._blocks = [recording.tensors[output] for output in self.outputs]
        positions = {item.tensor: position for position, item in enumerate(self.inputs)}
        extents = Recording(self._infos, self.calls).extents()
        self.computes_unused = bool(extents)
        self._counts = {e.witness: positions[e.tensor] for e in extents if not e.is_selection}
        self.time_axes: dict[int, int] = {}  # where `stack` wanted time in an output, last call

    def host_calls(self, variant: _core.Variant | None = None) -> HostCalls | None:
        if not self.hosted:
            return None
        differentiated = {} if variant is None else variant.host_gradients
        return HostCalls(self.calls, self._infos, self.device, differentiated)

    def empty_results(self, steps: int, rows: int, tensors: Sequence[Tensor] = ()) -> list[Tensor]:
        finals, blocks = self._finals, self._blocks
        if tensors and self._counts:
            sizes = {witness: int(tensors[i].max()) for witness, i in self._counts.items()}
            finals, blocks = (
                [dataclasses.replace(info, shape=resized(info.shape, sizes)) for info in infos]
                for infos in (finals, blocks)
            )
        device = self.device
        results = [torch.empty(i.shape, dtype=i.kernel_dtype, device=device) for i in finals]
        for output, info in zip(self.outputs, blocks, strict=True):
            shape, axis = (steps, *info.shape), self.time_axes.get(output, 0)
            if axis == 0:
                results.append(torch.empty(shape, dtype=info.kernel_dtype, device=device))
                continue
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(info.shape) + 1)]
            results.append(
                torch.empty_permuted(shape, order, dtype=info.kernel_dtype, device=device)
            )
        return results

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        return self.replay_reached(tensors, steps, [], OnePassReach(steps))

    def replay_reached(
        self, tensors: Sequence[Tensor], steps: int, presence: Sequence[Tensor | None], reach: Reach
    ) -> list[Tensor]:
        pairs = zip(self.inputs, tensors, strict=True)
        given = {item: t.to(self.device, self._infos[item.tensor].dtype) for item, t in pairs}
        sequences = [item for item in given if item.role == Role.SEQUENCE]
        columns = {i: watch_steps(reach, i.tensor, given[i].unbind()) for i in sequences}
        history = []
        for step in range(steps):
            given.update({i: column[step] for i, column in columns.items()})
            # Copies, because the step may edit what it is given.
            values = {
                i.tensor: t if i.role == Role.INVARIANT else t.clone() for i, t in given.items()
            }
            replay(self.calls, values)
            given.update({carry: values[carry.next] for carry in self.carries})
            history.append([values[output] for output in self.outputs])
        columns_out = [list(column) for column in zip(*history, strict=True)]
        for column, flags in zip(columns_out, presence[len(self.carries) :], strict=False):
            for step in [] if flags is None else (~flags).nonzero().flatten().tolist():
                column[step] = column[step].detach()
        blocks = [torch.stack(column) for column in columns_out]
        return [given[carry] for carry in self.carries] + blocks
