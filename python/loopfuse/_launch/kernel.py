"""A loop of the core, compiled and joined to PyTorch's autograd."""

import abc
import ctypes
import dataclasses
import inspect
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import FallbackWarning, Line, Refusal
from loopfuse._launch import first_run, gpu
from loopfuse._launch.halves import without_halves
from loopfuse._recording import CPU, Call, Input, Recording, Role, TensorInfo, replay

# PyTorch's vectors run across rows, so it wins on a large batch of narrow ones that did not group.
NARROW_ROW = 7
MOST_NARROW_ROWS = 500  # times the square of their width: about where the two were level


def _lend_torch_threads() -> None:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    bundled = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(bundled) if bundled.exists() else name)
    _core.set_parallel_for(ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0)


_lend_torch_threads()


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
        self.rows = rows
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
        self.trusts_backward: dict[tuple[bool, ...], bool] = {}  # by the results with a gradient

    def resources(self, graph_steps: int = gpu.GRAPH_STEPS) -> Any:
        """What the runner borrows from PyTorch: threads, or a place in a GPU's queue."""
        if self.gpu is None:
            return torch.get_num_threads()
        return dataclasses.replace(self.gpu.queue(), graph_steps=graph_steps)

    def backward(
        self,
        inputs: Sequence[Tensor],
        saved: Sequence[Tensor | None],
        given: Sequence[Tensor | None],
        tape: Tensor,
        steps: int,
        resources: Any,
    ) -> dict[int, Tensor]:
        """Gradients by position. `saved` holds those of the inputs that the kernel reads."""
        differentiated = self.runner.build_backward([gradient is not None for gradient in given])
        results = {i: torch.empty_like(inputs[i]) for i in differentiated}
        self.runner.backward(saved, given, list(results.values()), tape, steps, resources)
        return results


class BaseKernel(abc.ABC):
    """Runs a loop on any device. A subclass describes the results, and how PyTorch gets them."""

    def __init__(
        self, loop: _core.Loop, name: str, line: Line, device: torch.device, is_single: bool
    ) -> None:
        self.loop, self.name, self.line, self.device = loop, name, line, device
        self.is_single = is_single  # whether any of its arithmetic is in float32
        self.roles: dict[int, Role] = {}  # by position; an input that is not listed is invariant
        self._variants: dict[tuple[tuple[bool, ...], bool, int], Variant] = {}

    @abc.abstractmethod
    def empty_results(self, steps: int, rows: int) -> list[Tensor]: ...

    @abc.abstractmethod
    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        """The same results from PyTorch, step by step."""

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

    def run(self, variant: Variant, tensors: Sequence[Tensor], steps: int) -> Sequence[Tensor]:
        variant.runner.build()
        if not variant.needed and not torch._C._are_functorch_transforms_active():
            return self.launch(variant, tensors, steps)[:-1]
        # A user may edit a first state in place afterwards, but a replay would need it.
        own = [t.clone() if self.roles.get(i) is Role.CARRY else t for i, t in enumerate(tensors)]
        results: Sequence[Tensor] = FusedLoop.apply(self, variant, steps, *own)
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
        raise Refusal("the step uses more than one GPU")
    return devices.pop() if devices else CPU


class Kernel(BaseKernel):
    """Repeats a recorded step. Its results are each carry's final value, then the outputs."""

    def __init__(
        self,
        recording: Recording,
        calls: list[Call],
        inputs: list[Input],
        outputs: list[int],
        name: str,
    ) -> None:
        used = [i.tensor for i in inputs] + [tensor for call in calls for tensor in call.results]
        infos = [recording.tensors[tensor] for tensor in used]
        device = _device_of(infos)
        if gpu.is_gpu(device):
            recording, calls = without_halves(recording, calls)
        super().__init__(
            _core.lower(recording.for_core(calls, inputs, outputs)),
            name,
            calls[0].line if calls else Line(name, 0),
            device,
            any(info.kernel_dtype == torch.float32 for info in infos),
        )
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
        blocks = [torch.stack(column) for column in zip(*history, strict=True)]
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
        kernel, variant, steps, *tensors = inputs
        results: tuple[Tensor, ...] = kernel.launch(variant, tensors, steps)
        return results

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.kernel, ctx.variant, ctx.steps, *tensors = inputs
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
        if not is_plain_backward(tape, *given):
            return None, None, None, *_backward_by_replay(ctx, inputs, given)
        kernel, variant = ctx.kernel, ctx.variant
        key = tuple(gradient is not None for gradient in given)
        if variant.trusts_backward.get(key) is False:
            return None, None, None, *_backward_by_replay(ctx, inputs, given)
        try:
            if variant.gpu is not None and key not in variant.trusts_backward:
                first_run.check_gradients(kernel, variant, inputs, key, ctx.steps)
                variant.trusts_backward[key] = True
            with torch._C._profiler._RecordFunctionFast(f"loopfuse::{kernel.name} backward"):
                results = variant.backward(
                    inputs, saved, given, tape, ctx.steps, variant.resources()
                )
        except _core.BuildError as error:
            variant.trusts_backward[key] = False
            message = f"the backward of the loop in {kernel.name} runs in PyTorch: {error}"
            warnings.warn_explicit(message, FallbackWarning, *kernel.line)
            return None, None, None, *_backward_by_replay(ctx, inputs, given)
        return None, None, None, *map(results.get, range(len(inputs)))


# `apply` would work this out again on every call.
vars(FusedLoop.forward)["__signature__"] = inspect.signature(FusedLoop.forward)


def _backward_by_replay(
    ctx: Any, inputs: list[Tensor], given: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Slow, but differentiable again."""
    if any(not t.is_inference() and t._version != version for t, version in ctx.spares.values()):
        raise RuntimeError(
            f"an input of the loop in {ctx.kernel.name} was modified by an inplace operation, but "
            "differentiating its gradient needs the original"
        )
    wanted = [i for i, needs in enumerate(ctx.needs_input_grad[3:]) if needs]
    used = [i for i, gradient in enumerate(given) if gradient is not None]

    def run(*differentiated: Tensor) -> list[Tensor]:
        chosen = dict(zip(wanted, differentiated, strict=True))
        results = ctx.kernel.replay([chosen.get(i, t) for i, t in enumerate(inputs)], ctx.steps)
        return [results[i] for i in used]

    cotangents: Any = [given[i] for i in used]
    if all(map(_has_memory, inputs)):
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of each, or an input that depends on another would be counted twice.
            leaves = [inputs[i].view_as(inputs[i]) for i in wanted]
            found = torch.autograd.grad(
                run(*leaves), leaves, cotangents, create_graph=create_graph, allow_unused=True
            )
    else:
        found = torch.func.vjp(run, *(inputs[i] for i in wanted))[1](cotangents)
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(i) for i in range(len(inputs))]
