"""What the command line selects."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MODES = ("training", "inference")
PEERS = ("eager", "builtin", "jax", "peak")


@dataclass(frozen=True)
class Options:
    rows: Sequence[str]
    against: Sequence[str]
    modes: Sequence[str]
    rounds: int
    threads: int

    def select(self, names: Iterable[str]) -> list[str]:
        """Those of a section's workloads that were asked for."""
        return [name for name in names if not self.rows or name in self.rows]

    @property
    def is_complete(self) -> bool:
        return not self.rows and {*self.against, *self.modes} == {*PEERS, *MODES}
