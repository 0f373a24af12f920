"""Notes the ATen calls of a step, while keeping it from changing any tensor that it was given."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import TorchDispatchMode

from loopfuse._capture.tracing import gpu_calls, halves, randomness, rewrites
from loopfuse._capture.tracing.derivatives import Derivatives
from loopfuse._capture.tracing.hints import Hints, RecordAgain
from loopfuse._errors import DependsOnValues, Line, Refusal
from loopfuse._plan.draws import Draw
from loopfuse._plan.gradient_flow import tracked_in
from loopfuse._plan.recording import (
    BRANCH,
    CPU,
    Call,
    Recording,
    Ref,
    Role,
    TensorInfo,
    map_nested,
    take_branch,
    tensors_in,
)
from loopfuse._plan.sources import Source
from loopfuse._plan.symbolic import PLAIN_TENSORS, unguarded
from loopfuse._plan.transforms import active_transforms, first_member, unwrapped
from loopfuse._plan.turns import take_turn

aten = torch.ops.aten

MAX_CALLS = 1500  # build time grows faster than the step, and is about half a minute here
_MULTILINEAR = {"mul", "mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"}
_LINEAR = {"add", "sub", "rsub", "neg", "cat", "stack", "clone", "copy_", "where"}
# The backward of these does not read their result.
_KEEP_NO_RESULT = _MULTILINEAR | _LINEAR | {"div", "sum", "mean"}


_SHAPE_QUERIES = {
    aten.is_same_size.default,
    aten._has_same_storage_numel.default,
    torch.ops.prim.device.default,  # which only the tensors of an export ask this way
}
# Tagged as dynamic, but their arguments nearly always settle the shape. A launch checks it.
_FIXED_SHAPES = ("aten::one_hot", "aten::linalg_lstsq", "aten::_ctc_loss")
_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class ShapeFromValues(DependsOnValues):
    """As in indexing by a mask."""


@dataclass
class ValueRead:
    """The step turned a tensor into a Python number."""

    tensor: int
    value: Any
    is_check: bool  # any other value would only have raised an error
    mask: Any
    line: Line


@dataclass
class Side:
    """Of a branch that is recorded both ways."""

    flag: Callable[[], Tensor]  # gives the branch's condition
    is_yes: bool
    start: int  # the first tensor made on this side


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = op._schema.arguments
    given = {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)} | kwargs
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


def _by_name(op: Any, given: int, keywords: tuple[str, ...], /, **arguments: Any) -> Any:
    positional = list(arguments.values())[:given]
    return op(*positional, **{name: arguments[name] for name in keywords})


def _is_called_by_autograd() -> bool:
    """Autograd copies what it saves by a `detach` that skips the dispatcher, and cuts nothing."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.ADInplaceOrView)


