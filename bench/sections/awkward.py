"""Awkward sizes (width 150 for 128, batch 27 for 32, and so on), held to 70% of each floor"""

from dataclasses import replace

import torch
from torch import nn

import workloads
from contestants import race_workload
from floors import FLOORS
from options import Options
from sizes import sized
from table import FLOOR, Table, milliseconds, speed_up, verdict

BATCH, WIDTH = 27, 150
SHARE_OF_FLOOR = 0.7

AWKWARD = {
    "char_elman": workloads.Workload(
        lambda: workloads.CharElman(65, WIDTH),
        lambda: torch.randint(65, (BATCH, 256)),
        lambda: workloads.BuiltinCharElman(65, WIDTH),
    ),
    "lstm_large": sized(workloads.LSTM, 100, 54, 600, nn.LSTM),
    "lstm_stream": sized(workloads.LSTM, 2000, 1, 37, nn.LSTM),
    "lstm_medium": sized(workloads.LSTM, 200, BATCH, WIDTH, nn.LSTM),
    "sublstm": sized(workloads.SubLSTM, 200, BATCH, WIDTH, nn.LSTM),
    "layernorm_lstm": sized(workloads.LayerNormLSTM, 200, BATCH, WIDTH),
    "gru": sized(workloads.GRU, 200, BATCH, WIDTH, nn.GRU),
    "convlstm": workloads.Workload(
        lambda: workloads.ConvLSTM(19), lambda: torch.randn(3, 16, 19, 27, 27, requires_grad=True)
    ),
    "rate_network": sized(workloads.RateNetwork, 200, 13, WIDTH),
    "morris_lecar": sized(workloads.MorrisLecar, 1000, 7, 75),
    "recurrent_lif": sized(workloads.RecurrentLIF, 200, BATCH, WIDTH),
    "selective_scan": sized(workloads.SelectiveScan, 256, 7, WIDTH),
}


def run(options: Options) -> None:
    table = Table("workload", "mode", "fused ms", "speed-up", FLOOR)
    for mode in options.modes:
        for name in options.select(AWKWARD):
            floor = FLOORS[name]
            times = race_workload(AWKWARD[name], mode, replace(options, against=[floor.peer]))
            outcome = verdict(times, floor.peer, SHARE_OF_FLOOR * floor.of(mode))
            gain = speed_up(times, floor.peer)
            table.add(name, mode, milliseconds(times["fused"]), gain, outcome)
