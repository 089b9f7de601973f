"""Reports which kernel each operator in a function gets."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jax_gradops._backend import route
from jax_gradops._backend.ffi import PREFIX
from jax_gradops._core.switches import taking_over
from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.jaxprs import CONTROL_FLOW, unwrapped, without_unused
from jax_gradops._dropin.translation import choose, equations_of
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._ops.product_chain.primitives import product_chain_p
from jax_gradops._program.hook import if_possible, is_fusing, join_if_on_cuda
from jax_gradops._program.pipeline import optimise
from jax_gradops._tools.scopes import layer_of
from jax_gradops._tools.tables import counted, shape_text, table
from jax_gradops._tools.tracing import of_arrays, trace_data

_NOT_ENABLED = "a lax operation, and jax_gradops is not enabled"
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
# A longer explanation prints as a summary.
_MOST_ROWS = 40
_FUSING = {fused_loop_p: "loop", product_chain_p: "product_chain"}


@dataclass(frozen=True)
class Step:
    """One pass of one of our operators, or one of `lax`'s convolutions and pools, or a fused loop.

    Attributes:
        operation: Such as "conv_forward" or "max_pool_scatter", or the name of a `lax` primitive
            that stays with XLA. One that gets a kernel is listed as the pass that it becomes.
        dtype: The type of its first operand.
        shapes: Those of its operands. Ours start with an axis that counts the independent
            problems that `vmap` made.
        route: "native" or "xla".
        kernel: The native kernel, or None on the XLA route.
        reason: Why it stays with XLA, or None on the native route.
        fused: The names of the `lax` primitives that a "fused_loop" or a "product_chain" runs.
        layer: From JAX's name stack, such as "Net/Block_0/Conv_1"; empty outside any scope. A
            fused loop may span layers, and has the name of its last result's.
    """

    operation: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    route: str
    kernel: str | None = None
    reason: str | None = None
    fused: tuple[str, ...] = ()
    layer: str = ""


class Explanation(tuple[Step, ...]):
    """A tuple of `Step`s in program order, which prints as a table or, if long, as a summary."""

    def table(self) -> str:
        """A line for each step, however many there are."""
        if not self:
            return "no convolutions or pools"
        header = ("layer", "operation", "dtype", "operands", "route", "kernel or reason")
        return table(header, map(_cells, self))

    def summary(self) -> str:
        """A line for each operation and kernel, or reason to stay with XLA."""
        if not self:
            return self.table()
        groups = defaultdict(list)
        for step in self:
            # Without the estimates, which differ from layer to layer.
            detail = step.kernel or (step.reason or "").partition(": about ")[0]
            groups[step.route, step.operation, detail].append(step)
        rows = [
            (str(len(steps)), operation, where, detail, steps[0].layer)
            for (where, operation, detail), steps in sorted(groups.items())
        ]
        header = ("steps", "operation", "route", "kernel or reason", "first layer")
        native = sum(step.route == "native" for step in self)
        total = f"{len(self)} steps, {native} on our kernels; print .table() for all."
        return f"{table(header, rows, right=['steps'])}\n{total}"

    def __repr__(self) -> str:
        return self.table() if len(self) <= _MOST_ROWS else self.summary()


def _cells(step: Step) -> tuple[str, ...]:
    shapes, detail = map(shape_text, step.shapes), step.kernel or step.reason or ""
    operands = counted(shapes) if step.fused else ", ".join(shapes)
    if step.fused:
        detail += f" of {counted(step.fused)}"
    return step.layer, step.operation, step.dtype, operands, step.route, detail


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists our operators and `lax`'s convolutions and pools in `fn`, and where each runs.

    `fn` is traced for the default backend, and not run. Arrays and `jax.ShapeDtypeStruct`s among
    the arguments are traced, except arrays that `fn` needs as options; everything else is passed
    as it is. Pass `jax.grad(fn)` to see the backward passes too. A step inside a loop is listed
    once. Under `enable()` it shows the kernels that `lax`'s operations get, the fused loops, and
    the matrix products that run as 1x1 convolutions. `explain_for` asks about another platform.
    Over 40 steps print as a summary; the result's `table()` has them all.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x, w = jnp.ones((2, 8, 8, 32)), jnp.ones((3, 3, 1, 32))
    >>> print(jg.explain(jg.conv, x, w, groups=32))
    operation     dtype    operands                route   kernel or reason
    conv_forward  float32  1x2x8x8x32, 1x3x3x1x32  native  depthwise_rows
    """
    return _explain(route.expected_platform(), fn, args, kwargs)


