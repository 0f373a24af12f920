"""What a branch may do when it changes sides so often that both are recorded."""

import collections
import dataclasses
import random

import pytest
import torch
from torch import nn

import loopfuse
from loop_cases import cases, cell
from oracle import (
    assert_fuses,
    assert_same,
    assert_same_use,
    fate_when_right,
    fusing,
    outcome,
    randn,
)

STEPS = 80
Pair = collections.namedtuple("Pair", "h c")


@dataclasses.dataclass
class Belief:
    mean: torch.Tensor
    spread: torch.Tensor


def arguments():
    torch.manual_seed(0)
    flags = (torch.rand(STEPS, 3) < 0.2).double()
    return randn(STEPS, 3, 4), randn(3, 4), (randn(4, 4) / 2).detach().requires_grad_(), flags


def loop_resets_a_local(xs, h, w, flags):
    ys = []
    for x, flag in zip(xs, flags, strict=True):
        h = cell(x, h, w) * 2
        if flag.any():
            h[flag > 0] = 0
        ys.append(h)
    return ys


def loop_resets_the_state(xs, h, w, flags):
    h, ys = h * 1, []
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            h *= 1 - flag[:, None]
        h = cell(x, h, w) * 2
        ys.append(h.sum())
    return h, ys


def loop_spikes(xs, v, w, flags):
    v, count = v * 1, torch.zeros(3, 4, dtype=torch.int64)
    for x in xs:
        v *= 0.8
        v += x @ w
        fired = v > 2.5
        if fired.any():
            v[fired] -= 2.5
            count += fired
    return v, count


def loop_edits_on_both_sides_of_nested_branches(xs, h, w, flags):
    for t, x in enumerate(xs):
        h = cell(x, h, w) * 2
        if flags[t].any():
            part = x * 2
            if t % 2:
                part.neg_()
                h[:, :2].mul_(0.5)
            h += part
        else:
            h.sub_(x.cos())
    return h


def loop_skips_missing_observations(xs, h, w, flags):
    observations = torch.where(flags[:, :1, None] + flags[:, 1:2, None] > 0, torch.nan, xs)
    for y in observations:
        h = cell(0, h, w) * 0.5
        if not y.isnan().any():
            h += (y * (h * 2).cos()).sin()
    return h


def loop_checks_only_where_it_goes(xs, h, w, flags):
    for t, x in enumerate(xs):
        h = cell(x, h, w)
        if flags[t, 0] == 0:
            assert (h + 2 - 9 * flags[t, 0] > 0).all() | (t < 12)
            h = h * 0.5
    return h


def loop_solves_where_observed(xs, h, w, flags):
    for x, flag in zip(xs, flags, strict=True):
        if flag.sum() == 0:
            h = torch.linalg.solve(h @ h.T + torch.eye(3), x)
        else:
            h = cell(x, h, w)
    return h


def loop_edits_without_gradients(xs, h, w, flags):
    for x, flag in zip(xs, flags, strict=True):
        h = cell(x, h, w) * 2
        if flag.any():
            with torch.no_grad():
                h.clamp_(-0.5, 0.5)
    return h


def _observe(state, action, is_first, w):
    if torch.sum(is_first) > 0:
        is_first = is_first[:, None]
        action *= 1.0 - is_first
        initial = dict(h=w[0].tanh().repeat(len(is_first), 1))
        initial["c"] = initial["h"] * 2
        for key, value in state.items():
            kept = torch.reshape(is_first, is_first.shape + (1,) * (value.dim() - is_first.dim()))
            state[key] = value * (1.0 - kept) + initial[key] * kept
    h = cell(action + state["c"], state["h"], w)
    return {"h": h, "c": 0.5 * state["c"] + h}


def loop_resets_a_dict(xs, h, w, flags):
    first = state = {"h": h, "c": h * 0}
    actions, ys = xs * 1, []
    for t in range(len(xs)):
        state = _observe(state, actions[t], flags[t], w)
        ys.append(state["h"])
    return first, state, ys, actions


def loop_reshapes_a_dead_variable(xs, h, w, flags):
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            flag = flag[:, None]
            h = h * (1 - flag)
        h = cell(x, h, w)
    return h


