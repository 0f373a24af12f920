"""Twelve more reference workloads: the loops of fields other than gated cells.

Like those in `workloads.py`, each is plain PyTorch as its field writes it, and `loopfuse.compile`
must take it as it stands. Each takes one time-first tensor and returns one tensor.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from workloads import Workload


class ResonantFilter(nn.Module):
    """Audio: a two-pole filter whose cut-off follows the signal. Input is (samples, voices)."""

    def __init__(self) -> None:
        super().__init__()
        self.depth = nn.Parameter(torch.tensor(0.3))
        self.radius = nn.Parameter(torch.tensor(2.0))

    def forward(self, audio: Tensor) -> Tensor:
        radius = torch.sigmoid(self.radius)
        a1, a2 = 2 * radius * torch.cos(0.5 + self.depth * torch.tanh(audio)), -(radius**2)
        y1 = y2 = torch.zeros_like(audio[0])
        out = []
        for x, a in zip(audio, a1):
            y1, y2 = x + a * y1 + a2 * y2, y1
            out.append(y1)
        return torch.stack(out)


class Catchment(nn.Module):
    """Hydrology: snow, soil and groundwater stores, one number each per basin."""

    def __init__(self, basins: int) -> None:
        super().__init__()
        self.raw = nn.Parameter(torch.randn(5, basins))

    def forward(self, weather: Tensor) -> Tensor:
        melt_rate, capacity, shape, fast, slow = torch.sigmoid(self.raw)
        capacity = 50 + 200 * capacity
        snow = soil = ground = torch.full_like(capacity, 1.0)
        flows = []
        for day in weather:
            rain, warmth, demand = 5 * day[:, 0].abs(), 8 * day[:, 1], day[:, 2].abs()
            snow = snow + rain * (warmth < 0)
            melt = torch.minimum(4 * melt_rate * warmth.clamp(min=0), snow)
            snow = snow - melt
            water = rain * (warmth >= 0) + melt
            recharge = water * (soil / capacity).clamp(max=1) ** (1 + 3 * shape)
            soil = (soil + water - recharge - demand * soil / capacity).clamp(min=1e-3)
            ground = ground + (1 - fast) * recharge
            base = 0.1 * slow * ground
            ground = ground - base
            flows.append(fast * recharge + base)
        return torch.stack(flows)


class Kalman(nn.Module):
    """Tracking: the log-likelihood of each reading, whose noise depends on the reading."""

    def __init__(self, states: int, sensors: int) -> None:
        super().__init__()
        self.motion = nn.Parameter(0.9 * torch.eye(states) + 0.02 * torch.randn(states, states))
        self.sensor = nn.Parameter(torch.randn(sensors, states) / math.sqrt(states))
        self.log_drift = nn.Parameter(torch.zeros(states))
        self.noise = nn.Linear(sensors, sensors)

    def forward(self, readings: Tensor) -> Tensor:
        a, c, drift = self.motion, self.sensor, torch.diag(self.log_drift.exp())
        mean = readings.new_zeros(readings.size(1), len(a), 1)
        cov = drift.expand(readings.size(1), -1, -1)
        scores = []
        for y in readings:
            mean, cov = a @ mean, a @ cov @ a.T + drift
            spread = c @ cov @ c.T + torch.diag_embed(0.1 + F.softplus(self.noise(y)))
            error = y[..., None] - c @ mean
            root = torch.linalg.cholesky(spread)
            gain = torch.cholesky_solve(c @ cov, root).mT
            mean, cov = mean + gain @ error, cov - gain @ spread @ gain.mT
            white = torch.linalg.solve_triangular(root, error, upper=False)
            scores.append(-white.square().sum((1, 2)) / 2 - root.diagonal(0, 1, 2).log().sum(1))
        return torch.stack(scores)


class ChainCRF(nn.Module):
    """Tagging: the forward algorithm in log space."""

    def __init__(self, tags: int) -> None:
        super().__init__()
        self.transition = nn.Parameter(torch.randn(tags, tags))

    def forward(self, emissions: Tensor) -> Tensor:
        score = emissions[0]
        for emission in emissions[1:]:
            score = torch.logsumexp(score[:, :, None] + self.transition, dim=1) + emission
        return torch.logsumexp(score, dim=1)


class AttentionDecoder(nn.Module):
    """Translation and speech: additive attention over a source, feeding a GRU cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.key, self.query = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.score = nn.Linear(width, 1, bias=False)
        self.cell = nn.GRUCell(2 * width, width)

    def forward(self, xs: Tensor) -> Tensor:
        source = xs.flip(0).transpose(0, 1)
        keys, h = self.key(source), source.mean(1)
        outputs = []
        for x in xs:
            weights = self.score(torch.tanh(keys + self.query(h)[:, None])).softmax(dim=1)
            h = self.cell(torch.cat([x, torch.bmm(weights.mT, source)[:, 0]], dim=1), h)
            outputs.append(h)
        return torch.stack(outputs)


