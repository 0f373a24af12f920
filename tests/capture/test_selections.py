"""Loops over a batch that shrinks, or over the rows that a mask picks. Each `loop_*` fuses."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_padded_sequence

from loop_cases import cases, cell
from oracle import assert_fuses, randn

LENGTHS = [24, 24, 19, 11, 10, 3]
SIZES = [sum(length > t for length in LENGTHS) for t in range(LENGTHS[0])]


def loop_over_a_packed_sequence(xs, h, w):
    packed, outputs = pack_padded_sequence(xs, LENGTHS), []
    for x in packed.data.split(packed.batch_sizes.tolist()):
        h = cell(x, h[: len(x)], w)
        outputs.append(h)
    return torch.cat(outputs), h


def loop_with_an_offset_into_packed_data(xs, h, w):
    data, sizes, _, _ = pack_padded_sequence(xs, LENGTHS)
    offset, outputs = 0, []
    for size in sizes:
        h = cell(data[offset : offset + size], h[:size], w)
        offset += size
        outputs.append(h)
    return torch.cat(outputs)


def loop_with_python_offsets(xs, h, w):
    data = pack_padded_sequence(xs, LENGTHS).data
    offset, outputs = 0, []
    for size in SIZES:
        h = cell(data[offset : offset + size], h[:size], w)
        offset += size
        outputs.append(h)
    return torch.cat(outputs)


def loop_that_keeps_the_rows_that_have_ended(xs, h, w):
    for x, alive in zip(xs, SIZES):
        h = torch.cat([cell(x[:alive], h[:alive], w), h[alive:]])
    return h


def loop_that_sets_the_ended_rows_aside(xs, h, w):
    ended, outputs = [], []
    for x, alive in zip(xs, SIZES):
        if alive < len(h):
            ended.append(h[alive:])
            h = h[:alive]
        h = cell(x[:alive], h, w)
        outputs.append(h)
    return torch.cat(outputs), torch.cat([h, *reversed(ended)])


def loop_that_fills_the_live_rows(xs, h, w):
    """As image captioning does."""
    out = torch.zeros_like(xs)
    for t in range(max(LENGTHS)):
        alive = sum([length > t for length in LENGTHS])
        h = cell(xs[t, :alive], h[:alive], w)
        out[t, :alive, :] = h @ w
    return out


def loop_that_assigns_the_live_rows(xs, h, w):
    for t, alive in enumerate(SIZES):
        new = cell(xs[t][:alive], h[:alive], w)
        h = h.clone()
        h[:alive] = new
    return h


def loop_backwards_over_a_batch_that_grows(xs, h, w):
    state, outputs = h[: SIZES[-1]], []
    for t in reversed(range(len(SIZES))):
        state = torch.cat([state, h[len(state) : SIZES[t]]])
        state = cell(xs[t, : SIZES[t]], state, w)
        outputs.append(state)
    return torch.cat(outputs[::-1])


def loop_with_a_mask_by_length(xs, h, w):
    lengths, outputs = torch.tensor(LENGTHS[::-1], device=h.device), []
    for t, x in enumerate(xs):
        active = t < lengths
        h = h.clone()
        h[active] = cell(x[active], h[active], w)
        outputs.append(h)
    return outputs


def loop_with_a_mask_by_the_state(xs, h, w):
    for x in xs:
        done = h.sum(1) > 1
        new = h.clone()
        new[~done] = cell(x[~done], h[~done], w)
        h = new * 0.9
    return h


def loop_with_a_loss_over_the_live_rows(xs, h, w):
    loss = 0
    for x, alive in zip(xs, SIZES):
        h = cell(x, h, w)
        loss = loss + F.mse_loss(h[:alive], x[:alive]) + h[:alive].amax()
    return loss


def loop_with_a_sum_over_a_mask(xs, h, w):
    total = xs.new_zeros(())
    for x in xs:
        h = cell(x, h, w)
        total = total + h[x > 0].sqrt().nan_to_num().detach().sum() + x[x > 0].log().sum()
    return total, h


def loop_with_dropout_on_the_live_rows(xs, h, w):
    torch.manual_seed(1)
    outputs = []
    for x, alive in zip(xs, SIZES):
        h = F.dropout(cell(x[:alive], h[:alive], w), 0.3)
        outputs.append(h)
    return outputs, torch.rand(3)


def loop_with_nan_in_the_padding(xs, h, w):
    is_padding = torch.arange(len(xs))[:, None] >= torch.tensor(LENGTHS)
    xs, outputs = xs.masked_fill(is_padding[..., None].to(xs.device), torch.nan), []
    for x, alive in zip(xs, SIZES):
        h = cell(x[:alive] @ w, h[:alive], w)
        outputs.append(h.sum(0))
    return torch.stack(outputs)


def loop_with_elements_and_positions_of_a_mask(xs, h, w):
    for x in xs:
        rows, columns = torch.where(x > h)
        h = cell(x, h, w).index_put((rows, columns), w[0, columns])
        h = h + x.masked_select(h > 0).sum() / 20
    return h


def loop_with_indices_of_the_live_rows(xs, h, w):
    lengths = torch.tensor(LENGTHS[::-1], device=h.device)
    for t, x in enumerate(xs):
        rows = (t < lengths).nonzero().squeeze(1)
        h = h.index_copy(0, rows, cell(x[rows], h.index_select(0, rows), w))
    return h


def arguments():
    torch.manual_seed(0)
    w = randn(5, 5, grad=False) / 2
    return randn(LENGTHS[0], len(LENGTHS), 5), randn(len(LENGTHS), 5), w.requires_grad_()


@pytest.mark.parametrize("loop", cases(globals(), "loop_"))
@pytest.mark.one_in(2)
def test_fuses(loop):
    assert_fuses(loop, *arguments(), eager_steps=4)


@pytest.mark.parametrize("loop", cases(globals(), "loop_")[::4])
def test_fuses_without_gradients(loop):
    with torch.no_grad():
        assert_fuses(loop, *(tensor.detach() for tensor in arguments()), eager_steps=4)


def test_a_distribution_checks_the_selected_entries_of_a_reshaped_element():
    def loop(xs, labels, h):
        loss = 0
        for t in range(len(xs)):
            h = torch.tanh(h + xs[t].unsqueeze_(0).clone()[0])
            is_known = labels[t] > -0.5
            normal = torch.distributions.Normal(h[is_known], h.exp()[is_known])
            loss = loss - normal.log_prob(labels[t][is_known]).mean()
        return loss

    assert_fuses(loop, randn(20, 12, grad=False), randn(20, 12, grad=False), randn(12))
