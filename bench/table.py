"""Markdown tables that appear row by row, as they are measured."""

from collections.abc import Mapping

ABSENT = "-"
FLOOR = "floor".ljust(21)  # a heading as wide as the verdicts below it
TIMES = "\N{MULTIPLICATION SIGN}"


class Table:
    def __init__(self, *headings: str) -> None:
        self.widths = [max(len(heading), 9) for heading in headings]
        self.widths[0] = max(self.widths[0], 14)
        self.add(*headings)
        self.add(*("-" * width for width in self.widths))

    def add(self, *cells: object) -> None:
        padded = (str(cell).ljust(width) for cell, width in zip(cells, self.widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 0.1 else f"{seconds * 1e3:.0f}"


def ratio(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1}f}{TIMES}"


def speed_up(times: Mapping[str, float], peer: str) -> str:
    return ratio(times[peer] / times["fused"]) if peer in times else ABSENT


def verdict(times: Mapping[str, float], peer: str, floor: float) -> str:
    if peer not in times:
        return ABSENT
    outcome = "met" if times[peer] >= floor * times["fused"] else "MISSED"
    return f"{floor:.3g}{TIMES} {peer}: {outcome}"
