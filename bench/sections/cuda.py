"""Training on a GPU, beside eager and cuDNN"""

import torch
from torch import Tensor, nn

import loopfuse
from options import Options
from table import Table, milliseconds, speed_up
from timing import Call, race
from workloads import WORKLOADS, Builtin, SubLSTM, Workload


def sublstm(width: int) -> Workload:
    return Workload(
        lambda: SubLSTM(width),
        lambda: torch.randn(256, 16, width, requires_grad=True),
        lambda: Builtin(nn.LSTM(width, width)),
    )


def training_call(model: nn.Module, inputs: Tensor) -> Call:
    weights = torch.randn_like(model(inputs))

    def train() -> None:
        for leaf in (inputs, *model.parameters()):
            leaf.grad = None
        model(inputs).backward(weights)
        torch.get_device_module(inputs.device).synchronize()

    return train


def measure(workload: Workload, device: str, rounds: int) -> dict[str, float]:
    model, inputs = workload.model().to(device), workload.inputs()
    inputs = inputs.detach().to(device).requires_grad_(inputs.requires_grad)
    models = {"fused": loopfuse.compile(model, strict=True), "eager": model}
    if workload.builtin:
        models["builtin"] = workload.builtin().to(device)
    return race({name: training_call(each, inputs) for name, each in models.items()}, rounds)


def run(options: Options) -> None:
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU.")
        return
    print(f"{torch.cuda.get_device_name()}, float32 without TF32\n")
    rows = {name: WORKLOADS[name] for name in options.select(WORKLOADS)}
    if not options.rows:
        rows |= {f"sublstm {width}": sublstm(width) for width in (64, 128, 512, 768)}
    table = Table("workload", "fused ms", "eager", "cuDNN")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for name, workload in rows.items():
            times = measure(workload, "cuda", options.rounds)
            gains = [speed_up(times, peer) for peer in ("eager", "builtin")]
            table.add(name, milliseconds(times["fused"]), *gains)
