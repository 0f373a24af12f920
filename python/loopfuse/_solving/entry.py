"""The way into a solver: kernels if they can, and otherwise the library that it stands in for."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from loopfuse import _core
from loopfuse._driver.entry import is_disabled, run_compiled
from loopfuse._driver.unseen import untraced
from loopfuse._errors import CaptureError, Place, RecordingRaised, Refusal
from loopfuse._reports import ANOMALY_MODE, build_refusal, describe, report
from loopfuse._session import Options, current


def library_named(name: str, why: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f"{why}\nThat needs {name}: pip install {name}") from None


@dataclass
class Solve:
    caller: Place
    fused: Callable[[], Any]  # raises Refusal or BuildError, before it has had any effect
    library: str
    unfused: Callable[[Any], Any]  # takes that library
    missing_feature: Callable[[], str] = str  # what the solve uses that the library lacks

    def run(self, options: Any) -> Any:
        # Inside a compiled model, its options apply.
        strict = bool(options.get("strict", current.options.strict))
        return run_compiled(Options(strict, current.options.memory), untraced, self._run)

    def _run(self) -> Any:
        observer = current.observer
        if observer is not None:
            observer.entered(self.caller, self)  # a profile times it for as long as this lives
        if is_disabled() or (observer is not None and observer.forbids_fusion):
            return self._fall_back(None)
        current.time_loops += 1
        if torch.is_anomaly_enabled() and self._can_fall_back():
            return self._fall_back(ANOMALY_MODE)
        try:
            return self.fused()
        except Refusal as error:
            refusal = error.copy()
        except _core.BuildError as error:
            refusal = build_refusal(error)
        return self._fall_back(refusal)

    def _can_fall_back(self) -> bool:
        return importlib.util.find_spec(self.library) is not None and not self.missing_feature()

    def _fall_back(self, refusal: Refusal | None) -> Any:
        """Without a refusal, the user has turned fusion off and needs no warning."""
        why = describe(self.caller, refusal) if refusal else "fusion is turned off."
        if feature := self.missing_feature():
            raise CaptureError(
                f"{why}\n{self.library} cannot take over, since it has no {feature}."
            )
        if isinstance(refusal, RecordingRaised):
            solution = self.unfused(library_named(self.library, why))  # raises, if it is at fault
            report(self.caller, refusal.as_bug())
            return solution
        if refusal is not None:
            if not current.options.strict:
                library_named(self.library, why)  # before a warning that promises results
            report(self.caller, refusal)
        return self.unfused(library_named(self.library, why))
