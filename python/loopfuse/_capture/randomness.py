"""Random numbers become inputs of the step, drawn for all steps before it runs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from loopfuse._errors import Refusal

if TYPE_CHECKING:
    from loopfuse._capture.recorder import Recorder

_FILLS = {
    "bernoulli_",
    "normal_",
    "uniform_",
    "exponential_",
    "cauchy_",
    "log_normal_",
    "geometric_",
}
_FACTORIES = {"rand": "uniform_", "randn": "normal_", "randint": "random_"}


@dataclass
class Draw:
    method: str  # of Tensor, that fills it; or "native_dropout", for that op's mask
    parameters: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    generator: torch.Generator | None

    def empty(self, steps: int) -> Tensor:
        return torch.empty((steps, *self.shape), dtype=self.dtype, device=self.device)

    def fill(self, tensor: Tensor) -> Tensor:
        if self.method == "native_dropout":  # on a GPU, no other op draws the same numbers
            return tensor.copy_(torch.native_dropout(tensor, self.parameters[0], True)[1])
        filled: Tensor = getattr(tensor, self.method)(*self.parameters, generator=self.generator)
        return filled


def record_draw(recorder: "Recorder", op: Any, arguments: dict[str, Any]) -> Any:
    """Express a random call as a plain draw and arithmetic on it."""
    name = op._schema.name.removeprefix("aten::")
    like, generator = arguments.get("self"), arguments.pop("generator", None)
    if "out" in arguments:
        raise Refusal(f"aten::{name} has an output of its own")
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    device = arguments.get("device") or (tensors[0].device if tensors else torch.device("cpu"))

    def draw(method: str, shape: Any, dtype: torch.dtype, *parameters: Any) -> Tensor:
        source = Draw(method, parameters, tuple(shape), dtype, device, generator)
        with recorder.paused():  # on a generator of its own, so the user's stream does not move
            sampler = "bernoulli_" if method == "native_dropout" else method
            sample = getattr(source.empty(1)[0], sampler)(
                *parameters, generator=torch.Generator(device)
            )
        stand_in = recorder.add_input(sample)
        recorder.draws[recorder.index(stand_in)] = source
        return stand_in.clone()

    if name.removesuffix("_like") in _FACTORIES and len(tensors) == (like is not None):
        is_integer = name.startswith("randint")
        default = torch.int64 if is_integer else torch.get_default_dtype()
        dtype = arguments["dtype"] or (default if like is None else like.dtype)
        bounds = (arguments.get("low", 0), arguments["high"]) if is_integer else ()
        shape = arguments["size"] if like is None else like.shape
        return draw(_FACTORIES[name.removesuffix("_like")], shape, dtype, *bounds)
    if name in _FILLS and len(tensors) == 1:
        target, parameters = tensors[0], list(arguments.values())[1:]
        return target.copy_(draw(name, target.shape, target.dtype, *parameters))
    if name in ("bernoulli", "bernoulli_"):
        target, chance = tensors[0], arguments.get("p", tensors[0])
        dtype = chance.dtype if isinstance(chance, Tensor) else torch.float32
        if isinstance(chance, Tensor):
            with recorder.setting(checking=True):
                bool(((chance >= 0) & (chance <= 1)).all())
        hits = draw("uniform_", target.shape, dtype) < chance
        return target.copy_(hits) if name == "bernoulli_" else hits.to(target.dtype)
    if name == "native_dropout" and arguments["train"] is not False:  # dropout, on a GPU
        kept = 1 - arguments["p"]
        mask = draw(name, tensors[0].shape, tensors[0].dtype, arguments["p"]) != 0
        return tensors[0] * mask * (1 / kept if kept else 0.0), mask
    if name == "normal":
        mean, spread = (
            v.detach() if isinstance(v, Tensor) else v
            for v in (arguments["mean"], arguments["std"])
        )
        shape = (
            torch.broadcast_shapes(*(t.shape for t in tensors)) if tensors else arguments["size"]
        )
        dtype = tensors[0].dtype if tensors else arguments["dtype"] or torch.get_default_dtype()
        sample: Tensor = mean + spread * draw("normal_", shape, dtype)
        return sample
    if name == "multinomial" and arguments["num_samples"] == 1:
        weights = tensors[0].detach()
        with recorder.setting(checking=True):
            bool((weights >= 0).all())
        return (weights / draw("exponential_", weights.shape, weights.dtype)).argmax(
            -1, keepdim=True
        )
    raise Refusal(f"random numbers from aten::{name} are not fused", "draw them before the loop")
