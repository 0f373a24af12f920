"""Loops that exercise a GPU schedule in ways that the workloads do not."""

import torch
from torch import nn

from workloads import SurrogateSpike


class Leaky(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.decay = nn.Parameter(torch.rand(width))

    def forward(self, xs):
        h, outputs = torch.zeros_like(xs[0]), []
        for x in xs:
            h = torch.tanh(self.decay * h + x)
            outputs.append(h)
        return torch.stack(outputs)


class Ring(Leaky):
    """No product, but each element reads its neighbour."""

    def forward(self, xs):
        h, outputs = torch.zeros_like(xs[0]), []
        for x in xs:
            h = torch.tanh(self.decay * h.flip(1) + x)
            outputs.append(h)
        return torch.stack(outputs)


class Lookup(nn.Module):
    """Rows add into the same entries of the table's gradient."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 40)

    def forward(self, tokens):
        h = self.table.weight.new_zeros(tokens.size(1), 40)
        for token in tokens:
            h = torch.tanh(h + self.table(token))
        return h


class SpikingImages(nn.Module):
    """So few neurons spike that one more is a large part of the result."""

    def __init__(self, channels):
        super().__init__()
        self.feed = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, frames):
        voltage, trains = torch.zeros_like(frames[0]), []
        for frame in frames:
            voltage = 0.5 * voltage + self.feed(frame)
            trains.append(SurrogateSpike.apply(voltage - 1))
            voltage = voltage * (1 - trains[-1].detach())
        return torch.stack(trains)


def on_the_gpu(tensors):
    return [tensor.detach().to("cuda").requires_grad_() for tensor in tensors]
