"""Registers our pools as the replacement for `lax`'s window reductions and their derivatives."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, primitives

from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Replacement
from jax_gradops._ops.pool import initial_value, xla_time
from jax_gradops._ops.pool.translate import REDUCTIONS, SELECTIONS, translate

_OTHER_REDUCTION = "the kernels reduce one array of floats by max, min or add"


def _jvp(
    primitive: Primitive,
    run: Replacement,
    primals: Sequence[Any],
    tangents: dict[int, jax.Array],
    params: Mapping[str, Any],
) -> Any:
    """The derivative of the replacement. JAX's own rule would hide the winners and the stride."""

    def of_differentiated(values: dict[int, jax.Array]) -> Any:
        result = run(*(values.get(place, primal) for place, primal in enumerate(primals)))
        return [result] if primitive.multiple_results else result

    return jax.jvp(of_differentiated, [{place: primals[place] for place in tangents}], [tangents])


def _without_initial_value(params: Mapping[str, Any]) -> Replacement | str:
    return initial_value.separate(params) or _OTHER_REDUCTION


_POOL = registry.Takeover(translate, xla_time.count_work, _jvp, under_vmap=False)
for _primitive in REDUCTIONS:
    registry.register(_primitive, _POOL)
for _primitive in SELECTIONS:
    registry.register(_primitive, _POOL._replace(jvp=None))
registry.register(primitives.reduce_window_p, registry.Rewrite(_without_initial_value, _jvp))
registry.DECLINED[primitives.select_and_scatter_p] = _OTHER_REDUCTION
