"""A loop that yields fuses with the loop that takes its items, and nothing runs ahead."""

import gc
import itertools
import logging

import pytest
import torch

import loopfuse
from loop_cases import cases, cell, check_loop, check_trap, falls_back, fuses
from oracle import assert_same, fallbacks, fusing, randn


def states(xs, h, w):
    for x in xs:
        h = cell(x, h, w)
        yield h


def forever(h, w):
    while True:
        h = cell(1, h, w)
        yield h


def loop_into_list(xs, h, w):
    return torch.stack(list(states(xs, h, w)))


def loop_into_tuple(xs, h, w):
    return tuple(states(xs, h, w))


def loop_into_sum(xs, h, w):
    return sum(states(xs, h, w))


def loop_into_star(xs, h, w):
    def pairs(h):
        for x in xs:
            h = cell(x, h, w)
            yield h, 2 * h

    first, second = zip(*pairs(h))
    return first, torch.stack(second)


def loop_into_for(xs, h, w):
    total, ys = torch.zeros_like(h), []
    for state in states(xs, h, w):
        scaled = state @ w
        total = 0.5 * total + scaled
        ys.append(total)
    else:
        total = -total
    return total, state, torch.stack(ys)


def loop_into_comprehension(xs, h, w):
    stored = states(xs, h, w)
    return [y @ w for y in stored], [y.sin() for y in states(xs, h, w)]


def loop_with_the_state_in_the_consumer(xs, h, w):
    def batches():
        for t in range(len(xs)):
            yield t, xs[t]

    for t, x in batches():
        h = cell(x / (t + 1), h, w)
    return h, t


def loop_through_enumerate_and_islice(xs, h, w):
    total = h
    for t, y in enumerate(itertools.islice(forever(h, w), len(xs)), 1):
        total = total + y * xs[t - 1]
    return total


def loop_through_a_strided_islice(xs, h, w):
    items = forever(h, w)
    return list(itertools.islice(items, 0, 30, 4)), list(itertools.islice(items, 1))


def loop_through_another_generator(xs, h, w):
    def smoothed(items, mean):
        for item in items:
            mean = 0.9 * mean + item
            yield mean

    return list(smoothed(states(xs, h, w), h))


def loop_through_yield_from(xs, h, w):
    def both():
        yield h
        yield from states(xs, h, w)

    return list(both())


def loop_yielding_twice_and_sometimes(xs, h, w):
    def some(h):
        for t, x in enumerate(xs):
            yield h
            h = cell(x, h, w)
            if t % 3 == 0:
                yield -h

    return list(some(h))


def loop_in_a_generator_expression(xs, h, w):
    return sum((h := cell(x, h, w)) for x in xs), h


def loop_in_a_generator_expression_with_hidden_state(xs, h, w):
    def step(x):
        nonlocal h
        h = cell(x, h, w)
        return h

    return sum(step(x) for x in xs)


def loop_in_a_stored_generator_expression(xs, h, w):
    items = (h := cell(x, h, w) for x in xs)
    first = next(items)
    return first, [*(y * 2 for y in items)], h


def loop_in_a_comprehension_with_clauses(xs, h, w):
    return [h := cell(x * k, h, w) for t, x in enumerate(xs) if t != 3 for k in (1, 2)]


def loop_in_map(xs, h, w):
    def step(x):
        nonlocal h
        h = cell(x, h, w)
        return h

    return list(map(step, xs))


def loop_in_accumulate(xs, h, w):
    return list(itertools.accumulate(xs, lambda h, x: cell(x, h, w), initial=h))


def loop_over_time_and_layers(xs, h, w):
    flow, hs = list(xs), [h, h]
    for t, layer in itertools.product(range(len(xs)), range(2)):
        hs[layer] = flow[t] = cell(flow[t], hs[layer], w)
    return torch.stack(flow), t, layer


def loop_over_layers_and_time(xs, h, w):
    for gain, x, sign in itertools.product([1], xs, (1, -1)):
        h = cell(x * gain * sign, h, w)
    return h


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
def test_fuses(loop):
    check_loop(loop)


def decaying(xs, h):
    for x in xs:
        h = torch.tanh(0.5 * h + x)
        yield h


@fuses
def trap_the_consumer_steers_the_generator(xs, h):
    control = {"gain": h}

    def steered(h):
        for x in xs:
            h = torch.tanh(control["gain"] * h + x)
            yield h

    for y in steered(h):
        control["gain"] = y.cos()
    return y


@fuses
def trap_the_consumer_edits_the_item(xs, h):
    def running(h):
        for x in xs:
            h = h + x
            yield h

    for y in running(h):
        y *= 0.5
    return y


@fuses
def trap_the_generator_edits_what_it_has_yielded(xs, h):
    def running(h):
        for x in xs:
            h += x
            yield h

    return sum(running(h.clone()))


