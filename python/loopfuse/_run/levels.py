"""Takes a run of a loop down through the transforms around it, to a kernel.

Each level of `vmap` or of forward mode trades the loop for one that the core derives from it. Each
level of `grad` adds a node, whose backward is more loops that come the same way.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._plan.transforms import active_transforms, has_tangents, in_any_member, is_transformed
from loopfuse._run import gpu, other_backward
from loopfuse._run.autograd_node import MET_NAN, Run, run_node
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.derived_loop import DerivedLoop, derivable
from loopfuse._run.reach import Reach

Tensors = Sequence[Tensor]
_MOST_LEGACY_LEVELS = 64  # PyTorch's own limit


def run_loop(
    loop: CoreLoop, variant: _core.Variant, tensors: Tensors, steps: int, reach: Reach | None = None
) -> Tensors:
    """`variant` is the one for these tensors. Raises Refusal for a transform that cannot fuse."""
    run = Run(loop, steps, reach, variant.low_memory, variant.rows)
    if is_transformed():
        start = derivable(loop, tensors)
        obstacle = other_backward.obstacle_in(run, start)
        if has_tangents() and any(variant.wanted) and start.loop.has_opaque_backward:
            obstacle = "a custom Function whose rules cannot be differentiated in a kernel"
        if not obstacle:
            results = descend(run._replace(loop=start.loop), start.inputs_in(tensors), True)
            return start.results_out(results)
        if any(active_transforms()):
            raise Refusal(
                f"under vmap or forward mode, a step with {obstacle} is not fused",
                "put the mapped axis into the batch, and use `backward`",
            )
    return run_node(run, variant, tensors, _other_backward)


def descend(run: Run, tensors: Tensors, may_refuse: bool) -> Tensors:
    """`run.loop` is a DerivedLoop. With `may_refuse`, the caller can turn to PyTorch instead."""
    tensors = [*map(_functorch.unwrap_if_dead, tensors)]
    if torch._C._are_functorch_transforms_active():
        level = retrieve_current_functorch_interpreter()
        return _BY_TRANSFORM[level.key()](level, run, tensors, may_refuse)
    if any(map(_functorch.is_legacy_batchedtensor, tensors)):
        return _through_legacy_vmap(run, tensors, may_refuse)
    if has_tangents() and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors):
        return _through_duals(run, tensors, may_refuse)
    plain = [*map(_in_memory, tensors)]
    return run_node(run, run.loop.variant(plain, run.low_memory), plain, _other_backward)


_other_backward = functools.partial(other_backward.backward, descend)


def _in_memory(tensor: Tensor) -> Tensor:
    """Gradients and tangents come in forms that a step's own inputs never have."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        name = type(tensor).__name__
        raise Refusal(f"a derivative is a {name}", "convert it with `as_subclass(torch.Tensor)`")
    if tensor._is_zerotensor():
        return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)
    return tensor.resolve_neg() if tensor.layout is torch.strided else tensor.to_dense()


def _derived(run: Run) -> DerivedLoop:
    assert isinstance(run.loop, DerivedLoop)
    return run.loop


def _run_mapped(
    run: Run, inputs: list[tuple[Tensor, int | None]], may_refuse: bool
) -> list[tuple[Tensor, int | None]]:
    """Each tensor comes and goes with the axis of its members, if it has one."""
    loop = _derived(run)
    sizes = [tensor.size(axis) for tensor, axis in inputs if axis is not None]
    if not sizes:
        return [(result, None) for result in descend(run, [t for t, _ in inputs], may_refuse)]
    derived = loop.mapped(tuple(axis is not None for _, axis in inputs), sizes[0])
    tensors = [
        tensor if axis is None else tensor.movedim(axis, wanted)
        for (tensor, axis), wanted in zip(inputs, loop.input_axes, strict=True)
    ]
    results = descend(run._replace(loop=derived.loop), tensors, may_refuse)
    axes = zip(loop.result_axes, derived.results, strict=True)
    return [*zip(results, (axis if is_mapped else None for axis, is_mapped in axes), strict=True)]


def _through_vmap(level: Any, run: Run, tensors: Tensors, may_refuse: bool) -> Tensors:
    number = level.level()
    inputs = [_functorch._unwrap_batched(tensor, number) for tensor in tensors]
    with level.lower():
        results = _run_mapped(run, inputs, may_refuse)
    return [t if at is None else _functorch._add_batch_dim(t, at, number) for t, at in results]


def _through_legacy_vmap(run: Run, tensors: Tensors, may_refuse: bool) -> Tensors:
    """That of `vectorize=True` and `is_grads_batched`, which does not tell its levels."""

    def opened(tensor: Tensor, number: int) -> tuple[Tensor, int | None]:
        if not _functorch.is_legacy_batchedtensor(tensor):
            return tensor, None
        members = torch._remove_batch_dim(tensor, number, 0, 0)  # none, if it lacks that level
        return (members, 0) if len(members) else (tensor, None)

    def closed(tensor: Tensor, axis: int | None, number: int) -> Tensor:
        if axis is None:
            return tensor
        # Its views need the members to be outermost in memory.
        return torch._add_batch_dim(tensor.movedim(axis, 0).contiguous(), 0, number)

    for number in range(1, _MOST_LEGACY_LEVELS):
        inputs = [opened(tensor, number) for tensor in tensors]
        if any(axis is not None for _, axis in inputs):
            return [closed(*result, number) for result in _run_mapped(run, inputs, may_refuse)]
    raise Refusal("the batch of gradients is empty", "leave out that call")


