"""Draws the README's chart."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from table import TIMES

Times = Mapping[str, Mapping[str, float]]  # seconds by workload, then by contestant

BARS = {
    "fused": ("loopfuse", "#d1495b"),
    "builtin": ("built-in layer", "#30638e"),
    "jax": ("jax.lax.scan", "#a9b4bd"),
}
BAR_HEIGHT = 0.27


def draw_panel(axes: Axes, results: Times) -> None:
    for place, (contestant, (label, colour)) in enumerate(BARS.items()):
        gains = {
            row + (place - 1) * BAR_HEIGHT: times["eager"] / times[contestant]
            for row, times in enumerate(results.values())
            if contestant in times
        }
        # Bars start at eager's speed, since a logarithmic axis has no zero.
        lengths = [gain - 1 for gain in gains.values()]
        axes.barh(list(gains), lengths, BAR_HEIGHT, left=1, label=label, color=colour)
        for height, gain in gains.items():
            text = f" {gain:.2g}{TIMES}" if gain < 10 else f" {gain:.0f}{TIMES}"
            axes.text(max(gain, 1), height, text, va="center", fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.margins(x=0.12, y=0.02)
    axes.xaxis.set_major_formatter("{x:g}" + TIMES)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("speed-up over the plain PyTorch loop")
    axes.spines[["top", "right"]].set_visible(False)


def draw(results: Mapping[str, Times], caption: str, path: Path) -> None:
    figure = Figure(figsize=(10, 10), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for axes, (mode, times) in zip(panels, results.items(), strict=True):
        draw_panel(axes, times)
        axes.set_title(mode.capitalize())
    panels[0].invert_yaxis()
    panels[-1].legend(loc="upper right", frameon=False)
    figure.supxlabel(caption, fontsize=8, color="dimgray")
    path.parent.mkdir(exist_ok=True)
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "loopfuse"}):
        figure.savefig(path, metadata={"Date": None})