@fuses
def trap_both_use_the_same_names(xs, h):
    x = h
    for h in decaying(xs, x):
        x = x * 0.5 + h
    return x, h


@fuses
def trap_a_break_leaves_the_generator_usable(xs, h):
    items, count = decaying(xs, h), 0
    for y in items:
        count += 1
        if count == 20:
            break
    return y, next(items), list(items)


@fuses
def trap_an_exit_by_value(xs, h):
    items, total = decaying(xs, h), h.new_zeros(())
    for y in items:
        total = total + y.abs().mean()
        if total > 14:
            return total, next(items)


@fuses
def trap_continue_skips_only_the_consumer(xs, h):
    def after(h):
        for x in xs:
            yield h
            h = torch.tanh(h + x)

    total = h
    for t, y in enumerate(after(h)):
        if t < 20:
            continue
        total = total * y
    return total


@fuses
def trap_the_generator_raises_in_the_end(xs, h):
    def failing():
        yield from decaying(xs, h)
        raise KeyError

    total = h
    try:
        for y in failing():
            total = total + y
    except KeyError:
        return total


@fuses
def trap_the_generator_changes_the_mode(xs, h):
    def frozen(h):
        with torch.no_grad():
            for x in xs:
                h = torch.tanh(h + x)
                yield h

    def run():
        for t, y in enumerate(frozen(h)):
            if t == 30:
                return y * h

    gc.disable()
    try:
        return run(), torch.is_grad_enabled()
    finally:
        gc.enable()


@fuses
def trap_both_draw(xs, h):
    def noisy(h):
        for x in xs:
            h = torch.tanh(h + x * torch.rand_like(x))
            yield h

    torch.manual_seed(1)
    return [y + torch.randn_like(y) for y in noisy(h)], torch.rand(1)


GAIN = 0.0


@fuses
def trap_the_consumer_counts_in_a_global(xs, h):
    global GAIN
    GAIN = 0.0
    for y in decaying(xs, h):
        GAIN += 0.1
        h = h + GAIN * y
    return h, GAIN


@fuses
def trap_an_expression_takes_its_iterable_at_once(xs, h):
    xs = xs.detach().clone()
    items = (h := torch.tanh(h + x) for x in xs)
    xs.data = xs * 2
    return list(items)


@falls_back
def trap_the_generator_handles_what_only_it_raises(xs, h):
    def careful(h):
        for x in xs:
            h = torch.tanh(h + x)
            try:
                yield h
            except KeyError:
                h = -h

    table, count = {}, 0
    try:
        for y in careful(h):
            count += 1
            if count > 20:
                table["absent"]
    except KeyError:
        return y, count


@falls_back
def trap_the_consumer_takes_items_itself(xs, h):
    items = decaying(xs, h)
    return [y * next(items) for y in items]


@falls_back
def trap_values_are_sent_in(xs, h):
    def listening(h):
        for x in xs:
            h = torch.tanh(h + x * (yield h))

    items = listening(h)
    next(items)
    return [items.send(k).clone() for k in range(30)]


@falls_back
def trap_an_iterator_stands_between(xs, h):
    def negated():
        yield from map(torch.neg, decaying(xs, h))

    return list(negated())


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_trap(trap):
    check_trap(trap)


def test_effects_keep_their_order(capsys, caplog):
    def talking(xs, h, log):
        for t, x in enumerate(xs):
            h = torch.tanh(h + x)
            print("before", t)
            yield h
            log.append(t)

    def model(xs):
        log = []
        for h in talking(xs, xs[0], log):
            print("got", round(h.sum().item(), 6))
            logging.warning("step")
            log.append(-1)
        return log

    def run(model):
        caplog.clear()
        result = model(xs)
        return result, capsys.readouterr().out, [(r.funcName, r.lineno) for r in caplog.records]

    xs = randn(40, 2, 3)
    with fusing(38):
        assert run(loopfuse.compile(model, strict=True)) == run(model)


def test_a_break_does_not_close_a_generator_of_plain_items():
    def model(items):
        for item in items:
            if item == 20:
                break
        return next(items)

    assert loopfuse.compile(model)(i for i in range(30)) == 21


def test_a_consumer_that_cannot_fuse_is_reported_once_with_its_own_cause():
    def model(xs):
        h = xs[0]
        for t, _ in itertools.product(range(len(xs)), range(2)):
            h = (h + xs[t]).as_strided(h.shape, (0, 1)).tanh()
        return h

    xs = randn(40, 2, 3)
    with fallbacks() as messages:
        assert_same(loopfuse.compile(model)(xs), model(xs))
    (message,) = messages
    assert "as_strided" in message
    assert __file__ in message.partition("\n")[0]


def test_a_sum_of_numbers_is_python_s():
    def model():
        return sum(abs(0.1 * k) for k in range(50)), sum((str(k) * 2 for k in ()), 1.5)

    assert loopfuse.compile(model, strict=True)() == model()
