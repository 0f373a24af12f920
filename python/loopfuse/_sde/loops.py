"""The kernels of stochastic solves. src/sde/loops.h lists their inputs and results."""

from collections.abc import Sequence

from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._plan.recording import Role
from loopfuse._solving.field import Field
from loopfuse._solving.solver_loop import SolverLoop, spans_between
from loopfuse._solving.system import System


class SdeLoop(SolverLoop):
    def __init__(
        self,
        field: Field,
        kinds: tuple["_core.sde.Noise", bool],
        method: "_core.sde.Method",
        noises: int,
        is_standard: bool,
        wanted: tuple[bool, ...] | None = None,
    ) -> None:
        """With the parameters that are `wanted`, it is the adjoint's."""
        equation = _core.sde.Equation(field.core, *kinds)
        if wanted is None:
            loop = _core.sde.solver_loop(equation, method, noises, is_standard)
        else:
            loop = _core.sde.adjoint_loop(equation, method, noises, wanted)
        super().__init__(loop, field)
        if self.gpu is not None and field.recorded.hosted:
            name = field.recorded.hosted[0].name
            raise Refusal(f"on a GPU, {name} is not fused in a stochastic solve", "leave it out")
        states = range(2, len(loop.input_types) - len(field.row_axes))
        self.roles = {0: Role.SEQUENCE, 1: Role.SEQUENCE} | dict.fromkeys(states, Role.CARRY)
        self.can_race = self.can_replay = False

    def advance(
        self, system: System, knots: Tensor, noise: Tensor, states: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """The last states, and the other results."""
        inputs = [spans_between(knots).squeeze(1), noise, *states, *system.parameters]
        results = self(system, inputs, len(noise))
        return results[: len(states)], results[len(states) :]
