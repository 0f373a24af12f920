"""The extra `compiler` installs Zig's toolchain, which builds kernels if no other is there."""

import importlib.util
from pathlib import Path

from loopfuse import _core


def offer_zig() -> None:
    spec = importlib.util.find_spec("ziglang")
    if spec is not None and spec.origin is not None:
        _core.offer_zig(Path(spec.origin).with_name("zig"))
