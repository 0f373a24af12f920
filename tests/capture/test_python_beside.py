"""Python beside the tensor work: draws, text, NumPy, progress bars and iterators."""

import io
import itertools
import logging
import random
from unittest import mock

import numpy as np
import pytest
import torch
from tqdm import tqdm

import loopfuse
from loop_cases import cases, cell, check_loop
from loopfuse._driver import history
from oracle import assert_same, assert_same_use, fallbacks, fate_when_right, fusing, randn


def loop_pythons_random(xs, h, w):
    generator = random.Random(3)
    for x in xs:
        h = cell(x if generator.random() < 0.5 else h, h, w) + generator.gauss(0, 1)
    return h, generator.random()


def loop_over_the_elements_of_a_list_of_numbers(xs, h, w):
    columns = [[] for _ in h]
    for x in xs:
        h = cell(x, h, w)
        for row, best in enumerate(h.argmax(1).tolist()):
            columns[row].append(best)
    return h, columns


def loop_draws_in_a_branch(xs, h, w):
    generator = np.random.default_rng(3)
    for t, x in enumerate(xs):
        if t % 2:
            x = x + torch.from_numpy(generator.normal(size=5))
        h = cell(x, h, w) * generator.uniform(0.5, 1)
    return h, generator.random()


def loop_numpy_lookups(xs, h, w):
    table = np.linspace(0, 1, 24 * 5).reshape(24, 5)
    for t, x in enumerate(xs):
        h = cell(x, h, w) * np.interp(t, [0, 30], [1, 2]) + torch.tensor(np.sin(table[t]))
    return h


def loop_numbers_into_lists(xs, h, w):
    means, rows, arrays, total = [], [], [], 0.0
    for x in xs:
        h = cell(x, h, w)
        means.append(h.mean().item())
        rows.append(h[0].tolist())
        arrays.append((2 * h).detach().numpy())
        total += float(h.detach().sum())
    return h, *(torch.tensor(np.array(each)) for each in (means, rows, arrays, total))


def loop_each_step_makes_its_own_array(xs, h, w):
    arrays = []
    for x in xs:
        h = cell(x, h, w)
        arrays.append(np.zeros(2))
    arrays[3] += 1
    return h, torch.tensor(np.array(arrays))


def loop_stored_reversed(xs, h, w):
    order = reversed(range(len(xs)))
    next(order)
    for t in order:
        h = cell(xs[t], h, w)
        if t == 3:
            break
    return h, list(order)


def loop_islice(xs, h, w):
    for x in itertools.islice(xs, 1, 20, 2):
        h = cell(x, h, w)
    return h


def loop_pairwise(xs, h, w):
    for before, after in itertools.pairwise(xs):
        h = cell(after - before, h, w)
    return h


def loop_count(xs, h, w):
    for t in itertools.count(2):
        if t == len(xs):
            break
        h = cell(xs[t], h, w)
    return h, t


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
def test_fuses(loop):
    check_loop(loop)


def shares_an_edit_with_an_array(xs):
    h, levels = xs[0], np.ones((2, 3))
    for t, x in enumerate(xs):
        level = torch.from_numpy(levels[t % 2])
        level *= 0.9
        h = (h + x).tanh() + level
    return h, levels.tolist()


def shares_rows_with_an_array(xs):
    h, table, rows = xs[0], np.ones((len(xs), 3)), []
    for t, x in enumerate(xs):
        h = (h + x).tanh()
        rows.append(table[t])
    table *= 2
    return h, np.array(rows).tolist()


def shares_an_array_as_the_last_argument(xs):
    h, count = xs[0], np.zeros(1)
    for x in xs:
        h = (h + x).tanh()
        np.clip(count + 1, 0, 1000, count)
    return h, count.tolist()


def shares_a_count_with_a_bar(xs):
    h, bar = xs[0], tqdm(file=io.StringIO())
    for x in xs:
        h = (h + x).tanh()
        bar.update()
        if bar.n >= 50:
            break
    return h


