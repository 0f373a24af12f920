"""Works out a plan's links: what the tensors that leave the loop share, and who else uses them."""

import itertools
from dataclasses import replace
from typing import Any

import torch

from loopfuse._capture.planning.draft import Draft
from loopfuse._errors import Refusal
from loopfuse._plan import sources
from loopfuse._plan.gradient_flow import passes_gradient
from loopfuse._plan.links import Links
from loopfuse._plan.recording import BRANCH


def plan_links(draft: Draft, finals: list[int]) -> Links:
    """`finals` are the tensors that the step leaves in variables."""
    links, recording = _all_links(draft), draft.recording
    leaving = [*finals, *draft.stored]
    _guard_gathered_views(draft, leaving)
    _keep_shared_roots(draft, links, leaving)
    reachable = {tensor: links.aliases_of(tensor, through_views=True) for tensor in leaving}
    linked = links.nexts.keys() | links.branches.keys() | links.views.keys()
    roots = {
        tensor: frozenset(found - (linked - links.sources.keys()))
        for tensor, found in reachable.items()
    }
    used = set().union(*reachable.values())
    links = replace(
        links,
        sources={tensor: source for tensor, source in links.sources.items() if tensor in used},
        branches={tensor: link for tensor, link in links.branches.items() if tensor in used},
        roots=roots,
        finals=sorted(set(finals), key=lambda tensor: recording.root(tensor) != tensor),
    )
    _find_hidden_uses(draft, links, used)
    links.hidden_uses.update(draft.templates.parts)
    return links


def _guard_gathered_views(draft: Draft, leaving: list[int]) -> None:
    """In eager those would show a later edit of the user's tensor."""
    memories = draft.recorder.memories
    kept = {memory for tensor in leaving for memory in memories(tensor)}
    users = draft.recorder.variables - draft.nexts.keys()
    for view in draft.interpreter.gathered_views:
        if draft.recording.root(view) in kept and not users.isdisjoint(memories(view)):
            reason = "the step keeps a view of a tensor, at a position that it has computed"
            raise Refusal(reason, "keep a clone", only_warns=True)


def _all_links(draft: Draft) -> Links:
    links, recording = Links(), draft.recording
    conditions = draft.conditions()
    for call in recording.calls:
        if call.name == BRANCH:
            condition, yes, no = call.operands()
            links.branches[call.results[0]] = conditions[condition], yes, no
        elif call.is_replayed:
            views = (result for result in call.results if recording.root(result) != result)
            links.views.update({view: (call, next(call.operands())) for view in views})
    links.nexts.update({old: new for old, new in draft.nexts.items() if old not in draft.edited})
    for tensor, (_, source) in draft.sources.items():
        if sources.is_users(source) and tensor not in draft.edited:
            links.sources[tensor] = source
    for buffer, base in draft.bases.items():
        for entry in buffer.entries.values():
            tensor = draft.index(entry.value)
            links.sources[tensor] = sources.Elements(base, entry.position, entry.mask)
            links.nexts.pop(tensor, None)
            links.views.pop(tensor, None)
    return links


def _overlap(draft: Draft, first: int, second: int) -> bool:
    """Of two views of one tensor."""
    a, b = draft.recorder.sample(first), draft.recorder.sample(second)
    size = a.untyped_storage().nbytes() // a.element_size()
    marks = torch.zeros(size, dtype=torch.bool, device="cpu")
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return bool(marks.as_strided(b.shape, b.stride(), b.storage_offset()).any())


def _keep_shared_roots(draft: Draft, links: Links, leaving: list[int]) -> None:
    """A view that shares elements with another result is made from the tensor that it views."""
    root = draft.recording.root
    stored = set().union(
        *(links.aliases_of(tensor, through_views=False) for tensor in draft.stored)
    )
    results = stored.union(*(links.aliases_of(tensor, through_views=False) for tensor in leaving))
    for view, other in itertools.product(results & links.views.keys(), stored):
        base = root(view)
        is_fresh = not links.is_linked(base) and base not in draft.recorder.inputs
        is_pair = view != other and root(other) == base
        if is_pair and is_fresh and base not in draft.uses and _overlap(draft, view, other):
            draft.uses[base] += 1


def _find_hidden_uses(draft: Draft, links: Links, tensors: set[int]) -> None:
    recording = draft.recording
    calls = recording.calls_needed_for([*draft.nexts.values(), *draft.uses])
    operands: set[Any] = set()
    for call in calls:
        if passes_gradient(call, recording):
            operands.update(tensor for tensor in call.operands() if tensor != call.target)
    copied = {tensor for tensor, count in draft.uses.items() if count > draft.stored.count(tensor)}
    links.hidden_uses_at_end.update(tensors & (operands | copied))
    for tensor in operands | copied:
        links.hidden_uses.update(links.aliases_of(tensor, through_views=False) & tensors)
