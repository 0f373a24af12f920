"""A loop in the user's source, or a call of `scan` or of a solver."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from loopfuse._errors import Place


class Variables(Protocol):
    def load(self, name: str) -> Any: ...
    def store(self, name: str, value: Any) -> None: ...


# The step of `scan` or a solver. It takes a way to make calls, the variables and an item.
StepFunction = Callable[[Callable[..., Any], Variables, Any], None]


@dataclass(frozen=True, eq=False)
class Site:
    place: Place
    loop: ast.For | ast.While | StepFunction
    local_names: frozenset[str]
    live: frozenset[str]  # locals that a later step, or the code after the loop, may read
    lists: frozenset[str] = frozenset()  # locals whose fused elements may stay one block
    only_appended: frozenset[str] = frozenset()  # those of them that this loop never reads
    only_warns: bool = False  # even with `strict=True`, since the first release left it alone
    # A solver's function, which is not run step after step. So no branch in it can be guessed.
    is_evaluation: bool = False

    @property
    def is_function(self) -> bool:
        """Then it is surely over time, and code without source text is taken to be pure."""
        return callable(self.loop)
