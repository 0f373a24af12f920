"""Records a custom autograd.Function: its forward, and its own backward for any gradient."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.distributions.dirichlet import _Dirichlet

from loopfuse._capture.interpreter import objects
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate, plain
from loopfuse._capture.interpreter.values import Bound
from loopfuse._errors import Refusal
from loopfuse._plan.places import CONTAINERS


class FunctionContext:
    """Stands in for `ctx`. The methods at the end serve functions that run without source."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(isinstance(a, Tensor) and a.is_floating_point() for a in args)
        self.saved_tensors = self.saved_variables = ()
        self.constant_outputs: tuple[Any, ...] = ()

    def answer(self, name: str) -> Any:
        if name in vars(self):
            return vars(self)[name]
        if not hasattr(BackwardCFunction, name):
            raise AttributeError(name)
        if not callable(getattr(BackwardCFunction, name)):
            raise Refusal(
                f"a custom Function uses ctx.{name}",
                "return new tensors, and keep values with `ctx.save_for_backward`",
            )
        return Bound(name, self)

    def perform(self, name: str, args: tuple[Any, ...]) -> None:
        if name not in ("save_for_backward", "save_for_forward", "mark_non_differentiable"):
            raise Refusal(
                f"a custom Function uses ctx.{name}",
                "return new tensors, and keep values with `ctx.save_for_backward`",
            )
        getattr(self, name)(*args)

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = self.saved_variables = tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.constant_outputs = tensors


def _forward(
    interpreter: Interpreter, kind: Any, context: FunctionContext, args: tuple[Any, ...]
) -> Any:
    forward = objects.attribute(interpreter, kind, "forward")
    if kind.setup_context is _SingleLevelFunction.setup_context:
        return interpreter.call(forward, context, *args)
    result = interpreter.call(forward, *args)
    interpreter.call(objects.attribute(interpreter, kind, "setup_context"), context, args, result)
    return result


def _apply_again(kind: Any, others: list[Any], /, **arguments: Any) -> Any:
    """For a replay: the real function, so that its backward can itself be differentiated."""
    tensors = iter(arguments["arguments"])
    return kind.apply(*(next(tensors) if other is Tensor else other for other in others))


def _refuse_drawing_again(kind: Any, others: list[Any], /, **arguments: Any) -> NoReturn:
    raise RuntimeError(
        f"loopfuse would have to run {kind.__name__} again for this derivative, and it would draw "
        "other random numbers. Draw them outside its forward, and pass them in."
    )


def _for_replay(interpreter: Interpreter, argument: Any) -> Any:
    if interpreter.world.is_outside(argument) and not isinstance(argument, CONTAINERS):
        interpreter.world.pin(argument)
        return argument
    return plain(interpreter, argument)


def _refuse_derivative(kind: Any, *gradients: Any) -> NoReturn:
    raise Refusal(
        f"the step takes a derivative through the custom Function {kind.__name__}",
        "write that function with PyTorch's operations, and `detach` for a surrogate gradient",
    )


def _require_grad(result: Tensor, tracked: list[Tensor], kind: Any) -> None:
    """As in eager, for a step that looks. A derivative that comes this way is refused."""
    if result.is_floating_point():
        nothing = sum(tensor.flatten()[:0].abs().sum() for tensor in tracked)
        node: Any = result.add_(nothing).grad_fn
        node.register_prehook(functools.partial(_refuse_derivative, kind))


def apply(interpreter: Interpreter, kind: Any, args: tuple[Any, ...]) -> Any:
    recorder, context = interpreter.recorder, FunctionContext(args)
    if kind is _Dirichlet:  # its host call has the same gradient; see _plan/turns.py
        return torch._sample_dirichlet(*args)
    if recorder.transforms.has_tangents or (
        recorder.transforms.maps and not kind.generate_vmap_rule
    ):
        raise Refusal(
            f"the custom Function {kind.__name__} has a rule of its own for this transform",
            "write that function with PyTorch's operations, and `detach` for a surrogate gradient",
        )
    if not torch.is_grad_enabled():
        return _forward(interpreter, kind, context, args)
    tracked = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    if recorder.differentiates and tracked and torch._C._are_functorch_transforms_active():
        _refuse_derivative(kind)
    if recorder.mask is not None:
        raise Refusal(
            "a custom Function is called at some steps only",
            "call it at every step, and pick its result with torch.where",
        )
    others = [Tensor if isinstance(arg, Tensor) else _for_replay(interpreter, arg) for arg in args]
    if any(isinstance(leaf, Tensor) for leaf in torch.utils._pytree.tree_leaves(others)):
        raise Refusal(
            f"{kind.__name__} takes tensors inside a list or tuple",
            "pass each tensor as an argument of its own",
        )
    draws = len(recorder.draws)
    with torch.no_grad(), recorder.setting(replayable=False):
        result = _forward(interpreter, kind, context, args)
        outputs = [part.clone() for part in _tensors(interpreter, result)]
        cotangents, *pairs = _backward(interpreter, kind, context, args, outputs)
    with recorder.paused():
        results = [torch.empty_like(output).copy_(output) for output in outputs]
        if recorder.differentiates and tracked:
            for made in results:
                _require_grad(made, tracked, kind)
    arguments = {
        "outputs": outputs,
        "cotangents": cotangents,
        "inputs": [argument for argument, _ in pairs],
        "gradients": [gradient for _, gradient in pairs],
        "arguments": [arg for arg in args if isinstance(arg, Tensor)],
    }
    described = {name: recorder.refs(value) for name, value in arguments.items()}
    indices = [recorder.register(tensor) for tensor in results]
    again = _refuse_drawing_again if len(recorder.draws) > draws else _apply_again
    recorder.add_call(
        "loopfuse::custom", described, indices, functools.partial(again, kind, others)
    )
    is_constant = [
        any(part is other for other in context.constant_outputs)
        for part in _tensors(interpreter, result)
    ]
    results = [
        t.detach() if constant else t for t, constant in zip(results, is_constant, strict=True)
    ]
    return results[0] if isinstance(result, Tensor) else tuple(results)


