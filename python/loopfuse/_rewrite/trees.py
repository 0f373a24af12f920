"""Builds the pieces of syntax that the rewrite adds, each at a line of the user's."""

import ast
from types import CodeType
from typing import Any, TypeVar

from loopfuse._source.parsing import parse

_Node = TypeVar("_Node", bound=ast.AST)


def _placed(node: _Node, at: Any) -> _Node:
    for part in ast.walk(node):
        ast.copy_location(part, ast.Pass(lineno=at.lineno, col_offset=at.col_offset))
        part.end_lineno, part.end_col_offset = at.lineno, at.col_offset  # type: ignore[attr-defined]
    return node


def statements(source: str, at: ast.AST) -> list[Any]:
    return _placed(parse(source), at).body


def expressions(source: str, at: ast.AST) -> list[Any]:
    return [statement.value for statement in statements(source, at)]


def call(function: str, *arguments: ast.expr) -> ast.Call:
    node: ast.Call = expressions(f"{function}()", arguments[0])[0]
    node.args = list(arguments)
    return ast.copy_location(node, arguments[0])


def inner_code(code: CodeType, name: str) -> CodeType:
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
