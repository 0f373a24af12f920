"""Draws a random cell, the loop around it, its arguments and the settings that it runs under."""

import dataclasses
import math
import random
import textwrap

import torch

from fuzz_expressions import (
    COMPLEX,
    DRAWS,
    ELEMENTWISE,
    GATES,
    HOST_CALLS,
    LINEAR_ALGEBRA,
    MOVES,
    OTHER_NATIVE,
    PRODUCTS,
    REDUCTIONS,
    SCOPE,
    SELECTIONS,
    THRESHOLDS,
    windows,
)

SIZES = [1, 1, 2, 3, 3, 4, 5, 7, 8, 9, 17]
OPTIONAL_PASSES = ["split_rows", "shape_products", "sink_slices", "shape_totals"]
WINDOWS = "windows"  # stands for a template that depends on its operand's shape

# Each sets `t` and `x`: the lines before the loop, its header, and the first lines of its body.
HEADERS = [
    ([], "for t, x in enumerate(xs):", []),
    ([], "for t in range(len(xs)):", ["x = xs[t]"]),
    ([], "for t in reversed(range(len(xs))):", ["x = xs[t - 1]"]),
    (["t = -1"], "while t < len(xs) - 1:", ["t += 1", "x = xs[t]"]),
]
LIST_OUTPUT = "ys = []", "ys.append({y})", "ys"
OUTPUTS = [
    LIST_OUTPUT,
    ("ys = []", "ys.append({y})", "torch.stack(ys)"),
    ("ys = []", "ys += [{y}]", "torch.stack(ys, -1)"),
    ("ys = 0", "ys = ys + {y}", "ys"),
    ("ys = None", "ys = {y}", "ys"),
    ("ys = xs.new_zeros(len(xs), *{shape})", "ys[t] = {y}", "ys"),
]


@dataclasses.dataclass
class Family:
    """Cells of one kind. The large ones reach code that small sizes never do."""

    name: str
    shape: list[int]
    templates: list[str]
    sizes: list[int]
    most_elements: int
    most_lines: int


def small(rng):
    shape = [rng.choice(SIZES) for _ in range(rng.choice([1, 2, 2, 2, 3, 3, 4]))]
    templates = ELEMENTWISE + THRESHOLDS + REDUCTIONS + MOVES + 2 * PRODUCTS + 5 * [WINDOWS]
    return Family("small", shape, templates, SIZES, 20_000, 12)


def empty(rng):
    family = small(rng)
    if rng.random() < 0.5:
        family.shape[rng.randrange(len(family.shape))] = 0
    return dataclasses.replace(family, name="empty", sizes=[0, 0, *SIZES], most_lines=5)


def gates(rng):
    shape = [*rng.choice([[1], [3], [50], [2, 4]]), rng.choice([32, 48, 64, 96, 128, 136])]
    templates = ELEMENTWISE + THRESHOLDS[:4] + 4 * GATES + PRODUCTS
    return Family("gates", shape, templates, [16, 17, 32, 48, 64, 130], 40_000, 6)


def wide(rng):
    width = rng.choice([256, 320, 384, 400, 500, 640, 1000, 1024, 4096, 12_800])
    shape = [*rng.choice([[], [1], [1], [2], [3, 1]]), width]
    # These mix the first axis, so that only the last can give rows.
    mixing = ["{a}.flip(0)", "{a} - {a}.mean(0)", "{a}.reshape(-1, 4).sin().view_as({a})"]
    templates = 2 * ELEMENTWISE + THRESHOLDS + 3 * mixing + rng.choice([[], MOVES + REDUCTIONS])
    return Family("wide", shape, templates, SIZES, 80_000, 6)


def images(rng):
    pixels = rng.choice([[64], [131], [8, 8], [9, 13], [5, 33], [16, 16], [24, 20], [4, 5, 6]])
    shape = [rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 4, 6, 8, 12]), *pixels]
    templates = ELEMENTWISE[:8] + GATES[:1] + MOVES[:1] + MOVES[4:6] + 16 * [WINDOWS]
    return Family("images", shape, templates, SIZES, 40_000, 4)


def heavy(rng):
    """Few rows with much work, which a team of threads shares."""
    matrix = rng.choice([[160, 130], [33, 700], [2500, 9], [7, 3001], [12, 40, 50], [300, 5, 16]])
    templates = ELEMENTWISE + THRESHOLDS + 4 * REDUCTIONS + MOVES + PRODUCTS
    return Family("heavy", [rng.choice([1, 1, 1, 2]), *matrix], templates, SIZES, 130_000, 6)


