"""The random generators of Python and NumPy, whose draws can be taken back."""

import contextlib
import random
from collections.abc import Iterable
from typing import Any


def is_generator(value: Any) -> bool:
    kind = type(value)
    is_numpys = str(kind.__module__).startswith("numpy.random")
    return kind is random.Random or (is_numpys and kind.__name__ in ("RandomState", "Generator"))


def saved_states(generators: Iterable[Any]) -> contextlib.ExitStack:
    """Closing it puts the generators back where they are now."""
    stack = contextlib.ExitStack()
    for generator in generators:
        if isinstance(generator, random.Random):
            stack.callback(generator.setstate, generator.getstate())
        elif hasattr(generator, "get_state"):
            stack.callback(generator.set_state, generator.get_state(legacy=False))
        else:
            bits = generator.bit_generator
            stack.callback(setattr, bits, "state", bits.state)
    return stack
