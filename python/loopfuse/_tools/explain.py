"""`loopfuse.explain`."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

from loopfuse import _core
from loopfuse._errors import Line, Place, Refusal
from loopfuse._reports import backward_refusal, describe, visible_place
from loopfuse._session import Observer, StepDescription, observed_by
from loopfuse._tools.trial import compiled, untouched


@dataclass(repr=False)
class LoopReport:
    file: str
    line: int
    function: str
    fused: bool = False
    reason: str | None = None  #: why it was not fused, and what to change
    source: str | None = None  #: the forward kernel, as a whole translation unit
    backward_source: str | None = None
    steps: int = 0  #: that were fused
    rows: int = 0  #: that threads can take independently
    carried: list[str] = field(default_factory=list)
    hoisted: list[str] = field(default_factory=list)
    saved: list[str] = field(default_factory=list)
    host_calls: list[str] = field(default_factory=list)  #: that the kernel has PyTorch run

    def __repr__(self) -> str:
        title = f"{self.file}:{self.line}: the loop in {self.function}"
        if not self.fused:
            return f"{title} runs in PyTorch.\n" + textwrap.indent(self.reason or "", "  ")
        lines = [f"{title} is fused: {self.steps} steps, {self.rows} independent rows."]
        for label, entries in (
            ("carried", self.carried),
            ("hoisted", self.hoisted),
            ("saved", self.saved),
        ):
            lines.append(f"  {label}: " + ("\n    ".join(entries) or "nothing"))
        if self.host_calls:
            lines.append("  host calls: " + "\n    ".join(self.host_calls))
        return "\n".join(lines)


@dataclass(repr=False)
class Explanation:
    loops: list[LoopReport]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.loops)) or "The model ran no time loop."


class Collector(Observer):
    def __init__(self, target: str = "cpu") -> None:
        self.target = target
        self.loops: dict[Line, LoopReport] = {}

    def _report(self, place: Place) -> LoopReport:
        return self.loops.setdefault(place.line, LoopReport(*place.line, place.function))

    def fell_back(self, place: Place, refusal: Refusal) -> None:
        report = self._report(place)
        report.fused, report.reason = False, describe(place, refusal).partition("\n")[2]

    def launched(self, step: StepDescription, variant: _core.Variant, steps: int) -> None:
        place, summary, as_cuda = (
            visible_place(step.place),
            variant.summary(),
            self.target == "cuda",
        )
        report = self._report(place)
        report.fused, report.rows = report.reason is None, summary.rows
        report.steps += steps
        report.carried, report.saved = step.carried, summary.saved
        report.hoisted = summary.hoisted + step.moved
        report.host_calls = step.hosted
        report.source, report.backward_source = variant.source(False, as_cuda), None
        if variant.needed:
            report.backward_source = variant.source(True, as_cuda)
            try:
                variant.prepare_backward(variant.differentiable, [], steps, None)
            except _core.BuildError as error:
                self.fell_back(place, backward_refusal(error))


def explain(model: Any, /, *args: Any, target: str = "cpu", **kwargs: Any) -> Explanation:
    """Run `model(*args, **kwargs)` once, and report what became of each time loop.

    The model may be plain or compiled, and is left as it was. Print the result, or read
    `.loops[i].fused`, `.file`, `.line`, `.reason` and `.source`. The source is CUDA if the model
    is on a GPU, or with `target="cuda"`, which needs no GPU.

    Raises:
        ValueError: There is no back end for `target`.
    """
    if target not in ("cpu", "cuda"):
        raise ValueError(f'loopfuse has no back end for {target!r}; it has "cpu" and "cuda"')
    collector = Collector(target)
    with untouched(model, args, kwargs), observed_by(collector):
        compiled(model)(*args, **kwargs)
    return Explanation(list(collector.loops.values()))
