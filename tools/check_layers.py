"""Checks that each folder of src includes only from the layers below it."""

import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
# The lowest first. Folders of one layer do not include each other.
LAYERS = [
    ["kernels"],
    ["ir", "products"],
    ["lower", "autodiff", "toolchain"],
    ["passes"],
    ["pipeline", "schedule", "ode"],
    ["emit", "runtime", "derive", "sde"],
    ["cpu", "cuda", "events"],
    ["api"],
    ["bindings", "libtorch"],
]
HEIGHTS = {folder: height for height, layer in enumerate(LAYERS) for folder in layer}


def folder_of(path: str) -> str:
    return re.split(r"[/.]", path)[0]


def problems_in(file: Path) -> list[str]:
    name = str(file.relative_to(SOURCE))
    own = folder_of(name)
    if own not in HEIGHTS:
        return [f"src/{name} is in no layer"]
    included = map(folder_of, re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE))
    others = {folder for folder in included if folder in HEIGHTS and folder != own}
    return [f"src/{name} includes from {f}" for f in others if HEIGHTS[f] >= HEIGHTS[own]]


if __name__ == "__main__":
    files = [file for file in SOURCE.rglob("*") if file.suffix in (".h", ".cpp")]
    sys.exit("\n".join(problem for file in files for problem in problems_in(file)) or None)
