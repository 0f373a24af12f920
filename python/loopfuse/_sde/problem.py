"""One call of a stochastic solver, checked and recorded. It runs a segment of steps at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Refusal, StepRaised, StepsDiffer
from loopfuse._run.placement import sent
from loopfuse._sde import arguments
from loopfuse._sde.arguments import Method, Noise, Request
from loopfuse._sde.loops import SdeLoop
from loopfuse._sde.noise import Noises
from loopfuse._sde.recipe import SdeRecipe, choose_recipe
from loopfuse._solving.arguments import fusable_states
from loopfuse._solving.capture import Captured, call_directly
from loopfuse._solving.system import System

SEGMENT_BYTES = 4 << 20  # of states: drawing their noise takes many times as long as a launch

_EVALUATIONS = {Method.SRK: 3, Method.MIDPOINT: 2, Method.HEUN: 2}  # of the drift, if not one
_NEED_DIFFUSION = (Method.MILSTEIN_WITHOUT_GRADIENTS, Method.REVERSIBLE_HEUN)


def knots_between(start: float, end: float, dt: float, dtype: torch.dtype) -> Tensor:
    knots = _core.sde.knots_between(start, end, dt, dtype is torch.float32)
    return torch.frombuffer(knots, dtype=torch.float64).to(dtype)


def first_state(request: Request) -> Tensor:
    """With `logqp`, the log-ratio is one more variable."""
    y0 = request.y0
    return torch.cat([y0, y0.new_zeros(len(y0), 1)], 1) if request.logqp else y0


def count_noises(request: Request, time: Tensor) -> int:
    """Without `bm`, that may take an evaluation."""
    if request.bm is not None:
        if len(request.bm.shape) != 2 or request.bm.shape[0] != len(request.y0):
            raise ValueError(
                f"bm must have the shape ({len(request.y0)}, noises), not {tuple(request.bm.shape)}"
            )
        return int(request.bm.shape[1])
    if request.sde.noise_type == "diagonal":
        return request.y0.shape[1] + request.logqp
    if request.sde.noise_type == "scalar":
        return 1
    functions = arguments.functions_of(request)
    if "g" in functions:
        return int(functions["g"](time, request.y0).shape[-1])
    if "f_and_g" in functions:
        return int(functions["f_and_g"](time, request.y0)[1].shape[-1])
    raise ValueError("the number of noises is unknown: give bm, or define g or f_and_g")


class Segment(NamedTuple):
    knots: Tensor
    times: Tensor  # of the outputs that fall into it


class Problem:
    """Raises Refusal if the solve cannot be fused."""

    def __init__(self, request: Request, adjoint_method: "_core.sde.Method | None") -> None:
        self.request, self.kinds = request, arguments.kinds_of(request.sde)
        self.method = arguments.read_method(request)
        self.times, self.dt = arguments.read_times(request)
        if request.y0.is_complex():
            raise Refusal("complex states are not fused", "solve for the real and imaginary parts")
        (y0,) = fusable_states([first_state(request)], self.times)
        start = self.times[0].to(y0.device)
        shape = len(y0), count_noises(request, start)
        self.noises = Noises(request.bm, shape, self.method is Method.SRK, y0)
        if self.noises.with_areas and getattr(request.bm, "levy_area_approximation", "") == "none":
            raise ValueError('srk needs a bm with levy_area_approximation="space-time"')

        functions = arguments.functions_of(request)
        recipe = self._recipe(functions, adjoint_method)
        given = [start, y0, y0.new_zeros(shape)][: len(recipe.arguments)]
        results = [y0.new_zeros(size) for size in self._shapes(recipe, y0).values()]
        samples = dict(zip([*recipe.arguments, *recipe.results], [*given, *results], strict=True))
        called = {name: functions[name] for name in recipe.functions}
        # Not before the recording, since a function that is refused may have effects.
        evaluate = functools.partial(recipe.evaluate, call_directly, functions.__getitem__, *given)
        try:
            self.captured = Captured(request.caller, recipe, samples, called)
        except (StepsDiffer, StepRaised):
            self._check_results(recipe, y0, *evaluate())
            raise
        self.system = self.captured.system(1.0)
        self._loop = self.loop(self.method, is_standard=request.bm is None)
        self.states = [y0]
        if self.method is Method.REVERSIBLE_HEUN:
            self.states += self._extra_states([*evaluate(), y0])

    def _recipe(self, functions: Any, adjoint_method: "_core.sde.Method | None") -> SdeRecipe:
        noise, is_ito = self.kinds
        is_separate = self.method in (Method.MILSTEIN, Method.SRK)
        has_ito_adjoint = is_ito and adjoint_method is not None
        is_differentiated = adjoint_method is Method.MILSTEIN or has_ito_adjoint
        needs_diffusion = self.method in _NEED_DIFFUSION or (
            noise is not Noise.ADDITIVE and (is_separate or is_differentiated)
        )
        is_diagonal, logqp = noise is Noise.DIAGONAL, self.request.logqp
        return choose_recipe(
            functions,
            is_diagonal,
            logqp,
            takes_product=not needs_diffusion,
            prefers_joint=not is_separate,
        )

    def _shapes(self, recipe: SdeRecipe, y0: Tensor) -> dict[str, tuple[int, ...]]:
        """That the results must have."""
        noises, noise = self.noises.shape[1], self.kinds[0]
        if noises != {Noise.DIAGONAL: y0.shape[1], Noise.SCALAR: 1}.get(noise, noises):
            raise ValueError(
                f"bm has {noises} channels, which does not fit {noise.name.lower()} noise in "
                f"{y0.shape[1]} variables"
            )
        is_flat = recipe.gives_product or noise is Noise.DIAGONAL
        return {
            "drift": (*y0.shape,),
            "diffusion": (*y0.shape,) if is_flat else (*y0.shape, noises),
        }

    def _check_results(self, recipe: SdeRecipe, y0: Tensor, *results: Any) -> None:
        for (name, shape), result in zip(self._shapes(recipe, y0).items(), results, strict=True):
            found = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
            if found != shape:
                raise ValueError(f"the {name} must be a tensor of shape {shape}, not {found}")
            if result.dtype != y0.dtype:
                reason = f"the {name} is {result.dtype}, but the state is {y0.dtype}"
                raise Refusal(reason, "give them one dtype")

    def _extra_states(self, usual: list[Tensor]) -> list[Tensor]:
        if (given := self.request.extra_solver_state) is None:
            return usual
        shapes = [tuple(tensor.shape) for tensor in usual]
        if [tuple(tensor.shape) for tensor in given] != shapes:
            raise ValueError(f"extra_solver_state must hold tensors of the shapes {shapes}")
        return [tensor.to(usual[0]) for tensor in given]

    def loop(self, method: "_core.sde.Method", is_standard: bool, *wanted: Any) -> SdeLoop:
        noises = self.noises.shape[1]
        return self.system.field.cached(SdeLoop, self.kinds, method, noises, is_standard, *wanted)

    def split(self, knots: Tensor) -> list[Tensor]:
        """Into segments that share their ends. Memory for one grows as the root of the steps."""
        state, steps = self.states[0], len(knots) - 1
        row_bytes = max(state.shape[1], self.noises.shape[1]) * state.itemsize
        length = max(math.isqrt(steps), SEGMENT_BYTES // (len(state) * row_bytes), 1)
        return [knots[first : first + length + 1] for first in range(0, steps, length)]

    def segments(self) -> list[Segment]:
        first, last = self.times[0].item(), self.times[-1].item()
        parts = self.split(knots_between(first, last, self.dt, self.times.dtype))
        if len(parts) <= 1:
            return [Segment(knots, self.times[1:]) for knots in parts]
        ends = torch.stack([knots[-1] for knots in parts[:-1]])
        cuts = torch.searchsorted(self.times[1:].contiguous(), ends, right=True)
        return [*map(Segment, parts, self.times[1:].tensor_split(cuts))]

    def advance(
        self,
        system: System,
        segment: Segment,
        states: Sequence[Tensor],
        generator: torch.Generator | None = None,
    ) -> tuple[Sequence[Tensor], Tensor]:
        """The states after the segment, and the solution at its times."""
        noise = self.noises.between(segment.knots, generator)
        last, (path,) = self._loop.advance(system, segment.knots, noise, states)
        return last, _on_lines(segment, states[0], path)

    def count(self, segment: Segment) -> None:
        is_shortened = self.method is Method.SRK and self.kinds[0] is Noise.ADDITIVE
        per_step = _EVALUATIONS.get(self.method, 1) - is_shortened
        self.captured.count((len(segment.knots) - 1) * per_step)

    def solve(self) -> tuple[Tensor, Sequence[Tensor]]:
        """The solution, and the last states."""
        states: Sequence[Tensor] = self.states
        parts = [states[0][None]]
        for segment in self.segments():
            states, part = self.advance(self.system, segment, states)
            parts.append(part)
            self.count(segment)
        return torch.cat(parts), states


def _on_lines(segment: Segment, first: Tensor, path: Tensor) -> Tensor:
    """`path` has the state after each step."""
    knots, times = segment
    steps = torch.searchsorted(knots[1:], times.contiguous())
    start, end = knots[steps], knots[steps + 1]
    shares = torch.stack([end - times, times - start]) / (end - start)
    shares = sent(shares, path.device).to(path.dtype)[:, :, None, None]
    ends = sent(torch.cat([(steps - 1).clamp(min=0), steps]), path.device)
    before, after = path.index_select(0, ends).view(2, len(times), *first.shape)
    if len(times) > 0 and steps[0] == 0:
        before = torch.where(sent(steps == 0, path.device)[:, None, None], first, before)
    return shares[0] * before + shares[1] * after
