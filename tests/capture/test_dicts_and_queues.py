"""Dicts that get a key at each step, and queues that are long or change their length."""

from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import pytest
import torch

import loopfuse
from oracle import assert_fuses, assert_same, fate_when_right, fusing, randn

STEPS, LONG = 150, 70


def cell(x, h):
    return torch.tanh(0.5 * h + x)


def multiples(h, count=LONG):
    return [h * (i / count) for i in range(count)]


def fuses_keys_in_eagers_order(xs, h):
    log = OrderedDict(h3=None)
    for t, x in enumerate(xs):
        log[f"h{t}"] = h = cell(x, h)
        if t % 3 == 0:
            log[t, "rare"] = {"double": 2 * h, "step": t}
        log[-t] = t * 0.5
    return list(log.items()), log[f"h{STEPS - 1}"] is h


def fuses_a_dict_that_is_read_back(xs, h):
    hs, pairs = {-2: h * 2, -1: h}, defaultdict(list, {(0, "p"): (h, -h)})
    for t, x in enumerate(xs):
        a, b = pairs.get((t, "p"))
        hs[t] = cell(x, hs[t - 1] - 0.5 * hs[t - 2] * a)
        pairs[t + 1, "p"] = b.sin(), hs[t]
    return hs, dict(pairs)


def fuses_over_old_entries(xs, h):
    hs = {f"h{t}": x * 2 for t, x in enumerate([h, *xs, h])}
    for t, x in enumerate(xs):
        hs[f"h{t + 1}"] = cell(x, hs[f"h{t}"] + hs[f"h{t + 1}"] * hs[f"h{t + 2}"])
    return hs


def fuses_keys_that_come_again(xs, h):
    last = {}
    for t, x in enumerate(xs):
        last[t % 7] = h = cell(x, h)
    return list(last.items())


def fuses_a_table_with_tuple_keys(xs, h):
    gains = {("gain", t): t / STEPS for t in range(STEPS)}
    for t, x in enumerate(xs):
        h = cell(x, h * gains["gain", t])
    return h


def fuses_a_delay_line(xs, h):
    line = multiples(h)
    for x in xs:
        line.append(h := cell(x, h + line.pop(0) * line[3] - line[-2]))
    return line, line[-1] is h


def fuses_a_full_deque(xs, h):
    line = deque(multiples(h), maxlen=LONG)
    for x in xs:
        line.append(cell(x, line[0]))
        h = cell(h, line[0] * line[-1])
    return h, list(line)


def fuses_a_deque_that_fills(xs, h):
    recent = deque(maxlen=LONG)
    for x in xs:
        recent.append(h)
        h = cell(x, torch.stack(list(recent)).mean(0) + recent[0] / len(recent))
    return h, list(recent)


def fuses_a_list_that_fills(xs, h):
    recent = []
    for x in xs:
        recent.append(h)
        if len(recent) > LONG:
            del recent[0]
        h = cell(x, torch.stack(recent).mean(0))
    return h, recent


def fuses_a_deque_that_pops_at_its_length(xs, h):
    line = deque()
    for x in xs:
        line.append(h)
        h = cell(x, h - line.popleft()) if len(line) > 5 else cell(x, h)
    return h, list(line)


def fuses_deques_that_only_collect(xs, h):
    forward, backward, losses = deque(), deque(maxlen=LONG), deque(maxlen=LONG)
    for t, x in enumerate(xs):
        forward.append(h := cell(x, h))
        backward.appendleft(h)
        if t % 2:
            losses.append((h.sum() > 0).item())
    return list(forward), list(backward), list(losses)


def fuses_a_queue_that_drains(xs, h):
    waiting = deque(xs.unbind())
    while waiting:
        h = cell(waiting.popleft(), h)
    return h, len(waiting)


def fuses_a_queue_that_overflows_and_pops(xs, h):
    line = deque(multiples(h), maxlen=LONG)
    for x in xs:
        h = cell(x, line.popleft())
        line.extend([h, -h])
    return h, list(line)


