"""Awkward sizes: width 150, batch 27, held to 70% of each floor"""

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
    "lstm_medium": sized(workloads.LSTM, 200, BATCH, WIDTH, nn.LSTM),
    "sublstm": sized(workloads.SubLSTM, 200, BATCH, WIDTH, nn.LSTM),
    "layernorm_lstm": sized(workloads.LayerNormLSTM, 200, BATCH, WIDTH),
    "gru": sized(workloads.GRU, 200, BATCH, WIDTH, nn.GRU),
    "rate_network": sized(workloads.RateNetwork, 200, BATCH, WIDTH),
    "morris_lecar": sized(workloads.MorrisLecar, 500, BATCH, WIDTH),
    "recurrent_lif": sized(workloads.RecurrentLIF, 200, BATCH, WIDTH),
    "selective_scan": sized(workloads.SelectiveScan, 128, BATCH, WIDTH),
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
