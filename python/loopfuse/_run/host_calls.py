"""Runs the calls that a kernel leaves to PyTorch at each step, and their backward."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from loopfuse import _core
from loopfuse._plan.recording import Call, TensorInfo

# One call in PyTorch's autograd: its leaves, and its results. Both are by tensor of the recording.
_Graph = tuple[dict[int, Tensor], dict[int, Tensor]]


class HostCalls:
    """For one forward run of a kernel, and any backward of it."""

    def __init__(
        self,
        calls: Sequence[Call],
        infos: Sequence[TensorInfo],
        device: torch.device,
        differentiated: dict[int, list[int]],
    ) -> None:
        """Forward keeps the graphs of the calls in `differentiated`, to the arguments listed there.

        Backward makes any other call again.
        """
        self.calls, self.infos, self.device = calls, infos, device
        self.differentiated = differentiated
        self.graphs: dict[tuple[int, int], _Graph] = {}  # by call and step

    def __call__(self, request: _core.HostRequest) -> "_Runner":
        return (_Backward if request.is_backward else _Forward)(self, request)


class _Runner:
    """As HostRunner in src/runtime/resources.h. Gradients must be enabled while it is used."""

    def __init__(self, owner: HostCalls, request: _core.HostRequest) -> None:
        self._call, self._infos, self._device = owner.calls[request.call], owner.infos, owner.device
        self._position, self._graphs, self._wanted = request.call, owner.graphs, request.results
        self._arguments = {tensor: self._blank(tensor) for tensor in self._call.operands()}
        self._gradients = {tensor: self._blank(tensor) for tensor in request.gradients}
        self._narrow = [
            t for t, blank in self._arguments.items() if blank.dtype != self._infos[t].dtype
        ]
        self.operands = [*map(self._arguments.get, request.arguments), *self._gradients.values()]
        self.results = [self._blank(tensor) for tensor in request.results]

    def _blank(self, tensor: int) -> Tensor:
        info = self._infos[tensor]
        return torch.empty(info.shape, dtype=info.kernel_dtype, device=self._device)

    def _evaluate(self, differentiated: Sequence[int], copied: Sequence[int]) -> _Graph:
        call, values, leaves = self._call, self._arguments.copy(), {}
        for tensor in self._narrow:
            values[tensor] = values[tensor].to(self._infos[tensor].dtype)
        for tensor in copied:
            values[tensor] = values[tensor].clone()
        for tensor in differentiated:
            leaf = values[tensor] if tensor in copied else values[tensor].detach()
            values[tensor] = leaves[tensor] = leaf.requires_grad_()
        if call.target is None:
            return leaves, dict(zip(call.results, call.run(values), strict=True))
        target = values[call.target] = values[call.target].clone()
        call.run(values)
        return leaves, {call.target: target}


class _Forward(_Runner):
    def __init__(self, owner: HostCalls, request: _core.HostRequest) -> None:
        super().__init__(owner, request)
        self._differentiated = owner.differentiated.get(request.call, [])
        # A graph that is kept needs its own copy of what the core refills.
        refilled = itertools.compress(request.arguments, request.varies)
        self._copied = list(refilled) if self._differentiated else []

    def __call__(self, step: int) -> None:
        try:
            _, results = graph = self._evaluate(self._differentiated, self._copied)
        except Exception as error:  # of any type, it sends the steps to PyTorch
            raise RuntimeError(f"{self._call.name} raised {error!r}") from error
        if self._differentiated:
            self._graphs[self._position, step] = graph
        for tensor, destination in zip(self._wanted, self.results, strict=True):
            result = results[tensor]
            if result.shape != destination.shape:
                raise RuntimeError(f"{self._call.name} gives another shape than at the first step")
            destination.copy_(result.detach() if result.requires_grad else result)


class _Backward(_Runner):
    def __init__(self, owner: HostCalls, request: _core.HostRequest) -> None:
        super().__init__(owner, request)
        self._retains = torch._C._autograd._get_current_graph_task_keep_graph()

    def __call__(self, step: int) -> None:
        key = self._position, step
        kept = self._graphs.get(key) if self._retains else self._graphs.pop(key, None)
        found = self._differentiate(*(kept or self._evaluate(self._wanted, ())))
        for destination, gradient in zip(self.results, found, strict=True):
            if gradient is None:
                destination.zero_()
            else:
                destination.copy_(gradient.to_dense() if gradient.is_sparse else gradient)

    def _differentiate(
        self, leaves: dict[int, Tensor], results: dict[int, Tensor]
    ) -> Sequence[Tensor | None]:
        given = [tensor for tensor in self._gradients if results[tensor].requires_grad]
        if not given:
            return [None] * len(self._wanted)
        # `torch.autograd.grad` would take longer over its arguments than a small op does.
        return torch.autograd.Variable._execution_engine.run_backward(
            tuple(map(results.get, given)),
            tuple(map(self._gradients.get, given)),
            self._retains,
            False,
            tuple(map(leaves.get, self._wanted)),
            allow_unreachable=True,
            accumulate_grad=False,
        )
