"""Awkward sizes (width 150 for 128, batch 27 for 32, and so on), held to 70% of each floor"""

from dataclasses import replace

import torch
from torch import nn

import field_workloads as fields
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
    "resonant_filter": workloads.Workload(fields.ResonantFilter, fields.noise(15_000, 3)),
    "catchment": workloads.Workload(lambda: fields.Catchment(117), fields.noise(730, 117, 3)),
    "kalman": workloads.Workload(lambda: fields.Kalman(9, 5), fields.noise(200, BATCH, 5)),
    "chain_crf": sized(fields.ChainCRF, 200, BATCH, 29),
    "attention_decoder": sized(fields.AttentionDecoder, 45, 13, WIDTH),
    "history_attention": sized(fields.HistoryAttention, 128, 13, 75),
    "complex_lru": sized(fields.LinearRecurrentUnit, 1024, 7, WIDTH),
    "delta_rule": sized(fields.DeltaRule, 256, 7, 148),
    "batchnorm_gru": sized(fields.BatchNormGRU, 200, BATCH, WIDTH),
    "packed_lstm": replace(
        sized(fields.PackedLSTM, 200, BATCH, WIDTH), builtin=lambda: fields.BuiltinPackedLSTM(WIDTH)
    ),
    "sparse_circuit": sized(fields.SparseCircuit, 100, 7, 1171),
    "wave": workloads.Workload(lambda: fields.Wave(113), fields.noise(300, 3)),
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
