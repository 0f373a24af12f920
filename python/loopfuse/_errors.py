"""What loopfuse raises and warns."""

from typing import NamedTuple


class FallbackWarning(UserWarning):
    """A loop was not fused and runs in ordinary PyTorch."""


class CaptureError(RuntimeError):
    """A loop was not fused, and `strict=True` forbids falling back."""


class Line(NamedTuple):
    file: str
    number: int


class Refusal(BaseException):
    """Why a step cannot be fused. It is no Exception, so that library code lets it through."""

    def __init__(self, reason: str, advice: str = "", line: Line | None = None) -> None:
        super().__init__(reason)
        self.reason = reason
        self.advice = advice
        self.line = line

    def copy(self) -> "Refusal":
        """One without a traceback, which would keep the frames' tensors alive."""
        return type(self)(self.reason, self.advice, self.line)


class NotTimeLoop(Refusal):
    """The loop is no recurrence over time, so there is nothing to warn about."""


class PicksObject(NotTimeLoop):
    """Each step uses another layer or parameter."""


class StepRaised(Refusal):
    """The step raised while it was recorded. If the model is at fault, PyTorch will say so."""
