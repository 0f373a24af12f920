"""Where the variables of interpreted code live."""

import ast
import builtins
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from torch import Tensor

from loopfuse._capture.tracing.world import World
from loopfuse._errors import Refusal
from loopfuse._plan.places import MISSING
from loopfuse._source import names
from loopfuse._source.definitions import Definition


@dataclass
class Undecided:
    """The value of a variable that two alternating branches leave unset or unlike."""

    refusal: Refusal | None = None  # why their values cannot be merged


@dataclass
class Scope:
    world: World
    file: str  # empty in library code
    module: dict[str, Any]
    variables: dict[str, Any] = field(default_factory=dict)
    own: frozenset[str] = frozenset()
    cells: dict[str, CellType] = field(default_factory=dict)
    parent: "Scope | None" = None
    first: str = ""  # the name of the first parameter, for `super()`
    live: frozenset[str] | None = None  # for the loop's own frame: what outlasts the step
    unshared: frozenset[str] = frozenset()  # its variables whose values the step hands to nothing

    def _place(self, name: str) -> tuple[Any, str]:
        if name in self.cells:
            return self.cells[name], "cell_contents"
        if name in self.own:
            return self.variables, name
        if self.parent is not None:
            return self.parent._place(name)
        self.world.root("{key}", self.module)
        return self.module, name

    def load(self, name: str) -> Any:
        holder, key = self._place(name)
        value = self.world.read(holder, key)
        if value is MISSING and holder is self.module:
            value = getattr(builtins, name, MISSING)
        if value is MISSING:
            raise NameError(name)
        if isinstance(value, Undecided):
            raise value.refusal or Refusal(
                f"`{name}` is set at some steps only",
                "give it a value of the same shape before the `if`",
            )
        return value

    def store(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor) and self.file:
            self.world.recorder.name(value, name)
        self.world.write(*self._place(name), value)

    def is_temporary(self, holder: Any, key: Any) -> bool:
        """Whether the place is a variable of the loop's frame that nothing reads after the step."""
        name = next((name for name, cell in self.cells.items() if cell is holder), None)
        name = key if holder is self.variables else name
        return self.live is not None and name is not None and name not in self.live

    def first_argument(self) -> Any:
        return (
            self.load(self.first) if self.first or not self.parent else self.parent.first_argument()
        )

    def for_comprehension(self, clauses: Sequence[ast.comprehension]) -> "Scope":
        own = frozenset(names.assigned_in(clause.target for clause in clauses))
        return Scope(self.world, self.file, self.module, self.world.made({}), own, parent=self)


@dataclass
class Closure:
    """A function that the step itself defines."""

    definition: Definition
    scope: Scope
    defaults: tuple[Any, ...]
    keyword_defaults: dict[str, Any]
