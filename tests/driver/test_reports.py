"""Every loop over time either fuses or is reported, and no other loop is."""

import contextlib
import functools
import heapq
import itertools
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import loopfuse
from loop_cases import cases
from loopfuse._driver.entry import MANY_CALLS
from oracle import assert_fuses, assert_same, fallbacks, fusing, randn
from small_models import line_of

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")


def unroll(cell, xs):
    h = xs[0]
    for x in xs:
        h = cell(x, h)
    return h


def plain(x, h):
    return torch.tanh(0.5 * h + x)


def by_strides(x, h):
    return (h + x).as_strided(x.shape, (0, 1)).tanh()


def through_numpy(x, h):
    return torch.from_numpy(np.tanh(h.detach().numpy())) + x


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = 0

    def forward(self, x):
        self.h = by_strides(x, self.h)
        return self.h


# The first release ran these without a word, so `strict=True` only warns of them.


def warns_of_a_long_lag(xs):
    out = {}
    for n, x in enumerate(xs):
        out[n] = torch.tanh(x + 0.5 * out[n - 40]) if n >= 40 else x
    return list(out.values())


def warns_of_a_loop_in_a_generator(xs):
    def states(h):
        for x in xs:
            h = plain(x, h)
            yield h

    return max(states(xs[0]), key=torch.sum)


def warns_of_a_generator_expression(xs):
    cell = Stateful()
    return sum(cell(x) for x in xs)


def warns_of_a_comprehension_with_a_condition(xs):
    h = xs[0]
    return [(h := by_strides(x, h)) for t, x in enumerate(xs) if t != 3]


def warns_of_accumulate(xs):
    return list(itertools.accumulate(xs, by_strides))


def warns_of_a_short_iterator(xs):
    return unroll_items(itertools.chain(xs[:6]), xs[0])


def unroll_items(items, h):
    for x in items:
        h = plain(x, h)
    return h


def warns_of_the_values_of_a_dict(xs):
    return unroll_items(dict(enumerate(xs)).values(), xs[0])


def warns_of_a_layer_for_each_step(xs):
    h = xs[0]
    for t in range(24):
        h = plain(xs[t], (torch.sin, torch.cos, torch.abs)[t % 3](h))
    return h


def warns_under_a_decorator(xs):
    return torch.profiler.record_function("region")(unroll)(by_strides, xs)


def warns_of_a_while_that_stops_fusing(xs):
    h, t = xs[0], 0
    while t < len(xs):
        h = plain(xs[t], h) if t < 20 else by_strides(xs[t], h)
        t += 1
    return h


def warns_under_anomaly_detection(xs):
    with torch.autograd.set_detect_anomaly(True):
        return unroll(plain, xs)


@torch.library.custom_op("loopfuse_tests::unroll", mutates_args=())
def registered(xs: torch.Tensor) -> torch.Tensor:
    h = xs[0]
    for x in xs:
        h = plain(x, h)
    return h


def warns_of_a_loop_in_an_operator(xs):
    return torch.ops.loopfuse_tests.unroll(xs)


def scriptable(xs):
    with torch.no_grad():  # which keeps it in TorchScript
        h = xs[0].clone()
    for x in xs:
        h = torch.tanh(0.5 * h + x)
    return h


def warns_of_torchscript(xs):
    return torch.jit.script(scriptable)(xs)


def warns_of_a_rare_edit_that_no_kernel_can_make(xs):
    h, bias = xs[0], xs[0, 0].clone().expand(2, 3)
    for t, x in enumerate(xs):
        h = plain(x, h) + bias
        if t % 20 == 0:
            bias[0] += 1
    return h


def warns_of_a_dict_by_name_that_is_counted(xs):
    h, log = xs[0], {}
    for t, x in enumerate(xs):
        log[f"h{t}"] = h = plain(x, h) / (1 + len(log))
    return h


ENCODER = nn.TransformerEncoderLayer(3, 1, 4, 0.0, dtype=torch.float64).eval()


