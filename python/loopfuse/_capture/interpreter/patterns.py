"""The patterns of a `match` statement, tested through the same guarded reads as other code."""

import ast
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from loopfuse._capture.interpreter import containers, objects, operators
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import group_starred, iterate, plain
from loopfuse._capture.tracing.scope import Scope
from loopfuse._errors import Refusal

Captures = dict[str, Any]


def captures_of(
    interpreter: Interpreter, pattern: ast.pattern, subject: Any, scope: Scope
) -> Captures | None:
    """The variables that the pattern sets, or None if the subject does not match."""
    match pattern:
        case ast.MatchValue():
            wanted = interpreter.evaluate(pattern.value, scope)
            return (
                {}
                if interpreter.truth(operators.compare(interpreter, operator.eq, subject, wanted))
                else None
            )
        case ast.MatchSingleton():
            return {} if operators.identical(interpreter, subject, pattern.value) else None
        case ast.MatchAs(pattern=inner, name=name):
            found = {} if inner is None else captures_of(interpreter, inner, subject, scope)
            return found if found is None or name is None else found | {name: subject}
        case ast.MatchStar(name=name):
            return {} if name is None else {name: subject}
        case ast.MatchOr():
            attempts = (
                captures_of(interpreter, choice, subject, scope) for choice in pattern.patterns
            )
            return next((found for found in attempts if found is not None), None)
        case ast.MatchSequence():
            parts = _sequence_parts(interpreter, pattern, subject)
        case ast.MatchMapping(rest=None):
            parts = _mapping_parts(interpreter, pattern, subject, scope)
        case ast.MatchClass():
            parts = _class_parts(interpreter, pattern, subject, scope)
        case _:
            raise Refusal(
                "`**` in a pattern is not fused", "leave out the `**`, and index the mapping"
            )
    if parts is None:
        return None
    captures: Captures = {}
    for part, value in parts:
        if (found := captures_of(interpreter, part, value, scope)) is None:
            return None
        captures |= found
    return captures


Parts = list[tuple[ast.pattern, Any]]


def _sequence_parts(
    interpreter: Interpreter, pattern: ast.MatchSequence, subject: Any
) -> Parts | None:
    if not interpreter.call(isinstance, subject, Sequence) or isinstance(subject, str | bytes):
        return None
    values, parts = list(iterate(interpreter, subject)), pattern.patterns
    group_starred(values, [isinstance(part, ast.MatchStar) for part in parts])
    return list(zip(parts, values, strict=True)) if len(values) == len(parts) else None


def _mapping_parts(
    interpreter: Interpreter, pattern: ast.MatchMapping, subject: Any, scope: Scope
) -> Parts | None:
    if not interpreter.call(isinstance, subject, Mapping):
        return None
    keys = [interpreter.evaluate(key, scope) for key in pattern.keys]
    if not all(interpreter.truth(containers.contains(interpreter, subject, key)) for key in keys):
        return None
    values = [containers.get_item(interpreter, subject, key) for key in keys]
    return list(zip(pattern.patterns, values, strict=True))


def _class_parts(
    interpreter: Interpreter, pattern: ast.MatchClass, subject: Any, scope: Scope
) -> Parts | None:
    kind = interpreter.evaluate(pattern.cls, scope)
    if not interpreter.call(isinstance, subject, kind):
        return None
    count = len(pattern.patterns)
    if kind.__module__ == "builtins" and count == 1 and not pattern.kwd_attrs:
        return [(pattern.patterns[0], subject)]
    fields = (
        plain(interpreter, objects.attribute(interpreter, kind, "__match_args__")) if count else ()
    )
    names = [*fields[:count], *pattern.kwd_attrs]
    absent = object()
    values = [interpreter.call(getattr, subject, name, absent) for name in names]
    if any(value is absent for value in values):
        return None
    return list(zip([*pattern.patterns, *pattern.kwd_patterns], values, strict=True))
