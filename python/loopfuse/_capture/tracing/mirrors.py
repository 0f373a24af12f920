"""Integers in 0-d tensors that Python can work out ahead, such as `offset += sizes[t]`.

The kernel still computes such a tensor. Its *mirror* is a scalar with the same value, which can
serve as a position or as the end of a slice.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.buffers import Buffers
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.reads import Read
from loopfuse._plan.recording import CPU, Call, Ref, operands_of, replay
from loopfuse._plan.scalars import Scalar, is_late, value_of, varies

_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
}
_COPIED_ARGUMENT = {"clone": "self", "_to_copy": "self", "copy": "src", "fill": "value"}
# None of these can raise at a later step.
_COUNTING = {
    f"aten::{name}"
    for name in (
        "lt", "le", "gt", "ge", "eq", "ne", "sum", "count_nonzero", "add", "sub", "unbind",
        "select", "_to_copy", "bitwise_and", "bitwise_not",
    )
}  # fmt: skip
_LONGEST_TABLE = 4096


class _Unknown(Exception):
    """The tensor has no mirror."""


def _wrapping(function: Callable[..., int], dtype: torch.dtype, *operands: int) -> int:
    least = torch.iinfo(dtype).min
    return (function(*operands) - least) % (-2 * least) + least


def _replayed(
    calls: list[Call], dtypes: dict[int, torch.dtype], wanted: int, *operands: Any
) -> int:
    pairs = zip(dtypes.items(), operands, strict=True)
    values = {i: torch.as_tensor(operand, dtype=dtype, device=CPU) for (i, dtype), operand in pairs}
    return int(replay(calls, values)[wanted])


class Mirrors:
    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._world = buffers, buffers.world
        self._recorder, self._recording = buffers.recorder, buffers.recorder.recording
        self._states: dict[int, tuple[Read, Scalar]] = {}  # that the step found, by their tensor
        self._tables: dict[int, Read] = {}  # that counts are made of
        self._results: dict[int, Any] = {}  # by the position of the call

    def of(self, tensor: Tensor, may_be_fixed: bool = False) -> Any:
        """The tensor's value, if it changes with the step in a way that is known ahead."""
        if self._world.hints.is_exported:
            return None
        if (element := self._buffers.as_number(tensor)) is not None:
            return element
        try:
            number = self._value(Ref(self._recorder.index(tensor)), len(self._recording.calls))
        except _Unknown:
            number = self._count(self._recorder.index(tensor))
        return number if varies(number) or may_be_fixed else None

    def _count(self, tensor: int) -> Scalar | None:
        """For `(lengths > t).sum()`: a launch has PyTorch work it out for each step."""
        recording, world = self._recording, self._world
        info = recording.tensors[tensor]
        if info.shape != () or info.dtype is not torch.int64:
            return None
        calls = recording.calls_needed_for([tensor])
        if not calls or any(call.name not in _COUNTING for call in calls):
            return None
        inputs = sorted(operands_of(calls).difference(*(call.results for call in calls)))
        operands, tables = [], {}
        for index in inputs:
            read = world.outside.get(id(self._recorder.sample(index)))
            if index in self._recorder.numbers and not is_late(self._recorder.numbers[index]):
                operands.append(self._recorder.numbers[index])
            elif read is not None and self._is_table(read):
                operands.append(Scalar(read.real, False, read=read.index))
                tables[index] = read
            else:
                return None
        if not any(map(varies, operands)):
            return None
        self._tables |= tables
        dtypes = {index: recording.tensors[index].dtype for index in inputs}
        with self._recorder.outside_the_step():
            number: Scalar = world.compute(
                functools.partial(_replayed, calls, dtypes, tensor), *operands
            )
        return number

    def _is_table(self, read: Read) -> bool:
        is_short = read.real.is_cpu and read.real.numel() <= _LONGEST_TABLE
        is_fixed = not read.is_picked and read.path not in self._world.hints.unmirrored
        is_table = is_short and is_fixed and read.real.dtype in (torch.int32, torch.int64)
        return is_table and not self._world.may_be_mapped(read)

    def close(self, nexts: dict[int, int]) -> None:
        """Tell each state's mirror what the following step sees. `nexts` are the carries."""
        hints, waiting = self._world.hints, set(self._states)
        indexed = {id(buffer.base) for buffer in self._buffers.all.values()}
        for tensor, read in self._tables.items():
            if tensor in nexts or id(read.seen) in indexed:  # so steps may change it
                hints.unmirrored.add(read.path)
                raise RecordAgain
        while waiting:
            known, tensor = set(self._states), waiting.pop()
            read, scalar = self._states[tensor]
            if tensor not in nexts:
                scalar.next = scalar
                continue
            try:
                scalar.next = self._value(Ref(nexts[tensor]), len(self._recording.calls))
            except _Unknown:
                hints.unmirrored.add(read.path[:-1])
                raise RecordAgain from None
            if not scalar.varies:
                hints.counters.add(read.path)
                raise RecordAgain
            waiting |= self._states.keys() - known

    def _value(self, argument: Any, calls: int) -> Any:
        """Of a call's argument, after so many calls."""
        if type(argument) is int:
            return argument
        if not isinstance(argument, Ref):
            raise _Unknown
        tensor, root = argument.index, self._recording.root
        info = self._recording.tensors[tensor]
        is_plain_number = (info.shape, info.device.type, info.root) == ((), "cpu", tensor)
        if not is_plain_number or info.dtype not in (torch.int32, torch.int64):
            raise _Unknown
        for position in reversed(range(calls)):
            call = self._recording.calls[position]
            if tensor in call.results or call.target == tensor:
                if position not in self._results:
                    self._results[position] = self._result(position)
                return self._results[position]
            if call.target is not None and root(call.target) == tensor:
                raise _Unknown
        return self._input(tensor)

    def _result(self, position: int) -> Any:
        call = self._recording.calls[position]
        name, arguments = call.name.removeprefix("aten::").removesuffix("_"), call.arguments
        dtype = self._recording.tensors[
            call.results[0] if call.target is None else call.target
        ].dtype
        if name in _COPIED_ARGUMENT:
            copied = self._value(arguments[_COPIED_ARGUMENT[name]], position)
            if dtype is torch.int64:
                return copied
            return self._world.compute(functools.partial(_wrapping, int, dtype), copied)
        if name not in _ARITHMETIC or arguments.get("alpha", 1) != 1:
            raise _Unknown
        operands = [self._value(arguments[key], position) for key in ("self", "other")]
        if any(type(n) is int and _wrapping(int, dtype, n) != n for n in operands):
            raise _Unknown
        function = functools.partial(_wrapping, _ARITHMETIC[name], dtype)
        return self._world.compute(function, *operands)

    def _input(self, tensor: int) -> Any:
        world, stand_in = self._world, self._recorder.sample(tensor)
        number = self._recorder.numbers.get(tensor) or self._buffers.as_number(stand_in)
        if type(value_of(number)) is int:
            return number
        read = world.outside.get(id(stand_in))
        if read is None or read.is_picked or read.path in world.hints.unmirrored:
            raise _Unknown
        if tensor not in self._states:
            with self._recorder.paused():
                value = world.add_read(read, "int({parent})", "int", int(stand_in))
            value.seen = Scalar(value.real, value.path in world.hints.counters, read=value.index)
            self._states[tensor] = value, value.seen
        return self._states[tensor][1]
