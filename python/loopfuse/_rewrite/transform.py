"""Rewrites a function so that its loops can be fused, and so can those of what it calls.

The result differs from the source in four ways. Each call `f(x)` becomes `resolve(f)(x)`. Each
operation that may call a method, such as `a @ b`, becomes `operations[i](a, b)`. Each loop offers
its remaining steps to a driver. And a list that a loop fills is read through a table of pending
blocks. Everything else, line numbers included, stays as it was.
"""

import ast
import copy
from collections.abc import Iterable
from types import CodeType
from typing import Any, NamedTuple

from loopfuse._errors import Line, Place
from loopfuse._plan.site import Site
from loopfuse._rewrite import comprehensions, trees
from loopfuse._rewrite.operations import Operation, operation_in
from loopfuse._source import names
from loopfuse._source.definitions import Definition, compile_quietly

HOOKS = "_lf_hooks"
SITES = "_lf_sites"
OPERATIONS = "_lf_operations"
DELEGATE = "_lf_delegate"

_REWRITTEN = (
    ast.Call,
    ast.For,
    ast.While,
    ast.Attribute,
    ast.Subscript,
    ast.BinOp,
    ast.Starred,
    ast.comprehension,
    ast.YieldFrom,
)
# Functions by their usual names, which only decide where to look. The real callee is checked.
_COLLECT = ("list", "tuple", "sum")
_PASS_ON = ("map", "enumerate", "islice")
_SEARCH = ("any", "all", "min", "max", "next", "sorted", "set", "dict")
_GIVE_NO_GENERATOR = ("items", "values")
_MAY_BE_FREE = ("zip", "enumerate", "reversed", "unbind")  # in their length, under an export
# Calls that look at the caller's variables, when they have this many arguments.
_LISTS_VARIABLES = {("locals", 0), ("vars", 0), ("dir", 0)}
_READS_VARIABLES = {*_LISTS_VARIABLES, ("eval", 1)}
_WRITES_VARIABLES = {("exec", 1)}

_OFFER = """
if {offered}:
    _lf_new = {driver}.offer({pending}, lambda: ({cells}))
    {assignments}
    continue
"""


