"""A place is an entry of a dict, list or tuple, or an attribute that lives in no dict."""

import enum
import numbers
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GenericAlias,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    UnionType,
)
from typing import Any

import torch

from loopfuse._plan.symbolic import SYMBOLS


class _Missing(enum.Enum):
    MISSING = enum.auto()


MISSING = _Missing.MISSING
_BY_VALUE = (
    CodeType,
    GenericAlias,
    UnionType,
    str,
    bytes,
    numbers.Number,
    *SYMBOLS,
    torch.Size,
    torch.device,
    range,
    frozenset,
)
_BY_IDENTITY = (
    type(None), type(...), type(NotImplemented), bool, type, enum.Enum, ModuleType,
    MethodDescriptorType, torch.dtype, torch.layout, torch.memory_format,
    torch._ops.OpOverload, torch._ops.OpOverloadPacket,
)  # fmt: skip
CONTAINERS = (dict, list, tuple, deque)
_OWN_LOOKUP = (type, ModuleType, MethodType, torch.jit.ScriptModule, torch.ScriptObject)


def is_constant(value: Any) -> bool:
    """Whether the value is immutable, or compared by identity and never edited."""
    if isinstance(value, BuiltinFunctionType):
        return (
            value.__self__ is None
            or isinstance(value.__self__, ModuleType | type)
            or (type(value.__self__).__name__ == "PyCapsule")
        )
    return (
        isinstance(value, _BY_VALUE + _BY_IDENTITY)
        or type(value).__name__ in ("ufunc", "finfo", "iinfo")
        or (type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_"))
        or type(value).__module__ in ("typing", "numpy.dtypes")
    )


class Attribute(str):
    """A key that names an attribute, even of a holder that has entries too."""

    __slots__ = ()


def _is_entry(holder: Any, key: Any) -> bool:
    return isinstance(holder, CONTAINERS) and not isinstance(key, Attribute)


def hides_places(holder: Any) -> bool:
    """Whether code of its class stands between `getattr` and its attributes."""
    return type(type(holder).__getattribute__) is FunctionType and not isinstance(holder, type)


def _attribute(holder: Any, name: str) -> Any:
    """Without any `__getattr__` or `__getattribute__` of the user's."""
    if isinstance(holder, _OWN_LOOKUP):
        return getattr(holder, name)
    base = threading.local if isinstance(holder, threading.local) else object
    return base.__getattribute__(holder, name)


def get_place(holder: Any, key: Any) -> Any:
    if _is_entry(holder, key):
        if isinstance(holder, dict):
            return dict.get(holder, key, MISSING)
        base: Any = next(kind for kind in CONTAINERS if isinstance(holder, kind))
        return base.__getitem__(holder, key)
    try:
        return _attribute(holder, key)
    except (AttributeError, ValueError):  # the second is for an empty cell
        return MISSING


def quick_reader(holder: Any, key: Any) -> Callable[[Any, Any], Any]:
    """As `get_place` for holders of this type, if the place is there. If not, it may raise."""
    if _is_entry(holder, key) or isinstance(holder, threading.local):
        return get_place
    return getattr if isinstance(holder, _OWN_LOOKUP) else object.__getattribute__


def set_place(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is dict and value is not MISSING and not isinstance(key, Attribute):
        holder[key] = value
        return
    if not _is_entry(holder, key):
        object.__setattr__(holder, key, value)
        return
    base: Any = next(kind for kind in (OrderedDict, *CONTAINERS) if isinstance(holder, kind))
    if value is MISSING:
        base.__delitem__(holder, key)
    else:
        base.__setitem__(holder, key, value)
