"""What each part of the interpreter may ask of the whole, which `syntax.py` puts together."""

import abc
import ast
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from loopfuse._capture.tracing.buffers import Buffers
from loopfuse._capture.tracing.mirrors import Mirrors
from loopfuse._capture.tracing.recalls import Recalls
from loopfuse._capture.tracing.scope import Scope
from loopfuse._capture.tracing.world import World
from loopfuse._errors import StepRaised


class Interpreter(abc.ABC):
    def __init__(self, world: World, trusts_hidden_code: bool) -> None:
        self.world, self.recorder = world, world.recorder
        self.buffers = Buffers(world)
        self.mirrors = Mirrors(self.buffers)
        self.recalls = Recalls(self.buffers)
        self.trusts_hidden_code = trusts_hidden_code  # whether code without source may just run
        self.ran_hidden_code = False
        self._foreseen: list[BaseException] = []
        self.unused: set[ast.expr] = set()  # expressions that are statements
        self.gathered_views: list[int] = []  # copies of `x[i]`, where only the kernel knows `i`
        self.data_of: dict[int, Tensor] = {}  # for each result of `.data`, the tensor itself

    @abc.abstractmethod
    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    @abc.abstractmethod
    def evaluate(self, node: ast.expr | None, scope: Scope) -> Any: ...

    @abc.abstractmethod
    def run_body(self, body: Sequence[ast.stmt], scope: Scope) -> Any:
        """Run the statements of a function, and return what it returns."""

    @abc.abstractmethod
    def generator(self, body: Sequence[ast.stmt], scope: Scope) -> Iterator[Any]:
        """Run the statements of a generator function, as its items are asked for."""

    @abc.abstractmethod
    def truth(self, value: Any, branch: Any = None) -> bool:
        """`bool(value)`. The recording then holds only for steps at which that is the same."""

    def foresee(self, error: BaseException) -> BaseException:
        """Note that it follows from guarded reads alone, and so comes at every step."""
        self._foreseen.append(error)
        return error

    def is_foreseen(self, error: BaseException) -> bool:
        return isinstance(error, KeyError | AttributeError) or error in self._foreseen

    def go_on_after(self, error: BaseException) -> None:
        """The step handles this exception."""
        if not self.is_foreseen(error):
            reason = f"the step raises and handles {type(error).__name__}"
            raise StepRaised(reason, "test for that case with `if`") from None

    def effects(self) -> tuple[int, ...]:
        """A value that changes whenever the step does something that outlasts an expression."""
        written = sum(self.world.is_outside(write.holder) for write in self.world.journal)
        entries = sum(e.written for b in self.buffers.all.values() for e in b.entries.values())
        calls = len(self.world.reports) + len(self.world.draws.calls)
        return written, entries, calls, len(self.recorder.edited_inputs())
