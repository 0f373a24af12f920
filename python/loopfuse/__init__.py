"""Makes the PyTorch loop that you already wrote as fast as a built-in layer."""

from loopfuse._compile import compile  # noqa: A004
from loopfuse._errors import CaptureError, FallbackWarning
from loopfuse._scan import scan
from loopfuse._session import stats

__all__ = ["CaptureError", "FallbackWarning", "compile", "scan", "stats"]
