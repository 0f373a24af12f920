"""Built-in functions that would fix a free length, in versions that keep it free."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._export.step_list import StepList
from loopfuse._plan.symbolic import SYMBOLS, Span, example_of, span


def _len(items: Any, /) -> Any:
    if isinstance(items, Tensor):
        return items.__len__()
    if isinstance(items, Span):
        return items.size
    return items.size() if isinstance(items, StepList) else len(items)


def _int(*args: Any, **kwargs: Any) -> Any:
    is_symbol = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
    return torch.sym_int(args[0]) if is_symbol else int(*args, **kwargs)


def _list(items: Any = (), /) -> Any:
    return items.copy() if isinstance(items, StepList) else list(items)


def _sum(items: Any, /, start: Any = 0) -> Any:
    if not isinstance(items, StepList) or (block := items.as_tensor()) is None:
        return sum(items, start)
    return start + block.sum(0, dtype=torch.result_type(block, start))


def _float(*args: Any) -> Any:
    return torch.sym_float(*args) if args and isinstance(args[0], SYMBOLS) else float(*args)


def _isinstance(value: Any, kinds: Any, /) -> bool:
    eager = range(0) if isinstance(value, Span) else example_of(value)
    return isinstance(value, kinds) or isinstance(eager, kinds)


KEEPING_FREE: dict[Any, Callable[..., Any]] = {
    len: _len,
    range: span,
    int: _int,
    float: _float,
    isinstance: _isinstance,
    list: _list,
    sum: _sum,
}
