"""Which of an equation's functions a solve calls, and how."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopfuse._plan.site import Variables

LEAST_DIFFUSION = 1e-7  # that the log-ratio divides by, as in torchsde

# The functions that can give the drift and the diffusion, or its product with the noise.
_SEPARATE, _JOINT = ("f", "g"), ("f_and_g",)
_WITH_PRIOR = ("f", "g", "h")
_PRODUCTS = (("f_and_g_prod",), ("f", "g_prod"))


class SdeRecipe(NamedTuple):
    """See `Equation` in src/sde/equation.h."""

    functions: tuple[str, ...]
    is_diagonal: bool

    @property
    def gives_product(self) -> bool:
        return self.functions in _PRODUCTS

    @property
    def arguments(self) -> Sequence[str]:
        return ("t", "y", "dw") if self.gives_product else ("t", "y")

    @property
    def results(self) -> Sequence[str]:
        return "drift", "diffusion"

    @property
    def part_axes(self) -> Sequence[int]:
        return ()

    def evaluate(
        self,
        call: Callable[..., Any],
        load: Callable[[str], Any],
        t: Tensor,
        y: Tensor,
        *dw: Tensor,
    ) -> Sequence[Any]:
        """`load` gives each function by its name, and `call` calls it."""
        first, *others = map(load, self.functions)
        if not others:
            return [*call(tuple, call(first, t, y, *dw))]
        if self.functions != _WITH_PRIOR:
            return call(first, t, y), call(others[0], t, y, *dw)
        drift, diffusion, prior = (call(function, t, y[:, :-1]) for function in (first, *others))
        rate = self._log_ratio_rate(drift - prior, diffusion)
        silent = torch.zeros_like(diffusion[:, :1])
        return torch.cat([drift, rate], 1), torch.cat([diffusion, silent], 1)

    def _log_ratio_rate(self, difference: Tensor, diffusion: Tensor) -> Tensor:
        if self.is_diagonal:
            is_large = diffusion.abs() > LEAST_DIFFUSION
            push = difference / torch.where(is_large, diffusion, LEAST_DIFFUSION * diffusion.sign())
        else:
            push = (diffusion.pinverse() @ difference.unsqueeze(2)).squeeze(2)
        return push.square().sum(1, keepdim=True) / 2

    def __call__(self, call: Callable[..., Any], variables: Variables, _: None, /) -> None:
        given = [*map(variables.load, self.arguments)]
        # Views, on which a function may turn gradients on, and take them.
        results = self.evaluate(call, variables.load, *(x.view_as(x) for x in given))
        for name, value in zip([*self.arguments, *self.results], [*given, *results], strict=True):
            variables.load(name)  # what a step reads and then replaces is a carry
            variables.store(name, value.clone())


def choose_recipe(
    functions: Mapping[str, Any],
    is_diagonal: bool,
    logqp: bool,
    takes_product: bool,
    prefers_joint: bool,
) -> SdeRecipe:
    """In torchsde's order of preference."""
    choices = [_JOINT, _SEPARATE] if prefers_joint else [_SEPARATE, _JOINT]
    if takes_product:
        choices = (
            [*_PRODUCTS, *choices] if prefers_joint else [_PRODUCTS[1], *choices, _PRODUCTS[0]]
        )
    for choice in (choices := [_WITH_PRIOR] if logqp else choices):
        if all(name in functions for name in choice):
            return SdeRecipe(choice, is_diagonal)
    ways = "; or ".join(" and ".join(choice) for choice in choices)
    raise ValueError(f"for this solve, sde must define {ways}")
