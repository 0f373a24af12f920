"""Installs one extra of pyproject.toml without building the project: `install_extra.py test`."""

import sys
from pathlib import Path

from make_venv import ROOT, install

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

LINTERS = ["clang-format", "clang-tidy", "mypy", "ruff"]


def main(extra: str) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["optional-dependencies"][extra]
    install(*requirements)
    # A linter beside a borrowed PyTorch satisfies pip, but leaves no program in .venv/bin.
    programs = Path(sys.executable).parent
    if extra == "lint" and not all((programs / name).exists() for name in LINTERS):
        install("--ignore-installed", *requirements)


if __name__ == "__main__":
    main(sys.argv[1])
