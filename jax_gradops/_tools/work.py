"""What one call of a handler in a compiled program does: its kernel, FLOPs and bytes."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from jax_gradops._backend import route
from jax_gradops._backend.backends import BACKENDS
from jax_gradops._ops.conv import specs as conv
from jax_gradops._ops.loop.primitives import TARGET as LOOP_TARGET
from jax_gradops._tools.hlo import Instruction

# The places of the layer's output and of its weights, among the first two operands and the result.
_CONVOLUTIONS = {
    conv.FORWARD.name: (2, 1),
    conv.INPUT_GRAD.name: (0, 1),
    conv.WEIGHT_GRAD.name: (1, 2),
}


class Work(NamedTuple):
    kernel: str | None
    # Those of the direct method. None unless it is a convolution.
    flops: int | None
    # Of its operands and results.
    bytes: int


def work_of(call: Instruction, platform: str) -> Work:
    specs = {spec.name: spec for spec in route.SPECS.values()}
    if spec := specs.get(call.kind):
        # Any further operand only tells XLA when to start, and any further result is a workspace.
        operands, results = call.operands[: len(spec.operands)], call.results[: len(spec.results)]
        call = call._replace(operands=operands, results=results)
    arrays = (*call.operands, *call.results)
    size = sum(math.prod(array.shape) * jnp.dtype(array.dtype).itemsize for array in arrays)
    if call.target == LOOP_TARGET:
        return Work("loop", None, size)
    attributes = _parse(call.attributes)
    if attributes.pop("two_problem_axes", False):
        call = _with_one_problem_axis(call)
    return Work(_kernel(call, attributes, platform), _flops(call, attributes), size)


def _with_one_problem_axis(call: Instruction) -> Instruction:
    operands, results = (
        tuple(a._replace(shape=(math.prod(a.shape[:2]), *a.shape[2:])) for a in arrays)
        for arrays in (call.operands, call.results)
    )
    return call._replace(operands=operands, results=results)


def _parse(attributes: str) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.value if hasattr(value, "value") else np.array(value).tolist()

    with ir.Context():
        entries: Any = ir.DictAttr(ir.Attribute.parse(attributes))
        return {entries[i].name: plain(entries[i].attr) for i in range(len(entries))}


def _kernel(call: Instruction, attributes: dict[str, Any], platform: str) -> str | None:
    backend = BACKENDS.get(platform)
    if backend is None:
        return None
    try:
        return backend.extension.plan(call.target, call.operands, call.results, attributes, 1)[0]
    except ValueError:  # XLA prints attributes as it likes, and the times are useful without this.
        return None


def _flops(call: Instruction, attributes: dict[str, Any]) -> int | None:
    if call.kind not in _CONVOLUTIONS:
        return None
    arrays = (*call.operands[:2], call.results[0])
    y, w = (arrays[place].shape for place in _CONVOLUTIONS[call.kind])
    channels = y[2 if attributes.get("channels_first") else -1]
    return 2 * math.prod(y) // max(channels, 1) * math.prod(w[1:])