def _name_of(node: ast.AST) -> str:
    """Of the function or method, if it is a call."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", getattr(function, "id", ""))


def _appended_name(node: ast.AST) -> ast.Name | None:
    """The list in `name.append(x)`, `name.extend([x])` or `name += [x]`."""
    match node:
        case ast.Call(func=ast.Attribute(value=ast.Name() as name, attr="append" | "extend")):
            return name
        case ast.AugAssign(target=ast.Name() as name, op=ast.Add(), value=ast.List()):
            return name
    return None


def _calls(node: ast.AST, functions: set[tuple[str, int]]) -> bool:
    return (
        isinstance(node, ast.Call) and (getattr(node.func, "id", ""), len(node.args)) in functions
    )


def reads_own_variables(definition: Definition) -> bool:
    return any(_calls(node, _READS_VARIABLES) for node in ast.walk(definition))


def _writes_through_locals(definition: Definition) -> bool:
    """Whether it may store into what `locals()` gives, and look at its variables again."""
    looks = [node for node in ast.walk(definition) if _calls(node, _READS_VARIABLES)]
    for node in ast.walk(definition) if len(looks) > 1 else []:
        match node:
            case ast.Subscript(holder, ctx=ast.Store()) | ast.Assign(value=holder) if _calls(
                holder, _LISTS_VARIABLES
            ):
                return True
            case ast.Attribute(holder, "update" | "setdefault") if holder in looks:
                return True
            case ast.Call(ast.Name("exec"), arguments) if any(each in looks for each in arguments):
                return True
    return False


def can_rewrite(definition: Definition) -> bool:
    has_our_names = any(name.startswith("_lf_") for name in names.names_in([definition]))
    calls_exec = any(_calls(node, _WRITES_VARIABLES) for node in ast.walk(definition))
    return not (has_our_names or calls_exec or _writes_through_locals(definition))


def _loops_async(node: ast.AST) -> bool:
    return isinstance(node, ast.AsyncFor) or bool(getattr(node, "is_async", False))


def _nodes(block: Iterable[ast.AST]) -> list[ast.AST]:
    return [node for statement in block for node in names.walk_scope(statement)]


class Tables(NamedTuple):
    """What rewritten code refers to by number."""

    sites: list[Site]
    operations: list[Operation]
    is_users: bool  # the operations of a library are left as they are


class _Rewriter(ast.NodeTransformer):
    """Rewrites one function body. Nested functions get their turn when they are called."""

    def __init__(
        self,
        code: CodeType,
        body: list[ast.stmt],
        own: set[str],
        cells: set[str],
        tables: Tables,
    ) -> None:
        self.code, self.own, self.cells, self.tables = code, own, cells, tables
        self.sites = tables.sites
        nodes = _nodes(body)
        lazy_scopes = (*names.SCOPES, ast.GeneratorExp)
        captured = names.names_in(node for node in nodes if isinstance(node, lazy_scopes))
        if any(_calls(node, _READS_VARIABLES) for node in nodes):
            captured |= own
        handlers = [node for node in nodes if isinstance(node, ast.Try)]
        cleanup = names.names_in(n for node in handlers for n in (*node.handlers, *node.finalbody))
        self.always_live = captured | cleanup | (cells - own)
        in_loops = _nodes(node for node in nodes if isinstance(node, ast.For | ast.While))
        appended = {name.id for node in in_loops if (name := _appended_name(node))}
        elsewhere = names.names_in(node for node in nodes if isinstance(node, names.COMPREHENSIONS))
        self.lists = (appended & own) - cells - captured - elsewhere
        # Most are methods and functions, which `resolve` looks at anyway.
        self.callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        self.consuming: set[ast.AST] = set()  # calls whose result goes straight into `list` or so
        self.searched: set[ast.AST] = set()  # arguments of `any`, `max` and the like
        self.moved: set[ast.AST] = set()  # what another comprehension runs over
        self.only_warns = False  # see `Site`
        self.after: set[str] = set()  # live after the current statement
        self.jumps: set[str] = set()
        self.statement: ast.stmt = body[0]
        self.prelude: list[ast.stmt] = []

    def rewrite(self, body: list[ast.stmt]) -> list[ast.stmt]:
        start = f"_lf_pending = {HOOKS}.Pending(); _lf_lonely = []" if self.lists else ""
        return trees.statements(start, body[0]) + self.block(body, set())

    def block(self, statements: list[ast.stmt], after: set[str]) -> list[ast.stmt]:
        outer = self.after, self.statement, self.prelude
        rewritten: list[ast.stmt] = []
        for statement in reversed(statements):
            self.after, self.statement, self.prelude = after, statement, []
            after = names.live_before([statement], after, self.jumps)
            result = self.visit(statement)
            rewritten[:0] = [*self.prelude, *(result if isinstance(result, list) else [result])]
        self.after, self.statement, self.prelude = outer
        return rewritten

    def generic_visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, names.SCOPES):
            return node
        blocks = {
            field: value
            for field, value in ast.iter_fields(node)
            if isinstance(value, list) and value and isinstance(value[0], ast.stmt)
        }
        # The `else` of a `try` runs between its body and what follows.
        after = self.after | (names.read_in(node) if isinstance(node, ast.Try) else set())
        for field in blocks:
            setattr(node, field, [])
        super().generic_visit(node)
        outer = self.always_live
        if isinstance(node, ast.Try | ast.With | ast.AsyncWith):
            self.always_live = outer | self.after | self.jumps  # an exception may skip to there
        for field, statements in blocks.items():
            setattr(node, field, self.block(statements, after))
        self.always_live = outer
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.target = self.visit(node.target)
        node.value = node.value and self.visit(node.value)
        return node

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id in self.lists and isinstance(node.ctx, ast.Load):
            return trees.call("_lf_pending.settle", node)
        return node

    def operation(self, node: ast.expr) -> ast.AST:
        self.generic_visit(node)
        is_method = isinstance(node, ast.Attribute) and node in self.callees
        if is_method or not self.tables.is_users or (found := operation_in(node)) is None:
            return node
        operation, operands = found
        self.tables.operations.append(operation)
        entry = f"{OPERATIONS}[{len(self.tables.operations) - 1}]"
        return ast.copy_location(trees.call(entry, *operands), node)

    visit_Attribute = visit_Subscript = visit_BinOp = operation

    def pattern(self, node: ast.pattern) -> ast.AST:
        """It can hold no call."""
        return node

    visit_MatchValue = visit_MatchClass = visit_MatchMapping = pattern

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        target = node.target
        if isinstance(target, ast.Name) and target.id in self.lists and not _appended_name(node):
            self.prelude += trees.statements(f"_lf_pending.settle({target.id})", node)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        if (name := _appended_name(node)) and name.id in self.lists:
            node.args = [self.visit(argument) for argument in node.args]
            return node
        if _calls(node, _LISTS_VARIABLES):
            return trees.call(f"{HOOKS}.without_our_names", node)
        first = node.args[0] if node.args else None
        function, builtin = _name_of(node), getattr(node.func, "id", "")
        if (
            builtin == "zip"
            and isinstance(first, ast.Starred)
            and not node.args[1:] + node.keywords
        ):
            return trees.call(f"{HOOKS}.unzipped", node.func, self.visit(first.value))
        if isinstance(first, ast.GeneratorExp) and builtin in ("list", "tuple"):
            node.args[0] = ast.copy_location(ast.ListComp(first.elt, first.generators), first)
        is_consuming = (builtin in _COLLECT and self.tables.is_users) or node in self.consuming
        if is_consuming:
            self.consuming.update(each for each in node.args if _name_of(each) in _PASS_ON)
        if builtin in _SEARCH or function == "join":
            self.searched.update(node.args)
        joins = function in ("stack", "cat", "concat")
        if joins and isinstance(first, ast.Name) and first.id in self.lists:
            uses = [n for n in ast.walk(self.statement) if getattr(n, "id", "") == first.id]
            reads = sum(isinstance(getattr(use, "ctx", None), ast.Load) for use in uses)
            is_simple = isinstance(self.statement, ast.Assign | ast.Return | ast.Expr)
            rebinds = isinstance(self.statement, ast.Assign) and len(uses) > reads
            is_dead = (rebinds or first.id not in self.after) and first.id not in self.always_live
            last_use = ast.copy_location(ast.Constant(is_simple and reads == 1 and is_dead), node)
            node.args[0] = last_use
            self.generic_visit(node)
            node.args[0] = first
            node.func = trees.call("_lf_pending.joiner", node.func, last_use)
            return node
        self.generic_visit(node)
        node.func = trees.call(f"{HOOKS}.{'consuming' if is_consuming else 'resolve'}", node.func)
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        node.value = self.visit(node.value)
        if isinstance(node.ctx, ast.Load) and self.tables.is_users:
            node.value = trees.call(f"{HOOKS}.drained", node.value)
        return node

    def visit_Expr(self, node: ast.Expr) -> Any:
        """What `yield from` delegates to gets a name, by which its loop finds the consumer."""
        self.generic_visit(node)
        if not isinstance(node.value, ast.YieldFrom):
            return node
        source = f"{DELEGATE} = _; yield from {DELEGATE}; {DELEGATE} = None"
        statements = trees.statements(source, node)
        statements[0].value = node.value.value
        return statements

    def header(self, node: ast.expr, hook: str = "lazily") -> ast.expr:
        """What a loop runs over, with `zip`, `unbind` and the like left lazy."""
        if not isinstance(node, ast.Call):
            visited: ast.expr = self.visit(node)
            return visited
        node.func = trees.call(f"{HOOKS}.{hook}", self.visit(node.func))
        node.args = [self.header(argument, hook) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def add_site(self, loop: ast.For | ast.While) -> int:
        nodes = _nodes([loop])
        appends = [name for node in nodes if (name := _appended_name(node))]
        read = {n.id for n in nodes if isinstance(n, ast.Name) and n not in appends}
        live = names.live_between_steps(loop, self.after | self.jumps) | self.always_live
        function = getattr(self.code, "co_qualname", self.code.co_name).rpartition("<locals>.")[2]
        site = Site(
            Place(Line(self.code.co_filename, loop.lineno), function),
            copy.deepcopy(loop),
            frozenset(self.own | self.cells),
            frozenset(live),
            frozenset(self.lists & names.names_in([loop])),
            frozenset(self.lists - read),
            self.only_warns,
        )
        self.sites.append(site)
        return len(self.sites) - 1

    def offer(self, number: int, offered: str) -> list[ast.stmt]:
        loop = self.sites[number].loop
        assert not callable(loop)
        # Not only those that it assigns: an export replaces the lists that it adds to.
        assigned = sorted((names.names_in([loop]) & self.own) - self.cells)
        source = _OFFER.format(
            offered=offered,
            driver=f"_lf_loop{number}",
            pending="_lf_pending" if self.lists else "None",
            cells="".join(f"{name}, " for name in sorted(self.cells)),
            assignments="\n    ".join(
                f"if {n!r} in _lf_new: {n} = _lf_new.pop({n!r})" for n in assigned
            ),
        )
        return trees.statements(source, loop)

    def loop_blocks(self, node: ast.For | ast.While, site: Site) -> None:
        node.orelse = self.block(node.orelse, self.after)
        outer, self.jumps = self.jumps, set(site.live)
        node.body = self.block(node.body, set(site.live))
        self.jumps = outer

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        number = self.add_site(node)
        start = trees.statements(f"_lf_loop{number} = {HOOKS}.enter_for({SITES}[{number}])", node)
        start[0].value.args.append(self.header(node.iter))
        self.loop_blocks(node, self.sites[number])
        unpack = ast.copy_location(ast.Assign([self.visit(node.target)], node.iter), node.target)
        loop = trees.statements(f"for _lf_item in _lf_loop{number}: _lf_item", node)[0]
        unpack.value = loop.body[0].value
        loop.body = [*self.offer(number, f"_lf_item is {HOOKS}.OFFER"), unpack, *node.body]
        loop.orelse = node.orelse
        return [*start, loop, *trees.statements(f"_lf_loop{number} = _lf_item = None", node)]

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        number = self.add_site(node)
        driver = f"_lf_loop{number}"
        start, wants = trees.statements(
            f"{driver} = {HOOKS}.enter_while({SITES}[{number}]); {driver}.wants()", node
        )
        node.test = ast.copy_location(
            ast.BoolOp(ast.Or(), [wants.value, self.visit(node.test)]), node.test
        )
        self.loop_blocks(node, self.sites[number])
        node.body[:0] = self.offer(number, f"{driver}.offering()")
        return [start, node, *trees.statements(f"{driver} = {driver}.finish()", node)]

    def unfused(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> ast.AST:
        """A comprehension that cannot be fused, but is reported if it turns out to hold state."""
        element, clause = (
            node.value if isinstance(node, ast.DictComp) else node.elt,
            node.generators[-1],
        )
        if not comprehensions.may_hold_state(element):
            return self.generic_visit(node)
        loop = trees.statements("for _ in _: _", node)[0]
        loop.target, loop.body[0].value = clause.target, element
        site = trees.statements(f"{SITES}[{self.add_site(loop)}]", node)[0].value
        self.generic_visit(node)
        clause.iter = trees.call(f"{HOOKS}.comprehension_items", site, clause.iter)
        return node

    visit_DictComp = unfused

    def comprehension(self, node: comprehensions.Comprehension) -> ast.AST:
        """One that may hold state, or take a generator's, becomes a loop in a function."""
        clause, has_state = node.generators[0], comprehensions.may_hold_state(node.elt)
        source, rebound = clause.iter, comprehensions.rebound_in(node)
        may_take_generator = isinstance(source, ast.Name | ast.Call | ast.GeneratorExp)
        may_take_generator &= self.tables.is_users and _name_of(source) not in _GIVE_NO_GENERATOR
        is_wanted = (has_state or may_take_generator) and node not in self.searched
        is_possible = comprehensions.can_move(node, self.statement)
        if not (is_wanted and is_possible and self.own.union(self.cells).issuperset(rebound)):
            return self.unfused(node)

        is_list = isinstance(node, ast.ListComp)
        is_plain = is_list and has_state and len(node.generators) == 1 and not clause.ifs
        name = self.define_as_loop(node, only_warns=not is_plain or node in self.moved)
        self.moved.update(ast.walk(source))
        if has_state or _name_of(source) in _MAY_BE_FREE:
            items = self.header(source, "lazily" if has_state else "lazily_in_export")
        else:
            items = self.visit(source)
        if is_plain or rebound:
            return trees.call(name, items if is_list else trees.call(f"{HOOKS}.started", items))
        # Most have a few terms and no state, and are quicker as they were written.
        as_loop, as_written, clause.iter = trees.expressions(
            f"{name}; lambda {comprehensions.ITEMS}: _; {comprehensions.ITEMS}", node
        )
        as_written.body = self.unfused(node)
        choose = "by_length" if has_state else "by_source"
        return trees.call(f"{HOOKS}.{choose}", as_loop, as_written, items)

    def define_as_loop(self, node: comprehensions.Comprehension, only_warns: bool) -> str:
        """Returns the name of its function."""
        name = f"_lf_comprehension{node.lineno}_{node.col_offset}"
        *declarations, function = comprehensions.as_function(node, name)
        own = names.assigned_in(clause.target for clause in node.generators)
        own |= {comprehensions.ITEMS, "_lf_list"}
        cells = (names.names_in(comprehensions.inner_parts(node)) & (self.own | self.cells)) - own
        inner = _Rewriter(self.code, function.body, own, cells, self.tables)
        inner.lists, inner.only_warns = set(), self.only_warns or only_warns
        function.body = inner.rewrite(function.body)
        self.prelude += [*declarations, function]
        return name

    visit_ListComp = visit_GeneratorExp = comprehension


