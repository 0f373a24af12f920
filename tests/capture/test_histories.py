"""Loops that read what earlier steps left, however far back. Each `loop_*` fuses."""

import pytest
import torch
import torch.nn.functional as F

import loopfuse
from loop_cases import cases, cell
from oracle import assert_fuses, randn

STEPS, BATCH, WIDTH = 90, 3, 5


def attend(query, keys, values):
    """Over the second axis."""
    weights = (keys @ query[..., None]).softmax(dim=1)
    return (weights * values).sum(1)


def loop_attention_over_a_growing_cat(xs, h, w):
    history = h[:, None]
    for x in xs:
        h = cell(x, attend(x, history, history), w)
        history = torch.cat([history, h[:, None]], dim=1)
    return history


def loop_cache_that_starts_as_none(xs, h, w):
    keys = values = None
    outputs = []
    for x in xs:
        key, value = (x @ w)[:, None], (x + h)[:, None]
        keys = key if keys is None else torch.cat([keys, key], 1)
        values = value if values is None else torch.cat([values, value], 1)
        h = attend(h, keys, values).tanh()
        outputs.append(h)
    return torch.stack(outputs), keys, values


def loop_cache_that_starts_empty(xs, h, w):
    keys = xs.new_zeros(BATCH, 0, WIDTH)
    for x in xs:
        keys = torch.cat([keys, (x + h)[:, None]], 1)
        h = cell(x, attend(h, keys, keys), w)
    return h, keys


def loop_caches_of_two_layers_with_heads(xs, h, w):
    caches = [None, None]
    outputs = []
    for x in xs:
        for layer in range(2):
            new = (x @ w + h).view(BATCH, WIDTH, 1, 1).expand(-1, -1, 1, 2)
            past = caches[layer]
            caches[layer] = new if past is None else torch.cat((past, new), dim=-2)
            x = F.scaled_dot_product_attention(new, caches[layer], caches[layer])[:, :, 0, 0]
        h = x.tanh()
        outputs.append(h)
    return torch.stack(outputs)


def loop_cache_in_a_tuple(xs, h, w):
    past = (h[:, None], h[:, None] * 2)
    for x in xs:
        past = tuple(torch.cat([old, (x + h)[:, None]], 1) for old in past)
        h = cell(x, attend(x, *past), w)
    return h, past


def loop_cache_in_a_buffer(xs, h, w):
    cache = xs.new_zeros(BATCH, len(xs), WIDTH)
    for t, x in enumerate(xs):
        cache[:, t] = x + h
        seen = cache[:, : t + 1].clone()
        h = cell(x, attend(h, seen, seen), w)
    return h, cache


def loop_mean_of_a_list(xs, h, w):
    states = [h]
    for x in xs:
        states.append(cell(x, torch.stack(states).mean(0), w))
    return states


def loop_attention_over_a_list(xs, h, w):
    states = []
    for x in xs:
        if states:
            past = torch.stack(states, dim=1)
            h = h + attend(x, past, past)
        h = cell(x, h, w)
        states.append(h)
    return torch.stack(states)


def loop_cat_of_a_list(xs, h, w):
    states = [h[:, None]]
    for x in xs:
        past = torch.cat(states, 1)
        states.append(cell(x, past.amax(1) / past.size(1), w)[:, None])
    return torch.cat(states, 1)


def loop_long_window_of_a_list(xs, h, w):
    states = [h]
    for x in xs:
        states.append(cell(x, torch.stack(states[-40:]).mean(0), w))
    return states


def loop_short_window_of_a_list_that_fills(xs, h, w):
    states = [h]
    for x in xs:
        states.append(cell(x, torch.stack(states[-8:]).mean(0), w))
    return states


def loop_long_lag_in_a_list(xs, h, w):
    states = [h * k for k in range(50)]
    for x in xs:
        states.append(cell(x, states[-1] + states[-50] / 50, w))
    return states


