"""Standard stiff problems. Each takes a way to stack numbers, so that SciPy can call it too."""

from collections.abc import Callable
from typing import Any, NamedTuple

Stack = Callable[[list[Any]], Any]


class Stiff(NamedTuple):
    slopes: Callable[[Stack, Any], Any]
    start: list[float]
    end: float
    floor: float  # below which a variable counts as zero


def robertson(stack: Stack, y: Any) -> Any:
    forward, back, decay = 0.04 * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return stack([back - forward, forward - back - decay, decay])


def hires(stack: Stack, y: Any) -> Any:
    binding = 280 * y[5] * y[7]
    return stack(
        [
            -1.71 * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
            1.71 * y[0] - 8.75 * y[1],
            -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
            8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
            -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
            -binding + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
            binding - 1.81 * y[6],
            1.81 * y[6] - binding,
        ]
    )


def van_der_pol(stack: Stack, y: Any) -> Any:
    return stack([y[1], 1000 * (1 - y[0] ** 2) * y[1] - y[0]])


STIFF = {
    "robertson": Stiff(robertson, [1.0, 0.0, 0.0], 1e5, 1e-6),
    "hires": Stiff(hires, [1.0, 0, 0, 0, 0, 0, 0, 0.0057], 321.8122, 1e-4),
    "van_der_pol": Stiff(van_der_pol, [2.0, 0.0], 3000.0, 1e-3),
}
