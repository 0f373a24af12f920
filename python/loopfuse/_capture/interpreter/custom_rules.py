"""Records the `backward` and the `jvp` of a custom autograd.Function, for any gradient or tangent.

They are recorded with gradients on, as PyTorch runs them for a second derivative. Where that could
change what they do, they are *opaque*: recorded with gradients off, for a first derivative only.
"""

from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter import objects
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._errors import Refusal
from loopfuse._plan.recording import operands_of, tensors_in

_ONCE_DIFFERENTIABLE = torch.autograd.function.once_differentiable(print).__code__


def are_differentiable(recorder: Recorder) -> bool:
    is_opaque = recorder.hints.has_opaque_rules or recorder.differentiates
    return recorder.tracks_grad and not is_opaque and not recorder.captures_unknown


def make_opaque(recorder: Recorder) -> None:
    if are_differentiable(recorder):
        recorder.hints.has_opaque_rules = True
        raise RecordAgain


def is_grad_enabled(interpreter: Interpreter) -> bool:
    if interpreter.world.is_in_backward:
        make_opaque(interpreter.recorder)
    return torch.is_grad_enabled()


def _copy(self: Tensor) -> Tensor:
    return self.clone()


def as_outputs(recorder: Recorder, parts: list[Tensor], args: tuple[Any, ...]) -> list[Tensor]:
    """Copies of what forward has returned. If a rule reads one, that is where its history is."""
    outputs = []
    for part in parts:
        is_argument = any(part is arg for arg in args)
        if are_differentiable(recorder) and part.is_floating_point() and not is_argument:
            if not recorder.is_new(part):
                make_opaque(recorder)
            outputs.append(recorder.record_function("loopfuse::output", _copy, self=part))
            recorder.alias(part, outputs[-1])
        else:
            outputs.append(part.clone())
    return outputs


def _placeholders(recorder: Recorder, tensors: list[Tensor]) -> list[Tensor]:
    with recorder.paused():
        made = [torch.ones_like(tensor) for tensor in tensors]
    recorder.add_call("loopfuse::cotangents", {}, [*map(recorder.register, made)], list)
    return made


class Rules:
    """Of one call. Each method gives some arguments of `loopfuse::custom`."""

    def __init__(
        self,
        interpreter: Interpreter,
        kind: Any,
        context: Any,
        args: tuple[Any, ...],
        outputs: list[Tensor],
    ) -> None:
        self._interpreter, self._recorder = interpreter, interpreter.recorder
        self._kind, self._context, self._args, self._outputs = kind, context, args, outputs
        self._is_float = context.needs_input_grad

    def backward(self) -> dict[str, Any]:
        cotangents = _placeholders(self._recorder, self._outputs)
        gradients = self._call("backward", cotangents)
        if len(gradients) < len(self._args):
            raise Refusal(
                f"the backward of {self._kind.__name__} returns too few gradients",
                "return a gradient, or None, for each argument",
            )
        pairs = []
        for arg, gradient, is_float in zip(self._args, gradients, self._is_float, strict=False):
            if is_float and gradient is not None:
                pairs.append((arg, gradient))
            elif is_float and self._recorder.transforms.has_tangents:
                pairs.append((arg, torch.zeros_like(arg)))  # it may still have a tangent
        return {
            "cotangents": cotangents,
            "inputs": [arg for arg, _ in pairs],
            "gradients": [gradient for _, gradient in pairs],
        }

    def forward_mode(self) -> dict[str, Any]:
        flagged = [*zip(self._args, self._is_float, strict=True)]
        placeholders = _placeholders(self._recorder, [arg for arg, is_float in flagged if is_float])
        each = iter(placeholders)
        self._context.saved_tensors = self._context.saved_for_forward
        found = self._call("jvp", [next(each) if is_float else None for _, is_float in flagged])
        tangents = [
            torch.zeros_like(output) if tangent is None else tangent.to(output.dtype)
            for output, tangent in zip(self._outputs, found, strict=False)
        ]
        if [t.shape for t in tangents] != [output.shape for output in self._outputs]:
            raise Refusal(
                f"the jvp of {self._kind.__name__} does not fit its results",
                "return a tangent of the same shape for each",
            )
        return {"input_tangents": placeholders, "tangents": tangents}

    def _effects(self) -> tuple[int, ...]:
        elements = sum(len(buffer.entries) for buffer in self._interpreter.buffers.all.values())
        return *self._interpreter.effects(), elements, len(self._recorder.value_reads)

    def _call(self, name: str, given: list[Any]) -> list[Any]:
        interpreter, recorder, world = self._interpreter, self._recorder, self._interpreter.world
        before, draws = self._effects(), len(recorder.draws)
        first_call = len(recorder.recording.calls)
        rule = objects.attribute(interpreter, self._kind, name)
        if getattr(rule, "__code__", None) is _ONCE_DIFFERENTIABLE:
            make_opaque(recorder)
            rule = objects.attribute(interpreter, rule, "__wrapped__")
        was_in_backward, world.is_in_backward = world.is_in_backward, True
        with torch.set_grad_enabled(are_differentiable(recorder)):
            copies = [None if tensor is None else tensor.clone() for tensor in given]
            found = interpreter.call(rule, self._context, *copies)
            self._check_differentiable(first_call, found)
        world.is_in_backward = was_in_backward
        where = f"the {name} of {self._kind.__name__}"
        if len(recorder.draws) > draws:
            advice = "draw them in its forward, and save them"
            raise Refusal(f"{where} draws random numbers", advice, only_warns=True)
        if self._effects() != before:
            raise Refusal(
                f"{where} has side effects, or branches on a tensor",
                "compute only derivatives there, and choose with torch.where",
            )
        return list(iterate(interpreter, found)) if isinstance(found, tuple) else [found]

    def _check_differentiable(self, first_call: int, found: Any) -> None:
        recorder = self._recorder
        calls = recorder.recording.calls[first_call:]
        turns_gradients_off = not all(call.grad_enabled for call in calls)
        has_edit = any(call.target is not None for call in calls)
        may_edit_unseen = has_edit and any(call.name == "aten::detach" for call in calls)
        # The core ties each result to its own history alone, and only if it is real.
        read = operands_of(calls).union(map(recorder.index, tensors_in(found)))
        reads_sibling = len(self._outputs) > 1 and any(
            recorder.index(output) in read for output in self._outputs
        )
        is_complex = any(output.is_complex() for output in self._outputs)
        if turns_gradients_off or may_edit_unseen or reads_sibling or is_complex:
            make_opaque(recorder)
