"""What the table of library code does for PyTorch's modules."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils import _pytree as pytree

from loopfuse._capture.interpreter import objects
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import items_of, iterate, plain
from loopfuse._capture.tracing.normalization import update_statistics
from loopfuse._errors import Refusal
from loopfuse._plan.recording import tensors_in

_TIED = Refusal(
    "the step goes through the parameters of a module that holds one of them twice",
    "pass the parameters to a plain function",
)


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


def modules_of(interpreter: Interpreter, module: nn.Module) -> Iterator[Any]:
    seen, pending = set(), [module]
    while pending:
        if id(current := pending.pop()) not in seen:
            seen.add(id(current))
            yield current
            pending += reversed(members_of(interpreter, current, "_modules"))


def parameters_of(interpreter: Interpreter, module: nn.Module) -> Iterator[Any]:
    """Lazily, since `next(self.parameters()).device` asks for just one."""
    owners = modules_of(interpreter, module)
    parameters = (p for owner in owners for p in members_of(interpreter, owner, "_parameters"))
    yield from itertools.islice(parameters, 1)
    if interpreter.world.test(module, _has_ties):
        raise _TIED.copy()
    yield from parameters


def _has_ties(module: nn.Module) -> bool:
    members = [
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    ]
    return len({id(member) for _, member in members}) < len(members)


def call_with_members(
    interpreter: Interpreter, module: nn.Module, members: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """`torch.func.functional_call`."""
    world = interpreter.world
    if world.test(module, _has_ties):
        raise _TIED.copy()
    tables = [members] if isinstance(members, dict) else iterate(interpreter, members)
    with contextlib.ExitStack() as stack:
        for name, tensor in (pair for table in tables for pair in items_of(interpreter, table)):
            *path, last = name.split(".")
            owner = functools.reduce(
                functools.partial(objects.attribute, interpreter), path, module
            )
            kinds = [objects.attribute(interpreter, owner, k) for k in ("_parameters", "_buffers")]
            holder = next((kind for kind in kinds if world.holds(kind, last)), None)
            if holder is None:
                raise Refusal(f"`{name}` is no parameter or buffer", "leave it out of the dict")
            stack.enter_context(world.overridden(holder, last, tensor))
        positional = iterate(interpreter, args) if isinstance(args, tuple) else [args]
        return interpreter.call(module, *positional, **dict(items_of(interpreter, kwargs or {})))


def _keyword_flags(table: str, module: nn.Module) -> list[bool]:
    return [key in getattr(module, f"{table}_with_kwargs") for key in getattr(module, table)]


def _hooks(interpreter: Interpreter, module: nn.Module, table: str) -> list[tuple[Any, bool]]:
    """Each, and whether it takes keywords. Not by key, which is new at each registration."""
    world, hooks = interpreter.world, objects.attribute(interpreter, module, table)
    flags = world.test(module, functools.partial(_keyword_flags, table))
    return list(zip(world.values_in_order(hooks), flags, strict=True))


def call_with_hooks(interpreter: Interpreter, module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What nn.Module.__call__ does for a module with forward hooks of its own."""
    for hook, takes_keywords in _hooks(interpreter, module, "_forward_pre_hooks"):
        if takes_keywords:
            changed = interpreter.call(hook, module, args, kwargs)
            args, kwargs = (args, kwargs) if changed is None else iterate(interpreter, changed)
        elif (changed := interpreter.call(hook, module, args)) is not None:
            args = changed if isinstance(changed, tuple) else (changed,)
    keywords = dict(items_of(interpreter, kwargs))
    forward = objects.attribute(interpreter, module, "forward")
    result = interpreter.call(forward, *iterate(interpreter, args), **keywords)
    for hook, takes_keywords in _hooks(interpreter, module, "_forward_hooks"):
        given = (args, kwargs) if takes_keywords else (args,)
        if (changed := interpreter.call(hook, module, *given, result)) is not None:
            result = changed
    return result


def averaging_batch_norm(interpreter: Interpreter, layer: nn.Module, input: Tensor) -> Any:
    """With `momentum=None`, BatchNorm's own code turns its counter into a Python number."""
    get = functools.partial(objects.attribute, interpreter, layer)
    if get("momentum") is not None or not (get("training") and get("track_running_stats")):
        return NotImplemented
    interpreter.call(get("_check_input_dim"), input)
    count = get("num_batches_tracked").add_(1)
    running = get("running_mean"), get("running_var")
    update_statistics(interpreter.recorder, input, running, 1 / count.to(running[0].dtype))
    epsilon = interpreter.world.fix(get("eps"))
    return nn.functional.batch_norm(input, None, None, get("weight"), get("bias"), True, 0, epsilon)


def check_encoder_masks(
    interpreter: Interpreter, layer: nn.Module, src: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """In inference, eager may take a fast path that reads any number in a mask as `True`."""
    if objects.attribute(interpreter, layer, "training") or interpreter.recorder.tracks_grad:
        return NotImplemented
    for mask in tensors_in([*args, *kwargs.values()]):
        if mask.is_floating_point() and interpreter.truth(((mask != 0) & ~mask.isneginf()).any()):
            raise Refusal(
                "an encoder layer in inference has a mask that adds finite numbers",
                "use a mask of booleans, or call its `self_attn` yourself",
                only_warns=True,
            )
    return NotImplemented


@contextlib.contextmanager
def caching_parametrizations(interpreter: Interpreter) -> Iterator[None]:
    """`with parametrize.cached():` inside the step."""
    world, variables = interpreter.world, vars(parametrize)
    world.root("{key}", variables)
    if world.fix(world.read(variables, "_cache_enabled")):
        yield
        return
    with (
        world.overridden(variables, "_cache_enabled", 1),
        world.overridden(variables, "_cache", {}),
    ):
        yield
