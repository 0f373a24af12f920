"""Tells a loop over time from one over instances, lags or layers, when no step could be recorded.

A loop over time has state: something that one step leaves, and the next one computes with.
"""

import ast
import inspect
from collections import ChainMap
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from loopfuse._capture.tracing.snapshot import Snapshot
from loopfuse._plan.places import is_constant
from loopfuse._plan.scalars import is_array
from loopfuse._run.edits import EditMark
from loopfuse._source import names

_LAYER_LISTS = (nn.ModuleList, nn.ParameterList, nn.Sequential)


def _value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Of a name or a chain of attributes, without running any of the user's code."""
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if not isinstance(node, ast.Attribute):
        return None
    owner = _value_of(node.value, variables)
    if isinstance(owner, nn.Module) and node.attr in owner._modules:
        return owner._modules[node.attr]
    return inspect.getattr_static(owner, node.attr, None)


def _is_layer(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(isinstance(part, nn.Module | nn.Parameter) for part in value)
    return isinstance(value, nn.Parameter | str) or callable(value)


def _holds_layers(value: Any) -> bool:
    return isinstance(value, _LAYER_LISTS) or (type(value) is list and _is_layer(value))


def _is_data(value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(map(_is_data, value))
    return (
        isinstance(value, Tensor) or is_array(value) or not (is_constant(value) or callable(value))
    )


class Findings(NamedTuple):
    has_state: bool
    has_sums: bool  # of tensors, that no step reads
    walks_layers: bool
    slices_tensor: bool  # by the step


class StateProbe:
    """Made between two steps, and asked after the second."""

    def __init__(
        self, loop: ast.For | ast.While, variables: dict[str, Any], module: dict[str, Any]
    ) -> None:
        scope = ChainMap(variables, module)
        sums, stores = names.collected_in(loop)
        collectors = {node.id for node in (*sums, *stores) if isinstance(node, ast.Name)}
        self._has_sums = any(isinstance(_value_of(node, scope), Tensor) for node in sums)
        self._items, self._indexed = _stepped_through(loop, scope)
        self._carries_data = any(
            _is_data(scope.get(name)) for name in names.carried_by(loop) - collectors
        )
        read = names.live_between_steps(loop, set()) - collectors
        attributes = (node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute))
        summed = {node.attr for node in sums if isinstance(node, ast.Attribute)}
        self._snapshot = Snapshot([scope.get(name) for name in read], set(attributes) - summed)
        self._stores = {id(_value_of(node, scope)) for node in stores}
        self._marks = [
            EditMark(value)
            for value in self._snapshot.values()
            if isinstance(value, Tensor) and id(value) not in self._stores
        ]

    def findings(self) -> Findings:
        changes = self._snapshot.changes()
        has_state = (
            self._carries_data
            or any(_is_data(value) and id(holder) not in self._stores for holder, value in changes)
            or any(mark.was_edited() for mark in self._marks)
        )
        walks_layers = any(map(_is_layer, self._items)) or any(map(_holds_layers, self._indexed))
        slices_tensor = any(type(value) is Tensor for value in (*self._items, *self._indexed))
        return Findings(has_state, self._has_sums, walks_layers, slices_tensor)


def _stepped_through(
    loop: ast.For | ast.While, variables: Mapping[str, Any]
) -> tuple[list[Any], list[Any]]:
    """The loop's latest items, and what it indexes by them."""
    targets = names.assigned_in([loop.target]) if isinstance(loop, ast.For) else set()
    subscripts = (node for node in ast.walk(loop) if isinstance(node, ast.Subscript))
    by_step = (node.value for node in subscripts if targets & names.names_in([node.slice]))
    return [variables.get(name) for name in targets], [_value_of(n, variables) for n in by_step]
