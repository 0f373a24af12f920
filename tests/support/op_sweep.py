"""Puts each differentiable op of PyTorch's OpInfo database on a recurrence, against eager.

Values and gradients are compared in float64, on OpInfo's samples and again with their elements
rounded, so that many tie. Exits with an error if any op is wrong.
"""

import argparse
import collections
import functools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from types import CellType, FunctionType

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import loopfuse
from small_models import line_of
from transforms import TRANSFORMS

STEPS = 4
NATIVE, HOST_CALL, REFUSED, WRONG = "native", "host call", "refused", "WRONG"


def differentiable_ops():
    return {
        op.full_name: op
        for op in op_db
        if op.supports_autograd and torch.float64 in op.supported_dtypes("cpu")
    }


def call_unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def as_users_code(function):
    """OpInfo wraps some ops in functions of its own, which would count as library code."""
    if not isinstance(function, FunctionType) or "torch.testing" not in function.__module__:
        return function
    variables = function.__globals__ | {"__name__": __name__, "wrapper_set_seed": call_unseeded}
    cells = tuple(CellType(as_users_code(c.cell_contents)) for c in function.__closure__ or ())
    return FunctionType(function.__code__, variables, None, function.__defaults__, cells)


def is_float(value):
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def moved(value, scale, nudge):
    if isinstance(value, list | tuple):
        return [moved(part, scale, nudge) for part in value]
    return value * scale + nudge if is_float(value) else value


def as_real(tensor):
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return tensor.double() if tensor.is_floating_point() else tensor


def unchanged(result):
    return result


def magnitudes(results):
    return [result.abs() for result in results]


def bounded_mean(tensor):
    return tensor.double().nan_to_num(0, 0, 0).clamp(-9, 9).mean()


def recurrence(calls, state, scales):
    """Each op's first argument depends on the state, and the state on all of its results.

    The nudge is exactly zero, so that both sides see the same bits and break ties alike.
    """
    history = []
    for scale in scales:
        nudge, results = state - state.detach(), []
        for function, first, args, kwargs, settle in calls:
            result = settle(function(moved(first, scale, nudge), *args, **kwargs))
            parts = result if isinstance(result, list | tuple) else [result]
            results += [as_real(part) for part in parts if part is not None and part.numel() > 0]
        state = 0.9 * state + sum(map(bounded_mean, results))
        history.append(results)
    return state, history


def outcome(run, calls):
    torch.manual_seed(0)
    state = torch.zeros((), dtype=torch.float64, requires_grad=True)
    scales = torch.linspace(1, 0.98, STEPS, dtype=torch.float64)
    results = pytree.tree_leaves(run(calls, state, scales))
    leaves = [state, *(t for t in pytree.tree_leaves(calls) if is_float(t) and t.requires_grad)]
    loss = sum((result * torch.randn(result.shape).double()).sum() for result in results)
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True)


def transformed_outcome(transform, run, calls):
    """As `outcome`, with what the transform gives in the place of the gradients."""
    flat, structure = pytree.tree_flatten(calls)
    chosen = [i for i, leaf in enumerate(flat) if is_float(leaf) and leaf.requires_grad]
    scales = torch.linspace(1, 0.98, STEPS, dtype=torch.float64)

    def function(state, *tensors):
        leaves = dict(enumerate(flat)) | dict(zip(chosen, tensors, strict=True))
        results = run(pytree.tree_unflatten(leaves.values(), structure), state, scales)
        return tuple(filter(is_float, pytree.tree_leaves(results)))

    torch.manual_seed(0)
    xs = torch.zeros((), dtype=torch.float64), *(flat[i].detach() for i in chosen)
    return [], pytree.tree_leaves(TRANSFORMS[transform](function, xs))


def suits_eager(call):
    try:
        results, gradients = outcome(recurrence, [call])
    except Exception:
        return False
    return len(results) > 1 and all(g.layout == torch.strided for g in gradients)


def with_ties(value):
    if not is_float(value) or not value.requires_grad or value.layout != torch.strided:
        return value
    return (value.detach() / 4).round().mul(4).requires_grad_()


