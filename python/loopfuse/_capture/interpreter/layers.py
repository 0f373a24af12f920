"""What the table of library code does for PyTorch's modules."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from loopfuse._capture.interpreter import objects
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import items_of, plain
from loopfuse._errors import Refusal


def recurrent_layer(interpreter: Interpreter, layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """nn.LSTM, nn.GRU or nn.RNN inside a step, unrolled into its cells."""
    get = functools.partial(objects.attribute, interpreter, layer)
    settings = (
        "mode",
        "num_layers",
        "hidden_size",
        "batch_first",
        "bidirectional",
        "proj_size",
        "bias",
    )
    mode, depth, width, batch_first, two_ways, projects, has_bias = plain(
        interpreter, [*map(get, settings)]
    )
    if two_ways or projects or not isinstance(input, Tensor) or input.dim() != 3:
        raise Refusal(
            f"this form of {type(layer).__name__} is not fused inside a loop",
            "give it a batch, one direction and no projection, or use its cell",
        )
    xs = input.unbind(int(batch_first))
    zeros = input.new_zeros(depth, xs[0].size(0), width)
    states = (
        [zeros] * (1 + (mode == "LSTM"))
        if hx is None
        else pytree.tree_leaves(plain(interpreter, hx))
    )
    if any(state.shape != zeros.shape for state in states):
        raise RuntimeError("the hidden state has the wrong shape")
    cell, finals = getattr(torch, f"{mode.lower()}_cell"), []
    for level in range(depth):
        kinds = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: 4 if has_bias else 2]
        weights = [get(f"{kind}_l{level}") for kind in kinds]
        state, outputs = [part[level] for part in states], []
        if level > 0 and (rate := interpreter.world.fix(get("dropout"))) > 0 and get("training"):
            xs = torch.dropout(torch.stack(xs), rate, True).unbind()  # in one draw, as PyTorch does
        for x in xs:
            state = pytree.tree_leaves(cell(x, state if mode == "LSTM" else state[0], *weights))
            outputs.append(state[0])
        xs = tuple(outputs)
        finals.append(state)
    last = tuple(torch.stack(parts) for parts in zip(*finals, strict=True))
    return torch.stack(xs, int(batch_first)), last if mode == "LSTM" else last[0]


def members_of(interpreter: Interpreter, module: nn.Module, table: str) -> list[Any]:
    entries = items_of(interpreter, objects.attribute(interpreter, module, table))
    return list({id(member): member for _, member in entries if member is not None}.values())


def first_parameter(interpreter: Interpreter, module: nn.Module) -> Iterator[Any]:
    """The first parameter, which is all that `next(self.parameters()).device` asks for."""
    pending = [module]
    while pending and not (own := members_of(interpreter, pending[0], "_parameters")):
        pending[:1] = members_of(interpreter, pending[0], "_modules")
    if pending:
        yield own[0]
        raise Refusal(
            "each step goes through all the parameters of a module",
            "compute what needs them before the loop",
        )
