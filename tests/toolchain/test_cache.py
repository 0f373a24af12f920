"""The kernel cache and the compiler, under faults. Each case must give the right result."""

import contextlib
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
import warnings
from pathlib import Path

import psutil
import pytest
import torch

import loopfuse
from workloads import LSTM

STEPS = 60

# Children of a server that has only imported PyTorch start with no kernel, and start quickly.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["loopfuse", "pytest"])


def step(h, x):
    return h * 0.5 + x, h


def run_loop(width=4):
    last, _ = loopfuse.scan(step, torch.zeros(3, width), torch.ones(STEPS, 3, width))
    assert torch.allclose(last, torch.tensor(2.0))


def _child(work, environment, results):
    os.setpgrp()  # a job of its own, as a shell would make it
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.clear()
    os.environ.update(environment)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    results.send(vars(loopfuse.stats()) | {"warnings": [str(w.message) for w in caught]})


class Job:
    def __init__(self, work=run_loop, **variables):
        environment = {k: str(v) for k, v in (os.environ | variables).items() if v is not None}
        self.results, sender = PROCESSES.Pipe(duplex=False)
        self.process = PROCESSES.Process(target=_child, args=(work, environment, sender))
        self.process.start()

    def finish(self):
        self.process.join()
        assert self.process.exitcode == 0
        return self.results.recv()

    def signal_once(self, mark, number):
        while not mark.exists():
            assert self.process.is_alive()
            time.sleep(0.02)
        os.killpg(self.process.pid, number)


def compiles(work=run_loop, **variables):
    """How many kernels a new process builds to fuse the loop."""
    result = Job(work, **variables).finish()
    assert (result["fused_steps"], result["warnings"]) == (STEPS, [])
    return result["compiles"]


def script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o700)
    return path


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    assert compiles(LOOPFUSE_CACHE=cache) == 1
    (entry,) = cache.iterdir()
    return entry


@pytest.fixture
def copy_library(library):
    """What a compiler would do for the loop, without the wait."""
    return f'for output; do :; done; cp "{library}" "$output"'


@pytest.fixture
def cache(tmp_path, monkeypatch, copy_library):
    monkeypatch.setenv("LOOPFUSE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", str(script(tmp_path / "quick compiler", copy_library)))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path / "cache"


def test_racing_processes_leave_one_whole_entry(cache, tmp_path, copy_library):
    arrived = tmp_path / "arrived"
    together = f'echo >> "{arrived}"; until [ $(wc -l < "{arrived}") -eq 6 ]; do sleep 0.02; done'
    compiler = script(tmp_path / "cxx", f"{together}; {copy_library}")
    racers = [Job(CXX=compiler) for _ in range(6)]
    assert [racer.finish()["fused_steps"] for racer in racers] == [STEPS] * 6
    assert len(list(cache.iterdir())) == 1
    assert cache.stat().st_mode & 0o077 == 0
    assert compiles(CXX=compiler) == 0


def test_paths_with_quotes_and_spaces(tmp_path):
    folder = tmp_path / 'it\'s a "folder" $(here) {}'
    folder.mkdir()
    assert compiles(LOOPFUSE_CACHE=folder / "cache", TMPDIR=folder) == 1
    assert compiles(LOOPFUSE_CACHE=folder / "cache") == 0
    assert list(folder.iterdir()) == [folder / "cache"]


def test_processors_that_share_a_folder_keep_their_own_entries(library):
    if not loopfuse._core.target_name().startswith("avx"):
        pytest.skip("needs two instruction sets")
    assert compiles(LOOPFUSE_CACHE=library.parent, ATEN_CPU_CAPABILITY="default") == 1
    assert compiles(LOOPFUSE_CACHE=library.parent) == 0


def test_damaged_entries_are_rebuilt(cache):
    assert compiles() == 1
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    for damaged in (b"", whole[:5000], whole[:-1], whole[:5000] + b"?" * 8 + whole[5008:]):
        entry.write_bytes(damaged)
        assert compiles() == 1
        assert entry.read_bytes() == whole


def test_what_another_user_could_have_written_is_not_loaded(cache):
    assert (compiles(), compiles()) == (1, 0)
    (entry,) = cache.iterdir()
    entry.chmod(0o660)
    assert compiles() == 1
    if os.geteuid() == 0:
        os.chown(entry, 1, 1)
        assert compiles() == 1
    cache.chmod(0o777)
    assert compiles() == 1


def run_without_zig():
    loopfuse._core.offer_zig(Path())
    run_loop()


def test_a_warm_cache_needs_no_compiler(cache):
    bare = {"PATH": "", "CXX": None}
    (warning,) = Job(run_without_zig, **bare).finish()["warnings"]
    assert "loopfuse[compiler]" in warning
    assert compiles() == 1
    assert compiles(run_without_zig, **bare) == 0


def run_as_another_user():
    # For the imports, which that user may not be allowed to read.
    loopfuse.scan(lambda h, x: (h - x, h), torch.zeros(3), torch.ones(STEPS, 3))
    os.environ["LOOPFUSE_CACHE"] = os.environ["IMAGE_CACHE"]
    os.setuid(12345)
    before = loopfuse.stats()
    run_loop()
    assert loopfuse.stats().cache_hits == before.cache_hits + 1


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_another_user_loads_what_root_has_built(cache):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        assert compiles(LOOPFUSE_CACHE=folder) == 1
        result = Job(run_as_another_user, CXX=None, IMAGE_CACHE=folder).finish()
    assert (result["fused_steps"], result["warnings"]) == (2 * STEPS, [])


