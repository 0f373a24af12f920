"""Random cells in random loops, compared with eager in float64.

    python tests/fuzz.py --cases 5000

A failure is shrunk, and printed as source.
"""

import argparse
import dataclasses
import linecache
import random
import textwrap
import warnings

import torch
import torch.nn.functional as F  # noqa: F401 (the generated code uses it)

import loopfuse
from oracle import assert_same, outcome

SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 17]

# Each takes tensors `a` and `b`, axes `d` and `e` of `a`, and a small count `k`. One that PyTorch
# rejects for the chosen operands is drawn again.
EXPRESSIONS = (
    """
{a} + {b}; {a} - {b}; {a} * {b}; {a} / ({b} * {b} + 1); 0.5 * {a} + t / 8; {a}.tanh(); {a}.sigmoid()
{a}.sin(); ({a} * {a} + 1).log(); {a}.clamp(-2, 2).exp(); F.softplus({a}); F.gelu({a}); {a}.detach()
torch.where({a} > 0.123, {a}, {b}); {a} * ({b} < 0.321); torch.maximum({a}, {b} + 0.017); {a} ** 2
({a} > 0.2).long().cumsum({d}) * 0.25 + {a}; {a} * (t % 3); {a}.sum({d})
{a}.mean({d}, keepdim=True); {a}.sum(); {a}.logsumexp({d}); {a}.softmax({d}); {a}.cumsum({d})
{a}.var({d}, correction=0); {a}.transpose({d}, {e}); {a}.flatten({d}); {a}.unsqueeze({d})
{a}.squeeze({d}); {a}.flip({d}); {a}.roll({k}, {d}); {a}.narrow({d}, 1, {k}); {a}.select({d}, {k})
{a}[..., ::2]; {a}[1::{k}]; {a}.reshape(-1, {k}); {a}.reshape({b}.shape); {a}.expand_as({b})
{a}.repeat_interleave({k}, {d}); torch.cat([{a}, {b}], {d}); torch.stack([{a}, {b}], {d})
{a}.chunk({k}, {d})[-1]; F.pad({a}, ({k}, 1)); {a} @ {b}; {a} @ {b}.mT; {a}.mT @ {b}
{a} @ weight({a}.size(-1), {n}); weight({n}, {a}.size(-2)) @ {a}
F.linear({a}, weight({n}, {a}.size(-1)), weight({n})); {a} * weight(*{a}.shape[{d}:])
{a} + weight(); F.layer_norm({a}, {a}.shape[-1:], eps=0.1)
F.conv1d({a}, weight({k}, {a}.size(1), 3), padding=1)
F.conv2d({a}, weight(2, {a}.size(1), 2, 2), stride={k}, padding=1); F.avg_pool1d({a}, 2, 1)
{a}.index_select({d}, torch.tensor([0, {k}, 0])); {a}.gather({d}, ({a} > 0.123).long())
{a}.scatter_add({d}, ({a} > 0.123).long(), {a}); edited({a}, {d}, {b})
{a}.clone().mul_({b}.detach()); ({a}.sin() if t % 2 else {a} * 0.5)
""".strip()
    .replace("\n", "; ")
    .split("; ")
)

HEADERS = [
    "for t, x in enumerate(xs):",
    "for t in range(len(xs)):\n    x = xs[t]",
    "for t in reversed(range(len(xs))):\n    x = xs[t - 1]",
    "t = -1\nwhile t < len(xs) - 1:\n    t += 1\n    x = xs[t]",
]
OUTPUTS = [
    ("ys = []", "ys.append({y})", "torch.stack(ys)"),
    ("ys = []", "ys += [{y}]", "torch.stack(ys, -1)"),
    ("ys = 0", "ys = ys + {y}", "ys"),
    ("ys = None", "ys = {y}", "ys"),
    ("ys = xs.new_zeros(len(xs), *{shape})", "ys[t] = {y}", "ys"),
]


def edited(a, axis, b):
    a = a.clone()
    a.select(axis, 0).add_(b.mean())
    return a


def fitted(value, like):
    """The value, brought to the shape of a state and into a range that keeps the loop stable."""
    if value.shape != like.shape and value.shape[:1] == like.shape[:1]:
        value = value.reshape(len(like), -1).mean(1).view(-1, *[1] * (like.dim() - 1))
    elif value.shape != like.shape:
        value = value.mean()
    return 0.4 * like + 0.3 * value.tanh()


@dataclasses.dataclass
class Case:
    seed: int
    lines: list[str]
    header: str
    output: tuple[str, str, str]
    memory: str
    threads: int

    def source(self):
        before, each, after = self.output
        *start, loop = self.header.partition("\n    ")[0].split("\n")
        prefix = self.header.partition("\n    ")[2].split("\n    ")
        body = textwrap.indent("\n".join([*prefix, *self.lines, each]), "    ")
        function = "\n".join([before, *start, loop, body, f"return h, c, {after}"])
        return "def run(xs, h, c, weights):\n" + textwrap.indent(function, "    ") + "\n"


