"""The classes that the files in stored/ name. They keep their names and their attributes."""

import torch
from torch import nn


class Elman(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Linear(width, width, dtype=torch.float64)

    def forward(self, xs):
        h, ys = torch.zeros_like(xs[0]), []
        for x in xs:
            h = torch.tanh(x + self.mix(h))
            ys.append(h)
        return torch.stack(ys)


class Rebuilt(Elman):
    """Pickles itself by calling its constructor again."""

    def __reduce_ex__(self, protocol):
        return Rebuilt, (self.mix.in_features,), vars(self)
