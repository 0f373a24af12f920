"""Which names a piece of code reads and writes."""

import ast
import functools
from collections.abc import Iterable, Iterator, Sequence

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_REDUCTIONS = ("cat", "concat", "maximum", "minimum")  # which gather, as a sum does


def walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Like ast.walk, but it does not enter nested functions and classes."""
    yield node
    if not isinstance(node, SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from walk_scope(child)


@functools.lru_cache(maxsize=4096)
def yields(node: ast.stmt) -> bool:
    """Whether a function's body, or any other statement, has a `yield` of its own."""
    inner = (each for child in ast.iter_child_nodes(node) for each in walk_scope(child))
    return any(isinstance(each, ast.Yield | ast.YieldFrom) for each in inner)


@functools.lru_cache(maxsize=4096)
def kinds_in(node: ast.stmt) -> frozenset[type]:
    return frozenset(map(type, walk_scope(node)))


def names_in(nodes: Iterable[ast.AST]) -> set[str]:
    return {name.id for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name)}


def assigned_in(nodes: Iterable[ast.AST]) -> set[str]:
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.comprehension):
            names |= assigned_in([node.iter, *node.ifs])
        elif isinstance(node, ast.MatchAs | ast.MatchStar) and node.name:
            names |= {node.name} | assigned_in(ast.iter_child_nodes(node))
        elif not isinstance(node, SCOPES):
            names |= assigned_in(ast.iter_child_nodes(node))
    return names


def declared(body: Sequence[ast.AST], kind: type[ast.Global] | type[ast.Nonlocal]) -> set[str]:
    nodes = (node for statement in body for node in walk_scope(statement))
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def read_in(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    names = {name for child in ast.iter_child_nodes(node) for name in read_in(child)}
    if isinstance(node, ast.AugAssign):
        return names | names_in([node.target])
    if isinstance(node, COMPREHENSIONS):
        own = assigned_in(clause.target for clause in node.generators)
        return (names - own) | read_in(node.generators[0].iter)
    return names


def never_shared_in(node: ast.AST) -> set[str]:
    """Names that are only indexed, measured or added to, so that nothing else gets their value."""
    harmless: set[ast.AST] = set()
    for parent in ast.walk(node):
        match parent:
            case ast.Subscript(value) | ast.Call(ast.Name("len"), [value]):
                harmless.add(value)
            case ast.BinOp(left, ast.Add(), right):
                harmless |= {left, right}
    uses = [use for use in ast.walk(node) if isinstance(use, ast.Name) and use not in harmless]
    return names_in([node]) - {use.id for use in uses if isinstance(use.ctx, ast.Load)}


def _unindexed(node: ast.expr) -> ast.expr:
    is_part = isinstance(node, ast.Subscript) or getattr(node, "attr", "") == "data"
    return _unindexed(node.value) if is_part else node  # type: ignore[attr-defined]


def _accumulated(target: ast.expr, operands: list[ast.expr]) -> list[ast.expr]:
    """Both mentions of `x` in `x = x + y`, if the target is one of the operands."""
    same = [operand for operand in operands if ast.unparse(operand) == ast.unparse(target)]
    return [_unindexed(target), _unindexed(same[0])] if same else []


def collected_in(loop: ast.For | ast.While) -> tuple[list[ast.expr], list[ast.expr]]:
    """What the loop only adds up in, and what it only stores in. No step depends on either."""
    sums: list[ast.expr] = []
    stores: list[ast.expr] = []
    for node in ast.walk(loop):
        match node:
            case ast.AugAssign(target, ast.Add(), ast.List() | ast.Tuple()):
                stores.append(target)
            case ast.AugAssign(target, ast.Add() | ast.Sub()):
                sums.append(_unindexed(target))
            case ast.Assign([target], ast.BinOp(left, ast.Add() | ast.Sub())):
                sums += _accumulated(target, [left])
            case ast.Assign([target], ast.Call(ast.Attribute(attr=function), arguments)):
                operands = [e for a in arguments for e in getattr(a, "elts", [a])]
                sums += _accumulated(target, operands) if function in _REDUCTIONS else []
        match node:
            case ast.Call(ast.Attribute(target, "append" | "extend" | "insert")):
                stores.append(_unindexed(target))
            case ast.Assign([ast.Subscript() as target]):
                stores.append(_unindexed(target))
    places = (node for node in ast.walk(loop) if isinstance(node, ast.Name | ast.Attribute))
    read = {ast.unparse(node) for node in places if node not in sums and node not in stores}
    return (
        [node for node in sums if ast.unparse(node) not in read],
        [node for node in stores if ast.unparse(node) not in read],
    )


def carried_by(loop: ast.For | ast.While) -> set[str]:
    """The variables that one step assigns and the next one reads."""
    return live_between_steps(loop, set()) & assigned_in(loop.body)


def live_before(block: Sequence[ast.stmt], after: set[str], jumps: set[str]) -> set[str]:
    """The names whose values may be read from the start of `block` on.

    `after` are live once the block ends, and `jumps` wherever a break or continue lands.
    """
    live = after
    for statement in reversed(block):
        if isinstance(statement, ast.Assign):
            plain = [target for target in statement.targets if not read_in(target)]
            live = (live - assigned_in(plain)) | read_in(statement)
        elif isinstance(statement, ast.If):
            branches = (live_before(b, live, jumps) for b in (statement.body, statement.orelse))
            live = read_in(statement.test).union(*branches)
        elif isinstance(statement, ast.Raise):  # what a handler leads to counts as always live
            live = read_in(statement)
        elif isinstance(statement, ast.For | ast.While):
            header = statement.iter if isinstance(statement, ast.For) else statement.test
            live = live_between_steps(statement, live | jumps) | read_in(header)
        elif isinstance(statement, ast.With):
            header_names = {name for item in statement.items for name in read_in(item)}
            # The manager may swallow an exception, and so skip any assignment.
            live = live | live_before(statement.body, live, jumps) | header_names
        else:
            may_jump = any(isinstance(n, ast.Break | ast.Continue) for n in walk_scope(statement))
            live = live | read_in(statement) | (jumps if may_jump else set())
    return live


def live_between_steps(loop: ast.For | ast.While, after: set[str]) -> set[str]:
    in_body = live_before(loop.body, set(), set())
    if isinstance(loop, ast.For):
        in_body = (in_body - assigned_in([loop.target])) | read_in(loop.target)
    else:
        in_body |= read_in(loop.test)
    return in_body | after | live_before(loop.orelse, set(), set())
