"""The advice in a warning, followed to the letter, gives a loop that fuses.

Each case has a step that is refused, words from its advice, and the step that they lead to.
"""

import re
import textwrap

import pytest

import loopfuse
from oracle import assert_fuses, fallbacks, randn

FRAME = """
import random
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

def run(xs):
    h, log = xs[0] * 1, []
    {before}
    for t, x in enumerate(xs):
        {step}
    {after}
    return h
"""

CASES = {
    "writing to a file": (
        {
            "before": "import io; file = io.StringIO()",
            "step": "h = (h + x).tanh(); file.write('.')",
        },
        "out of the loop",
        {
            "before": "import io; file = io.StringIO()",
            "step": "h = h + x",
            "after": "file.write('.')",
        },
    ),
    "the system's random numbers": (
        {"before": "r = random.SystemRandom()", "step": "h = (h + x * r.random()).tanh()"},
        "into a list before the loop",
        {"before": "r = [0.1 * i for i in range(50)]", "step": "h = (h + x * r[t]).tanh()"},
    ),
    "NumPy on the state": (
        "h = torch.from_numpy(np.tanh(h.detach().numpy())) + x",
        "keep the number as a tensor",
        "h = torch.tanh(h) + x",
    ),
    "a rounded number from the state": (
        "h = (x + round(h.mean().item(), 1)).tanh()",
        "keep the number as a tensor",
        "h = (x + h.mean().round(decimals=1)).tanh()",
    ),
    "selecting by a mask": (
        "h = (x + h[h > 0].cumsum(0).amax()).tanh()",
        "torch.where",
        "h = (x + torch.where(h > 0, h, 0).flatten().cumsum(0).amax()).tanh()",
    ),
    "strides": (
        "h = (x + h.as_strided((3, 1), (4, 1))).tanh()",
        "use `unfold`, `view` or slicing",
        "h = (x + h[:, :1]).tanh()",
    ),
    "a dtype with no kernel": (
        "h = h.detach().to(torch.float8_e5m2).double() * 0.5 + x",
        "use float32",
        "h = h.detach().float().double() * 0.5 + x",
    ),
    "backward in the step": (
        "y = h.detach().requires_grad_(); y.sin().sum().backward(); h = y.grad + x",
        "take that derivative with `torch.autograd.grad`",
        "y = h.detach().requires_grad_(); h = torch.autograd.grad(y.sin().sum(), y)[0] + x",
    ),
    "a derivative through earlier steps": (
        {
            "before": "w = h",
            "step": "h = x + torch.autograd.grad((h * w).sin().sum(), w, retain_graph=True)[0]",
        },
        "use torch.func.grad",
        {"before": "w = h", "step": "h = x + torch.func.grad(lambda v: (h * v).sin().mean())(w)"},
    ),
    "retain_grad": (
        "h = (h + x).tanh(); h.retain_grad()",
        "call `retain_grad` on the elements after the loop",
        {"step": "h = (h + x).tanh(); log.append(h)", "after": "for y in log: y.retain_grad()"},
    ),
    "a backward hook": (
        {
            "before": "f = nn.Tanh(); f.register_full_backward_hook(lambda *a: None)",
            "step": "h = f(h + x)",
        },
        "make it a forward hook",
        {
            "before": "f = nn.Tanh(); f.register_forward_hook(lambda f, x, y: log.append(y))",
            "step": "h = f(h + x)",
        },
    ),
    "a long lag": (
        {
            "before": "log = dict(enumerate(xs[:40]))",
            "step": "h = x + log[t].sin(); log[t + 40] = h",
        },
        "use `ring[t % lag]`",
        {
            "before": "ring = xs[:40] * 1",
            "step": "h = x + ring[t % 40].clone().sin(); ring[t % 40] = h",
        },
    ),
    "the whole history": (
        {"before": "log = [h]", "step": "h = (x + sum(log)).tanh(); log.append(h)"},
        "keep a running total",
        {"before": "total = h", "step": "h = (x + total).tanh(); total = total + h"},
    ),
    "a dict that is looked through": (
        {"before": "log = {}", "step": "h = (h + x * (len(log) > 0)).tanh(); log[t] = h"},
        "append the values to a list",
        "h = (h + x * (len(log) > 0)).tanh(); log.append(h)",
    ),
    "an iterator": (
        {"before": "gains = iter(xs)", "step": "h = (h + x * next(gains)).tanh()"},
        "index a tensor",
        "h = (h + x * xs[t]).tanh()",
    ),
    "a draw with no rule": (
        "h = (h + x + torch.rrelu(x.detach(), training=True) * 0).tanh()",
        "draw them before the loop",
        {
            "before": "n = [torch.rrelu(x.detach(), training=True) for x in xs]",
            "step": "h = (h + x + n[t] * 0).tanh()",
        },
    ),
}


def loop_of(parts, path):
    parts = {"before": "", "after": ""} | (parts if isinstance(parts, dict) else {"step": parts})
    path.write_text(textwrap.dedent(FRAME.format(**parts)))
    namespace = {}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    return namespace["run"]


@pytest.mark.parametrize(("refused", "words", "mended"), CASES.values(), ids=CASES)
def test_following_the_advice_fuses(tmp_path, refused, words, mended):
    xs = randn(50, 3, 4)
    with fallbacks() as messages:
        loopfuse.compile(loop_of(refused, tmp_path / "refused.py"))(xs)
    (message,) = messages
    assert words in re.search("To fuse it, .*", message)[0]
    assert set(re.findall(r"(/[^:\s]*):\d+", message)) == {str(tmp_path / "refused.py")}
    assert_fuses(loop_of(mended, tmp_path / "mended.py"), xs, calls=1)
