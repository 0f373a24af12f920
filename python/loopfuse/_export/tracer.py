"""Calls into PyTorch's tracer, and its `scan`, which PyTorch calls a prototype."""

import builtins
import contextlib
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

from loopfuse._plan.symbolic import shape_env
from loopfuse._source.origins import MODULE_CALL, is_library_frame

# Takes the carries, this step's elements and the constants. Gives the next carries and outputs.
Body = Callable[[list[Tensor], list[Tensor], list[Any]], tuple[list[Tensor], list[Tensor]]]

_TRIED_LENGTHS = (3, 4, 5, 2**31 - 1)  # the last is a prime

# An export replaces these with versions that the recorder would not know.
_REPLACED = [
    (builtins, "min", min),
    (builtins, "max", max),
    (math, "pow", math.pow),
    (nn.Module, "__getattr__", nn.Module.__getattr__),
    (nn.Module, "__call__", MODULE_CALL),
]


def _forget_symbols(known: set[Any]) -> None:
    """The exported program would list the ranges of all."""
    ranges = shape_env().var_to_range
    for symbol in ranges.keys() - known:
        del ranges[symbol]


@contextlib.contextmanager
def off_the_record() -> Iterator[None]:
    """What runs in here leaves no node in the exported graph."""
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with contextlib.ExitStack() as stack:
        for mode in reversed(_get_current_function_mode_stack()):
            if not isinstance(mode, DeviceContext):
                stack.callback(_push_mode, _pop_mode())
        for module, name, original in _REPLACED:
            stack.enter_context(mock.patch.object(module, name, original))
        stack.enter_context(disable_proxy_modes_tracing())
        stack.enter_context(shape_env().ignore_fresh_unbacked_symbols())
        stack.callback(_forget_symbols, set(shape_env().var_to_range))
        yield


def allowing_one_step() -> contextlib.AbstractContextManager[Any]:
    """PyTorch would otherwise rule out a size of one, as that of the steps after the first."""
    from torch.fx.experimental import _config

    config: Any = _config
    return config.patch(backed_size_oblivious=True)


def call_module(call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`call(module, ...)`, with its nodes marked as the module's."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
    return tracer.call_module(module, functools.partial(call, module), args, kwargs)


def is_whole_program() -> bool:
    """Whether none of the user's code stands between the tracer and the caller."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library_frame(frame):
        if frame.f_globals["__name__"] == "torch.export._trace":
            return True
        frame = frame.f_back
    return False


def ranges_of_sizes() -> dict[Any, Any]:
    return dict(shape_env().var_to_range)


def conditions_on(length: Any, earlier_ranges: dict[Any, Any]) -> list[str]:
    """What the code has asked of it since then, that some length beyond the shortest would fail."""
    env, symbols = shape_env(), length.node.expr.free_symbols
    deferred = env.deferred_runtime_asserts.get(None, [])
    claims = [each.expr for each in (*env.guards, *deferred) if each.expr.free_symbols & symbols]
    for symbol in symbols & earlier_ranges.keys():
        now, before = env.var_to_range[symbol], earlier_ranges[symbol]
        claims += [symbol >= now.lower] if now.lower > before.lower else []
        claims += [symbol <= now.upper] if now.upper < before.upper else []
    return [
        str(claim.subs(dict.fromkeys(symbols, "length")))
        for claim in claims
        if any(str(claim.subs(dict.fromkeys(symbols, size))) == "False" for size in _TRIED_LENGTHS)
    ]


def by_additions(size: Any) -> Any:
    """PyTorch would trace a sum from off the record with a function that it cannot save."""
    if not (isinstance(size, torch.SymInt) and size.node.expr.is_Add):
        return size
    terms = (shape_env().create_symintnode(term, hint=None) for term in size.node.expr.args)
    return functools.reduce(operator.add, terms)


def any_count() -> Any:
    """A symbol for every integer from zero on. Call it off the record."""
    from torch.fx.experimental.symbolic_shapes import constrain_range

    count = shape_env().create_unbacked_symint()
    constrain_range(count, min=0)
    return count


def surely(claim: Any) -> bool:
    """Whether it holds at all sizes. Unlike `bool`, it adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(claim)


def _as_operand(value: Any) -> Any:
    if isinstance(value, torch.SymFloat):
        return torch.ops.aten.scalar_tensor.default(value, dtype=torch.float64)
    return by_additions(value)


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def memory_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def _unaliased(values: list[Any]) -> list[Any]:
    """No two operands of a scan may share their memory."""
    seen, result = set(), []
    for value in values:
        memory = memory_of(value) if isinstance(value, Tensor) else None
        result.append(value.clone() if memory is not None and memory in seen else value)
        seen.add(memory)
    return result


def _without_derivative(results: Sequence[Tensor], operands: Sequence[Any]) -> list[Tensor]:
    """Makes a gradient raise, in the place of being cut in silence.

    `aten::copy` has no derivative. Each result is copied into a zero that depends on all operands.
    """
    tensors = [x for x in operands if isinstance(x, Tensor) and _is_inexact(x)]
    if not tensors:
        return list(results)
    empty_sums = [tensor.unsqueeze(-1).narrow(-1, 0, 0).abs().sum() for tensor in tensors]
    zero = torch.stack([each.float().cpu() for each in empty_sums]).sum()
    copy = torch.ops.aten.copy.default
    return [copy(zero.to(x).expand_as(x).contiguous(), x) if _is_inexact(x) else x for x in results]


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def may_want_gradients() -> bool:
    return torch.is_grad_enabled() and not torch.onnx.is_in_onnx_export()


def scan(
    body: Body, firsts: Sequence[Tensor], sequences: Sequence[Tensor], constants: Sequence[Any]
) -> tuple[list[Tensor], list[Tensor]]:
    """The last carries, and the outputs with a time axis. It needs at least one sequence.

    `body` may use no tensor and no free size but those that it is given. There are no gradients:
    PyTorch's fail on many steps, and would be worked out even for a conversion to ONNX.
    """
    from torch._higher_order_ops.scan import scan_op

    carried, changing = len(firsts), len(firsts) + len(sequences)

    def step(*values: Any) -> list[Tensor]:
        pairs = zip(values[changing:], constants, strict=True)
        own = [x.item() if isinstance(like, torch.SymFloat) else x for x, like in pairs]
        nexts, outputs = body(list(values[:carried]), list(values[carried:changing]), own)
        return [*map(_own_copy, nexts), *map(_own_copy, outputs)]

    given = [*firsts, *sequences, *map(_as_operand, constants)]
    operands = _unaliased([x.detach() if isinstance(x, Tensor) else x for x in given])
    starts = [tensor.contiguous() for tensor in operands[:carried]]
    results = scan_op(step, starts, operands[carried:changing], tuple(operands[changing:]))
    if not torch.onnx.is_in_onnx_export():
        results = _without_derivative(results, given)
    return list(results[:carried]), list(results[carried:])
