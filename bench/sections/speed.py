"""Speed-up of the fused loop over each peer"""

from pathlib import Path

import machine
from contestants import race_workload, torch_call
from floors import FLOORS
from options import Options
from suite import WORKLOADS
from table import ABSENT, FLOOR, Table, milliseconds, speed_up, verdict
from workloads import Workload

CHART = Path(__file__).resolve().parents[2] / "docs" / "speed.svg"


def share_of_peak(workload: Workload, mode: str, seconds: float, threads: int) -> str:
    """Counts the products and convolutions of the eager model, so recomputing earns nothing."""
    from torch.utils.flop_counter import FlopCounterMode

    # Under no_grad, the counter fails on views of a tensor that requires a gradient.
    inputs = workload.inputs() if mode == "training" else workload.inputs().detach()
    with FlopCounterMode(display=False) as counter:
        torch_call(workload.model(), inputs, mode)()
    operations = counter.get_total_flops()
    return f"{operations / seconds / machine.fma_peak(threads):.0%}" if operations else ABSENT


def run(options: Options) -> None:
    if "peak" in options.against:
        print(f"Measured FMA peak: {machine.fma_peak(options.threads) / 1e9:.0f} GFLOP/s\n")
    table = Table("workload", "mode", "fused ms", "eager", "built-in", "JAX", "of peak", FLOOR)
    results: dict[str, dict[str, dict[str, float]]] = {mode: {} for mode in options.modes}
    for mode in options.modes:
        for name in options.select(WORKLOADS):
            workload, floor = WORKLOADS[name], FLOORS[name]
            times = results[mode][name] = race_workload(workload, mode, options)
            share = ABSENT
            if "peak" in options.against:
                share = share_of_peak(workload, mode, times["fused"], options.threads)
            gains = [speed_up(times, peer) for peer in ("eager", "builtin", "jax")]
            outcome = verdict(times, floor.peer, floor.of(mode))
            table.add(name, mode, milliseconds(times["fused"]), *gains, share, outcome)
    if options.is_complete:
        import chart  # Matplotlib takes a second to import

        chart.draw(results, machine.describe(options.threads), CHART)
        print(f"\nWrote {CHART}")
