"""Records a custom autograd.Function: its forward, and its own rules for derivatives."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction, _SingleLevelFunction
from torch.distributions.dirichlet import _Dirichlet

from loopfuse._capture.interpreter import custom_rules, objects
from loopfuse._capture.interpreter.base import Interpreter
from loopfuse._capture.interpreter.iteration import iterate, plain
from loopfuse._capture.interpreter.values import Bound
from loopfuse._errors import Refusal
from loopfuse._plan.places import CONTAINERS
from loopfuse._plan.transforms import Transforms


class FunctionContext:
    """Stands in for `ctx`. The methods at the end serve functions that run without source."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(isinstance(a, Tensor) and a.is_floating_point() for a in args)
        self.saved_tensors = self.saved_variables = ()
        self.saved_for_forward: tuple[Any, ...] = ()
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
        self.saved_for_forward = tensors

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


def _require_rules(transforms: Transforms, kind: Any) -> None:
    """For the transforms around the loop. Where one is missing, PyTorch says so."""
    lacks_jvp = transforms.has_tangents and kind.jvp is _SingleLevelFunction.jvp
    has_own_vmap = transforms.maps and not kind.generate_vmap_rule
    # PyTorch hides a `jvp` from any forward mode around it, and a kernel would not.
    if lacks_jvp or has_own_vmap or transforms.nests_tangents:
        raise Refusal(
            f"the custom Function {kind.__name__} has no rule that a kernel can use for this "
            "transform",
            "write that function with PyTorch's operations, and `detach` for a surrogate gradient",
        )


def apply(interpreter: Interpreter, kind: Any, args: tuple[Any, ...]) -> Any:
    recorder, context = interpreter.recorder, FunctionContext(args)
    if kind is _Dirichlet:  # its host call has the same gradient; see _plan/turns.py
        return torch._sample_dirichlet(*args)
    _require_rules(recorder.transforms, kind)
    if interpreter.world.is_in_backward:
        custom_rules.make_opaque(recorder)
    is_in_forward_mode = recorder.transforms.has_tangents and recorder.replayable
    if not (torch.is_grad_enabled() or is_in_forward_mode):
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
        outputs = custom_rules.as_outputs(recorder, _tensors(interpreter, result), args)
        rules = custom_rules.Rules(interpreter, kind, context, args, outputs)
        arguments = rules.backward() | (rules.forward_mode() if is_in_forward_mode else {})
    with recorder.paused():
        results = [torch.empty_like(output).copy_(output) for output in outputs]
        if recorder.differentiates and tracked:
            for made in results:
                _require_grad(made, tracked, kind)
    arguments |= {
        "outputs": outputs,
        "is_differentiable": custom_rules.are_differentiable(recorder),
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
