"""What a step does that a transform around the loop would treat otherwise than its kernel."""

from loopfuse._capture.tracing.recorder import Recorder
from loopfuse._errors import Refusal
from loopfuse._plan.effects import Overwrite, OverwriteEach
from loopfuse._plan.plan import Plan


def require_transformable(plan: Plan, recorder: Recorder) -> None:
    if recorder.transforms.maps and plan.draws:
        raise Refusal(
            "the step draws random numbers under vmap", "draw them before the loop, for all steps"
        )
    if not recorder.transforms.has_tangents:
        return
    if recorder.differentiates:
        raise Refusal("the step takes a derivative of its own under forward mode", "use `backward`")
    # Tangents pass through `no_grad`, which a kernel cannot tell from `detach`.
    calls = (call for call in plan.recording.calls if call.is_replayed)
    untracked = next((call for call in calls if not call.grad_enabled), None)
    edits_unseen = any(
        isinstance(edit, OverwriteEach) or (isinstance(edit, Overwrite) and edit.is_statistic)
        for edit in plan.edits
    )
    if untracked is not None or edits_unseen or recorder.with_new_data:
        raise Refusal(
            "under forward mode, the step computes or edits something with gradients off",
            "use `detach` in the place of `no_grad` and `.data`",
            None if untracked is None else untracked.line,
        )
