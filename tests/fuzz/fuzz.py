"""Random cells in random loops, compared with eager in float64.

    make fuzz ARGS="--cases 5000"

A failure is shrunk, and printed as source.
"""

import argparse
import collections
import contextlib
import dataclasses
import linecache
import os
import random
import warnings
from unittest import mock

import torch
from torch.utils import _pytree as pytree

import loopfuse
from fuzz_cases import generate
from fuzz_expressions import SCOPE
from oracle import assert_same, fallbacks, outcome
from transforms import TRANSFORMS

# Besides an empty tensor, the only causes for which a case may run in PyTorch.
KNOWN_LIMITS = ["while the state changes its layout"]


def define(case):
    source, scope = case.source(), dict(SCOPE)
    file = f"<fuzz {case.seed} {hash(source)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), scope)
    return scope["run"]


@contextlib.contextmanager
def settings_of(case):
    threads = torch.get_num_threads()
    torch.set_num_threads(case.threads)
    try:
        with mock.patch.dict(os.environ, LOOPFUSE_TEST_SKIP=" ".join(case.skipped_passes)):
            yield
    finally:
        torch.set_num_threads(threads)


def converted(args, dtype):
    def convert(t):
        if t.dtype != torch.float64:
            return t
        return t.detach().to(dtype).requires_grad_(t.requires_grad)

    return pytree.tree_map(convert, args)


class Rejected(Exception):
    """Eager itself raises for the case, which then shows nothing."""


def seeded_outcome(run, args):
    """Every result, the gradients of a loss on some of them, and the next random number."""
    torch.manual_seed(0)
    results = []

    def in_loss(*args):
        everything, chosen = run(*args)
        results.append(everything)
        return chosen

    _, gradients = outcome(in_loss, args)
    h, c, ys = results[0]
    if isinstance(ys, list):  # if any element of a list requires a gradient, all of ours do
        ys = [y.detach() for y in ys]
    return (h, c, ys), gradients, torch.rand(1)


def where_finite(found, *references):
    """Without the gradients that are not finite in a reference: a NaN may come out as infinite."""
    results, gradients, draw = found
    is_finite = [torch.stack(each).isfinite().all(0) for each in zip(*(r[1] for r in references))]
    return results, [gradient[keep] for gradient, keep in zip(gradients, is_finite)], draw


def largest(values):
    finite = values.detach()[values.isfinite()]
    return finite.abs().max().item() if finite.numel() else 0.0


def assert_as_accurate(actual, eager, exact):
    """In float32, the error may be a small multiple of eager's, or of the type's precision."""
    for got, rounded, wanted in zip(*map(pytree.tree_leaves, (actual, eager, exact)), strict=True):
        assert (got.dtype, got.requires_grad) == (rounded.dtype, rounded.requires_grad)
        allowed = 16 * largest(rounded - wanted) + 2e-5 * max(largest(wanted), 1)
        agreed = rounded.isnan() == wanted.isnan()  # eager's gelu(inf) is NaN in float32 only
        got, wanted = got.double()[agreed], wanted.double()[agreed]
        torch.testing.assert_close(got, wanted, rtol=0, atol=allowed, equal_nan=True)


def assert_same_bits(first, second):
    for a, b in zip(pytree.tree_leaves(first), pytree.tree_leaves(second), strict=True):
        assert a.detach().numpy().tobytes() == b.detach().numpy().tobytes(), "two calls differ"


def compiled_outcomes(case, run, args, strict=True):
    """Those of a cold call and a warm one."""
    compiled = loopfuse.compile(run, strict=strict, memory=case.memory)
    try:
        with settings_of(case):
            return seeded_outcome(compiled, args), seeded_outcome(compiled, args)
    except loopfuse.CaptureError as error:
        is_known = case.family == "empty" or any(limit in str(error) for limit in KNOWN_LIMITS)
        if not (strict and is_known):
            raise
    with fallbacks():
        return compiled_outcomes(case, run, args, strict=False)