def loop_long_lag_by_the_index(xs, h, w):
    seasons = [h * k / 40 for k in range(40)]
    for t, x in enumerate(xs):
        h = cell(x * seasons[t], h, w)
        seasons.append(0.3 * h + 0.7 * seasons[t])
    return h, torch.stack(seasons)


def loop_list_read_at_half_the_step(xs, h, w):
    states = [h]
    for t, x in enumerate(xs):
        states.append(cell(x, states[t // 2], w))
    return states


def loop_long_lag_in_a_tensor(xs, h, w):
    out = torch.zeros_like(xs)
    for t in range(len(xs)):
        out[t] = cell(xs[t], h + out[t - 45], w)
    return out


def loop_long_window_of_the_output(xs, h, w):
    out = torch.cat([xs[:40], torch.zeros_like(xs)])
    for t, x in enumerate(xs):
        out[t + 40] = cell(x, out[t : t + 40].mean(0), w)
    return out


def loop_window_that_includes_the_next_slot(xs, h, w):
    out = torch.cat([xs[:3], torch.zeros_like(xs)])
    for t, x in enumerate(xs):
        out[t + 3] = cell(x, out[t : t + 4].mean(0), w)
    return out


def loop_ring(xs, h, w):
    ring = xs[:35] * 0.5
    for t, x in enumerate(xs):
        h = cell(x, h + ring[t % 35] + ring[(t - 7) % 35], w)
        ring[t % 35] = h
    return h, ring


def loop_ring_with_delays_from_a_table(xs, h, w):
    ring, delays = xs[:35] * 0.5, [1 + 7 * t % 30 for t in range(len(xs))]
    for t, x in enumerate(xs):
        h = cell(x, ring[(t - delays[t]) % 35].clone(), w)
        ring[t % 35] = h
    return h, ring


def loop_ring_with_a_delay_for_each_unit(xs, h, w):
    ring, delays = xs[:35] * 0.5, torch.tensor([1, 30, 7, 35, 12])
    units = torch.arange(WIDTH)
    for t, x in enumerate(xs):
        h = cell(x, ring[(t - delays) % 35, :, units].T, w)
        ring[t % 35] = h
    return h, ring


def loop_ring_that_is_gathered(xs, h, w):
    ring, delays = (
        xs[:35] * 0.5,
        torch.tensor([1, 30, 7, 35, 12], device=h.device).expand(1, BATCH, WIDTH),
    )
    for t, x in enumerate(xs):
        ring[t % 35] = h
        h = cell(x, ring.clone().gather(0, (t - delays) % 35)[0], w)
    return h


def loop_ring_with_its_position_in_a_tensor(xs, h, w):
    ring, position = xs[:35] * 0.5, torch.tensor(3)
    for x in xs:
        h = cell(x, h + ring[(position + 5) % 35], w)
        ring[position] = h
        position += 1
        position %= 35
    return h, ring, position


def loop_keys_and_values_in_lists(xs, h, w):
    keys, values = [h], [h * 2]
    for x in xs:
        h = cell(x, attend(x, torch.stack(keys, 1), torch.stack(values, 1)), w)
        keys.append(h @ w)
        values.append(h)
    return h


def loop_inputs_so_far(xs, h, w):
    outputs = []
    for t in range(len(xs)):
        past = xs[: t + 1].transpose(0, 1)
        h = cell(xs[t], attend(h, past, past), w)
        outputs.append(h)
    return torch.stack(outputs)


def loop_inputs_to_come(xs, h, w):
    for t in range(len(xs)):
        h = cell(xs[t:].mean(0), h, w)
    return h


def loop_window_that_is_cut_at_the_start(xs, h, w):
    for t in range(len(xs)):
        h = cell(xs[max(0, t - 20) : t + 1].sum(0), h, w)
    return h


def loop_memory_kernel(xs, h, w):
    """A fractional derivative: all earlier states, weighted by their age."""
    weights, states = 1 / torch.arange(1, len(xs) + 1).to(xs), [h]
    for t, x in enumerate(xs):
        memory = torch.einsum("t,tbw->bw", weights[: t + 1].flip(0), torch.stack(states))
        states.append(cell(x, memory, w))
    return states[-1]


def loop_growing_cat_read_at_the_step(xs, h, w):
    path = h[:, None]
    for t, x in enumerate(xs):
        path = torch.cat([path, cell(x, path[:, t], w)[:, None]], 1)
    return path


def loop_positions_of_a_history(xs, h, w):
    history = h[:, None]
    for x in xs:
        length = history.shape[1]
        ages = length - torch.arange(length, dtype=x.dtype, device=x.device)
        recalled = (history * (-ages / length).exp()[:, None]).sum(1)
        history = torch.cat([history, cell(x, recalled / length, w)[:, None]], dim=1)
    return history


def loop_whole_prefix_at_every_step(xs, h, w):
    """As a decoder without a cache does: causal attention among all positions so far."""
    sequence = h[:, None]
    for x in xs[:30]:
        length = sequence.size(1)
        is_later = torch.ones(length, length, dtype=torch.bool, device=x.device).triu(1)
        scores = (sequence @ w @ sequence.mT).masked_fill(is_later, -torch.inf)
        mixed = scores.softmax(-1) @ sequence
        sequence = torch.cat([sequence, cell(x, mixed[:, -1], w)[:, None]], 1)
    return sequence


def loop_attention_weights_are_kept(xs, h, w):
    history, kept = h[:, None], []
    for x in xs:
        weights = (history @ x[..., None]).softmax(1)
        h = cell(x, (weights * history).sum(1), w)
        history = torch.cat([history, h[:, None]], dim=1)
        kept.append(weights)
    return h, kept


def loop_dropout_on_attention(xs, h, w):
    torch.manual_seed(1)
    history = h[:, None]
    for x in xs:
        weights = F.dropout((history @ x[..., None]).softmax(1), 0.3)
        h = cell(x, (weights * history).sum(1), w)
        history = torch.cat([history, h[:, None]], dim=1)
    return h, torch.rand(3)


def loop_sliding_cache(xs, h, w):
    cache = h[:, None]
    for x in xs:
        h = cell(x, attend(x, cache, cache), w)
        cache = torch.cat([cache, h[:, None]], 1)[:, -12:]
    return h, cache


def loop_greedy_tokens(xs, h, w):
    tokens = h.new_zeros(BATCH, 1, dtype=torch.long)
    for x in xs:
        h = cell(x, w[tokens].mean(1) + h, w)
        tokens = torch.cat([tokens, h.argmax(1, keepdim=True)], 1)
    return h, tokens


def loop_cat_several_times_a_step(xs, h, w):
    signal = h[:, :0]
    for x in xs:
        for _ in range(3):
            h = cell(x, h, w)
            signal = torch.cat([signal, h], 1)
    return signal


def loop_far_lags_of_a_cat_that_is_made_twice(xs, h, w):
    past = xs.repeat(3, 1, 1)
    for x in xs:
        whole = torch.cat([past, (piece := h[None])])
        h = cell(x, whole[(slice(-70, -69), 0)] + whole[-3], w)
        past = torch.cat([past, piece])
    return past


def loop_list_as_a_delay_line_with_a_table(xs, h, w):
    line, delays = list(xs[:7].unbind()), list((torch.arange(9) * 5 % 7).int())
    at = phase = 0
    outputs = []
    for x in xs:
        outputs.append(x + line[int((at + delays[phase]) % 7)] @ w)
        at, phase = (at + 1) % 7, (phase + 1) % 9
        line[at] = outputs[-1].tanh()
    return outputs, line


def loop_list_whose_slot_is_read_and_then_written(xs, h, w):
    line = [h] * 5
    for t, x in enumerate(xs):
        line[t % 5] = cell(x, line[t % 5], w)
        h = h + line[t % 5] * line[(t + 2) % 5]
    return h, line


def loop_lists_of_positions(xs, h, w):
    out = torch.zeros_like(xs)
    for t in range(1, len(xs)):
        h = cell(xs[[t]][0] + xs[[t - 1, 0], :].sum(0), h, w)
        out[[t]] = h[None]
    return out


def loop_over_more_lags_than_steps(xs, h, w):
    window = xs.repeat(2, 1, 1)[:40]
    for x in xs:
        lags = []
        for lag in range(40):
            lags.append(window[-1 - lag])
        window = torch.cat([window[1:], cell(x, torch.stack(lags).mean(0), w)[None]])
    return window


def loop_over_several_histories_whose_sizes_are_close(xs, h, w):
    """The source's length is the first witness, so the others' probes could grow alike."""
    source, path, out = xs.repeat(3, 1, 1)[:53], h[:, None], torch.cat([xs[:1], xs, xs])
    for t, x in enumerate(xs):
        h = cell(x, path.flip(1)[:, 0] + path[:, 0], w)
        out[t + 1] = ((source * h).mean(0) + out[t // 3]).tanh()
        path = torch.cat([path, h[:, None]], 1)
    return h, out


def loop_ranges_that_move(xs, h, w):
    states = [h]
    for t in range(1, len(xs)):
        ages = torch.arange(t - 1, -1, -1, dtype=h.dtype, device=h.device)[:, None, None]
        x = xs[torch.arange(t, t + 1)][0] + torch.arange(5 * t, 5 * (t + 1)).to(h).sin()
        states.append(cell(x, (torch.stack(states) * 0.9**ages).sum(0), w))
    return states


def loop_attention_map_and_shapes_are_logged(xs, h, w):
    states, maps, shapes = [h], xs.new_zeros(len(h), len(xs), len(xs)), []
    for t, x in enumerate(xs):
        memory = torch.stack(states, 1)
        weights = (memory @ x[..., None]).softmax(1)
        maps[:, t, : t + 1] = weights[..., 0]
        shapes.append((memory.shape, f"{memory.size()[:2]}", isinstance(memory.shape, torch.Size)))
        states.append(cell(x, (weights * memory).sum(1), w))
    return states, maps, [(shape.numel(), *rest) for shape, *rest in shapes]


def loop_window_of_a_cat_that_is_still_shorter(xs, h, w):
    path = h[:, None]
    for x in xs:
        h = cell(x, path[:, -5:].mean(1) + path.amax(1), w)
        path = torch.cat([path, h[:, None]], 1)
    return path


def loop_table_whose_length_is_the_first_witness(xs, h, w):
    states, table = [h], xs.repeat(3, 1, 1)[:53]
    for t in range(len(xs)):
        mean = torch.stack(states).mean(0)
        states.append(cell(table[t % table.size(0)], mean, w))
    return states


def arguments(steps=STEPS):
    torch.manual_seed(0)
    w = randn(WIDTH, WIDTH, grad=False) / 2
    return randn(steps, BATCH, WIDTH), randn(BATCH, WIDTH), w.requires_grad_()


def test_a_table_of_positions_that_is_shorter_than_any_witness():
    def loop(table, w):
        rows = table[:1] * 2
        for _ in range(20):
            placed = rows + F.embedding(torch.arange(len(rows)), table)
            rows = torch.cat([rows, torch.tanh(placed.mean(0, keepdim=True) @ w)])
        return rows

    assert_fuses(loop, randn(21, WIDTH), randn(WIDTH, WIDTH))
    with pytest.raises(IndexError):
        loopfuse.compile(loop, strict=True)(randn(18, WIDTH), randn(WIDTH, WIDTH))


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
@pytest.mark.one_in(3)
def test_fuses(loop):
    assert_fuses(loop, *arguments())


@pytest.mark.parametrize("loop", cases(globals(), "loop_")[::4])
def test_fuses_without_gradients(loop):
    with torch.no_grad():
        assert_fuses(loop, *(tensor.detach() for tensor in arguments()))


@pytest.mark.parametrize("loop", [loop_attention_over_a_growing_cat, loop_ring])
def test_fuses_with_checkpoints(loop):
    assert_fuses(loop, *arguments(), memory="low")