def chosen_calls(op, count):
    """Samples from all over the op's list, without those that eager itself rejects."""
    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
    # Eigenvectors have a gradient only through what their phases do not change.
    settle = magnitudes if op.name == "linalg.eig" else unchanged
    calls = [(as_users_code(op.op), s.input, s.args, s.kwargs, settle) for s in samples]
    calls = [
        call
        for call in calls
        if any(map(is_float, pytree.tree_leaves(call[1])))
        and all(t.numel() > 0 for t in pytree.tree_leaves(call) if isinstance(t, Tensor))
    ]
    # An op along an axis of a single number says little about the op.
    calls = [c for c in calls if not isinstance(c[1], Tensor) or c[1].numel() > 1] or calls
    spread = calls[:: max(len(calls) // count, 1)]
    return [*filter(suits_eager, spread)][:count] or [*filter(suits_eager, calls)][:1]


def difference(got, wanted):
    """Empty if there is none. Where eager's gradient is not finite, ours may be anything."""
    for kind, ours, theirs in zip(("value", "gradient"), got, wanted, strict=True):
        for a, b in zip(ours, theirs, strict=True):
            is_finite = b.isfinite()
            size = b[is_finite].abs().max().item() if is_finite.any() else 0
            tolerance = 1e-9 if b.dtype != torch.float32 else 1e-5
            if kind == "gradient":
                a, b = a[is_finite], b[is_finite]
            try:
                torch.testing.assert_close(
                    a, b, rtol=tolerance, atol=tolerance * max(size, 1) / 100, equal_nan=True
                )
            except AssertionError as error:
                return f"a {kind}: {' '.join(str(error).split())}"
    return ""


def difference_for(transform, compiled, calls):
    if transform is None:
        return difference(outcome(compiled, calls), outcome(recurrence, calls))
    try:
        wanted = transformed_outcome(transform, recurrence, calls)
    except Exception:  # eager has no such derivative
        return ""
    return difference(transformed_outcome(transform, loopfuse.compile(recurrence), calls), wanted)


def cause_in(message):
    return message.partition("Cause: ")[2].partition("\n")[0]


def judge(calls, transform):
    compiled = loopfuse.compile(recurrence, strict=True)
    start = torch.zeros((), dtype=torch.float64, requires_grad=True)
    scales = torch.ones(STEPS, dtype=torch.float64)
    try:
        reports = loopfuse.explain(compiled, calls, start, scales).loops
    except loopfuse.CaptureError as error:
        return REFUSED, cause_in(str(error))
    report = next(each for each in reports if each.line == line_of(recurrence, "in scales:"))
    if not report.fused:
        return REFUSED, cause_in(report.reason)
    if wrong := difference_for(transform, compiled, calls):
        return WRONG, wrong
    tied = [pytree.tree_map(with_ties, call) for call in calls]
    tied = [new if suits_eager(new) else old for new, old in zip(tied, calls, strict=True)]
    # Not strict: rounding may leave a matrix all but singular, which is PyTorch's to judge.
    if wrong := difference_for(transform, loopfuse.compile(recurrence), tied):
        return WRONG, f"at ties, {wrong}"
    hosted = dict.fromkeys(call.split()[0] for call in report.host_calls)
    return (HOST_CALL if hosted else NATIVE), ", ".join(hosted)


def check_op(name, samples=4, transform=None):
    """The verdict, and what explains it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (calls := chosen_calls(differentiable_ops()[name], samples)):
            return REFUSED, "no sample runs on a recurrence in eager"
        try:
            return judge(calls, transform)
        except Exception as error:
            return WRONG, f"it raises {error!r}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of ops; by default, all")
    parser.add_argument("--samples", type=int, default=4, help="for each op, at most")
    parser.add_argument("--transform", choices=TRANSFORMS, help="in the place of a gradient")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.names) - differentiable_ops().keys():
        parser.error(f"OpInfo has no differentiable op named {', '.join(sorted(unknown))}")
    names, counts = options.names or list(differentiable_ops()), collections.Counter()
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, context, torch.set_num_threads, (1,)) as pool:
        check = functools.partial(check_op, samples=options.samples, transform=options.transform)
        verdicts = pool.map(check, names)
        for name, (verdict, why) in zip(names, verdicts, strict=True):
            counts[verdict] += 1
            print(f"{name:45} {verdict:10} {why}".rstrip(), flush=True)
    print(", ".join(f"{counts[each]} {each}" for each in (NATIVE, HOST_CALL, REFUSED, WRONG)))
    sys.exit(counts[WRONG] > 0)


if __name__ == "__main__":
    main()
