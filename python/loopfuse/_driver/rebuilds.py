"""Notices a loop whose kernels are built again and again, says why, and builds more sparingly."""

from collections.abc import Iterable, Mapping
from typing import Any

from loopfuse._errors import Place
from loopfuse._plan.plan import Particulars
from loopfuse._reports import report_rebuilds
from loopfuse._session import current

MANY_BUILDS = 5  # each in another call of the model, and for another value
CALLS_PER_BUILD = 100_000  # PyTorch makes about so many, with gradients, while kernels are built


def _most_changing(tables: Iterable[Mapping[str, Any]]) -> tuple[str, list[Any]]:
    """The name that has the most values, and those values."""
    values: dict[str, dict[Any, None]] = {"": {}}
    for table in tables:
        for name, value in table.items():
            values.setdefault(name, {})[value] = None
    name = max(values, key=lambda name: len(values[name]))
    return name, list(values[name])


class Rebuilds:
    """For one loop."""

    def __init__(self) -> None:
        self.is_frequent = False
        self._built: list[Particulars] = []  # of the latest plans that needed a kernel
        self._last_call = -1
        self._has_warned = False

    def note_first_launch(self, particulars: Particulars, has_built: bool, place: Place) -> None:
        if not has_built:
            self.is_frequent = False
            return
        # Layers that share a loop build in one call, and a new model has other weights.
        if self._last_call == current.calls:
            return
        self._last_call = current.calls
        alike = [other for other in self._built if other.weights == particulars.weights]
        self._built = [*alike[-2 * MANY_BUILDS :], particulars]
        if (cause := self._cause()) is None:
            return
        self.is_frequent = True
        if not self._has_warned and current.observer is None:
            self._has_warned = True
            report_rebuilds(place, *cause)

    def _cause(self) -> tuple[str, str] | None:
        """What changes, and what to do about it."""
        name, numbers = _most_changing(plan.numbers for plan in self._built)
        if len(numbers) >= MANY_BUILDS:
            listed = ", ".join(map(str, numbers))
            return f"{name} changes ({listed})", "keep it fixed, or draw it from a few values"
        name, shapes = _most_changing(plan.shapes for plan in self._built)
        if len(shapes) >= MANY_BUILDS:
            listed = ", ".join(str(list(shape)) for shape in shapes)
            return f"the shape of {name} changes ({listed})", "pad it to one of a few sizes"
        return None