class Recorder(TorchDispatchMode):
    device_types: tuple[str, ...] = ("cpu",)  # that the user of the recording can run on

    def __init__(self, line: Line, hints: Hints | None = None) -> None:
        super().__init__()
        self.recording = Recording()
        self.line = line
        self.function_name = ""  # of the code at that line
        self.tracks_grad = torch.is_grad_enabled()
        self.transforms = active_transforms()  # around the loop, and so hidden from the step
        self.inputs: set[int] = set()
        self.variables: set[int] = set()  # inputs that were there before the step
        self.constants: dict[int, Tensor] = {}
        self.numbers: dict[int, Any] = {}  # inputs that hold a Python number
        self.given: dict[int, tuple[Role, Source]] = {}  # other inputs that a launch works out
        # More rewrites, which know of the step's Python: see `rewrites.rewrite_of`.
        self.rewriters: list[Callable[[str, dict[str, Any]], Callable[[], Any] | None]] = []
        self.fit_noise: Callable[[Tensor], Tensor] = lambda stand_in: stand_in
        self.draw_for_selection: Callable[[Draw], Tensor | None] = lambda draw: None
        self.flags: dict[Any, Tensor] = {}  # by the condition of each masked branch
        self.lent: set[int] = set()  # tensors whose memory NumPy would share
        self.with_new_data: set[int] = set()  # whose memory `p.data = value` shares or leaves
        self.frozen: set[int] = set()  # copies that stand for views: an edit would be lost
        self.draws: dict[int, Draw] = {}
        self.turns: list[Tensor] = []  # before and after each draw, if those are host calls
        self.value_reads: list[ValueRead] = []
        self.filled: set[int] = set()  # tensors in whose layout random numbers are drawn
        self.dropped: set[int] = set()  # those of them that a GPU's dropout reads
        self.mask: Any = None  # whether the current branch is taken, if only sometimes
        self.sides: tuple[Side, ...] = ()  # that the step is on, from the innermost branch out
        self.costly_sides: list[tuple[range, int, bool]] = []  # their tensors, condition and side
        self.edit_masks: dict[int, list[Any]] = {}  # the mask of each edit, by the edited root
        self.checking = False  # whether a value that is read now only decides about an error
        self.only_warns = False  # as in `Plan`
        self.replayable = True
        self.captures_unknown = False
        self.has_witnesses = False  # in the shapes of its tensors; see axes.py
        self.layout_dependent: set[int] = set()  # views that other strides would make copies
        self.stale: set[int] = set()  # copies whose source has been edited since
        self._copies: list[tuple[int, int]] = []
        self.is_paused = False
        self.has_autocast = halves.has_autocast()
        self.has_rounded = False  # the operands of the call that comes next
        self.statistics: set[int] = set()  # inputs that BatchNorm edits, unseen by autograd
        self.hints = hints or Hints()
        self.derivatives = Derivatives(self.hints)
        self.differentiates = self.hints.differentiates
        self._indices: dict[int, int] = {}
        self._strides: list[tuple[int, ...]] = []
        self._samples: list[Tensor] = []
        self._alive: list[Tensor] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the default imports Dynamo, which takes a second

    @contextmanager
    def setting(self, **changes: Any) -> Iterator[None]:
        previous = {name: getattr(self, name) for name in changes}
        vars(self).update(changes)
        try:
            yield
        finally:
            vars(self).update(previous)

    def paused(self) -> Any:
        return self.setting(is_paused=True)

    @contextmanager
    def outside_the_step(self) -> Iterator[None]:
        """Paused, and away from any transform that the step is in."""
        with self.paused(), temporarily_clear_interpreter_stack(), unguarded():
            yield

    def register(self, tensor: Tensor, root: int | None = None) -> int:
        index = self._indices[id(tensor)] = len(self.recording.tensors)
        self._samples.append(tensor)
        is_sparse = tensor.layout != torch.strided
        self._strides.append(() if is_sparse else tensor.stride())
        root = index if root is None else root
        info = TensorInfo(tensor.dtype, tuple(tensor.shape), root, "", tensor.device, is_sparse)
        self.recording.tensors.append(info)
        return index

    def add_input(self, tensor: Tensor) -> Tensor:
        """A stand-in for a tensor from outside, with its values but none of its history."""
        real = tensor
        with self.outside_the_step():
            tensor = first_member(tensor)
            plain = PLAIN_TENSORS if self.hints.is_exported else (Tensor,)
            if type(tensor) not in (*plain, torch.nn.Parameter):
                raise Refusal(
                    f"tensors of the subclass {type(tensor).__name__} are not fused",
                    "convert it with `as_subclass(torch.Tensor)` before the loop",
                )
            if tensor.layout not in _LAYOUTS or tensor.is_nested or tensor.is_neg():
                raise Refusal(
                    "only dense tensors are fused", "convert it with `to_dense()` before the loop"
                )
            if tensor.device.type not in self.device_types:
                raise Refusal(
                    f"tensors on the device {tensor.device.type} are not fused",
                    "move the model to the CPU or to a CUDA device",
                )
            stand_in = self.derivatives.stand_in(len(self.recording.tensors), real, tensor.data)
        self.inputs.add(self.register(stand_in))
        self.recording.tensors[-1].is_weight = type(tensor) is torch.nn.Parameter
        return stand_in

    def input_index(self, value: Any) -> int | None:
        """If it is the very stand-in of an input."""
        index = self._indices.get(id(value))
        return index if index in self.inputs else None

    def alias(self, real: Tensor, stand_in: Tensor) -> None:
        """For code that cannot be handed the stand-in."""
        self._indices[id(real)] = self.index(stand_in)
        self._alive.append(real)

    def index(self, tensor: Tensor) -> int:
        tensor = tensor if id(tensor) in self._indices else unwrapped(tensor)
        if id(tensor) not in self._indices:
            if not self.captures_unknown:
                raise Refusal(
                    "the step uses a tensor by a route that cannot be followed",
                    "read that tensor into a variable before the loop",
                )
            self.alias(tensor, self.add_input(tensor))
            self.constants[self._indices[id(tensor)]] = tensor
        if self.recording.root(self._indices[id(tensor)]) in self.stale:
            raise Refusal(
                "an element is used after the tensor that it came from was edited",
                "take a clone of the element",
            )
        return self._indices[id(tensor)]

    def name(self, tensor: Tensor, name: str) -> None:
        if id(tensor) in self._indices:
            info = self.recording.tensors[self._indices[id(tensor)]]
            info.name = info.name or name.encode(errors="replace").decode()  # the core takes UTF-8

    def freeze(self, tensor: Tensor) -> None:
        self.frozen.add(self.recording.root(self.index(tensor)))

    def is_frozen(self, value: Any) -> bool:
        return isinstance(value, Tensor) and self.recording.root(self.index(value)) in self.frozen

    def is_unsaved(self, tensor: Tensor) -> bool:
        """Whether autograd has surely kept no reference to its memory for backward, so far."""
        root = self.recording.root
        memory = root(self.index(tensor))
        for call in self.recording.calls:
            is_view = call.results and all(root(result) != result for result in call.results)
            if memory in call.results:
                if call.name.removeprefix("aten::") not in _KEEP_NO_RESULT:
                    return False
            elif memory in map(root, call.operands()) and not is_view:
                return False
        return memory not in self.inputs

    def may_have_gradient(self, values: list[Any]) -> bool:
        """Whether one of them could require a gradient, in some call of the loop."""
        tracked = tracked_in(self.recording, self.inputs - self.numbers.keys(), {})
        return not tracked.isdisjoint(
            self.index(tensor)
            for tensor in tensors_in(values)
            if tensor.is_floating_point() or tensor.is_complex()
        )

    def is_new(self, tensor: Tensor) -> bool:
        """Whether eager would make this tensor object anew at every step."""
        index = self.index(tensor)
        return index not in self.inputs | self.layout_dependent and not self.is_frozen(tensor)

    def is_input(self, tensor: Tensor) -> bool:
        return self.recording.root(self.index(tensor)) in self.inputs

    def sample(self, index: int) -> Tensor:
        """The tensor itself, as the recorded step had it."""
        return self._samples[index]

    def strides(self, index: int) -> tuple[int, ...]:
        return self._strides[index]

    def edited_inputs(self) -> set[int]:
        return self.inputs & self.recording.edited_roots()

    def note_copy(self, copy: Tensor, source: Tensor) -> None:
        """`copy` stands for a view of `source`, and would miss a later edit of it."""
        root = self.recording.root
        self.freeze(copy)
        self._copies.append((root(self.index(copy)), root(self.index(source))))

    def memories(self, index: int) -> set[int]:
        """The tensor's root, and those that it stands for a view of."""
        roots = {self.recording.root(index)}
        for copy, source in reversed(self._copies):
            if copy in roots:
                roots.add(source)
        return roots

    def refs(self, value: Any) -> Any:
        return map_nested(lambda x: Ref(self.index(x)) if isinstance(x, Tensor) else x, value)

    def add_call(
        self,
        name: str,
        arguments: dict[str, Any],
        results: list[int],
        function: Callable[..., Any],
        target: int | None = None,
    ) -> None:
        if len(self.recording.calls) >= MAX_CALLS:
            raise Refusal(
                f"one step has more than {MAX_CALLS} operations",
                "write its inner loops as operations on whole tensors, or split it into two loops",
            )
        grad_enabled = torch.is_grad_enabled() or not self.tracks_grad
        self.recording.calls.append(
            Call(
                name, arguments, results, function, self.line, grad_enabled, target, self.replayable
            )
        )

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (
            op(*args, **(kwargs or {}))
            if self.is_paused
            else self.record(op, *args, **(kwargs or {}))
        )

    def record(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if op in _SHAPE_QUERIES:
            return op(*args, **kwargs)
        if op is aten.detach.default and self.differentiates and _is_called_by_autograd():
            saved = op(*args)
            self.alias(saved, args[0])
            return saved
        if self.captures_unknown and self.tracks_grad and not torch._C._is_fwd_grad_enabled():
            raise Refusal(
                "code without source text calls a custom autograd.Function by a stored `apply`",
                "write `Function.apply(...)` in the step, or define the step in a file",
            )
        has_parts = torch._C._dispatch_has_kernel_for_dispatch_key(
            op.name(), "CompositeImplicitAutograd"
        )
        if has_parts and not (op is aten.one_hot.default and len(args) > 1):
            with self:  # inference_mode delivers these whole
                return op.decompose(*args, **kwargs)
        arguments = named_arguments(op, args, kwargs)
        if op is aten._local_scalar_dense.default:
            self.require_values()
            value = op(*args)
            self.value_reads.append(
                ValueRead(self.index(args[0]), value, self.checking, self.mask, self.line)
            )
            return value
        if op is aten.lift_fresh.default:
            return self._literal(args[0])
        others = (rewriter(op._schema.name, arguments) for rewriter in self.rewriters)
        if rewrite := rewrites.rewrite_of(self, op, arguments) or next(filter(None, others), None):
            with self:
                return rewrite()
        if torch.Tag.dynamic_output_shape in op.tags:
            with self:
                _fix_shape(op._schema.name, arguments)
        if torch.Tag.nondeterministic_seeded in op.tags and arguments.get("dropout_p") != 0:
            with self:
                return randomness.record_draw(self, op, arguments)
        if torch.Tag.inplace_view in op.tags:
            return self._reshape_in_place(op, args, kwargs)
        name = op._schema.name
        function: Callable[..., Any] = functools.partial(_by_name, op, len(args), tuple(kwargs))
        if not self.hints.is_exported:
            function = gpu_calls.guarded(name, function, arguments)
        if op._schema.is_mutable:
            return self._edit(name, arguments, _edited_argument(op, arguments), function)
        described = {key: self.refs(value) for key, value in arguments.items()}
        with self.paused(), randomness.forbidden(op, arguments):
            result = self._sample_result(function, arguments)
        if not tensors_in(result):
            raise DependsOnValues(
                f"{name} turns tensors into a Python value",
                "compare elementwise, and use the result as a tensor",
            )
        aliases = op.is_view or name.startswith(("aten::_unsafe_view", "aten::unsafe_"))
        root = self.recording.root(self.index(args[0])) if aliases else None
        results = [self.register(tensor, root) for tensor in tensors_in(result)]
        self.add_call(name, described, results, gpu_calls.for_replay(name, function, arguments))
        return result

    def _sample_result(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Stand-ins of other sizes have made-up values, so only a launch can check an index."""
        try:
            return function(**arguments)
        except IndexError:
            if not self.has_witnesses:
                raise
        _, *others = arguments
        zeros = {name: map_nested(_zero_if_index, arguments[name]) for name in others}
        return function(**arguments | zeros)

    def require_values(self) -> None:
        if self.hints.is_exported:
            raise DependsOnValues(
                "the step branches on, or takes a Python number from, a tensor",
                "express the choice with torch.where, or keep the number as a tensor",
            )

    def check(self, holds: Tensor) -> None:
        """As PyTorch checks the operands of a call."""
        if self.hints.is_exported:
            self.expect(holds.all())
            return
        with self.setting(checking=True):
            bool(holds.all())

    def expect(self, flag: Tensor) -> None:
        """Have each launch check that it is true, whatever it is now."""
        self.value_reads.append(ValueRead(self.index(flag), True, True, self.mask, self.line))

    def record_function(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> Any:
        """Record a pure function of ours as one call."""
        described = {key: self.refs(value) for key, value in arguments.items()}
        with self.paused():
            result = function(**arguments)
        self.add_call(name, described, [*map(self.register, tensors_in(result))], function)
        return result

    def draw_in_turn(self, draw: Draw, operands: Sequence[Tensor]) -> Tensor:
        """Record it as a host call."""
        with self.outside_the_step():
            first, turn = (torch.zeros((), dtype=torch.int64, device=CPU) for _ in range(2))
            sample = draw.sample.clone()
        if not self.turns:
            self.turns.append(self.add_input(first))
            self.name(self.turns[0], "the turn to draw")
        flags = [side.flag() if side.is_yes else ~side.flag() for side in self.sides]
        taken = functools.reduce(torch.logical_and, flags) if flags else None
        arguments = {"turn": self.turns[-1], "taken": taken, "operands": operands}
        described = {name: self.refs(value) for name, value in arguments.items()}
        results = [self.register(sample), self.register(turn)]
        name = f"random::{draw.method.strip('_')}"  # the core reads a last underscore as an edit
        self.add_call(name, described, results, functools.partial(take_turn, draw))
        self.draws[results[0]] = draw
        self.turns.append(turn)
        return sample

    def _literal(self, tensor: Tensor) -> Any:
        """A tensor written out in the step, such as `torch.tensor(0.5)`."""
        if tensor.numel() == 1:
            with torch._C._DisableTorchDispatch():  # an export would answer with a symbol
                shape, value = list(tensor.shape), tensor.item()
            return self.record(
                aten.full.default, shape, value, dtype=tensor.dtype, device=tensor.device
            )
        stand_in = self.add_input(tensor)
        self.constants[self.index(stand_in)] = stand_in
        return self.record(aten.clone.default, stand_in)

    def _sides_after(self, index: int) -> list[Side]:
        """Those that began when the tensor was there already."""
        return [side for side in self.sides if index < side.start or index in self.variables]

    def where_taken(self, sides: Sequence[Side], value: Tensor, otherwise: Tensor) -> Tensor:
        for side in sides:
            choices = (value, otherwise) if side.is_yes else (otherwise, value)
            value = self.branch(side.flag(), *choices)
        return value

    def _detached_from(self, tensor: Tensor) -> Tensor | None:
        results = [self.index(tensor)]
        for call in self.recording.calls:
            if call.name == "aten::detach" and call.results == results:
                owner = self.sample(index := next(call.operands()))
                return owner if self.index(owner) == index else None  # see `_reshape_in_place`
        return None

    def _edit(
        self, name: str, arguments: dict[str, Any], written: str, function: Callable[..., Any]
    ) -> Tensor:
        target: Tensor = arguments[written]
        owner = None if self.transforms.has_tangents else self._detached_from(target)
        others = [value for key, value in arguments.items() if key != written]
        if owner is not None and self.is_unsaved(owner) and not self.may_have_gradient(others):
            with torch.no_grad():  # then `x.data.clamp_(...)` is no different from this
                self._edit(name, arguments | {written: owner}, written, function)
            return target
        root = self.recording.root(self.index(target))
        sides = self._sides_after(root)
        # Autograd would take an edit in a branch for one that every step makes.
        if root in self.frozen or (sides and self.differentiates):
            raise Refusal(
                "which tensor an in-place edit reaches depends on the step", "write `x = x + y`"
            )
        if sides:
            self.only_warns = True
            with self:
                copy = self._edit(name, arguments | {written: target.clone()}, written, function)
                value = self.where_taken(sides, copy, target)
            name, written, function = "aten::copy_", "self", _copy_if_changed
            arguments = {"self": target, "src": value, "non_blocking": False}
        described = {key: self.refs(value) for key, value in arguments.items()}
        self.stale.update(copy for copy, source in self._copies if source == root)
        self.edit_masks.setdefault(root, []).append(self.mask)
        shape = target.shape
        # The call still runs, on a copy, so that it raises whatever it would raise.
        with self.paused():
            victim = target.clone() if self.is_input(target) else target
            function(**arguments | {written: victim})
        if victim.shape != shape:
            raise Refusal(f"{name} resizes its output", "assign its result, in the place of `out=`")
        self.add_call(name, described, [], function, self.index(target))
        return target

    def _reshape_in_place(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """`x.unsqueeze_(0)` makes the same object stand for a view of what it was."""
        tensor: Tensor = args[0]
        name = op._schema.name.removeprefix("aten::").removesuffix("_")
        index = self.index(tensor)
        if index in self.inputs and not self.hints.reshapes_elements:
            self.hints.reshapes_elements = True
            raise RecordAgain
        if index in self.inputs or name not in ("squeeze", "unsqueeze", "t", "transpose"):
            raise Refusal(
                f"aten::{name}_ changes a tensor from outside the step in place",
                "assign the result of the method without the underscore",
            )
        if self._sides_after(index):
            raise Refusal(
                f"aten::{name}_ changes the shape of a tensor at some steps only",
                "assign the result of the method without the underscore",
            )
        overload = "int" if name == "transpose" else op._overloadname
        view = self.record(getattr(getattr(aten, name), overload), *args, **kwargs)
        op(*args, **kwargs)
        self.alias(tensor, view)
        return tensor

    def branch(self, condition: Tensor, yes: Tensor, no: Tensor) -> Tensor:
        """The result of whichever of two alternating branches is taken."""
        arguments = {"condition": condition, "yes": yes, "no": no}
        described = {name: self.refs(value) for name, value in arguments.items()}
        with self.paused():
            result = torch.where(condition, yes, no)
        self.add_call(BRANCH, described, [self.register(result)], take_branch)
        return result


def _zero_if_index(value: Any) -> Any:
    is_index = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
    return torch.zeros_like(value) if is_index else value


def _edited_argument(op: Any, arguments: dict[str, Any]) -> str:
    written = [p.name for p in op._schema.arguments if p.alias_info and p.alias_info.is_write]
    if op.namespace != "aten":
        raise Refusal(
            f"the custom operator {op.name()} edits its arguments", "have it return its results"
        )
    if written not in (["self"], ["out"]) or not isinstance(arguments[written[0]], Tensor):
        raise Refusal(
            f"{op._schema.name} edits several tensors in place",
            "call the form that returns its results",
        )
    return str(written[0])


def _copy_if_changed(self: Tensor, src: Tensor, non_blocking: bool) -> Tensor:
    """A step that skips the edit must not spoil what autograd has saved."""
    return self if src is self else self.copy_(src)


def _fix_shape(name: str, arguments: dict[str, Any]) -> None:
    """For an op whose shape may depend on values. Reading the count makes the plan depend on it."""
    indices = arguments["indices"] if name == "aten::index" else None
    if name == "aten::repeat_interleave":
        int(arguments["repeats"].sum())
    elif name == "aten::masked_select":
        int(arguments["mask"].sum())
    elif name not in _FIXED_SHAPES and (indices is None or any(map(_is_mask, indices))):
        raise ShapeFromValues(
            f"the shape of {name} depends on the values of a tensor", "use torch.where"
        )


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)
