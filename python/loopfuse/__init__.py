"""Makes the PyTorch loop that you already wrote as fast as a built-in layer."""

from loopfuse import events
from loopfuse._compile import compile
from loopfuse._errors import CaptureError, FallbackWarning
from loopfuse._interpolate import interpolate
from loopfuse._ode.api import odeint, odeint_adjoint, odeint_dense, odeint_event
from loopfuse._run.threads import lend_torch_threads
from loopfuse._run.zig import offer_zig
from loopfuse._scan import scan
from loopfuse._sde.api import sdeint, sdeint_adjoint
from loopfuse._session import stats
from loopfuse._tools.explain import explain
from loopfuse._tools.profile import profile
from loopfuse._tools.verify import verify

lend_torch_threads()
offer_zig()

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "compile",
    "events",
    "explain",
    "interpolate",
    "odeint",
    "odeint_adjoint",
    "odeint_dense",
    "odeint_event",
    "profile",
    "scan",
    "sdeint",
    "sdeint_adjoint",
    "stats",
    "verify",
]
