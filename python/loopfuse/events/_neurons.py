"""Common neurons. Times are in milliseconds."""

# ruff: noqa: RUF012 (Neuron copies `state` for each instance)

from typing import Any

import torch
from torch import Tensor, nn

from loopfuse.events._neuron import Changes, Neuron, Value


def _register(neuron: Neuron, **values: Value) -> None:
    """An nn.Parameter is learnt; a number or a plain tensor becomes a buffer."""
    for name, value in values.items():
        if isinstance(value, nn.Parameter):
            neuron.register_parameter(name, value)
        elif isinstance(value, Tensor):
            neuron.register_buffer(name, value)
        else:
            neuron.register_buffer(name, torch.tensor(value, dtype=torch.float64))


class LIF(Neuron):
    """Leaky integrate-and-fire, with an exponentially decaying synaptic current."""

    state = {"v": 0.0, "i": 0.0}
    tau_m: Tensor
    tau_s: Tensor
    v_threshold: Tensor
    v_reset: Tensor

    def __init__(
        self,
        tau_m: Value = 20.0,
        tau_s: Value = 5.0,
        v_threshold: Value = 1.0,
        v_reset: Value = 0.0,
    ) -> None:
        super().__init__()
        _register(self, tau_m=tau_m, tau_s=tau_s, v_threshold=v_threshold, v_reset=v_reset)

    def dynamics(self, x: Any) -> Changes:
        return {"v": (x.i - x.v) / self.tau_m, "i": -x.i / self.tau_s}

    def threshold(self, x: Any) -> Value:
        return x.v - self.v_threshold

    def reset(self, x: Any) -> Changes:
        return {"v": self.v_reset}

    def on_spike(self, x: Any, w: Tensor) -> Changes:
        return {"i": x.i + w}


class QIF(Neuron):
    """Quadratic integrate-and-fire. Without input it rests at 0, and runs away above 1."""

    state = {"v": 0.0, "i": 0.0}
    tau_m: Tensor
    tau_s: Tensor
    current: Tensor
    v_peak: Tensor
    v_reset: Tensor

    def __init__(
        self,
        tau_m: Value = 10.0,
        tau_s: Value = 5.0,
        current: Value = 0.0,
        v_peak: Value = 10.0,
        v_reset: Value = 0.0,
    ) -> None:
        super().__init__()
        _register(self, tau_m=tau_m, tau_s=tau_s, current=current, v_peak=v_peak, v_reset=v_reset)

    def dynamics(self, x: Any) -> Changes:
        return {"v": (x.v * (x.v - 1) + x.i + self.current) / self.tau_m, "i": -x.i / self.tau_s}

    def threshold(self, x: Any) -> Value:
        return x.v - self.v_peak

    def reset(self, x: Any) -> Changes:
        return {"v": self.v_reset}

    def on_spike(self, x: Any, w: Tensor) -> Changes:
        return {"i": x.i + w}


class Izhikevich(Neuron):
    """Izhikevich's neuron, in millivolts. The defaults spike regularly."""

    state = {"v": -70.0, "u": -14.0, "i": 0.0}
    a: Tensor
    b: Tensor
    c: Tensor
    d: Tensor
    tau_s: Tensor
    current: Tensor

    def __init__(
        self,
        a: Value = 0.02,
        b: Value = 0.2,
        c: Value = -65.0,
        d: Value = 8.0,
        tau_s: Value = 5.0,
        current: Value = 0.0,
    ) -> None:
        super().__init__()
        _register(self, a=a, b=b, c=c, d=d, tau_s=tau_s, current=current)

    def dynamics(self, x: Any) -> Changes:
        return {
            "v": (0.04 * x.v + 5) * x.v + 140 - x.u + x.i + self.current,
            "u": self.a * (self.b * x.v - x.u),
            "i": -x.i / self.tau_s,
        }

    def threshold(self, x: Any) -> Value:
        return x.v - 30

    def reset(self, x: Any) -> Changes:
        return {"v": self.c, "u": x.u + self.d}

    def on_spike(self, x: Any, w: Tensor) -> Changes:
        return {"i": x.i + w}


