"""Reads jaxprs. Older releases of JAX wrap one in a `ClosedJaxpr`, to hold its constants."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params, primitives
from jax.interpreters import partial_eval

CONTROL_FLOW = (primitives.scan_p, primitives.while_p, primitives.cond_p)

# Each with whether it is inside a loop or a branch.
Equations = Iterator[tuple[JaxprEqn, bool]]


def unwrapped(closed: Any) -> Any:
    return closed if isinstance(closed, Jaxpr) else closed.jaxpr


def with_equations(closed: Any, equations: Sequence[Any], outputs: Sequence[Any]) -> Any:
    jaxpr = unwrapped(closed).replace(eqns=list(equations), outvars=list(outputs))
    return jaxpr if isinstance(closed, Jaxpr) else closed.replace(jaxpr=jaxpr)


def equations_in(closed: Any, in_control_flow: bool = False) -> Equations:
    """In program order, with those inside calls and control flow."""
    for equation in unwrapped(closed).eqns:
        yield equation, in_control_flow
        for inner in jaxprs_in_params(equation.params):
            yield from equations_in(inner, in_control_flow or equation.primitive in CONTROL_FLOW)


def evaluate(
    jaxpr: Any, given: Sequence[Any], run: Callable[..., Any], of_literal: Callable[[Any], Any]
) -> list[Any]:
    """The outputs, if `run(equation, operands)` gives each equation's results.

    `given` are the constants and then the inputs.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [of_literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, run(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def without_unused(closed: Any, keeps_inputs: bool = False) -> Any:
    jaxpr = unwrapped(closed)
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=keeps_inputs)[0]


def is_real_transpose(step: JaxprEqn) -> bool:
    """Whether it moves data, rather than only axes of length 1."""
    if step.primitive is not primitives.transpose_p:
        return False
    operand: Any = step.invars[0].aval
    order = [axis for axis in step.params["permutation"] if operand.shape[axis] != 1]
    return order != sorted(order)
