"""Reports the loops that no rewrite has reached, and recursion, by tracing a model's first call.

Python and libraries have too many ways to call a function for `resolve` to know them all. Tracing
sees every one, but is too slow for later calls.
"""

import ast
import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from loopfuse._capture.record import MOST_LAYERS_WITH_DATA
from loopfuse._driver.account import Account
from loopfuse._driver.history import history_of
from loopfuse._driver.state_probe import MOST_LAYERS, count_layers
from loopfuse._errors import Line, Place, Refusal, StepsDiffer
from loopfuse._plan.site import Site
from loopfuse._reports import report
from loopfuse._rewrite import unreachable
from loopfuse._rewrite.transform import is_rewritten
from loopfuse._session import StepCounts
from loopfuse._source import names
from loopfuse._source.definitions import definition_of_code
from loopfuse._source.origins import is_library_frame, user_place

MOST_EVENTS = 200_000  # calls and lines: a tenth of a second, even if the call imports a package

# Nothing is known of its steps, so it is judged as warily as a loop whose steps differ.
_NOT_REACHED = StepsDiffer(
    "its function is called in a way that loopfuse does not follow",
    "move the loop into a plain function, and decorate that with `@loopfuse.compile`",
    only_warns=True,
)
_RECURSION = Refusal("it is written as recursion", "write it as a `for` statement", only_warns=True)
_IN_MAP = StepsDiffer(
    "it is a `map` that is stored, is short, or has several iterables",
    "write it as a `for` statement that appends to a list",
    only_warns=True,
)
_CALLS: Any = ast.parse("for _ in items: function(_)").body[0]

reported_otherwise: set[Line] = set()  # loops in code that `resolve` met, and could not rewrite
_sites: dict[int, tuple[CodeType, list[Site]]] = {}


@functools.lru_cache(maxsize=4096)
def _has_unseen_loop(code: CodeType) -> bool:
    return not is_rewritten(code) and unreachable.has_loop(code)


def _loops_in(frame: FrameType) -> Iterator[ast.For | ast.While]:
    definition = definition_of_code(frame.f_code, frame.f_globals)
    for child in ast.iter_child_nodes(definition or ast.Pass()):
        for node in names.walk_scope(child):
            if isinstance(node, ast.AsyncFor):
                yield ast.copy_location(ast.For(node.target, node.iter, node.body, []), node)
            elif isinstance(node, ast.For | ast.While):
                yield node


def _sites_in(frame: FrameType) -> list[Site]:
    code = frame.f_code
    if id(code) not in _sites:
        sites = []
        with contextlib.suppress(RecursionError):
            for loop in _loops_in(frame):
                place = Place(Line(code.co_filename, loop.lineno), code.co_name)
                sites.append(Site(place, loop, frozenset(), frozenset()))
        _sites[id(code)] = code, sites
    return [site for site in _sites[id(code)][1] if site.place.line not in reported_otherwise]


def _has_tensor(values: list[Any]) -> bool:
    shallow = [v for value in values for v in (value if type(value) in (list, tuple) else [value])]
    return any(isinstance(value, Tensor) for value in shallow)


class _TracedLoop:
    """Python comes back to the loop's first line after each step."""

    def __init__(self, site: Site, line: int) -> None:
        assert not callable(site.loop)
        self._site, self._loop = site, site.loop
        self._account: Account | None = None
        self._steps, self._is_in_body = 0, line == site.loop.lineno

    def at_line(self, frame: FrameType) -> None:
        loop, line = self._loop, frame.f_lineno
        if loop.body[0].lineno <= line <= (loop.body[-1].end_lineno or line):
            if line == loop.lineno and self._is_in_body:  # the whole loop is on one line
                self._after_step(frame)
            self._is_in_body = True
        elif not loop.lineno <= line < loop.body[0].lineno:
            self.close()
        elif self._is_in_body:
            self._is_in_body = False
            self._after_step(frame)

    def _after_step(self, frame: FrameType) -> None:
        self._steps += 1
        if self._account is None:
            self._account = Account(self._site, history_of(self._site), None)
            self._account.note_refusal(_NOT_REACHED)
        self._account.examine(frame, self._steps)
        self._account.report(self._steps)
        self._account.count(self._steps)

    def close(self) -> None:
        account, steps = self._account, self._steps
        self._account, self._steps, self._is_in_body = None, 0, False
        if account is not None:
            account.close(steps)


def _accounted_calls(place: Place, function: Any, items: Iterator[Any]) -> Iterator[Any]:
    """The probe finds `function` among the variables of this frame."""
    site = Site(place, _CALLS, frozenset(), frozenset())
    account, steps = Account(site, history_of(site), None), 0
    account.note_refusal(_IN_MAP)
    for steps, item in enumerate(items, start=1):
        yield item
        account.examine(sys._getframe(), steps)
        account.report(steps)
        account.count(steps)
    account.close(steps)


