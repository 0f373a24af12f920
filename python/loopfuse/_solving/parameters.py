"""Takes gradients from the tensors that a function reads to the parameters of an adjoint solve."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from loopfuse._run.complex_parts import as_complex, as_real


def _parameters_of(model: nn.Module) -> Iterator[Tensor]:
    for module in model.modules():
        yield from module.parameters(recurse=False)
        if getattr(module, "_is_replica", False):  # DataParallel's keep them as plain attributes
            yield from (value for value in vars(module).values() if isinstance(value, Tensor))


def adjoint_parameters(name: str, equation: Any, given: Iterable[Tensor] | None) -> list[Tensor]:
    """Those that require a gradient, each once. `name` is that of the argument `equation`."""
    if given is None and not isinstance(equation, nn.Module):
        raise ValueError(
            f"{name} is no nn.Module, so give its parameters as adjoint_params, or () for none"
        )
    params = _parameters_of(equation) if given is None else given
    return [*{id(param): param for param in params if param.requires_grad}.values()]


class Routes:
    """The function may read a parameter, or what was computed from some before the solve."""

    def __init__(self, tensors: Sequence[Tensor], params: Sequence[Tensor]) -> None:
        positions = {id(param): i for i, param in enumerate(params)}
        self.wanted = tuple(id(t) in positions or t.grad_fn is not None for t in tensors)
        self._targets = [positions.get(id(tensor)) for tensor in self.among(tensors)]

    def among(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The wanted ones."""
        return [tensor for tensor, wanted in zip(tensors, self.wanted, strict=True) if wanted]

    def zeros(self, tensors: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        """Totals to start from. As in a kernel, that of a complex tensor has its parts in front."""
        return [like.new_zeros(as_real(tensor, 0).shape) for tensor in self.among(tensors)]

    def gradients_of(
        self, params: Sequence[Tensor], tensors: Sequence[Tensor], totals: Sequence[Tensor]
    ) -> list[Tensor]:
        gradients = [torch.zeros_like(param) for param in params]
        derived = []
        for tensor, target, total in zip(self.among(tensors), self._targets, totals, strict=True):
            total = (as_complex(total, 0) if tensor.is_complex() else total).to(tensor.dtype)
            if target is None:
                derived.append((tensor, total))
            else:
                gradients[target] += total
        if derived and params:
            outputs, cotangents = zip(*derived, strict=True)
            found = torch.autograd.grad(
                outputs, params, cotangents, retain_graph=True, materialize_grads=True
            )
            gradients = [own + more for own, more in zip(gradients, found, strict=True)]
        return gradients