def shares_a_large_integer_with_a_tensor(xs):
    h, count = xs[0], torch.tensor(2_097_100)
    for x in xs:
        count = count + 1
        h = 0.5 * h + x + count.item() * count.item() * count.item() / 1e19
    return h


@pytest.mark.parametrize("loop", cases(globals(), "shares_"))
def test_what_python_and_tensors_share_is_right(loop):
    fate_when_right(loop, randn(70, 3))


def test_a_print_that_raises_leaves_the_state_of_its_step():
    def loop(h):
        file = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
        try:
            for t in range(60):
                h = h + 1
                print(f"{t + 100:c}", file=file)
        except UnicodeError:
            file.flush()
        return h, t, file.buffer.getvalue()

    assert_same_use(loop, lambda model: model(randn(3)))


@pytest.mark.parametrize("inner_steps", [1, 6])
@pytest.mark.parametrize("failing_step", [0, 27])
def test_the_reports_before_one_that_raises_are_made_once(failing_step, inner_steps):
    logger = logging.Logger("a model")

    def loop(h, file):
        try:
            for t in range(60):
                logger.warning("step %d", t)
                for k in range(inner_steps):
                    h = h + 1
                    print("before", t, k, file=file)
                print(
                    "partly",
                    f"{t + 128 - failing_step:c}",
                    file=file,
                )
        except UnicodeError:
            print("after", file=file)
        return h, t

    def use(model):
        file = io.TextIOWrapper(io.BytesIO(), encoding="ascii", write_through=True)
        logger.handlers = [logging.StreamHandler(file)]
        return model(randn(3), file), file.buffer.getvalue()

    torch.manual_seed(0)
    expected = use(loop)
    torch.manual_seed(0)
    with fusing(failing_step):
        assert_same(use(loopfuse.compile(loop, strict=True)), expected)


def test_prints_and_logs_come_in_eagers_order(capsys):
    logger = logging.getLogger("a model")
    logger.addHandler(logging.StreamHandler(stream := io.StringIO()))
    logger.handlers[-1].setFormatter(logging.Formatter("%(funcName)s %(lineno)d %(message)s"))

    def loop(xs):
        h = xs[0]
        for t, x in enumerate(xs):
            h = (h + x).tanh()
            print("step", t, file=stream)
            if t % 3 == 0:
                logger.warning("mean %.4f", h.mean().item())
                print(f"{t:3d}: {h.sum():.5f}", h.detach())
        return h

    def use(model):
        stream.seek(stream.truncate(0))
        return model(randn(40, 3)), stream.getvalue(), capsys.readouterr().out

    assert_same_use(loop, use)


def test_a_progress_bar_keeps_moving():
    counts = []

    class Bar(tqdm):
        def update(self, n=1):
            super().update(n)
            counts.append(self.n)

    def loop(h, bar):
        for _ in bar:
            h = h.tanh() + 1
        return h

    with fusing(1000):
        loopfuse.compile(loop, strict=True)(randn(3), Bar(range(1000), file=io.StringIO()))
    assert counts[-1] == 1000
    assert len(set(counts)) > 10


def test_a_solver_does_not_fuse_away_a_print(capsys):
    def decay(t, y):
        print("called")
        return -y

    with fallbacks() as messages:
        loopfuse.odeint(decay, randn(3), torch.linspace(0, 1, 11).double(), method="euler")
    assert "prints or logs" in messages[0]
    assert capsys.readouterr().out == "called\n" * 10


def test_a_hook_that_each_call_registers_is_recorded_once():
    def loop(layer, xs):
        h, seen = xs[0], []
        with layer.register_forward_hook(lambda layer, args, result: seen.append(result)):
            for x in xs:
                h = layer(h + x)
        return seen

    compiled, args = loopfuse.compile(loop, strict=True), (torch.nn.Tanh(), randn(20, 3))
    compiled(*args)
    with mock.patch.object(history, "record") as record, fusing(20):
        assert_same(compiled(*args), loop(*args))
    record.assert_not_called()
