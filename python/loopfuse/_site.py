"""A loop in the user's source, and what has been learnt about it."""

import ast
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from loopfuse._errors import Line, Place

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
    trusts_hidden_code: bool = False  # whether a function without source is taken to be pure

    plans: list["Plan"] = field(default_factory=list)  # newest first
    refusals: list["Plan"] = field(default_factory=list)  # the latest, reusable or not
    wasted_runs: int = 0  # in a row, that recorded a step and fused none
    unrecorded_runs: int = 0  # that are to pass before it is worth recording again
    findings: dict[Any, Any] = field(default_factory=dict)  # about its state, by cause

    @property
    def place(self) -> Place:
        return Place(self.line, self.function)