class HistoryAttention(nn.Module):
    """A cell that attends to all of its own earlier states, as a key-value cache does."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.mix = nn.Linear(width, width), nn.Linear(2 * width, width)

    def forward(self, xs: Tensor) -> Tensor:
        history = torch.tanh(xs[0])[:, None]
        for x in xs[1:]:
            scores = history @ self.query(x)[..., None] / math.sqrt(x.size(1))
            recalled = (scores.softmax(dim=1).mT @ history)[:, 0]
            h = torch.tanh(self.mix(torch.cat([x, recalled], dim=1)))
            history = torch.cat([history, h[:, None]], dim=1)
        return history


class LinearRecurrentUnit(nn.Module):
    """Long sequences: a diagonal recurrence in complex numbers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.log_decay = nn.Parameter(torch.linspace(-4, -1, width))
        self.angle = nn.Parameter(torch.rand(width))

    def forward(self, xs: Tensor) -> Tensor:
        pole = torch.exp(torch.complex(-self.log_decay.exp(), self.angle))
        h = torch.zeros_like(xs[0], dtype=pole.dtype)
        outputs = []
        for x in xs:
            h = pole * h + x
            outputs.append(h.real)
        return torch.stack(outputs)


class DeltaRule(nn.Module):
    """Linear attention: each head keeps a matrix, and corrects it by a rank-one update."""

    def __init__(self, width: int, heads: int = 4) -> None:
        super().__init__()
        self.heads = heads
        self.project, self.rate = nn.Linear(width, 3 * width), nn.Linear(width, heads)

    def forward(self, xs: Tensor) -> Tensor:
        qs, ks, vs = self.project(xs).unflatten(2, (3, self.heads, -1)).unbind(2)
        ks, rates = F.normalize(ks, dim=-1), torch.sigmoid(self.rate(xs))
        memory = xs.new_zeros(*ks.shape[1:], vs.size(-1))
        outputs = []
        for q, k, v, rate in zip(qs, ks, vs, rates):
            surprise = rate[..., None] * (v - torch.einsum("bhk,bhkv->bhv", k, memory))
            memory = memory + k[..., :, None] * surprise[..., None, :]
            outputs.append(torch.einsum("bhk,bhkv->bhv", q, memory))
        return torch.stack(outputs).flatten(2)