def rewrite_code(
    code: CodeType, definition: Definition, is_users: bool
) -> tuple[CodeType, Tables] | None:
    """The rewritten code, with HOOKS and the tables as free variables, or None to leave it."""
    definition = copy.deepcopy(definition)
    keyword = "async def" if isinstance(definition, ast.AsyncFunctionDef) else "def"
    function = trees.statements(f"{keyword} _(): return", definition)[0]
    function.args = definition.args
    if isinstance(definition, ast.Lambda):
        function.body[0].value = definition.body
    else:
        function.body = definition.body
    nodes = _nodes(function.body)
    if not any(isinstance(node, _REWRITTEN) for node in nodes) or any(map(_loops_async, nodes)):
        return None
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    outside = names.declared(function.body, ast.Global) | set(code.co_freevars)
    own = (arguments | names.assigned_in(function.body) | set(code.co_varnames)) - outside
    # Since Python 3.12, co_varnames also lists the variables of comprehensions.
    bound_inside = names.assigned_in(n.target for n in nodes if isinstance(n, ast.comprehension))
    own = {name for name in own if name.isidentifier()}
    own -= bound_inside - arguments - names.assigned_in(function.body)
    cells = (own & set(code.co_cellvars)) | set(code.co_freevars)
    tables = Tables([], [], is_users)
    # Declarations go first, because the generated code may name a variable before the user does.
    declarations = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal)]
    body = _Rewriter(code, function.body, own, cells, tables).rewrite(function.body)
    function.body = [
        *declarations,
        *(_WithoutDeclarations().visit(statement) for statement in body),
    ]
    factory = trees.statements(
        f"def _({', '.join([HOOKS, SITES, OPERATIONS, *code.co_freevars])}): pass", definition
    )
    function.name, factory[0].body = "_lf_function", [function]
    module = compile_quietly(factory, code.co_filename, code.co_flags)
    rewritten = trees.inner_code(trees.inner_code(module, "_"), "_lf_function").replace(
        co_name=code.co_name
    )
    if hasattr(code, "co_qualname"):
        rewritten = rewritten.replace(co_qualname=code.co_qualname)
    return rewritten, tables


def is_rewritten(code: CodeType) -> bool:
    return HOOKS in code.co_freevars


class _WithoutDeclarations(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, names.SCOPES) else self.generic_visit(node)
