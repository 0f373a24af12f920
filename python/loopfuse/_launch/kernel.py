"""A loop of the core, compiled and joined to PyTorch's autograd."""

import abc
import dataclasses
import inspect
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Line, Place, Refusal
from loopfuse._launch import first_run, gpu
from loopfuse._launch.halves import without_halves
from loopfuse._launch.reach import Reach
from loopfuse._launch.reports import backward_refusal, report
from loopfuse._launch.threads import lend_torch_threads
from loopfuse._recording import BRANCH, CPU, Call, Input, Recording, Role, TensorInfo, replay
from loopfuse._session import StepCounts

# PyTorch's vectors run across rows, so it wins on a large batch of narrow ones that did not group.
NARROW_ROW = 7
MOST_NARROW_ROWS = 500  # times the square of their width: about where the two were level


lend_torch_threads()


class Variant:
    """The program for one choice of inputs that need gradients."""

    def __init__(
        self,
        loop: _core.Loop,
        wanted: Sequence[bool],
        low_memory: bool,
        rows: int,
        device: torch.device,
    ) -> None:
        self.program = _core.Program(loop, wanted, low_memory, rows)
        self.wanted, self.rows = wanted, rows
        self.differentiable = self.program.differentiable()
        self.needed = self.program.needed_by_backward() if any(self.differentiable) else []
        self.summary = self.program.summary()
        self.gpu = gpu.open_gpu(device) if gpu.is_gpu(device) else None
        self.runner: _core.Program | _core.DeviceProgram = (
            self.program if self.gpu is None else _core.DeviceProgram(self.program, self.gpu.core)
        )
        self.wastes_vectors = (
            self.gpu is None
            and self.summary.row_elements <= NARROW_ROW
            and self.summary.rows >= MOST_NARROW_ROWS * self.summary.row_elements**2
        )
        # A GPU kernel is trusted once it has agreed with PyTorch.
        self.trusts_forward = self.gpu is None
        # There is a backward for each choice of results that have a gradient.
        self.trusted_backwards: set[tuple[bool, ...]] = set()
        self.failures: dict[tuple[bool, ...], Refusal] = {}

    def resources(self, graph_steps: int = gpu.GRAPH_STEPS) -> Any:
        """What the runner borrows from PyTorch: threads, or a place in a GPU's queue."""
        if self.gpu is None:
            return torch.get_num_threads()
        return dataclasses.replace(self.gpu.queue(), graph_steps=graph_steps)

    def backward(
        self,
        inputs: Sequence[Tensor],
        given: Sequence[Tensor | None],
        presence: Sequence[Tensor | None],
        tape: Tensor,
        steps: int,
        resources: Any,
        sequences: Container[int] | None = None,
    ) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
        """The inputs' gradients, and for some whether any gradient reached them; by position.

        `presence` has None, or a bool per step, for each result. Flags are returned only with
        `sequences`, the inputs that get one per step.
        """
        differentiated, flagged = self.runner.build_backward(
            [gradient is not None for gradient in given], [flags is not None for flags in presence]
        )
        results = {i: torch.empty_like(inputs[i]) for i in differentiated}
        reached = {}
        if sequences is not None:
            reached = {
                i: tape.new_empty([steps] * (i in sequences), dtype=torch.bool) for i in flagged
            }
        targets = [*results.values(), *reached.values()]
        self.runner.backward(inputs, [*given, *presence], targets, tape, steps, resources)
        return results, reached


