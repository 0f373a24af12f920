"""Creates or completes .venv: the build tools, PyTorch, and this checkout on the import path."""

import shutil
import subprocess
import sys
import urllib.request
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"

BUILD_TOOLS = ["cmake>=3.22", "ninja", "nanobind>=2.4", "tomli; python_version < '3.11'"]
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
TORCH = "torch>=2.10"
TESTED_TORCH = "torch==2.13.0"

FIND_TORCH = """
import pathlib, torch
if torch.__version__ >= (2, 10):
    print(pathlib.Path(torch.__file__).parents[1])
"""
FIND_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"


def ask(*command: str | Path) -> str:
    """What the command prints, or nothing if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.strip() if result.returncode == 0 else ""


def install(*arguments: str) -> None:
    pip = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, *arguments], check=True)


def has_gpu() -> bool:
    return shutil.which("nvidia-smi") is not None and "GPU" in ask("nvidia-smi", "-L")


def cpu_index_answers() -> bool:
    try:
        urllib.request.urlopen(f"{CPU_INDEX}/torch/", timeout=5).close()
    except OSError:
        return False
    return True


def install_torch() -> None:
    print("Installing PyTorch", flush=True)
    if has_gpu():
        install(TORCH)
    elif cpu_index_answers():
        install("--index-url", CPU_INDEX, TORCH)
    else:
        install(TESTED_TORCH)


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("loopfuse needs Python 3.10 or later. Name one with `make PYTHON=python3.12`.")
    if not (VENV / "bin" / "pip").exists():
        venv.create(VENV, symlinks=True, with_pip=True)
    print("Installing the build tools into .venv", flush=True)
    install(*BUILD_TOOLS)

    site = Path(ask(PYTHON, "-c", FIND_SITE))
    (site / "loopfuse.pth").write_text(f"{ROOT / 'python'}\n")
    if ask(PYTHON, "-c", FIND_TORCH):
        return
    if folder := ask(sys.executable, "-c", FIND_TORCH):
        # --system-site-packages would miss a PyTorch that is itself in a virtual environment.
        print(f"Using the PyTorch in {folder}")
        (site / "outer_torch.pth").write_text(f"{folder}\n")
    else:
        install_torch()


if __name__ == "__main__":
    main()
