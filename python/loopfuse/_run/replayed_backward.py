"""A backward from PyTorch, which runs the steps again: slow, but right for any derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from loopfuse._run.autograd_node import Gradients, Run, has_memory
from loopfuse._run.reach import OnePassReach
from loopfuse._session import StepCounts


def backward_by_replay(
    run: Run, inputs: Sequence[Tensor], needs: Sequence[bool], given: Gradients, presence: Gradients
) -> Gradients:
    StepCounts.eager += run.steps
    wanted = [i for i, is_needed in enumerate(needs) if is_needed]
    used = [i for i, gradient in enumerate(given) if gradient is not None]
    inner = OnePassReach(run.steps)

    def replay(*differentiated: Tensor) -> list[Tensor]:
        chosen = dict(zip(wanted, differentiated, strict=True))
        tensors = [chosen.get(i, tensor) for i, tensor in enumerate(inputs)]
        results = run.loop.replay_reached(tensors, run.steps, presence, inner)
        return [results[i] for i in used]

    cotangents: Any = [given[i] for i in used]
    if all(map(has_memory, inputs)):
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad():
            # A view of each, or an input that depends on another would be counted twice.
            leaves = [inputs[i].view_as(inputs[i]) for i in wanted]
            pairs = [p for p in zip(replay(*leaves), cotangents, strict=True) if p[0].requires_grad]
            if not pairs:
                return [None] * len(inputs)
            results, cotangents = zip(*pairs, strict=True)
            found = torch.autograd.grad(
                results, leaves, cotangents, create_graph=create_graph, allow_unused=True
            )
    else:
        found = torch.func.vjp(replay, *(inputs[i] for i in wanted))[1](cotangents)
    if run.reach is not None:
        inner.pass_notes_to(run.reach)
    by_input = dict(zip(wanted, found, strict=True))
    return [by_input.get(i) for i in range(len(inputs))]
