"""What one call of a handler in a compiled program does: its kernel, FLOPs and bytes."""

import math
from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir

from jax_gradops._backend import route
from jax_gradops._backend.backends import BACKENDS
from jax_gradops._ops.chain import primitives as chain
from jax_gradops._ops.conv import specs as conv
from jax_gradops._ops.loop.primitives import TARGET as LOOP_TARGET
from jax_gradops._ops.product_chain import primitives as product_chain
from jax_gradops._tools.hlo import Array, Instruction

# The places of the layer's output and of its weights, among the first two operands and the result.
_CONVOLUTIONS = {
    conv.FORWARD.name: (2, 1),
    conv.INPUT_GRAD.name: (0, 1),
    conv.WEIGHT_GRAD.name: (1, 2),
}


class Work(NamedTuple):
    kernel: str | None
    # Those of the direct method. None unless it has convolutions or products.
    flops: int | None
    # Of its operands and results.
    bytes: int
    # Of a chain: each link's operation and kernel.
    links: tuple[tuple[str, str], ...] = ()


def work_of(call: Instruction, platform: str) -> Work:
    if call.target == LOOP_TARGET:
        return Work("loop", None, _bytes(*call.operands, *call.results))
    attributes = _parse(call.attributes)
    if call.target == product_chain.TARGET:
        flops = 2 * product_chain.count_multiplications(attributes) if attributes else None
        return Work("product_chain", flops, _bytes(*call.operands, *call.results))
    if call.target == chain.TARGET:
        return _work_of_chain([*call.operands, *call.results], attributes, platform)
    spec = next(spec for spec in route.SPECS.values() if spec.name == call.kind)
    axes = 2 if attributes.pop("two_problem_axes", False) else 1
    # Any further operand only tells XLA when to start, and any further result is a workspace.
    operands, results = (
        [Array((math.prod(shape[:axes]), *shape[axes:]), dtype) for shape, dtype in arrays]
        for arrays in (call.operands[: len(spec.operands)], call.results[: len(spec.results)])
    )
    return _work_of_pass(spec, operands, results, attributes, platform)


def _work_of_chain(arrays: list[Array], attributes: dict[str, Any], platform: str) -> Work:
    links, flops = [], 0
    for spec, operands, results, own in chain.read_links(attributes, arrays) if attributes else ():
        if spec is None:
            links.append(("fused_loop", "loop"))
            continue
        work = _work_of_pass(spec, operands, results, own, platform)
        links.append((spec.name, work.kernel or ""))
        flops += work.flops or 0
    return Work("chain", flops, _bytes(*arrays), tuple(links))


def _work_of_pass(
    spec: Any, operands: list[Array], results: list[Array], attributes: Any, platform: str
) -> Work:
    kernel = flops = None
    if backend := BACKENDS.get(platform):
        with suppress(ValueError):  # XLA prints attributes as it likes, and the times still count.
            kernel = backend.extension.plan(spec.target.name, operands, results, attributes, 1)[0]
    if places := _CONVOLUTIONS.get(spec.name):
        y, w = ((*operands[:2], *results)[place][0] for place in places)
        channels = y[2 if attributes.get("channels_first") else -1]
        flops = 2 * math.prod(y) // max(channels, 1) * math.prod(w[1:])
    return Work(kernel, flops, _bytes(*operands, *results))


def _bytes(*arrays: Array) -> int:
    return sum(math.prod(shape) * jnp.dtype(dtype).itemsize for shape, dtype in arrays)


def _parse(attributes: str) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        return value.value if hasattr(value, "value") else np.array(value).tolist()

    with ir.Context():
        entries: Any = ir.DictAttr(ir.Attribute.parse(attributes))
        return {entries[i].name: plain(entries[i].attr) for i in range(len(entries))}
