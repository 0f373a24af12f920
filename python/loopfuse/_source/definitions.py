"""The syntax tree of a function, checked against the code that really runs."""

import __future__

import ast
import contextlib
import copy
import functools
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from loopfuse._quiet import quietly
from loopfuse._source.notebooks import magic_cells
from loopfuse._source.parsing import parse

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_FUTURE_FLAGS = __future__.annotations.compiler_flag
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)


def _fingerprint(code: CodeType) -> tuple[Any, ...]:
    constants = [_fingerprint(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    variables = code.co_names, code.co_varnames, code.co_freevars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    handlers = getattr(code, "co_exceptiontable", None)
    return code.co_code, variables, counts, code.co_flags & _STARRED, handlers, constants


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
        return parse(text)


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


def _contexts(module: ast.Module, statement: ast.stmt) -> list[list[ast.stmt]]:
    """Imports change how calls compile, and a notebook compiles each statement alone."""
    imports: list[ast.stmt] = [
        node for node in module.body if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    return [[*imports, statement], [statement]]


def _versions(context: list[ast.stmt], code: CodeType) -> list[CodeType]:
    module = compile_quietly(context, code.co_filename, code.co_flags)
    return [nested for nested in _nested_code(module) if nested.co_name == code.co_name]


def _namesakes(statement: ast.stmt, code: CodeType) -> list[tuple[Definition, str]]:
    found = _definitions(statement)
    return [(n, owner) for n, owner in found if getattr(n, "name", "<lambda>") == code.co_name]


def _find_at_its_line(code: CodeType, module: ast.Module) -> Definition | None:
    line = code.co_firstlineno
    for statement in module.body:
        if not _first_line(statement) <= line <= (statement.end_lineno or line):
            continue
        candidates = [each for each in _namesakes(statement, code) if _first_line(each[0]) == line]
        for context in (*_contexts(module, statement), module.body):
            compiled = [each for each in _versions(context, code) if each.co_firstlineno == line]
            if len(compiled) == len(candidates):
                for version, (node, owner) in zip(compiled, candidates, strict=True):
                    if _same_code(version, code):
                        return _mangle(node, owner)
    return None


def _find_anywhere(code: CodeType, module: ast.Module) -> Definition | None:
    """`%autoreload` compiles a changed function alone, from text that it prints of the tree."""
    for statement in module.body:
        candidates = _namesakes(statement, code)
        lines = [_first_line(node) for node, _ in candidates]
        if not candidates or lines != sorted(set(lines)):  # then lines cannot tell them apart
            continue
        for context in (*_contexts(module, statement), _parse(ast.unparse(statement)).body):
            compiled = sorted(_versions(context, code), key=lambda each: each.co_firstlineno)
            if len({each.co_firstlineno for each in compiled}) == len(compiled) == len(candidates):
                for version, (node, owner) in zip(compiled, candidates, strict=True):
                    if _fingerprint(version) == _fingerprint(code):
                        return _mangle(node, owner)
    return None


def _find(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    is_frozen = code.co_filename.startswith("<frozen ")  # part of the standard library
    file = namespace.get("__file__", "") if is_frozen else code.co_filename
    linecache.checkcache(file)
    own = "".join(linecache.getlines(file, namespace))
    for text in [own] if own else magic_cells(namespace):
        with contextlib.suppress(SyntaxError, ValueError):
            module = _parse(text)
            if found := _find_at_its_line(code, module) or _find_anywhere(code, module):
                return found
    return None


# By identity, because equal code objects may come from different files.
_known: dict[int, tuple[CodeType, Definition | None]] = {}


def declare_definition(code: CodeType, definition: Definition) -> None:
    """For code whose tree is in no file."""
    _known[id(code)] = code, definition


def definition_of(function: FunctionType) -> Definition | None:
    """The function's tree, or None if its source is missing or has changed. Do not edit it."""
    return definition_of_code(function.__code__, function.__globals__)


def definition_of_code(code: CodeType, namespace: dict[str, Any]) -> Definition | None:
    if id(code) not in _known:
        _known[id(code)] = code, _find(code, namespace)
    return _known[id(code)][1]
