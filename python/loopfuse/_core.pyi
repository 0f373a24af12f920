from collections.abc import Callable, Sequence
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any, Protocol, overload

from torch import Tensor

class Unsupported(Exception):
    """Its arguments are the reason, and the position of the call or -1."""

class BuildError(Exception): ...
class NotCapturable(BuildError): ...
class InternalError(RuntimeError): ...
class Backend: ...

class Loop:
    input_types: list[tuple[str, list[int], bool]]
    output_types: list[tuple[str, list[int], bool]]
    obstacle: str
    histories: dict[int, int]
    has_opaque_backward: bool
    has_nonlinear_backward: bool
    def output_types_for(
        self, inputs: Sequence[Tensor], steps: int, /
    ) -> list[tuple[str, list[int], bool]]: ...
    def differentiable(self, inputs: Sequence[bool], /) -> list[bool]: ...
    def with_tangents(self, inputs: Sequence[bool], /) -> TangentLoop: ...
    def with_tape(self, wanted: Sequence[bool], /) -> Loop: ...
    def mapped(self, inputs: Sequence[bool], members: int, /) -> MappedLoop: ...
    def gradient(
        self, wanted: Sequence[bool], given: Sequence[bool], partial: Sequence[bool], /
    ) -> GradientStages: ...

class TangentLoop:
    loop: Loop
    outputs: list[bool]

class MappedLoop:
    loop: Loop
    outputs: list[bool]

class Stage:
    loop: Loop
    sources: list[int]

class GradientStages:
    stages: list[Stage]
    taped: list[int]
    gradients: dict[int, int]
    flags: dict[int, int]

class GpuBackend(Backend):
    def __init__(self, driver: str, cublas: str, nvrtc: Nvrtc, ordinal: int, /) -> None: ...

class Summary:
    rows: int
    hoisted: list[str]
    saved: list[str]

# src/api documents these.
class _Trial(Protocol):
    def compare(self, steps: int, /) -> list[tuple[float, float, bool, bool]]: ...
    def race(self, steps: int, /) -> tuple[float, float]: ...
    def warn(self, times: str, /) -> None: ...

_Tensors = Sequence[Tensor | None]

class HostRequest:
    call: int
    arguments: list[int]
    varies: list[bool]
    is_backward: bool
    gradients: list[int]
    results: list[int]

_OpenHostCall = Callable[[HostRequest], Any] | None

class Variant:
    host_gradients: dict[int, list[int]]
    wanted: list[bool]
    low_memory: bool
    rows: int
    differentiable: list[bool]
    needed: list[bool]
    def summary(self) -> Summary: ...
    def source(self, is_backward: bool, as_cuda: bool, /) -> str: ...
    def tape_bytes(self, steps: int, inputs: Sequence[Tensor], /) -> int: ...
    def prepare_forward(self, steps: int, trial: _Trial | None, /) -> None: ...
    def prepare_backward(
        self, given: Sequence[bool], partial: Sequence[bool], steps: int, trial: _Trial | None, /
    ) -> tuple[list[int], list[int]]: ...
    def forward(
        self,
        inputs: _Tensors,
        results: _Tensors,
        tape: Tensor,
        steps: int,
        resources: Any,
        host: _OpenHostCall,
        /,
    ) -> None: ...
    def backward(
        self,
        inputs: _Tensors,
        given: _Tensors,
        found: _Tensors,
        tape: Tensor,
        steps: int,
        resources: Any,
        host: _OpenHostCall,
        /,
    ) -> None: ...

class StepSplit:
    ahead: list[int]
    on: list[int]
    behind: list[int]
    hosted: list[int]
    inputs: list[tuple[int, int]]  # each tensor, and its role
    outputs: list[int]

class Relatives:
    def __init__(self, follows_sizes: bool = True) -> None: ...

class Executable:
    numbers: list[int | float]
    size_inputs: set[int]
    split: StepSplit
    loop: Loop
    loop_at_own_sizes: Loop | None
    outweighs_host_calls: bool
    @overload
    def __init__(self, loop: Loop, backend: Backend, /) -> None: ...
    @overload
    def __init__(
        self, step: tuple[Any, ...], backend: Backend, relatives: Relatives, /
    ) -> None: ...
    def costs(
        self, has_gradients: bool, live_share: float, copied: float, gathered: float, /
    ) -> tuple[float, float, float]: ...
    def rethrow_failure(self) -> None: ...
    def variant(self, wanted: Sequence[bool], low_memory: bool, rows: int, /) -> Variant: ...

