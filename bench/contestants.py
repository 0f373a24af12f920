"""Turns a workload into the calls that are timed."""

import functools

import torch
from torch import Tensor, nn

import loopfuse
from options import Options
from timing import Call, race
from workloads import Workload


@functools.lru_cache(maxsize=1)
def loss_weights(shape: torch.Size) -> Tensor:
    """A plain sum's gradient would be one number with stride zero, which no real loss gives."""
    return torch.randn(shape)


def torch_call(model: nn.Module, inputs: Tensor, mode: str) -> Call:
    leaves = [inputs, *model.parameters()]

    def train() -> None:
        for leaf in leaves:
            leaf.grad = None
        outputs = model(inputs)
        (outputs * loss_weights(outputs.shape)).sum().backward()

    def infer() -> None:
        with torch.no_grad():
            model(inputs)

    return train if mode == "training" else infer


def race_workload(workload: Workload, mode: str, options: Options) -> dict[str, float]:
    """Seconds for the fused model, and for each selected peer that can run it."""
    model, inputs = workload.model(), workload.inputs()
    calls = {"fused": torch_call(loopfuse.compile(model, strict=True), inputs, mode)}
    if "eager" in options.against:
        calls["eager"] = torch_call(model, inputs, mode)
    if "builtin" in options.against and workload.builtin:
        calls["builtin"] = torch_call(workload.builtin(), inputs, mode)
    if "jax" in options.against:
        from jax_calls import jax_call  # JAX takes a second to import

        calls["jax"] = jax_call(model, inputs, mode)
    return race(calls, options.rounds)
