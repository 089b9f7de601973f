"""Calls a `lax` function with our primitives in the place of its own."""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import unwrapped
from jax_gradops._dropin.translation import translate


def call_on_kernels(function: Callable[..., Any], *args: Any) -> Any:
    """Traces `function`, so that `lax` itself checks and interprets its arguments."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    jaxpr = unwrapped(closed)
    variables, known = [*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *jax.tree.leaves(args)]
    values = dict(zip(variables, known, strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = _evaluate(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
    return jax.tree.unflatten(jax.tree.structure(shapes), map(read, jaxpr.outvars))


def _evaluate(equation: JaxprEqn, operands: list[Any]) -> Any:
    primitive, params = equation.primitive, equation.params
    entry = registry.ENTRIES.get(primitive)
    if isinstance(entry, registry.Rewrite):
        rewritten = entry.rewrite(params)
        if not isinstance(rewritten, str):
            return call_on_kernels(rewritten, *operands)
    elif entry is not None:
        translation = translate(entry, Equation.from_jaxpr(equation))
        if not isinstance(translation, str):
            return translation.run(*operands)
    return primitive.bind(*operands, **params)
