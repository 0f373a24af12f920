"""The fixed cost of a warm call: 16 steps, batch 1, width 32"""

from dataclasses import replace

from contestants import race_workload
from options import Options
from sizes import sized
from table import Table, milliseconds, speed_up
from workloads import GRU, LSTM, SubLSTM

MODELS = {"lstm_stream": LSTM, "sublstm": SubLSTM, "gru": GRU}


def run(options: Options) -> None:
    table = Table("workload", "mode", "fused ms", "eager ms", "speed-up")
    against_eager = replace(options, against=["eager"])
    for mode in options.modes:
        for name in options.select(MODELS):
            times = race_workload(sized(MODELS[name], 16, 1, 32), mode, against_eager)
            fused, eager = milliseconds(times["fused"]), milliseconds(times["eager"])
            table.add(name, mode, fused, eager, speed_up(times, "eager"))
