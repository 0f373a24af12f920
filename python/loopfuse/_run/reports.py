"""Makes the calls of a launch's steps that only report, such as `print`, in eager's order."""

from collections.abc import Callable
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


def make_reports(plan: Plan, stretch: Stretch) -> None:
    """If one raises, the stretch ends before its step. PyTorch then raises it again."""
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
        for report, caller, is_taken, args, kwargs in columns:
            if is_taken[step]:
                named = {name: values[step] for name, values in kwargs.items()}
                try:
                    caller(report.function, [values[step] for values in args], named)
                except Exception:
                    stretch.scalars.end_at(step)
                    return
