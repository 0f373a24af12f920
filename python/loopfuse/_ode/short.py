"""Runs a solve of a few fixed steps in PyTorch, where a launch would cost more than it saves."""

import itertools
from collections.abc import Mapping
from typing import Any

from loopfuse._ode.grid import even_grid
from loopfuse._ode.problem import CALLBACKS
from loopfuse._ode.unrolled import States, Unrolled, are_plain, at_times, fixed_steps_of
from loopfuse._session import current
from loopfuse._solving.arguments import direction_of
from loopfuse._solving.capture import call_directly
from loopfuse._solving.solver_loop import needs_gradient

MOST_EVALUATIONS = 3  # of a small function, which then take about as long as a launch


def solve_if_short(func: Any, y0: Any, t: Any, method: Any, options: Mapping[str, Any]) -> Any:
    """None if the solve is longer, or if the user wants to see it fused."""
    fixed, is_tuple = fixed_steps_of(method, options), isinstance(y0, tuple)
    states = [*y0] if is_tuple else [y0]
    must_fuse = options.get("strict", current.options.strict) or current.observer is not None
    if fixed is None or must_fuse or not are_plain(states, t) or not callable(func):
        return None
    most_steps = MOST_EVALUATIONS // fixed.tableau.evaluations
    if len(t) - 1 > most_steps or any(hasattr(func, name) for name in CALLBACKS):
        return None
    direction, knots = direction_of(t), t
    if fixed.step_size is not None:
        first, *_, last = t.tolist()
        if not abs(last - first) <= most_steps * fixed.step_size:
            return None
        knots = even_grid(t.cpu() * direction, fixed.step_size).to(t.device) * direction
    solver = Unrolled(call_directly, func, fixed.tableau, is_tuple)
    history: list[States] = [states]
    for start, end in itertools.pairwise(times := knots.unbind()):
        history.append([*solver.step(start, end, history[-1])])
    if knots is not t:
        is_at_ends = len(t) == 2 and not needs_gradient(t)
        history = [history[0], history[-1]] if is_at_ends else at_times(t, times, history)
    return solver.packed(history)
