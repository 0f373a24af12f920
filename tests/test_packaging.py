"""The wheel works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import outside

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).resolve().parents[1]

USER_SCRIPT = """
import sys
import torch
import loopfuse
import loopfuse._core

def run(xs, weight):
    h = torch.zeros_like(xs[0])
    for x in xs:
        h = torch.tanh(x + h @ weight)
    return h

for module in (loopfuse, loopfuse._core):
    assert module.__file__.startswith(sys.argv[1]), module.__file__
xs = torch.randn(40, 3, 8, dtype=torch.float64)
weight = (torch.randn(8, 8, dtype=torch.float64) / 8).requires_grad_()
fused, eager = loopfuse.compile(run, strict=True)(xs, weight), run(xs, weight)
torch.testing.assert_close(fused, eager)
torch.testing.assert_close(*(torch.autograd.grad(h.sum(), weight) for h in (fused, eager)))
assert loopfuse.stats().compiles > 0
"""


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments], check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a copy that is then deleted, so that nothing can depend on the sources."""
    folder = tmp_path_factory.mktemp("wheel")
    copy = folder / "source copy"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".git", ".venv", "build"))
    pip("wheel", "--no-deps", "--wheel-dir", folder, copy)
    shutil.rmtree(copy)
    (built,) = folder.glob("loopfuse-*.whl")
    return built


def test_torch_is_the_only_requirement(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        lines = archive.read(name).decode().splitlines()
    required = [line for line in lines if line.startswith("Requires-Dist") and "extra" not in line]
    assert required == ["Requires-Dist: torch>=2.10"]


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed") / "site packages"
    pip("install", "--no-deps", "--target", folder, wheel)
    return folder


def test_an_installed_wheel_builds_the_libtorch_example(site, tmp_path):
    # As in a real environment, where CMake then finds PyTorch unaided.
    (site / "torch").symlink_to(Path(outside.TORCH_PREFIX).parents[1])
    package = outside.cmake_dir(os.environ | {"PYTHONPATH": str(site)})
    assert Path(package).is_relative_to(site.resolve())
    outside.build(outside.EXAMPLE, tmp_path, loopfuse_DIR=package)
    outside.check_example_learns(tmp_path / "conv_gru")


def test_an_installed_wheel_fuses_a_loop(site, tmp_path):
    (tmp_path / "user.py").write_text(USER_SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(site), "LOOPFUSE_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "user.py", site], cwd=tmp_path, env=environment, check=True)
