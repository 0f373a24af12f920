"""The kernel cache and the compiler, under faults. Each case must give the right result."""

import json
import os
import subprocess
import sys
import time

import pytest

PROGRAM = """
import json, warnings, torch, loopfuse

def step(h, x):
    return h * 0.5 + x, h

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    last, _ = loopfuse.scan(step, torch.zeros(3, 4), torch.ones(60, 3, 4))
assert torch.allclose(last, torch.tensor(2.0))
print(json.dumps(vars(loopfuse.stats()) | {"warnings": [str(w.message) for w in caught]}))
"""


def start(**variables):
    environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def finish(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def compiles(**variables):
    """How many kernels a new process builds to fuse the loop."""
    result = finish(start(**variables))
    assert (result["fused_steps"], result["warnings"]) == (60, [])
    return result["compiles"]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path


def test_racing_processes_then_a_hit_in_an_awkward_path(tmp_path):
    cache = tmp_path / 'it\'s a "folder" $(here)'
    racers = [start(LOOPFUSE_CACHE=cache) for _ in range(3)]
    assert [finish(racer)["fused_steps"] for racer in racers] == [60] * 3
    assert len(list(cache.iterdir())) == 1
    assert cache.stat().st_mode & 0o077 == 0
    assert compiles(LOOPFUSE_CACHE=cache) == 0


def test_entries_that_are_damaged_or_open_to_others_are_rebuilt(tmp_path):
    cache = tmp_path / "cache"
    assert compiles(LOOPFUSE_CACHE=cache) == 1
    (entry,) = cache.iterdir()
    entry.write_bytes(entry.read_bytes()[:5000])
    assert compiles(LOOPFUSE_CACHE=cache) == 1
    entry.chmod(0o666)
    assert compiles(LOOPFUSE_CACHE=cache) == 1
    cache.chmod(0o777)
    assert compiles(LOOPFUSE_CACHE=cache) == 1


def test_without_a_usable_folder(tmp_path):
    (tmp_path / "file").touch()
    assert compiles(LOOPFUSE_CACHE=tmp_path / "file" / "cache") == 1
    assert compiles(LOOPFUSE_CACHE=None, XDG_CACHE_HOME=None, HOME=None) == 1


def test_a_kill_during_the_build_leaves_no_entry(tmp_path):
    cache, mark = tmp_path / "cache", tmp_path / "started"
    slow = script(tmp_path / "slow compiler", f'touch "{mark}"; sleep 2')
    process = start(LOOPFUSE_CACHE=cache, CXX=slow, TMPDIR=tmp_path)
    while not mark.exists() and process.poll() is None:
        time.sleep(0.05)
    process.kill()
    process.communicate()
    assert mark.exists()
    assert not list(cache.iterdir())


@pytest.mark.parametrize("body", ["echo broken >&2; exit 1", "exit 0"])
def test_a_failing_compiler_gives_one_warning_with_the_remedy(tmp_path, body):
    result = finish(start(LOOPFUSE_CACHE=tmp_path / "cache", CXX=script(tmp_path / "cxx", body)))
    (warning,) = result["warnings"]
    assert "set CXX" in warning
    assert result["eager_steps"] == 60
