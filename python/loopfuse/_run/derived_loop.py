"""Loops that the core derives from another: with tangents, mapped, or a stage of a gradient."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Place, Refusal
from loopfuse._plan.recording import CPU, Role
from loopfuse._run import gpu
from loopfuse._run.autograd_node import Run, run_node
from loopfuse._run.complex_parts import as_complex, as_real
from loopfuse._run.core_loop import CoreLoop
from loopfuse._run.reach import Reach

Flags = tuple[bool, ...]
Replay = Callable[[Sequence[Tensor], int, Sequence[Tensor | None], Reach], list[Tensor]]
_MOST_DERIVED = 64  # of one loop: each number of members has its own


class Derived(NamedTuple):
    loop: "DerivedLoop"
    results: list[bool]  # of the original, that have a tangent or differ between members


class Gradient(NamedTuple):
    """See src/autodiff/stages.h."""

    stages: list[tuple["DerivedLoop", list[int]]]
    taped: list[int]
    gradients: dict[int, int]
    flags: dict[int, int]


class DerivedLoop(CoreLoop):
    """Its tensors are real and on its device. Members come right after time, if that is there."""

    def __init__(self, core: _core.Loop, place: Place, device: torch.device | None) -> None:
        """Without a device, it is the CPU's twin of a GPU's loop."""
        backend = _core.cpu_backend() if device is None else gpu.backend_of(device)
        super().__init__(_core.Executable(core, backend), place, device or CPU)
        self.gpu = None if device is None else self.gpu
        self._core = core
        self.input_axes = [int(per_step) for _, _, per_step in core.input_types]  # after time
        self.result_axes = [int(per_step) for _, _, per_step in core.output_types]
        self.roles = {i: Role.SEQUENCE for i, axis in enumerate(self.input_axes) if axis}
        self.has_opaque_backward = core.has_opaque_backward
        self.in_pytorch: Replay | None = None  # a stage has none
        self.is_stage = False  # or derived from one
        self.can_race = self.can_replay = False
        self._derived: dict[Any, Any] = {}

    def replay_by(self, replay: Replay) -> None:
        self.in_pytorch, self.can_replay = replay, True

    def replay_reached(
        self, tensors: Sequence[Tensor], steps: int, presence: Sequence[Tensor | None], reach: Reach
    ) -> list[Tensor]:
        assert self.in_pytorch is not None
        return self.in_pytorch(tensors, steps, presence, reach)

    def replay(self, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
        """A GPU's kernel is checked against the CPU's, since PyTorch has nothing like a tape."""
        return run_on_cpu(self, tensors, steps)

    def _child(self, core: _core.Loop) -> "DerivedLoop":
        child = DerivedLoop(core, self.place, self.device)
        child.input_keys, child.result_keys = self.input_keys, self.result_keys
        child.has_branches, child.is_stage = self.has_branches, self.is_stage
        child.computes_unused = self.computes_unused
        return child

    def _kept(self, derive: Callable[..., Any], *arguments: Any) -> Any:
        key = derive.__name__, *arguments
        if (known := self._derived.get(key)) is None:
            if len(self._derived) >= _MOST_DERIVED:
                self._derived = {}
            known = self._derived[key] = derive(*arguments)
        return known

    def with_tangents(self, inputs: Flags) -> Derived:
        derived: Derived = self._kept(self._with_tangents, inputs)
        return derived

    def mapped(self, inputs: Flags, members: int) -> Derived:
        derived: Derived = self._kept(self._mapped, inputs, members)
        return derived

    def with_tape(self, wanted: Flags) -> "DerivedLoop":
        taped: DerivedLoop = self._kept(self._with_tape, wanted)
        return taped

    def gradient(self, wanted: Flags, given: Flags, partial: Flags) -> Gradient:
        gradient: Gradient = self._kept(self._gradient, wanted, given, partial)
        return gradient

    def differentiable(self, inputs: Flags) -> list[bool]:
        """Which results depend on these inputs."""
        flags: list[bool] = self._kept(self._core.differentiable, inputs)
        return flags

    def _with_tangents(self, inputs: Flags) -> Derived:
        made = self._core.with_tangents(inputs)
        child, count = self._child(made.loop), len(made.outputs)
        sources = enumerate(itertools.compress(range(count), made.outputs), count)
        keys = self.result_keys  # a tangent is reached where its value is
        child.result_keys = keys | {i: keys[source] for i, source in sources if source in keys}
        if self.in_pytorch is not None:
            flags = inputs, made.outputs
            child.replay_by(functools.partial(_replay_with_tangents, self.in_pytorch, *flags))
        return Derived(child, made.outputs)

    def _mapped(self, inputs: Flags, members: int) -> Derived:
        try:
            made = self._core.mapped(inputs, members)
        except _core.Unsupported as error:
            raise Refusal(error.args[0], "map over one member more or fewer") from None
        child = self._child(made.loop)
        if self.in_pytorch is not None:
            axes = _axes_of(inputs, self.input_axes), _axes_of(made.outputs, self.result_axes)
            child.replay_by(functools.partial(_replay_mapped, self.in_pytorch, *axes))
        return Derived(child, made.outputs)

    def _with_tape(self, wanted: Flags) -> "DerivedLoop":
        child, first = self._child(self._core.with_tape(wanted)), len(self.result_axes)
        entries = range(len(child.result_axes) - first)
        child.result_keys = self.result_keys | {first + i: _tape_key(i) for i in entries}
        return child

    def _gradient(self, wanted: Flags, given: Flags, partial: Flags) -> Gradient:
        made = self._core.gradient(wanted, given, partial)
        stages = [(self._child(stage.loop), stage.sources) for stage in made.stages]
        # A second derivative tells the tape's maker at which steps it has reached each entry.
        keys = [*map(_tape_key, made.taped)]
        by_place = dict(enumerate(keys, len(wanted) + len(given) + sum(partial)))
        for loop, sources in stages:
            loop.is_stage = True
            loop.input_keys = {i: by_place[at] for i, at in enumerate(sources) if at in by_place}
            loop.result_keys = dict(enumerate(keys)) if loop is stages[0][0] else {}
        return Gradient(stages, made.taped, made.gradients, made.flags)


def run_on_cpu(loop: CoreLoop, tensors: Sequence[Tensor], steps: int) -> list[Tensor]:
    """By the CPU's kernel for the same loop, which must make no host call."""
    twin, on_cpu = DerivedLoop(loop.executable.loop, loop.place, None), [t.cpu() for t in tensors]
    results = run_node(Run(twin, steps), twin.variant(on_cpu, False), on_cpu, None)
    return [result.to(loop.device) for result in results]


