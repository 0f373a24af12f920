"""Runs a model for a tool, and leaves no trace of it."""

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from loopfuse._compile import compile, uncompiled
from loopfuse._rewrite.origins import is_compiled_function, is_library_code


def compiled(model: Any) -> Any:
    """The model itself if it is compiled already, since then it has options of its own."""
    return model if uncompiled(model) is not model else compile(model)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(content)


def _restore_tensor(tensor: Tensor, data: Tensor, was_leaf: bool) -> None:
    if was_leaf and not tensor.is_leaf:
        tensor.detach_()  # an in-place edit gave it a history
    if not torch.equal(tensor, data) and 0 not in tensor.stride():
        tensor.data.copy_(data)


def _survey(value: Any) -> tuple[Callable[[], object] | None, list[Any]]:
    """How to put the value back as it is now, and what it leads to."""
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_inference():
            return None, []
        return functools.partial(_restore_tensor, value, value.detach().clone(), value.is_leaf), []
    if isinstance(value, dict):
        return functools.partial(_refill, value, dict(value)), list(value.values())
    if isinstance(value, list | set):
        return functools.partial(_refill, value, list(value)), list(value)
    if isinstance(value, tuple):
        return None, list(value)
    if isinstance(value, CellType):
        with contextlib.suppress(ValueError):
            content = value.cell_contents
            return functools.partial(setattr, value, "cell_contents", content), [content]
    if isinstance(value, MethodType):
        return None, [value.__self__, value.__func__]
    if isinstance(value, FunctionType) and (
        is_compiled_function(value) or not is_library_code(value)
    ):
        used = {n: value.__globals__[n] for n in value.__code__.co_names if n in value.__globals__}
        return functools.partial(value.__globals__.update, used), [
            *(value.__closure__ or ()),
            *used.values(),
        ]
    is_ours = isinstance(value, nn.Module) or type(value).__module__.partition(".")[0] not in {
        "torch", "loopfuse", *sys.stdlib_module_names - {"types"},
    }  # fmt: skip
    if is_ours and hasattr(value, "__dict__") and not isinstance(value, type | ModuleType):
        methods = [member for kind in type(value).__mro__ for member in vars(kind).values()]
        return None, [
            vars(value),
            *(method for method in methods if isinstance(method, FunctionType)),
        ]
    return None, []


@contextlib.contextmanager
def untouched(*roots: Any) -> Iterator[None]:
    """Restore all that `roots` lead to, and the random generators, on the way out."""
    seen: dict[int, Any] = {}
    pending = list(roots)
    undo: list[Callable[[], object]] = [functools.partial(random.setstate, random.getstate())]
    if numpy := sys.modules.get("numpy"):
        undo.append(functools.partial(numpy.random.set_state, numpy.random.get_state()))
    while pending:
        if id(value := pending.pop()) not in seen:
            seen[id(value)] = value
            restore, reached = _survey(value)
            undo += [restore] if restore else []
            pending += reached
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


def gradients(outputs: list[Tensor], leaves: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of a fixed random weighting of the outputs, without touching any `.grad`."""
    outputs = [output for output in outputs if output.requires_grad]
    if not outputs or not leaves:
        return {}
    generator = torch.Generator().manual_seed(0)
    weights = [
        torch.randn(output.shape, generator=generator, device="cpu").to(output)
        for output in outputs
    ]
    found = torch.autograd.grad(
        outputs, list(leaves.values()), weights, retain_graph=True, materialize_grads=True
    )
    return dict(zip(leaves, found, strict=True))