class AdEx(Neuron):
    """Adaptive exponential integrate-and-fire.

    `v` is in millivolts above rest, and so are the currents, which are divided by the leak
    conductance.
    """

    state = {"v": 0.0, "u": 0.0, "i": 0.0}
    tau_m: Tensor
    tau_u: Tensor
    tau_s: Tensor
    v_onset: Tensor
    sharpness: Tensor
    a: Tensor
    b: Tensor
    current: Tensor
    v_peak: Tensor
    v_reset: Tensor

    def __init__(
        self,
        tau_m: Value = 10.0,
        tau_u: Value = 144.0,
        tau_s: Value = 5.0,
        v_onset: Value = 20.0,
        sharpness: Value = 2.0,
        a: Value = 0.13,
        b: Value = 2.7,
        current: Value = 0.0,
        v_peak: Value = 30.0,
        v_reset: Value = 0.0,
    ) -> None:
        super().__init__()
        _register(self, tau_m=tau_m, tau_u=tau_u, tau_s=tau_s, v_onset=v_onset, sharpness=sharpness)
        _register(self, a=a, b=b, current=current, v_peak=v_peak, v_reset=v_reset)

    def dynamics(self, x: Any) -> Changes:
        upswing = self.sharpness * torch.exp((x.v - self.v_onset) / self.sharpness)
        return {
            "v": (upswing - x.v - x.u + x.i + self.current) / self.tau_m,
            "u": (self.a * x.v - x.u) / self.tau_u,
            "i": -x.i / self.tau_s,
        }

    def threshold(self, x: Any) -> Value:
        return x.v - self.v_peak

    def reset(self, x: Any) -> Changes:
        return {"v": self.v_reset, "u": x.u + self.b}

    def on_spike(self, x: Any, w: Tensor) -> Changes:
        return {"i": x.i + w}


class Resonant(Neuron):
    """A membrane `v` with a slow feedback `n`, driven by a synapse `s` that rises through `r`."""

    state = {"v": 0.0, "n": 0.0, "s": 0.0, "r": 0.0}
    tau_m: Tensor
    tau_n: Tensor
    tau_s: Tensor
    tau_r: Tensor
    g: Tensor
    h: Tensor
    current: Tensor
    g_exc: Tensor
    g_inh: Tensor
    v_threshold: Tensor
    v_reset: Tensor

    def __init__(
        self,
        tau_m: Value = 2.0,
        tau_n: Value = 16.0,
        tau_s: Value = 5.0,
        tau_r: Value = 1.5,
        g: Value = 0.875,
        h: Value = 4.0,
        current: Value = 0.0,
        g_exc: Value = 1.0,
        g_inh: Value = -1.0,
        v_threshold: Value = 1.0,
        v_reset: Value = 0.0,
    ) -> None:
        super().__init__()
        _register(self, tau_m=tau_m, tau_n=tau_n, tau_s=tau_s, tau_r=tau_r, g=g, h=h)
        _register(self, current=current, g_exc=g_exc, g_inh=g_inh)
        _register(self, v_threshold=v_threshold, v_reset=v_reset)

    def dynamics(self, x: Any) -> Changes:
        return {
            "v": (self.current + x.s - self.g * x.v - self.h * x.n) / self.tau_m,
            "n": (x.v - x.n) / self.tau_n,
            "s": (x.r - x.s) / self.tau_s,
            "r": -x.r / self.tau_r,
        }

    def threshold(self, x: Any) -> Value:
        return x.v - self.v_threshold

    def reset(self, x: Any) -> Changes:
        return {"v": self.v_reset}

    def on_spike(self, x: Any, w: Tensor) -> Changes:
        return {"r": x.r + w * torch.where(w >= 0, self.g_exc, -self.g_inh)}
