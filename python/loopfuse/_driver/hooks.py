"""What rewritten code calls, besides `resolve`."""

from collections.abc import Callable
from typing import Any

from loopfuse._driver.loops import unfused_items
from loopfuse._errors import Refusal
from loopfuse._plan.lazy_calls import lazy_version
from loopfuse._plan.site import Site
from loopfuse._plan.streams import Stream

_IN_COMPREHENSION = Refusal(
    "it is a generator expression, or a comprehension with a condition or inside another",
    "write it as a `for` statement that appends to a list",
    only_warns=True,
)


def comprehension_items(site: Site, iterable: Any) -> Any:
    return unfused_items(site, iterable, _IN_COMPREHENSION)


def without_our_names(variables: dict[str, Any] | list[str]) -> Any:
    """What `locals()` or `dir()` would have given before the rewrite."""
    kept = [name for name in variables if not name.startswith("_lf_")]
    return {name: variables[name] for name in kept} if isinstance(variables, dict) else kept


def lazily(resolve: Callable[[Any], Any], callee: Any) -> Any:
    """`resolve` for a loop's header, where `zip`, `unbind` and the like give a Stream."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if (stream := lazy_version(callee, args, kwargs)) is not None:
            return stream
        real = [arg.realise() if isinstance(arg, Stream) else arg for arg in args]
        return resolve(callee)(*real, **kwargs)

    return callee if callee is range or callee is super else call
