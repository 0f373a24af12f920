"""The base class of neurons."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

Value = Tensor | float
Changes = Mapping[str, Value | complex]


class Neuron(nn.Module):
    """A neuron model, written in elementwise PyTorch. `x.v` is the state named "v".

    Every tensor that the methods read is a scalar, (neurons,), (batch, neurons) or (batch, 1), and
    receives a gradient if it asks for one.
    """

    #: The name and initial value of each state. A state is complex if its initial value is.
    state: Changes = {}  # noqa: RUF012 (each instance gets a copy)
    #: The states that stand still during a refractory period. By default, the first that
    #: `threshold` reads.
    held: Sequence[str] | None = None

    def __init__(self) -> None:
        super().__init__()
        if isinstance(type(self).state, dict):
            self.state = dict(self.state)  # so that editing it changes this neuron alone

    def dynamics(self, x: Any) -> Changes:
        """The time derivative of each state. One that is left out is constant between events."""
        raise NotImplementedError(f"{type(self).__name__} must define dynamics(self, x)")

    def threshold(self, x: Any) -> Value:
        """The neuron fires when this rises through zero."""
        raise NotImplementedError(f"{type(self).__name__} must define threshold(self, x)")

    def reset(self, x: Any) -> Changes:
        """The states that firing changes."""
        raise NotImplementedError(f"{type(self).__name__} must define reset(self, x)")

    def on_spike(self, x: Any, w: Tensor) -> Changes:
        """The states that change when a spike arrives through a synapse of weight `w`.

        If each synapse carries several numbers, they are `w[..., 0]`, `w[..., 1]` and so on.
        """
        raise NotImplementedError(f"{type(self).__name__} must define on_spike(self, x, w)")

    def switches(self, x: Any) -> Sequence[tuple[Value, Changes]]:
        """Pairs of a condition and the changes made, with no spike, when it rises through zero."""
        return []