def explain_for(platform: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """`explain` for "cpu", "cuda", "rocm" or "tpu", which this machine need not have.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> print(jg.explain_for("tpu", jg.max_pool, jnp.ones((2, 8, 8, 32)), 2))
    operation  dtype    operands    route  kernel or reason
    max_pool   float32  1x2x8x8x32  xla    there are no kernels for platform tpu
    """
    if not isinstance(platform, str) or platform.lower() not in _PLATFORMS:
        raise ValueError(f"platform must be one of {', '.join(_PLATFORMS)}; got {platform!r}")
    return _explain(platform.lower(), fn, args, kwargs)


def _explain(
    platform: str, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation:
    if isinstance(fn, jax.stages.Compiled):
        raise TypeError("explain traces fn, so pass the jitted function, not what it compiled to")
    call, arrays = of_arrays(fn, args, kwargs)
    # Another context would trace again what `jit` has cached.
    with nullcontext() if platform == route.expected_platform() else route.expecting(platform):
        closed, data = trace_data(jax.make_jaxpr(call), arrays)
    jaxpr = unwrapped(closed)
    if platform == "cpu" and not route.is_cuda(platform) and is_fusing():
        # The lowering never sees unused operations.
        used = without_unused(jaxpr, keeps_inputs=True)
        shardings = [getattr(array, "sharding", None) for array in data.values()]
        devices = (own.num_devices for own in shardings if own)
        count = max(jax.sharding.get_abstract_mesh().size, 1, *devices)
        optimised = if_possible(optimise, used, count, shardings)
        jaxpr = jaxpr if optimised is used else optimised
    return Explanation(
        replace(step, layer=layer_of(stack))
        for equation, in_control_flow, stack in _walk(jaxpr, platform)
        for step in _steps(equation, in_control_flow, platform)
    )


def _walk(
    jaxpr: Jaxpr, platform: str, in_control_flow: bool = False, outer: str = ""
) -> Iterator[tuple[JaxprEqn, bool, str]]:
    """Every equation, with whether it is inside a loop or a branch, and its whole name stack."""
    jaxpr = join_if_on_cuda(jaxpr, platform)
    # A chain is listed as its links.
    for equation in (own for step in jaxpr.eqns for own in step.params.get("replaced", [step])):
        stack = f"{outer}/{equation.source_info.name_stack}"
        yield equation, in_control_flow, stack
        is_inside = in_control_flow or equation.primitive in CONTROL_FLOW
        for inner in jaxprs_in_params(equation.params):
            yield from _walk(inner, platform, is_inside, stack)


def _steps(equation: JaxprEqn, in_control_flow: bool, platform: str) -> Iterator[Step]:
    if equation.primitive in route.SPECS:
        yield _own_step(equation, platform)
    elif equation.primitive in route.WITH_PARTS:
        yield from _steps_of_parts(equation, platform)
    elif kernel := _FUSING.get(equation.primitive):
        yield replace(_step(equation, kernel=kernel), fused=equation.params["fused"])
    elif equation.primitive in registry.ENTRIES or equation.primitive in registry.DECLINED:
        typed = Equation.from_jaxpr(equation, in_control_flow=in_control_flow)
        yield from _lax_steps(equation, typed, platform)


def _step(equation: JaxprEqn, kernel: str | None = None, reason: str | None = None) -> Step:
    operands: list[Any] = [variable.aval for variable in equation.invars]
    name, shapes = equation.primitive.name.removeprefix(PREFIX), tuple(a.shape for a in operands)
    dtype = (operands or [equation.outvars[0].aval])[0].dtype.name
    return Step(name, dtype, shapes, "native" if kernel else "xla", kernel, reason)


def _own_step(equation: JaxprEqn, platform: str) -> Step:
    # Any further operand only tells XLA when to start.
    equation = equation.replace(equation.invars[: len(route.SPECS[equation.primitive].operands)])
    call = route.call_of(equation)
    choice = route.choose(platform, call)
    if isinstance(choice, str):
        return _step(equation, reason=choice)
    return _step(equation, kernel=choice.plan(call).kernel)


def _steps_of_parts(equation: JaxprEqn, platform: str) -> Iterator[Step]:
    call, backend = route.call_of(equation), route.BACKENDS.get(platform)
    if backend and route.takes_whole(platform, call):
        yield _step(equation, kernel=backend.plan(call).kernel)
        return
    for part, _ in equations_of(partial(call.spec.lax_route, call.options), call.operands):
        yield from _steps(part, False, platform)


def _lax_steps(equation: JaxprEqn, typed: Equation, platform: str) -> list[Step]:
    run = choose(platform, typed)
    if isinstance(run, str):
        return [_step(equation, reason=run)]
    steps = [
        step
        for own, _ in equations_of(run, typed.operands)
        for step in _steps(own, typed.in_control_flow, platform)
    ]
    if taking_over.value:
        return steps
    reasons = [step.reason for step in steps if step.reason] or [_NOT_ENABLED]
    return [_step(equation, reason=reasons[0])]
