"""Tells the user's functions and modules from those that need special treatment."""

import inspect
import os
import sys
import sysconfig
from pathlib import Path
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from loopfuse._errors import Line, Place

SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
CONSUME = "_lf_consume"  # the body of a loop over a generator, as a function
MODULE_CALL = nn.Module._wrapped_call_impl  # what `__call__` is, unless someone replaces it
FUNCTION_APPLY = vars(torch.autograd.Function)["apply"]
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_LIBRARY_FOLDERS = (
    str(Path(torch.__file__).parent) + os.sep,
    str(Path(__file__).parents[1]) + os.sep,
)
_LIBRARIES = {"torch", "numpy", "loopfuse", "scipy", "matplotlib", "tqdm", "typing_extensions"}


def _is_library(code: CodeType, namespace: dict[str, Any]) -> bool:
    module, file = namespace.get("__name__") or "", code.co_filename
    is_standard = file.startswith((_STANDARD_LIBRARY, "<frozen")) and "-packages" not in file
    return is_standard or module.partition(".")[0] in _LIBRARIES


def is_library_code(function: FunctionType) -> bool:
    code = function.__code__
    return _is_library(code, function.__globals__) and code.co_name != CONSUME


def is_users_function(value: Any) -> bool:
    """Under any decorators."""
    while isinstance(value, FunctionType) and is_library_code(value):
        value = vars(value).get("__wrapped__")
    return isinstance(value, FunctionType)


def is_library_class(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]  # of one of Cython's classes, it is no text
    return package in _LIBRARIES or (package != "__main__" and package in sys.stdlib_module_names)


def is_users_module(value: Any) -> bool:
    if not isinstance(value, ModuleType):
        return False
    package = value.__name__.partition(".")[0]
    return package not in _LIBRARIES and package not in sys.stdlib_module_names


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS)


def is_library_frame(frame: FrameType) -> bool:
    return _is_library(frame.f_code, frame.f_globals)


def user_place() -> Place:
    """Where the user's code has called the libraries that are now running."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library_frame(frame):
        frame = frame.f_back
    return Place(Line(frame.f_code.co_filename, frame.f_lineno), frame.f_code.co_name)


def is_scripted(callee: Any) -> bool:
    """Whether TorchScript runs it. With PYTORCH_JIT=0, a ScriptModule is an ordinary module."""
    if isinstance(callee, torch.jit.ScriptModule):
        return hasattr(callee, "_c")
    return isinstance(callee, torch.jit.ScriptFunction | torch.ScriptMethod)


def is_compiled_function(function: Any) -> bool:
    """Whether `loopfuse.compile` made it."""
    return (
        isinstance(function, FunctionType)
        and function.__code__.co_name == "compiled"
        and function.__globals__.get("__name__") == "loopfuse._driver.entry"
    )


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks) or has_outer_hooks(module)


def has_outer_hooks(module: nn.Module) -> bool:
    """Those for backward, and those for all modules."""
    return bool(
        module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def solver_place(equation: Any) -> Place:
    """Where the user has called a solver on this function or object."""
    name = getattr(equation, "__qualname__", None) or type(equation).__qualname__
    return user_place()._replace(solved=str(name).rpartition("<locals>.")[2])


def is_custom_apply(method: Any) -> bool:
    """Whether it is PyTorch's own `apply` of a custom Function, which is Python up to 2.13."""
    if not isinstance(method.__self__, torch.autograd.function.FunctionMeta):
        return False
    is_pytorchs = getattr(method, "__func__", None) is getattr(FUNCTION_APPLY, "__func__", None)
    return is_pytorchs and method.__name__ == "apply"
