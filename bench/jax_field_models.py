"""The field workloads with `jax.lax.scan`. Products of inputs are moved out of the scan."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.nn import logsumexp, sigmoid, softmax, softplus
from jax.scipy.linalg import cho_solve, solve_triangular

import field_workloads
from jax_models import Parameters, State, linear, lstm_update


def resonant_filter(p: Parameters, audio: Array) -> Array:
    radius = sigmoid(p["radius"])
    a1, a2 = 2 * radius * jnp.cos(0.5 + p["depth"] * jnp.tanh(audio)), -(radius**2)

    def step(state: State, inputs: State) -> tuple[State, Array]:
        (y1, y2), (x, a) = state, inputs
        y = x + a * y1 + a2 * y2
        return (y, y1), y

    zeros = jnp.zeros_like(audio[0])
    return lax.scan(step, (zeros, zeros), (audio, a1))[1]


def catchment(p: Parameters, weather: Array) -> Array:
    melt_rate, capacity, shape, fast, slow = sigmoid(p["raw"])
    capacity = 50 + 200 * capacity

    def step(state: State, day: Array) -> tuple[State, Array]:
        snow, soil, ground = state
        rain, warmth, demand = 5 * jnp.abs(day[:, 0]), 8 * day[:, 1], jnp.abs(day[:, 2])
        snow = snow + rain * (warmth < 0)
        melt = jnp.minimum(4 * melt_rate * jnp.maximum(warmth, 0), snow)
        water = rain * (warmth >= 0) + melt
        recharge = water * jnp.minimum(soil / capacity, 1) ** (1 + 3 * shape)
        soil = jnp.maximum(soil + water - recharge - demand * soil / capacity, 1e-3)
        ground = ground + (1 - fast) * recharge
        base = 0.1 * slow * ground
        return (snow - melt, soil, ground - base), fast * recharge + base

    ones = jnp.ones_like(capacity)
    return lax.scan(step, (ones, ones, ones), weather)[1]


def kalman(p: Parameters, readings: Array) -> Array:
    a, c, drift = p["motion"], p["sensor"], jnp.diag(jnp.exp(p["log_drift"]))

    def step(state: State, inputs: State) -> tuple[State, Array]:
        (mean, cov), (y, noise) = state, inputs
        mean, cov = a @ mean, a @ cov @ a.T + drift
        spread = c @ cov @ c.T + noise[..., None] * jnp.eye(len(c))
        error = y[..., None] - c @ mean
        root = jnp.linalg.cholesky(spread)
        gain = cho_solve((root, True), c @ cov).mT
        white = solve_triangular(root, error, lower=True)
        score = -(white**2).sum((1, 2)) / 2 - jnp.log(root.diagonal(0, 1, 2)).sum(1)
        return (mean + gain @ error, cov - gain @ spread @ gain.mT), score

    batch = readings.shape[1]
    start = jnp.zeros((batch, len(a), 1)), jnp.broadcast_to(drift, (batch, *drift.shape))
    return lax.scan(step, start, (readings, 0.1 + softplus(linear(p, "noise", readings))))[1]


def chain_crf(p: Parameters, emissions: Array) -> Array:
    def step(score: Array, emission: Array) -> tuple[Array, None]:
        return logsumexp(score[:, :, None] + p["transition"], axis=1) + emission, None

    return logsumexp(lax.scan(step, emissions[0], emissions[1:])[0], axis=1)


def attention_decoder(p: Parameters, xs: Array) -> Array:
    source, width = xs[::-1].swapaxes(0, 1), xs.shape[-1]
    keys, weight = linear(p, "key", source), p["cell.weight_ih"]

    def step(h: Array, drive: Array) -> tuple[Array, Array]:
        scores = linear(p, "score", jnp.tanh(keys + linear(p, "query", h)[:, None]))
        context = (softmax(scores, axis=1).mT @ source)[:, 0]
        xr, xz, xn = jnp.split(drive + context @ weight[:, width:].T, 3, axis=1)
        hr, hz, hn = jnp.split(h @ p["cell.weight_hh"].T + p["cell.bias_hh"], 3, axis=1)
        candidate = jnp.tanh(xn + sigmoid(xr + hr) * hn)
        h = candidate + sigmoid(xz + hz) * (h - candidate)
        return h, h

    return lax.scan(step, source.mean(1), xs @ weight[:, :width].T + p["cell.bias_ih"])[1]


def history_attention(p: Parameters, xs: Array) -> Array:
    """Shapes in a scan are fixed, so the history is allocated whole and masked."""
    steps, batch, width = xs.shape
    weight = p["mix.weight"]

    def step(history: Array, inputs: State) -> tuple[Array, None]:
        t, query, drive = inputs
        scores = jnp.einsum("btw,bw->bt", history, query) / math.sqrt(width)
        shares = softmax(jnp.where(jnp.arange(steps) < t, scores, -jnp.inf), axis=1)
        recalled = jnp.einsum("bt,btw->bw", shares, history)
        return history.at[:, t].set(jnp.tanh(drive + recalled @ weight[:, width:].T)), None

    start = jnp.zeros((batch, steps, width)).at[:, 0].set(jnp.tanh(xs[0]))
    drives = xs[1:] @ weight[:, :width].T + p["mix.bias"]
    return lax.scan(step, start, (jnp.arange(1, steps), linear(p, "query", xs[1:]), drives))[0]


def complex_lru(p: Parameters, xs: Array) -> Array:
    pole = jnp.exp(lax.complex(-jnp.exp(p["log_decay"]), p["angle"]))

    def step(h: Array, x: Array) -> tuple[Array, Array]:
        h = pole * h + x
        return h, h.real

    return lax.scan(step, jnp.zeros_like(xs[0], dtype=pole.dtype), xs)[1]


def delta_rule(p: Parameters, xs: Array) -> Array:
    rates = sigmoid(linear(p, "rate", xs))
    parts = linear(p, "project", xs).reshape(*xs.shape[:2], 3, rates.shape[-1], -1)
    qs, ks, vs = jnp.moveaxis(parts, 2, 0)
    ks = ks / jnp.linalg.norm(ks, axis=-1, keepdims=True)

    def step(memory: Array, inputs: State) -> tuple[Array, Array]:
        q, k, v, rate = inputs
        surprise = rate[..., None] * (v - jnp.einsum("bhk,bhkv->bhv", k, memory))
        memory = memory + k[..., :, None] * surprise[..., None, :]
        return memory, jnp.einsum("bhk,bhkv->bhv", q, memory)

    start = jnp.zeros((*ks.shape[1:], vs.shape[-1]))
    return lax.scan(step, start, (qs, ks, vs, rates))[1].reshape(xs.shape)


def batchnorm_gru(p: Parameters, xs: Array) -> Array:
    """It keeps no running statistics, which spares it a little work."""

    def step(h: Array, drive: Array) -> tuple[Array, Array]:
        recurrent = linear(p, "recur", h)
        normal = (recurrent - recurrent.mean(0)) * lax.rsqrt(recurrent.var(0) + 1e-5)
        z, candidate = jnp.split(drive + normal * p["norm.weight"] + p["norm.bias"], 2, axis=1)
        h = jnp.tanh(candidate) + sigmoid(z) * (h - jnp.tanh(candidate))
        return h, h

    return lax.scan(step, jnp.tanh(xs[0]), linear(p, "feed", xs))[1]


def packed_lstm(p: Parameters, xs: Array) -> Array:
    """Shapes in a scan are fixed, so all rows run to the end, and the live ones are picked."""

    def step(state: State, drive: Array) -> tuple[State, Array]:
        h, c = lstm_update(drive + state[0] @ p["cell.weight_hh"].T, state[1])
        return (h, c), h

    drives = xs @ p["cell.weight_ih"].T + p["cell.bias_ih"] + p["cell.bias_hh"]
    zeros = jnp.zeros_like(xs[0])
    lengths = field_workloads.PackedLSTM.lengths(*xs.shape[:2]).numpy()
    return lax.scan(step, (zeros, zeros), drives)[1][np.arange(len(xs))[:, None] < lengths]


def sparse_circuit(p: Parameters, drives: Array) -> Array:
    def step(v: Array, drive: Array) -> tuple[Array, Array]:
        current = drive.at[:, p["post"]].add(jnp.tanh(v)[:, p["pre"]] * p["weight"])
        v = v + 0.1 * (current - v)
        return v, v

    return lax.scan(step, jnp.zeros_like(drives[0]), drives)[1]


def wave(p: Parameters, pulses: Array) -> Array:
    stiffness = 0.4 * sigmoid(p["speed"])

    def step(state: State, pulse: Array) -> tuple[State, Array]:
        now, before = state
        u = jnp.pad(now, ((0, 0), (1, 1), (1, 1)))
        bend = u[:, :-2, 1:-1] + u[:, 2:, 1:-1] + u[:, 1:-1, :-2] + u[:, 1:-1, 2:] - 4 * now
        after = (1.99 * now - 0.99 * before + stiffness * bend).at[:, 3, 3].add(pulse)
        return (after, now), after[:, 5]

    zeros = jnp.zeros((pulses.shape[1], *stiffness.shape))
    return lax.scan(step, (zeros, zeros), pulses)[1]


MODELS: dict[type, Callable[[Parameters, Array], Array]] = {
    field_workloads.ResonantFilter: resonant_filter,
    field_workloads.Catchment: catchment,
    field_workloads.Kalman: kalman,
    field_workloads.ChainCRF: chain_crf,
    field_workloads.AttentionDecoder: attention_decoder,
    field_workloads.HistoryAttention: history_attention,
    field_workloads.LinearRecurrentUnit: complex_lru,
    field_workloads.DeltaRule: delta_rule,
    field_workloads.BatchNormGRU: batchnorm_gru,
    field_workloads.PackedLSTM: packed_lstm,
    field_workloads.SparseCircuit: sparse_circuit,
    field_workloads.Wave: wave,
}