def train_an_lstm():
    model, xs = LSTM(20).double(), torch.randn(STEPS, 5, 20, dtype=torch.float64)
    results = []
    for each in (loopfuse.compile(model, strict=True), model):
        outputs = each(xs)
        results.append((outputs, torch.autograd.grad(outputs.sum(), [*model.parameters()])))
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)


@pytest.mark.large
def test_the_compiler_from_pypi_serves_an_empty_path(cache):
    pytest.importorskip("ziglang")
    assert compiles(train_an_lstm, PATH="", CXX=None) == 2


def test_without_a_usable_folder(cache, tmp_path):
    (tmp_path / "file").touch()
    assert compiles(LOOPFUSE_CACHE=tmp_path / "file" / "cache") == 1
    assert compiles(LOOPFUSE_CACHE=None, XDG_CACHE_HOME=None, HOME=None) == 1
    cache.mkdir(mode=0o500)
    assert compiles() == 1


def run_on_a_full_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    run_loop()


def test_a_full_disk_gives_a_warning_and_leaves_nothing(cache, tmp_path):
    (warning,) = Job(run_on_a_full_disk).finish()["warnings"]
    assert "Is the disk full?" in warning
    assert not [*cache.iterdir(), *tmp_path.glob("loopfuse*")]


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_a_disk_that_fills_during_the_build_costs_only_the_entry(cache, tmp_path, copy_library):
    compiler = script(tmp_path / "cxx", f"{copy_library}; prlimit --pid $PPID --fsize=1000")
    assert compiles(CXX=compiler) == 1
    assert not list(cache.iterdir())


def test_the_oldest_entries_and_leftovers_go_once_the_cache_is_full(cache):
    cache.mkdir(mode=0o700)
    names = ["a" * 64 + ".so", "b" * 64 + ".cubin", "c" * 64 + ".so.Xy12Zz", "d" * 64 + ".so"]
    others = ["mine.so", "z" * 64 + ".so"]
    for age, name in enumerate(names + others):
        with (cache / name).open("w") as file:
            file.truncate(100 * 2**20)
        os.utime(cache / name, (1000 - age, 1000 - age))
    assert (compiles(), compiles()) == (1, 0)
    assert [name for name in names + others if (cache / name).exists()] == names[:2] + others


@pytest.fixture
def hanging(tmp_path, copy_library):
    """A compiler whose first run never ends, and the file that appears once it is under way."""
    mark = tmp_path / "started"
    hang = f'sh -c \'echo $$ > "$0.new"; mv "$0.new" "$0"; exec sleep 600\' "{mark}"'
    return script(tmp_path / "cxx", f'[ -e "{mark}" ] || {hang}; {copy_library}'), mark


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(process).status() != psutil.STATUS_ZOMBIE
    return False


def test_a_later_build_removes_what_a_killed_one_left(cache, tmp_path, hanging):
    compiler, mark = hanging
    job = Job(CXX=compiler)
    job.signal_once(mark, signal.SIGKILL)
    job.process.join()
    assert not list(cache.iterdir())
    (workshop,) = tmp_path.glob("loopfuse*")
    assert compiles(CXX=compiler) == 1
    assert workshop.exists()  # for all that is known, it is still in use
    os.utime(workshop, (0, 0))
    assert compiles() == 1
    assert not workshop.exists()


def run_again_after_ctrl_c():
    with pytest.raises(KeyboardInterrupt):
        run_loop()
    run_loop()


def test_ctrl_c_stops_a_build_and_the_next_call_fuses(cache, tmp_path, hanging):
    compiler, mark = hanging
    job = Job(run_again_after_ctrl_c, CXX=compiler)
    job.signal_once(mark, signal.SIGINT)
    result = job.finish()
    assert (result["fused_steps"], result["warnings"]) == (STEPS, [])
    assert not is_running(int(mark.read_text()))
    assert not list(tmp_path.glob("loopfuse*"))


def run_two_loops():
    run_loop(width=4)
    run_loop(width=5)


@pytest.mark.large
def test_a_hanging_compiler_is_stopped_and_not_waited_for_again(cache, hanging):
    compiler, mark = hanging
    result = Job(run_two_loops, CXX=compiler).finish()
    (warning,) = result["warnings"]
    assert "did not finish" in warning
    assert (result["compiles"], result["eager_steps"]) == (0, 2 * STEPS)
    assert not is_running(int(mark.read_text()))


@pytest.mark.parametrize(
    "body",
    [
        "echo broken >&2; exit 1",
        r"printf 'not UTF-8: \342\200' >&2; exit 1",
        "kill -SEGV $$",
        "exit 0",
        'for output; do :; done; echo "no library" > "$output"',
    ],
)
def test_a_failing_compiler_gives_one_warning_with_the_remedy(cache, tmp_path, body):
    result = Job(CXX=script(tmp_path / "cxx", body)).finish()
    (warning,) = result["warnings"]
    assert "CXX" in warning
    assert result["eager_steps"] == STEPS
