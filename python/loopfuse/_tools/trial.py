"""Runs a model for a tool, and leaves no trace of it."""

import contextlib
import copyreg
import functools
import random
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy
from torch.utils import _pytree as pytree

from loopfuse._capture.tracing.snapshot import contents_of, names_in_code, put_back, refill
from loopfuse._compile import compile, uncompiled
from loopfuse._plan.generators import is_generator, saved_states
from loopfuse._plan.places import get_place
from loopfuse._plan.scalars import is_array
from loopfuse._plan.transforms import unwrapped
from loopfuse._run.edits import has_same_values
from loopfuse._source.origins import is_library_class, is_library_code, is_users_module

_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(())), type(iter(range(0)))


def compiled(model: Any) -> Any:
    """The model itself if it is compiled already, since then it has options of its own."""
    return model if uncompiled(model) is not model else compile(model)


def _restore_tensor(tensor: Tensor, data: Tensor, was_leaf: bool, gradient: Tensor | None) -> None:
    if was_leaf and not tensor.is_leaf:
        tensor.detach_()  # an in-place edit gave it a history
    if tensor.shape != data.shape or tensor.dtype != data.dtype:
        tensor.data = data
    elif not has_same_values(tensor, data):
        once = tuple(slice(None) if stride else slice(1) for stride in tensor.stride())
        tensor.data[once].copy_(data[once])
    if (was_leaf or tensor.retains_grad) and tensor.grad is not gradient:
        tensor.grad = gradient


def _restore_array(array: Any, data: Any) -> None:
    if array.flags.writeable and array.tobytes() != data.tobytes():
        array[...] = data


def _restore_place(holder: Any, name: str, value: Any) -> None:
    if get_place(holder, name) is not value:
        put_back(holder, name, value)


def _is_rewindable(value: Any) -> bool:
    return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)


def _survey(value: Any) -> tuple[list[Callable[[], object]], list[Any]]:
    """How to put the value back as it is now, and what it leads to.

    Nothing is written to that has not changed: it may be the user's, but not the model's.
    """
    if isinstance(value, weakref.ProxyTypes):
        return [], []
    if isinstance(value, Tensor):
        value = unwrapped(value)  # a library may have kept one of `vmap`'s, which allows no op
        if is_lazy(value) or value.layout != torch.strided or value.is_inference() or value.is_meta:
            return [], []
        gradient = value.grad if value.is_leaf or value.retains_grad else None
        hooks = (value._backward_hooks or {}).values()
        state = value.detach().clone(), value.is_leaf, gradient
        return [functools.partial(_restore_tensor, value, *state)], [gradient, *hooks]
    if is_array(value):
        return [functools.partial(_restore_array, value, value.copy())], []
    if isinstance(value, torch.Generator):
        return [functools.partial(value.set_state, value.get_state())], []
    if is_generator(value) or _is_rewindable(value):
        return [saved_states([value]).close], []
    if isinstance(value, dict | list | set | deque):
        contents = contents_of(value)
        return [functools.partial(refill, value, contents)], contents
    if type(value) in _SEQUENCE_ITERATORS and len(reduced := value.__reduce__()) > 2:
        return [functools.partial(value.__setstate__, reduced[2] or 0)], []
    if isinstance(value, tuple):
        return [], list(value)
    if isinstance(value, MethodType | BuiltinMethodType):
        return [], [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, functools.partial):
        return [], [value.func, value.args, value.keywords]
    if isinstance(value, CellType):
        return _survey_places(value, ["cell_contents"])
    if isinstance(value, FunctionType):
        if is_library_code(value):
            return [], [vars(value).get("__wrapped__")]
        undo, reached = _survey_names(value.__globals__, set(names_in_code(value.__code__)))
        return undo, [*reached, value.__closure__]
    is_ours = isinstance(value, nn.Module | SimpleNamespace) or not is_library_class(type(value))
    if isinstance(value, type) and not is_library_class(value):
        members = {name: member for name, member in vars(value).items() if name[:2] != "__"}
        plain = [name for name, member in members.items() if not hasattr(type(member), "__get__")]
        undo, reached = _survey_places(value, plain)
        return undo, [*reached, *(m for m in vars(value).values() if type(m) is FunctionType)]
    if is_ours and not isinstance(value, type | ModuleType):
        undo, reached = _survey_places(value, copyreg._slotnames(type(value)))  # type: ignore[attr-defined]
        return undo, [*reached, getattr(value, "__dict__", None), *type(value).__mro__]
    return [], []


