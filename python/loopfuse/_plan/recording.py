"""One step of a loop as a list of ATen calls: what the core compiles, and PyTorch can replay."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse._errors import Line
from loopfuse._plan.extents import Extent, resized

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
BRANCH = "loopfuse::branch"  # the call that picks between the results of two alternating branches
THROUGH_HALF = "loopfuse::through_half"  # a cast that rounds even where halves are widened
CURVATURES = "loopfuse::curvatures"  # of a spline, which has no kernel
SPLITS_TIES = torch.__version__ >= "2.14.0.dev0"  # see src/lower/recording.h


@dataclass(frozen=True)
class Ref:
    """A tensor of a recording."""

    index: int


@dataclass
class TensorInfo:
    dtype: torch.dtype
    shape: tuple[int, ...]
    root: int  # the tensor whose memory it views, or itself
    name: str = ""
    device: torch.device = CPU
    is_sparse: bool = False
    is_weight: bool = False

    @property
    def kernel_dtype(self) -> torch.dtype:
        """Kernels hold every integer as int64, and those that take halves hold them as float32."""
        if self.dtype in HALVES:
            return torch.float32
        is_narrow = self.dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)
        return torch.int64 if is_narrow else self.dtype


def refs_in(value: Any) -> Iterator[int]:
    if isinstance(value, Ref):
        yield value.index
    elif isinstance(value, list | tuple):
        for item in value:
            yield from refs_in(item)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [map_nested(function, item) for item in value]
    return function(value)


def _looked_up(nested: Any, values: dict[int, Tensor]) -> Any:
    return map_nested(lambda x: values.get(x.index) if isinstance(x, Ref) else x, nested)


@dataclass
class Call:
    name: str  # such as "aten::addmm"
    arguments: dict[str, Any]  # every one of the schema, with a Ref for each tensor
    results: list[int]
    function: Callable[..., Any]  # takes the arguments by name
    line: Line
    grad_enabled: bool = True
    target: int | None = None  # the tensor that it edits in place
    is_replayed: bool = True  # false inside a custom function, which a replay calls as a whole
    extents: Sequence[Extent] = ()  # of its tensors and integers

    def operands(self) -> Iterator[int]:
        yield from refs_in(list(self.arguments.values()))
        yield from (extent.tensor for extent in self.extents)

    def run(self, values: dict[int, Tensor]) -> list[Tensor]:
        """In PyTorch, on the tensors in `values`."""
        arguments = self.arguments.copy()
        if self.extents:
            sizes = {extent.witness: int(values[extent.tensor]) for extent in self.extents}
            arguments = {name: resized(value, sizes) for name, value in arguments.items()}
        for name, value in self._with_tensors:
            is_single = type(value) is Ref
            arguments[name] = values.get(value.index) if is_single else _looked_up(value, values)
        return tensors_in(self.function(**arguments))

    @functools.cached_property
    def _with_tensors(self) -> list[tuple[str, Any]]:
        """Found once, since a host call runs at every step."""
        return [(name, value) for name, value in self.arguments.items() if [*refs_in(value)]]

    def is_movable(self) -> bool:
        """Whether PyTorch can run it apart from the rest of the step, under `vmap`."""
        is_plain = self.name.startswith("aten::") or self.name in (BRANCH, THROUGH_HALF, CURVATURES)
        return self.is_replayed and is_plain and not self.extents

    def can_be_hosted(self) -> bool:
        """Whether it does the same on copies of its tensors, and has dense gradients."""
        reads_layout = self.name.startswith(("aten::as_strided", "loopfuse::"))
        is_sparse = any(self.arguments.get(name) is True for name in ("sparse", "sparse_grad"))
        return not (reads_layout or is_sparse or self.extents)


def operands_of(calls: Iterable[Call]) -> set[int]:
    return {tensor for call in calls for tensor in call.operands()}


def results_of(calls: Iterable[Call]) -> set[int]:
    return {tensor for call in calls for tensor in call.results}


class Role(IntEnum):
    INVARIANT = 0
    SEQUENCE = 1
    CARRY = 2


class Input(NamedTuple):
    tensor: int
    role: Role
    next: int = -1
    detached: bool = False  # it never has a gradient
    is_users: bool = False  # its memory is the user's


def _for_core(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return float(value)
    return value if isinstance(value, Ref | int | float | complex | str) else None


@dataclass
class Recording:
    tensors: list[TensorInfo] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def root(self, tensor: int) -> int:
        return self.tensors[tensor].root

    def extents(self) -> list[Extent]:
        return sorted({extent for call in self.calls for extent in call.extents})

    def edited_roots(self, first_call: int = 0) -> set[int]:
        later = self.calls[first_call:]
        return {self.root(call.target) for call in later if call.target is not None}

    def edits_of(self, root: int) -> list[Call]:
        return [c for c in self.calls if c.target is not None and self.root(c.target) == root]

    def calls_needed_for(self, tensors: Iterable[int], given: Iterable[int] = ()) -> list[Call]:
        """The calls that the final values of `tensors` depend on, not looking behind `given`."""
        known = set(given)
        needed = set(tensors) - known
        roots = {self.root(tensor) for tensor in needed}
        calls = []
        for call in reversed(self.calls):
            edits = call.target is not None and self.root(call.target) in roots
            if edits or needed.intersection(call.results):
                calls.append(call)
                needed.update(set(call.operands()) - known)
                roots.update(self.root(tensor) for tensor in call.operands())
        return calls[::-1]

    def dependents(self, sources: Iterable[int]) -> set[int]:
        """The tensors that `sources` can influence within the step."""
        roots = {self.root(tensor) for tensor in sources}
        for call in self.calls:
            if any(self.root(tensor) in roots for tensor in call.operands()):
                changed = call.results if call.target is None else [call.target]
                roots.update(self.root(tensor) for tensor in changed)
        return {index for index, info in enumerate(self.tensors) if info.root in roots}

    def for_core(self, inputs: Sequence[Input], outputs: Sequence[int]) -> tuple[Any, ...]:
        """As src/bindings/convert.cpp reads it."""
        tensors = [
            ("sparse" if i.is_sparse else _for_core(i.dtype), i.shape, i.name, i.root, i.is_weight)
            for i in self.tensors
        ]
        described = [
            (
                call.name,
                [(name, map_nested(_for_core, value)) for name, value in call.arguments.items()],
                call.results,
                call.grad_enabled,
                call.line.number,
                -1 if call.target is None else call.target,
                call.is_movable(),
                call.can_be_hosted(),
            )
            for call in self.calls
        ]
        return (
            tensors,
            described,
            [(i.tensor, int(i.role), i.next, i.detached) for i in inputs],
            outputs,
            SPLITS_TIES,
            self.extents(),
        )


def take_branch(condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    if torch._C._functorch.is_batchedtensor(condition):
        return torch.where(condition, yes, no)
    return yes if condition else no


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    items = result if isinstance(result, list | tuple) else []
    return [item for item in items if isinstance(item, Tensor)]


def replay(calls: list[Call], values: dict[int, Tensor]) -> dict[int, Tensor]:
    """Run the calls in PyTorch, adding their results to `values`."""
    for call in calls:
        if call.is_replayed:
            with torch.set_grad_enabled(call.grad_enabled and torch.is_grad_enabled()):
                results = call.run(values)
            values.update(zip(call.results, results, strict=False))
    return values