class BaseKernel(abc.ABC):
    """Runs a loop on any device. A subclass describes the results, and how PyTorch gets them."""

    def __init__(
        self, loop: _core.Loop, name: str, line: Line, device: torch.device, is_single: bool
    ) -> None:
        self.loop, self.name, self.line, self.device = loop, name, line, device
        self.is_single = is_single  # whether any of its arithmetic is in float32
        self.has_branches = False
        self.roles: dict[int, Role] = {}  # by position; an input that is not listed is invariant
        self._variants: dict[tuple[tuple[bool, ...], bool, int], Variant] = {}

    @abc.abstractmethod
    def empty_results(self, steps: int, rows: int) -> list[Tensor]: ...

    @abc.abstractmethod
    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        """The same results from PyTorch, step by step."""

    def replay_reached(
        self, tensors: Sequence[Tensor], steps: int, presence: Sequence[Tensor | None]
    ) -> list[Tensor]:
        """As `replay`, for a backward that has gradients only at the steps in `presence`."""
        return self.replay(tensors, steps)

    def beside_pytorch(
        self, tensors: Sequence[Tensor], results: Sequence[Tensor], steps: int
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """What to compare in a check of `results`: ours, then PyTorch's."""
        return results, self.replay(tensors, steps)

    def variant(self, tensors: Sequence[Tensor], low_memory: bool, rows: int = 0) -> Variant:
        """With `rows`, the loop already describes one of that many batch rows."""
        tracks = torch.is_grad_enabled()
        key = tuple([tracks and tensor.requires_grad for tensor in tensors]), low_memory, rows
        if key not in self._variants:
            self._variants[key] = Variant(self.loop, *key, self.device)
        return self._variants[key]

    def run(
        self, variant: Variant, tensors: Sequence[Tensor], steps: int, reach: Reach | None = None
    ) -> Sequence[Tensor]:
        variant.runner.build()
        if not variant.needed and not torch._C._are_functorch_transforms_active():
            return self.launch(variant, tensors, steps)[:-1]
        results: Sequence[Tensor] = FusedLoop.apply((self, variant, steps, reach), *tensors)
        return results[:-1]

    def launch(self, variant: Variant, tensors: Sequence[Tensor], steps: int) -> tuple[Tensor, ...]:
        """The results, then the tape."""
        if not variant.trusts_forward:
            first_run.check_values(self, variant, tensors, steps)
            variant.trusts_forward = True
        with torch._C._profiler._RecordFunctionFast(f"loopfuse::{self.name}"):
            return self.forward(variant, tensors, steps, variant.resources())

    def forward(
        self, variant: Variant, tensors: Sequence[Tensor], steps: int, resources: Any
    ) -> tuple[Tensor, ...]:
        """As `launch`, with no check."""
        results = self.empty_results(steps, variant.rows)
        tape = torch.empty(variant.program.tape_bytes(steps), dtype=torch.uint8, device=self.device)
        variant.runner.forward(tensors, results, tape, steps, resources)
        return *results, tape


def _device_of(infos: Sequence[TensorInfo]) -> torch.device:
    """A step on a GPU may also use numbers on the CPU, which are sent over."""
    devices = {info.device for info in infos if gpu.is_gpu(info.device)}
    if len(devices) > 1:
        raise Refusal("the step uses more than one GPU", "move its tensors to one GPU")
    return devices.pop() if devices else CPU


class Kernel(BaseKernel):
    """Repeats a recorded step. Its results are each carry's final value, then the outputs."""

    def __init__(
        self,
        recording: Recording,
        calls: list[Call],
        inputs: list[Input],
        outputs: list[int],
        place: Place,
    ) -> None:
        used = [i.tensor for i in inputs] + [tensor for call in calls for tensor in call.results]
        infos = [recording.tensors[tensor] for tensor in used]
        device = _device_of(infos)
        if gpu.is_gpu(device):
            recording, calls = without_halves(recording, calls)
        super().__init__(
            _core.lower(recording.for_core(calls, inputs, outputs)),
            place.function,
            place.line,
            device,
            any(info.kernel_dtype == torch.float32 for info in infos),
        )
        self.has_branches = any(call.name == BRANCH for call in calls)
        self.calls, self.inputs, self.outputs = calls, inputs, outputs
        self.roles = {position: i.role for position, i in enumerate(inputs)}
        self.carries = [i for i in inputs if i.role == Role.CARRY]
        self._finals = [recording.tensors[carry.tensor] for carry in self.carries]
        self._blocks = [recording.tensors[output] for output in outputs]
        self.time_axes: dict[int, int] = {}  # where `stack` wanted time in an output, last call

    def empty_results(self, steps: int, rows: int) -> list[Tensor]:
        device = self.device
        results = [torch.empty(i.shape, dtype=i.kernel_dtype, device=device) for i in self._finals]
        for output, info in zip(self.outputs, self._blocks, strict=True):
            axis = self.time_axes.get(output, 0)
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(info.shape) + 1)]
            shape = (steps, *info.shape)
            results.append(
                torch.empty_permuted(shape, order, dtype=info.kernel_dtype, device=device)
            )
        return results

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        return self.replay_reached(tensors, steps, [])

    def replay_reached(
        self, tensors: Sequence[Tensor], steps: int, presence: Sequence[Tensor | None]
    ) -> list[Tensor]:
        given = dict(zip(self.inputs, tensors, strict=True))
        columns = {i: t.unbind() for i, t in given.items() if i.role == Role.SEQUENCE}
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


def _has_memory(tensor: Tensor | None) -> bool:
    """False for the batched and wrapped tensors of torch.func, and for sparse gradients."""
    return tensor is None or (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and torch._C._has_storage(tensor)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and not tensor._is_zerotensor()
        and not tensor.is_neg()
    )


def is_plain_backward(*tensors: Tensor | None) -> bool:
    """Whether native code can take the gradients: autograd and vmap cannot see into it."""
    return not torch.is_grad_enabled() and all(map(_has_memory, tensors))


