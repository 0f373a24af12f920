"""Turns the random calls of a step into inputs of it, or else into host calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._capture.tracing.protocol import Recorder
from loopfuse._errors import Refusal
from loopfuse._plan.draws import Draw, alignment_of, default_generator
from loopfuse._plan.recording import CPU, HALVES, tensors_in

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
# How many numbers these take depends on their tensors. They fill a contiguous result in order.
_BY_VALUES = ("poisson", "_standard_gamma", "_sample_dirichlet", "binomial")


@contextmanager
def forbidden(op: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """Refuses a custom operator that draws random numbers unannounced, and takes them back."""
    if op.namespace == "aten":
        yield
        return
    devices = {CPU, *(t.device for value in arguments.values() for t in tensors_in(value))}
    states = {generator: generator.get_state() for generator in map(default_generator, devices)}
    yield
    if not all(torch.equal(generator.get_state(), state) for generator, state in states.items()):
        for generator, state in states.items():
            generator.set_state(state)
        raise Refusal(
            f"the custom operator {op.name()} draws random numbers", "draw them outside it"
        )


def _draw_by_values(
    recorder: Recorder, name: str, operands: list[Tensor], generator: Any, *options: Any
) -> Tensor:
    if not recorder.hints.hosts_draws:
        recorder.hints.hosts_draws = True
        raise RecordAgain
    with recorder.paused():  # on the CPU, where an operand that is not valid only raises
        first = operands[0]
        is_widened = first.dtype in HALVES and not first.is_cpu  # the CPU lacks some for halves
        on_cpu = [operand.cpu().float() if is_widened else operand.cpu() for operand in operands]
        sample = getattr(torch, name)(*on_cpu, *options, generator=torch.Generator())
        sample = sample.to(first) if sample.is_floating_point() else sample.to(first.device)
    draw = Draw(name, options, generator, sample, recorder.mask)
    if sample.numel() == 0:
        raise Refusal(f"aten::{name} draws no numbers", "leave the empty tensor out of the step")
    if name == "_sample_dirichlet" and recorder.differentiates and operands[0].requires_grad:
        raise Refusal(
            "the step takes derivatives, and draws from a Dirichlet or Beta distribution",
            "draw from Gamma distributions, and divide by their sum",
        )
    if name in ("_standard_gamma", "_sample_dirichlet"):
        return recorder.draw_in_turn(draw, operands).clone()
    counts = recorder.draw_in_turn(draw, [operand.detach() for operand in operands])
    if name == "multinomial":
        return counts.clone()
    # As in eager, the result requires a gradient if the rate does, and gives the rate zeros.
    return torch.where(torch.ones_like(counts, dtype=torch.bool), counts, operands[0])


def _bernoulli_on_gpu(
    recorder: Recorder, name: str, target: Tensor, chance: Tensor, generator: Any
) -> Tensor:
    """There its numbers are not those of `uniform_`, so nothing can be drawn ahead of it."""
    if name == "bernoulli":
        return _draw_by_values(recorder, name, [chance], generator)
    if not target.is_contiguous():
        raise Refusal("on a GPU, `bernoulli_` fills a strided tensor", "call `torch.bernoulli`")
    each = chance.detach().to(target.device).expand(target.shape)
    return target.copy_(_draw_by_values(recorder, "bernoulli", [each], generator))


def record_draw(recorder: Recorder, op: Any, arguments: dict[str, Any]) -> Any:
    """Express a random call as a plain draw and arithmetic on it."""
    name = op._schema.name.removeprefix("aten::")
    like, generator = arguments.get("self"), arguments.pop("generator", None)
    if "out" in arguments:
        raise Refusal(
            f"aten::{name} has an output of its own", "assign its result, in the place of `out=`"
        )
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    device = arguments.get("device") or (tensors[0].device if tensors else torch.device("cpu"))

    def draw(method: str, layout: Any, dtype: torch.dtype, *parameters: Any) -> Tensor:
        """`layout` is a shape, or the tensor that is filled."""
        with recorder.paused():  # on a generator of its own, so the user's stream does not move
            if isinstance(layout, Tensor):
                sample = torch.empty_strided(
                    layout.shape, layout.stride(), dtype=dtype, device=device
                )
            else:
                sample = torch.empty(layout, dtype=dtype, device=device)
            own = torch.Generator(device)
            if method == "native_dropout":
                sample.bernoulli_(generator=own)
            else:
                Draw(method, parameters, own, sample, None).fill(sample)
        drawn = Draw(method, parameters, generator, sample, recorder.mask)
        if (selected := recorder.draw_for_selection(drawn)) is not None:
            return selected.clone()
        if recorder.hints.hosts_draws:
            return recorder.draw_in_turn(drawn, []).clone()
        stand_in = recorder.add_input(sample)
        recorder.draws[recorder.index(stand_in)] = drawn
        return recorder.fit_noise(stand_in).clone()

    def layout_of(tensor: Tensor, memory_format: Any = torch.preserve_format) -> Tensor:
        """Of a new tensor like this one."""
        recorder.filled.add(recorder.index(tensor))
        with recorder.paused():
            return torch.empty_like(tensor, memory_format=memory_format or torch.preserve_format)

    if name in _BY_VALUES:
        return _draw_by_values(recorder, name, tensors, generator)
    if name.removesuffix("_like") in _FACTORIES and len(tensors) == (like is not None):
        is_integer = name.startswith("randint")
        default = torch.int64 if is_integer else torch.get_default_dtype()
        dtype = arguments["dtype"]
        if not isinstance(dtype, torch.dtype):  # the schema has its default as a number
            dtype = default if like is None else like.dtype
        bounds = (arguments.get("low", 0), arguments["high"]) if is_integer else ()
        layout = arguments["size"] if like is None else layout_of(like, arguments["memory_format"])
        return draw(_FACTORIES[name.removesuffix("_like")], layout, dtype, *bounds)
    if name == "randperm" and arguments["n"] > 0:
        dtype = arguments["dtype"] if isinstance(arguments["dtype"], torch.dtype) else torch.int64
        return draw(name, [arguments["n"]], dtype)
    if name.endswith("_"):
        recorder.filled.add(recorder.index(tensors[0]))
    if name in _FILLS and len(tensors) == 1:
        target, parameters = tensors[0], list(arguments.values())[1:]
        return target.copy_(draw(name, target, target.dtype, *parameters))
    if name in ("bernoulli", "bernoulli_"):
        target, chance = tensors[0], arguments.get("p", tensors[0])
        if not isinstance(chance, Tensor):
            return draw("bernoulli_", target.shape, target.dtype, chance)
        if not target.is_cpu and not recorder.hints.is_exported:
            return _bernoulli_on_gpu(recorder, name, target, chance, generator)
        recorder.check((chance >= 0) & (chance <= 1))
        dtype = torch.promote_types(chance.dtype, torch.float32)
        hits = draw("uniform_", target if name == "bernoulli_" else target.shape, dtype) < chance
        return target.copy_(hits) if name == "bernoulli_" else hits.to(target.dtype)
    if name == "native_dropout" and arguments["train"] is not False:  # on a GPU, or scripted
        kept = 1 - arguments["p"]
        source = tensors[0]
        if source.is_cpu or recorder.hints.is_exported:
            mask = draw(name, source.shape, source.dtype, arguments["p"], None) != 0
        else:
            recorder.dropped.add(recorder.index(source))
            layout = layout_of(source)
            # What a new tensor has needs no copying, and holds for any size.
            alignment = (
                None if alignment_of(source) == alignment_of(layout) else alignment_of(source)
            )
            mask = draw(name, layout, source.dtype, arguments["p"], alignment) != 0
        return source * mask * (1 / kept if kept else 0.0), mask
    if name == "normal" and not tensors:
        dtype = arguments["dtype"] or torch.get_default_dtype()
        return draw("normal_", arguments["size"], dtype, arguments["mean"], arguments["std"])
    if name == "normal":
        mean, spread = (
            v.detach() if isinstance(v, Tensor) else v
            for v in (arguments["mean"], arguments["std"])
        )
        if isinstance(spread, Tensor):
            recorder.check(spread >= 0)
        shape = torch.broadcast_shapes(*(t.shape for t in tensors))
        sample: Tensor = mean + spread * draw("normal_", shape, tensors[0].dtype)
        return sample
    if name == "multinomial" and arguments["num_samples"] == 1:
        weights = tensors[0].detach()
        recorder.check(weights >= 0)
        return (weights / draw("exponential_", layout_of(weights), weights.dtype)).argmax(
            -1, keepdim=True
        )
    if name == "multinomial" and (
        arguments["replacement"] or layout_of(tensors[0]).is_contiguous()
    ):
        options = arguments["num_samples"], arguments["replacement"]
        return _draw_by_values(recorder, name, tensors, generator, *options)
    raise Refusal(f"random numbers from aten::{name} are not fused", "draw them before the loop")