def narrow(rng):
    """Many rows of a few numbers, which share vectors."""
    shape = [rng.choice([1024, 1025, 1040]), *rng.choice([[1], [2], [3], [5], [2, 2], [3, 1]])]
    templates = ELEMENTWISE + THRESHOLDS + REDUCTIONS + MOVES + PRODUCTS
    return Family("narrow", shape, templates, [1, 2, 3, 4], 8_000, 5)


def fields(rng):
    """The operations of fields beyond gated cells."""
    special = LINEAR_ALGEBRA + COMPLEX + OTHER_NATIVE + SELECTIONS + HOST_CALLS
    templates = 3 * special + ELEMENTWISE + MOVES + PRODUCTS
    return dataclasses.replace(small(rng), name="fields", templates=templates, most_lines=6)


FAMILIES = [small] * 8 + [narrow, empty] + [gates] * 2 + [wide] * 2 + [images] * 4 + [heavy] * 2
FAMILIES += [fields] * 5


@dataclasses.dataclass
class Case:
    seed: int
    family: str
    lines: list[str]
    header: tuple[list[str], str, list[str]]
    output: tuple[str, str, str]
    dtype: torch.dtype
    skips_steps: bool  # every third, in a branch
    loss: list[str]  # the results that it is made of
    memory: str
    threads: int
    skipped_passes: list[str]

    def source(self):
        before, each, after = self.output
        start, loop, prefix = self.header
        step = "\n".join([*self.lines, each])
        step = "if t % 3 != 1:\n" + textwrap.indent(step, "    ") if self.skips_steps else step
        body = textwrap.indent("\n".join([*prefix, step]), "    ")
        results = f"return [h, c, ys], [{', '.join(self.loss)}]"
        function = "\n".join([before, *start, loop, body, f"ys = {after}", results])
        signature = "def run(xs, h, c, weights, mask, counts, singles):\n"
        return signature + textwrap.indent(function, "    ") + "\n"


def tensor(rng, *shape, scale=1.0):
    """Sometimes strided or expanded, and sometimes without a gradient. Exact in float32."""

    def draw(*shape):
        return (scale * torch.randn(shape)).double()

    layout = rng.random()
    if layout < 0.15 and len(shape) > 1:
        value = draw(*shape[::-1]).permute(*reversed(range(len(shape))))
    elif layout < 0.25 and shape:
        value = draw(1, *shape[1:]).expand(shape)
    else:
        value = draw(*shape)
    return value.requires_grad_(rng.random() < 0.8)


def with_special_values(rng, xs):
    special = xs.detach().clone(memory_format=torch.contiguous_format)
    for _ in range(rng.randint(1, 3) if xs.numel() else 0):
        special.view(-1)[rng.randrange(xs.numel())] = rng.choice([math.nan, math.inf, -math.inf])
    return special.requires_grad_(xs.requires_grad)


def with_nan_where_unread(case, xs):
    """At the steps that a branch skips, and at those after all that the loss is made of."""
    steps = list(range(len(xs)))
    is_reversed = "reversed" in case.header[1]
    read = [
        t for t in (steps[::-1] if is_reversed else steps) if not (case.skips_steps and t % 3 == 1)
    ]
    read = read[:3] if case.loss == ["ys[:3]"] else read
    spoiled = xs.detach().clone(memory_format=torch.contiguous_format)
    spoiled[[t - is_reversed for t in steps if t not in read]] = math.nan
    return spoiled.requires_grad_(xs.requires_grad)


def draw_loss(rng, output):
    if output is LIST_OUTPUT and rng.random() < 0.7:
        return rng.choice([["ys[:3]"], ["ys[:3]"], ["ys[1::2]"], ["ys[2]", "c"]])
    return (
        ["h", "c", "ys"] if rng.random() < 0.6 else rng.sample(["h", "c", "ys"], rng.randint(1, 2))
    )


def replace_call(text, replacement):
    """Replace the first `weight(...)`."""
    start, depth = text.index("weight("), 0
    for end in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[end], 0)
        if depth == 0 and text[end] == ")":
            return text[:start] + replacement + text[end + 1 :]
    raise AssertionError(text)


