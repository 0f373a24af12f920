"""Records a fixed-step solve as part of the step around it, so that the two fuse."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from loopfuse._capture.interpreter import branches, library, operators
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import items_of, iterate
from loopfuse._capture.interpreter.scalar_tensors import as_tensor
from loopfuse._capture.interpreter.values import Bound, Partial
from loopfuse._capture.tracing.scope import Closure, Scope
from loopfuse._errors import Refusal
from loopfuse._ode.problem import CALLBACKS
from loopfuse._ode.unrolled import States, Unrolled, are_plain, at_times, fixed_steps_of
from loopfuse._plan.scalars import varies

MOST_STEPS = 64  # a longer solve gains as much from a launch of its own
_BOUNDS = (4, 8, 16, 32, MOST_STEPS)  # few, since each needs a kernel

_NOT_INLINED = Refusal(
    "the step holds a solve that runs as a loop of its own",
    "call `odeint` with a fixed-step method and no option but step_size, for a few steps",
)


def _record_solve(
    interpreter: Interpreter,
    func: Any,
    y0: Any,
    t: Any,
    *,
    rtol: Any = None,
    atol: Any = None,
    method: Any = None,
    options: Any = None,
    event_fn: Any = None,
) -> Any:
    settings = {} if options is None else dict(items_of(interpreter, options))
    fixed = fixed_steps_of(interpreter.world.fix(method), settings)
    is_tuple = isinstance(y0, tuple)
    states = [*iterate(interpreter, y0)] if is_tuple else [y0]
    if fixed is None or event_fn is not None or not are_plain(states, t) or len(t) > MOST_STEPS:
        return NotImplemented
    is_made_by_the_step = isinstance(func, Closure | Partial | Bound)
    for name in () if is_made_by_the_step else CALLBACKS:
        if interpreter.truth(interpreter.call(hasattr, func, name)):
            return NotImplemented
    widths = t.detach().diff()
    is_monotonic = (widths > 0).all() | (widths < 0).all()
    interpreter.recorder.expect(is_monotonic & widths.isfinite().all())
    solver, history = Unrolled(interpreter.call, func, fixed.tableau, is_tuple), [states]
    if fixed.step_size is None:
        for start, end in itertools.pairwise(t.unbind()):
            history.append([*solver.step(start, end, history[-1])])
        return solver.packed(history)
    return solver.packed(_record_grid(interpreter, solver, states, t, fixed.step_size))


def _guess_bound(interpreter: Interpreter, count: Tensor) -> int:
    """A guess that has proved wrong too soon comes back among the masked branches."""
    with interpreter.recorder.paused():
        needed = float(count)
    for bound in _BOUNDS:
        guess = interpreter.recorder.line, bound
        if needed <= bound and guess not in interpreter.world.hints.masked:
            interpreter.truth(count <= bound, guess)
            return bound
    raise _NOT_INLINED.copy()


def _record_grid(
    interpreter: Interpreter, solver: Unrolled, states: States, t: Tensor, step_size: Any
) -> Sequence[States]:
    """The times decide how many steps there are. So each is a branch, up to a guessed bound."""
    if not isinstance(step_size, Tensor):
        step_size = as_tensor(interpreter, step_size, t.dtype).to(t.device)
    interpreter.recorder.expect(step_size > 0)
    span = t[-1] - t[0]
    count = ((span.abs() / step_size + 1).ceil() - 1).detach()
    stride, scope = step_size * span.detach().sign(), Scope(interpreter.world, "", {})
    knots, history = [t[0]], [tuple(states)]
    for step in range(_guess_bound(interpreter, count)):
        knots.append(torch.where(step + 1 < count, (step + 1) * stride + t[0], t[-1]))
        take = functools.partial(solver.step, knots[-2], knots[-1], history[-1])
        is_taken: Any = step == 0 or operators.condition(interpreter, step < count)
        if varies(is_taken):
            history.append(
                branches.run_both(interpreter, is_taken, scope, take, lambda: history[-1])
            )
        else:
            history.append(take() if interpreter.truth(is_taken) else history[-1])
    return at_times(t, knots, history)


def _record_own_solve(interpreter: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
    if (solution := _record_solve(interpreter, *args, **kwargs)) is NotImplemented:
        raise _NOT_INLINED.copy()
    return solution


def _refuse(interpreter: Interpreter, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise _NOT_INLINED.copy()


def teach_the_recorder() -> None:
    library.NAMED_HANDLERS["loopfuse._ode.api", "odeint"] = _record_own_solve
    for name in ("odeint_adjoint", "odeint_dense", "odeint_event"):
        library.NAMED_HANDLERS["loopfuse._ode.api", name] = _refuse
    library.NAMED_HANDLERS["torchdiffeq._impl.odeint", "odeint"] = _record_solve
