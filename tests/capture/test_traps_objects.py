"""Traps in Python's objects and protocols. Every `trap_*` must give eager's result."""

import collections
import enum
from unittest import mock

import pytest
import torch

from loop_cases import cases, check_trap, ends_early, falls_back, fuses


@falls_back
def trap_old_list_is_held_while_a_copy_grows(xs, h):
    ys = [h]
    for x in xs:
        held = (ys,)
        ys = ys + [x]
        h = (h + held[0][-1]).tanh()
    return h


@ends_early
def trap_list_shrinks_while_reversed(xs, h):
    items = list(xs)
    for x in reversed(items):
        h = (h + x).tanh()
        del items[-2:]
    return h


@fuses
def trap_deque_changes_between_runs(xs, h):
    for maxlen in (2, None):
        window = collections.deque([h, h * 2], maxlen)
        for x in xs:
            window.append(h)
            h = (x + window[0]).tanh()
    return h, len(window)


@fuses
def trap_dict_changes_under_its_view(xs, h):
    for x in xs:
        terms = {"x": x}
        values = terms.values()
        terms["h"] = h
        h = sum(values).tanh()
    return h


@falls_back
def trap_dict_hides_a_key(xs, h):
    class Hiding(dict):
        def __iter__(self):
            return iter(["b"])

    gains = Hiding(a=0.5, b=1.0)
    for x in xs:
        h = (h + x * sum(gains.values())).tanh()
    return h


@fuses
def trap_set_under_two_names(xs, h):
    for x in xs:
        first = second = {1}
        first |= {2}
        h = (h + x * len(second)).tanh()
    return h


@falls_back
def trap_iterator_advances_at_some_steps(xs, h):
    for t, x in enumerate(xs):
        gains = iter([1.0, 2.0])
        if t % 2:
            h = h * next(gains)
        h = (h + x * next(gains)).tanh()
    return h


class Counted:
    def __init__(self):
        self.reads = 0

    @property
    def gain(self):
        self.reads += 1
        return 0.5


@falls_back
def trap_property_behind_and(xs, h):
    counted = Counted()
    for t, x in enumerate(xs):
        if t % 2 == 0 and counted.gain > 0:
            h = h * 0.5
        h = (h + x).tanh()
    return h, counted.reads


@fuses
def trap_property_in_a_masked_assignment(xs, h):
    counted = Counted()
    for x in xs:
        h = h + x
        h[h > 0] = counted.gain * h[h > 0]
    return h, counted.reads


class Mode(enum.Enum):
    LEAKY = 1


@fuses
def trap_enum_member_changes_between_runs(xs, h):
    for leak in (0.5, 0.2):
        Mode.LEAKY.leak = leak
        for x in xs:
            h = (h * Mode.LEAKY.leak + x).tanh()
    return h


@fuses
def trap_named_tuple_with_an_initialiser(xs, h):
    made = []

    class State(collections.namedtuple("State", "h")):
        def __init__(self, h):
            made.append(1)

    for x in xs:
        h = State((h + x).tanh()).h
    return h, made


@fuses
def trap_method_added_to_tensors(xs, h):
    for gain in (1.0, 0.5):
        with mock.patch.object(torch.Tensor, "damp", lambda z, gain=gain: z * gain, create=True):
            for x in xs:
                h = (h + x).damp().tanh()
    return h


class Agreeable(type):
    def __instancecheck__(cls, instance):
        return True


class Anything(metaclass=Agreeable):
    def __eq__(self, other):
        return True


@falls_back
def trap_own_isinstance(xs, h):
    for x in xs:
        h = (h + x).tanh() if isinstance(x, Anything) else h * 0.5
    return h


@fuses
def trap_own_equality_with_none(xs, h):
    anything = Anything()
    for x in xs:
        h = (h + x).tanh() if anything == None else h * 0.5  # noqa: E711
    return h


@falls_back
def trap_identity_of_numbers(xs, h):
    layers = 1
    for x in xs:
        one = 1
        h = (h + x).tanh() if layers is one else h * 0.5
    return h


@falls_back
def trap_variable_named_like_an_added_one(xs, h):
    _lf_item = 0.5
    for x in xs:
        h = (h * _lf_item + x).tanh()
    return h, _lf_item


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_equals_eager(trap):
    check_trap(trap)
