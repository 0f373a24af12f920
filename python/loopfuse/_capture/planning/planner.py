"""Turns a recorded step into a plan: its inputs, its checks and its effects."""

import operator
from typing import Any

from torch import Tensor

from loopfuse._capture.planning import templates
from loopfuse._capture.planning.buffer_plan import (
    gather_instead,
    guard_copied_containers,
    guard_lasting_views,
    keeps_copied_container,
    plan_buffer,
)
from loopfuse._capture.planning.carries import find_carries
from loopfuse._capture.planning.derivative_plan import plan_derivatives
from loopfuse._capture.planning.draft import Draft, describe_value
from loopfuse._capture.planning.growing import guard_growing_tensors
from loopfuse._capture.planning.guards import compile_guard, compile_picks, particulars_of
from loopfuse._capture.planning.late_plan import (
    guard_lent_tensors,
    guard_written_arrays,
    late_values,
    most_steps,
    plan_late_values,
)
from loopfuse._capture.planning.layout_plan import plan_layouts
from loopfuse._capture.planning.link_plan import plan_links
from loopfuse._capture.planning.merge_plan import guard_merges
from loopfuse._capture.planning.pick_plan import UNLIKE_OBJECTS, plan_picks
from loopfuse._capture.planning.sized_plan import close_histories, guard_sizes, mark_sized_calls
from loopfuse._capture.tracing.gpu_calls import Rehearsed
from loopfuse._capture.tracing.hints import RecordAgain
from loopfuse._errors import DependsOnValues, NotTimeLoop, Refusal, StepsDiffer
from loopfuse._plan import effects, sources
from loopfuse._plan.gradient_flow import GradientFlow
from loopfuse._plan.places import MISSING
from loopfuse._plan.plan import Check, Plan
from loopfuse._plan.recording import CPU, Input, Role
from loopfuse._plan.scalars import Scalar, is_late


def make_plan(draft: Draft) -> Plan:
    _join_names(draft)
    close_histories(draft)
    _find_sources(draft)
    kept = find_carries(draft)
    _find_numbers(draft)
    draft.interpreter.mirrors.close(draft.nexts)
    mark_sized_calls(draft)
    _sort_value_reads(draft)
    plan_late_values(draft)
    for buffer in draft.interpreter.buffers.all.values():
        plan_buffer(draft, buffer)
    plan_picks(draft)
    guard_copied_containers(draft)
    for buffer in draft.bases:
        guard_lasting_views(draft, buffer)
    finals = _plan_places(draft, kept)
    draft.needs_last_step |= keeps_copied_container(draft)
    guard_merges(draft)
    links = plan_links(draft, finals)
    guard_lent_tensors(draft)
    guard_written_arrays(draft)
    _guard_replaced_data(draft)
    guard_growing_tensors(draft)
    guard_sizes(draft)
    _require_steady_identities(draft)
    _choose_inputs(draft, finals)
    independences = plan_derivatives(draft)
    _spare_rehearsals(draft)
    axis_orders = plan_layouts(draft)
    world = draft.world
    if has_picks := bool(world.picks.operands):
        compile_picks(world, draft.changed)
        world.scalars.insert(0, world.picks)
    return Plan(
        short_runs=UNLIKE_OBJECTS if has_picks else None,
        guard=compile_guard(world, draft.changed),
        particulars=particulars_of(world),
        conditions=tuple(c for c in world.conditions if not is_late(c.scalar)),
        invariants=draft.invariants,
        is_reusable=not draft.interpreter.ran_hidden_code,
        only_warns=draft.recorder.only_warns,
        scalars=tuple(scalar for scalar in world.scalars if not is_late(scalar)),
        late=late_values(draft),
        python_draws=world.draws if world.draws.calls else None,
        reports=tuple(world.reports),
        saves_memory=world.hints.saves_memory,
        most_steps=most_steps(draft),
        bounds=tuple(draft.bounds),
        relations=tuple(draft.relations),
        recording=draft.recording,
        inputs=tuple(draft.inputs),
        uses=draft.uses,
        masks=_masks_of_outputs(draft),
        draws=draft.recorder.draws,
        first_turn=next(map(draft.index, draft.recorder.turns), None),
        axis_orders=axis_orders,
        links=links,
        gradient_flow=GradientFlow(draft.recording, draft.nexts, draft.conditions()),
        checks=tuple(draft.checks),
        independences=tuple(independences),
        effects=tuple(draft.effects),
        edit_masks=draft.recorder.edit_masks,
        constants=tuple(draft.recorder.constants.values()),
        backward_reads=tuple(world.backward_reads),
        indexed_lists=tuple(draft.indexed_lists),
        needs_first_step=draft.needs_first_step,
        needs_last_step=draft.needs_last_step,
    )


