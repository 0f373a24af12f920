"""The patterns of a `match` statement, tested through the same guarded reads as other code."""

import ast
import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from loopfuse._capture import containers, objects, operators
from loopfuse._capture.scope import Scope
from loopfuse._errors import Refusal

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter

Captures = dict[str, Any]


def captures_of(
    run: "Interpreter", pattern: ast.pattern, subject: Any, scope: Scope
) -> Captures | None:
    """The variables that the pattern sets, or None if the subject does not match."""
    match pattern:
        case ast.MatchValue():
            wanted = run.evaluate(pattern.value, scope)
            return {} if run.truth(operators.compare(run, operator.eq, subject, wanted)) else None
        case ast.MatchSingleton():
            return {} if operators.identical(run, subject, pattern.value) else None
        case ast.MatchAs(pattern=inner, name=name):
            found = {} if inner is None else captures_of(run, inner, subject, scope)
            return found if found is None or name is None else found | {name: subject}
        case ast.MatchStar(name=name):
            return {} if name is None else {name: subject}
        case ast.MatchOr():
            attempts = (captures_of(run, choice, subject, scope) for choice in pattern.patterns)
            return next((found for found in attempts if found is not None), None)
        case ast.MatchSequence():
            parts = _sequence_parts(run, pattern, subject)
        case ast.MatchMapping(rest=None):
            parts = _mapping_parts(run, pattern, subject, scope)
        case ast.MatchClass():
            parts = _class_parts(run, pattern, subject, scope)
        case _:
            raise Refusal(
                "`**` in a pattern is not fused", "leave out the `**`, and index the mapping"
            )
    if parts is None:
        return None
    captures: Captures = {}
    for part, value in parts:
        if (found := captures_of(run, part, value, scope)) is None:
            return None
        captures |= found
    return captures


Parts = list[tuple[ast.pattern, Any]]


def _sequence_parts(run: "Interpreter", pattern: ast.MatchSequence, subject: Any) -> Parts | None:
    if not run.call(isinstance, subject, Sequence) or isinstance(subject, str | bytes):
        return None
    values, parts = list(containers.iterate(run, subject)), pattern.patterns
    containers.group_starred(values, [isinstance(part, ast.MatchStar) for part in parts])
    return list(zip(parts, values, strict=True)) if len(values) == len(parts) else None


def _mapping_parts(
    run: "Interpreter", pattern: ast.MatchMapping, subject: Any, scope: Scope
) -> Parts | None:
    if not run.call(isinstance, subject, Mapping):
        return None
    keys = [run.evaluate(key, scope) for key in pattern.keys]
    if not all(run.truth(containers.contains(run, subject, key)) for key in keys):
        return None
    values = [containers.get_item(run, subject, key) for key in keys]
    return list(zip(pattern.patterns, values, strict=True))


def _class_parts(
    run: "Interpreter", pattern: ast.MatchClass, subject: Any, scope: Scope
) -> Parts | None:
    kind = run.evaluate(pattern.cls, scope)
    if not run.call(isinstance, subject, kind):
        return None
    count = len(pattern.patterns)
    if kind.__module__ == "builtins" and count == 1 and not pattern.kwd_attrs:
        return [(pattern.patterns[0], subject)]
    fields = containers.plain(run, objects.attribute(run, kind, "__match_args__")) if count else ()
    names = [*fields[:count], *pattern.kwd_attrs]
    absent = object()
    values = [run.call(getattr, subject, name, absent) for name in names]
    if any(value is absent for value in values):
        return None
    return list(zip([*pattern.patterns, *pattern.kwd_patterns], values, strict=True))
