"""Checks one case on a GPU, then times it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.case import CHANNELS_FIRST, CHANNELS_LAST, Case
from benchmarks.check import PEER_HALF_TOLERANCE, TOLERANCES, WrongResultError
from benchmarks.contenders import OURS, OURS_APART, PEERS, STOCK, Contender
from benchmarks.gpu.check import check_on_device
from benchmarks.gpu.contenders import (
    Queued,
    jax_contender,
    reference_results,
    torch_contender,
    torch_queued,
)
from benchmarks.gpu.device import Device
from benchmarks.gpu.results import kinds_of
from benchmarks.layers import Layer
from benchmarks.measure import Measurement, call_once, fastest_by_library
from benchmarks.timing import ROUNDS, time_alternately

# A peer may use TF32, which keeps 10 bits of each factor, or a transform such as Winograd's.
PEER_FLOAT32_TOLERANCE = 5e-3


def measure_copy_bandwidth(device: Device) -> float:
    """Bytes read plus written per second, timed as the layers are."""
    source = torch.randn(device.launch_bytes // 4, device=device.in_torch)
    target = torch.empty_like(source)
    copy = torch_queued(device, lambda: [[target.copy_(source)]])
    return 2 * source.nbytes / _seconds_per_pass([copy], ROUNDS)[copy]


def measure_on(
    device: Device,
    bandwidth: float,
    layer: Layer,
    case: Case,
    *,
    layout: str = CHANNELS_LAST,
    stock: bool = True,
    rounds: int = ROUNDS,
) -> Measurement:
    """Raises if our result is wrong. A peer that disagrees is noted, and still timed.

    Peers break the ties of a maximum in their own ways, and at these sizes there are ties.
    """
    label, notes = f"{layer.name} {layer.dtype} {case.pass_name}", []
    with jax.default_device(device.in_jax), jax.enable_x64(case.dtype == np.float64):
        expected = reference_results(device, case)
        functions, kinds = {OURS: case.ours}, {OURS: kinds_of(case.ours, case, layout)}
        if case.apart and (apart := kinds_of(case.apart, case, layout)) != kinds[OURS]:
            functions[OURS_APART], kinds[OURS_APART] = case.apart, apart
        ours = [jax_contender(device, name, own, case, layout) for name, own in functions.items()]
        for contender in ours:
            _check(label, layer, case, contender, expected)
        in_torch = [
            torch_contender(device, function, case, order)
            for function in case.torch
            for order in (CHANNELS_LAST, CHANNELS_FIRST)
        ]
        peers = list(in_torch)
        for function in case.stock if stock else ():
            try:
                peers.append(jax_contender(device, STOCK, function, case, layout))
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                notes.append(f"{label}, {STOCK}: ran out of memory")
        for peer in peers:
            try:
                _check(label, layer, case, peer, expected)
            except WrongResultError as error:
                notes.append(str(error))
        seconds = _seconds_per_pass([*ours, *peers], rounds)

    return Measurement(
        layer,
        case.pass_name,
        seconds=fastest_by_library(seconds),
        torch_layout=min(in_torch, key=seconds.__getitem__).layout,
        limit_seconds=case.least_bytes / bandwidth,
        notes=notes,
        layout=layout,
        kinds=kinds,
    )


def _check(
    label: str, layer: Layer, case: Case, contender: Contender, expected: Sequence[torch.Tensor]
) -> None:
    is_half, tolerance = case.dtype.itemsize == 2, TOLERANCES[case.dtype.itemsize]
    if contender.library in PEERS and case.dtype != np.float64:
        tolerance = PEER_HALF_TOLERANCE if is_half else PEER_FLOAT32_TOLERANCE
    elif is_half and layer.op == "separable_conv":  # Rounds between its two convolutions.
        tolerance = float(jnp.finfo(case.dtype).eps)
    results, _ = call_once(case, contender)
    label = f"{label}, {contender.library} ({contender.layout}) against PyTorch in float64"
    check_on_device(label, results, expected, tolerance, getattr(torch, case.dtype.name))


def _seconds_per_pass(contenders: Sequence[Queued], rounds: int) -> dict[Contender, float]:
    # Brief turns will do, since a call is many passes and the host's threads do not slow the GPU.
    seconds = time_alternately({own: own.call_seconds for own in contenders}, rounds, brief=True)
    return {contender: seconds[contender] / contender.passes_per_call for contender in contenders}