def _survey_names(
    variables: dict[str, Any], names: set[str]
) -> tuple[list[Callable[[], object]], list[Any]]:
    """The globals of those names, also in the user's modules that they lead to."""
    undo, reached = _survey_places(variables, names)
    seen = set()
    for module in filter(is_users_module, reached):  # which grows meanwhile
        if module not in seen:
            seen.add(module)
            restores, more = _survey_places(vars(module), names & vars(module).keys())
            undo += restores
            reached += more
    return undo, reached


def _survey_places(
    holder: Any, names: Iterable[str]
) -> tuple[list[Callable[[], object]], list[Any]]:
    found = {name: get_place(holder, name) for name in names}
    undo = [functools.partial(_restore_place, holder, *place) for place in found.items()]
    return [*undo], list(found.values())


@contextlib.contextmanager
def untouched(*roots: Any) -> Iterator[None]:
    """Restore all that `roots` lead to, and the random generators, on the way out."""
    seen: dict[int, Any] = {}
    pending = [*roots, random.random]  # a method of Python's global generator
    undo: list[Callable[[], object]] = []
    if numpy := sys.modules.get("numpy"):
        undo.append(saved_states([numpy.random]).close)
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            restores, reached = _survey(value)
            undo += restores
            pending += reached
    # A lazy module makes its parameters in its first call, and that cannot be taken back.
    lazy = [
        m
        for m in seen.values()
        if issubclass(type(m), LazyModuleMixin) and m.has_uninitialized_params()
    ]
    if lazy:
        raise ValueError(
            f"{type(lazy[0]).__name__} has no parameters yet. Call the model once first."
        )
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(devices=gpus):
        try:
            yield
        finally:
            for restore in undo:
                restore()


def named_tensors(prefix: str, tree: Any) -> dict[str, Tensor]:
    leaves = pytree.tree_flatten_with_path(tree)[0]
    return {prefix + pytree.keystr(path): leaf for path, leaf in leaves if isinstance(leaf, Tensor)}


def rows_of(prefix: str, tree: Any) -> dict[str, str]:
    """For each name that `named_tensors` gives, one that all the elements of a list share."""
    rows = {}
    for path, _ in pytree.tree_flatten_with_path(tree)[0]:
        row, part = prefix, tree
        for key in path:
            row, part = row + ("[:]" if isinstance(part, list) else str(key)), key.get(part)
        rows[prefix + pytree.keystr(path)] = row
    return rows


def trainable(model: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> dict[str, Tensor]:
    """What the outputs have gradients for, by name where it has one."""
    owner = getattr(uncompiled(model), "__self__", model)
    named = named_tensors("args", args) | named_tensors("kwargs", kwargs)
    named |= dict(owner.named_parameters()) if isinstance(owner, nn.Module) else {}
    named = {name: tensor for name, tensor in named.items() if tensor.requires_grad}
    known = {id(tensor) for tensor in named.values()}
    others = [
        n.variable
        for n in autograd_nodes(outputs)
        if hasattr(n, "variable") and id(n.variable) not in known
    ]
    return named | {f"captured tensor {i} {list(t.shape)}": t for i, t in enumerate(others)}


def autograd_nodes(outputs: list[Tensor]) -> list[Any]:
    nodes = list({output.grad_fn: None for output in outputs if output.grad_fn is not None})
    seen = set(nodes)
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes


def backward_of(
    outputs: list[Tensor], leaves: dict[str, Tensor]
) -> Callable[[], dict[str, Tensor]]:
    """What takes the gradients of a fixed random weighting of the outputs. It sets no `.grad`."""
    outputs = [output for output in outputs if output.requires_grad]
    generator = torch.Generator().manual_seed(0)
    weights = [
        torch.randn(output.shape, generator=generator, device="cpu").to(output)
        for output in outputs
    ]

    def backward() -> dict[str, Tensor]:
        if not outputs or not leaves:
            return {}
        found = torch.autograd.grad(
            outputs, list(leaves.values()), weights, retain_graph=True, materialize_grads=True
        )
        return dict(zip(leaves, found, strict=True))

    return backward
