"""Checks that nothing can tell a merged list or object from the two that it stands for."""

from collections import Counter
from typing import Any

from loopfuse._capture.planning.draft import Draft
from loopfuse._capture.tracing.compounds import parts_of
from loopfuse._capture.tracing.world import World
from loopfuse._errors import Refusal


def _has_changed(world: World, value: Any, before: list[tuple[Any, Any]]) -> bool:
    now = parts_of(world, value) or []
    return [(key, id(part)) for key, part in now] != [(key, id(part)) for key, part in before]


def guard_merges(draft: Draft) -> None:
    """Call it once all that outlasts the step has a template."""
    world, is_base = draft.world, draft.interpreter.buffers.is_base
    for merge in world.merges:
        pairs = zip(merge.objects, merge.parts, strict=True)
        if any(is_base(value) or _has_changed(world, value, parts) for value, parts in pairs):
            raise Refusal(
                "which list or object an edit reaches depends on the step",
                "make a new one, in the place of the edit",
            )
    # By how many ways each object outlasts the step. A side may itself be merged, earlier.
    ways = Counter(
        {id(v): 1 for m in world.merges for v in m.objects if draft.templates.describes(v)}
    )
    for merged, *sides in (merge.objects for merge in reversed(world.merges)):
        for side in sides if ways[id(merged)] else []:
            ways[id(side)] += 1
            if ways[id(side)] > 1 or world.is_outside(side):
                raise Refusal(
                    "some steps make a new list or object, and others keep one that is shared",
                    "make a new one on both sides of the `if`, or use a tuple",
                )
