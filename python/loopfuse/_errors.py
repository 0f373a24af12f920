"""What loopfuse raises and warns."""

import re
import traceback
from pathlib import Path
from typing import NamedTuple


class FallbackWarning(UserWarning):
    """A loop was not fused and runs in ordinary PyTorch."""


class CaptureError(RuntimeError):
    """A loop was not fused, and `strict=True` forbids falling back."""


class Line(NamedTuple):
    file: str
    number: int


class Place(NamedTuple):
    line: Line
    function: str
    solved: str = ""  # at a call of a solver, the name of the user's equation

    def describe(self) -> str:
        subject = f"the solve of {self.solved}" if self.solved else "the loop"
        return f"{subject} in {self.function} ({self.line.file}:{self.line.number})"


class Refusal(BaseException):
    """Why a step cannot be fused. It is no Exception, so that library code lets it through."""

    def __init__(
        self, reason: str, advice: str, line: Line | None = None, *, only_warns: bool = False
    ) -> None:
        """`advice` completes "To fuse it, ...".

        Even with `strict=True`, a refusal `only_warns` if an earlier release ran such loops.
        """
        super().__init__(reason)
        self.reason, self.advice, self.line, self.only_warns = reason, advice, line, only_warns

    def copy(self) -> "Refusal":
        """One without a traceback, which would keep the frames' tensors alive."""
        fresh = type(self).__new__(type(self), *self.args)
        vars(fresh).update(vars(self))
        return fresh

    @property
    def cause(self) -> tuple[Line | None, str]:
        """Equal for refusals that differ only in sizes."""
        return self.line, re.sub(r"(?<![\w.])\d+", "", self.reason)


class NotTimeLoop(Refusal):
    """The loop is no recurrence over time, so there is nothing to warn about."""


class PicksObject(NotTimeLoop):
    """Each step uses another layer or parameter."""


class HoldsLongerLoop(Refusal):
    """The inner loop is more likely to be the one over time."""


class StepsDiffer(Refusal):
    """Steps differ in their shapes or options, as those of a loop over lags or layers do."""


class DependsOnValues(Refusal):
    """What a step does depends on the values in a tensor."""


class StepRaised(Refusal):
    """The step raised while it was recorded. If the model is at fault, PyTorch will say so."""


class RecordingRaised(StepRaised):
    """An exception that no code of the step handles. If PyTorch runs the step, it was our bug."""

    origin = ""  # the last line of loopfuse that it passed through

    def as_bug(self) -> "InternalError":
        return InternalError(f"{self.reason}, at {self.origin}", self.line)


class InternalError(Refusal):
    """A bug in loopfuse, and no limit of it. The loop still runs, in PyTorch."""

    def __init__(self, what: str, line: Line | None = None) -> None:
        advice = "report this bug in loopfuse, with the loop's code"
        super().__init__(f"internal error: {what}", advice, line)


class LoopEnds(StepRaised):
    """There is no next step to record."""


def origin_of(error: BaseException) -> str:
    """The innermost of our own lines in its traceback."""
    package = Path(__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    return f"{Path(last.filename).relative_to(package.parent)}:{last.lineno}"
