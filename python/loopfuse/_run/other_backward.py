"""A backward that is batched, has tangents or will be differentiated: derived loops, in stages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch

from loopfuse import _core
from loopfuse._errors import Refusal
from loopfuse._plan.transforms import has_tangents, in_any_member, is_tracked
from loopfuse._reports import backward_refusal, report
from loopfuse._run.autograd_node import MET_NAN, Gradients, Run, has_nan
from loopfuse._run.derived_loop import Derivable, DerivedLoop, derivable
from loopfuse._run.reach import Reach
from loopfuse._run.replayed_backward import backward_by_replay

Descend = Callable[[Run, Sequence[Tensor], bool], Sequence[Tensor]]  # see levels.py

_USERS_BACKWARD = Refusal(
    "its second derivative runs in PyTorch, since the backward of a custom autograd.Function "
    "is not linear in its gradient, or cannot be differentiated in a kernel",
    "write that function with PyTorch's operations, and `detach` for a surrogate gradient",
    only_warns=True,
)


def obstacle_in(run: Run, start: Derivable) -> str:
    return "a solve for each sample" if run.rows else start.obstacle


def backward(
    descend: Descend,
    run: Run,
    inputs: list[Tensor],
    needs: Sequence[bool],
    given: Gradients,
    failure: Refusal | None,
    tape: Sequence[Tensor] = (),
) -> Gradients:
    """`tape` is that of `DerivedLoop.with_tape`, if forward has made it."""
    job = _Job(descend, run, needs, run.presence(given), tape)
    if failure is not None:
        found = job.in_pytorch(inputs, given, failure)
    elif isinstance(run.loop, DerivedLoop):
        found = job.in_any_way(inputs, given)
    elif obstacle := obstacle_in(run, start := derivable(run.loop, inputs)):
        reason = f"this derivative runs in PyTorch, since the step has {obstacle}"
        advice = "take a plain gradient, by `backward` or torch.autograd.grad"
        found = job.in_pytorch(inputs, given, Refusal(reason, advice, only_warns=True))
    else:
        inputs = start.inputs_in(inputs)
        job.run = run._replace(loop=start.loop)
        job.needs = [*needs, *[False] * (len(inputs) - len(needs))]
        found = start.inputs_out(job.in_any_way(inputs, start.results_in(given)))
    if run.reach is not None:
        run.reach.guard_second_pass(found)
    return found


@dataclass
class _Job:
    descend: Descend
    run: Run
    needs: Sequence[bool]
    presence: Gradients
    tape: Sequence[Tensor]
    found: list[int] = field(default_factory=list)  # the inputs that `_FirstOrder` has results for

    def in_pytorch(self, inputs: Sequence[Tensor], given: Gradients, why: Refusal) -> Gradients:
        if not self.run.loop.can_replay:
            place = self.run.loop.place
            raise RuntimeError(f"loopfuse cannot differentiate {place.function}: {why.reason}")
        report(self.run.loop.place, why)
        return backward_by_replay(self.run, inputs, self.needs, given, self.presence)

    def in_any_way(self, inputs: list[Tensor], given: Gradients) -> Gradients:
        loop: Any = self.run.loop
        alive = [_functorch.unwrap_if_dead(t) for t in (*inputs, *given) if t is not None]
        may_go_on = torch.is_grad_enabled() and any(map(is_tracked, alive))
        try:
            if not loop.has_opaque_backward or not (may_go_on or has_tangents()):
                return self.in_stages(inputs, given)
            if has_tangents() or not torch._C._are_functorch_transforms_active():
                return self.in_pytorch(inputs, given, _USERS_BACKWARD)
            results = _FirstOrder.apply(self, *inputs, *given)
        except _core.BuildError as error:
            return self.in_pytorch(inputs, given, backward_refusal(error))
        except Refusal as refusal:
            refusal.only_warns = True
            return self.in_pytorch(inputs, given, refusal)
        by_input = dict(zip(self.found, results, strict=True))
        return [by_input.get(position) for position in range(len(inputs))]

    def in_stages(self, inputs: Sequence[Tensor], given: Sequence[Tensor | None]) -> Gradients:
        run = self.run
        assert isinstance(run.loop, DerivedLoop)
        is_given = tuple(gradient is not None for gradient in given)
        is_partial = tuple(flags is not None for flags in self.presence)
        plan = run.loop.gradient(tuple(self.needs), is_given, is_partial)
        arrays: list[Any] = [*inputs, *given, *(f for f in self.presence if f is not None)]
        stages, between = plan.stages, (run.reach if self.tape else Reach(run.steps))
        if self.tape and plan.taped:
            arrays += [self.tape[position] for position in plan.taped]
            stages = stages[1:]
        for loop, sources in stages:
            tensors = [arrays[source] for source in sources]
            arrays += self.descend(Run(loop, run.steps, between), tensors, run.loop.can_replay)
        gradients = {position: arrays[place] for position, place in plan.gradients.items()}
        if run.loop.computes_unused and has_nan([*gradients.values()]):
            raise MET_NAN.copy()
        if run.reads_flags(is_partial):
            reached = {position: in_any_member(arrays[at]) for position, at in plan.flags.items()}
            run.drop_unreached(gradients, reached)
        return [gradients.get(position) for position in range(len(inputs))]


class _FirstOrder(torch.autograd.Function):
    """torch.func keeps every gradient differentiable, though a second derivative is rare."""

    generate_vmap_rule = True

    @staticmethod
    def forward(job: _Job, *tensors: Any) -> tuple[Tensor, ...]:
        gradients = job.in_stages(tensors[: len(job.needs)], tensors[len(job.needs) :])
        job.found = [i for i, gradient in enumerate(gradients) if gradient is not None]
        return tuple(gradient for gradient in gradients if gradient is not None)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.job, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        job, saved = ctx.job, ctx.saved_tensors
        floats = [i for i, t in enumerate(saved) if t is not None and t.is_floating_point()]

        def gradient(*chosen: Tensor) -> tuple[Tensor, ...]:
            tensors = [*(dict(enumerate(saved)) | dict(zip(floats, chosen, strict=True))).values()]
            inputs, given = tensors[: len(job.needs)], tensors[len(job.needs) :]
            found = job.in_pytorch(inputs, given, _USERS_BACKWARD)
            return tuple(found[position] for position in job.found)

        results = torch.func.vjp(gradient, *(saved[i] for i in floats))[1](cotangents)
        by_position = dict(zip(floats, results, strict=True))
        return None, *map(by_position.get, range(len(saved)))
