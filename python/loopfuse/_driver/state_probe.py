"""Tells a loop over time from one over instances, lags or layers, when no step could be recorded.

A loop over time has state: something that one step leaves, and the next one computes with.
"""

import ast
import inspect
import itertools
import sys
from collections import ChainMap, deque
from collections.abc import Mapping
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

from loopfuse._capture.record import MOST_LAYERS_WITH_DATA
from loopfuse._capture.tracing.snapshot import Snapshot, contents_of, names_in_code
from loopfuse._errors import DependsOnValues, PicksObject, Refusal, StepsDiffer
from loopfuse._plan.places import CONTAINERS, is_constant
from loopfuse._plan.scalars import is_array
from loopfuse._run.edits import EditMark
from loopfuse._source import names

SHORTEST_TIME_LOOP = 4  # fewer steps are gates or directions
# The depths of common models, which are guesses.
MOST_UNLIKE_LAYERS = 8  # that differ in their shapes, as the levels of a pyramid do
MOST_LAYERS = 64
_MOST_PARTS = 1000

_LAYER_LISTS = (nn.ModuleList, nn.ParameterList, nn.Sequential, nn.ModuleDict, nn.ParameterDict)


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
    return isinstance(value, nn.Parameter) or callable(value)


def _holds_layers(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return isinstance(value, _LAYER_LISTS) or (type(value) is list and _is_layer(value))


def count_layers(value: Any) -> int:
    if isinstance(value, nn.Module):
        return sum(1 for _ in value.modules())
    return len(value) if _holds_layers(value) else 0


def _is_data(value: Any) -> bool:
    """Or a container of some. A container may hold itself, so only so many parts are looked at."""
    parts = [value]
    for part in itertools.islice(parts, _MOST_PARTS):
        if not issubclass(type(part), list | tuple | dict | deque):
            if _is_datum(part):
                return True
        elif len(parts) < _MOST_PARTS:
            base: Any = next(kind for kind in CONTAINERS if issubclass(type(part), kind))
            contents = dict.values(part) if base is dict else base.__iter__(part)
            parts += itertools.islice(contents, _MOST_PARTS)
    return False


def _is_datum(value: Any) -> bool:
    if isinstance(value, Tensor | SimpleNamespace) or is_array(value):
        return True
    is_foreign = str(type(value).__module__).partition(".")[0] not in sys.stdlib_module_names
    return is_foreign and not (is_constant(value) or callable(value))


def _lists_in(value: Any) -> list[Any]:
    """Those that `value[key].append(...)` may reach."""
    parts = contents_of(value) if isinstance(value, list | dict) else []
    return [part for part in parts if type(part) is list]


def _last_name(node: ast.expr) -> str:
    return getattr(node, "attr", getattr(node, "id", ""))


class StateProbe:
    """Made between two steps, and asked after any later one."""

    def __init__(self, loop: ast.For | ast.While, frame: FrameType) -> None:
        scope = ChainMap(variables_of(frame), frame.f_globals)
        sums, stores = names.collected_in(loop)
        used = names.names_in([loop])
        read = names.live_between_steps(loop, set())
        attributes = {node.attr for node in ast.walk(loop) if isinstance(node, ast.Attribute)}
        self._snapshot = Snapshot([scope.get(name) for name in read], attributes)
        # What a function of the step names, it may read, though the loop's own text does not.
        named = set()
        for code in self._snapshot.functions:
            if (code.co_filename, code.co_firstlineno) != _start_of(frame.f_code):
                named |= {*names_in_code(code), *code.co_freevars}
        sums, stores = (
            [n for n in nodes if _last_name(n) not in named] for nodes in (sums, stores)
        )

        self._has_sums = any(isinstance(_value_of(node, scope), Tensor) for node in sums)
        self._collectors = {_last_name(node) for node in (*sums, *stores)}
        collected = [_value_of(node, scope) for node in (*sums, *stores)]
        self._stores = {id(each) for value in collected for each in (value, *_lists_in(value))}
        carried = names.assigned_in(loop.body) if "eval" in used else names.carried_by(loop)
        self._carries_data = any(_is_data(scope.get(name)) for name in carried - self._collectors)
        self._edits_data = "data" in named | attributes  # autograd counts no such edit
        tensors = (t for t in self._snapshot.tensors if id(t) not in self._stores)
        self._marks = [(t, EditMark(t, self._edits_data)) for t in tensors]

        items, indexed = _stepped_through(loop, scope)
        has_layer_items = any(map(_is_layer, items)) or "getattr" in used
        counts = [len(value) for value in indexed if _holds_layers(value)]
        self._layers = MOST_LAYERS if has_layer_items else max(counts, default=0)
        is_slice = any(type(item) is Tensor and item._base is not None for item in items)
        self._slices_tensor = is_slice or any(type(value) is Tensor for value in indexed)
        # Each step of a loop over names has places of its own, so state is what changes twice.
        self._is_by_name = any(type(item) is str for item in items)
        self._changed_once: dict[Any, Any] = {}

    def _has_changed_before(self, place: Any, value: Any) -> bool:
        return self._changed_once.setdefault(place, value) is not value

    def _has_state(self) -> bool:
        if self._carries_data:
            return True
        for holder, name, value in self._snapshot.changes():
            if id(holder) in self._stores or name in self._collectors or not _is_data(value):
                continue
            if not self._is_by_name or self._has_changed_before((id(holder), name), value):
                return True
        for position, (tensor, mark) in enumerate(self._marks):
            if mark.was_edited():
                if not self._is_by_name or self._has_changed_before(id(tensor), mark):
                    return True
                self._marks[position] = tensor, EditMark(tensor, self._edits_data)
        return False

    def is_over_time(self, refusal: Refusal, steps: int) -> bool:
        """So far. `steps` are all of the loop's, or those that have run if that is unknown."""
        most_layers = min(
            self._layers, MOST_LAYERS_WITH_DATA if self._slices_tensor else MOST_LAYERS
        )
        if isinstance(refusal, PicksObject):
            most_layers = max(most_layers, MOST_LAYERS_WITH_DATA)
        elif isinstance(refusal, StepsDiffer) and not self._slices_tensor:
            most_layers = max(most_layers, MOST_UNLIKE_LAYERS)
        if steps <= most_layers or steps < SHORTEST_TIME_LOOP:
            return False
        # A sum over instances or lags is refused for these reasons, and one over time for others.
        is_ragged = isinstance(refusal, StepsDiffer | DependsOnValues | PicksObject)
        return (self._has_sums and not is_ragged and not self._is_by_name) or self._has_state()


def _start_of(code: CodeType) -> tuple[str, int]:
    """The same for a function and for its rewritten twin."""
    return code.co_filename, code.co_firstlineno


def variables_of(frame: FrameType) -> dict[str, Any]:
    snapshot = frame.f_locals
    variables = dict(snapshot)
    is_traced = frame.f_trace is not None and frame.f_trace_lines  # then it is written back
    if type(snapshot) is dict and not is_traced:
        snapshot.clear()  # before Python 3.13 it would keep every value alive
    return variables


def _stepped_through(
    loop: ast.For | ast.While, variables: Mapping[str, Any]
) -> tuple[list[Any], list[Any]]:
    """The loop's latest items, and what it indexes by them."""
    targets = names.assigned_in([loop.target]) if isinstance(loop, ast.For) else set()
    subscripts = (node for node in ast.walk(loop) if isinstance(node, ast.Subscript))
    by_step = (node.value for node in subscripts if targets & names.names_in([node.slice]))
    return [variables.get(name) for name in targets], [_value_of(n, variables) for n in by_step]
