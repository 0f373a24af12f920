"""The manual's Python samples run, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import loopfuse

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# One needs a GPU. The other builds an extension, which tests/libtorch does.
NOT_RUN = {"cuda.md", "cpp.md"}


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("error::loopfuse.FallbackWarning")
@pytest.mark.parametrize(
    "page", [p for p in PAGES if samples(p) and p.name not in NOT_RUN], ids=lambda p: p.name
)
def test_samples_run(page, tmp_path):
    script = tmp_path / "sample.py"
    script.write_text("\n".join(samples(page)))
    # The README opens with one line that stands for the reader's own program.
    given = {"loopfuse": loopfuse, "model": torch.nn.Identity()} if page.parent == ROOT else {}
    runpy.run_path(str(script), given)


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_architecture_names_every_folder():
    text = (ROOT / "docs" / "architecture.md").read_text()
    folders = [*(ROOT / "src").iterdir(), *(ROOT / "python" / "loopfuse").iterdir()]
    names = {folder.name for folder in folders if folder.is_dir()} - {"__pycache__", "cpp"}
    assert {name for name in names if f"`{name}`" not in text} == set()


def test_the_worked_example_shows_what_is_dumped_and_generated(tmp_path):
    page = ROOT / "docs" / "architecture.md"
    script = tmp_path / "sample.py"
    script.write_text(samples(page)[0])
    variables = os.environ | {"LOOPFUSE_DUMP": "1"}
    ran = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True)
    shown = [line.strip() for line in (ran.stdout + ran.stderr).splitlines()]
    listings = re.findall(r"   ```(?:text|cpp)\n(.*?)\n   ```", page.read_text(), re.DOTALL)
    assert len(listings) == 3
    assert [line for line in "\n".join(listings).splitlines() if line.strip() not in shown] == []
    assert {"== after lowering", "== after split_rows", "== after simplify"} <= set(shown)
