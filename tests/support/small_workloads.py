"""The benchmark's models, at sizes that suit a test."""

import pytest
import torch

import workloads as w
from oracle import randn

DENSE = [
    w.LSTM,
    w.SubLSTM,
    w.LayerNormLSTM,
    w.GRU,
    w.RateNetwork,
    w.MorrisLecar,
    w.RecurrentLIF,
    w.SelectiveScan,
]


def cases():
    torch.manual_seed(0)
    for kind in DENSE:
        yield pytest.param(kind(21).double(), randn(13, 5, 21), id=kind.__name__)
    yield pytest.param(w.CharElman(11, 21).double(), torch.randint(11, (5, 13)), id="CharElman")
    yield pytest.param(w.ConvLSTM(3).double(), randn(2, 6, 3, 7, 9), id="ConvLSTM")