def _run_with_tangents(
    run: Run, tensors: Tensors, below: Callable[[Run, Tensors], Tensors], may_refuse: bool
) -> list[tuple[Tensor, Tensor | None]]:
    """Each result, with its tangent if it has one."""
    primals, tangents = zip(*map(forward_ad.unpack_dual, tensors), strict=True)
    pairs = zip(primals, tangents, strict=True)
    given = [tangent.to(primal) for primal, tangent in pairs if tangent is not None]
    if not given:
        return [(result, None) for result in below(run, tensors)]
    derived = _derived(run).with_tangents(tuple(tangent is not None for tangent in tangents))
    results = below(run._replace(loop=derived.loop), [*primals, *given])
    found = iter(results[len(derived.results) :])
    each = [next(found) if has_one else None for has_one in derived.results]
    duals = [*zip(results, each, strict=False)]
    if may_refuse and not gpu.is_capturing() and any(itertools.starmap(_has_own_nan, duals)):
        raise MET_NAN.copy()
    return duals


def _has_own_nan(value: Tensor, tangent: Tensor | None) -> bool:
    """At a singular point, PyTorch's forward rule may be finite where a kernel's is not."""
    if tangent is None or not in_any_member(tangent.sum().isnan()):
        return False
    return bool(in_any_member((tangent.isnan() & ~value.isnan()).sum() > 0))


def _as_duals(pairs: list[tuple[Tensor, Tensor | None]]) -> Tensors:
    return [t if tangent is None else forward_ad.make_dual(t, tangent) for t, tangent in pairs]


def _run_below(level: Any, may_refuse: bool, run: Run, tensors: Tensors) -> Tensors:
    """For a level of `grad` or `jvp`, which knows nothing of the results as yet."""
    number = level.level()
    inner = [_functorch._unwrap_for_grad(tensor, number) for tensor in tensors]
    with level.lower():
        results = descend(run, inner, may_refuse)
    return [_functorch._wrap_for_grad(result, number) for result in results]


def _through_jvp(level: Any, run: Run, tensors: Tensors, may_refuse: bool) -> Tensors:
    below = functools.partial(_run_below, level, may_refuse)
    return _as_duals(_run_with_tangents(run, tensors, below, may_refuse))


def _through_grad(level: Any, run: Run, tensors: Tensors, may_refuse: bool) -> Tensors:
    tensors = [*map(level._cptr.lift, tensors)]
    loop, wanted = _derived(run), tuple(tensor.requires_grad for tensor in tensors)
    # torch.func keeps the stages of a gradient differentiable, though few are differentiated.
    expects_backward = any(wanted) and torch.is_grad_enabled() and not loop.is_stage
    if not expects_backward or loop.has_opaque_backward:
        return _attached(_Known(run, _run_below(level, may_refuse, run, tensors)), tensors)
    taped = run._replace(loop=loop.with_tape(wanted))
    known = _Known(taped, _run_below(level, may_refuse, taped, tensors), without_tape=run)
    return _attached(known, tensors)[: len(loop.result_axes)]


def _through_duals(run: Run, tensors: Tensors, may_refuse: bool) -> Tensors:
    """Autograd is on the same level, and its backward must see the tangents too."""
    below = functools.partial(descend, may_refuse=may_refuse)
    results, tangents = zip(*_run_with_tangents(run, tensors, below, may_refuse), strict=True)
    primals = [forward_ad.unpack_dual(tensor).primal for tensor in tensors]
    attached = _attached(_Known(run, [result.detach() for result in results], tensors), primals)
    return _as_duals([*zip(attached, tangents, strict=True)])


_BY_TRANSFORM = {
    _functorch.TransformType.Vmap: _through_vmap,
    _functorch.TransformType.Jvp: _through_jvp,
    _functorch.TransformType.Grad: _through_grad,
}


class _Known(NamedTuple):
    """The results of a run, which have no history on the current level."""

    run: Run
    results: Tensors
    duals: Tensors = ()  # the inputs with their tangents, if those are on the same level
    without_tape: Run | None = None  # if the last results are a tape, the run that they are for


def _attached(known: _Known, inputs: Tensors) -> Tensors:
    if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in inputs):
        return known.results
    with enable_single_level_autograd_function():
        attached: Tensors = _Attach.apply(known, *inputs)  # type: ignore[attr-defined]
    return attached


class _Attach(_SingleLevelFunction):
    """Gives them a backward, on that level alone."""

    @staticmethod
    def forward(ctx: Any, known: _Known, *inputs: Tensor) -> Any:
        ctx.run, results, ctx.duals, ctx.without_tape = known
        ctx.set_materialize_grads(False)
        own = len(_derived(known.without_tape or known.run).result_axes)
        ctx.save_for_backward(*inputs, *results[own:])
        flows = ctx.run.loop.differentiable(tuple(tensor.requires_grad for tensor in inputs))
        ctx.mark_non_differentiable(*itertools.compress(results, map(operator.not_, flows)))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.run.begin_backward()
        needs, saved = ctx.needs_input_grad[1:], ctx.saved_tensors
        inputs, tape = list(ctx.duals or saved[: len(needs)]), saved[len(needs) :]
        own = len(given) - len(tape)
        if ctx.without_tape and all(gradient is None for gradient in given[own:]):
            return None, *_other_backward(
                ctx.without_tape, inputs, needs, [*given[:own]], None, tape
            )
        return None, *_other_backward(ctx.run, inputs, needs, [*given], None)
