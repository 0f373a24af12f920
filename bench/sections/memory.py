"""Growth of peak resident memory in one step: 4,000 time steps, batch 16, width 128"""

from pathlib import Path

import torch

import loopfuse
from contestants import loss_weights, torch_call
from options import Options
from table import Table, milliseconds, ratio
from timing import in_fresh_process, seconds
from workloads import LSTM, SelectiveScan

STEPS, BATCH, WIDTH = 4000, 16, 128
MODELS = {"lstm_medium": LSTM, "selective_scan": SelectiveScan}
# The mode, and `memory=` for a fused model.
VARIANTS = {
    "eager": ("training", None),
    "default": ("training", "auto"),
    "low": ("training", "low"),
    "inference": ("inference", "auto"),
}
# Unlike getrusage, this does not inherit the parent's peak.
STATUS = Path("/proc/self/status")


def megabytes(field: str) -> float:
    fields = dict(line.split(":", 1) for line in STATUS.read_text().splitlines())
    return int(fields[field].split()[0]) / 1024


def measure(name: str, variant: str, threads: int) -> tuple[float, float]:
    """Megabytes and seconds."""
    torch.set_num_threads(threads)
    mode, memory = VARIANTS[variant]
    model = MODELS[name](WIDTH)
    if memory:
        model = loopfuse.compile(model, strict=True, memory=memory)
    # A short run loads the libraries and kernels, which are no part of the step.
    torch_call(model, torch.randn(32, BATCH, WIDTH, requires_grad=True), mode)()
    inputs = torch.randn(STEPS, BATCH, WIDTH, requires_grad=True)
    loss_weights(inputs.shape)
    call = torch_call(model, inputs, mode)
    before = megabytes("VmRSS")
    call()
    growth = megabytes("VmHWM") - before
    return growth, min(seconds(call) for _ in range(3 if memory else 1))


def run(options: Options) -> None:
    if not STATUS.exists():
        print("Skipped: this section needs Linux.")
        return
    table = Table("workload", "variant", "peak MB", "of eager", "ms", "of default")
    for name in options.select(MODELS):
        results = {key: in_fresh_process(measure, name, key, options.threads) for key in VARIANTS}
        for variant, (peak, taken) in results.items():
            of_eager = ratio(peak / results["eager"][0])
            of_default = ratio(taken / results["default"][1])
            table.add(name, variant, f"{peak:.0f}", of_eager, milliseconds(taken), of_default)
