"""Makes a step's recorded calls again, for the tracer to see."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from loopfuse._export.tracer import by_additions
from loopfuse._plan.extents import padded, resized
from loopfuse._plan.recording import BRANCH, Call, Recording, Ref, map_nested, tensors_in

_VIEWS = ("aten::view", "aten::_unsafe_view")


def _prefix(self: Tensor, dim: int, size: Any) -> Tensor:
    torch._check(size <= self.size(dim))
    return self.narrow(dim, 0, size).clone(memory_format=torch.contiguous_format)


# In the place of functions that look at values, or at sizes that depend on them.
_TRACEABLE: dict[str, Callable[..., Any]] = {
    BRANCH: lambda condition, yes, no: torch.where(condition.to(yes.device), yes, no),
    "loopfuse::prefix": _prefix,
    "loopfuse::unprefix": lambda self, dim, size: padded(self, dim, size),
}


def free_sizes_in(calls: Iterable[Call]) -> dict[Any, Any]:
    """Those among their arguments, by their formulas."""
    found: list[Any] = []
    for call in calls:
        map_nested(found.append, list(call.arguments.values()))
    symbols = (value for value in found if isinstance(value, torch.SymInt | torch.SymFloat))
    return {symbol.node.expr: symbol for symbol in symbols}


class Replay:
    def __init__(
        self, recording: Recording, values: dict[int, Tensor], sizes: dict[Any, Any] | None = None
    ) -> None:
        """`sizes` stand for the free ones, as `free_sizes_in` has them, and for witnesses."""
        self._recording, self.values, self._sizes = recording, values, sizes or {}
        self._edited = recording.edited_roots()

    def run(self, calls: Iterable[Call]) -> dict[int, Tensor]:
        for call in calls:
            if call.is_replayed:
                self.values.update(zip(call.results, tensors_in(self._call(call)), strict=False))
        return self.values

    def _witnesses(self, call: Call) -> dict[int, Any]:
        for witness, tensor, _ in call.extents:
            if witness not in self._sizes:
                self._sizes[witness] = self.values[tensor].item()
                torch._check(self._sizes[witness] >= 1)
        return {witness: self._sizes[witness] for witness, _, _ in call.extents}

    def _call(self, call: Call) -> Any:
        witnesses = self._witnesses(call)

        def argument(value: Any) -> Any:
            if isinstance(value, Ref):
                tensor = self.values.get(value.index)
                is_cut = not call.grad_enabled and value.index != call.target
                return tensor.detach() if tensor is not None and is_cut else tensor
            if isinstance(value, torch.SymInt | torch.SymFloat):
                value = (
                    self._sizes[expr]
                    if (expr := value.node.expr) in self._sizes
                    else by_additions(value)
                )
            return resized(value, witnesses)

        arguments = {name: map_nested(argument, value) for name, value in call.arguments.items()}
        is_reshape = call.name in _VIEWS and "size" in arguments
        if is_reshape and self._recording.root(call.results[0]) not in self._edited:
            return arguments["self"].reshape(arguments["size"])  # a scan has its own strides
        return _TRACEABLE.get(call.name, call.function)(**arguments)
