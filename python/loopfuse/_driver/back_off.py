"""The one rule for trying something that keeps failing ever more rarely."""

from dataclasses import dataclass


@dataclass(slots=True)
class BackOff:
    """Pauses are counted in calls of `skips`, and each is twice as long as the last."""

    patience: int = 2  # failures in a row before the first pause
    first_pause: int = 1
    longest_pause: int = 1024
    _failures: int = 0
    _pause: int = 0
    _left: int = 0  # of the pause

    @property
    def is_out_of_patience(self) -> bool:
        return self._failures >= self.patience

    def note_failure(self) -> None:
        self._failures += 1
        if self.is_out_of_patience:
            self._pause = min(2 * self._pause or self.first_pause, self.longest_pause)
            self._left = self._pause

    def note_success(self) -> None:
        self._failures = self._pause = self._left = 0

    def skips(self) -> bool:
        """Whether to leave out this try."""
        self._left -= 1
        return self._left >= 0
