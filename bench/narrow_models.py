"""Loops whose state is a few numbers for each row. Each takes one time-first tensor."""

import torch
from torch import Tensor, nn


class Decay(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rate = nn.Parameter(torch.rand(width))

    def forward(self, xs: Tensor) -> Tensor:
        h, outputs = xs[0], []
        for x in xs:
            h = self.rate * h + x
            outputs.append(h)
        return torch.stack(outputs)


class Elman(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.feed, self.recur = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, xs: Tensor) -> Tensor:
        h, outputs = xs[0], []
        for x in xs:
            h = torch.tanh(self.feed(x) + self.recur(h))
            outputs.append(h)
        return torch.stack(outputs)


class Lorenz(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.constants = nn.Parameter(torch.tensor([10.0, 28.0, 8 / 3]))

    def forward(self, kicks: Tensor) -> Tensor:
        sigma, rho, beta = self.constants
        state, outputs = kicks[0], []
        for kick in kicks:
            x, y, z = state.unbind(1)
            slope = torch.stack([sigma * (y - x), x * (rho - z) - y, x * y - beta * z], 1)
            state = state + 0.005 * (slope + kick)
            outputs.append(state)
        return torch.stack(outputs)


class HiddenMarkov(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.moves = nn.Parameter(torch.randn(width, width))

    def forward(self, evidence: Tensor) -> Tensor:
        belief, outputs = evidence[0].softmax(1), []
        for seen in evidence:
            joint = (belief @ self.moves.softmax(1)) * seen.exp()
            belief = joint / joint.sum(1, keepdim=True)
            outputs.append(joint.sum(1).log())
        return torch.stack(outputs)


class LeastSquares(nn.Module):
    """Solves its normal equations anew at each step."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.memory = nn.Parameter(torch.tensor(0.9))

    def forward(self, xs: Tensor) -> Tensor:
        ridge = torch.eye(xs.size(2))
        gram, outputs = ridge.expand(xs.size(1), -1, -1), []
        for x in xs:
            gram = self.memory * gram + x[:, :, None] * x[:, None, :]
            outputs.append(torch.linalg.solve(gram + ridge, x))
        return torch.stack(outputs)