def _tape_key(position: int) -> int:
    """Apart from the tensors of a recording."""
    return -1 - position


def _axes_of(are_mapped: Sequence[bool], axes: list[int]) -> list[int | None]:
    return [axis if is_mapped else None for is_mapped, axis in zip(are_mapped, axes, strict=True)]


def _replay_mapped(
    replay: Replay, inputs: Any, results: Any, tensors: Sequence[Tensor], *others: Any
) -> list[Tensor]:
    mapped = torch.vmap(lambda each: replay(each, *others), (inputs,), results)
    found: list[Tensor] = mapped(list(tensors))
    return found


def _replay_with_tangents(
    replay: Replay,
    inputs: Flags,
    results: list[bool],
    tensors: Sequence[Tensor],
    steps: int,
    presence: Sequence[Tensor | None],
    reach: Reach,
) -> list[Tensor]:
    values, tangents = tensors[: len(inputs)], tensors[len(inputs) :]

    def run(*moving: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        chosen = iter(moving)
        given = [next(chosen) if moves else t for t, moves in zip(values, inputs, strict=True)]
        found = replay(given, steps, presence[: len(results)], reach)
        return [*itertools.compress(found, results)], found

    moving = tuple(itertools.compress(values, inputs))
    pushed: Any = torch.func.jvp(run, moving, tuple(tangents), has_aux=True)
    _, result_tangents, found = pushed
    return [*found, *result_tangents]


class Derivable:
    """A loop as the start of derived ones, and the way between its tensors and theirs."""

    def __init__(self, origin: CoreLoop, inputs: Sequence[Tensor]) -> None:
        core = origin.executable.loop_at_own_sizes
        self._numbers = origin.numbers if core is None else []
        core = core or origin.executable.loop
        self.obstacle = core.obstacle
        self.loop = loop = DerivedLoop(core, origin.place, origin.device)
        loop.input_keys, loop.result_keys = origin.input_keys, origin.result_keys
        loop.has_branches, loop.computes_unused = origin.has_branches, origin.computes_unused
        self._complex_inputs = [tensor.is_complex() for tensor in inputs]
        self._complex_results = [result.is_complex() for result in origin.empty_results(0, 0)]
        self._replay = origin.replay_reached
        if origin.can_replay:
            loop.replay_by(self._in_pytorch)

    def inputs_in(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*map(as_real, tensors, self.loop.input_axes), *self._numbers]

    def results_in(self, tensors: Sequence[Any]) -> list[Any]:
        """Or their gradients, of which some may be None."""
        pairs = zip(tensors, self.loop.result_axes, strict=True)
        return [None if tensor is None else as_real(tensor, axis) for tensor, axis in pairs]

    def inputs_out(self, tensors: Sequence[Any]) -> list[Any]:
        """Likewise."""
        return _with_complex(tensors, self._complex_inputs, self.loop.input_axes)

    def results_out(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _with_complex(tensors, self._complex_results, self.loop.result_axes)

    def _in_pytorch(self, tensors: Sequence[Tensor], *others: Any) -> list[Tensor]:
        return self.results_in(self._replay(self.inputs_out(tensors), *others))


def _with_complex(tensors: Sequence[Any], are_complex: list[bool], axes: list[int]) -> list[Any]:
    return [
        as_complex(tensor, axis) if is_complex and tensor is not None else tensor
        for tensor, is_complex, axis in zip(tensors, are_complex, axes, strict=False)
    ]


def derivable(loop: CoreLoop, inputs: Sequence[Tensor]) -> Derivable:
    if loop.derivable is None:
        loop.derivable = Derivable(loop, inputs)
    found: Derivable = loop.derivable
    return found
