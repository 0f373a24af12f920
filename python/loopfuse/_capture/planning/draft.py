"""What is known about a recorded step while its plan is worked out."""

from collections import Counter
from typing import Any

from torch import Tensor

from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.planning import templates
from loopfuse._capture.tracing.buffers import Buffer
from loopfuse._capture.tracing.reads import Read
from loopfuse._capture.tracing.scope import Scope
from loopfuse._plan import effects, sources
from loopfuse._plan.places import MISSING, is_constant
from loopfuse._plan.plan import Check, Relation
from loopfuse._plan.recording import Call, Input, Role
from loopfuse._plan.scalars import Scalar, value_of


def describe_value(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    value = value_of(value)
    if is_constant(value) and not isinstance(value, str):
        return "unset" if value is MISSING else repr(value)
    size = f" of length {len(value)}" if type(value) in (list, tuple) else ""
    return f"a {type(value).__name__}{size}"


class Draft:
    def __init__(self, interpreter: Interpreter, scope: Scope, steps: int) -> None:
        self.interpreter, self.scope, self.steps = interpreter, scope, steps
        self.world, self.recorder = interpreter.world, interpreter.recorder
        self.recording = self.recorder.recording
        self.edited = self.recorder.edited_inputs()
        self.sources: dict[int, tuple[Role, sources.Source]] = {}
        self.nexts: dict[int, int] = {}  # of each carry
        self.carried: list[int] = []  # what the step leaves in variables for the next one
        self.grown: dict[int, effects.Template] = {}  # results of a growing cat
        self.changed: list[Read] = []  # objects that the step edits
        self.stored_values: list[Any] = []
        self.bases: dict[Buffer, sources.Base] = {}
        self.stored: list[Any] = []  # all that the step leaves in lists
        self.templates = templates.Templates(self.world, self.grown)

        # These become the plan's fields of the same names.
        self.invariants: dict[int, tuple[list[Call], dict[int, sources.Source]]] = {}
        self.bounds: list[sources.Source] = []
        self.relations: list[Relation] = []
        self.inputs: list[tuple[Input, sources.Source]] = []
        self.uses: Counter[int] = Counter()
        self.checks: list[Check] = []
        self.effects: list[effects.Effect] = []
        self.indexed_lists: list[int] = []
        self.replaced: set[int] = set()  # containers that the step edits, and then leaves behind
        self.needs_first_step = self.needs_last_step = False

    def index(self, tensor: Tensor) -> int:
        return self.recorder.index(tensor)

    def conditions(self) -> dict[int, Scalar]:
        """Of the branches that are recorded both ways, by the tensors that hold them."""
        return {self.index(flag): scalar for scalar, flag in self.recorder.flags.items()}

    def is_invariant(self, tensor: int) -> bool:
        """Whether PyTorch can compute the tensor once, before the steps. If so, the plan will."""
        calls = self.recording.calls_needed_for([tensor])
        made = {result for call in calls for result in call.results}
        needed = ({tensor} | {operand for call in calls for operand in call.operands()}) - made
        for index in needed:
            if (
                index in self.nexts
                or self.sources.get(index, (Role.SEQUENCE,))[0] != Role.INVARIANT
            ):
                return False
        if any(call.target is not None or not call.is_replayed for call in calls):
            return False
        self.invariants[tensor] = calls, {index: self.sources[index][1] for index in needed}
        return True