class FusedLoop(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        (kernel, variant, steps, _), *tensors = inputs
        results: tuple[Tensor, ...] = kernel.launch(variant, tensors, steps)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        (ctx.kernel, ctx.variant, ctx.steps, ctx.reach), *tensors = inputs
        *results, tape = output
        needed = ctx.variant.needed or [False] * len(tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(r for r, flows in zip(results, ctx.variant.differentiable, strict=True) if not flows)
        )
        ctx.save_for_backward(
            tape, *(t if keep else None for t, keep in zip(tensors, needed, strict=True))
        )
        # Only a second derivative reads the others, so editing them must not break the first.
        ctx.spares = {
            i: (tensor, 0 if tensor.is_inference() else tensor._version)
            for i, tensor in enumerate(tensors)
            if not needed[i]
        }

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *saved = ctx.saved_tensors
        given = gradients[:-1]
        inputs = [ctx.spares[i][0] if tensor is None else tensor for i, tensor in enumerate(saved)]
        presence = _presence(ctx, given)
        if is_plain_backward(tape, *given):
            failures, key = ctx.variant.failures, tuple(g is not None for g in (*given, *presence))
            try:
                if key not in failures:
                    return None, *_backward_by_kernel(ctx, inputs, given, presence, tape)
            except _core.BuildError as error:
                failures[key] = backward_refusal(error)
            report(Place(ctx.kernel.line, ctx.kernel.name), failures[key])
            StepCounts.eager += ctx.steps
        return None, *_backward_by_replay(ctx, inputs, given, presence)


# `apply` would work this out again on every call.
vars(FusedLoop.forward)["__signature__"] = inspect.signature(FusedLoop.forward)


def _presence(ctx: Any, given: Sequence[Tensor | None]) -> list[Tensor | None]:
    """For each result, the steps at which it has a gradient, or None for all."""
    if ctx.reach is None:
        return []
    blocks = zip(ctx.kernel.outputs, given[len(ctx.kernel.carries) :], strict=True)
    flags = [None if g is None else ctx.reach.flags(tensor, g) for tensor, g in blocks]
    return [None] * len(ctx.kernel.carries) + flags


def _backward_by_kernel(
    ctx: Any,
    inputs: list[Tensor],
    given: Sequence[Tensor | None],
    presence: list[Tensor | None],
    tape: Tensor,
) -> list[Tensor | None]:
    kernel, variant = ctx.kernel, ctx.variant
    key = tuple(gradient is not None for gradient in given)
    if variant.gpu is not None and key not in variant.trusted_backwards:
        first_run.check_gradients(kernel, variant, inputs, key, ctx.steps)
        variant.trusted_backwards.add(key)
    sequences = [i for i, role in kernel.roles.items() if role is Role.SEQUENCE]
    # Reading flags waits for a GPU, so there they are left out unless whole steps may be skipped.
    is_sparse = kernel.has_branches or any(flags is not None for flags in presence)
    wants_flags = ctx.reach is not None and (variant.gpu is None or is_sparse)
    with torch._C._profiler._RecordFunctionFast(f"loopfuse::{kernel.name} backward"):
        results, reached = variant.backward(
            inputs,
            given,
            presence,
            tape,
            ctx.steps,
            variant.resources(),
            sequences if wants_flags else None,
        )
    for position, flags in reached.items():
        if not flags.any():
            del results[position]
        elif position in sequences:
            ctx.reach.note(kernel.inputs[position].tensor, flags.cpu())
    return [results.get(position) for position in range(len(inputs))]


def _backward_by_replay(
    ctx: Any, inputs: list[Tensor], given: Sequence[Tensor | None], presence: list[Tensor | None]
) -> list[Tensor | None]:
    """Slow, but differentiable again."""
    if any(not t.is_inference() and t._version != version for t, version in ctx.spares.values()):
        raise RuntimeError(
            f"an input of the loop in {ctx.kernel.name} was modified by an inplace operation, but "
            "differentiating its gradient needs the original"
        )
    wanted = [i for i, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
    used = [i for i, gradient in enumerate(given) if gradient is not None]

    def run(*differentiated: Tensor) -> list[Tensor]:
        chosen = dict(zip(wanted, differentiated, strict=True))
        tensors = [chosen.get(i, tensor) for i, tensor in enumerate(inputs)]
        results = ctx.kernel.replay_reached(tensors, ctx.steps, presence)
        return [results[i] for i in used]

    cotangents: Any = [given[i] for i in used]
    if all(map(_has_memory, inputs)):
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of each, or an input that depends on another would be counted twice.
            leaves = [inputs[i].view_as(inputs[i]) for i in wanted]
            pairs = [
                pair for pair in zip(run(*leaves), cotangents, strict=True) if pair[0].requires_grad
            ]
            if not pairs:
                return [None] * len(inputs)
            results, cotangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                results, leaves, cotangents, create_graph=create_graph, allow_unused=True
            )
    else:
        found = torch.func.vjp(run, *(inputs[i] for i in wanted))[1](cotangents)
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(i) for i in range(len(inputs))]