def tensor(rng, *shape):
    """Sometimes strided or expanded, and sometimes without a gradient."""
    layout = rng.random()
    if layout < 0.15 and len(shape) > 1:
        value = torch.randn(shape[::-1], dtype=torch.float64).permute(*reversed(range(len(shape))))
    elif layout < 0.25 and shape:
        value = torch.randn(1, *shape[1:], dtype=torch.float64).expand(shape)
    else:
        value = torch.randn(shape, dtype=torch.float64)
    return value.requires_grad_(rng.random() < 0.8)


def arguments(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
    other = shape if rng.random() < 0.6 else [shape[0], rng.choice(SIZES)]
    return (
        rng,
        tensor(rng, rng.choice([5, 6, 13]), *shape),
        tensor(rng, *shape),
        tensor(rng, *other),
    )


def generate(seed):
    rng, xs, h, c = arguments(seed)
    weights, lines = [], []

    def weight(*shape):
        weights.append(tensor(rng, *shape))
        return weights[-1]

    values = {"x": xs[0], "h": h, "c": c}
    wanted = rng.randint(2, 12)
    while len(lines) < wanted:
        a, b = rng.choice(list(values)[-4:]), rng.choice(list(values))
        d, e = (rng.randrange(max(values[a].dim(), 1)) for _ in "de")
        text = rng.choice(EXPRESSIONS).format(
            a=a, b=b, d=d, e=e, k=rng.randint(1, 3), n=rng.choice(SIZES)
        )
        known = len(weights)
        try:
            value = eval(text, {**globals(), **values, "t": 1, "weight": weight})
        except (RuntimeError, IndexError):
            value = None
        is_bad_index = (
            ".long()" in text and "cumsum" not in text and min(values[a].shape or [1]) < 2
        )
        if (
            value is None
            or not 0 < value.numel() < 20_000
            or value.dtype != torch.float64
            or is_bad_index
        ):
            del weights[known:]
            continue
        for number in range(known, len(weights)):
            text = replace_call(text, f"weights[{number}]")
        values[f"v{len(lines)}"] = value
        lines.append(f"v{len(lines)} = {text}")
    y, first, second = list(values)[-1], *(rng.choice(list(values)[3:]) for _ in "hc")
    lines.append(f"h, c = fitted({first}, h), fitted({second}, c)")
    output = tuple(
        part.format(y=y, shape=list(values[y].shape) or "[]") for part in rng.choice(OUTPUTS)
    )
    options = rng.choice(["auto", "auto", "low"]), rng.choice([1, 2, 3])
    return Case(seed, lines, rng.choice(HEADERS), output, *options), [xs, h, c, weights]


def replace_call(text, replacement):
    """Replace the first `weight(...)`."""
    start, depth = text.index("weight("), 0
    for end in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[end], 0)
        if depth == 0 and text[end] == ")":
            return text[:start] + replacement + text[end + 1 :]
    raise AssertionError(text)


def failure(case, args):
    """What goes wrong with the case, or None. One that eager rejects cannot fail."""
    source, scope = case.source(), dict(globals())
    file = f"<fuzz {case.seed} {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    try:
        expected = outcome(scope["run"], args)
    except (RuntimeError, NameError, IndexError):
        return None
    threads = torch.get_num_threads()
    torch.set_num_threads(case.threads)
    try:
        assert_same(outcome(loopfuse.compile(scope["run"], True, case.memory), args), expected)
    except Exception as error:
        return error
    finally:
        torch.set_num_threads(threads)
    return None


def shrink(case, args):
    """Replace each line by a name that it uses, as long as the case still fails."""
    for number in reversed(range(len(case.lines) - 1)):
        target, text = case.lines[number].split(" = ")
        for name in [
            name for name in ["x", "h", "c", *(f"v{i}" for i in range(number))] if name in text
        ]:
            lines = [*case.lines[:number], f"{target} = {name}", *case.lines[number + 1 :]]
            if failure(smaller := dataclasses.replace(case, lines=lines), args):
                case = smaller
                break
    return case


def check(seed):
    """A report, or None if the case is right."""
    case, args = generate(seed)
    if failure(case, args) is None:
        return None
    case = shrink(case, args)
    shapes = [list(t.shape) for t in [*args[:3], *args[3]]]
    return f"seed {seed}, {case.memory}, {shapes}\n{case.source()}{str(failure(case, args))[:600]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    failures = 0
    for seed in range(options.first, options.first + options.cases):
        if report := check(seed):
            failures += 1
            print(report, end="\n\n", flush=True)
    print(f"{options.cases - failures} passed, {failures} failed")
    raise SystemExit(failures > 0)
