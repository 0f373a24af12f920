"""A recorded step, compiled by the core and joined to PyTorch's autograd."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._recording import Call, Input, Recording, Role, replay


def _lend_torch_threads() -> None:
    name = "libtorch_cpu.dylib" if sys.platform == "darwin" else "libtorch_cpu.so"
    bundled = os.path.join(os.path.dirname(torch.__file__), "lib", name)
    library = ctypes.CDLL(bundled if os.path.exists(bundled) else name)
    _core.set_parallel_for(ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0)


_lend_torch_threads()


class Variant:
    """The program for one choice of inputs that need gradients."""

    def __init__(self, loop: _core.Loop, wanted: Sequence[bool], low_memory: bool) -> None:
        self.program = _core.Program(loop, wanted, low_memory)
        self.differentiable = self.program.differentiable()
        self.needed = self.program.needed_by_backward() if any(self.differentiable) else []
        self.summary = self.program.summary()


class Kernel:
    """Runs a step many times. Its results are each carry's final value, then the outputs."""

    def __init__(
        self,
        recording: Recording,
        calls: list[Call],
        inputs: list[Input],
        outputs: list[int],
        name: str,
    ) -> None:
        self.loop = _core.lower(recording.for_core(calls, inputs, outputs))
        self.calls, self.inputs, self.outputs, self.name = calls, inputs, outputs, name
        self.carries = [i for i in inputs if i.role == Role.CARRY]
        self._finals = [recording.tensors[carry.tensor] for carry in self.carries]
        self._blocks = [recording.tensors[output] for output in outputs]
        self.time_axes: dict[int, int] = {}  # where `stack` wanted time in an output, last call
        self._variants: dict[tuple[tuple[bool, ...], bool], Variant] = {}

    def variant(self, tensors: Sequence[Tensor], low_memory: bool) -> Variant:
        tracks = torch.is_grad_enabled()
        key = tuple(tracks and tensor.requires_grad for tensor in tensors), low_memory
        if key not in self._variants:
            self._variants[key] = Variant(self.loop, *key)
        return self._variants[key]

    def run(self, variant: Variant, tensors: Sequence[Tensor], steps: int) -> Sequence[Tensor]:
        variant.program.build()
        if not variant.needed and not torch._C._are_functorch_transforms_active():
            return self.launch(variant, tensors, steps)[:-1]
        # A user may edit a first state in place afterwards, but a replay would need it.
        own = [
            t.clone() if i.role == Role.CARRY else t
            for i, t in zip(self.inputs, tensors, strict=True)
        ]
        results: Sequence[Tensor] = FusedLoop.apply(self, variant, steps, *own)
        return results[:-1]

    def launch(self, variant: Variant, tensors: Sequence[Tensor], steps: int) -> tuple[Tensor, ...]:
        """The results, then the tape."""
        results = [
            torch.empty(info.shape, dtype=info.kernel_dtype, device="cpu") for info in self._finals
        ]
        for output, info in zip(self.outputs, self._blocks, strict=True):
            axis = self.time_axes.get(output, 0)
            order = [*range(1, axis + 1), 0, *range(axis + 1, len(info.shape) + 1)]
            results.append(
                torch.empty_permuted(
                    (steps, *info.shape), order, dtype=info.kernel_dtype, device="cpu"
                )
            )
        tape = torch.empty(variant.program.tape_bytes(steps), dtype=torch.uint8, device="cpu")
        with torch._C._profiler._RecordFunctionFast(f"loopfuse::{self.name}"):
            variant.program.forward(tensors, results, tape, steps, torch.get_num_threads())
        return *results, tape

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        """The same results from PyTorch, step by step."""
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
        if torch.is_grad_enabled() or not all(map(_has_memory, (tape, *given))):
            return None, None, None, *_backward_by_replay(ctx, inputs, given)
        program = ctx.variant.program
        try:
            differentiated = program.build_backward([gradient is not None for gradient in given])
        except _core.BuildError:
            return None, None, None, *_backward_by_replay(ctx, inputs, given)
        results = {i: torch.empty_like(inputs[i]) for i in differentiated}
        with torch._C._profiler._RecordFunctionFast(f"loopfuse::{ctx.kernel.name} backward"):
            program.backward(
                saved, given, list(results.values()), tape, ctx.steps, torch.get_num_threads()
            )
        return None, None, None, *map(results.get, range(len(inputs)))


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
