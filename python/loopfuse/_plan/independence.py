"""A derivative inside a step sees only that step. Its inputs must not lead back to the target."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from loopfuse._errors import Line, Refusal

THROUGH_HISTORY = (
    "a derivative inside the step also goes through what was computed before the step",
    "detach the state first, or use torch.func.grad, which holds all else fixed",
)


def reaches(outputs: Iterable[Tensor], target: Tensor) -> bool:
    """Whether backward from the outputs would get to the target."""
    outputs = list(outputs)
    pending: list[Any] = [(output.grad_fn, output.output_nr) for output in outputs]
    made_by: Any = target.grad_fn
    seen = set()
    while pending and target.requires_grad:
        node, position = pending.pop()
        if node is None:
            continue
        if getattr(node, "variable", None) is target or (node, position) == (
            made_by,
            target.output_nr,
        ):
            return True
        if node not in seen:
            seen.add(node)
            pending += node.next_functions
    return any(output is target for output in outputs)


class Independence(NamedTuple):
    reads: Sequence[int]  # that all give the target
    others: set[int]  # the inputs that the derivative also goes through
    line: Line

    def check(self, values: Sequence[Any], inputs: Mapping[int, Tensor]) -> None:
        """`values` are what the guard has read."""
        target, *twins = (values[read] for read in self.reads)
        if target._backward_hooks:
            reason = "a derivative inside the step is about a tensor that has a hook"
            raise Refusal(reason, "apply the hook's function to the derivative", self.line)
        others = [inputs[tensor] for tensor in self.others if tensor in inputs]
        if any(twin is not target for twin in twins) or reaches(others, target):
            raise Refusal(*THROUGH_HISTORY, self.line)