def warns_of_an_encoder_with_a_finite_mask(xs):
    h, mask = xs[0], -torch.ones(2, 2, dtype=torch.float64).triu(1)
    with torch.no_grad():
        for x in xs:
            h = ENCODER(h + x, mask)
    return h


class ByStrides(torch.distributions.Normal):
    def log_prob(self, value):
        return super().log_prob(value if value.is_contiguous() else value.contiguous())


def warns_of_a_subclass_that_the_library_calls(xs):
    h = xs[0]
    for x in xs:
        h = torch.distributions.Independent(ByStrides(h, 1.0), 0).log_prob(x).tanh()
    return h


# And these it raised for.


def raises_for_state_in_a_module(xs):
    cell = Stateful()
    return torch.stack([cell(x) for x in xs])


def raises_for_state_that_is_edited(xs):
    h = xs[0].clone()
    for x in xs:
        h.mul_(0.5).add_(x * random.Random(0).random())
    return h


def raises_for_state_in_a_buffer(xs):
    out = xs.clone()
    for t in range(1, len(xs)):
        out[t] = by_strides(xs[t], out[t - 1])
    return out


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("loop", cases(globals(), "warns_") + cases(globals(), "raises_"))
def test_a_time_loop_that_does_not_fuse_is_reported_in_every_way(loop, mode):
    if loop is warns_under_anomaly_detection and mode is torch.inference_mode:
        mode = torch.enable_grad
    with mode():
        xs = randn(100, 2, 3, grad=False)
        with fallbacks() as messages:
            for _ in range(3):
                assert_same(loopfuse.compile(loop)(xs), loop(xs))
        (message,) = messages
        assert f"{__file__}:" in message.partition("\n")[0]
        (report,) = (each for each in loopfuse.explain(loop, xs).loops if not each.fused)
        assert report.file == __file__
        assert report.reason in message
        raises = loop.__name__.startswith("raises_")
        with pytest.raises(loopfuse.CaptureError) if raises else contextlib.nullcontext():
            loopfuse.compile(loop, strict=True)(xs)


@pytest.mark.parametrize("loop", [warns_of_a_long_lag, raises_for_state_in_a_module])
def test_its_steps_are_counted(loop):
    before = loopfuse.stats()
    with fallbacks():
        loopfuse.compile(loop)(randn(100, 2, 3))
    after = loopfuse.stats()
    assert after.eager_steps - before.eager_steps >= 60
    assert after.eager_steps + after.fused_steps - before.eager_steps - before.fused_steps == 100