def _spare_rehearsals(draft: Draft) -> None:
    """They wait for the GPU, and are needed only where a launch goes further than eager."""
    world = draft.world
    if world.guesses() or world.hints.masked or draft.recorder.has_witnesses:
        return
    for call in draft.recording.calls:
        if isinstance(call.function, Rehearsed):
            call.function = call.function.function


def _join_names(draft: Draft) -> None:
    """An edit must show under every name of its tensor, so those get one stand-in."""
    world, root, edited = draft.world, draft.recording.root, draft.recording.edited_roots()
    targets = [draft.recorder.sample(index) for index in draft.edited]
    for buffer in draft.interpreter.buffers.all.values():
        elements = (entry.value for entry in buffer.entries.values())
        if isinstance(buffer.base, Tensor) and any(
            root(draft.index(e)) in edited for e in elements
        ):
            targets.append(buffer.base)
    known = len(world.hints.shared)
    for real in (world.outside[id(t)].real for t in targets if world.is_outside(t)):
        paths = {read.path for read in world.reads if read.real is real and not read.is_picked}
        world.hints.shared.update(paths if len(paths) > 1 else ())
    if len(world.hints.shared) > known:
        raise RecordAgain


def _find_sources(draft: Draft) -> None:
    for read in draft.world.reads:
        is_whole = isinstance(read.seen, Tensor) and draft.world.is_outside(read.seen)
        if is_whole and not read.is_picked and not read.is_second_name:
            index = draft.index(read.seen)
            draft.sources[index] = (
                Role.INVARIANT,
                sources.Variable(read.index, index in draft.edited),
            )
    for index, tensor in draft.recorder.constants.items():
        if index in draft.edited:
            raise Refusal(
                "a step without source text edits a captured tensor in place",
                "make that tensor part of the carry",
            )
        draft.sources[index] = Role.INVARIANT, sources.Constant(tensor)
    _find_numbers(draft)
    draft.sources |= draft.recorder.given
    for index in draft.recorder.draws.keys() & draft.recorder.inputs:
        draft.sources[index] = Role.SEQUENCE, sources.Noise(index)
    if draft.recorder.turns:
        _carry_turn(draft)


def _find_numbers(draft: Draft) -> None:
    """Those that are new since the last look: finding the carries may add some."""
    for index, scalar in draft.recorder.numbers.items():
        if index not in draft.sources:
            number = sources.Number(scalar, draft.recording.tensors[index].dtype)
            draft.sources[index] = Role.SEQUENCE if scalar.varies else Role.INVARIANT, number
            draft.bounds.append(number)


def _carry_turn(draft: Draft) -> None:
    """For draws that are host calls; see _plan/turns.py."""
    samples = [draw.sample for draw in draft.recorder.draws.values()]
    uses_gpu = any(info.device != CPU for info in draft.recording.tensors)
    draws_elsewhere = uses_gpu and any(sample.is_cpu for sample in samples)
    if draws_elsewhere or any(map(draft.world.axes.has_sized_shape, samples)):
        raise Refusal(
            "draws that depend on tensors are fused only in a fixed shape, on the step's device",
            "draw them before the loop",
        )
    first, *_, last = map(draft.index, draft.recorder.turns)
    draft.sources[first], draft.nexts[first] = (Role.CARRY, sources.Noise(first)), last


def _sort_value_reads(draft: Draft) -> None:
    advice = "express the choice with torch.where, or keep the number as a tensor"
    reason = "the step branches on, or takes a Python number from, a tensor that changes"
    extracted = draft.world.extracted
    if changing := {
        line for scalar, line in extracted if not draft.is_invariant(scalar.tensor or 0)
    }:
        draft.world.hints.changing |= changing
        raise RecordAgain
    producers = {result: call for call in draft.recording.calls for result in call.results}
    for read in draft.recorder.value_reads:
        if draft.is_invariant(read.tensor):
            draft.world.assume(Scalar(read.value, False, tensor=read.tensor))
            continue
        if not read.is_check or draft.recording.root(read.tensor) in draft.recording.edited_roots():
            raise DependsOnValues(reason, advice, read.line)
        # Reducing over the batch inside the kernel would tie its rows together.
        tensor, call = read.tensor, producers.get(read.tensor)
        reductions = (
            ("aten::all", "aten::_is_all_true")
            if read.value
            else ("aten::any", "aten::_is_any_true")
        )
        if call is not None and call.name in reductions:
            operand = call.arguments["self"].index
            sample = draft.recorder.sample(operand)
            is_plain = not (sample.is_floating_point() or draft.world.axes.has_sized_shape(sample))
            tensor = operand if is_plain else tensor
        draft.checks.append(Check(tensor, read.value, read.line, read.mask))
        draft.uses[tensor] += 1


