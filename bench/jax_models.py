"""The first twelve workloads with `jax.lax.scan`. Products of inputs are moved out of the scan."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.nn import sigmoid, softplus

import workloads

Parameters = dict[str, Array]
State = tuple[Array, ...]
Cell = Callable[[Parameters, Array, Array, Array], State]


def linear(p: Parameters, name: str, x: Array) -> Array:
    product = x @ p[f"{name}.weight"].T
    return product + p[f"{name}.bias"] if f"{name}.bias" in p else product


def layer_norm(p: Parameters, name: str, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    scale = lax.rsqrt(jnp.mean(centred**2, -1, keepdims=True) + 1e-5)
    return centred * scale * p[f"{name}.weight"] + p[f"{name}.bias"]


def char_elman(p: Parameters, tokens: Array) -> Array:
    def step(h: Array, drive: Array) -> tuple[Array, Array]:
        h = jnp.tanh(drive + linear(p, "hh", h))
        return h, h

    drives = linear(p, "ih", p["embedding.weight"][tokens.T])
    _, states = lax.scan(step, jnp.zeros_like(drives[0]), drives)
    return linear(p, "head", states).swapaxes(0, 1).reshape(tokens.size, -1)


def lstm_update(gates: Array, c: Array) -> State:
    i, f, g, o = jnp.split(gates, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def lstm_cell(p: Parameters, drive: Array, h: Array, c: Array) -> State:
    return lstm_update(drive + linear(p, "hh", h), c)


def sublstm_cell(p: Parameters, drive: Array, h: Array, c: Array) -> State:
    i, f, z, o = jnp.split(sigmoid(drive + linear(p, "hh", h)), 4, axis=-1)
    c = f * c + z - i
    return sigmoid(c) - o, c


def layernorm_cell(p: Parameters, drive: Array, h: Array, c: Array) -> State:
    from_input = layer_norm(p, "norm_ih", drive)
    from_state = layer_norm(p, "norm_hh", linear(p, "hh", h))
    i, f, g, o = jnp.split(from_input + from_state, 4, axis=-1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(layer_norm(p, "norm_c", c)), c


def conv_cell(p: Parameters, x: Array, h: Array, c: Array) -> State:
    # Inside a scan, XLA's own convolution trains many times slower than this product of patches.
    _, height, width, _ = x.shape
    padded = jnp.pad(jnp.concatenate([x, h], axis=-1), ((0, 0), (1, 1), (1, 1), (0, 0)))
    shifts = [padded[:, i : i + height, j : j + width] for i in range(3) for j in range(3)]
    patches = jnp.concatenate(shifts, axis=-1)
    weight = p["gates.weight"].transpose(2, 3, 1, 0).reshape(patches.shape[-1], -1)
    return lstm_update(patches @ weight + p["gates.bias"], c)


def scan_cell(cell: Cell, p: Parameters, xs: Array) -> Array:
    def step(state: State, x: Array) -> tuple[State, Array]:
        h, c = cell(p, x, *state)
        return (h, c), h

    zeros = jnp.zeros_like(xs[0])
    drives = linear(p, "ih", xs) if "ih.weight" in p else xs
    return lax.scan(step, (zeros, zeros), drives)[1]


def convlstm(p: Parameters, frames: Array) -> Array:
    # The cell wants channels last.
    return scan_cell(conv_cell, p, frames.transpose(1, 0, 3, 4, 2)).transpose(1, 0, 4, 2, 3)


def gru(p: Parameters, xs: Array) -> Array:
    def step(h: Array, drives: State) -> tuple[Array, Array]:
        r = sigmoid(drives[0] + linear(p, "hr", h))
        z = sigmoid(drives[1] + linear(p, "hz", h))
        n = jnp.tanh(drives[2] + r * linear(p, "hn", h))
        h = (1 - z) * n + z * h
        return h, h

    drives = tuple(linear(p, name, xs) for name in ("xr", "xz", "xn"))
    return lax.scan(step, jnp.zeros_like(xs[0]), drives)[1]


def rate_network(p: Parameters, drives: Array) -> Array:
    dt = 0.1
    width = drives.shape[-1]
    weight = jnp.abs(p["weight"]) * jnp.where(jnp.arange(width) < 0.8 * width, 1.0, -4.0)
    tau = jnp.exp(p["log_tau"])

    def slope(v: Array, drive: Array) -> Array:
        return (jnp.tanh(v) @ weight.T + drive - v) / tau

    def step(v: Array, drive: Array) -> tuple[Array, Array]:
        k1 = slope(v, drive)
        k2 = slope(v + 0.5 * dt * k1, drive)
        k3 = slope(v + 0.5 * dt * k2, drive)
        k4 = slope(v + dt * k3, drive)
        v = v + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return v, v

    return lax.scan(step, jnp.zeros_like(drives[0]), drives)[1]


def morris_lecar(p: Parameters, currents: Array) -> Array:
    dt = 0.05

    def step(state: State, current: Array) -> tuple[State, Array]:
        v, w = state
        m_inf = 0.5 * (1 + jnp.tanh((v + 1.2) / 18))
        w_inf = 0.5 * (1 + jnp.tanh((v - 2) / 30))
        ionic = p["g_ca"] * m_inf * (v - 120) + p["g_k"] * w * (v + 84) + p["g_leak"] * (v + 60)
        w = w + dt * 0.04 * (w_inf - w) * jnp.cosh((v - 2) / 60)
        v = v + dt * (100 + 20 * current - ionic) / 20
        return (v, w), v / 100

    zeros = jnp.zeros_like(currents[0])
    return lax.scan(step, (zeros - 60, zeros), currents)[1]


@jax.custom_jvp
def spike(excess: Array) -> Array:
    return (excess > 0).astype(excess.dtype)


spike.defjvps(lambda tangent, _, excess: tangent / (1 + 10 * jnp.abs(excess)) ** 2)


def recurrent_lif(p: Parameters, xs: Array) -> Array:
    def step(state: State, drive: Array) -> tuple[State, Array]:
        current, voltage, spikes = state
        current = 0.5 * current + drive + linear(p, "recur", spikes)
        voltage = (p["decay"] * voltage + current) * (1 - lax.stop_gradient(spikes))
        spikes = spike(voltage - 1)
        return (current, voltage, spikes), spikes

    zeros = jnp.zeros_like(xs[0])
    return lax.scan(step, (zeros, zeros, zeros), linear(p, "feed", xs))[1]


def selective_scan(p: Parameters, xs: Array) -> Array:
    rate = jnp.exp(p["log_rate"])

    def step(state: Array, inputs: State) -> tuple[Array, Array]:
        x, dt, b, c = inputs
        state = jnp.exp(-dt[..., None] * rate) * state + (dt * x)[..., None] * b[:, None, :]
        return state, (state * c[:, None, :]).sum(-1)

    inputs = (xs, softplus(linear(p, "step", xs)), linear(p, "write", xs), linear(p, "read", xs))
    return lax.scan(step, jnp.zeros((xs.shape[1], *rate.shape)), inputs)[1]


MODELS: dict[type, Callable[[Parameters, Array], Array]] = {
    workloads.CharElman: char_elman,
    workloads.LSTM: partial(scan_cell, lstm_cell),
    workloads.SubLSTM: partial(scan_cell, sublstm_cell),
    workloads.LayerNormLSTM: partial(scan_cell, layernorm_cell),
    workloads.GRU: gru,
    workloads.ConvLSTM: convlstm,
    workloads.RateNetwork: rate_network,
    workloads.MorrisLecar: morris_lecar,
    workloads.RecurrentLIF: recurrent_lif,
    workloads.SelectiveScan: selective_scan,
}