def loop_makes_a_dict_on_both_sides(xs, h, w, flags):
    state, states = {"h": h, "more": [h, 1.0]}, []
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            state = {"h": x}
            state["more"] = [x * 2, 1.0]
        else:
            state = {"h": cell(x, state["h"] + state["more"][0], w), "more": [state["h"], 1.0]}
        states.append(state)
    return states


def loop_keeps_or_replaces_a_named_tuple(xs, h, w, flags):
    state = Pair(h, h * 2)
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            state = Pair(x, state.h)
        state = state._replace(h=cell(state.c, state.h, w))
    return state


def loop_updates_a_dataclass(xs, h, w, flags):
    belief = Belief(h, h.exp())
    for x, flag in zip(xs, flags, strict=True):
        belief = Belief(cell(0, belief.mean, w), belief.spread + 1)
        if flag.any():
            gain = belief.spread / (belief.spread + 1)
            belief = Belief(belief.mean + gain * (x - belief.mean), (1 - gain) * belief.spread)
    return belief.mean, belief.spread


def loop_makes_temporaries(xs, h, w, flags):
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            terms = [h * k for k in (1, 2)]
            terms.append(Belief(x, h).mean)
            h = sum(terms) / 3
        h = cell(x, h, w)
    return h


def loop_counts_in_a_closure_of_the_step(xs, h, w, flags):
    def scaler():
        scale = 1.0

        def change(factor):
            nonlocal scale
            scale = scale * factor
            return scale

        return change

    for t, x in enumerate(xs):
        change = scaler()
        if t % 3 == 0:
            change(0.5)
        h = cell(x * change(1.0), h, w)
    return h


def loop_skips_the_rest_of_some_steps(xs, h, w, flags):
    ys = []
    for t, x in enumerate(xs):
        h = h * 0.9
        if t % 3:
            if flags[t].any():
                continue
            h = h + 1
        h = cell(x, h, w)
        ys.append(h)
    return h, ys


def loop_updates_each_module_at_its_own_rate(xs, h, w, flags):
    states = [h, h * 2, h * 3]
    for t, x in enumerate(xs):
        for level in range(3):
            if t % 2**level != 0:
                continue
            states[level] = cell(x + states[level - 1], states[level], w)
    return states


def _update_unless_idle(x, h, w, is_idle):
    if is_idle:
        return h * 0.5, x.sum()
    h = cell(x, h, w)
    return h, h.sum()


def loop_calls_a_function_that_returns_early(xs, h, w, flags):
    total = h.sum()
    for x, flag in zip(xs, flags, strict=True):
        h, cost = _update_unless_idle(x, h, w, flag.any())
        total = total + cost
    return h, total


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
@pytest.mark.one_in(2)
def test_it_fuses(loop):
    assert_fuses(loop, *arguments(), eager_steps=8)


def trap_edits_what_it_may_have_kept(xs, h, w, flags):
    first = h = h * 1
    for t, x in enumerate(xs):
        h += x
        if t % 4 == 3:
            h = h * 0.5
    return first, h


def trap_edits_what_it_may_have_stored(xs, h, w, flags):
    h, ys = h * 1, []
    for t, x in enumerate(xs):
        h += x
        ys.append(y := h * 0.5)
        h = y if t % 3 else x * 2
    return ys


def trap_edits_a_stored_state(xs, h, w, flags):
    h, ys = h * 1, []
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            h.zero_()
        ys.append(h := h * 0.5 + x)
    return ys


def trap_reads_a_reshaped_variable(xs, h, w, flags):
    for x, flag in zip(xs, flags, strict=True):
        if flag.any():
            flag = flag[:, None]
        h = cell(x * flag.dim(), h, w)
    return h


def trap_edits_a_merged_dict(xs, h, w, flags):
    for t, x in enumerate(xs):
        first, second = {"h": h}, {"h": x}
        (first if t % 3 else second)["h"] = h + x
        h = cell(first["h"], second["h"], w)
    return h


def trap_edits_a_side_of_a_merged_list(xs, h, w, flags):
    for t, x in enumerate(xs):
        first = [h]
        chosen = first if t % 3 else [x]
        first.append(x)
        h = cell(sum(chosen), h, w)
    return h


def trap_asks_which_side_it_is(xs, h, w, flags):
    for t, x in enumerate(xs):
        first = [h]
        chosen = first if t % 3 else [x]
        h = cell(x if chosen is first else -x, chosen[0], w)
    return h


