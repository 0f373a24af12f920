"""loopfuse::scan in C++, beside the plain libtorch loop and the Python front end"""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch
from torch import Tensor, nn

import loopfuse
from contestants import torch_call
from loopfuse.__main__ import CMAKE_DIR
from options import Options
from table import ABSENT, FLOOR, Table, milliseconds, speed_up, verdict
from timing import race
from workloads import WORKLOADS

BENCH = Path(__file__).resolve().parents[1]
LSTM_ROWS = ("lstm_large", "lstm_medium", "lstm_stream")
GATED_INPUTS = (300, 4, 3, 5, 12)
GATED_FLOOR = 4  # times the plain loop, in training
PYTHON_FLOOR = 1 / 1.1  # at most 10% more time


def build_models(folder: Path, optimization: str = "-O2") -> ModuleType:
    """Builds libtorch_models.cpp as docs/cpp.md says to build an extension."""
    from torch.utils import cpp_extension  # it imports setuptools, which is slow

    root = CMAKE_DIR.parents[2]
    folder.mkdir(parents=True, exist_ok=True)
    # PyTorch looks for ninja on the PATH, and the environment need not be activated.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    # It also gives the shell its own folder unquoted, and that may hold spaces.
    quoted = shlex.quote(cpp_extension.TORCH_LIB_PATH)
    with (
        mock.patch.dict(os.environ, PATH=path),
        mock.patch.object(cpp_extension, "TORCH_LIB_PATH", quoted),
    ):
        return cpp_extension.load(
            "libtorch_models",
            [str(BENCH / "libtorch_models.cpp"), str(root / "share/loopfuse/libtorch/adapter.cpp")],
            extra_include_paths=[str(root / "include"), str(root / "share/loopfuse")],
            extra_cflags=["-std=c++20", optimization],
            extra_ldflags=[f"'{root / 'lib/libloopfuse_core.a'}'"],
            build_directory=str(folder),
        )


class InCpp(nn.Module):
    """Runs one of the C++ models on the parameters of `weights`."""

    def __init__(self, function: Callable[..., Tensor], weights: nn.Module, fused: bool) -> None:
        super().__init__()
        self.function, self.weights, self.fused = function, weights, fused

    def forward(self, xs: Tensor) -> Tensor:
        return self.function(xs, list(self.weights.parameters()), self.fused)


def gated_weights() -> nn.Module:
    width = GATED_INPUTS[-1]
    return nn.ParameterList(torch.randn(width, width) / width for _ in range(2))


def run(options: Options) -> None:
    models = build_models(BENCH.parent / "build" / "libtorch_models")
    table = Table("workload", "mode", "fused ms", "plain loop", "Python", FLOOR)
    for mode in options.modes:
        for name in options.select(["gated_cell", *LSTM_ROWS]):
            if name == "gated_cell":
                function, weights = models.gated_cell, gated_weights()
                inputs = torch.randn(GATED_INPUTS, requires_grad=True)
            else:
                function, weights = models.lstm, WORKLOADS[name].model()
                inputs = WORKLOADS[name].inputs()
            contestants: dict[str, nn.Module] = {
                "fused": InCpp(function, weights, fused=True),
                "plain": InCpp(function, weights, fused=False),
            }
            if name in LSTM_ROWS:
                contestants["Python"] = loopfuse.compile(weights, strict=True)
            calls = {key: torch_call(model, inputs, mode) for key, model in contestants.items()}
            times = race(calls, options.rounds)

            outcome = ABSENT
            if name in LSTM_ROWS:
                outcome = verdict(times, "Python", PYTHON_FLOOR)
            elif mode == "training":
                outcome = verdict(times, "plain", GATED_FLOOR)
            gains = [speed_up(times, peer) for peer in ("plain", "Python")]
            table.add(name, mode, milliseconds(times["fused"]), *gains, outcome)
