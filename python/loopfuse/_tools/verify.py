"""`loopfuse.verify`."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from loopfuse._run.tf32 import without_tf32
from loopfuse._session import observed_by
from loopfuse._tools.explain import Collector, LoopReport
from loopfuse._tools.trial import (
    backward_of,
    compiled,
    named_tensors,
    rows_of,
    trainable,
    untouched,
)


@dataclass
class Difference:
    absolute: float  #: the largest over all elements
    relative: float  #: that, over the largest magnitude in eager's tensor
    ok: bool  #: whether rounding in the tensor's dtype can explain it


def _worse(a: Difference, b: Difference) -> Difference:
    return Difference(max(a.absolute, b.absolute), max(a.relative, b.relative), a.ok and b.ok)


@dataclass(repr=False)
class Verification:
    outputs: dict[str, Difference]
    gradients: dict[str, Difference]
    loops: list[LoopReport]
    _rows: dict[str, str] = field(default_factory=dict, compare=False)  # that names are printed in

    @property
    def ok(self) -> bool:
        return all(d.ok for d in (*self.outputs.values(), *self.gradients.values()))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        rows: dict[str, Difference] = {}
        for title, differences in (("", self.outputs), ("gradient of ", self.gradients)):
            for name, difference in differences.items():
                row = title + self._rows.get(name, name)
                rows[row] = _worse(rows.get(row, difference), difference)
        width = max(map(len, rows), default=0)
        lines = [f"{'':{width}}  absolute  relative"]
        lines += [
            f"{name:{width}}  {d.absolute:8.1e}  {d.relative:8.1e}{'' if d.ok else '  differs'}"
            for name, d in rows.items()
        ]
        fused = sum(loop.fused for loop in self.loops)
        verdict = "match eager" if self.ok else "DIFFER from eager"
        return "\n".join(
            [*lines, f"The results {verdict}; {fused} of {len(self.loops)} loops fused."]
        )


def _difference(actual: Tensor | None, expected: Tensor) -> Difference:
    if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Difference(math.inf, math.inf, ok=False)
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    tolerance = math.sqrt(torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0.0
    actual, expected = actual.double().flatten(), expected.double().flatten()
    agree = (actual == expected) | (actual.isnan() & expected.isnan())
    if agree.all():
        return Difference(0.0, 0.0, ok=True)
    absolute = (actual - expected)[~agree].abs().nan_to_num(math.inf, math.inf).max()
    relative = float(absolute / expected.nan_to_num(0, 0, 0).abs().max())
    return Difference(float(absolute), relative, relative <= tolerance)


def verify(model: Any, /, *args: Any, **kwargs: Any) -> Verification:
    """Run `model(*args, **kwargs)` eager and fused, and compare every output and gradient.

    Both runs start from the same state, draw the same random numbers and use no TF32. The model
    may be plain or compiled, and is left as it was. Print the result, or read `.ok`, `.outputs`
    and `.gradients`. A chaotic model amplifies rounding, so verify it in float64 or on few steps.
    """
    runs = []
    leaves = None
    for wants_eager in (True, False):
        collector = Collector()
        collector.wants_eager = wants_eager
        with untouched(model, args, kwargs), observed_by(collector), without_tf32():
            result = compiled(model)(*args, **kwargs)
            outputs, rows = named_tensors("output", result), rows_of("output", result)
            leaves = leaves or trainable(model, args, kwargs, list(outputs.values()))
            found = backward_of(list(outputs.values()), leaves)()
            runs.append(({name: t.detach().clone() for name, t in outputs.items()}, found))
    compared = (
        {name: _difference(fused.get(name), tensor) for name, tensor in eager.items()}
        for eager, fused in zip(*runs, strict=True)
    )
    rows |= rows_of("args", args) | rows_of("kwargs", kwargs)
    return Verification(next(compared), next(compared), list(collector.loops.values()), rows)