def trap_counts_the_keys(xs, h):
    log = {}
    for t, x in enumerate(xs):
        log[t // 2] = h = cell(x, h / (1 + len(log)))
    return log


def trap_asks_for_a_key(xs, h):
    log = {}
    for t, x in enumerate(xs):
        log[t] = h = cell(x, -h if 20 in log else h)
    return log


def trap_reads_a_fixed_key(xs, h):
    log = {20: h}
    for t, x in enumerate(xs):
        log[t] = h = cell(x, h * log[20])
    return log


def trap_reads_back_irregularly(xs, h):
    log = dict(enumerate(xs * 2))
    for t, x in enumerate(xs):
        log[t] = h = cell(x, h * log[t // 2])
    return log


def trap_reads_back_numbers(xs, h):
    gains = dict.fromkeys(range(STEPS + 1), 1.0)
    for t, x in enumerate(xs):
        h = cell(x, h * gains[t])
        gains[t + 1] = -0.5
    return h, gains


def trap_writes_attributes_through_their_dict(xs, h):
    box = SimpleNamespace(**{f"h{t}": h for t in range(STEPS + 1)})
    attributes = vars(box)
    for t, x in enumerate(xs):
        h = cell(x, h * getattr(box, f"h{t}"))
        attributes[f"h{t + 1}"] = h
    return h


def trap_edits_an_earlier_entry_of_a_dict(xs, h):
    log = {-1: {"h": h}}
    for t, x in enumerate(xs):
        log[t] = {"h": cell(x, log[t - 1]["h"])}
        log[t - 1]["h"] = x
    return log


def trap_edits_an_earlier_entry_of_a_list(xs, h):
    log = [[h]]
    for x in xs:
        log.append([cell(x, log[-1][0])])
        log[-2][0] = x
    return log


def trap_adds_to_its_item(xs, h):
    items = [{"x": x} for x in xs.unbind()]
    for item in items:
        item["h"] = h = cell(item["x"], h)
    return items


def fuses_and_leaves_the_last_item_itself(xs, h):
    items, last = [{"x": x} for x in xs.unbind()], {"x": h}
    for item in items:
        h, last = cell(item["x"] - last["x"], h), item
    return h, last is items[-1]


def trap_changes_a_later_item(xs, h):
    items = [{"x": x} for x in xs.unbind()]
    later = items[20]
    for item in items:
        later["x"] = h = cell(item["x"], h)
    return h


def trap_keeps_an_earlier_entry(xs, h):
    log, kept = [[h]], []
    for x in xs:
        kept.append(log[-1])
        log.append([cell(x, log[-1][0])])
    return log, kept[9] is log[9]


def trap_slices_a_copy_of_a_queue(xs, h):
    line = deque(multiples(h), maxlen=LONG)
    for x in xs:
        line.append(cell(x, sum(list(line)[:2])))
    return list(line)


def trap_pops_at_both_ends(xs, h):
    line = deque(multiples(h))
    for x in xs:
        line.appendleft(cell(x, line.pop()))
    return list(line)


def trap_pops_at_some_steps(xs, h):
    line = multiples(h)
    for t, x in enumerate(xs):
        line.append(h := cell(x, h))
        if t % 2:
            h = h + line.pop(0)
    return line


def named(prefix):
    return [name for name in globals() if name.startswith(prefix)]


@pytest.mark.parametrize("name", named("fuses_"))
@pytest.mark.one_in(2)
def test_it_fuses(name):
    assert_fuses(globals()[name], randn(STEPS, 2, 3), randn(2, 3), eager_steps=8)


@pytest.mark.parametrize("name", named("trap_"))
def test_it_is_right_and_reported(name):
    assert fate_when_right(globals()[name], randn(STEPS, 2, 3), randn(2, 3))["warns"]


@pytest.mark.parametrize(
    ("total", "eager_steps"), [(lambda q: torch.stack(list(q)).sum(0), 2), (sum, 40)]
)
def test_a_short_deque_fuses_while_it_fills_or_else_once_it_is_full(total, eager_steps):
    def loop(xs, h):
        recent = deque(maxlen=40)
        for x in xs:
            recent.append(h)
            h = cell(x, total(recent) / 40)
        return h, list(recent)

    assert_fuses(loop, randn(100, 2, 3), randn(2, 3), eager_steps=eager_steps)


def test_a_dict_in_a_short_loop():
    assert_fuses(fuses_a_dict_that_is_read_back, randn(10, 2, 3), randn(2, 3))


def test_a_missing_key_and_an_empty_queue_raise_at_their_step():
    def loop(items, h, states):
        for t in range(STEPS):
            h = cell(items.popleft() if isinstance(items, deque) else items[t], h)
            states[t] = h

    xs, h = randn(100, 2, 3).unbind(), randn(2, 3)
    for items, error in ((deque(xs), IndexError), (dict(enumerate(xs)), KeyError)):
        found = {}, {}
        with fusing(98):
            for run, states in zip((loop, loopfuse.compile(loop)), found, strict=True):
                with pytest.raises(error):
                    run(items.copy(), h, states)
        assert_same(found[1], found[0])


def test_a_queue_that_lasts_from_call_to_call():
    def loop(xs, line):
        for x in xs:
            line.append(cell(x, line[0] + line[-1]))

    compiled, xs = loopfuse.compile(loop, strict=True), randn(STEPS, 2, 3)
    expected, actual = (deque([xs[0]], maxlen=LONG) for _ in range(2))
    for chunk in xs.split(25):
        loop(chunk, expected)
        with fusing(20):
            compiled(chunk, actual)
        assert_same(list(actual), list(expected))
