"""`python -m loopfuse`."""

import subprocess
import sys
from pathlib import Path

import pytest

from loopfuse import __main__ as command_line


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path / "kernel cache"))
    return tmp_path / "kernel cache"


@pytest.fixture
def run(cache, monkeypatch, capsys):
    """Runs a command in this process, and returns what it printed."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["loopfuse", *arguments])
        command_line.main()
        return capsys.readouterr().out

    return run_command


def test_doctor_fills_the_cache_and_clear_removes_only_its_entries(run, cache):
    command = [sys.executable, "-m", "loopfuse", "doctor"]
    doctor = subprocess.run(command, capture_output=True, text=True)
    assert doctor.returncode == 0, doctor.stdout + doctor.stderr
    assert doctor.stdout.count("ok  ") == 5
    built = list(cache.iterdir())
    assert built

    entries = {cache / ("a" * 64 + ".cubin"), cache / ("b" * 64 + ".so.Xy12Zz")}
    others = {cache / "notes.txt", cache / "mine.so", cache / ("z" * 64 + ".so")}
    for path in entries | others:
        path.write_text("content")
    shown = run("cache")
    assert str(cache) in shown
    assert f"entries: {len(built) + len(entries)}\n" in shown
    run("cache", "clear")
    assert set(cache.iterdir()) == others


def test_doctor_names_each_remedy(run, cache, monkeypatch, capsys):
    cache.mkdir()
    cache.chmod(0o777)
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setenv("LOOPFUSE_DISABLE", "1")
    with pytest.raises(SystemExit, match="compiler, cache, fusion"):
        run("doctor")
    printed = capsys.readouterr().out
    assert "set CXX" in printed
    assert "chmod 700" in printed
    assert "Unset LOOPFUSE_DISABLE" in printed


def test_doctor_does_not_wait_for_a_hanging_compiler(tmp_path, monkeypatch):
    compiler = tmp_path / "cxx"
    compiler.write_text("#!/bin/sh\nexec sleep 600\n")
    compiler.chmod(0o700)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setattr(command_line, "COMPILER_SECONDS", 0.1)
    with pytest.raises(command_line.Problem, match="does not answer"):
        command_line.check_compiler()


def test_a_cache_that_is_a_file_is_an_error(run, cache):
    cache.write_text("")
    with pytest.raises(SystemExit, match="is not a folder"):
        run("cache", "clear")


def test_cmake_dir(run):
    assert (Path(run("cmake-dir").strip()) / "loopfuseConfig.cmake").is_file()
