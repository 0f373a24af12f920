"""Draws the random numbers of a launch's steps before it runs.

They are eager's numbers, on a GPU too. A checkpoint draws them twice, and only one of its passes
may be fused.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from loopfuse._errors import Refusal
from loopfuse._plan.draws import Draw, default_generator
from loopfuse._plan.extents import leading
from loopfuse._plan.plan import Plan
from loopfuse._plan.scalars import Evaluation
from loopfuse._plan.turns import DrawLog
from loopfuse._run import gpu
from loopfuse._run.reach import Reach

MOST_TRIED_LENGTHS = 8  # a trial takes as long as the draws of three launches
_NO_NOISE: AbstractContextManager[dict[int, Tensor]] = nullcontext({})

# For the first draw of a step, by the number of steps; see `_spacing_for_one_call`.
_spacings: "weakref.WeakKeyDictionary[Draw, dict[int, int]]" = weakref.WeakKeyDictionary()


def drawn(
    plan: Plan, scalars: Evaluation, reach: Reach
) -> AbstractContextManager[dict[int, Tensor]]:
    """Gives each input's noise. After an error, PyTorch finds the generators as they were."""
    return _drawn(plan, scalars, reach) if plan.draws or plan.first_turn is not None else _NO_NOISE


def _refuse_other_masks(plan: Plan) -> None:
    """torch.func has a dropout of its own, which takes no notice of the layout."""
    if not torch._C._are_functorch_transforms_active():
        return
    if any(d.method == "bernoulli_" and not d.sample.is_contiguous() for d in plan.draws.values()):
        raise Refusal(
            "under torch.func, dropout of a transposed tensor is not fused",
            "make the tensor `contiguous()`",
        )


@contextmanager
def _drawn(plan: Plan, scalars: Evaluation, reach: Reach) -> Iterator[dict[int, Tensor]]:
    _refuse_other_masks(plan)
    generators = {d.generator or default_generator(d.sample.device) for d in plan.draws.values()}
    if gpu.is_capturing():  # then a GPU's generator does not give its state
        generators = {generator for generator in generators if generator.device.type == "cpu"}
    states = {generator: generator.get_state() for generator in generators}
    try:
        if plan.first_turn is None:
            yield _draw(plan.draws, scalars)
        else:
            reach.draw_log = DrawLog()
            yield {plan.first_turn: reach.draw_log.first_turn()}
    except BaseException:
        for generator, state in states.items():
            generator.set_state(state)
        raise


def _draw(draws: Mapping[int, Draw], scalars: Evaluation) -> dict[int, Tensor]:
    ordered = list(draws.values())
    if spacing := _spacing_for_one_call(ordered, scalars.steps):
        blocks = _in_one_call(ordered, scalars.steps, spacing)
    else:
        blocks = _in_turn(ordered, [scalars.taken(draw.mask) for draw in ordered], scalars)
    return dict(zip(draws, blocks, strict=True))


def _in_turn(
    draws: list[Draw], taken: Sequence[Sequence[bool]], scalars: Evaluation | None = None
) -> list[Tensor]:
    """Makes eager's very calls, in its order."""
    blocks, columns = [], []
    for draw, is_taken in zip(draws, taken, strict=True):
        sample = draw.sample
        if draw.shape is not None and scalars is not None:
            block, elements = _corners(draw, scalars)
            fill: Callable[[Tensor], Tensor] = functools.partial(_fill_corner, draw)
        else:
            block = sample.new_empty((len(is_taken), *sample.shape))
            elements = block.unbind()
            if draw.mask is not None:
                block.copy_(sample)  # valid numbers, for the steps that draw none
            fill = draw.fill if sample.is_contiguous() else functools.partial(_fill_strided, draw)
        blocks.append(block)
        columns.append(zip(itertools.repeat(fill), elements, is_taken))
    for step in zip(*columns, strict=True):
        for fill, element, is_drawn in step:
            if is_drawn:
                fill(element)
    return blocks


def _corners(draw: Draw, scalars: Evaluation) -> tuple[Tensor, Sequence[Tensor]]:
    """For a draw whose shape changes: a block that holds every step's, and each step's part."""
    assert draw.shape is not None
    assert draw.whole is not None
    largest = [max(scalars.per_step(size)) for size in draw.whole]
    block = draw.sample.new_ones((scalars.steps, *largest))
    shapes = zip(*map(scalars.per_step, draw.shape), strict=True)
    return block, [step[leading(shape)] for step, shape in zip(block, shapes, strict=True)]


def _fill_corner(draw: Draw, corner: Tensor) -> Tensor:
    return corner.copy_(draw.fill(corner.new_empty(corner.shape)))


def _fill_strided(draw: Draw, element: Tensor) -> Tensor:
    return element.copy_(draw.make([]))


def _in_one_call(draws: list[Draw], steps: int, spacing: int) -> list[Tensor]:
    sizes = [draw.sample.numel() for draw in draws]
    numbers = draws[0].sample.new_empty((steps, sum(sizes), spacing))[:, :, 0]
    parts = draws[0].fill(numbers).split(sizes, 1)
    return [part.view(steps, *draw.sample.shape) for part, draw in zip(parts, draws, strict=True)]


def _spacing_for_one_call(draws: list[Draw], steps: int) -> int:
    """How far apart to draw the numbers so that one call gives those of many, or 0 if none does.

    That depends on how PyTorch fills a tensor of each size, so it is tried out.
    """
    known = _spacings.setdefault(draws[0], {})
    kinds = {(draw.method, draw.parameters, draw.generator, draw.sample.dtype) for draw in draws}
    is_simple = all(d.mask is None and d.sample.is_cpu and d.sample.is_contiguous() for d in draws)
    # A trial needs a generator of its own, which `native_dropout` does not take.
    is_simple = is_simple and all(draw.shape is None for draw in draws)
    if len(kinds) > 1 or not is_simple or draws[0].method in ("native_dropout", "randperm"):
        return 0
    if steps not in known and len(known) < MOST_TRIED_LENGTHS:
        trials = [replace(draw, generator=torch.Generator()) for draw in draws[:1]]
        trials += [replace(draw, generator=trials[0].generator) for draw in draws[1:]]

        def outcome(spacing: int) -> list[Tensor]:
            generator: Any = trials[0].generator
            generator.manual_seed(0)
            always = [[True] * steps] * len(trials)
            blocks = _in_one_call(trials, steps, spacing) if spacing else _in_turn(trials, always)
            return [*blocks, generator.get_state()]

        wanted = outcome(0)
        fitting = (spacing for spacing in (1, 2) if all(map(torch.equal, outcome(spacing), wanted)))
        known[steps] = next(fitting, 0)
    return known.get(steps, 0)