def trap_stores_one_dict_many_times(xs, h, w, flags):
    state, states = {"h": h}, []
    for t, x in enumerate(xs):
        if t % 3 == 0:
            state = {"h": cell(x, state["h"], w)}
        states.append(state)
    return states, len(set(map(id, states)))


def trap_stores_a_side_and_edits_it_later(xs, h, w, flags):
    state, states = {"h": h}, []
    for t, x in enumerate(xs):
        state["h"] = state["h"] * 0.5
        states.append(new := {"h": cell(x, state["h"], w)})
        state = new if t % 3 else {"h": x}
    return states


def trap_differentiates_an_edit(xs, h, w, flags):
    for t, x in enumerate(xs):
        y = h.detach().requires_grad_()
        energy = y.sin() * 1
        if t % 3 == 0:
            energy *= 3
        h = x + torch.autograd.grad(energy.sum(), y)[0]
    return h


@pytest.mark.parametrize("trap", cases(globals(), "trap_"))
def test_it_is_right_and_reported(trap):
    assert fate_when_right(trap, *arguments())["warns"]


def test_a_failed_check_in_a_branch_raises():
    def loop(xs, h):
        for t, x in enumerate(xs):
            h = h * 0.5 + x
            if t % 2:
                assert (h < 100).all()
        return h

    xs, compiled = torch.zeros(40, 4), loopfuse.compile(loop, strict=True)
    xs[20] = 150
    with fusing(38):
        compiled(xs, xs[0])
    with pytest.raises(AssertionError):
        loopfuse.compile(loop)(xs.roll(1, 0), xs[0])


def test_an_edit_that_no_step_makes_spoils_nothing_saved():
    def loop(xs, gain, flags):
        h = xs[0] * 0
        for x, flag in zip(xs, flags, strict=True):
            h = h * 0.5 + x + gain
            if flag > 0:
                x.zero_()
                gain += 1
        return h

    compiled, flags = loopfuse.compile(loop, strict=True), torch.arange(40.0) % 3
    compiled(torch.ones(40, 4), torch.ones(4), flags)
    xs, gain = torch.ones(40, 4), torch.ones(4)
    with fusing(38):
        assert_same(compiled(xs, gain, flags * 0), loop(xs, gain, flags * 0))
    assert xs._version == gain._version == 0


def test_a_second_derivative_through_an_edit():
    def loop(xs, h):
        for t, x in enumerate(xs):
            h = h.sin() + x
            if t % 3:
                x = h * h
            else:
                h *= 0.5
            h = h + x * 0.1
        return h

    def use(model):
        xs, h = randn(20, 4), randn(4)
        (slope,) = torch.autograd.grad(model(xs, h).sum(), xs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), h)

    assert_same_use(loop, use)


def test_statistics_that_only_some_steps_update():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(4).double()

        def forward(self, xs, h, w, flags):
            for x, flag in zip(xs, flags, strict=True):
                if flag.any():
                    h = self.norm(h)
                h = cell(x, h, w)
            return h, [buffer.clone() for buffer in self.buffers()]

    assert_fuses(Model(), *arguments(), eager_steps=8)


def test_a_branch_that_alternates_only_in_later_calls():
    def run(xs, resets):
        h = xs[0]
        for x, is_reset in zip(xs, resets, strict=True):
            h = x.cos() if is_reset else (h + x).tanh()
        return h

    compiled, xs = loopfuse.compile(run, strict=True), randn(30, 3)
    for period in (100, 3, 2):
        resets = [t % period == period - 1 for t in range(30)]
        with fusing(27):
            assert_same(outcome(compiled, (xs, resets)), outcome(run, (xs, resets)))


def test_a_random_branch_in_short_loops_fuses_whatever_is_drawn():
    def run(xs, seed):
        generator, h = random.Random(seed), xs[0]
        for x in xs:
            h = (h + x).tanh() if generator.random() < 0.8 else h.cos()
        return h

    compiled, xs = loopfuse.compile(run, strict=True), randn(7, 3)
    for seed in range(12):
        with fusing(7):
            assert_same(outcome(compiled, (xs, seed)), outcome(run, (xs, seed)))