def check_transform(case, run, args):
    """Under one that the seed picks. Not strict, since many steps do not fuse under all of them."""
    flat, structure = pytree.tree_flatten(args)
    chosen = [i for i, tensor in enumerate(flat) if tensor.requires_grad and tensor.numel() > 0]
    transform = random.Random(case.seed).choice(list(TRANSFORMS.values()))
    if transform.__name__ == "per_sample_gradients" and "linalg.solve(" in case.source():
        return  # eager's own result may then differ from that of a loop over the samples

    def transformed(loop):
        def function(*tensors):
            leaves = dict(enumerate(flat)) | dict(zip(chosen, tensors, strict=True))
            _, in_loss = loop(*pytree.tree_unflatten(leaves.values(), structure))
            return tuple(filter(torch.is_floating_point, pytree.tree_leaves(in_loss)))

        torch.manual_seed(0)
        return pytree.tree_leaves(transform(function, tuple(flat[i].detach() for i in chosen)))

    try:
        expected = transformed(run)
    except Exception:  # eager has no such derivative
        return
    with settings_of(case), fallbacks():
        found = transformed(loopfuse.compile(run, memory=case.memory))
    if all(tensor.isfinite().all() for tensor in expected):
        scale = max(1, *map(largest, expected), 0)
        message = lambda text: f"under {transform.__name__}: {text}"  # noqa: E731
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9 * scale, msg=message)


def failure(case, args):
    """What goes wrong with the case, or None."""
    run, given = define(case), converted(args, case.dtype)
    try:
        exact = seeded_outcome(run, args)
        eager = exact if case.dtype == torch.float64 else seeded_outcome(run, given)
    except (RuntimeError, NameError, IndexError) as error:
        raise Rejected from error
    try:
        first, second = compiled_outcomes(case, run, given)
        compared = [where_finite(each, exact, eager) for each in (first, eager, exact)]
        if case.dtype == torch.float64:
            assert_same(compared[0], compared[2])
        else:
            assert_as_accurate(*compared)
        assert_same_bits(first, second)
        if case.dtype == torch.float64:
            check_transform(case, run, given)
    except Exception as error:
        return error
    return None


def shrink(case, args):
    """Replace each line by a name that it uses, as long as the case still fails."""
    for number in reversed(range(len(case.lines) - 1)):
        target, text = case.lines[number].split(" = ")
        names = ["x", "h", "c", *(f"v{i}" for i in range(number))]
        for name in set(names) & set(compile(text, "", "eval").co_names):
            lines = [*case.lines[:number], f"{target} = {name}", *case.lines[number + 1 :]]
            with contextlib.suppress(Rejected):
                if failure(smaller := dataclasses.replace(case, lines=lines), args):
                    case = smaller
                    break
    return case


def report(case, args):
    """What is wrong with the case, or None if it is right. Raises Rejected."""
    if failure(case, args) is None:
        return None
    case = shrink(case, args)
    shapes = [list(t.shape) for t in pytree.tree_leaves(args)]
    settings = f"{case.dtype}, {case.memory}, {case.threads} threads, without {case.skipped_passes}"
    return f"seed {case.seed}, {settings}, {shapes}\n{case.source()}{failure(case, args)!r:.600}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", loopfuse.FallbackWarning)
    torch.set_num_threads(1)
    counts = collections.Counter()
    for seed in range(options.first, options.first + options.cases):
        case, args = generate(seed)
        before = loopfuse.stats().fused_steps
        try:
            problem = report(case, args)
        except Rejected:
            counts["rejected by eager"] += 1
            continue
        if problem:
            print(problem, end="\n\n", flush=True)
            counts["failed"] += 1
        else:
            counts[case.family if loopfuse.stats().fused_steps > before else "not fused"] += 1
    print(", ".join(f"{name}: {count}" for name, count in counts.most_common()))
    return counts["failed"] > 0


if __name__ == "__main__":
    raise SystemExit(main())
