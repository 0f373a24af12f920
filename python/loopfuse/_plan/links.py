"""Which tensors of a step are, in eager, the same object as another one, or a view of it."""

from dataclasses import dataclass, field

from loopfuse._plan.recording import Call
from loopfuse._plan.scalars import Scalar
from loopfuse._plan.sources import Source


@dataclass(frozen=True)
class Links:
    nexts: dict[int, int] = field(default_factory=dict)  # a carry is what the step before left
    branches: dict[int, tuple[Scalar, int, int]] = field(default_factory=dict)  # condition, yes, no
    views: dict[int, tuple[Call, int]] = field(default_factory=dict)  # how made, and of what
    sources: dict[int, Source] = field(default_factory=dict)  # tensors that the user already has

    # For each tensor that leaves the loop: the fresh tensors and sources whose memory it may be.
    roots: dict[int, frozenset[int]] = field(default_factory=dict)
    finals: list[int] = field(default_factory=list)  # that are left in variables, views last
    # Those with a part of their gradient that does not come through the object that the user gets.
    hidden_uses: set[int] = field(default_factory=set)
    hidden_uses_at_end: set[int] = field(default_factory=set)  # likewise, at the last step

    def is_linked(self, tensor: int) -> bool:
        return any(
            tensor in links for links in (self.nexts, self.branches, self.views, self.sources)
        )

    def aliases_of(self, tensor: int, through_views: bool) -> set[int]:
        """The tensor, and all that it may be at some step."""
        found, waiting = set(), [tensor]
        while waiting:
            if (tensor := waiting.pop()) in found:
                continue
            found.add(tensor)
            if tensor in self.nexts:
                waiting.append(self.nexts[tensor])
            elif tensor in self.branches:
                waiting += self.branches[tensor][1:]
            elif tensor in self.views and through_views:
                waiting.append(self.views[tensor][1])
        return found