def _with_originals(draft: Draft, template: effects.Template) -> effects.Template:
    """A tensor that the steps only hand on, or edit in place, stays the user's own object."""
    if isinstance(template, effects.Built):
        parts = [_with_originals(draft, part) for part in template.parts]
        return effects.Built(template.build, parts)
    if isinstance(template, effects.Result):
        read = draft.world.outside.get(id(draft.recorder.sample(template.tensor)))
        stays = draft.nexts.get(template.tensor) in (None, template.tensor)
        if read is not None and not read.is_picked and stays:
            return effects.Outside(read.index)
    return template


def _plan_places(draft: Draft, kept: list[tuple[Any, Any, Any, bool]]) -> list[int]:
    """Returns the final values that are left in places."""
    assigned_finals: list[int] = []
    root = draft.recording.root
    finals = set(draft.nexts.values())
    held: list[int] = []
    is_exported = draft.world.hints.is_exported  # a scan can give any tensor of its last step
    for holder, key, value, is_carried in kept:
        template = draft.templates.of(value)
        held += [] if template is None else templates.results_in(template)
        if is_carried and template is None:
            raise Refusal(
                f"`{key}` holds {describe_value(value)}, which cannot be rebuilt after the loop",
                "carry its tensors instead, in variables or a tuple",
            )
        assigned = None if template is None else _with_originals(draft, template)
        indices = [] if assigned is None else templates.results_in(assigned)
        is_result = is_exported or finals.issuperset(indices)
        if assigned is None or not is_result or value is MISSING:
            # The last step makes the value anew, which it cannot do for one that it reads.
            assert not is_carried or value is MISSING
            draft.needs_last_step = True
        else:
            assigned_finals += indices
            draft.effects.append(
                effects.Assign(draft.world.outside[id(holder)].index, key, assigned)
            )
    # The kernel returns separate tensors, so it cannot leave views of others, or of its inputs.
    roots = [root(index) for index in set(held)]
    lasting = draft.recorder.inputs - draft.nexts.keys()
    has_views = len(set(roots)) < len(roots) or not lasting.isdisjoint(roots)
    draft.needs_last_step |= has_views and not is_exported
    owners = [
        memory for index in (*held, *draft.stored) for memory in draft.recorder.memories(index)
    ]
    for carry in draft.edited & draft.nexts.keys():
        moves_on = draft.nexts[carry] != carry
        has_follower = any(root(new) == carry != old for old, new in draft.nexts.items())
        # A tensor that stays may have any names, unless one leads the next step to a copy.
        names = held.count(carry) if not has_follower else min(held.count(carry), 1)
        if owners.count(root(draft.nexts[carry])) > (1 if moves_on else names):
            raise Refusal(
                f"`{draft.recording.tensors[carry].name}` is edited in place while "
                "something else holds it",
                "write `x = x + y` for `x += y`, or store a clone",
            )
        if moves_on and root(draft.nexts[carry]) in draft.recorder.inputs:
            raise Refusal("tensors that the step edits in place change places", "compute new ones")
        sides = draft.recorder.memories(draft.nexts[carry]) - {root(draft.nexts[carry])}
        if any(side in draft.recorder.inputs or owners.count(side) > 1 for side in sides):
            raise Refusal(
                "which tensor an in-place edit reaches depends on an earlier step",
                "write `x = x + y` for `x += y`",
                only_warns=True,
            )
        draft.needs_first_step |= moves_on
    carried = [value for _, _, value, is_carried in kept if is_carried]
    if draft.templates.shares_mutable_objects(
        carried + draft.stored_values * draft.needs_first_step
    ):
        raise Refusal(
            "two variables hold the same list or object, which the step makes anew",
            "give one of them a copy",
        )
    return assigned_finals