class ode:
    """The submodule of solvers. src/ode documents the inputs and outputs of their loops."""

    class Output(Enum):
        NOTHING = 0
        STATES = 1
        POLYNOMIALS = 2

    class Status(IntEnum):
        FRESH = 0
        RUNNING = 1
        JUMPED = 2
        FINISHED = 3
        UNDERFLOW = 4
        NOT_FINITE = 5
        TOO_MANY_STEPS = 6

    class Tableau:
        name: str
        nodes: list[float]
        rows: list[list[float]]
        solution: list[float]
        midpoint: list[float]
        is_adaptive: bool
        is_explicit: bool
        evaluations: int

    class Field:
        def adjoint(self, wanted: Sequence[bool], /) -> ode.Field: ...
        def row_axes(self) -> list[int]: ...

    @staticmethod
    def tableaus() -> list[ode.Tableau]: ...
    @staticmethod
    def make_field(
        step: Loop,
        arguments: list[int],
        results: list[int],
        per_row: bool,
        part_axes: Sequence[int],
        /,
    ) -> ode.Field: ...
    @staticmethod
    def grid_loop(field: ode.Field, tableau: ode.Tableau, /, *options: Any) -> Loop: ...
    @staticmethod
    def search_loop(field: ode.Field, event: ode.Field | None, /, *options: Any) -> Loop: ...
    @staticmethod
    def bisection_loop(event: ode.Field, terms: int, /) -> Loop: ...
    @staticmethod
    def accepted_steps(launches: list[tuple[Tensor, list[int]]], /) -> bytearray: ...
    @staticmethod
    def sample(
        spans: Tensor,
        polynomials: Tensor,
        times: Tensor,
        single_time: bool,
        lanes: list[int],
        total_lanes: int,
        values: Tensor,
        /,
    ) -> None: ...
    @staticmethod
    def sample_backward(
        spans: Tensor,
        polynomials: Tensor,
        times: Tensor,
        single_time: bool,
        given: Tensor,
        gradients: Sequence[Tensor | None],
        /,
    ) -> None: ...

class sde:  # a submodule
    class Noise(Enum):
        DIAGONAL = 0
        SCALAR = 1
        ADDITIVE = 2
        GENERAL = 3

    class Method(Enum):
        EULER = 0
        MILSTEIN = 1
        MILSTEIN_WITHOUT_GRADIENTS = 2
        SRK = 3
        MIDPOINT = 4
        HEUN = 5
        EULER_HEUN = 6
        REVERSIBLE_HEUN = 7

    class Equation:
        def __init__(self, field: ode.Field, noise: sde.Noise, is_ito: bool, /) -> None: ...

    @staticmethod
    def solver_loop(
        equation: sde.Equation, method: sde.Method, noises: int, is_standard: bool, /
    ) -> Loop: ...
    @staticmethod
    def adjoint_loop(
        equation: sde.Equation, method: sde.Method, noises: int, wanted: Sequence[bool], /
    ) -> Loop: ...
    @staticmethod
    def knots_between(start: float, end: float, dt: float, single: bool, /) -> bytearray: ...

class CompiledNeuron:
    states: int
    def __init__(
        self,
        recorded: Loop,
        states: int,
        conditions: int,
        is_complex: list[bool],
        is_refractory: bool,
        held: list[int] | None,
    ) -> None: ...

class Simulation:
    def __init__(
        self, job: Any, arrays: Any, samples: Tensor, keeps_tape: bool, threads: int, /
    ) -> None: ...
    def most_spikes(self) -> int: ...
    def arrivals(self) -> int: ...
    def tape_bytes(self) -> int: ...
    def copy_spikes(self, times: Tensor, neurons: Tensor, /) -> None: ...
    def backward(
        self, spikes: Tensor | None, samples: Tensor | None, found: Any, threads: int
    ) -> None: ...

class Nvrtc:
    def __init__(self, path: str, /) -> None: ...
    def image(self, source: str, architecture: int, /) -> bytes: ...

def cpu_backend() -> Backend: ...
def lower(description: Any, /) -> Loop: ...
def set_parallel_for(address: int, /) -> None: ...
def cache_folder() -> Path: ...
def is_trusted(path: Path, /) -> bool: ...
def offer_zig(program: Path, /) -> None: ...
def compiler_command() -> list[str]: ...
def cache_counters() -> tuple[int, int]: ...
def target_name() -> str: ...
