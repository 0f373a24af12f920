"""Training on a GPU, beside eager and cuDNN"""

import torch
from torch import Tensor, nn

import loopfuse
from options import Options
from suite import WORKLOADS
from table import ABSENT, Table, milliseconds, speed_up
from timing import Call, race
from workloads import Builtin, SubLSTM, Workload

PEERS = ("eager", "cuDNN", "cuDNN, TF32")


def sublstm(width: int) -> Workload:
    return Workload(
        lambda: SubLSTM(width),
        lambda: torch.randn(256, 16, width, requires_grad=True),
        lambda: Builtin(nn.LSTM(width, width)),
    )


def training_call(model: nn.Module, inputs: Tensor, cudnn_uses_tf32: bool = False) -> Call:
    weights = torch.randn_like(model(inputs))

    def train() -> None:
        for leaf in (inputs, *model.parameters()):
            leaf.grad = None
        torch.backends.cudnn.allow_tf32 = cudnn_uses_tf32
        model(inputs).backward(weights)
        torch.get_device_module(inputs.device).synchronize()

    return train


def measure(workload: Workload, device: str, rounds: int) -> dict[str, float]:
    model, inputs = workload.model().to(device), workload.inputs()
    inputs = inputs.detach().to(device).requires_grad_(inputs.requires_grad)
    calls = {
        "fused": training_call(loopfuse.compile(model, strict=True), inputs),
        "eager": training_call(model, inputs),
    }
    if workload.builtin:
        builtin = workload.builtin().to(device)
        calls["cuDNN"] = training_call(builtin, inputs)
        calls["cuDNN, TF32"] = training_call(builtin, inputs, cudnn_uses_tf32=True)
    return race(calls, rounds)


def run(options: Options) -> None:
    if not torch.cuda.is_available():
        print("PyTorch sees no GPU.")
        return
    print(f"{torch.cuda.get_device_name()}. TF32 is cuDNN's default, and is off elsewhere.\n")
    # The rows with targets come first, in case the time runs out.
    rows = {f"sublstm {width}": sublstm(width) for width in (64, 128, 512, 768)}
    rows |= WORKLOADS
    table = Table("workload".ljust(17), "fused ms", *PEERS)
    failures = []
    for name in options.select(rows):
        try:
            times = measure(rows[name], "cuda", options.rounds)
        except RuntimeError as error:  # a refusal, or too little memory
            failures.append(f"\n{name}: {error}")
            table.add(name, "failed", *(ABSENT for _ in PEERS))
            continue
        table.add(name, milliseconds(times["fused"]), *(speed_up(times, peer) for peer in PEERS))
    print(*failures, sep="\n")
