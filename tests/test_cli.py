"""`python -m loopfuse`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "kernel cache"


@pytest.fixture
def run(cache):
    def run_command(*arguments, **variables):
        environment = os.environ | {"LOOPFUSE_CACHE": str(cache)} | variables
        command = [sys.executable, "-m", "loopfuse", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_command


def test_doctor_fills_the_cache_and_clear_removes_only_its_entries(run, cache):
    doctor = run("doctor")
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert doctor.stdout.count("ok  ") == 5
    entries = list(cache.iterdir())
    assert entries

    others = {cache / "notes.txt", cache / "mine.so", cache / ("z" * 64 + ".so")}
    for path in others:
        path.write_text("not loopfuse's")
    shown = run("cache").stdout
    assert str(cache) in shown
    assert f"entries: {len(entries)}\n" in shown
    assert run("cache", "clear").returncode == 0
    assert set(cache.iterdir()) == others


def test_doctor_names_each_remedy(run, cache):
    cache.mkdir()
    cache.chmod(0o777)
    doctor = run("doctor", CXX="no-such-compiler")
    assert doctor.returncode == 1
    assert "compiler, cache, fusion" in doctor.stderr
    assert "set CXX" in doctor.stdout
    assert "chmod 700" in doctor.stdout


def test_doctor_notices_that_fusion_is_turned_off(run):
    doctor = run("doctor", LOOPFUSE_DISABLE="1")
    assert doctor.returncode == 1
    assert "Unset LOOPFUSE_DISABLE" in doctor.stdout


def test_a_cache_that_is_a_file_is_an_error(run, cache):
    cache.write_text("")
    result = run("cache", "clear")
    assert result.returncode == 1
    assert "is not a folder" in result.stderr


def test_cmake_dir(run):
    assert (Path(run("cmake-dir").stdout.strip()) / "loopfuseConfig.cmake").is_file()
