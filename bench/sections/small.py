"""Small states, at 100 steps"""

from dataclasses import replace

import narrow_models
from contestants import race_workload
from options import Options
from sizes import sized
from table import Table, milliseconds, speed_up

STEPS = 100
BATCHES = (6, 100, 10_007)
WIDTHS = {
    narrow_models.Decay: (2, 5),
    narrow_models.Elman: (2, 5, 12),
    narrow_models.Lorenz: (3,),
    narrow_models.HiddenMarkov: (4, 10),
    narrow_models.LeastSquares: (3, 8),
}


def run(options: Options) -> None:
    table = Table("model", "width", "batch", "mode", "fused ms", "over eager")
    against_eager = replace(options, against=["eager"])
    for model, widths in WIDTHS.items():
        for width in widths:
            for batch in BATCHES:
                for mode in options.modes:
                    times = race_workload(sized(model, STEPS, batch, width), mode, against_eager)
                    fused, gain = milliseconds(times["fused"]), speed_up(times, "eager")
                    table.add(model.__name__, width, batch, mode, fused, gain)
