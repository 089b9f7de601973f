"""Makes Threefry's bits in a loop, together with the uniform floats and masks that follow exactly.

The rest of each sampler stays with XLA, whose rounding decides the bits of, say, a normal.
"""

from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from jax_gradops._core.jax_internals import counts_elements, has_plain_effects, is_annotated
from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._dropin.vocabulary import MOVES, is_sampler
from jax_gradops._ops.loop.code import ALL_AXES, ROWS, Attributes, Code
from jax_gradops._ops.loop.code import Op as Operation
from jax_gradops._program.ir.batches import count_shards, depths_in
from jax_gradops._program.ir.builder import Builder
from jax_gradops._program.ir.graph import OPAQUE, Graph, Node, Value
from jax_gradops._program.ir.patterns import Op, rewrite, rule
from jax_gradops._program.ir.views import before_reshapes, constant_of, is_alias
from jax_gradops._program.rewrites.explicit_mesh import keeps_types, without_explicit_axes
from jax_gradops._program.rewrites.inline import says_nothing_to_xla, write_out

# For fewer, XLA's code takes no longer than a call.
LEAST_ELEMENTS = 1024
_MOST_SEARCHED = 64
# The options of `random_bits` in newer releases of JAX.
_DEFAULTS = {"num_streams": 1, "out_sharding": None}
# The steps from the bits to a float from 0 up to 1, last first, each with its constant.
_UNIFORM = (
    *(("add", 0), ("mul", 1), ("sub", 1), ("bitcast_convert_type", None)),
    *(("or", 0x3F800000), ("shift_right_logical", 9)),
)


def take_random_bits(program: Graph) -> None:
    for graph in program.with_bodies():
        for rules in ([open_sampler], [take_mask], [take_uniform], [take_bits]):
            rewrite(graph, rules)


@cache
def _threefry() -> Any:
    return jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")).dtype


def _has_bits(equation: Any) -> bool:
    """Whether it makes bits that a loop should, or is a sampler that does."""
    name, params = equation.primitive.name, equation.params
    if name == "jit" and is_sampler(body := unwrapped(params["jaxpr"])):
        return not is_annotated(equation) and any(map(_has_bits, body.eqns))
    if name != "random_bits" or is_annotated(equation):
        return False
    options = params.keys() - {"bit_width", "shape"}
    if any(option not in _DEFAULTS or params[option] != _DEFAULTS[option] for option in options):
        return False
    size = equation.outvars[0].aval.size
    is_plain = equation.invars[0].aval.dtype == _threefry() and counts_elements(equation)
    return is_plain and params["bit_width"] <= 32 and LEAST_ELEMENTS <= size < 2**32


def _is_taken(node: Node, name: str) -> bool:
    is_jaxs = node.primitive is node.equation.primitive
    return node.primitive.name == name and is_jaxs and _has_bits(node.equation)


@rule(Op(OPAQUE, where=lambda node: _is_taken(node, "jit")))
def open_sampler(build: Builder, call: Node) -> list[Value] | None:
    if not (says_nothing_to_xla(call) and has_plain_effects(call.effects)):
        return None
    results = write_out(build, call, call.params["jaxpr"], call.operands)
    for node in build.made:
        is_constant = node.kind == "convert_element_type" and node.result.size == 1
        node.kind = node.kind if node.kind in MOVES or is_constant else OPAQUE
    return results


def _constant(value: Value) -> Any:
    """The sampler takes the difference of its bounds."""
    node = before_reshapes(value).producer
    if node.primitive is not lax.sub_p:
        return constant_of(value)
    high, low = map(constant_of, node.operands)
    return None if high is None or low is None else high - low


def _bits_of_uniform(value: Value) -> Node | None:
    """If it is a float32 from `jax.random.uniform` with the usual bounds."""
    node = before_reshapes(value).producer
    is_clipped = node.primitive is lax.max_p and constant_of(node.operands[0]) == 0
    if not is_clipped or value.dtype != np.float32:
        return None
    node = before_reshapes(node.operands[1]).producer
    for name, constant in _UNIFORM:
        if node.kind != OPAQUE or node.primitive.name != name:
            return None
        if constant is not None and _constant(node.operands[1]) != constant:
            return None
        node = before_reshapes(node.operands[0]).producer
    is_whole = node.kind == OPAQUE and node.result.size == value.size
    return node if is_whole and _is_taken(node, "random_bits") else None