class BatchNormGRU(nn.Module):
    """Speech: a light GRU whose recurrent term is normalised over the batch at each step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.feed, self.recur = nn.Linear(width, 2 * width), nn.Linear(width, 2 * width, bias=False)
        self.norm = nn.BatchNorm1d(2 * width)
        nn.init.constant_(self.norm.weight, 0.1)

    def forward(self, xs: Tensor) -> Tensor:
        h = torch.tanh(xs[0])
        outputs = []
        for drive in self.feed(xs):
            z, candidate = (drive + self.norm(self.recur(h))).chunk(2, dim=1)
            h = torch.lerp(torch.tanh(candidate), h, torch.sigmoid(z))
            outputs.append(h)
        return torch.stack(outputs)


class PackedLSTM(nn.Module):
    """Sentences of unequal length: the batch shrinks as they end, as it does in `nn.LSTM`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(width, width)

    @staticmethod
    def lengths(steps: int, batch: int) -> Tensor:
        return torch.linspace(steps, steps // 4, batch).long()

    def pack(self, xs: Tensor) -> nn.utils.rnn.PackedSequence:
        return pack_padded_sequence(xs, self.lengths(len(xs), xs.size(1)))

    def forward(self, xs: Tensor) -> Tensor:
        packed = self.pack(xs)
        h = c = torch.zeros_like(xs[0])
        outputs = []
        for x in packed.data.split(packed.batch_sizes.tolist()):
            h, c = self.cell(x, (h[: len(x)], c[: len(x)]))
            outputs.append(h)
        return torch.cat(outputs)


class BuiltinPackedLSTM(PackedLSTM):
    def __init__(self, width: int) -> None:
        nn.Module.__init__(self)
        self.layer = nn.LSTM(width, width)

    def forward(self, xs: Tensor) -> Tensor:
        return self.layer(self.pack(xs))[0].data


class SparseCircuit(nn.Module):
    """Neuroscience: a rate network with 32 learnable synapses per neuron, as an edge list."""

    def __init__(self, neurons: int, fan_in: int = 32) -> None:
        super().__init__()
        self.register_buffer("pre", torch.randint(neurons, (neurons * fan_in,)))
        self.register_buffer("post", torch.arange(neurons).repeat_interleave(fan_in))
        self.weight = nn.Parameter(torch.randn(neurons * fan_in) / fan_in)

    def forward(self, drives: Tensor) -> Tensor:
        v = torch.zeros_like(drives[0])
        trace = []
        for drive in drives:
            current = drive.index_add(1, self.post, torch.tanh(v)[:, self.pre] * self.weight)
            v = v + 0.1 * (current - v)
            trace.append(v)
        return torch.stack(trace)


class Wave(nn.Module):
    """Physics: a membrane with a learnable speed, driven at one point and heard along one edge."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.speed = nn.Parameter(torch.zeros(side, side))

    def forward(self, pulses: Tensor) -> Tensor:
        stiffness = 0.4 * torch.sigmoid(self.speed)
        now = before = pulses.new_zeros(pulses.size(1), *stiffness.shape)
        heard = []
        for pulse in pulses:
            p = F.pad(now, (1, 1, 1, 1))
            bend = p[:, :-2, 1:-1] + p[:, 2:, 1:-1] + p[:, 1:-1, :-2] + p[:, 1:-1, 2:] - 4 * now
            now, before = 1.99 * now - 0.99 * before + stiffness * bend, now
            now[:, 3, 3] += pulse
            heard.append(now[:, 5])
        return torch.stack(heard)


def noise(*shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randn(shape, requires_grad=True)


WORKLOADS: dict[str, Workload] = {
    "resonant_filter": Workload(ResonantFilter, noise(16_000, 4)),
    "catchment": Workload(lambda: Catchment(100), noise(730, 100, 3)),
    "kalman": Workload(lambda: Kalman(8, 4), noise(200, 32, 4)),
    "chain_crf": Workload(lambda: ChainCRF(24), noise(200, 32, 24)),
    "attention_decoder": Workload(lambda: AttentionDecoder(128), noise(48, 16, 128)),
    "history_attention": Workload(lambda: HistoryAttention(64), noise(128, 16, 64)),
    "complex_lru": Workload(lambda: LinearRecurrentUnit(128), noise(1024, 8, 128)),
    "delta_rule": Workload(lambda: DeltaRule(128), noise(256, 8, 128)),
    "batchnorm_gru": Workload(lambda: BatchNormGRU(128), noise(200, 32, 128)),
    "packed_lstm": Workload(
        lambda: PackedLSTM(128), noise(200, 32, 128), lambda: BuiltinPackedLSTM(128)
    ),
    "sparse_circuit": Workload(lambda: SparseCircuit(1000), noise(100, 8, 1000)),
    "wave": Workload(lambda: Wave(96), noise(300, 4)),
}
