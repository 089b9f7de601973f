"""Registers our convolutions as the replacement for `conv_general_dilated`."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, primitives

from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Replacement
from jax_gradops._ops.conv import xla_time
from jax_gradops._ops.conv.translate import translate


def _jvp(
    primitive: Primitive,
    run: Replacement,
    primals: Sequence[Any],
    tangents: dict[int, jax.Array],
    params: Mapping[str, Any],
) -> Any:
    # The result stays `lax`'s primitive, by which `jax.checkpoint`'s policies know it.
    result = primitive.bind(*primals, **params)
    terms = [run(*primals[:place], t, *primals[place + 1 :]) for place, t in tangents.items()]
    return result, reduce(lax.add, terms)


# JAX's own rules would hide the groups and their sharding, and an axis of separate problems.
registry.register(
    primitives.conv_general_dilated_p,
    registry.Takeover(translate, xla_time.count_work, _jvp, under_vmap=True, takes_complex=True),
)
