"""Builds cases from one operator, as each library writes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.case import Case, Function, Role

Operands = Sequence[tuple[Role, np.ndarray]]


@dataclass(frozen=True)
class Operator:
    """Functions as in `Case`, but of one result."""

    ours: Callable[..., jax.Array]
    stock: Sequence[Callable[..., jax.Array]]
    torch: Sequence[Callable[..., torch.Tensor]]

    def case(
        self,
        inputs: Operands,
        flops: float,
        least_bytes: float,
        pass_name: str = "forward",
        output_role: Role = Role.ACTIVATION,
    ) -> Case:
        """The operator as it stands."""
        functions = self._wrapped(_as_list, _as_list)
        return Case(pass_name, inputs, [output_role], *functions, flops, least_bytes)

    def training_case(
        self, inputs: Operands, dy: np.ndarray, flops: float, least_bytes: float
    ) -> Case:
        """The result and every gradient, for a backward pass that needs what forward saved."""
        return Case(
            "forward+backward",
            [*inputs, (Role.ACTIVATION, dy)],
            [Role.ACTIVATION, *(role for role, _ in inputs)],
            *self._wrapped(_jax_forward_backward, _torch_forward_backward),
            flops,
            least_bytes,
        )

    def _wrapped(
        self, in_jax: Function, in_torch: Function
    ) -> tuple[Function, list[Function], list[Function]]:
        return (
            partial(in_jax, self.ours),
            [partial(in_jax, function) for function in self.stock],
            [partial(in_torch, function) for function in self.torch],
        )


def _as_list(function: Callable[..., Any], *arguments: Any) -> list[Any]:
    return [function(*arguments)]


def _jax_forward_backward(
    function: Callable[..., jax.Array], layout: str, *arrays: jax.Array
) -> list[jax.Array]:
    *operands, dy = arrays
    y, pullback = jax.vjp(partial(function, layout), *operands)
    return [y, *pullback(dy)]


def _torch_forward_backward(
    function: Callable[..., torch.Tensor], *tensors: torch.Tensor
) -> list[torch.Tensor]:
    *operands, dy = tensors
    operands = [operand.detach().requires_grad_() for operand in operands]
    y = function(*operands)
    return [y.detach(), *torch.autograd.grad(y, operands, dy)]
