"""Contenders whose time is the device's, not that of launching work or waiting for it.

One launch runs the pass on several copies of the inputs, so that none is still in a cache: as one
executable in JAX, and as one graph in PyTorch. One call queues several launches and waits once.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Case, Function, Role
from benchmarks.contenders import TORCH, Contender, jax_inputs, torch_inputs
from benchmarks.gpu.device import Device, Launch
from benchmarks.timing import timed

MOST_COPIES = 16
MOST_LAUNCHES = 16
CALL_SECONDS = 0.01


@dataclass(frozen=True)
class Queued(Contender):
    passes_per_call: int = 1
    call_seconds: float = 0  # A first estimate.


def jax_contender(
    device: Device, library: str, function: Function, case: Case, layout: str
) -> Queued:
    def on_each(copies: Sequence[Sequence[jax.Array]]) -> list[Sequence[jax.Array]]:
        return [function(layout, *inputs) for inputs in copies]

    copies = _copies(device, case, jax_inputs(case, layout), jnp.copy)
    with jax.default_matmul_precision(None if device.tf32 else "highest"):
        compiled = jax.jit(on_each).lower(copies).compile()
    launch = partial(compiled, copies)
    return _queued(library, layout, launch, jax.block_until_ready, partial(_jax_to_tensor, layout))


def torch_contender(device: Device, function: Function, case: Case, layout: str) -> Queued:
    tensors = torch_inputs(case, layout, device.in_torch)
    copies = _copies(device, case, tensors, torch.clone)
    return torch_queued(device, lambda: [function(*inputs) for inputs in copies], layout)


def torch_queued(device: Device, launch: Launch, layout: str = CHANNELS_LAST) -> Queued:
    """`launch` returns a list of results for each pass that it runs."""
    recorded = device.record_torch(launch)
    return _queued(TORCH, layout, recorded, lambda _: device.wait_for_torch(), _channels_last)


def reference_results(device: Device, case: Case) -> list[torch.Tensor]:
    """PyTorch's, computed in float64, where neither TF32 nor cuDNN's choice of algorithm shows."""
    inputs = [tensor.double() for tensor in torch_inputs(case, CHANNELS_FIRST, device.in_torch)]
    was_tuning, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        results = case.torch[0](*inputs)
    finally:
        torch.backends.cudnn.benchmark = was_tuning
    outputs = zip(case.output_roles, results, strict=True)
    return [_channels_last(role, result) for role, result in outputs]


def _copies(
    device: Device, case: Case, inputs: list[Any], copy: Callable[[Any], Any]
) -> list[list[Any]]:
    count = min(math.ceil(device.launch_bytes / case.least_bytes), MOST_COPIES)
    return [inputs, *([copy(array) for array in inputs] for _ in range(count - 1))]


def _queued(
    library: str,
    layout: str,
    launch: Launch,
    wait: Callable[[Any], object],
    to_channels_last: Callable[[Role, Any], torch.Tensor],
) -> Queued:
    def run(launches: int) -> Sequence[Sequence[Any]]:
        for _ in range(launches - 1):
            launch()
        results = launch()
        wait(results)  # Launches finish in order.
        return results

    copies = len(run(1))  # The first launch also loads the code.
    _, seconds = timed(lambda: run(1))
    launches = min(math.ceil(CALL_SECONDS / seconds), MOST_LAUNCHES)
    return Queued(
        library,
        layout,
        call=lambda: run(launches)[-1],
        to_channels_last=to_channels_last,
        passes_per_call=launches * copies,
        call_seconds=launches * seconds,
    )


def _channels_last(role: Role, result: torch.Tensor) -> torch.Tensor:
    return result.permute(np.argsort(role.channels_first_axes(result.ndim)).tolist())


def _jax_to_tensor(layout: str, role: Role, result: jax.Array) -> torch.Tensor:
    tensor = torch.from_dlpack(result)
    return tensor if layout == CHANNELS_LAST else _channels_last(role, tensor)
