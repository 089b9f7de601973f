"""The primitive of a chain. `xla_ffi/ops/chain/call.h` defines its format, a stored one."""

import enum
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray

from jax_gradops._backend import ffi
from jax_gradops._backend.backends import CPU
from jax_gradops._backend.shards import Shards, lower_on_shards, shard_shape
from jax_gradops._core.spec import Attributes, Call
from jax_gradops._ops.conv import specs
from jax_gradops._ops.conv.options import ConvOptions
from jax_gradops._ops.loop import code
from jax_gradops._ops.loop.generated import generate

TARGET = "gradops_chain_v1"
MOST_LINKS, MOST_ARRAYS, MOST_BANDS = 16, 256, 2**16

Cut = enum.IntEnum("Cut", "WHOLE BY_IMAGE BY_ROW", start=0)
# By a link's kind. The first is a loop.
_SPECS = (None, specs.FORWARD, specs.INPUT_GRAD, specs.WEIGHT_GRAD)
_DTYPES = ("float32", "float64", "bfloat16", "float16", "uint8", "int32", "bool")


class Link(NamedTuple):
    spec: Any  # None for a loop
    options: ConvOptions | code.Attributes
    # Places among the chain's operands, its results, and then its inner arrays.
    operands: tuple[int, ...]
    results: tuple[int, ...]


class Chain(NamedTuple):
    links: tuple[Link, ...]
    cuts: tuple[Cut, ...]
    inner_types: tuple[Any, ...]
    bands: int
    slices: int


def _attributes_of(chain: Chain, outer_types: list[Any]) -> Attributes:
    """Also generates the code of its loops."""
    types = [*outer_types, *chain.inner_types]
    attributes: Attributes = {
        "links": tuple(_SPECS.index(link.spec) for link in chain.links),
        "cuts": chain.cuts,
        "bands": chain.bands,
        "slices": chain.slices,
    }
    if dtypes := tuple(_DTYPES.index(own.dtype.name) for own in chain.inner_types):
        attributes["inner_dtypes"] = dtypes
    attributes |= {f"inner{i}_shape": own.shape for i, own in enumerate(chain.inner_types)}
    for i, (spec, options, *places) in enumerate(chain.links):
        operands, results = ([types[place] for place in side] for side in places)
        if isinstance(options, code.Attributes):
            generate(options, operands, results)
            own = options.given()
        else:
            own = CPU.attributes(Call(spec, options, operands, results))
        own |= {"operands": places[0], "results": places[1]}
        attributes |= {f"link{i}_{name}": value for name, value in own.items()}
    return attributes


def read_links(
    attributes: Attributes, outer_types: Sequence[Any]
) -> Iterator[tuple[Any, list[Any], list[Any], Attributes]]:
    """Each link's spec, operands, results and attributes. A type is a shape and a dtype's name."""
    given: dict[str, Any] = attributes
    inner = enumerate(given.get("inner_dtypes", ()))
    types = [*outer_types, *((tuple(given[f"inner{i}_shape"]), _DTYPES[own]) for i, own in inner)]
    for i, kind in enumerate(given["links"]):
        start = f"link{i}_"
        own = {name.removeprefix(start): given[name] for name in given if name.startswith(start)}
        operands, results = ([types[n] for n in own.pop(side)] for side in ("operands", "results"))
        yield _SPECS[kind], operands, results, own


def check(chain: Chain, operands: Sequence[Any], results: Sequence[Any]) -> None:
    """Raises `ValueError` now, if the handler would refuse the chain when the program runs."""
    given, made = map(ffi.plain_types, (operands, results))
    CPU.extension.plan(TARGET, given, made, _attributes_of(chain, [*operands, *results]))


def on_one_device(chain: Chain, arrays: Sequence[Any], devices: int) -> list[Any]:
    """The types of a device's part of the chain's first arrays."""
    return [
        ShapedArray(own.shape if cut is Cut.WHOLE else shard_shape(own.shape, devices), own.dtype)
        for own, cut in zip(arrays, chain.cuts, strict=False)
    ]


def _lower(ctx: Any, *operands: Any, chain: Chain, shards: Shards | None, **params: Any) -> Any:
    if shards:
        run = partial(chain_p.bind, chain=chain, shards=None, **params | {"replaced": ()})
        outer = chain.cuts[: len(operands) + len(ctx.avals_out)]
        are_divided = [cut is not Cut.WHOLE for cut in outer]
        return lower_on_shards(ctx, operands, shards, are_divided, run)
    attributes = _attributes_of(chain, [*ctx.avals_in, *ctx.avals_out])
    rule = jax.ffi.ffi_lowering(TARGET, operand_output_aliases=dict(params["in_place"]))
    return rule(ctx, *operands, **ffi.encode(attributes))


# Beside `chain` and `types`, its parameters are `replaced`, the equations that its links stand for;
# `in_place`, as for a loop; and `shards`, if its batch is sharded. `chain` is then one device's.
chain_p = ffi.typed_primitive("chain", _lower)
