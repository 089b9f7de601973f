"""The primitive of a product chain. `xla_ffi/ops/product_chain/call.h` has its stored format."""

import enum
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray

from jax_gradops._backend import ffi
from jax_gradops._backend.backends import CPU
from jax_gradops._backend.shards import Shards, lower_on_shards
from jax_gradops._core.spec import Attributes
from jax_gradops._ops.loop import code
from jax_gradops._ops.loop.generated import generate

TARGET = "gradops_product_chain_v1"
MOST_LINKS, MOST_ARRAYS, MOST_BATCH_AXES, MOST_BLOCK_ROWS, MOST_COLUMNS = 32, 128, 6, 384, 2**24

Kind = enum.IntEnum("Kind", "LOOP PRODUCT SUM_OF_PRODUCTS", start=0)


class Matrices(NamedTuple):
    height: int  # 0 if they have the chain's rows
    columns: int
    first: int
    row_step: int
    column_step: int
    batch_steps: tuple[int, ...]


class Link(NamedTuple):
    kind: Kind
    # Places among the chain's operands, its results, and then its inner arrays.
    operands: tuple[int, ...]
    results: tuple[int, ...]
    # Of a loop.
    code: tuple[int, ...] = ()
    result_values: tuple[int, ...] = ()
    maxima: tuple[int, ...] = ()


class ProductChain(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    block_rows: int
    matrices: tuple[Matrices, ...]
    inner_columns: tuple[int, ...]
    links: tuple[Link, ...]


def _attributes_of(chain: ProductChain) -> Attributes:
    attributes = chain._asdict() | {
        "matrices": tuple(n for own in chain.matrices for n in (*own[:-1], *own.batch_steps)),
        "links": tuple(link.kind for link in chain.links),
    }
    for i, link in enumerate(chain.links):
        attributes |= {f"link{i}_{name}": getattr(link, name) for name in Link._fields[1:]}
    return {name: value for name, value in attributes.items() if value}


def count_multiplications(attributes: dict[str, Any]) -> int:
    columns = attributes["matrices"][1 :: len(Matrices._fields) - 1 + len(attributes["batch"])]
    columns = [*columns, *attributes.get("inner_columns", ())]
    products = (i for i, kind in enumerate(attributes["links"]) if kind != Kind.LOOP)
    each = sum(math.prod(columns[n] for n in attributes[f"link{i}_operands"]) for i in products)
    return each * attributes["rows"] * math.prod(attributes["batch"])


def check(chain: ProductChain, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """Raises `ValueError` now, if the handler would refuse the chain when the program runs."""
    given, made = map(ffi.plain_types, (operands, results))
    CPU.extension.plan(TARGET, given, made, _attributes_of(chain))


def _generate_loops(chain: ProductChain, dtypes: Sequence[Any]) -> None:
    """Each as a loop of its own with the same body."""
    arrays = [
        (own.row_step > 0, own.columns, t) for own, t in zip(chain.matrices, dtypes, strict=True)
    ]
    arrays += [(True, columns, np.dtype("float32")) for columns in chain.inner_columns]
    for link in (own for own in chain.links if own.kind is Kind.LOOP):
        own = [arrays[place] for place in (*link.operands, *link.results)]
        widest = max(columns for _, columns, _ in own)
        axes = tuple(code.ROWS * has_rows + code.COLUMNS * (n > 1) for has_rows, n, _ in own)
        types = [ShapedArray((1 + has_rows, n), dtype) for has_rows, n, dtype in own]
        loop = code.Attributes((1, 2, widest), axes, link.code, link.result_values, link.maxima)
        generate(loop, types[: len(link.operands)], types[len(link.operands) :])


def _lower(ctx: Any, *operands: Any, chain: ProductChain, shards: Shards | None, **_: Any) -> Any:
    if shards:
        own = chain._replace(batch=(chain.batch[0] // shards.devices, *chain.batch[1:]))
        run = partial(product_chain_p.bind, chain=own, shards=None, fused=())
        are_divided = [matrices.batch_steps[0] > 0 for matrices in chain.matrices]
        return lower_on_shards(ctx, operands, shards, are_divided, run)
    _generate_loops(chain, [own.dtype for own in (*ctx.avals_in, *ctx.avals_out)])
    return jax.ffi.ffi_lowering(TARGET)(ctx, *operands, **ffi.encode(_attributes_of(chain)))


# Beside `chain` and `types`, its parameters are `fused`, the names of the primitives that it
# replaces; and `shards`, if the first axis of its batch is sharded.
product_chain_p = ffi.typed_primitive("product_chain", _lower)