def test_many_short_runs_are_reported():
    def ragged(items):
        h = items[0].sum()
        for x in items:
            h = plain(x.sum(), h)
        return h

    with pytest.warns(loopfuse.FallbackWarning, match="different shapes"):
        loopfuse.compile(ragged)([randn(1 + t // 3, 1 + t // 3 % 2) for t in range(60)])


LAYERS = nn.ModuleList(nn.Linear(3, 3, dtype=torch.float64) for _ in range(12))


def silent_over_instances(xs):
    lengths, results = torch.arange(2, 22), []
    for i in range(20):
        results.append(xs[: lengths[i], 0].mean(0))
    return torch.stack(results)


def silent_over_instances_with_a_sum(xs):
    total, out = xs.new_zeros(()), torch.zeros_like(xs)
    for i, x in enumerate(xs):
        total = total + x[x > 0].sum()
        out[i] = x * x.max().item()
    return total, out


def silent_over_lags(xs):
    total = torch.zeros_like(xs)
    for lag in range(1, 30):
        total += F.pad(xs[:-lag], (0, 0, 0, 0, lag, 0)) / lag
    return total, [(xs[lag:] * xs[:-lag]).mean() for lag in range(1, 30)]


def silent_over_layers_that_may_be_dropped(xs):
    for i in range(len(LAYERS)):
        if random.random() < 2:
            xs = LAYERS[i](xs)
    return xs


def silent_over_pairs_of_layers(xs):
    for first, second in zip(LAYERS[::2], LAYERS[1::2]):
        xs = first(xs) + second(xs)
    return xs, sum(p.norm() for p in LAYERS.parameters())


def silent_over_levels(xs):
    for level in range(5):
        xs = xs[::2] + xs[: len(xs) // 2 + len(xs) % 2]
    return xs


def silent_without_tensors(xs):
    names = []
    for i in range(100):
        names.append(f"{i}" if i % 2 else str(random.Random(i).random()))
    return len(names)


@pytest.mark.parametrize("loop", cases(globals(), "silent_"))
def test_a_loop_that_is_not_over_time_is_not_reported(loop):
    xs, before = randn(40, 2, 3), loopfuse.stats()
    for strict in (False, True):
        assert_same(loopfuse.compile(loop, strict=strict)(xs), loop(xs))
    assert all(report.fused for report in loopfuse.explain(loop, xs).loops)
    assert loopfuse.stats().eager_steps == before.eager_steps


@contextlib.contextmanager
def managed():
    yield


class Decorating(contextlib.ContextDecorator):
    def __enter__(self):
        return self

    def __exit__(self, *error):
        return False


@pytest.mark.parametrize(
    "decorator",
    [
        managed(),
        Decorating(),
        torch.autocast("cpu", enabled=False),
        torch.profiler.record_function("region"),
        lambda function: managed()(torch.enable_grad()(Decorating()(function))),
    ],
)
def test_a_loop_under_a_decorator_fuses(decorator):
    assert_fuses(functools.partial(decorator(unroll), plain), randn(12, 2, 3))


def fuses_with_a_decorated_cell(xs):
    return unroll(torch.profiler.record_function("cell")(plain), xs)


def fuses_in_reduce(xs):
    return functools.reduce(plain, xs, xs[0]), functools.reduce(plain, xs)


def fuses_in_what_a_generator_calls(xs):
    def results():
        yield unroll(plain, xs)

    return next(results())


def fuses_beside_eval_and_locals(xs):
    h = xs[0]
    for x in xs:
        unused = h
        h = plain(x, h)
    return eval("h + unused"), sorted(locals())


def fuses_in_a_transform(xs):
    return torch.func.grad(lambda xs: unroll(plain, xs).sum())(xs.detach())


def fuses_in_a_functional_call(xs):
    class Holder(nn.Module):
        def forward(self, xs):
            return unroll(plain, xs)

    return torch.func.functional_call(Holder(), {}, (xs,))


@pytest.mark.parametrize("loop", cases(globals(), "fuses_"))
def test_a_loop_behind_other_code_fuses(loop):
    assert_fuses(loop, randn(12, 2, 3))


def test_a_loop_fuses_once_its_delay_line_is_full():
    def comb(xs):
        out = []
        for n, x in enumerate(xs):
            out.append(x + 0.5 * out[n - 20] if n >= 20 else x)
        return torch.stack(out)

    assert_fuses(comb, randn(200, 2), eager_steps=40)


def test_each_new_cause_gets_a_warning_and_a_mended_model_fuses_at_once():
    compiled = loopfuse.compile(unroll)
    for cell in (by_strides, through_numpy):
        with fallbacks() as messages:
            for call in range(60):
                compiled(cell, randn(20 + call, 1 + call, 3, grad=False))
        assert len(messages) == 1
        with fusing(20):
            compiled(plain, randn(20, 2, 3))


def test_a_model_that_a_number_or_a_flag_mends_fuses_at_once():
    @loopfuse.compile
    def loop(xs, lag, logs):
        out = dict(enumerate(xs[:40]))
        for t, x in enumerate(xs, 40):
            out[t] = x + 0.5 * out[t - lag].tanh()
            if logs:
                out[t].stride()
        return out[t]

    xs, no, yes = randn(50, 2), torch.tensor(False), torch.tensor(True)
    for broken in ((40, no), (2, yes)):
        with pytest.warns(loopfuse.FallbackWarning):
            loop(xs, *broken)
        with fusing(50):
            loop(xs, 2 + broken[0] // 40, no)


def test_event_driven_code_is_pointed_to_the_simulator():
    def by_queue(v):
        queue = [(0.1 * i, i % 3) for i in range(20)]
        while queue:
            _, target = heapq.heappop(queue)
            v = 0.9 * v + F.one_hot(torch.tensor(target), 3)
        return v

    def by_earliest(v):
        now = v.new_zeros(())
        while now < 20:
            wait = (1 - v).abs().min() + 0.5
            v, now = (v + wait) % 1, now + wait
            v = v + v[v > 0.9].cumsum(0).sum()
        return v

    for loop in (by_queue, by_earliest):
        with pytest.warns(loopfuse.FallbackWarning, match=r"loopfuse\.events"):
            loopfuse.compile(loop)(randn(3))


def test_a_compiled_cell_with_its_loop_outside_says_so_once():
    cell = loopfuse.compile(nn.RNNCell(3, 3, dtype=torch.float64), strict=True)
    with pytest.warns(loopfuse.FallbackWarning, match="compile the function or module") as caught:
        unroll(cell, randn(3 * MANY_CALLS, 2, 3))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_model_that_has_a_loop_does_not():
    class Model(nn.Module):
        def start(self):
            return 0

        def forward(self, xs):
            return unroll(loopfuse.compile(plain), xs)

    model = loopfuse.compile(Model())
    with fusing():
        for _ in range(2 * MANY_CALLS):
            model.start()
            model(randn(20, 2, 3))


def calls_scriptable(xs):
    return scriptable(xs) * 2


def test_a_scripted_loop_is_reported_at_its_own_line():
    scripted, xs = torch.jit.script(calls_scriptable), randn(30, 3)
    with pytest.warns(loopfuse.FallbackWarning, match="loop in scriptable ") as caught:
        loopfuse.compile(scripted)(xs)
    assert (caught[0].filename, caught[0].lineno) == (__file__, line_of(scriptable, "for x"))


def test_a_loop_that_a_custom_function_is_handed_is_reported():
    class Calling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, loop, xs):
            return loop(xs)

    def handed(xs):
        h = xs[0]
        for x in xs:
            h = plain(x, h)
        return h

    with pytest.warns(loopfuse.FallbackWarning, match="loop in handed "):
        loopfuse.compile(lambda xs: Calling.apply(handed, xs), strict=True)(randn(30, 3))


SCRIPTED = """
import warnings, torch, loopfuse

class Layer(torch.jit.ScriptModule):
    def __init__(self):
        super().__init__()
        self.mix = torch.nn.Linear(3, 3)

    @torch.jit.script_method
    def forward(self, xs):
        with torch.no_grad():
            h = xs[0].clone()
        for t in range(len(xs)):
            h = torch.tanh(xs[t] + self.mix(h))
        return h

layer, xs = Layer(), torch.randn(30, 2, 3)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    compiled = loopfuse.compile(layer, strict=True)
    torch.testing.assert_close(compiled(xs), layer(xs))
advice = [w for w in caught if w.category is loopfuse.FallbackWarning and "JIT=0" in str(w.message)]
print(loopfuse.stats().fused_steps, len(advice))
"""


@pytest.mark.parametrize(("jit", "printed"), [("1", "0 1"), ("0", "30 0")])
def test_the_remedy_for_torchscript_works(tmp_path, jit, printed):
    (tmp_path / "model.py").write_text(SCRIPTED)
    environment = os.environ | {"PYTORCH_JIT": jit}
    output = subprocess.check_output([sys.executable, tmp_path / "model.py"], env=environment)
    assert output.decode().strip() == printed


def test_anomaly_detection_names_the_line():
    def loop(xs):
        h = xs[0]
        for x in xs:
            h = (h * 0 + x * 0).sqrt() * 0
        return h

    with fallbacks(), torch.autograd.set_detect_anomaly(True):
        loss = loopfuse.compile(loop, strict=True)(randn(20, 2)).sum()
        with (
            pytest.warns(UserWarning, match=r"\.sqrt\(\)"),
            pytest.raises(RuntimeError, match="Sqrt"),
        ):
            loss.backward()
