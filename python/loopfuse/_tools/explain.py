"""`loopfuse.explain`."""

import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from loopfuse import _core
from loopfuse._errors import Line, Place, Refusal
from loopfuse._launch.gpu import H100
from loopfuse._launch.kernel import BaseKernel, Variant
from loopfuse._launch.plan import Plan
from loopfuse._launch.reach import Reach
from loopfuse._launch.reports import backward_refusal, describe, visible_place
from loopfuse._session import observed_by
from loopfuse._site import Site
from loopfuse._tools.observer import Observer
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
        return "\n".join(lines)


@dataclass(repr=False)
class Explanation:
    loops: list[LoopReport]

    def __repr__(self) -> str:
        return "\n\n".join(map(repr, self.loops)) or "The model ran no time loop."


def _sources(variant: Variant, target: str) -> tuple[str, str | None]:
    """Of the forward kernel, and of the backward one if there is any."""
    program, given = variant.program, variant.differentiable
    if target == "cpu" and variant.gpu is None:
        return program.source(), program.backward_source(given) if variant.needed else None
    limits = H100 if variant.gpu is None else variant.gpu.core.limits
    backward = _core.cuda_backward_source(program, given, limits) if variant.needed else None
    return _core.cuda_source(program, limits), backward


class Collector(Observer):
    def __init__(self, target: str = "cpu") -> None:
        self.target = target
        self.loops: dict[Line, LoopReport] = {}

    def _report(self, place: Place) -> LoopReport:
        return self.loops.setdefault(place.line, LoopReport(*place.line, place.function))

    def fell_back(self, place: Place, refusal: Refusal) -> None:
        report = self._report(place)
        report.fused, report.reason = False, describe(place, refusal).partition("\n")[2]

    def watching(
        self, site: Site, plan: Plan, kernel: BaseKernel
    ) -> Callable[..., Sequence[Tensor]]:
        def run(
            variant: Variant, tensors: Sequence[Tensor], steps: int, reach: Reach | None = None
        ) -> Sequence[Tensor]:
            results = kernel.run(variant, tensors, steps, reach)
            report, summary = self._report(visible_place(site.place)), variant.summary
            report.fused, report.rows = report.reason is None, summary.rows
            report.steps += steps
            report.source, report.backward_source = _sources(variant, self.target)
            moved = [] if plan.step is None else [*plan.step.before, *plan.step.after]
            report.carried, report.saved = plan.carried_names(), summary.saved
            report.hoisted = summary.hoisted + [
                f"{c.name} at line {c.line.number}, in PyTorch" for c in moved
            ]
            if variant.needed:
                try:
                    variant.runner.build_backward(variant.differentiable, [])
                except _core.BuildError as error:
                    self.fell_back(visible_place(site.place), backward_refusal(error))
            return results

        return run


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
