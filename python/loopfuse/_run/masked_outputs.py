"""Tells the core which outputs are wanted at some steps only, so that it can skip their work."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._plan.recording import BRANCH, Call, Recording, Ref, map_nested, take_branch

# For an output that one side of an alternating branch makes: the condition, and which side.
Masks = Mapping[int, tuple[int, bool]]


def _zeros_like(self: Tensor) -> Tensor:
    return torch.zeros_like(self)


def _renamed(recording: Recording, names: Mapping[int, int]) -> list[Call]:
    def rename(value: Any) -> Any:
        return Ref(names.get(value.index, value.index)) if isinstance(value, Ref) else value

    return [
        replace(
            call,
            arguments={name: map_nested(rename, x) for name, x in call.arguments.items()},
            results=[names.get(result, result) for result in call.results],
            target=None if call.target is None else names.get(call.target, call.target),
        )
        for call in recording.calls
    ]


def with_masked_outputs(recording: Recording, masks: Masks) -> Recording:
    """Each such output keeps its number, and is zero at the other steps."""
    if not masks:
        return recording
    names = {output: len(recording.tensors) + i for i, output in enumerate(masks)}
    tensors = [*recording.tensors, *(recording.tensors[output] for output in masks)]
    tensors = [replace(info, root=names.get(info.root, info.root)) for info in tensors]
    calls = _renamed(recording, names)
    for output, (condition, is_yes) in masks.items():
        line = next(call.line for call in recording.calls if output in call.results)
        value, zeros = Ref(names[output]), Ref(len(tensors))
        tensors[output] = replace(tensors[output], root=output)
        tensors.append(replace(tensors[output], root=zeros.index))
        yes, no = (value, zeros) if is_yes else (zeros, value)
        sides = {"condition": Ref(condition), "yes": yes, "no": no}
        calls.append(Call("aten::zeros_like", {"self": value}, [zeros.index], _zeros_like, line))
        calls.append(Call(BRANCH, sides, [output], take_branch, line))
    return Recording(tensors, calls)
