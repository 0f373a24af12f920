"""Makes the calls of a launch's steps that only report, such as `print`, in eager's order."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from loopfuse._errors import Line
from loopfuse._plan.plan import Plan
from loopfuse._plan.stretch import Stretch

_call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (on one line)


def caller_at(line: Line, name: str, module: dict[str, Any]) -> Callable[..., Any]:
    """A log record, a warning or an error names the file, line and function that it was made at."""
    code = _call.__code__.replace(co_filename=line.file, co_firstlineno=line.number, co_name=name)
    return FunctionType(code, module)


class _Made(threading.local):
    """The calls that a launch has made for a step that PyTorch is about to run."""

    lines: Sequence[Line] = ()
    error: Exception  # of the last


_made = _Made()


def _repeat(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    frame, lines = sys._getframe(1), _made.lines
    if not lines or lines[0] != (frame.f_code.co_filename, frame.f_lineno):
        _made.lines = ()
        return function(*args, **kwargs)
    _made.lines = lines[1:]
    if not _made.lines:
        raise vars(_made).pop("error")
    return None


def unless_made(function: Callable[..., Any]) -> Callable[..., Any]:
    """What to call for `print` and the like, so that each call has its outcome once."""
    return functools.partial(_repeat, function) if _made.lines else function


def make_reports(plan: Plan, stretch: Stretch) -> None:
    """If one raises, the stretch ends before its step. PyTorch runs that up to the same error."""
    per_step = stretch.scalars.per_step
    columns = [
        (
            report,
            caller_at(report.line, report.function_name, {}),
            stretch.scalars.taken(report.mask),
            [per_step(value) for value in report.args],
            {name: per_step(value) for name, value in report.kwargs.items()},
        )
        for report in plan.reports
    ]
    for step in range(stretch.steps if columns else 0):
        lines = []
        for report, caller, is_taken, args, kwargs in columns:
            if is_taken[step]:
                lines.append(report.line)
                named = {name: values[step] for name, values in kwargs.items()}
                try:
                    caller(unless_made(report.function), [values[step] for values in args], named)
                except Exception as error:
                    _made.lines, _made.error = lines, error
                    stretch.scalars.end_at(step)
                    return
