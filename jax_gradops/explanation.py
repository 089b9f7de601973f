"""Reports which kernel each operator in a function gets."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.interpreters import partial_eval

from jax_gradops._backend import route
from jax_gradops._dropin import registry
from jax_gradops._dropin.equation import Equation
from jax_gradops._dropin.state import taking_over
from jax_gradops._dropin.translation import (
    Equations,
    choose,
    count_operations,
    equations_in,
    equations_of,
)
from jax_gradops._ops.loop.primitives import fused_loop_p
from jax_gradops._primitives.definition import PREFIX
from jax_gradops._program.hook import is_fusing, optimise_if_possible

_NOT_ENABLED = "a lax operation, and jax_gradops is not enabled"
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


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
        fused: The names of the `lax` primitives that a "fused_loop" runs.
    """

    operation: str
    dtype: str
    shapes: tuple[tuple[int, ...], ...]
    route: str
    kernel: str | None = None
    reason: str | None = None
    fused: tuple[str, ...] = ()


class Explanation(tuple[Step, ...]):
    """A tuple of `Step`s in program order, which prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no convolutions or pools"
        rows = [("operation", "dtype", "operands", "route", "kernel or reason")]
        for step in self:
            operands = ", ".join("x".join(map(str, shape)) or "scalar" for shape in step.shapes)
            detail = step.kernel or step.reason or ""
            if step.fused:
                operands = _counted("x".join(map(str, shape)) or "scalar" for shape in step.shapes)
                detail += f" of {_counted(step.fused)}"
            rows.append((step.operation, step.dtype, operands, step.route, detail))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _counted(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} ({n})" for name, n in Counter(names).items())


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists our operators and `lax`'s convolutions and pools in `fn`, and where each runs.

    `fn` is traced for the default backend, and not run. Arrays and `jax.ShapeDtypeStruct`s among
    the arguments are traced, except arrays that `fn` needs as options; everything else is passed
    as it is. Pass `jax.grad(fn)` to see the backward passes too. A step inside a loop is listed
    once. Under `enable()` it shows the kernels that `lax`'s operations get, the fused loops, and
    the matrix products that run as 1x1 convolutions. `explain_for` asks about another platform.

    >>> import jax.numpy as jnp, jax_gradops as jg
    >>> x, w = jnp.ones((2, 8, 8, 32)), jnp.ones((3, 3, 1, 32))
    >>> print(jg.explain(jg.conv, x, w, groups=32))
    operation     dtype    operands                route   kernel or reason
    conv_forward  float32  1x2x8x8x32, 1x3x3x1x32  native  depthwise
    """
    # Unlike jax.default_backend(), this tells cuda from rocm.
    return _explain(jax.export.default_export_platform(), fn, args, kwargs)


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
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {
        place: leaf
        for place, leaf in enumerate(leaves)
        if isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)
    }

    def call(tracers: dict[int, jax.Array]) -> list[jax.Array]:
        merged = [tracers.get(place, leaf) for place, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(tree, merged)
        results = jax.tree.leaves(fn(*args, **kwargs))
        return [result for result in results if isinstance(result, jax.Array)]

    jaxpr = _trace(call, arrays)
    # The estimates must count what the lowering will, and it never sees unused operations.
    used, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    if platform == "cpu" and is_fusing():
        optimised = optimise_if_possible(used, devices=_count_devices(arrays.values()))
        jaxpr = jaxpr if optimised is used else optimised
    return Explanation(_steps(equations_in(jaxpr), platform, count_operations(used)))


def _count_devices(arrays: Iterable[Any]) -> int:
    shardings = filter(None, (getattr(array, "sharding", None) for array in arrays))
    return max(jax.sharding.get_abstract_mesh().size, 1, *(own.num_devices for own in shardings))


def _trace(call: Callable[..., Any], arrays: dict[int, Any]) -> Jaxpr:
    """Only a trace can tell an option, such as `stride=np.array([2, 2])`, from a small input."""
    data = {place: array for place, array in arrays.items() if not _may_be_an_option(array)}
    try:
        return jax.make_jaxpr(call)(arrays).jaxpr
    except TypeError:  # What JAX and the operators raise when they need a traced array's values.
        if len(data) == len(arrays):
            raise
    return jax.make_jaxpr(call)(data).jaxpr


def _may_be_an_option(array: Any) -> bool:
    if isinstance(array, jax.ShapeDtypeStruct):
        return False
    return array.ndim == 0 or (array.ndim <= 2 and not jnp.issubdtype(array.dtype, jnp.inexact))


def _steps(equations: Equations, platform: str, operations: int | None) -> Iterator[Step]:
    for equation, in_control_flow in equations:
        if equation.primitive in route.SPECS:
            yield _own_step(equation, platform)
        elif equation.primitive is fused_loop_p:
            yield replace(_step(equation, kernel="loop"), fused=equation.params["fused"])
        elif equation.primitive in registry.ENTRIES or equation.primitive in registry.DECLINED:
            typed = Equation.from_jaxpr(equation)
            placed = replace(typed, in_control_flow=in_control_flow, operations=operations)
            yield from _lax_steps(equation, placed, platform)


def _step(equation: JaxprEqn, kernel: str | None = None, reason: str | None = None) -> Step:
    operands: list[Any] = [variable.aval for variable in equation.invars]
    name, shapes = equation.primitive.name.removeprefix(PREFIX), tuple(a.shape for a in operands)
    return Step(
        name,
        (operands or [equation.outvars[0].aval])[0].dtype.name,
        shapes,
        "native" if kernel else "xla",
        kernel,
        reason,
    )


def _own_step(equation: JaxprEqn, platform: str) -> Step:
    # Any further operand only tells XLA when to start.
    equation = equation.replace(equation.invars[: len(route.SPECS[equation.primitive].operands)])
    call = route.call_of(equation)
    choice = route.choose(platform, call)
    if isinstance(choice, str):
        return _step(equation, reason=choice)
    return _step(equation, kernel=choice.plan(call).kernel)


def _lax_steps(equation: JaxprEqn, typed: Equation, platform: str) -> list[Step]:
    run = choose(platform, typed)
    if isinstance(run, str):
        return [_step(equation, reason=run)]
    inner = ((own, typed.in_control_flow) for own, _ in equations_of(run, typed.operands))
    steps = list(_steps(inner, platform, typed.operations))
    if taking_over.value:
        return steps
    reasons = [step.reason for step in steps if step.reason] or [_NOT_ENABLED]
    return [_step(equation, reason=reasons[0])]
