"""The rules that `enable()` puts in front of JAX's own, for the primitives in the registry.

The lowerings alone catch every operation. A takeover may also step in earlier, in the derivative
or batching rule, where JAX's would hide something that our primitives can use.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun, mapped_aval
from jax.interpreters import ad, mlir

from jax_gradops._backend import route
from jax_gradops._backend.backends import BACKENDS
from jax_gradops._core import jax_internals
from jax_gradops._core.switches import taking_over
from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation, Replacement
from jax_gradops._dropin.jaxprs import CONTROL_FLOW
from jax_gradops._dropin.translation import choose

_Rule = Callable[..., Any]

_in_control_flow = ContextVar("in_control_flow", default=False)


def _while_tracing(equation: Equation) -> Replacement | None:
    platform = route.expected_platform()
    # Where control flow would decide the matter, it is left to the lowering, which knows.
    inside, outside = (
        choose(platform, replace(equation, in_control_flow=b)) for b in (True, False)
    )
    return None if isinstance(inside, str) or isinstance(outside, str) else outside


def _lowering(primitive: Primitive, platform: str, stock: _Rule) -> _Rule:
    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        if taking_over.value:
            equation = Equation.of(primitive, ctx.avals_in, params)
            run = choose(platform, replace(equation, in_control_flow=_in_control_flow.get()))
            if not isinstance(run, str):
                return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)
        return _without_takeover(stock)(ctx, *operands, **params)

    return lower


def _noting_control_flow(stock: _Rule) -> _Rule:
    def lower(*args: Any, **params: Any) -> Any:
        before = _in_control_flow.set(True)
        try:
            return stock(*args, **params)
        finally:
            _in_control_flow.reset(before)

    return lower


def _without_takeover(lower: _Rule) -> _Rule:
    """What is left to XLA, by us or by our primitives' XLA route, must not come back here."""

    def shielded(ctx: Any, *operands: Any, **params: Any) -> Any:
        with taking_over(False):
            return lower(jax_internals.with_own_cache(ctx), *operands, **params)

    return shielded


def _without_jit(run: Replacement, operands: Sequence[Any]) -> Replacement:
    """JAX repeats the scopes of a `jit` in a derivative rule: "block/conv/block/conv"."""
    body = jaxpr_as_fun(jax.make_jaxpr(inspect.unwrap(run))(*operands))
    return lambda *arrays: body(*arrays)[0]


def _jvp(primitive: Primitive, ours: registry.Jvp, stock: _Rule) -> _Rule:
    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
        nonzero = {place: t for place, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
        if taking_over.value and nonzero:
            equation = Equation.of(primitive, [jax.typeof(primal) for primal in primals], params)
            if run := _while_tracing(replace(equation, differentiated=True)):
                if any(isinstance(primal, jax.core.Tracer) for primal in primals):
                    run = _without_jit(run, primals)
                return ours(primitive, run, primals, nonzero, params)
        return stock(primals, tangents, **params)

    return jvp


def _batcher(primitive: Primitive, stock: _Rule) -> _Rule:
    def batch(axis_data: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any) -> Any:
        # With one operand shared, JAX's rule makes a larger batch or more filters, which is best.
        if taking_over.value and None not in dims and axis_data.size != 0:
            each = list(map(partial(mapped_aval, axis_data.size), dims, map(jax.typeof, operands)))
            if run := _while_tracing(Equation.of(primitive, each, params)):
                return jax.vmap(run, tuple(dims))(*operands), 0
        return stock(axis_data, operands, dims, **params)

    return batch


def install() -> ExitStack:
    """Closing the result removes the rules again."""
    entries = registry.ENTRIES
    lowerings: list[tuple[Primitive, str | None, jax_internals.Wrap]] = [
        (primitive, None, _noting_control_flow) for primitive in CONTROL_FLOW
    ]
    for platform in (name for name, backend in BACKENDS.items() if backend is not None):
        for primitive in entries:
            lowerings.append((primitive, platform, partial(_lowering, primitive, platform)))
        lowerings += [(own, platform, _without_takeover) for own in route.SPECS]
    jvps: dict[Primitive, jax_internals.Wrap] = {}
    batchers: dict[Primitive, jax_internals.Wrap] = {}
    for primitive, entry in entries.items():
        if entry.jvp is not None:
            jvps[primitive] = partial(_jvp, primitive, entry.jvp)
        if isinstance(entry, registry.Takeover) and entry.under_vmap:
            batchers[primitive] = partial(_batcher, primitive)
    return jax_internals.replace_rules(lowerings, jvps, batchers)
