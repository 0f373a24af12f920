"""Runs a scripted function or method that holds a loop over time as Python, if the loop fuses."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from loopfuse._capture.interpreter.torchscript import in_order
from loopfuse._driver.back_off import BackOff
from loopfuse._errors import Place
from loopfuse._reports import report
from loopfuse._rewrite import unreachable
from loopfuse._rewrite.script_graph import translate
from loopfuse._rewrite.script_nodes import Untranslatable
from loopfuse._session import StepCounts, current

Function = Callable[..., Any]


def _converter(values: list[Any]) -> Function:
    """Checks and converts Python objects for such values, as a call of TorchScript does."""
    graph: Any = torch._C.Graph()
    for value in values:
        graph.addInput().setType(value.type())
    together = graph.create("prim::TupleConstruct", list(graph.inputs()))
    together.output().setType(torch.TupleType([value.type() for value in values]))
    graph.registerOutput(graph.insertNode(together).output())
    identity = torch._C._create_function_from_graph("identity", graph)

    def convert(*items: Any) -> Any:
        with torch.jit.optimized_execution(False):
            return identity(*items)

    return convert


def _is_mutable(kind: Any) -> bool:
    if kind.kind() == "ClassType":  # its attributes are read one by one
        return False
    return kind.kind() in ("ListType", "DictType") or any(map(_is_mutable, kind.containedTypes()))


def _may_be_edited(attribute: Any) -> bool:
    """Python gets a copy of a list or a dict, so an edit would not reach the module."""
    kind = attribute.type()
    if not _is_mutable(kind):
        return False
    is_flat = kind.kind() == "ListType" and not _is_mutable(kind.getElementType())
    users = [use.user for use in attribute.uses()]
    # In a schema, `!` marks what is edited. A `prim::` node may pass the list on.
    return not is_flat or any("!" in user.schema() or "prim::" in user.kind() for user in users)


class _Translation:
    def __init__(self, scripted: Any, graph: Any, place: Place) -> None:
        inputs = list(graph.inputs())
        is_method = isinstance(scripted, torch.ScriptMethod)
        # The graph never sets an attribute, so all can be read before it runs.
        paths: dict[int, list[str]] = {inputs.pop(0).unique(): []} if is_method else {}
        attributes = []
        for node in graph.findAllNodes("prim::GetAttr"):
            if node.input().unique() not in paths or _may_be_edited(node.output()):
                raise Untranslatable(f"an attribute `{node.s('name')}` that may be edited")
            paths[node.output().unique()] = [*paths[node.input().unique()], node.s("name")]
            attributes.append(node.output())
        self._paths = [paths[value.unique()] for value in attributes]
        self._function = translate(graph, [*inputs, *attributes], place)
        self._convert_inputs = _converter(inputs)
        self._convert_result = _converter(list(graph.outputs()))
        self._tries = BackOff()

    def call(self, detour: Function, scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._tries.skips() and current.observer is None:
            return scripted(*args, **kwargs)
        owners = [scripted.owner] if isinstance(scripted, torch.ScriptMethod) else []
        try:
            values = in_order(scripted.schema, (*owners, *args), kwargs)[len(owners) :]
            values = self._convert_inputs(*values)
        except (TypeError, RuntimeError):
            values = None
        if values is None:  # TorchScript says what is wrong with them
            return scripted(*args, **kwargs)
        attributes = [functools.reduce(getattr, path, owners[0]) for path in self._paths]
        fused = StepCounts.fused
        try:
            result = detour(self._function, *values, *attributes)
        except (ArithmeticError, LookupError, ValueError) as error:
            raise RuntimeError(str(error)) from error  # as TorchScript does
        if StepCounts.fused > fused:
            self._tries.note_success()
        else:  # Python is slower than TorchScript, so it is tried ever more rarely
            self._tries.note_failure()
        return self._convert_result(result)[0]


_known: Any = WeakIdKeyDictionary()  # what `_examine` gave


def _examine(scripted: Any) -> tuple[Place, _Translation | str] | None:
    """The place of its recurrence, with the translation or what prevents one."""
    graph = unreachable.inlined_graph(scripted)
    if (place := unreachable.scripted_recurrence(graph)) is None:
        return None
    try:
        return place, _Translation(scripted, graph, place)
    except Untranslatable as obstacle:
        return place, str(obstacle)


def fusing(detour: Function, scripted: Function) -> Function:
    if scripted not in _known:
        _known[scripted] = _examine(scripted)
    if (found := _known[scripted]) is None:
        return scripted
    place, translation = found
    if isinstance(translation, str):
        report(place, unreachable.in_torchscript(translation))
    elif torch._C._is_any_autocast_enabled() or torch._C._get_tracing_state():
        report(place, unreachable.in_torchscript("autocast or tracing on"))  # it has its own rules
    else:
        return functools.partial(translation.call, detour, scripted)
    return scripted
