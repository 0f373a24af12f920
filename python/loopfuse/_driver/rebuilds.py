"""Notices a loop whose kernels are built again and again, says why, and builds more sparingly."""

from collections.abc import Iterable, Mapping
from typing import Any

from loopfuse._driver.back_off import BackOff
from loopfuse._errors import Place
from loopfuse._plan.plan import Particulars
from loopfuse._reports import report_rebuilds
from loopfuse._session import current

MANY_BUILDS = 5  # each in another call of the model, and for another value
TOO_MANY_BUILDS = 12  # in a row: more than the points of most sweeps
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
        self._built: list[Particulars] = []  # the latest plans that needed a kernel, of one kind
        self._in_a_row = 0
        self._last_call = -1
        self._has_warned = False

    def are_frequent(self, particulars: Particulars) -> bool:
        """Whether this plan too is likely to need a kernel, and to be used only once."""
        is_long_run = self._has_warned and self._in_a_row >= TOO_MANY_BUILDS
        return is_long_run and particulars.kind == self._built[-1].kind

    def note_first_launch(self, particulars: Particulars, has_built: bool, place: Place) -> None:
        if not has_built:
            self._in_a_row = 0
            return
        if self._last_call == current.calls:  # layers that share a loop build in one call
            return
        self._last_call = current.calls
        alike = [other for other in self._built if other.kind == particulars.kind]
        self._in_a_row = self._in_a_row + 1 if alike else 1
        self._built = [*alike[-TOO_MANY_BUILDS:], particulars]
        if not self._has_warned and current.observer is None and (cause := self._cause()):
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


class Drift:
    """Notices a float that needs a new recording at every call, such as an annealed rate."""

    MOST_RECORDINGS = 8  # in a row, each with other floats
    STEPS_PER_RECORDING = 64  # that PyTorch runs in about the same time

    def __init__(self) -> None:
        self._latest = Particulars()
        self.recordings = BackOff(self.MOST_RECORDINGS, first_pause=8, longest_pause=32)

    def is_latest(self, particulars: Particulars) -> bool:
        return particulars is self._latest

    def note_recording(self, particulars: Particulars) -> None:
        if particulars.floats == self._latest.floats:
            self.recordings.note_success()
        else:
            self.recordings.note_failure()
        self._latest = particulars

    def outweighs(self, steps: int) -> bool:
        """Whether the recordings cost more than fusing so many steps gains."""
        return self.recordings.is_out_of_patience and steps < self.STEPS_PER_RECORDING