@rule(Op(f"lt {OPAQUE}", "x", "chance", where=lambda node: node.primitive is lax.lt_p))
def take_mask(build: Builder, less: Node, x: Value, chance: Value) -> Value | None:
    bits = _bits_of_uniform(x) if chance.size == 1 and len(x.readers) == 1 else None
    return _loop(build, bits, np.dtype(bool), chance) if bits else None


@rule(Op(OPAQUE, where=lambda node: node.primitive is lax.max_p))
def take_uniform(build: Builder, node: Node) -> Value | None:
    bits = _bits_of_uniform(node.result)
    return _loop(build, bits, np.dtype("float32")) if bits else None


@rule(Op(OPAQUE, where=lambda node: _is_taken(node, "random_bits")))
def take_bits(build: Builder, bits: Node) -> Value | None:
    made = _loop(build, bits, np.dtype("int32"))
    return made and build.convert(made, bits.result.dtype)


def _goes_with_the_batch(graph: Graph, bits: Value) -> bool:
    """Whether XLA would divide it along its outermost axis, to suit what it is used with."""
    depths, pending = graph.analysis(depths_in), [bits]

    def holds_to_type(reader: Node) -> bool:
        if not keeps_types(reader) or is_alias(reader):
            return False
        is_reshard = reader.primitive and reader.primitive.name == "reshard"
        return not (is_reshard and depths.get(reader.result) == 1)

    for value in pending:
        if value in depths or len(pending) > _MOST_SEARCHED:
            return depths.get(value) == 1
        # On explicit axes its type says that each device has all of it.
        if value.type.sharding.mesh.explicit_axes and any(map(holds_to_type, value.readers)):
            return False
        readers = (reader for reader in value.readers if reader.kind != "transpose")
        pending += (v for reader in readers for v in reader.results if v.size == bits.size)
    return False


def _half_of_keys(half: int, parts: int, keys: jax.Array) -> jax.Array:
    return jax.random.key_data(keys)[..., half].astype(jnp.int32).ravel().repeat(parts)


def _starts(rows: int, columns: int, parts: int, devices: int) -> jax.Array:
    """What makes a row's counters of its points' numbers, which start at zero on each device."""
    row = lax.iota(jnp.uint32, rows)
    ahead = row % np.uint32(parts) - row % np.uint32(rows // devices)
    return (ahead * np.uint32(columns)).astype(jnp.int32)


def _loop(build: Builder, bits: Node, dtype: np.dtype, *chance: Value) -> Value | None:
    """It has a row for each key; or for each device, if those share one key."""
    (keys,), code, devices = bits.operands, Code(), count_shards(build.graph)
    parts = devices if keys.size == 1 else 1
    rows = keys.size * parts
    columns, rest = divmod(bits.result.size, rows)
    is_divided = devices == 1 or _goes_with_the_batch(build.graph, build.like.result)
    if rest or rows % devices or not is_divided:
        return None
    operands = [build.call(_half_of_keys, [keys], half, parts) for half in (0, 1)]
    operands += [build.call(_starts, [], rows, columns, parts, devices), *chance]
    # An explicit type would say that each device has all of the keys, and XLA would gather them.
    if shards := build.graph.shards:
        for made in (made for node in build.made for made in node.results):
            made.type = without_explicit_axes(shards, made.type)
            made.atom = Var(made.type)
    first, second, start, *limit = map(code.read, operands)
    counter = code(Operation.ADD_INTEGERS, code(Operation.PLACE), start)
    value = code(Operation.THREEFRY, first, second, counter)
    value = value if dtype == np.int32 else code(Operation.UNIFORM, value)
    value = code(Operation.LESS, value, *limit) if limit else value
    axes = (ROWS, ROWS, ROWS, *(0 for _ in limit), ALL_AXES)
    types = (build.type(bits.result.shape, dtype),)
    loop = Attributes((1, rows, columns), axes, code.integers(), (value,))
    return build.loop(loop, types, operands, fused=("random_bits",)).result
