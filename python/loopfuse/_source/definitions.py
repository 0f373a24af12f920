"""The syntax tree of a function, checked against the code that really runs."""

import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from loopfuse._quiet import quietly

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    constants = [_fingerprint(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, code.co_varnames, code.co_freevars, constants


def _same_code(compiled: CodeType, running: CodeType) -> bool:
    if any("@pytest_ar" in code.co_names for code in (running, *_nested_code(running))):
        # pytest expands `assert` on import, so only the names can be compared.
        return set(compiled.co_names) - {"AssertionError"} <= set(running.co_names)
    return _fingerprint(compiled) == _fingerprint(running)


def compile_quietly(statements: list[ast.stmt], file: str, flags: int) -> CodeType:
    with quietly():  # importing the file already gave its syntax warnings
        module = ast.Module(statements, [])
        return compile(module, file, "exec", flags & _FUTURE_FLAGS, dont_inherit=True)


@functools.lru_cache(maxsize=32)
def _parse(text: str) -> ast.Module:
    with quietly():
        return ast.parse(text)


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min([node.lineno, *(item.lineno for item in getattr(node, "decorator_list", []))])


def _definitions(node: ast.AST, owner: str = "") -> Iterator[tuple[Definition, str]]:
    """Each function in the order of compilation, with the name of the class around it."""
    if isinstance(node, Definition):
        yield node, owner
    for child in ast.iter_child_nodes(node):
        yield from _definitions(child, node.name if isinstance(node, ast.ClassDef) else owner)


def _mangle(definition: Definition, owner: str) -> Definition:
    """Spell out `self.__name` as the compiler does inside a class."""
    definition = copy.deepcopy(definition)
    for node in ast.walk(definition):
        field = {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}.get(type(node))
        name = getattr(node, field) if field else ""
        if field and owner.lstrip("_") and name.startswith("__") and not name.endswith("__"):
            setattr(node, field, f"_{owner.lstrip('_')}{name}")
    return definition


def _find(code: CodeType, text: str) -> Definition | None:
    module, line = _parse(text), code.co_firstlineno
    imports = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.Import | ast.ImportFrom) and node.col_offset == 0
    ]
    for statement in module.body:
        if not _first_line(statement) <= line <= (statement.end_lineno or line):
            continue
        candidates = [
            (node, owner)
            for node, owner in _definitions(statement)
            if _first_line(node) == line and getattr(node, "name", "<lambda>") == code.co_name
        ]
        # Imports change how calls compile, and a notebook compiles each statement alone.
        for context in ([*imports, statement], [statement], module.body):
            compiled = [
                nested
                for nested in _nested_code(
                    compile_quietly(context, code.co_filename, code.co_flags)
                )
                if nested.co_firstlineno == line and nested.co_name == code.co_name
            ]
            if len(compiled) == len(candidates):
                for version, (node, owner) in zip(compiled, candidates, strict=True):
                    if _same_code(version, code):
                        return _mangle(node, owner)
    return None


# By identity, because equal code objects may come from different files.
_known: dict[int, tuple[CodeType, Definition | None]] = {}


def declare_definition(code: CodeType, definition: Definition) -> None:
    """For code that only stands for a tree, which is interpreted and never run."""
    _known[id(code)] = code, definition


def definition_of(function: FunctionType) -> Definition | None:
    """The function's tree, or None if its source is missing or has changed. Do not edit it."""
    return definition_of_code(function.__code__, function.__globals__)


def definition_of_code(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    if id(code) not in _known:
        linecache.checkcache(code.co_filename)
        text = "".join(linecache.getlines(code.co_filename, namespace))
        try:
            _known[id(code)] = code, _find(code, text)
        except (SyntaxError, ValueError):
            _known[id(code)] = code, None
    return _known[id(code)][1]
