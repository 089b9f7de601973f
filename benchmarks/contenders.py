"""Turns a case into calls that are ready to time: inputs placed, code compiled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Case, Function, Role

OURS = "ours"
OURS_APART = "ours, each gradient apart"
OURS_FLOAT32 = "ours in float32"
STOCK = "stock JAX"
TORCH = "PyTorch"
PEERS = (TORCH, STOCK)


@dataclass(frozen=True)
class Contender:
    """One library, in one layout and one way of writing the pass."""

    library: str
    layout: str
    call: Callable[[], Sequence[Any]]  # Returns when the results are complete.
    to_channels_last: Callable[[Role, Any], np.ndarray]
    xla_temp_bytes: int = 0

    def competes_with(self, other: "Contender") -> bool:
        """Whether only the faster of the two counts. PyTorch alone may choose its layout."""
        same_layout = self.library == TORCH or self.layout == other.layout
        return self.library == other.library and same_layout


def jax_contender(library: str, function: Function, case: Case, layout: str) -> Contender:
    inputs = jax_inputs(case, layout)
    compiled = jax.jit(partial(function, layout)).lower(*inputs).compile()
    memory: Any = compiled.memory_analysis()
    return Contender(
        library,
        layout,
        call=lambda: jax.block_until_ready(compiled(*inputs)),
        to_channels_last=partial(from_layout, layout),
        xla_temp_bytes=memory.temp_size_in_bytes,
    )


def torch_contender(function: Function, case: Case, layout: str) -> Contender:
    return Contender(
        TORCH,
        layout,
        call=partial(function, *torch_inputs(case, layout)),
        to_channels_last=partial(from_layout, CHANNELS_FIRST),
    )


def jax_inputs(case: Case, layout: str) -> list[jax.Array]:
    return [jax.device_put(_in_layout(layout, *operand)) for operand in case.inputs]


def torch_inputs(case: Case, layout: str, device: str = "cpu") -> list[torch.Tensor]:
    return [_torch_tensor(layout, *operand, device) for operand in case.inputs]


def _torch_tensor(layout: str, role: Role, array: np.ndarray, device: str) -> torch.Tensor:
    """A tensor with channels-first axes whose memory is in `layout`."""
    # As bytes, because PyTorch cannot read NumPy's bfloat16. The copy has PyTorch's own 64-byte
    # alignment, which NumPy's buffer lacks.
    data = torch.from_numpy(array.view(np.uint8)).to(device, copy=True)
    tensor = data.view(getattr(torch, array.dtype.name))
    tensor = tensor.permute(role.channels_first_axes(array.ndim))
    if layout == CHANNELS_LAST and role is Role.WEIGHT:
        # As a channels-last model holds it; any other order would cost a copy in each pass.
        return tensor.movedim(1, -1).clone(memory_format=torch.contiguous_format).movedim(-1, 1)
    if layout == CHANNELS_LAST:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _in_layout(layout: str, role: Role, array: np.ndarray) -> np.ndarray:
    if layout == CHANNELS_LAST:
        return array
    return array.transpose(role.channels_first_axes(array.ndim)).copy()


def from_layout(layout: str, role: Role, result: Any) -> np.ndarray:
    if result.dtype is torch.bfloat16:
        result = result.view(torch.int16).numpy().view(jnp.bfloat16)
    array = np.asarray(result)
    if layout == CHANNELS_LAST:
        return array
    return array.transpose(np.argsort(role.channels_first_axes(array.ndim)))