def _guard_replaced_data(draft: Draft) -> None:
    """After `p.data = value` the two share their memory, and not that which `p` had before."""
    root, tensors = draft.recording.root, draft.recorder.with_new_data
    edited = draft.recording.edited_roots() - draft.recorder.frozen  # those had their last edit
    if not edited.union(map(root, draft.stored)).isdisjoint(map(root, tensors)):
        raise Refusal(
            "the step sets `data` on a tensor that it also keeps or edits",
            "assign to a variable, in the place of `data`",
        )
    draft.needs_last_step |= bool(tensors)


def _require_steady_identities(draft: Draft) -> None:
    """The guard tests `a is b` for the first step. The answer must hold for the later ones."""
    recorder = draft.recorder

    def is_fresh(index: int) -> bool:
        source = draft.sources.get(index, (None, None))[1]
        return sources.is_fresh_view(source) or recorder.is_new(recorder.sample(index))

    for left, right, is_same in draft.world.identities:
        if not isinstance(left, Tensor):  # a place that carries other objects gets a new one
            continue
        before = [draft.index(left), draft.index(right)]
        after = [draft.nexts.get(index, index) for index in before]
        if any(map(is_fresh, before)):
            is_steady = not is_same
        elif after[0] == after[1] or any(map(is_fresh, after)):
            is_steady = is_same == (after[0] == after[1])
        else:
            is_steady = set(after) == set(before) and all(
                map(draft.world.is_outside, (left, right))
            )
        if not is_steady:
            raise StepsDiffer(
                "two tensors may be the same object at some steps only",
                "make that test before the loop",
                only_warns=True,
            )


def _is_detached(draft: Draft, index: int) -> bool:
    """Whether it is a statistic, which steps edit only with gradients off."""
    source, edits = draft.sources[index][1], draft.recording.edits_of(index)
    if draft.nexts.get(index) != index or not edits or any(call.grad_enabled for call in edits):
        return False
    assert isinstance(source, sources.Variable)
    read = draft.world.reads[source.read]
    draft.world.tests.append((read, operator.attrgetter("requires_grad"), read.real.requires_grad))
    return not read.real.requires_grad


def _masks_of_outputs(draft: Draft) -> dict[int, tuple[int, bool]]:
    computed = [] if draft.world.axes.all else draft.uses.keys() - draft.recorder.inputs
    return {
        output: (condition, is_yes)
        for made, condition, is_yes in reversed(draft.recorder.costly_sides)  # the innermost wins
        for output in sorted(computed)
        if output in made and output not in draft.nexts.values()
    }


def _choose_inputs(draft: Draft, finals: list[int]) -> None:
    draft.sources |= draft.recorder.given
    wanted = [*draft.nexts.values(), *draft.uses, *finals]
    wanted += [condition for condition, _ in _masks_of_outputs(draft).values()]
    calls = draft.recording.calls_needed_for(wanted)
    if not (calls or draft.interpreter.trusts_hidden_code or draft.world.hints.is_exported):
        raise NotTimeLoop("the step computes no tensor", "loop over tensors")
    used = {operand for call in calls for operand in call.operands()}.union(wanted, draft.nexts)
    for index in sorted(used & draft.recorder.inputs):
        role, source = draft.sources[index]
        role = Role.CARRY if index in draft.nexts else role
        is_detached = _is_detached(draft, index)
        item = Input(index, role, draft.nexts.get(index, -1), is_detached, sources.is_users(source))
        draft.bounds += [source] if index in draft.recorder.given else []
        draft.inputs.append((item, source))
    # A buffer may have any length only if nothing but indexing uses it. Calls whose results are
    # dropped count too, since the step may have looked at their shapes.
    operands = {operand for call in draft.recording.calls for operand in call.operands()}
    for buffer, base in draft.bases.items():
        assert base.tensor is not None
        if draft.recording.root(base.tensor) in used and any(
            e.written for e in buffer.entries.values()
        ):
            raise gather_instead(
                draft,
                buffer,
                "a tensor is used whole while it is being filled",
                "keep a running total in its place",
            )
        if base.read is not None and base.tensor in used | operands:
            draft.world.reads[base.read].free_axes.clear()
    for buffer in draft.bases:
        if sum(other.base is buffer.base for other in draft.bases) > 1 and draft.world.is_outside(
            buffer.base
        ):
            draft.world.outside[id(buffer.base)].free_axes.clear()
