"""The loops that the core builds around a field, compiled and joined to autograd."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._launch.kernel import _has_memory
from loopfuse._launch.plan import Plan
from loopfuse._session import StepCounts, current
from loopfuse._site import Site

Origin = tuple[Site, Plan]  # what `explain` reports a kernel under


def is_plain_backward(*gradients: Tensor | None) -> bool:
    """Whether native code can take the gradients: autograd and vmap cannot see into it."""
    return not torch.is_grad_enabled() and all(map(_has_memory, gradients))


def require_plain_backward(*gradients: Tensor | None) -> None:
    if not is_plain_backward(*gradients):
        raise RuntimeError(
            "this solve cannot be differentiated twice (create_graph=True) or with batched "
            "gradients. Those need odeint without events or per_sample, and a method that "
            "torchdiffeq has"
        )


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Variant:
    """The program for one choice of inputs that need gradients, and one number of rows."""

    def __init__(
        self, loop: _core.Loop, wanted: Sequence[bool], low_memory: bool, rows: int
    ) -> None:
        self.program = _core.Program(loop, wanted, low_memory, rows)
        self.program.build()
        self.differentiable = self.program.differentiable()
        self.needed = any(self.differentiable)  # whether a backward is
        self.summary = self.program.summary()
        self.rows = rows
        self.gpu = None


class SolverKernel:
    def __init__(self, loop: _core.Loop) -> None:
        self.loop = loop
        self.outputs = [
            (getattr(torch, dtype), shape, per_step)
            for dtype, shape, per_step in _core.ode.output_types(loop)
        ]
        self.usual_steps = 0  # that the last search took
        self._variants: dict[Any, _Variant] = {}

    def __call__(
        self, origin: Origin, tensors: Sequence[Tensor], steps: int, rows: int = 0
    ) -> Sequence[Tensor]:
        """With `rows`, the loop describes one of that many batch rows."""
        tracks = torch.is_grad_enabled()
        wanted = tuple([tracks and tensor.requires_grad for tensor in tensors])
        key = wanted, current.options.memory == "low", rows
        if key not in self._variants:
            self._variants[key] = _Variant(self.loop, *key)
        observer: Any = current.observer  # it takes this class for a step's kernel
        run = self.run if observer is None else observer.watching(*origin, self)
        StepCounts.fused += steps
        return run(self._variants[key], tensors, steps)

    def run(self, variant: _Variant, tensors: Sequence[Tensor], steps: int) -> Sequence[Tensor]:
        program, rows = variant.program, variant.rows
        if not variant.needed:
            return self.launch(program, steps, rows, *tensors)[:-1]
        results: Sequence[Tensor] = _Differentiable.apply(self, program, steps, rows, *tensors)
        return results[:-1]

    def launch(
        self, program: _core.Program, steps: int, rows: int, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        """The results, then the tape."""
        results = []
        for dtype, shape, per_step in self.outputs:
            whole = [rows, *shape[1:]] if rows else shape
            results.append(
                torch.empty([steps, *whole] if per_step else whole, dtype=dtype, device="cpu")
            )
        tape = torch.empty(program.tape_bytes(steps), dtype=torch.uint8, device="cpu")
        with torch._C._profiler._RecordFunctionFast("loopfuse::odeint"):
            program.forward(tensors, results, tape, steps, torch.get_num_threads())
        return *results, tape


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: SolverKernel, program: _core.Program, steps: int, *rest: Any
    ) -> tuple[Tensor, ...]:
        *results, tape = kernel.launch(program, steps, *rest)
        ctx.program, ctx.steps = program, steps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(tape, *rest[1:])
        return *results, tape

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tape, *inputs = ctx.saved_tensors
        flows = ctx.program.differentiable()
        given = [g if flag else None for g, flag in zip(gradients[:-1], flows, strict=True)]
        results: dict[int, Tensor] = {}
        if any(gradient is not None for gradient in given):
            require_plain_backward(*given)
            for i in ctx.program.build_backward([gradient is not None for gradient in given]):
                results[i] = torch.empty_like(inputs[i])
            with torch._C._profiler._RecordFunctionFast("loopfuse::odeint backward"):
                ctx.program.backward(
                    inputs, given, list(results.values()), tape, ctx.steps, torch.get_num_threads()
                )
        return None, None, None, None, *map(results.get, range(len(inputs)))


class Field:
    """A field of the core, with the kernels that have been built around it."""

    def __init__(self, core: "_core.ode.Field") -> None:
        self.core = core
        self.row_axes = core.row_axes()  # of each parameter, or -1
        self._kernels: dict[Any, SolverKernel] = {}
        self._adjoints: dict[tuple[bool, ...], Field] = {}

    def kernel(self, build: Callable[..., _core.Loop], *options: Any) -> SolverKernel:
        if (build, options) not in self._kernels:
            self._kernels[build, options] = SolverKernel(build(self.core, *options))
        return self._kernels[build, options]

    def adjoint(self, wanted: tuple[bool, ...]) -> "Field":
        if wanted not in self._adjoints:
            self._adjoints[wanted] = Field(self.core.adjoint(wanted))
        return self._adjoints[wanted]
