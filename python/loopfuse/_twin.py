"""A compiled module is the original's twin: one `__dict__`, and a subclass that fuses.

The subclass copies nothing from its base, and changes whenever the original's class does, as it
does under a parametrization.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

_set_class = vars(object)["__class__"].__set__


def _is_asked_by_export() -> bool:
    """If a model shares a submodule, an export derives a proxy from each module's class."""
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():
        return False
    return bool(sys._getframe(2).f_globals["__name__"] == "torch.fx.experimental.proxy_tensor")


class Twin:
    """Comes before the original's class among the bases."""

    __slots__ = ()
    _loopfuse_origin: Any = None  # the original, unless this one was unpickled or copied
    _loopfuse_base: type
    _loopfuse_subclass: Callable[..., type]  # gives the twin's class for another base

    def __init_subclass__(cls) -> None:
        """The original's may keep a register of its subclasses."""

    @property
    def __class__(self) -> type:
        """PyTorch edits what this gives, or derives from it."""
        if _is_asked_by_export():
            return type(self)._loopfuse_subclass(self._loopfuse_base, is_linked=False)
        return self._loopfuse_base

    @__class__.setter
    def __class__(self, base: type) -> None:
        if issubclass(base, Twin):
            _set_class(self, base)
            return
        if self._loopfuse_origin is not None:
            self._loopfuse_origin.__class__ = base
        _set_class(self, type(self)._loopfuse_subclass(base))

    def __getattr__(self, name: str) -> Any:
        if name == "_loopfuse_origin":
            return None
        try:
            return super().__getattr__(name)  # type: ignore[misc]
        except AttributeError:
            if not _follow_origin(self):
                raise
        return getattr(self, name)


class LinkedTwin(Twin):
    __slots__ = ("_loopfuse_origin",)


def _follow_origin(twin: Twin) -> bool:
    """Whether the original's class had changed."""
    origin = twin._loopfuse_origin
    if origin is None or type(origin) is twin._loopfuse_base:
        return False
    twin.__class__ = type(origin)
    return True


def inherited_method(kind: type, name: str) -> Callable[..., Any]:
    """Calls what the bases of `kind` have under that name at the time."""

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, Twin) and _follow_origin(self):
            return getattr(self, name)(*args, **kwargs)
        if not issubclass(type(self), kind):  # a lazy module changes its class inside a call
            return getattr(kind.__bases__[-1], name)(self, *args, **kwargs)
        return getattr(super(kind, self), name)(*args, **kwargs)

    return inherited
