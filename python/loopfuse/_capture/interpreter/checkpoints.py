"""`torch.utils.checkpoint` inside a step. The kernel recomputes whole steps in its place."""

from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._errors import Refusal


def _refusal(reason: str) -> Refusal:
    return Refusal(reason, 'call the function directly, and pass `memory="low"` to `compile`')


def _count_draws(interpreter: Interpreter) -> int:
    calls = interpreter.recorder.recording.calls
    return len(interpreter.recorder.draws) + sum(c.name.startswith("random::") for c in calls)


def _has_gradient(interpreter: Interpreter, args: tuple[Any, ...]) -> bool:
    interpreter.recorder.derivatives.begin_reading_flags()
    return any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)


def call(
    interpreter: Interpreter,
    function: Any,
    *args: Any,
    use_reentrant: Any = None,
    preserve_rng_state: Any = True,
    **kwargs: Any,
) -> Any:
    """Eager's backward calls the function again, so it must have no effect that would repeat."""
    is_reentrant = use_reentrant is not False
    has_options = not kwargs.keys().isdisjoint(
        ("context_fn", "determinism_check", "debug", "early_stop")
    )
    if has_options or (is_reentrant and kwargs):
        raise _refusal("`checkpoint` is given options that cannot be followed")
    if not torch.is_grad_enabled():
        return interpreter.call(function, *args, **kwargs)
    if is_reentrant and not _has_gradient(interpreter, args):
        raise _refusal("no argument of a reentrant `checkpoint` needs a gradient")
    interpreter.world.hints.saves_memory = True
    effects, draws = interpreter.effects(), _count_draws(interpreter)
    result = interpreter.call(function, *args, **kwargs)
    draws_anew = preserve_rng_state is not True and _count_draws(interpreter) > draws
    if interpreter.effects() != effects or draws_anew:
        raise _refusal("a function under `checkpoint` has effects, which backward repeats")
    parts = result if type(result) is tuple else (result,)
    if is_reentrant and not all(isinstance(part, Tensor | None) for part in parts):
        raise _refusal("a reentrant `checkpoint` gives something other than tensors")
    return result
