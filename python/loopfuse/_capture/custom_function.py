"""Records a custom autograd.Function: its forward, and its own backward for any gradient."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction

from loopfuse._capture import containers, objects
from loopfuse._capture.world import CONTAINERS
from loopfuse._errors import Refusal

if TYPE_CHECKING:
    from loopfuse._capture.interpreter import Interpreter


class Context:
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
        return objects.Bound(name, self)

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


def _forward(run: "Interpreter", kind: Any, context: Context, args: tuple[Any, ...]) -> Any:
    forward = objects.attribute(run, kind, "forward")
    if kind.setup_context is _SingleLevelFunction.setup_context:
        return run.call(forward, context, *args)
    result = run.call(forward, *args)
    run.call(objects.attribute(run, kind, "setup_context"), context, args, result)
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


def _for_replay(run: "Interpreter", argument: Any) -> Any:
    if run.world.is_outside(argument) and not isinstance(argument, CONTAINERS):
        run.world.pin(argument)
        return argument
    return containers.plain(run, argument)


def apply(run: "Interpreter", kind: Any, args: tuple[Any, ...]) -> Any:
    recorder, context = run.recorder, Context(args)
    if not torch.is_grad_enabled():
        return _forward(run, kind, context, args)
    if recorder.mask is not None:
        raise Refusal(
            "a custom Function is called at some steps only",
            "call it at every step, and pick its result with torch.where",
        )
    others = [Tensor if isinstance(arg, Tensor) else _for_replay(run, arg) for arg in args]
    if any(isinstance(leaf, Tensor) for leaf in torch.utils._pytree.tree_leaves(others)):
        raise Refusal(
            f"{kind.__name__} takes tensors inside a list or tuple",
            "pass each tensor as an argument of its own",
        )
    draws = len(recorder.draws)
    with torch.no_grad(), recorder.setting(replayable=False):
        result = _forward(run, kind, context, args)
        outputs = [part.clone() for part in _tensors(run, result)]
        cotangents, *pairs = _backward(run, kind, context, args, outputs)
    with recorder.paused():
        results = [torch.empty_like(output).copy_(output) for output in outputs]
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
        any(part is other for other in context.constant_outputs) for part in _tensors(run, result)
    ]
    results = [
        t.detach() if constant else t for t, constant in zip(results, is_constant, strict=True)
    ]
    return results[0] if isinstance(result, Tensor) else tuple(results)


def _tensors(run: "Interpreter", result: Any) -> list[Tensor]:
    parts = list(containers.iterate(run, result)) if isinstance(result, tuple) else [result]
    if not all(isinstance(part, Tensor) for part in parts):
        raise Refusal(
            "a custom Function returns something other than tensors",
            "return only tensors from its forward",
        )
    return parts


def _backward(
    run: "Interpreter", kind: Any, context: Context, args: tuple[Any, ...], outputs: list[Tensor]
) -> list[Any]:
    """The placeholders for the outputs' gradients, then each input with its gradient."""
    recorder = run.recorder
    with recorder.paused():
        cotangents = [torch.ones_like(output) for output in outputs]
    recorder.add_call("loopfuse::cotangents", {}, [recorder.register(t) for t in cotangents], None)

    def effects() -> tuple[int, ...]:
        elements = sum(len(buffer.entries) for buffer in run.buffers.all.values())
        return *run.effects(), elements, len(recorder.value_reads)

    before, draws = effects(), len(recorder.draws)
    backward = objects.attribute(run, kind, "backward")
    was_in_backward, run.world.is_in_backward = run.world.is_in_backward, True
    gradients = run.call(backward, context, *(t.clone() for t in cotangents))
    run.world.is_in_backward = was_in_backward
    if len(recorder.draws) > draws:
        reason = f"the backward of {kind.__name__} draws random numbers"
        raise Refusal(reason, "draw them in its forward, and save them", only_warns=True)
    if effects() != before:
        raise Refusal(
            f"the backward of {kind.__name__} has side effects, or branches on a tensor",
            "compute only gradients there, and choose with torch.where",
        )
    gradients = (
        list(containers.iterate(run, gradients)) if isinstance(gradients, tuple) else [gradients]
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
    run: "Interpreter | None" = None


_interception = _Interception()
_patch_lock = threading.RLock()


# Up to PyTorch 2.13 `apply` is Python, and even one that was bound earlier goes through the base
# class. Later it is native: the recorder refuses a call that the patch has missed.
_IS_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
_PATCHED: Any = torch.autograd.Function if _IS_NATIVE else _SingleLevelFunction
_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]


def _intercepted_apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if _interception.run is None:
        return _NATIVE_APPLY.__get__(None, kind)(*args, **kwargs)
    return apply(_interception.run, kind, args)


@contextlib.contextmanager
def intercepted(run: "Interpreter") -> Iterator[None]:
    """Catch `Function.apply` in code that is not interpreted: no ATen call shows it."""
    with _patch_lock:
        outer, _interception.run = _interception.run, run
        _PATCHED.apply = classmethod(_intercepted_apply)
        try:
            yield
        finally:
            _interception.run = outer
            if outer is None and _IS_NATIVE:
                _PATCHED.apply = _NATIVE_APPLY
            elif outer is None:
                del _PATCHED.apply
