"""What rewritten code calls, besides `resolve`."""

import functools
import itertools
import sys
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

from torch import Tensor, nn

from loopfuse._capture.record import MOST_LAYERS_WITH_DATA
from loopfuse._driver.consumers import is_rewritten_generator
from loopfuse._driver.state_probe import SHORTEST_TIME_LOOP
from loopfuse._driver.unfused import unfused_items
from loopfuse._errors import Refusal
from loopfuse._export.step_list import StepList
from loopfuse._plan.lazy_calls import lazy_version
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream, stream_of
from loopfuse._plan.symbolic import is_exporting, is_free, span
from loopfuse._rewrite import functional

Resolve = Callable[[Any], Any]

_IN_COMPREHENSION = Refusal(
    "it is a short generator expression, or a kind of comprehension that is not fused",
    "write it as a `for` statement that appends to a list",
    only_warns=True,
)


def comprehension_items(site: Site, iterable: Any) -> Any:
    return unfused_items(site, iterable, _IN_COMPREHENSION)


def without_our_names(variables: dict[str, Any] | list[str]) -> Any:
    """What `locals()` or `dir()` would have given before the rewrite."""
    kept = [name for name in variables if not name.startswith("_lf_")]
    return {name: variables[name] for name in kept} if isinstance(variables, dict) else kept


def _realised(value: Any) -> Any:
    return value.realise() if isinstance(value, Stream) else value


def started(iterable: Any) -> Any:
    """A generator expression takes hold of its first iterable as it is made, not as it runs."""
    stream = stream_of(iterable)
    if not isinstance(iterable, Stream | Tensor):
        can_wait = stream is not None or isinstance(iterable, nn.Module)
        return iterable if can_wait else iter(iterable)
    if stream is None or stream.is_shorter(SHORTEST_TIME_LOOP):
        return iter(_realised(iterable))
    for column in stream.columns():
        column.hold()
    return stream


def by_source(as_loop: Any, as_written: Any, iterable: Any) -> Any:
    """For a comprehension with no state of its own, which a generator may give it."""
    needs_loop = is_rewritten_generator(iterable) or (is_exporting() and _has_free_length(iterable))
    return as_loop(iterable) if needs_loop else as_written(_realised(iterable))


def _has_free_length(iterable: Any) -> bool:
    stream = stream_of(iterable)
    return stream is not None and is_free(stream.size())


def unzipped(resolve: Resolve, function: Any, rows: Any) -> Any:
    """For `zip(*rows)`."""
    if function is zip and isinstance(rows, StepList):
        return rows.unzipped()
    return resolve(function)(*drained(resolve, rows))


def _may_be_over_time(iterable: Any) -> bool:
    stream = stream_of(iterable)
    if stream is None:
        return is_rewritten_generator(iterable)
    return not stream.is_shorter(MOST_LAYERS_WITH_DATA + 1)


def by_length(as_loop: Any, as_written: Any, iterable: Any) -> Any:
    if _may_be_over_time(iterable):
        return as_loop(started(iterable))
    return as_written(_realised(iterable))


def drained(resolve: Resolve, iterable: Any) -> Any:
    """For `*iterable`."""
    return resolve(functional.as_list)(iterable) if is_rewritten_generator(iterable) else iterable


def _positions(bounds: tuple[Any, ...]) -> range:
    """Those that `islice` takes; none if it would refuse the bounds."""
    is_valid = 1 <= len(bounds) <= 3 and all(
        bound is None or (type(bound) is int and 0 <= bound <= sys.maxsize) for bound in bounds
    )
    return range(sys.maxsize)[slice(*bounds)] if is_valid and bounds[2:] != (0,) else range(0)


def _written_out(callee: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The function in Python that stands for this call, and its arguments."""
    if callee is itertools.product:
        is_plain = all(type(factor) in (range, list, tuple, Tensor) for factor in args)
        return (functional.product, *args) if is_plain and len(args) > 1 else None
    if callee is map and len(args) == 2 and not isinstance(args[0], type | BuiltinFunctionType):
        is_long = _may_be_over_time(args[1])
        return (functional.mapped, args[0], started(args[1])) if is_long else None
    if not args or not is_rewritten_generator(args[0]):
        return None
    items, *rest = args
    if (callee is list or callee is tuple) and not rest:
        return functional.as_list if callee is list else functional.as_tuple, items
    if callee is sum and len(rest) <= 1 and all(isinstance(x, Tensor | int | float) for x in rest):
        return functional.total, *args
    if callee is enumerate and [type(start) for start in rest] in ([], [int]):
        return functional.numbered, *args
    if callee is itertools.islice and (positions := _positions(args[1:])):
        return functional.sliced, items, positions
    return None


def _call_written_out(resolve: Resolve, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    function, *arguments = (not kwargs and _written_out(callee, args)) or (callee, *args)
    return resolve(function)(*arguments, **kwargs)


def consuming(resolve: Resolve, callee: Any) -> Any:
    """`resolve` for `list(...)` and the like, and for the iterators that go straight into them."""
    return functools.partial(_call_written_out, resolve, callee)


def lazily(resolve: Resolve, callee: Any) -> Any:
    """`resolve` for a loop's header, where `zip`, `unbind` and the like give a Stream."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (stream := lazy_version(callee, args, kwargs)) is not None:
            return stream
        return _call_written_out(resolve, callee, *map(_realised, args), **kwargs)

    if callee is range:
        return span if is_exporting() else range
    return callee if callee is super else call


def lazily_in_export(resolve: Resolve, callee: Any) -> Any:
    """For the header of a comprehension with no state, which only an export needs as a loop."""
    return lazily(resolve, callee) if is_exporting() else resolve(callee)