def items_for_map(function: Any, iterable: Any) -> Any:
    """A `map` is a loop too, and is over time if its function keeps a state."""
    if not is_traced() or isinstance(iterable, nn.Module):
        return iterable
    return _accounted_calls(user_place(), function, iter(iterable))


@dataclass
class _Nesting:
    """The calls of one function, since its outermost one began."""

    depth: int = 0
    deepest: int = 0
    calls: int = 0
    changes: int = 0  # how often an inner call has taken or given other tensors than the last
    _passed: Any = None

    def _note_passed(self, values: Any) -> None:
        tensors = [id(leaf) for leaf in pytree.tree_leaves(values) if isinstance(leaf, Tensor)]
        self.changes += not tensors or tensors != self._passed  # with none, objects hold the state
        self._passed = tensors

    def enter(self, frame: FrameType) -> None:
        self.depth += 1
        self.calls += 1
        self.deepest = max(self.deepest, self.depth)
        if 1 < self.depth == self.calls:
            self._note_passed(list(frame.f_locals.values()))

    def leave(self, frame: FrameType, result: Any) -> None:
        self.depth -= 1
        is_chain = self.deepest == self.calls
        if self.depth > 0:
            if is_chain:
                self._note_passed(result)
            return
        steps = min(self.deepest - 1, self.changes)
        self.deepest = self.calls = self.changes = 0
        # A tree of calls is not over time, and a chain that halves its data is short.
        if is_chain and steps > MOST_LAYERS_WITH_DATA:
            _judge_recursion(frame, steps, result)


def _judge_recursion(frame: FrameType, steps: int, result: Any) -> None:
    code, variables = frame.f_code, list(frame.f_locals.values())
    walks_layers = steps <= min(max(map(count_layers, variables), default=0), MOST_LAYERS)
    if _has_tensor([*pytree.tree_leaves(result), *variables]) and not walks_layers:
        StepCounts.eager += steps
        report(Place(Line(code.co_filename, code.co_firstlineno), code.co_name), _RECURSION)


class _TracedFrame:
    """The trace function of one call of the user's code."""

    def __init__(self, tracer: "_Tracer", nesting: _Nesting | None) -> None:
        self._tracer, self._nesting = tracer, nesting
        self._loops: list[_TracedLoop] | None = None
        self._line = 0

    def __call__(self, frame: FrameType, event: str, value: Any) -> "_TracedFrame":
        if event == "line":
            self._tracer.count_event()
            self._at_line(frame)
        elif event == "return" and self._nesting is not None:
            for loop in self._loops or []:
                loop.close()
            self._nesting.leave(frame, value)
        return self

    def _at_line(self, frame: FrameType) -> None:
        has_gone_back, self._line = frame.f_lineno <= self._line, frame.f_lineno
        # Reading the source is slow, and unsafe in a finalizer that has interrupted the parser.
        if self._loops is None and has_gone_back and _has_tensor(list(frame.f_locals.values())):
            self._loops = [_TracedLoop(site, self._line) for site in _sites_in(frame)]
        for loop in self._loops or []:
            loop.at_line(frame)


class _Tracer:
    def __init__(self) -> None:
        self._events = 0
        self._nestings: dict[tuple[str, int], _Nesting] = {}

    def __call__(self, frame: FrameType, event: str, _: Any) -> Any:
        self.count_event()
        if is_library_frame(frame):
            return None
        code = frame.f_code
        frame.f_trace_lines = _has_unseen_loop(code)
        if unreachable.is_generator(code):  # each resumption looks like a call
            return (frame.f_trace or _TracedFrame(self, None)) if frame.f_trace_lines else None
        nesting = self._nestings.setdefault((code.co_filename, code.co_firstlineno), _Nesting())
        nesting.enter(frame)
        return _TracedFrame(self, nesting)

    def count_event(self) -> None:
        self._events += 1
        if self._events > MOST_EVENTS and sys.gettrace() is self:
            sys.settrace(None)


@contextlib.contextmanager
def traced() -> Iterator[None]:
    """A thread has one trace function, and a debugger's or a coverage tool's is left in place."""
    tracer = _Tracer()
    if sys.gettrace() is None:
        sys.settrace(tracer)
    try:
        yield
    finally:
        if sys.gettrace() is tracer:
            sys.settrace(None)


def is_traced() -> bool:
    return type(sys.gettrace()) is _Tracer


def untraced(function: Any, /, *args: Any) -> Any:
    """For loopfuse's own work, which reports the user's code that it runs."""
    if not is_traced():
        return function(*args)
    tracer = sys.gettrace()
    sys.settrace(None)
    try:
        return function(*args)
    finally:
        sys.settrace(tracer)
