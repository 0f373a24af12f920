"""A right-hand side or an event function: as a graph of the core, and as calls of PyTorch."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._plan.recording import replay
from loopfuse._run.complex_parts import as_real
from loopfuse._run.core_loop import RecordedLoop

_Built = TypeVar("_Built")


class Field(abc.ABC):
    """Keeps the kernels that have been built around it."""

    def __init__(self, core: "_core.ode.Field", recorded: RecordedLoop, states: int) -> None:
        self.core, self.recorded, self.states = core, recorded, states
        self.row_axes = core.row_axes()  # of each parameter, or -1
        self._built: dict[Any, Any] = {}

    def cached(self, kind: Callable[..., _Built], *options: Any) -> _Built:
        """`kind(self, *options)`, made once."""
        built: _Built | None = self._built.get((kind, options))
        if built is None:
            try:
                built = self._built[kind, options] = kind(self, *options)
            except _core.Unsupported as error:
                raise Refusal(error.args[0], "use another method") from None
        return built

    @abc.abstractmethod
    def evaluate(
        self, time: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor]:
        """In PyTorch, at the user's time."""


class RecordedField(Field):
    def __init__(
        self,
        recorded: RecordedLoop,
        arguments: list[int],
        results: list[int],
        part_axes: Sequence[int],
        per_row: bool,
    ) -> None:
        """`arguments` and `results` are positions among the recorded inputs, with time first."""
        step = recorded.executable.loop
        try:
            core = _core.ode.make_field(step, arguments, results, per_row, part_axes)
        except _core.Unsupported as error:
            raise Refusal(error.args[0], "leave out the option per_sample") from None
        super().__init__(core, recorded, len(arguments) - 1)
        self._arguments, self._results, self._per_row = arguments, results, per_row

    def evaluate(
        self, time: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor]:
        if self._per_row:
            raise RuntimeError(
                "a solve with per_sample cannot be differentiated twice (create_graph=True) or "
                "with batched gradients"
            )
        inputs, others = self.recorded.inputs, iter(parameters)
        given = dict(zip(self._arguments, [time, *states], strict=True))
        values = {
            item.tensor: given[i] if i in given else next(others) for i, item in enumerate(inputs)
        }
        with torch._C._DisableAutocast():  # the recording holds its casts
            replay(self.recorded.calls, values)
        return [values[inputs[i].next] for i in self._results]


class AdjointField(Field):
    """Its states are the field's, their adjoints, the time's gradient, then the parameters'."""

    def __init__(self, field: Field, wanted: tuple[bool, ...]) -> None:
        states = 2 * field.states + 1 + sum(wanted)
        super().__init__(field.core.adjoint(wanted), field.recorded, states)
        self._field, self._wanted = field, wanted

    def evaluate(
        self, time: Tensor, states: Sequence[Tensor], parameters: Sequence[Tensor]
    ) -> list[Tensor]:
        count = self._field.states
        with torch.enable_grad():
            time, *point = (x.detach().requires_grad_() for x in (time, *states[:count]))
            parameters = [
                tensor.detach().requires_grad_(wanted)
                for tensor, wanted in zip(parameters, self._wanted, strict=True)
            ]
            slopes = self._field.evaluate(time, point, parameters)
            pairs = zip(slopes, states[count : 2 * count], strict=True)
            power = -torch.stack([(slope * adjoint).sum() for slope, adjoint in pairs]).sum()
        leaves = [*point, time, *(tensor for tensor in parameters if tensor.requires_grad)]
        gradients = [torch.zeros_like(leaf) for leaf in leaves]
        if power.requires_grad:
            gradients = list(torch.autograd.grad(power, leaves, materialize_grads=True))
        return [as_real(result.detach(), 0).to(time.dtype) for result in (*slopes, *gradients)]
