"""Calls a `lax` function with our primitives in the place of its own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import evaluate, unwrapped
from jax_gradops._dropin.translation import translate


def call_on_kernels(function: Callable[..., Any], *args: Any) -> Any:
    """Traces `function`, so that `lax` itself checks and interprets its arguments."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    given = [*closed.consts, *jax.tree.leaves(args)]
    results = evaluate(unwrapped(closed), given, _results_of, lambda literal: literal.val)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _results_of(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    entry = registry.ENTRIES.get(primitive)
    if isinstance(entry, registry.Rewrite):
        rewritten = entry.rewrite(params)
        if not isinstance(rewritten, str):
            return [call_on_kernels(rewritten, *operands)]
    elif entry is not None:
        translation = translate(entry, Equation.from_jaxpr(equation))
        if not isinstance(translation, str):
            return [translation.run(*operands)]
    return jax.tree.leaves(primitive.bind(*operands, **params))
