"""Which inputs of a loop eager's backward would read too.

A user may refill any other input before backward, even through NumPy, where autograd cannot see
it. So if a backward kernel reads one to recompute a value, it gets a copy.
"""

from collections.abc import Iterable

from loopfuse._plan.recording import Call, Input, Recording, Ref, Role

# The arguments of a product. Each is saved if the other needs a gradient.
_FACTORS = {
    "aten::addmm": ("mat1", "mat2"),
    "aten::addmv": ("mat", "vec"),
    "aten::baddbmm": ("batch1", "batch2"),
    "aten::bmm": ("self", "mat2"),
    "aten::convolution": ("input", "weight"),
    "aten::mm": ("self", "mat2"),
    "aten::mul": ("self", "other"),
    "aten::mv": ("self", "vec"),
}


def saved_by_eager(
    recording: Recording, calls: list[Call], inputs: list[Input], with_gradient: Iterable[int]
) -> set[int]:
    """Those that it surely saves, when the inputs `with_gradient` need one."""
    active, known = recording.dependents(with_gradient), -1
    while len(active) > known:
        known = len(active)
        carries = {i.tensor for i in inputs if i.role == Role.CARRY and i.next in active}
        active = recording.dependents(active | carries)
    saved = set()
    for call in calls:
        factors = [call.arguments[name] for name in _FACTORS.get(call.name, ())]
        if call.grad_enabled and all(isinstance(factor, Ref) for factor in factors):
            pairs = zip(factors, factors[::-1], strict=True)
            saved |= {recording.root(one.index) for one, other in pairs if other.index in active}
    return saved
