"""Turns a recorded step into a plan, if the next step is bound to do the same again.

It is, when every place that the step both read and wrote holds the same kind of value afterwards.
The tensors and numbers in those places are what the loop carries.
"""

import ast
import operator
from typing import Any

from torch import Tensor
from torch.utils import _pytree as pytree

from loopfuse._capture import templates
from loopfuse._capture.buffers import Buffer, Entry
from loopfuse._capture.interpreter import Interpreter
from loopfuse._capture.scalars import Scalar, value_of
from loopfuse._capture.scope import Scope
from loopfuse._capture.world import MISSING, Read, RecordAgain, is_constant
from loopfuse._errors import NotTimeLoop, Refusal
from loopfuse._launch import effects, sources
from loopfuse._launch.launch import Launch
from loopfuse._launch.plan import FIRST_HORIZON, Check, Plan, Relation
from loopfuse._recording import Input, Ref, Role

LONGEST_LAG = 32


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {tuple(value.shape)}"
    value = value_of(value)
    return (
        "unset"
        if value is MISSING
        else repr(value)
        if is_constant(value)
        else f"a {type(value).__name__}"
    )


class Planner:
    def __init__(self, run: Interpreter, scope: Scope, plan: Plan, steps: int) -> None:
        self.run, self.scope, self.plan, self.steps = run, scope, plan, steps
        self.world, self.recorder, self.recording = run.world, run.recorder, run.recorder.recording
        self.edited = self.recorder.edited_inputs()
        self.sources: dict[int, tuple[Role, sources.Source]] = {}
        self.nexts: dict[int, int] = {}  # of each carry
        self.grown: dict[int, effects.Template] = {}  # results of a growing cat
        self.changed: list[Read] = []  # objects that the step edits
        self.stored_values: list[Any] = []
        self.bases: dict[Buffer, sources.Base] = {}
        self.stored: list[Any] = []  # all that the step leaves in lists
        self.templates = templates.Templates(self.world, self.grown)

    def build(self) -> None:
        self.plan.recording, self.plan.draws = self.recording, self.recorder.draws
        self._find_sources()
        kept = self._find_carries()
        self._sort_value_reads()
        for buffer in self.run.buffers.all.values():
            self._plan_buffer(buffer)
        self._plan_places(kept)
        self._choose_inputs()

    def _index(self, tensor: Tensor) -> int:
        return self.recorder.index(tensor)

    def _find_sources(self) -> None:
        for read in self.world.reads:
            if isinstance(read.seen, Tensor):
                index = self._index(read.seen)
                self.sources[index] = (
                    Role.INVARIANT,
                    sources.Variable(read.index, index in self.edited),
                )
        for index, tensor in self.recorder.constants.items():
            if index in self.edited:
                raise Refusal("a step without source text edits a captured tensor in place")
            self.sources[index] = Role.INVARIANT, sources.Constant(tensor)
            self.plan.constants.append(tensor)
        for index, scalar in self.recorder.numbers.items():
            number = sources.Number(scalar, self.recording.tensors[index].dtype)
            self.sources[index] = Role.SEQUENCE if scalar.varies else Role.INVARIANT, number
            self.plan.bounds.append(number)
        for index in self.recorder.draws:
            self.sources[index] = Role.SEQUENCE, sources.Noise(index)

    def _find_carries(self) -> list[tuple[Any, Any, Any, bool]]:
        """Each write that matters: its holder, key and value, and whether it is carried."""
        world, kept, counters = self.world, [], len(self.world.hints.counters)
        for place, (holder, key, value) in list(world.writes.items()):
            read = world.places.get(place)
            is_new = isinstance(holder, dict) and (key not in holder or value is MISSING)
            if is_new and (id(holder) in world.measured or place in world.asked):
                raise Refusal(f"the step adds the key {key!r} to a dict")
            if holder is not self.scope.variables:
                self.changed.append(world.outside[id(holder)])
            if read is not None:
                self._match(read, value)
            if read is not None or not self.scope.is_temporary(holder, key):
                kept.append((holder, key, value, read is not None))
        for buffer in self.run.buffers.all.values():
            if buffer.first_length is not None:
                buffer.first_length.next = buffer.length
        for read in world.reads:
            if isinstance(read.seen, Scalar) and read.seen.varies and read.seen.next is None:
                read.seen.next = read.seen
        if len(world.hints.counters) > counters:
            raise RecordAgain
        for index in self.edited & self.sources.keys():
            if index not in self.nexts:
                self.nexts[index] = index
            if self.nexts[index] == index:
                read_index = self.sources[index][1].read  # type: ignore[attr-defined]
                self.plan.effects.append(effects.Overwrite(read_index, index))
        return kept

    def _match(self, read: Read, new: Any) -> None:
        """Require the value that a place now holds to be like the one that it was read as."""
        old = read.seen
        if old is new:
            return
        if isinstance(old, Tensor) and isinstance(new, Tensor):
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                self.nexts[self._index(old)] = self._index(new)
                return
            if self._match_growing_cat(read, new):
                return
        elif isinstance(old, Scalar) and type(value_of(new)) is type(old.value):
            self.world.hints.counters.add(read.path)
            old.next = new
            return
        elif is_constant(old):
            if type(old) is type(value_of(new)) and old == self.world.assume(new):
                return
        elif (
            type(old) is type(new)
            and not self.world.is_outside(new)
            and self._match_parts(read, new)
        ):
            return
        raise Refusal(
            f"`{read.label}` changes from {_describe(old)} to {_describe(new)}, but a value that "
            "is carried between steps must keep its type and shape",
            "keep its shape fixed, or append to a list and join it after the loop",
        )

    def _match_parts(self, read: Read, new: Any) -> bool:
        world, old = self.world, read.real
        if not isinstance(old, tuple):
            self.changed.append(read)
        has_twin = any(other.same_as is world.outside[id(old)] for other in world.reads)
        before, after = templates.places_of(world, old), templates.places_of(world, new)
        if (
            has_twin
            or before is None
            or after is None
            or [k for _, k in before] != [k for _, k in after]
        ):
            return False
        for (old_holder, key), (new_holder, _) in zip(before, after, strict=True):
            if (id(old_holder), key) in world.writes:
                self.plan.needs_first_step = True
            part = world.first_read(old_holder, key)
            if isinstance(part.seen, Tensor):
                index = self._index(part.seen)
                self.sources[index] = (
                    Role.INVARIANT,
                    sources.Variable(part.index, index in self.edited),
                )
            self._match(part, world.read(new_holder, key))
        return True

    def _match_growing_cat(self, read: Read, new: Tensor) -> bool:
        old, result = self._index(read.seen), self._index(new)
        users = [call for call in self.recording.calls if {old, result} & set(call.operands())]
        if len(users) != 1 or users[0].name != "aten::cat" or users[0].results != [result]:
            return False
        parts, dim = users[0].arguments["tensors"], users[0].arguments["dim"] % new.dim()
        is_measured = {id(read.seen), id(new)} & self.world.measured
        if len(parts) != 2 or parts[0] != Ref(old) or parts[1] == Ref(old) or is_measured:
            return False
        if (
            read.seen.dim() != new.dim()
            or read.seen.dtype != new.dtype
            or not users[0].grad_enabled
        ):
            return False
        read.free_axes.add(dim)
        self.grown[result] = effects.Grown(read.index, parts[1].index, dim)
        self.plan.uses[parts[1].index] += 1
        return True

    def _is_invariant(self, tensor: int) -> bool:
        """Whether PyTorch can compute the tensor once, before the steps. If so, the plan will."""
        calls = self.recording.calls_behind([tensor])
        made = {result for call in calls for result in call.results}
        needed = ({tensor} | {operand for call in calls for operand in call.operands()}) - made
        for index in needed:
            if (
                index in self.nexts
                or self.sources.get(index, (Role.SEQUENCE,))[0] != Role.INVARIANT
            ):
                return False
        if any(call.target is not None or call.function is None for call in calls):
            return False
        self.plan.invariants[tensor] = calls, {index: self.sources[index][1] for index in needed}
        return True

    def _sort_value_reads(self) -> None:
        advice = "express the choice with torch.where, or keep the number as a tensor"
        reason = "the step branches on, or takes a Python number from, a tensor that changes"
        for scalar, line in self.world.extracted:
            if not self._is_invariant(scalar.tensor or 0):
                raise Refusal(reason, advice, line)
        producers = {result: call for call in self.recording.calls for result in call.results}
        for read in self.recorder.value_reads:
            if self._is_invariant(read.tensor):
                self.world.assume(Scalar(read.value, False, tensor=read.tensor))
                continue
            if (
                not read.is_check
                or read.is_masked
                or self.recording.root(read.tensor) in self.recording.edited_roots()
            ):
                raise Refusal(reason, advice, read.line)
            # Reducing over the batch inside the kernel would tie its rows together.
            tensor, call = read.tensor, producers.get(read.tensor)
            reductions = (
                ("aten::all", "aten::_is_all_true")
                if read.value
                else ("aten::any", "aten::_is_any_true")
            )
            if call is not None and call.name in reductions:
                operand = call.arguments["self"].index
                tensor = (
                    operand
                    if not self.recording.tensors[operand].dtype.is_floating_point
                    else tensor
                )
            self.plan.checks.append(Check(tensor, read.value, read.line))
            self.plan.uses[tensor] += 1

    def _gather_instead(self, buffer: Buffer, reason: str) -> BaseException:
        """Index the buffer at run time, as a value of the step, if that has not been tried."""
        subscripts = {node for node in buffer.subscripts if isinstance(node, ast.expr)}
        if not subscripts or subscripts <= self.world.hints.gathered:
            return Refusal(reason)
        self.world.hints.gathered |= subscripts
        return RecordAgain()

    def _base_of(self, buffer: Buffer, written: list[Entry]) -> sources.Base:
        read = self.world.outside.get(id(buffer.base))
        if not isinstance(buffer.base, Tensor):
            assert read is not None
            constant_places = [key for held, key in self.world.places if held == id(buffer.base)]
            is_set = any(held == id(buffer.base) for held, _ in self.world.writes)
            if is_set or (constant_places and not all(entry.appended for entry in written)):
                raise Refusal(f"`{read.label}` is used both at fixed and at moving positions")
            if written:
                self.changed.append(read)
            if any(entry.found is not None for entry in buffer.entries.values()):
                self.plan.indexed_lists.append(read.index)
            return sources.Base(read.index, None, 0)
        index = self._index(buffer.base)
        if not self._is_invariant(index):
            if buffer.is_table:
                raise Refusal("the step takes Python numbers from a tensor that it also changes")
            raise self._gather_instead(buffer, "a tensor that changes is indexed by the step")
        if written:
            root = self.recording.root(index)
            peers = [
                b
                for b in self.run.buffers.all.values()
                if isinstance(b.base, Tensor) and b is not buffer
            ]
            if root not in self.recorder.inputs or any(
                self.recording.root(self._index(b.base)) == root for b in peers
            ):
                raise self._gather_instead(buffer, "a tensor is written through several views")
        if read is not None and id(buffer.base) not in self.world.measured:
            read.free_axes.add(buffer.dim)
        self.bases[buffer] = sources.Base(None if read is None else read.index, index, buffer.dim)
        return self.bases[buffer]

    def _plan_buffer(self, buffer: Buffer) -> None:
        entries, is_tensor = list(buffer.entries.values()), isinstance(buffer.base, Tensor)
        edited = self.recording.edited_roots()
        for entry in entries:
            if is_tensor:
                entry.written = self.recording.root(self._index(entry.value)) in edited
            elif any(
                self._index(leaf) in edited
                for leaf in pytree.tree_leaves(entry.found)
                if leaf is not None
            ):
                raise Refusal("the step edits an element of a list in place")
        written = [entry for entry in entries if entry.written]
        if buffer.is_table and written:
            raise Refusal("the step takes Python numbers from a list or tensor that it also writes")
        base = self._base_of(buffer, written)
        for entry in entries:
            writer, lag = self._find_writer(buffer, base, entry, written)
            if writer is not None:
                self._carry_through(base, entry, writer, lag)
            elif entry.found is not None:
                like = None if is_tensor else sources.signature(entry.found)
                for number, leaf in enumerate(pytree.tree_leaves(entry.found)):
                    source = sources.Elements(
                        base, entry.position, entry.mask, like, number, None, bool(written)
                    )
                    self.sources[self._index(leaf)] = Role.SEQUENCE, source
                    self.plan.bounds.append(source)
        values = [
            (self._template_for_each_step(entry.value, is_tensor), entry) for entry in written
        ]
        if appended := [(value, entry.mask) for value, entry in values if entry.appended]:
            assert base.read is not None
            is_read = buffer.is_indexed or self.run.buffers.is_touched(buffer.base)
            if True in buffer.ends and (False in buffer.ends or is_read):
                raise Refusal(
                    "the step reads a list that it inserts into",
                    "append, and reverse it afterwards",
                )
            self.plan.effects.append(effects.Append(base.read, appended, True in buffer.ends))
        for value, entry in values:
            if not entry.appended:
                self.plan.effects.append(effects.Store(base, entry.position, entry.mask, value))

    def _find_writer(
        self, buffer: Buffer, base: sources.Base, entry: Entry, written: list[Entry]
    ) -> tuple[Entry | None, int]:
        """The entry whose earlier write this one reads, and how many steps earlier."""
        found: tuple[Entry | None, int] = None, 0
        own = entry.position, entry.mask
        for other in written:
            if (entry.appended and other.appended) or (other is entry and entry.found is None):
                continue
            relation = Relation(base, own, own if other is entry else (other.position, other.mask))
            values = [read.real for read in self.world.reads]
            lag = relation.measure(
                Launch(self.plan, {}, values, min(max(self.steps, 2), FIRST_HORIZON))
            )
            if lag is None or lag > LONGEST_LAG or (lag > 0 and entry.written):
                raise self._gather_instead(
                    buffer, "the step reads back what it wrote in an irregular pattern"
                )
            relation.expected = lag
            self.plan.relations.append(relation)
            found = (other, lag) if lag > 0 else found
        return found

    def _carry_through(self, base: sources.Base, entry: Entry, writer: Entry, lag: int) -> None:
        """Pass a written element along a chain of carries to the step that reads it."""
        found, value = entry.found, writer.value
        like = sources.signature(found)
        if (self.world.is_outside(value) and not isinstance(value, Tensor)) or sources.signature(
            value
        ) != like:
            raise Refusal("the elements of a list change in type or shape")
        pairs = zip(pytree.tree_leaves(found), pytree.tree_leaves(value), strict=True)
        for number, (leaf, newest) in enumerate(pairs):
            newer = self._index(newest)
            for age in range(1, lag + 1):
                index = self._index(leaf if age == lag else self.recorder.add_input(leaf))
                is_list = base.tensor is None
                source = sources.Elements(
                    base, writer.position, None, like if is_list else None, number, age
                )
                self.sources[index], self.nexts[index] = (Role.CARRY, source), newer
                self.plan.bounds.append(source)
                newer = index

    def _template_for_each_step(self, value: Any, is_copied: bool) -> effects.Template:
        template = self.templates.of(value)
        if template is None:
            raise Refusal(
                f"the step stores {_describe(value)}, which cannot be rebuilt for every step"
            )
        indices = templates.results_in(template)
        if any(index in self.grown for index in indices):
            raise Refusal("the step stores a tensor that grows")
        self.plan.uses.update(indices)
        self.stored += [] if is_copied else indices
        self.stored_values.append(value)
        return template

    def _plan_places(self, kept: list[tuple[Any, Any, Any, bool]]) -> None:
        plan, root = self.plan, self.recording.root
        finals = set(self.nexts.values())
        held: list[int] = []
        for holder, key, value, is_carried in kept:
            template = self.templates.of(value)
            indices = [] if template is None else templates.results_in(template)
            held += indices
            if is_carried and template is None:
                raise Refusal(
                    f"`{key}` holds {_describe(value)}, which cannot be rebuilt after the loop"
                )
            if template is None or not finals.issuperset(indices) or value is MISSING:
                plan.needs_last_step = True
            else:
                in_place = isinstance(value, Tensor) and self.nexts.get(
                    indices[0] if indices else -1
                ) == self._index(value)
                source = self.world.outside.get(id(value)) if in_place else None
                assigned = effects.Outside(source.index) if source else template
                plan.effects.append(
                    effects.Assign(self.world.outside[id(holder)].index, key, assigned)
                )
        # The kernel returns separate tensors, so it cannot leave views of others, or of its inputs.
        roots = [root(index) for index in set(held)]
        lasting = self.recorder.inputs - self.nexts.keys()
        plan.needs_last_step |= len(set(roots)) < len(roots) or not lasting.isdisjoint(roots)
        for carry in self.edited & self.nexts.keys():
            moves_on = self.nexts[carry] != carry
            owners = [root(index) for index in (*held, *self.stored)]
            if owners.count(root(self.nexts[carry])) > (1 if moves_on or carry in held else 0):
                raise Refusal(
                    f"`{self.recording.tensors[carry].name}` is edited in place while "
                    "something else holds it",
                    "write `x = x + y` for `x += y`, or store a clone",
                )
            plan.needs_first_step |= moves_on
        carried = [value for _, _, value, is_carried in kept if is_carried]
        if self.templates.shares_mutable_objects(
            carried + self.stored_values * plan.needs_first_step
        ):
            raise Refusal("two variables hold the same list or object, which the step makes anew")

    def _is_detached(self, index: int) -> bool:
        """Whether it is a statistic, which steps edit only with gradients off."""
        source, root = self.sources[index][1], self.recording.root
        edits = [
            c for c in self.recording.calls if c.target is not None and root(c.target) == index
        ]
        if self.nexts.get(index) != index or not edits or any(call.grad_enabled for call in edits):
            return False
        assert isinstance(source, sources.Variable)
        read = self.world.reads[source.read]
        self.world.tests.append(
            (read, operator.attrgetter("requires_grad"), read.real.requires_grad)
        )
        return not read.real.requires_grad

    def _choose_inputs(self) -> None:
        plan = self.plan
        wanted = [*self.nexts.values(), *plan.uses]
        calls = self.recording.calls_behind(wanted)
        if not calls and not self.run.trusts_hidden_code:
            raise NotTimeLoop("the step computes no tensor")
        used = {operand for call in calls for operand in call.operands()}.union(wanted, self.nexts)
        for index in sorted(used & self.recorder.inputs):
            role, source = self.sources[index]
            role = Role.CARRY if index in self.nexts else role
            plan.inputs.append(
                (Input(index, role, self.nexts.get(index, -1), self._is_detached(index)), source)
            )
        # A buffer may have any length only if nothing but indexing uses it.
        computed_from = {
            i
            for t, (calls, _) in plan.invariants.items()
            for call in calls
            for i in call.operands()
        }
        for buffer, base in self.bases.items():
            assert base.tensor is not None
            if self.recording.root(base.tensor) in used and any(
                e.written for e in buffer.entries.values()
            ):
                raise self._gather_instead(
                    buffer, "a tensor is used whole while it is being filled"
                )
            if base.read is not None and base.tensor in used | computed_from:
                self.world.reads[base.read].free_axes.clear()
        for buffer in self.bases:
            if sum(other.base is buffer.base for other in self.bases) > 1 and self.world.is_outside(
                buffer.base
            ):
                self.world.outside[id(buffer.base)].free_axes.clear()