def draw_cell(rng, family, values, others, thresholds):
    """The lines of a step and its weights. Adds the results of the lines to `values`."""
    templates = [t for t in family.templates if thresholds or t not in THRESHOLDS + SELECTIONS]
    templates += len(templates) // 20 * DRAWS if rng.random() < 0.25 else []
    weights, lines = [], []

    def weight(*shape):
        weights.append(tensor(rng, *shape, scale=max(math.prod(shape), 1) ** -0.25))
        return weights[-1]

    wanted = rng.randint(2, family.most_lines)
    while len(lines) < wanted:
        a, b = rng.choice(list(values)[-3:]), rng.choice(list(values))
        d, e = (rng.randrange(max(values[a].dim(), 1)) for _ in "de")
        template = rng.choice(templates)
        if template == WINDOWS:
            template = windows(rng, values[a].shape, thresholds)
        text = template.format(a=a, b=b, d=d, e=e, k=rng.randint(1, 3), n=rng.choice(family.sizes))
        known = len(weights)
        try:
            value = eval(text, {**SCOPE, **values, **others, "t": 1, "weight": weight})
        except (RuntimeError, IndexError, ValueError):
            value = None
        elements = range(0 if 0 in family.sizes else 1, family.most_elements)
        if value is None or value.dtype != torch.float64 or value.numel() not in elements:
            del weights[known:]
            continue
        for number in range(known, len(weights)):
            text = replace_call(text, f"weights[{number}]")
        values[f"v{len(lines)}"] = value
        lines.append(f"v{len(lines)} = {text}")
    return lines, weights


def draw_update(rng, values):
    """The line that sets both states, mostly from values that already have their shapes."""

    def source_for(state):
        names = list(values)[3:]
        alike = [name for name in names if values[name].shape == values[state].shape]
        return rng.choice(alike[-2:] if alike and rng.random() < 0.8 else names)

    if values["h"].shape == values["c"].shape and rng.random() < 0.15:
        return f"h, c = fitted({source_for('h')}, h + c), h"
    return f"h, c = fitted({source_for('h')}, h), fitted({source_for('c')}, c)"


def generate(seed, families=FAMILIES):
    """A case, and its arguments in float64."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    family = rng.choice(families)(rng)
    shape = family.shape
    dtype = rng.choice([torch.float64, torch.float64, torch.float32])
    # A state much larger than the input is recomputed instead of saved.
    input_shape = shape if rng.random() < 0.75 else [*shape[:-1], 1]
    xs = tensor(rng, rng.choice([5, 6, 13] if math.prod(shape) < 5000 else [5, 6]), *input_shape)
    h = tensor(rng, *shape)
    c = tensor(rng, *(shape if rng.random() < 0.7 else [shape[0], rng.choice(family.sizes)]))
    mask, counts, singles = (torch.randn(shape[rng.randrange(len(shape)) :]) for _ in range(3))
    others = {"mask": mask > 0, "counts": (2 * counts).long(), "singles": singles}

    values = {"x": xs[0], "h": h, "c": c}
    lines, weights = draw_cell(rng, family, values, others, thresholds=dtype == torch.float64)
    y = list(values)[-1]
    output = rng.choice([LIST_OUTPUT, *OUTPUTS])
    case = Case(
        seed=seed,
        family=family.name,
        lines=[*lines, draw_update(rng, values)],
        header=rng.choice(HEADERS),
        output=tuple(part.format(y=y, shape=list(values[y].shape)) for part in output),
        dtype=dtype,
        skips_steps=len(xs) > 5 and output[0] != "ys = None" and rng.random() < 0.25,
        loss=draw_loss(rng, output),
        memory=rng.choice(["auto", "auto", "low"]),
        threads=rng.choice([1, 2, 3] if family.name == "small" else [1, 2, 3, 4, 5]),
        skipped_passes=[name for name in OPTIONAL_PASSES if rng.random() < 0.12]
        + ["gains_from_lanes"] * (seed % 2)  # so that rows share vectors wherever they can
        + ["inline_small_products"] * (seed % 3 == 0),
    )
    if case.skips_steps or case.loss == ["ys[:3]"]:
        xs = with_nan_where_unread(case, xs)
    elif rng.random() < 0.1:
        xs = with_special_values(rng, xs)
    return case, [xs, h, c, weights, *others.values()]
