"""What the parts of the recorder may ask of the whole."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor

from loopfuse._capture.tracing.hints import Hints
from loopfuse._plan.draws import Draw
from loopfuse._plan.recording import Recording


class Recorder(Protocol):
    recording: Recording
    draws: dict[int, Draw]
    hints: Hints
    filled: set[int]
    dropped: set[int]
    statistics: set[int]
    mask: Any
    tracks_grad: bool
    has_autocast: bool
    has_rounded: bool
    differentiates: bool
    fit_noise: Callable[[Tensor], Tensor]
    draw_for_selection: Callable[[Draw], Tensor | None]

    def add_input(self, real: Tensor, /) -> Tensor: ...
    def check(self, holds: Tensor, /) -> None: ...
    def draw_in_turn(self, draw: Draw, operands: Sequence[Tensor], /) -> Tensor: ...
    def index(self, tensor: Tensor, /) -> int: ...
    def note_copy(self, copy: Tensor, source: Tensor, /) -> None: ...
    def paused(self) -> AbstractContextManager[None]: ...
    def outside_the_step(self) -> AbstractContextManager[None]: ...
    def setting(self, **values: Any) -> AbstractContextManager[None]: ...
    def record_function(
        self, name: str, function: Callable[..., Any], /, **arguments: Any
    ) -> Any: ...
