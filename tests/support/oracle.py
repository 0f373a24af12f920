"""Compares a compiled model with eager PyTorch in float64: values, gradients and state."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import loopfuse


def randn(*shape, grad=True):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=grad)


def outcome(model, args):
    """The result of a call, and the gradients of a fixed loss on it."""
    result = model(*args)
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    leaves = [
        t
        for t in [*pytree.tree_leaves(args), *parameters]
        if isinstance(t, Tensor) and t.requires_grad
    ]
    outputs = [t for t in pytree.tree_leaves(result) if isinstance(t, Tensor) and t.requires_grad]
    if not outputs:
        return result, []
    loss = sum(
        (t * torch.arange(1, t.numel() + 1).view(t.shape).to(t).cos()).sum() for t in outputs
    )
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
    return result, [
        torch.zeros_like(t) if g is None else g for t, g in zip(leaves, gradients, strict=True)
    ]


def assert_same(actual, expected):
    actual, structure = pytree.tree_flatten(actual)
    expected, expected_structure = pytree.tree_flatten(expected)
    assert structure == expected_structure
    for got, wanted in zip(actual, expected, strict=True):
        assert type(got) is type(wanted)
        if isinstance(wanted, Tensor):
            torch.testing.assert_close(got, wanted, rtol=1e-10, atol=1e-10, equal_nan=True)
            assert got.requires_grad == wanted.requires_grad
        else:
            assert got == wanted


def _compare(model, args, calls, **options):
    eager, compiled = copy.deepcopy(model), loopfuse.compile(copy.deepcopy(model), **options)
    for _ in range(calls):
        expected = outcome(eager, copy.deepcopy(args))
        assert_same(outcome(compiled, copy.deepcopy(args)), expected)


def assert_fuses(model, *args, calls=2, eager_steps=3, **options):
    """Equal to eager, cold and warm, with nearly every step in a kernel."""
    before = loopfuse.stats()
    _compare(model, args, calls, strict=True, **options)
    after = loopfuse.stats()
    assert after.fused_steps > before.fused_steps
    assert after.eager_steps - before.eager_steps <= eager_steps * calls


@contextlib.contextmanager
def fallbacks():
    """Gives a list that gets the text of each FallbackWarning as the block ends."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", loopfuse.FallbackWarning)
        yield messages
    messages += [str(w.message) for w in caught if w.category is loopfuse.FallbackWarning]


@contextlib.contextmanager
def fusing(at_least=1):
    before = loopfuse.stats().fused_steps
    yield
    assert loopfuse.stats().fused_steps - before >= at_least


def fate_when_right(model, *args, calls=3):
    """Asserts that it equals eager. Returns whether any step fused, and whether it warned."""
    before = loopfuse.stats().fused_steps
    with fallbacks() as messages:
        _compare(model, args, calls)
    return {"fuses": loopfuse.stats().fused_steps > before, "warns": bool(messages)}


def assert_same_use(model, use, **options):
    """`use` gives the same with the model compiled as without, from the same seed, and it fuses."""
    torch.manual_seed(0)
    expected = use(model)
    torch.manual_seed(0)
    with fusing():
        assert_same(use(loopfuse.compile(model, strict=True, **options)), expected)


def mostly_large(cases, quick):
    """For `parametrize`: all but the `quick` cases are left to `make test-large`."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]),
            marks=() if case in quick else pytest.mark.large,
        )
        for case in cases
    ]
