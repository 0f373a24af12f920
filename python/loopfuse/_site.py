"""A loop in the user's source, and what has been learnt about it."""

import ast
import linecache
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from loopfuse._errors import Line, Refusal

if TYPE_CHECKING:
    from loopfuse._launch.plan import Plan


@dataclass(eq=False)
class Site:
    loop: ast.For | ast.While
    line: Line
    function: str
    local_names: frozenset[str]
    live: frozenset[str]  # locals that a later step, or the code after the loop, may read
    lists: frozenset[str] = frozenset()  # locals whose fused elements may stay one block
    only_appended: frozenset[str] = frozenset()  # those of them that this loop never reads
    ends_with_loop: frozenset[str] = frozenset()  # live locals that only later steps read
    trusts_hidden_code: bool = False  # whether a function without source is taken to be pure

    plans: list["Plan"] = field(default_factory=list)  # most recently used first
    wasted_runs: int = 0  # in a row, that tried to fuse and gained nothing
    skips: int = 0  # runs left before the next attempt
    layers: int = 0  # its length, once it has turned out to run over layers
    warned: bool = False


def describe_fallback(function: str, line: Line, refusal: Refusal) -> str:
    """Where, why, and what to do."""
    cause = refusal.line or line
    lines = [f"the loop in {function} ({line.file}:{line.number}) was not fused."]
    if cause != line:
        lines.append(f"At {cause.file}:{cause.number}:")
    if text := linecache.getline(*cause).strip():
        lines.append(f"    {text}")
    reason = refusal.reason.rstrip()
    lines.append(f"Cause: {reason}" if reason.endswith((".", "?")) else f"Cause: {reason}.")
    if refusal.advice:
        lines.append(f"To fuse it, {refusal.advice}.")
    return "\n".join(lines)