def _tensors(interpreter: Interpreter, result: Any) -> list[Tensor]:
    parts = list(iterate(interpreter, result)) if isinstance(result, tuple) else [result]
    if not all(isinstance(part, Tensor) for part in parts):
        raise Refusal(
            "a custom Function returns something other than tensors",
            "return only tensors from its forward",
        )
    return parts


def _backward(
    interpreter: Interpreter,
    kind: Any,
    context: FunctionContext,
    args: tuple[Any, ...],
    outputs: list[Tensor],
) -> list[Any]:
    """The placeholders for the outputs' gradients, then each input with its gradient."""
    recorder = interpreter.recorder
    with recorder.paused():
        cotangents = [torch.ones_like(output) for output in outputs]
    recorder.add_call("loopfuse::cotangents", {}, [recorder.register(t) for t in cotangents], list)

    def effects() -> tuple[int, ...]:
        elements = sum(len(buffer.entries) for buffer in interpreter.buffers.all.values())
        return *interpreter.effects(), elements, len(recorder.value_reads)

    before, draws = effects(), len(recorder.draws)
    backward = objects.attribute(interpreter, kind, "backward")
    was_in_backward, interpreter.world.is_in_backward = interpreter.world.is_in_backward, True
    gradients = interpreter.call(backward, context, *(t.clone() for t in cotangents))
    interpreter.world.is_in_backward = was_in_backward
    if len(recorder.draws) > draws:
        reason = f"the backward of {kind.__name__} draws random numbers"
        raise Refusal(reason, "draw them in its forward, and save them", only_warns=True)
    if effects() != before:
        raise Refusal(
            f"the backward of {kind.__name__} has side effects, or branches on a tensor",
            "compute only gradients there, and choose with torch.where",
        )
    gradients = (
        list(iterate(interpreter, gradients)) if isinstance(gradients, tuple) else [gradients]
    )
    if len(gradients) < len(args):
        raise Refusal(
            f"the backward of {kind.__name__} returns too few gradients",
            "return a gradient, or None, for each argument",
        )
    pairs = zip(args, gradients, context.needs_input_grad, strict=False)
    return [
        cotangents,
        *((arg, gradient) for arg, gradient, needs in pairs if needs and gradient is not None),
    ]


class _Interception(threading.local):
    interpreter: Interpreter | None = None


_interception = _Interception()
_patch_lock = threading.RLock()


# Up to PyTorch 2.13 `apply` is Python, and even one that was bound earlier goes through the base
# class. Later it is native: the recorder refuses a call that the patch has missed.
_IS_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
_PATCHED: Any = torch.autograd.Function if _IS_NATIVE else _SingleLevelFunction
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]


def _intercepted_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if _interception.interpreter is None:
        return _NATIVE_APPLY.__get__(None, kind)(*args, **kwargs)
    return apply(_interception.interpreter, kind, args)


@contextlib.contextmanager
def intercepted(interpreter: Interpreter) -> Iterator[None]:
    """Catch `Function.apply` in code that is not interpreted: no ATen call shows it."""
    with _patch_lock:
        outer, _interception.interpreter = _interception.interpreter, interpreter
        _PATCHED.apply = classmethod(_intercepted_apply)
        try:
            yield
        finally:
            _interception.interpreter = outer
            if outer is None and _IS_NATIVE:
                _PATCHED.apply = _NATIVE_APPLY
            elif outer is None:
                del _PATCHED.apply
