"""TF32 keeps three digits, and cuDNN uses it by default. Comparisons with eager turn it off."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """PyTorch has older and newer settings, and reading the older raises unless they agree."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    with contextlib.ExitStack() as undo:

        def switch_off(settings: list[Any]) -> None:
            for setting in settings:
                if setting.fp32_precision == "tf32":
                    undo.callback(setattr, setting, "fp32_precision", "tf32")
                    setting.fp32_precision = "ieee"

        with contextlib.suppress(RuntimeError):
            if torch._C._get_cudnn_allow_tf32():
                undo.callback(torch._C._set_cudnn_allow_tf32, True)
                torch._C._set_cudnn_allow_tf32(False)
        # From the top down, so that a setting which inherits TF32 still inherits afterwards.
        switch_off([torch.backends, cudnn])
        with contextlib.suppress(RuntimeError):
            if matmul.allow_tf32:
                precision = torch.get_float32_matmul_precision()
                on_cpu = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
                undo.callback(setattr, on_cpu, "fp32_precision", on_cpu.fp32_precision)
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        switch_off([matmul, cudnn.conv, cudnn.rnn])  # type: ignore[attr-defined]
        yield
